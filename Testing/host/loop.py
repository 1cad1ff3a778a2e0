"""An event loop that holds the GIL while it is idle, as Slicer's does. PySide's releases it."""

import ctypes
import os
import weakref

from PySide6 import QtCore

_timers = weakref.WeakSet()


def _sleep_with_gil(milliseconds):
    if os.name == "nt":
        ctypes.PyDLL("kernel32").Sleep(milliseconds)
    else:
        ctypes.PyDLL(None).usleep(1000 * milliseconds)


class QTimer(QtCore.QTimer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        _timers.add(self)


class QEventLoop(QtCore.QEventLoop):
    def exec_(self):
        self.running = True
        while self.running:
            _sleep_with_gil(min([timer.remainingTime() for timer in _timers if timer.isActive()] + [100]))
            QtCore.QCoreApplication.processEvents()

    def quit(self):
        self.running = False
