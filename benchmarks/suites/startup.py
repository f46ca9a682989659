"""Whole processes, from start to exit, and how time grows with size."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

import nbquant as nq
from benchmarks.data import normal
from benchmarks.harness import Case, Contest

_FIRST_RESULT = """
import numpy, nbquant
nbquant.fake_quantize(numpy.ones((1024, 4096), "float32"), nbquant.QParams("int8", 0.1))
"""
_FIRST_TORCH_RESULT = """
import torch
torch.compile(lambda x: (x / 0.1).round().clamp(-128, 127) * 0.1)(torch.ones(1024, 4096))
"""


def cases() -> Iterator[Case]:
    case = partial(Case, rounds=3)
    yield case("import", 0.77, partial(processes, "import nbquant", "import numba"))
    yield case("first result, warm cache", 1, partial(processes, _FIRST_RESULT, "import torch"))
    yield case("first result, cold cache", 1, cold)
    yield case("ten times the data", 0.8, ten_times)


def _python(source: str, cache_variable: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | ({cache_variable: empty} if cache_variable else {})
        subprocess.run([sys.executable, "-c", source], env=environment, check=True)


def processes(ours: str, theirs: str) -> Contest:
    return Contest(partial(_python, ours), {theirs: partial(_python, theirs)})


def cold() -> Contest:
    peer = partial(_python, _FIRST_TORCH_RESULT, "TORCHINDUCTOR_CACHE_DIR")
    return Contest(partial(_python, _FIRST_RESULT, "NUMBA_CACHE_DIR"), {"torch.compile": peer})


def ten_times() -> Contest:
    """Both sizes are beyond the caches. A new result's cost would depend on `malloc`'s state."""
    call = partial(nq.fake_quantize_dynamic, scheme=nq.Scheme("int4", block=128))
    inputs = normal((40_960, 4096)), normal((4096, 4096))
    large, small = (partial(call, x, out=x.copy()) for x in inputs)
    return Contest(large, {"a tenth": small}, {"a tenth": 10})
