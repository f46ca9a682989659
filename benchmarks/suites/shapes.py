"""Awkward shapes and dtypes of 4M values, beside the same op on its easiest input."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import nbquant as nq
from benchmarks.data import SHAPE, normal
from benchmarks.harness import Call, Case, Contest


class Input(NamedTuple):
    shape: tuple[int, ...] = SHAPE
    axis: int | None = None
    block: Any = None
    dtype: str = "float32"
    transposed: bool = False
    rounding: str = "nearest_even"
    format: Any = "int8"


_EASIEST = Input(axis=0)
_INPUTS = {
    "one huge row": Input((1, 1 << 22), axis=0),
    "last axis": Input(axis=1),
    "last axis of 3": Input((1_398_101, 3), axis=1),
    "NCHW with 7x7 planes": Input((167, 512, 7, 7), axis=1),
    **{f"rows of {n}": Input(((1 << 22) // n, n), axis=0) for n in (3, 8, 24, 64)},
    **{f"groups of {n}": Input(block=n) for n in (16, 32)},
    "groups of 32 in rows of 100": Input((41_943, 100), block=32),
    "groups along the first axis": Input(axis=0, block=32),
    "tiles": Input(block=(128, 128)),
    "transposed": Input(axis=0, transposed=True),
    **{dtype: Input(axis=0, dtype=dtype) for dtype in ("float16", "bfloat16")},
    "stochastic": Input(axis=0, rounding="stochastic"),
}


def cases() -> Iterator[Case]:
    for op in ("fake-quantize", "min-max", "dynamic"):
        for name, given in _INPUTS.items():
            if op != "min-max" or given.rounding == _EASIEST.rounding:
                yield Case(f"{op}, {name}", 0.5, partial(against_easiest, op, given))
    for name, format in (("e3m3", nq.Float(3, 3)), ("e8m3", nq.Float(8, 3))):
        given = Input(axis=0, format=format)
        yield Case(
            f"fake-quantize, your own {name}", 0.5, partial(against_easiest, "fake-quantize", given)
        )
    for exponent in (15, 16, 17):
        yield Case(f"fake-quantize, 2**{exponent} values", 0.5, partial(near_switch, 1 << exponent))


def _call(op: str, given: Input) -> Call:
    x = normal(given.shape, given.dtype)
    x = x.T if given.transposed else x
    scheme = nq.Scheme(given.format, axis=given.axis, block=given.block, rounding=given.rounding)
    if op == "min-max":
        return partial(nq.minmax, x, given.axis, given.block)
    if op == "dynamic":
        return partial(nq.fake_quantize_dynamic, x, scheme, seed=0)
    return partial(nq.fake_quantize, x, nq.choose_qparams(x, scheme), seed=0)


def against_easiest(op: str, given: Input) -> Contest:
    return Contest(_call(op, given), {"rows of 4,096": _call(op, _EASIEST)})


def near_switch(size: int) -> Contest:
    """Values per second around the size at which the threads start."""
    peers = {"4M values": _call("fake-quantize", _EASIEST)}
    ours = _call("fake-quantize", Input((size // 4096, 4096), axis=0))
    return Contest(ours, peers, {"4M values": size / (1 << 22)})
