"""What PyTorch users pay: the cost of taking a tensor, and a training step of `FakeQuantize`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import nbquant as nq
from benchmarks.harness import Case, Contest


def cases() -> Iterator[Case]:
    # The peer is the same call on a NumPy array, so 0.5 allows twice its time.
    for dtype in ("float32", "bfloat16"):
        yield Case(f"call overhead, {dtype} tensor", 0.5, partial(call_overhead, dtype))
    for name, axis in ("tensor", None), ("channel", 0):
        yield Case(f"FakeQuantize forward and backward per {name}", 5, partial(training_step, axis))


def call_overhead(dtype: str) -> Contest:
    import torch

    values, qp = np.random.default_rng(0).normal(size=1024), nq.QParams("int8", 0.02)
    array, tensor = values.astype(dtype), torch.from_numpy(values).to(getattr(torch, dtype))
    return Contest(
        lambda: nq.fake_quantize(tensor, qp), {"NumPy input": lambda: nq.fake_quantize(array, qp)}
    )


def training_step(axis: int | None) -> Contest:
    import torch
    from torch.ao import quantization as ao

    from nbquant.torch import FakeQuantize

    torch.manual_seed(0)
    x, dy = torch.randn(1024, 4096, requires_grad=True), torch.randn(1024, 4096)
    observer = (
        ao.MovingAverageMinMaxObserver if axis is None else ao.MovingAveragePerChannelMinMaxObserver
    )

    def step(module: Any) -> Any:
        return lambda: torch.autograd.grad(module(x), x, dy)

    return Contest(
        step(FakeQuantize(nq.MovingAverageObserver(nq.Scheme("uint8", axis=axis)))),
        {
            "torch": step(ao.FakeQuantize(observer, 0, 255)),
            "torch fused": step(ao.FusedMovingAvgObsFakeQuantize(observer, 0, 255)),
        },
    )
