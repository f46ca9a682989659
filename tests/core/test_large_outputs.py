"""Large outputs are stored around the caches, by code that small ones never run."""

import numpy as np
import pytest

import nbquant as nq
from nbquant.cpu import _compiler

ROWS, COLUMNS = 3200, 4001


@pytest.fixture(autouse=True)
def _streamed_even_where_it_is_slower(monkeypatch):
    """Compiles each kernel afresh, and checks at the end that one had such a store."""
    monkeypatch.setattr("nbquant.cpu._target.TARGET.streams", True)
    monkeypatch.setattr("nbquant._backend.disk_cache.covers", lambda *what: False)
    compile_anew, kernels = _compiler._compile.__wrapped__, []

    def recorded(*arguments):
        kernels.append(compile_anew(*arguments))
        return kernels[-1]

    monkeypatch.setattr(_compiler, "_compile", recorded)
    monkeypatch.setattr("nbquant._backend.device.ROUTINES", {})
    yield
    assert any("!nontemporal" in kernel.inspect_llvm() for kernel in kernels)


@pytest.mark.parametrize("axis", [0, 1])
def test_dequantize_into_a_large_unaligned_array(axis):
    codes = np.random.default_rng(0).integers(-128, 128, (ROWS, COLUMNS), np.int8)
    scale = np.linspace(1, 2, codes.shape[axis], dtype=np.float32)
    out = np.empty(codes.size + 1, np.float32)[1:].reshape(codes.shape)
    nq.dequantize(codes, nq.QParams("int8", scale, axis=axis), out=out)
    assert np.array_equal(out, codes * np.expand_dims(scale, 1 - axis))


def test_decode_a_large_table():
    codes = np.random.default_rng(0).integers(0, 256, (ROWS, COLUMNS), np.uint8)
    header = np.tile(np.array([2, 1], np.float32).view(np.uint8), (ROWS, 1))
    values = nq.decode(np.hstack([codes, header]), "rowwise8")
    assert np.array_equal(values, codes * np.float32(2) + 1)
