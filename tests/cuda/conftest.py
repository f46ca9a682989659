import pytest

#: The modules for each `--device`. A plain run collects none, and needs no numba-cuda.
_ON_A_GPU = {"test_traversals.py", "test_on_a_gpu.py"}


def pytest_ignore_collect(collection_path, config):
    name, device = collection_path.name, config.getoption("device")
    wanted = {"ptx": name != "test_on_a_gpu.py", "cuda": name in _ON_A_GPU}
    return True if name.startswith("test_") and not wanted.get(device) else None


@pytest.fixture(autouse=True)
def _on_the_device(device):
    """Only tests that use the device are kept when one is chosen."""


@pytest.fixture
def driver(device):
    return device.driver
