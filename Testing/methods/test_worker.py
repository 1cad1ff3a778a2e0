"""Calls in worker processes."""

import os
import sys

import pytest

from spaem.core.errors import CancelledError, InputError
from spaem.core.execution import ignore_progress
from spaem.core.worker import WorkerDiedError, WorkerStartError, map_in_workers


def perform_action(action, progress):
    while action == "loop":
        progress(0.5, "Working")
    if action == "raise":
        raise InputError("invalid input")
    return os._exit(1) if action == "exit" else (action, os.getpid())


@pytest.fixture(autouse=True)
def two_workers(monkeypatch):
    monkeypatch.setenv("SPAEM_THREADS", "2")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))


def test_results_are_in_order_and_come_from_other_processes():
    calls = [([0] * length,) for length in range(5)]
    results, process_ids = zip(*map_in_workers(perform_action, calls, ignore_progress), strict=True)
    assert [len(result) for result in results] == list(range(5))
    assert len(set(process_ids) - {os.getpid()}) == 2


@pytest.mark.parametrize(
    ("action", "error_type", "message"), [("raise", InputError, "^invalid input$"), ("exit", WorkerDiedError, "died")]
)
def test_failure_is_raised_and_stops_the_other_calls(action, error_type, message):
    with pytest.raises(error_type, match=message):
        list(map_in_workers(perform_action, [(action,), ("loop",), ("loop",)], ignore_progress))


def test_progress_callback_is_called_and_can_cancel():
    def cancel_at_half(fraction, step):
        if (fraction, step) == (0.5, "Working"):
            raise CancelledError

    with pytest.raises(CancelledError):
        list(map_in_workers(perform_action, [("loop",)] * 2, cancel_at_half))


def test_missing_interpreter_is_an_error_that_names_it(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "Application"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(WorkerStartError, match="PythonSlicer"):
        list(map_in_workers(perform_action, [("return",)], ignore_progress))
