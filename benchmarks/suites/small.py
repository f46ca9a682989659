"""Calls on 1,024 values, where the time is that of the call and not of the loop."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import nbquant as nq
from benchmarks.checks import same
from benchmarks.compiled import compiled
from benchmarks.data import as_torch, normal
from benchmarks.harness import Call, Case, Contest, Peer
from benchmarks.suites import frameworks

_SHAPE, _BATCH = (1024,), 100
_SCALE, _ZERO = 0.02, 128


def cases() -> Iterator[Case]:
    yield Case("fake-quantize, a NumPy array", 3, partial(fake_quantize, on_tensor=False))
    yield Case("fake-quantize, a tensor", 1.5, partial(fake_quantize, on_tensor=True))
    yield Case("quantize", 1.5, quantize)
    yield Case("dequantize", 1, dequantize)
    yield Case("min-max", 0.8, minmax)
    yield Case("min-max observer update", 1, observer_update)
    yield Case("FakeQuantize forward and backward", 1, training_step)
    yield Case("dynamic quantize", 1 / 3, quantize_dynamic)
    yield Case("QParams from Python numbers", 1 / 2, lambda: _beside_quantize(_qparams))


_qparams = partial(nq.QParams, "uint8", _SCALE, _ZERO)


def _beside_torch(ours: Call, theirs: Call) -> Contest:
    return Contest(ours, {"torch": Peer(theirs, same)}, batch=_BATCH)


def _beside_quantize(ours: Call) -> Contest:
    yardstick = partial(nq.quantize, normal(_SHAPE), _qparams())
    return Contest(ours, {"nq.quantize": yardstick}, batch=_BATCH)


def _torch_quantize() -> Call:
    import torch

    return partial(torch.quantize_per_tensor, as_torch(normal(_SHAPE)), _SCALE, _ZERO, torch.quint8)


def fake_quantize(on_tensor: bool) -> Contest:
    import torch

    x, tensor = normal(_SHAPE), as_torch(normal(_SHAPE))
    return _beside_torch(
        partial(nq.fake_quantize, tensor if on_tensor else x, _qparams()),
        partial(torch.fake_quantize_per_tensor_affine, tensor, _SCALE, _ZERO, 0, 255),
    )


def quantize() -> Contest:
    return _beside_torch(partial(nq.quantize, normal(_SHAPE), _qparams()), _torch_quantize())


def dequantize() -> Contest:
    codes = nq.quantize(normal(_SHAPE), _qparams())
    return _beside_torch(partial(nq.dequantize, codes, _qparams()), _torch_quantize()().dequantize)


def minmax() -> Contest:
    return _beside_torch(partial(nq.minmax, normal(_SHAPE)), as_torch(normal(_SHAPE)).aminmax)


def observer_update() -> Contest:
    import torch
    from torch.ao.quantization import MinMaxObserver

    def formula(x: Any, low: Any, high: Any) -> None:
        low.clamp_(max=x.amin())
        high.clamp_(min=x.amax())

    def peer(call: Call, *extremes: Any) -> Peer:
        return Peer(call, lambda *_: same((ours.min, ours.max), extremes))

    x, ours, theirs = normal(_SHAPE), nq.MinMaxObserver(nq.Scheme("uint8")), MinMaxObserver()
    extremes = torch.tensor(torch.inf), torch.tensor(-torch.inf)
    peers = {
        "torch": peer(partial(theirs, as_torch(x)), theirs.min_val, theirs.max_val),
        "torch.compile": peer(compiled(formula, as_torch(x), *extremes), *extremes),
    }
    return Contest(partial(ours.update, x), peers, batch=_BATCH)


def training_step() -> Contest:
    return replace(frameworks.training_step(_SHAPE, axis=None), batch=_BATCH // 10)


def quantize_dynamic() -> Contest:
    return _beside_quantize(partial(nq.quantize_dynamic, normal(_SHAPE), nq.Scheme("uint8")))
