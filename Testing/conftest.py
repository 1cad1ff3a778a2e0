"""Options, fixtures and reports that apply to every test."""

import os
import re
from collections import Counter

import pytest

# Desktop Slicer and PyTorch are too large to install for each CI run. `run.py desktop` and `training` cover them.
ALLOWED_SKIP_REASON = re.compile(r"desktop|Slicer's own|torch", re.IGNORECASE)
CPU_SECONDS = pytest.StashKey[float]()


def pytest_addoption(parser):
    parser.addoption(
        "--strict-skips",
        action="store_true",
        help="fail any test that is skipped for a reason other than the absence of desktop Slicer or PyTorch",
    )


@pytest.fixture
def short_training(monkeypatch):
    """Train site priors on few samples, for tests of a workflow rather than of a prior's accuracy."""
    monkeypatch.setattr("spaem.prior.detector_training._MAX_SAMPLE_COUNT", 20)
    monkeypatch.setenv("SPAEM_THREADS", "1")  # Validation then trains in this process, where the patch applies.


def _reject_unexpected_skip(report, config):
    if report.skipped and config.getoption("--strict-skips") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not ALLOWED_SKIP_REASON.search(reason):
            report.outcome, report.longrepr = "failed", f"Not allowed with --strict-skips: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    previous_seconds, item.stash[CPU_SECONDS] = item.stash[CPU_SECONDS], get_cpu_seconds()
    report.cpu_seconds = item.stash[CPU_SECONDS] - previous_seconds
    return _reject_unexpected_skip(report, item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _reject_unexpected_skip((yield), collector.config)


def get_cpu_seconds():
    """Return the user and system time of this process and of its finished children."""
    return sum(os.times()[:4])


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    item.stash[CPU_SECONDS] = get_cpu_seconds()


def pytest_terminal_summary(terminalreporter, config):
    """With --durations, also list CPU time, which does not depend on the machine's load."""
    if config.getoption("--durations") is None:
        return
    by_test, by_file = Counter(), Counter()
    for report in (report for reports in terminalreporter.stats.values() for report in reports):
        if seconds := getattr(report, "cpu_seconds", 0):
            by_test[report.nodeid] += seconds
            by_file[report.nodeid.partition("::")[0]] += seconds
    terminalreporter.section(f"CPU seconds: {by_file.total():.0f} in all")
    for name, seconds in (*by_file.most_common(), *by_test.most_common(config.getoption("--durations") or 100)):
        terminalreporter.line(f"{seconds:7.1f} {name}")
