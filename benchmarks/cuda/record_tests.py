"""A pytest plugin: `--record FILE` adds each test to a part's record as it ends."""

from pathlib import Path

import pytest

from benchmarks.cuda import records


class _Recorder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._add(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._add(report, seconds=report.duration)

    def _add(self, report: pytest.CollectReport | pytest.TestReport, **more: float) -> None:
        test, outcome, why = report.nodeid, report.outcome, report.longreprtext[-4000:]
        records.append(self._path, test=test, outcome=outcome, why=why, **more)


def pytest_addoption(parser: pytest.Parser) -> None:
    # It stays text, since pytest-xdist cannot send a Path to its workers.
    parser.addoption("--record", metavar="FILE")


def pytest_configure(config: pytest.Config) -> None:
    # The workers of pytest-xdist report to the main process.
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Recorder(Path(config.getoption("record"))))
