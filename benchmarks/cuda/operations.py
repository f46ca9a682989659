"""Each operation, and the same work in torch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import nbquant as nq
from benchmarks.hadamard import by_matmul
from benchmarks.harness import Call

COLUMNS = 4096
CALLS = 10


class Operation(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    #: torch's own operator, if it has one.
    builtin: Call | None = None
    #: The same in plain tensor operations, to run eagerly and compiled.
    formula: Call | None = None
    #: How many times the work must read its inputs.
    passes: int = 1

    def ours(self) -> Any:
        return self.function(*self.arguments)


def data(size: int, place: str) -> Tensor:
    generator = torch.Generator(place).manual_seed(0)
    return torch.randn(size // COLUMNS, COLUMNS, generator=generator, device=place)


def waited_for(call: Call, place: str) -> Call:
    """Queues several calls and then waits, so that launching overlaps running, as in a model."""

    def run() -> None:
        for _ in range(CALLS):
            call()
        torch.get_device_module(place).synchronize()

    return run


def _rows(x: Tensor) -> tuple[nq.QParams, Tensor, Tensor]:
    qp = nq.choose_qparams(x, nq.Scheme("uint8", axis=0))
    return qp, qp.scale, qp.zero_point


def _codes(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return (x / scale[:, None]).round() + zero[:, None]


def _quantize(x: Tensor) -> Operation:
    qp, scale, zero = _rows(x)
    builtin = partial(torch.quantize_per_channel, x, scale.double(), zero.long(), 0, torch.quint8)
    return Operation(
        nq.quantize, (x, qp), builtin, lambda: _codes(x, scale, zero).clamp(0, 255).byte()
    )


def _dequantize(x: Tensor) -> Operation:
    qp, scale, zero = _rows(x)
    q, theirs = nq.quantize(x, qp), _quantize(x).builtin()
    return Operation(
        nq.dequantize, (q, qp), theirs.dequantize, lambda: (q - zero[:, None]) * scale[:, None]
    )


def _fake_quantize(x: Tensor, dtype: torch.dtype = torch.float32) -> Operation:
    x, (qp, scale, zero) = x.to(dtype), _rows(x)

    def formula() -> Tensor:
        codes = _codes(x, scale, zero).clamp(0, 255)
        return ((codes - zero[:, None]) * scale[:, None]).to(dtype)

    builtin = partial(torch.fake_quantize_per_channel_affine, x, scale, zero, 0, 0, 255)
    return Operation(nq.fake_quantize, (x, qp), builtin, formula)


def _with_mask(x: Tensor) -> Operation:
    builtin = partial(
        torch.ops.aten.fake_quantize_per_tensor_affine_cachemask, x, 0.03, 0, -128, 127
    )
    qp = nq.QParams("int8", 0.03)
    return Operation(partial(nq.fake_quantize, return_mask=True), (x, qp), builtin)


def _straight_through(x: Tensor) -> Operation:
    (qp, scale, zero), dy = _rows(x), -x

    def formula() -> Tensor:
        codes = _codes(x, scale, zero)
        return torch.where((codes >= 0) & (codes <= 255), dy, 0)

    return Operation(nq.fake_quantize_backward, (dy, x, qp), formula=formula)


def _learnable(x: Tensor) -> Operation:
    (qp, scale, zero), dy = _rows(x), -x
    operator = torch.ops.aten._fake_quantize_learnable_per_channel_affine_backward
    builtin = partial(operator, dy, x, scale, zero.float(), 0, 0, 255)
    return Operation(nq.learnable_backward, (dy, x, qp), builtin)


def _histogram(x: Tensor) -> Operation:
    observer = nq.HistogramObserver(nq.Scheme("uint8"))
    return Operation(observer.update, (x,), partial(torch.histc, x, 2048), passes=2)


def _float8(x: Tensor) -> Operation:
    return Operation(
        nq.quantize,
        (x, nq.QParams("float8_e4m3fn", 0.01)),
        formula=lambda: (x / 0.01).clamp(-448, 448).to(torch.float8_e4m3fn),
    )


def _dynamic(x: Tensor, block: int) -> Operation:
    def formula() -> Tensor:
        groups = x.view(-1, block)
        scale = groups.abs().amax(1, keepdim=True).clamp(min=2**-23) / 7.5
        return ((groups / scale).round().clamp(-8, 7) * scale).view_as(x)

    scheme = nq.Scheme("int4", "symmetric", block=block)
    return Operation(nq.fake_quantize_dynamic, (x, scheme), formula=formula)


def _hadamard(x: Tensor, block: int) -> Operation:
    return Operation(nq.hadamard, (x, block), by_matmul(x, block))


def _pack(x: Tensor) -> Operation:
    q = (x.abs() * 4).clamp(max=15).byte()
    return Operation(nq.pack, (q, 4), formula=lambda: q[:, ::2] | q[:, 1::2] << 4, passes=2)


def _unpack(x: Tensor) -> Operation:
    q = _pack(x).ours()
    return Operation(
        nq.unpack, (q, 4, COLUMNS), formula=lambda: torch.stack([q & 15, q >> 4], -1).flatten(1)
    )


def _embedding_bag(x: Tensor) -> Operation:
    table = nq.encode(x.view(-1, 128), "rowwise8")
    indices = torch.randperm(len(table), device=x.device)
    offsets = torch.arange(0, len(table), 32, device=x.device)
    builtin = partial(
        torch.ops.quantized.embedding_bag_byte_rowwise_offsets, table, indices, offsets
    )
    return Operation(nq.embedding_bag, (table, "rowwise8", indices, offsets), builtin)


#: The operations that torch also has.
WITH_PEERS: dict[str, Callable[[Tensor], Operation]] = {
    "quantize": _quantize,
    "dequantize": _dequantize,
    "fake-quantize": _fake_quantize,
    "fake-quantize, float16": partial(_fake_quantize, dtype=torch.float16),
    "fake-quantize with mask": _with_mask,
    "fake-quantize backward": _straight_through,
    "learnable backward": _learnable,
    "min-max": lambda x: Operation(nq.minmax, (x,), partial(torch.aminmax, x)),
    "histogram observer update": _histogram,
    "float8 quantize": _float8,
    "dynamic fake-quantize, rows": partial(_dynamic, block=COLUMNS),
    "dynamic fake-quantize, groups of 128": partial(_dynamic, block=128),
    "Hadamard, blocks of 128": partial(_hadamard, block=128),
    "Hadamard, rows": partial(_hadamard, block=COLUMNS),
    "pack 4 bits": _pack,
    "unpack 4 bits": _unpack,
    "embedding bag": _embedding_bag,
}
ALL = WITH_PEERS | {
    "gradient mask": lambda x: Operation(nq.gradient_mask, (x, _rows(x)[0])),
    "apply mask": lambda x: Operation(nq.apply_mask, (x, x > 0)),
    "MXFP4 quantize": lambda x: Operation(nq.quantize_dynamic, (x, nq.MXFP4)),
    "MXFP8 quantize, bfloat16": lambda x: Operation(nq.quantize_dynamic, (x.bfloat16(), nq.MXFP8)),
    "NF4 quantize": lambda x: Operation(nq.quantize_dynamic, (x, nq.NF4)),
    "Hadamard with a seed, bfloat16": lambda x: Operation(
        partial(nq.hadamard, seed=0), (x.bfloat16(), COLUMNS)
    ),
    "rowwise8 encode": lambda x: Operation(nq.encode, (x, "rowwise8")),
    "rowwise8 decode": lambda x: Operation(nq.decode, (nq.encode(x, "rowwise8"), "rowwise8")),
    "q4_0 encode": lambda x: Operation(nq.encode, (x, "q4_0")),
    "q4_0 decode": lambda x: Operation(nq.decode, (nq.encode(x, "q4_0"), "q4_0")),
}
