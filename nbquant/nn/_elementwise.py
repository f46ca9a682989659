"""Addition and ReLU of quantized activations."""

from typing import Any

import numpy as np

from nbquant._arithmetic.step import Site, Step, as_operand, from_operand
from nbquant._backend.device import Job
from nbquant._base.dtypes import FLOAT32, INT32, INTEGERS
from nbquant._base.eager import eager
from nbquant._interop.arrays import Source
from nbquant._lanes import Lanes, maximum, static
from nbquant._values.qparams import QParams, Quantized
from nbquant.nn import _operands
from nbquant.nn._output import code_limits, nearest_code
from nbquant.nn._product import Goal


@eager
def qadd(a: Quantized, b: Quantized, out_qparams: QParams | None = None, relu: bool = False) -> Any:
    """The float32 sum of the values of `a` and `b`, quantized with `out_qparams` if given.

    Shapes broadcast. The result is that of `dequantize`, `+` and `quantize`, in one pass.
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
    operands = [n for x in (left, right) for n in (x.affine.zero, _bits(x.affine.scale))]
    if goal.out is not None:
        operands += [_bits(goal.out.scale), *code_limits(goal.out)]
    result = source.result(goal.dtype)
    source.device.map(Job(_Add(goal.relu), inputs, (result,), uniform=tuple(operands)))
    return _operands.exported(left.device, result, out_qparams)


def _bits(scale: float) -> int:
    return as_operand(scale, FLOAT32)


@static
class _Add(Step):
    """The params are each input's zero point and scale, then any of the output's."""

    relu: bool

    def apply(self, site: Site, a: Lanes, b: Lanes) -> tuple[Lanes]:
        total = _value(a, *site.params[:2]) + _value(b, *site.params[2:4])
        if self.relu:
            total = maximum(total, 0.0)
        if len(site.params) == 4:
            return (total,)
        scale, *limits = site.params[4:]
        return (nearest_code(total / from_operand(scale, FLOAT32), *limits),)


def _value(code: Lanes, zero: Lanes, scale: Lanes) -> Lanes:
    return (code.to(INT32) - zero.to(INT32)).to(FLOAT32) * from_operand(scale, FLOAT32)


@eager
def qrelu(x: Quantized) -> Quantized:
    """Raises every code below the zero point to it. The qparams stay."""
    device, codes, affine = _operands.activation("x", x)
    source = Source("x", codes, INTEGERS)
    result = source.result(codes.dtype)
    source.device.map(Job(_AtLeast(), (source.array,), (result,), uniform=(affine.zero,)))
    return Quantized(device.export(result), x[1])


@static
class _AtLeast(Step):
    def apply(self, site: Site, code: Lanes) -> tuple[Lanes]:
        return (maximum(code, site.params[0].to(code.dtype)),)
