"""Each switch is read at import, and turns its behaviour off."""

import os
import subprocess
import sys

import pytest

from tests.process.scenarios import ROOT

_KEPT_BYTES = """
import tracemalloc, numpy as np
from nbquant._interop.recycling import recycled_empty
from nbquant.nn._workspace import workspace
tracemalloc.start()
recycled_empty((1 << 20,), np.dtype("u1"))
workspace("test", 2 << 20, np.dtype("u1"))
print(tracemalloc.get_traced_memory()[0] >> 20)
"""
_GIVES_UP_THREADS = """
import itertools
from nbquant.cpu import _contention
_contention._preemptions, _contention._BACKOFF_SECONDS = itertools.count(1).__next__, 1e6
contention = _contention.Contention()
for _ in range(5):
    contention.record_parallel("job", 1000, 1.0)
print(contention.favors_serial(1000))
"""


def python(code, **environment):
    command, options = [sys.executable, "-c", code], {"capture_output": True, "text": True}
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, **options)


@pytest.mark.parametrize(
    ("switch", "code", "on", "off"),
    [
        ("NBQUANT_REUSE_MEMORY", _KEPT_BYTES, "3", "0"),
        ("NBQUANT_YIELD_CORES", _GIVES_UP_THREADS, "True", "False"),
    ],
    ids=["memory", "cores"],
)
def test_on_by_default_and_off_at_zero(switch, code, on, off):
    assert [python(code, **{switch: value}).stdout.strip() for value in ("", "0")] == [on, off]


def test_another_value_is_refused():
    assert (
        "NBQUANT_YIELD_CORES must be" in python("import nbquant", NBQUANT_YIELD_CORES="no").stderr
    )
