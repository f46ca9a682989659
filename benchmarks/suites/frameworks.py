"""A training step of `FakeQuantize`, beside torch's modules and a compiled formula."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import nbquant as nq
from benchmarks.checks import close, each, same
from benchmarks.compiled import compiled
from benchmarks.data import SHAPE, as_torch, normal
from benchmarks.harness import Call, Case, Contest, Peer


def cases() -> Iterator[Case]:
    for name, axis in ("tensor", None), ("channel", 0):
        prepare = partial(training_step, SHAPE, axis)
        modules = {"torch": 5, "torch fused": 5}
        yield Case(f"FakeQuantize forward and backward per {name}", 1, prepare, modules)


def training_step(shape: tuple[int, ...], axis: int | None) -> Contest:
    import torch
    from torch.ao import quantization as ao

    from nbquant.torch import FakeQuantize

    x, dy = as_torch(normal(shape)).requires_grad_(), as_torch(normal(shape, seed=1))
    scheme = nq.Scheme("uint8", axis=axis)
    observer = (
        ao.MovingAverageMinMaxObserver if axis is None else ao.MovingAveragePerChannelMinMaxObserver
    )

    def step(forward: Call) -> Call:
        def call() -> object:
            y = forward()
            return y, torch.autograd.grad(y, x, dy)

        return call

    # torch multiplies by a reciprocal, which moves a rare tie. Its fused module also works out the
    # scale in float64, so that may be an ulp off, and with it each value, of up to 255 steps.
    scale = nq.choose_qparams(normal(shape), scheme).scale.reshape(-1, 1).astype(np.float64)
    check = each(close(noise=scale * 2**-14, step=scale, share=2**-16), same)
    forwards = {
        "torch": partial(ao.FakeQuantize(observer, 0, 255), x),
        "torch fused": partial(ao.FusedMovingAvgObsFakeQuantize(observer, 0, 255), x),
        "torch.compile": _compiled_forward(x, axis),
    }
    return Contest(
        step(partial(FakeQuantize(nq.MovingAverageObserver(scheme)), x)),
        {name: Peer(step(forward), check) for name, forward in forwards.items()},
    )


def _compiled_forward(x: Any, axis: int | None) -> Call:
    """A formula, as torch's modules branch on tensors and call operators that stay eager."""
    others = [other for other in range(x.ndim) if other != axis]

    def extremes(values: Any) -> tuple[Any, Any]:
        return values.amin(others, keepdim=True), values.amax(others, keepdim=True)

    def formula(x: Any, low: Any, high: Any) -> Any:
        values = x.detach()
        for average, extreme in zip((low, high), extremes(values), strict=True):
            average += 0.01 * (extreme - average)
        low, high = low.clamp(max=0), high.clamp(min=0)
        scale = ((high - low) / 255).clamp(min=2**-23)
        zero = (-low / scale).round().clamp(0, 255)
        unclamped = (values * (1 / scale)).round() + zero
        codes = unclamped.clamp(0, 255)
        # A comparison would be kept for the backward pass as bools, which Inductor stores slowly.
        mask = (1 - (codes - unclamped).abs().clamp(max=1)).byte()
        # The second term is zero, and has the straight-through gradient.
        return (codes - zero) * scale + (x - values) * mask

    return compiled(formula, x, *extremes(x.detach()))
