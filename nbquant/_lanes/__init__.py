"""Arithmetic that is written once, like NumPy code, and compiled for every device.

A `traced` function runs while Numba compiles the kernel that calls it. Its arguments are `Lanes`
(a scalar or a SIMD vector) and `Buffer`s, and each operation on them emits one LLVM instruction.
So the result is vectorized by construction, nothing is promoted or fused behind the author's back,
and a Python `if` on a `Static` argument costs nothing at run time.
"""

from nbquant._lanes.emitter import Emitter, current_emitter, register_emitter
from nbquant._lanes.memory import Buffer, scratch
from nbquant._lanes.tables import Table
from nbquant._lanes.tracing import Static, StaticType, element_type, static, traced
from nbquant._lanes.values import (
    Lanes,
    ceil,
    clamp,
    concatenate,
    constant,
    copysign,
    floor,
    fma,
    iota,
    isfinite,
    isnan,
    maximum,
    minimum,
    rint,
    saturate,
    shrink,
    trunc,
    where,
)

__all__ = [
    "Buffer",
    "Emitter",
    "Lanes",
    "Static",
    "StaticType",
    "Table",
    "ceil",
    "clamp",
    "concatenate",
    "constant",
    "copysign",
    "current_emitter",
    "element_type",
    "floor",
    "fma",
    "iota",
    "isfinite",
    "isnan",
    "maximum",
    "minimum",
    "register_emitter",
    "rint",
    "saturate",
    "scratch",
    "shrink",
    "static",
    "traced",
    "trunc",
    "where",
]
