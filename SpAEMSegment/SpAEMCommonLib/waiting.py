"""Waiting for a condition while the Qt event loop runs, for self-tests."""

import time
from collections.abc import Callable

import qt

_POLL_INTERVAL_MS = 20


def waitUntil(condition: Callable[[], object], seconds: float = 300) -> None:
    """Process events until `condition()` is true. Raises `TimeoutError` after `seconds`."""
    deadline = time.monotonic() + seconds
    loop, timer = qt.QEventLoop(), qt.QTimer()
    timer.connect("timeout()", lambda: loop.quit())
    timer.start(_POLL_INTERVAL_MS)
    while not condition() and time.monotonic() < deadline:
        loop.exec_()
    timer.stop()
    if not condition():
        raise TimeoutError(f"The condition is still false after {seconds:g} s")
