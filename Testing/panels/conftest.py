"""The panel tests run unchanged in the headless host and in the desktop application."""

import csv
import logging
import sys

import pytest

import host

host.start()

import ctk  # noqa: E402
import slicer  # noqa: E402

_logged_warnings = []
slicer.app.layoutManager().setLayout(slicer.vtkMRMLLayoutNode.SlicerLayoutFourUpView)


def _on_log_entry(level):
    log = slicer.app.errorLogModel()
    text = log.logEntryDescription(log.logEntryCount() - 1)
    # A VTK built with accelerators says this of every box that Slicer draws.
    if level >= ctk.ctkErrorLogLevel.Warning and not text.rstrip().endswith("the default VTK implementation."):
        _logged_warnings.append(text)


assert slicer.app.errorLogModel().connect("entryAdded(ctkErrorLogLevel::LogLevel)", _on_log_entry)


@pytest.fixture(autouse=True)
def logged_warnings(monkeypatch, caplog):
    """Each test has an empty scene, and fails if it or closing that scene leaves anything in the error log."""
    # An exception in a slot or an observer is only printed.
    monkeypatch.setattr(sys, "excepthook", lambda error_type, error, trace: logging.error(error, exc_info=error))
    slicer.mrmlScene.Clear()
    _logged_warnings.clear()
    yield _logged_warnings
    slicer.mrmlScene.Clear()
    slicer.app.processEvents()
    records = [record for phase in ("setup", "call", "teardown") for record in caplog.get_records(phase)]
    assert not [logging.Formatter().format(record) for record in records if record.levelno >= logging.WARNING]
    assert not _logged_warnings


@pytest.fixture
def driver(logged_warnings):
    """A `PanelDriver` for a newly entered SpAEM Segment, with no stored site prior."""
    from panels.segment_driver import PanelDriver
    from SpAEMSegmentLib.panel import site_prior

    yield PanelDriver()
    for method in ("outline", "tissue"):
        site_prior.saveSitePrior(method, None)


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """A temporary DICOM database, so that tests in the application never use the user's."""
    if not hasattr(slicer.modules, "dicomPlugins"):
        yield
        return
    from DICOMLib import DICOMUtils

    with DICOMUtils.TemporaryDICOMDatabase(str(tmp_path_factory.mktemp("database"))):
        yield


@pytest.fixture
def run_batch(driver, tmp_path):
    """A function that runs the directory `in`, opens its worklist, and returns a function that reads its table."""
    ui, out = driver.ui, tmp_path / "out"

    def read_results():
        return {row["case"]: row for row in csv.DictReader((out / "results.csv").read_text("utf-8-sig").splitlines())}

    def run():
        ui.batchInputPath.currentPath, ui.batchOutputPath.currentPath = str(tmp_path / "in"), str(out)
        ui.readerLineEdit.text = "A. Reader"
        driver.click("batch")
        driver.click("worklist")
        assert driver.parameters.result, driver.message + ui.batchLabel.text
        return read_results

    yield run
    ui.batchInputPath.currentPath = ui.batchOutputPath.currentPath = ""
    ui.batchDicomCheckBox.checked, ui.tissueBatchOutputsComboBox.currentIndex = False, 0
    driver.panel.batch.contrasts = ("t1",)


@pytest.fixture
def set_dialog_path(monkeypatch):
    """A function that sets the path that file dialogs return."""
    from SpAEMCommonLib import widgets

    def set_path(path):
        for dialog in ("askOpenPath", "askSavePath", "askDirectory"):
            monkeypatch.setattr(widgets, dialog, lambda *_: path)
        return path

    return set_path
