"""Addition and ReLU of quantized activations."""

from typing import Any, NamedTuple, overload

import numpy as np

from nbquant._arithmetic.step import Site, Step, as_operand, from_operand
from nbquant._backend.job import Job
from nbquant._base.dtypes import FLOAT32, INT32, INTEGERS
from nbquant._base.eager import eager
from nbquant._base.typing import ArrayT
from nbquant._interop.arrays import Source
from nbquant._lanes import Lanes, maximum, static
from nbquant._ops.quantized import Quantized
from nbquant._values.qparams import QParams
from nbquant.nn import _operands
from nbquant.nn._output import code_limits, nearest_code
from nbquant.nn._product import Goal


@overload
def qadd(
    a: Quantized[ArrayT], b: Quantized, out_qparams: QParams, relu: bool = False
) -> Quantized[ArrayT]: ...
@overload
def qadd(
    a: Quantized[ArrayT], b: Quantized, out_qparams: None = None, relu: bool = False
) -> ArrayT: ...
@eager
def qadd(a: Quantized, b: Quantized, out_qparams: QParams | None = None, relu: bool = False) -> Any:
    """The float32 sum of the values of `a` and `b`, quantized with `out_qparams` if given.

    Shapes broadcast. The result is that of `dequantize`, `+` and `quantize`, in one pass.

    `relu` raises a negative sum to 0. Raises `ValueError` if the shapes do not broadcast.

    >>> qp = nq.QParams("int8", scale=0.5)
    >>> a = nq.Quantized(np.int8([1, 100]), qp)
    >>> nq.nn.qadd(a, a, qp).codes
    array([  2, 127], dtype=int8)
    """
    left, right = _operands.activation("a", a), _operands.activation("b", b)
    goal, first, second = Goal.checked(out_qparams, relu), left.codes, right.codes
    if first.shape != second.shape:
        try:
            first, second = np.broadcast_arrays(first, second)
        except ValueError:
            raise ValueError(
                f"a and b must have shapes that broadcast, not {first.shape} and {second.shape}"
            ) from None
    source = Source("a", first, INTEGERS)
    inputs = (source.array, source.companion("b", second, INTEGERS))
    terms = [n for x in (left, right) for n in (x.affine.zero, _bits(x.affine.scale))]
    out = [] if goal.out is None else [_bits(goal.out.scale), *code_limits(goal.out)]
    result = source.result(goal.dtype)
    source.device.map(Job(_Add(goal.relu), inputs, (result,), uniform=_Adding(*terms, *out)))
    return _operands.exported(left.device, result, out_qparams)


def _bits(scale: float) -> int:
    return as_operand(scale, FLOAT32)


class _Adding(NamedTuple):
    """The inputs' qparams, then for a result in codes its scale and `code_limits`."""

    a_zero: Any
    a_scale: Any
    b_zero: Any
    b_scale: Any
    scale: Any = None
    lowest: Any = None
    highest: Any = None
    zero: Any = None


@static
class _Add(Step):
    relu: bool

    def apply(self, site: Site, a: Lanes, b: Lanes) -> tuple[Lanes]:
        given: _Adding = site.uniform
        total = _value(a, given.a_zero, given.a_scale) + _value(b, given.b_zero, given.b_scale)
        if self.relu:
            total = maximum(total, 0.0)
        if given.scale is None:
            return (total,)
        steps = total / from_operand(given.scale, FLOAT32)
        return (nearest_code(steps, given.lowest, given.highest, given.zero),)


def _value(code: Lanes, zero: Lanes, scale: Lanes) -> Lanes:
    return (code.to(INT32) - zero.to(INT32)).to(FLOAT32) * from_operand(scale, FLOAT32)


@eager
def qrelu(x: Quantized[ArrayT]) -> Quantized[ArrayT]:
    """Raises every code below the zero point to it. The qparams stay.

    >>> qp = nq.QParams("int8", scale=0.5)
    >>> nq.nn.qrelu(nq.Quantized(np.int8([-3, 3]), qp)).codes
    array([0, 3], dtype=int8)
    """
    device, codes, affine = _operands.activation("x", x)
    source = Source("x", codes, INTEGERS)
    result = source.result(codes.dtype)
    source.device.map(Job(_AtLeast(), (source.array,), (result,), uniform=_Floor(affine.zero)))
    return Quantized(device.export(result), x[1])


class _Floor(NamedTuple):
    code: Any


@static
class _AtLeast(Step):
    def apply(self, site: Site, code: Lanes) -> tuple[Lanes]:
        return (maximum(code, site.uniform.code.to(code.dtype)),)
