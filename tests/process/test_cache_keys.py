"""Which kernels share an entry, which get none, and the checks on Numba's internals."""

import dataclasses
import inspect

import numba
import numpy as np
import pytest
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc

import nbquant as nq
from nbquant._backend import disk_cache
from nbquant._lanes import Static, static
from nbquant._values.qparams import scaling_of
from nbquant.cpu import _compiler, _launch, _numba_cache
from nbquant.cpu._compiler import bind
from nbquant.cpu._launch import launch


@static
class Outside(Static):
    pass


def store_length(task, x, out):
    out[0], out[1] = len(x), x[-1]


@pytest.fixture
def disk(monkeypatch):
    """The entries by key, for a process that has seen only the present settings."""
    entries = {}
    monkeypatch.setattr(disk_cache, "read", entries.get)
    monkeypatch.setattr(disk_cache, "write", entries.__setitem__)
    monkeypatch.setattr(_numba_cache, "_SETTINGS_SEEN", set())
    return entries


@pytest.fixture
def environment():
    with pytest.MonkeyPatch.context() as patch:
        yield patch
    numba.config.reload_config()


@pytest.mark.parametrize(
    ("name", "values", "shapes_code"),
    [
        ("OPT", ("3", "max"), True),
        ("OPT", ("1", "2"), True),
        *(
            (name, ("0", "1"), True)
            for name in (
                "BOUNDSCHECK",
                "DEBUGINFO",
                "DEBUG_JIT",
                "ENABLE_PROFILING",
                "EXTEND_VARIABLE_LIFETIMES",
                "LLVM_REFPRUNE_PASS",
                "LOOP_VECTORIZE",
                "SLP_VECTORIZE",
            )
        ),
        ("THREADING_LAYER", ("omp", "workqueue"), False),
        ("CUDA_DEBUGINFO", ("0", "1"), False),
    ],
)
def test_settings_have_entries_of_their_own(name, values, shapes_code, disk, environment):
    symbols = set()
    for value in values:
        environment.setenv(f"NUMBA_{name}", value)
        numba.config.reload_config()
        symbols.add(_numba_cache.DiskCache("kernel", ()).symbol)
    assert len(symbols) == (2 if shapes_code else 1)


def test_a_setting_that_numba_notices_only_as_it_compiles_stores_nothing(disk, environment):
    compile_runner = inspect.unwrap(_launch._runner)
    compile_runner(False)
    assert len(disk) == 1
    disk.clear()
    environment.setenv("NUMBA_SLP_VECTORIZE", str(1 - numba.config.SLP_VECTORIZE))
    compile_runner(False)
    assert not disk


def test_code_from_outside_the_package_is_not_covered():
    method = scaling_of(nq.QParams("nf4", 1)).rule.method
    assert disk_cache.covers((bind, (np.ndarray, np.dtype("bfloat16")), int, None, method))
    holder, closure = dataclasses.replace(method, outline=Outside()), nq.__getattr__
    for outside in store_length, Outside, Outside(), holder, closure:
        assert not disk_cache.covers((bind, (int, outside)))


def test_a_kernel_from_outside_gets_its_arrays_and_no_entry(disk):
    x, out = np.arange(6).reshape(2, *[1] * 62, 3), np.zeros(2, np.int64)
    stage = bind(store_length, x, out)
    assert not disk
    launch(1, 0, stage)
    assert out.tolist() == [6, 5]


def test_a_numba_that_bypasses_the_cache_is_noticed(monkeypatch):
    class Renamed(CFunc):
        _cache = property(lambda self: NullCache(), lambda self, cache: None)

    monkeypatch.setattr(_compiler, "CFunc", Renamed)
    with pytest.raises(RuntimeError, match="does not support Numba"):
        bind(lambda task: None)
