import numpy as np
import pytest

from nbquant.cpu._target import TARGET
from nbquant.nn import _gemm, _images, _tiles


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=TARGET.dot_products, ids=lambda path: path.name)
def every_path(request, monkeypatch):
    """Each instruction set that this CPU has."""
    monkeypatch.setattr(_tiles, "fastest_path", lambda: request.param)


@pytest.fixture(params=[1, 3, 8], ids="{} tasks".format)
def every_split(request, monkeypatch):
    """Shares the work out as a machine with that many threads would."""
    monkeypatch.setattr(_gemm, "thread_limit", lambda: request.param)


@pytest.fixture(params=[None, 1, 700], ids=["whole", "by pixel", "by piece"])
def every_piece_size(request, monkeypatch):
    """Cuts small images up as large ones would be."""
    if request.param:
        monkeypatch.setattr(_images, "PIECE_BYTES", request.param)
