"""Less of the machine: one thread, no AVX-512, or a second process that wants the same cores."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import numba

from benchmarks import avx2
from benchmarks.harness import Call, Case, Contest

_WORKER = """
import sys, numpy, nbquant
x = numpy.random.default_rng(0).standard_normal((1024, 4096), "float32")
scheme = nbquant.Scheme("int4", "symmetric", block=128)
for request in sys.stdin:
    for _ in range(100):
        nbquant.fake_quantize_dynamic(x, scheme)
    print(flush=True)
"""


def cases() -> Iterator[Case]:
    threads = numba.config.NUMBA_NUM_THREADS
    yield Case("one thread", 0.5, partial(contest, 1, {"NUMBA_NUM_THREADS": "1"}, threads))
    yield Case("AVX2 only", 0.5, partial(contest, 1, avx2.NUMBA_VARIABLES, 1))
    yield Case("two processes", 0.5, partial(contest, 2, {}, 2))


def _workers(count: int, variables: dict[str, str]) -> Call:
    """A call that has each of `count` processes work at once. They end when their pipes close."""
    command, pipe = [sys.executable, "-c", _WORKER], subprocess.PIPE
    processes = [
        subprocess.Popen(command, env=os.environ | variables, stdin=pipe, stdout=pipe, bufsize=0)
        for _ in range(count)
    ]

    def call() -> None:
        for process in processes:
            process.stdin.write(b"\n")
        if not all(process.stdout.readline() for process in processes):
            raise RuntimeError("a worker failed")

    return call


def contest(processes: int, variables: dict[str, str], work_per_core: int) -> Contest:
    peer = "the whole machine"
    return Contest(_workers(processes, variables), {peer: _workers(1, {})}, {peer: work_per_core})
