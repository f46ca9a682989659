import pytest

_ON_BOTH = ("test_graphs.py", "test_traversals.py")


def pytest_ignore_collect(collection_path, config):
    """A plain run collects nothing here, and needs no numba-cuda."""
    name, needs_gpu = collection_path.name, collection_path.parent.name == "hardware"
    wanted = {"ptx": not needs_gpu, "cuda": needs_gpu or name in _ON_BOTH}
    return True if name.startswith("test_") and not wanted.get(config.getoption("device")) else None


@pytest.fixture(autouse=True)
def _on_the_device(device):
    """Only tests that use the device are kept when one is chosen."""


@pytest.fixture
def driver(device):
    return device.driver


@pytest.fixture(params=["torch", "cupy", "numba"])
def library(request, device, monkeypatch):
    from tests.cuda.libraries import LIBRARIES

    return LIBRARIES[device.name][request.param](device, monkeypatch)
