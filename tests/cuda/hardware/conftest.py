import os

import pytest

# JAX would take most of the GPU's memory in each worker.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")
    return torch


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this build of JAX has no CUDA")
    return jax


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")
