"""What each switch of the package buys: `python -m benchmarks.switches`.

A switch is read at import, so each timing has a process of its own. On and off take turns.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import nbquant as nq

_ROUNDS = 3
_SECONDS = 0.7


def training_step() -> Callable[[], Any]:
    import torch

    import nbquant.torch as nt

    qp = nq.QParams("int8", 0.05)
    weights = [torch.randn(1024, 1024, requires_grad=True) for _ in range(4)]
    gradients = [torch.ones(1024, 1024)] * 4
    return lambda: torch.autograd.grad(
        [nt.fake_quantize(w, qp) for w in weights], weights, gradients
    )


def convolution() -> Callable[[], Any]:
    x, weight = np.ones((1, 64, 56, 56), np.float32), np.ones((64, 64, 3, 3), np.float32)
    return lambda: nq.nn.conv2d(x, weight, padding=1)


def quantize() -> Callable[[], Any]:
    x, qp = np.ones(1 << 20, np.float32), nq.QParams("int8", 0.05)
    out = nq.quantize(x, qp)
    return lambda: nq.quantize(x, qp, out=out)


#: The switch, the call, and how many busy programs run beside it.
_CASES = [
    ("NBQUANT_REUSE_MEMORY", training_step, 0),
    ("NBQUANT_REUSE_MEMORY", convolution, 0),
    ("NBQUANT_YIELD_CORES", quantize, 0),
    ("NBQUANT_YIELD_CORES", quantize, os.cpu_count() or 1),
]


def _mean_seconds(call: Callable[[], Any]) -> float:
    """The mean, since the stalls and page faults that are at issue would not move a minimum."""
    call()
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SECONDS:
        call()
        calls += 1
    return elapsed / calls


def _in_a_process(name: str, switch: str, setting: str, busy: int) -> float:
    command = [sys.executable, "-m", "benchmarks.switches", name, str(busy)]
    return float(subprocess.check_output(command, env={**os.environ, switch: setting}))


def _measure(name: str, busy: int) -> float:
    call = globals()[name]()
    call()
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy)]
    try:
        return _mean_seconds(call)
    finally:
        for other in others:
            other.kill()
            other.wait()


def main() -> None:
    print("| Switch | Call | Busy programs | On (ms) | Off (ms) |\n|---|---|--:|--:|--:|")
    for switch, case, busy in _CASES:
        rounds = [
            [_in_a_process(case.__name__, switch, setting, busy) for setting in "10"]
            for _ in range(_ROUNDS)
        ]
        on, off = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"| `{switch}` | {case.__name__} | {busy} | {on:.3g} | {off:.3g} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(_measure(sys.argv[1], int(sys.argv[2])))
    else:
        main()
