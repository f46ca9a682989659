"""Times the Python of calls on CUDA tensors, with no GPU: the driver does nothing.

The tensors are the CPU's, and claim otherwise. Needs the `cuda13` and `torch` extras.
"""

import timeit
from functools import partial
from typing import Any

import torch
from cuda.bindings import driver

import nbquant as nq
from nbquant.cuda import _driver, _libraries

_CALLS, _ROUNDS = 200, 50


class IdleDriver:
    """Each function succeeds at once. Any that is asked gives 1, which passes for a handle."""

    def cuLaunchKernel(self, *arguments: Any) -> tuple[int]:
        return (0,)

    def __getattr__(self, name: str) -> Any:
        found = getattr(driver, name) if name.startswith("CU") else lambda *arguments: (0, 1)
        setattr(self, name, found)
        return found


def pretend() -> None:
    _driver.driver = IdleDriver()
    _driver.machine_code = lambda program, architecture: b""
    _driver.gpu(0).shared_bytes = 99 << 10
    torch.Tensor.is_cpu, torch.Tensor.is_cuda = False, True
    torch.Tensor.get_device = int
    torch._C._cuda_getCurrentRawStream = int
    _libraries._per_gpu(_libraries.TorchGpu, 0)._place = torch.device("cpu")


def main() -> None:
    pretend()
    x, rows = torch.zeros(32, 32), nq.Scheme("int8", axis=0)
    qp, by_row = nq.QParams("uint8", 0.02, 128), nq.choose_qparams(x, rows)
    calls = {
        "quantize, one scale": partial(nq.quantize, x, qp),
        "quantize, a scale for each row": partial(nq.quantize, x, by_row),
        "fake-quantize, one scale": partial(nq.fake_quantize, x, qp),
        "min-max": partial(nq.minmax, x),
        "dynamic quantize": partial(nq.quantize_dynamic, x, rows),
        "observer update": partial(nq.MinMaxObserver(rows).update, x),
        "torch.empty, which each result needs": partial(torch.empty, x.shape, dtype=x.dtype),
    }
    rounds = [
        [timeit.timeit(call, number=_CALLS) for call in calls.values()] for _ in range(_ROUNDS)
    ]
    for name, seconds in zip(calls, zip(*rounds, strict=True), strict=True):
        print(f"{name:40}{min(seconds) / _CALLS * 1e6:6.1f} µs")


if __name__ == "__main__":
    main()
