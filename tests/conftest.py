import os

import pytest
from hypothesis import HealthCheck, settings

from tests.devices import DEVICES

# Most examples compile a kernel, so their time varies and their number is what a test costs.
settings.register_profile(
    "nbquant",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("nbquant")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=DEVICES,
        default="cpu",
        help="where the tests that use the `device` fixture put their arrays",
    )


def pytest_collection_modifyitems(config, items):
    """The tests that never touch the device have nothing to add on a second one."""
    if config.getoption("device") != "cpu":
        items[:] = [item for item in items if "device" in item.fixturenames]


@pytest.fixture(scope="session")
def device(request):
    return DEVICES[request.config.getoption("device")]()


def _forbid_skip(report):
    if report.skipped and os.environ.get("NBQUANT_FORBID_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"skipped, but NBQUANT_FORBID_SKIPS is set: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))
