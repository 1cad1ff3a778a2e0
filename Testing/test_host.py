"""The headless host must reject whatever desktop Slicer rejects."""

import functools
import json
import sys
import threading
import time

import numpy as np
import pytest

import host

host.start()

import ctk  # noqa: E402
import qt  # noqa: E402
import slicer  # noqa: E402

from host import pythonqt, widgets  # noqa: E402
from SpAEMCommonLib.waiting import waitUntil  # noqa: E402

DESKTOP_MEMBERS = host.ROOT.parent / "shared" / "slicer" / "widgets.json"


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda: qt.QPushButton().text(),
        lambda: qt.QPushButton().txet,
        lambda: setattr(qt.QPushButton(), "colour", 1),
        lambda: setattr(qt.QComboBox(), "count", 1),
        lambda: setattr(qt.QTimer(), "singleShot", True),
        lambda: qt.QPushButton(text="Segment"),
        lambda: qt.QPushButton().setText(text="Segment"),
        lambda: qt.QPushButton().connect("clicked(int)", print),
        lambda: qt.QComboBox().connect("currentIndexChanged(QString)", print),
        lambda: qt.QCheckBox().connect("checkStateChanged(Qt::CheckState)", print),
        lambda: qt.Qt.AlignmentFlag,
        lambda: ctk.ctkSliderWidget().setRange(0, 1),
        lambda: ctk.ctkSliderWidget().spin,
        lambda: slicer.qMRMLNodeComboBox().update_items(),
    ],
)
def test_call_that_pythonqt_rejects_raises(invalid_call):
    with pytest.raises((AttributeError, TypeError)):
        invalid_call()


def test_slots_get_their_arguments_as_in_pythonqt(monkeypatch):
    received, spin_box = [], qt.QSpinBox()
    monkeypatch.setattr(sys, "excepthook", lambda category, error, trace: received.append(category))
    spin_box.connect("valueChanged(int)", lambda: received.append("dropped"))
    spin_box.connect("valueChanged(int)", lambda value="default": received.append(value))
    spin_box.connect("valueChanged(int)", functools.partial(lambda: None))
    spin_box.value = 7
    assert received == ["dropped", 7, TypeError]


def test_worker_thread_starves_unless_the_main_thread_joins_it():
    def work():
        for _ in range(300):
            np.sort(np.arange(5000))
            time.sleep(0)

    thread, start_time = threading.Thread(target=work), time.monotonic()
    thread.start()
    loop, timer = qt.QEventLoop(), qt.QTimer()
    timer.connect("timeout()", lambda: loop.quit())
    timer.start(300)
    loop.exec_()
    assert time.monotonic() - start_time > 0.25
    assert thread.is_alive()
    waitUntil(lambda: thread.join(0.01) or not thread.is_alive())


@pytest.mark.skipif(not DESKTOP_MEMBERS.exists(), reason="needs the list of the desktop application's members")
def test_no_class_has_a_member_that_the_desktop_application_lacks():
    classes = json.loads(DESKTOP_MEMBERS.read_text())
    wrappers = [getattr(qt, name)() for name in classes if name.startswith("Q") and name != "QAction"]
    wrappers += [pythonqt.wrap(cls()) for cls in (*widgets.CTK_CLASSES, *widgets.MRML_CLASSES)]
    surplus = {}
    for wrapper in wrappers:
        desktop_members, pyside_object = classes[wrapper.className()], pythonqt.unwrap(wrapper)
        known = {
            category: {*desktop_members[category], *classes.get(desktop_members.get("extends"), {}).get(category, ())}
            for category in ("writable", "readonly", "signals", "methods")
        }
        meta = pyside_object.metaObject()
        properties = [meta.property(index) for index in range(meta.propertyCount())]
        names = {meta_property.name() for meta_property in properties}
        extra = {meta_property.name() for meta_property in properties if meta_property.isWritable()} - known["writable"]
        extra |= names - known["writable"] - known["readonly"]
        extra |= {name for name in {*dir(pyside_object)} - names if name[0] != "_" and hasattr(wrapper, name)} - known[
            "methods"
        ]
        extra |= set(getattr(pyside_object, "SIGNALS", ())) - known["signals"]
        if extra:
            surplus[wrapper.className()] = extra
    assert not surplus, str(surplus)
