"""Quantized weights and a bias, ready to multiply activations.

Kernels multiply raw codes, moved into the range of their instruction's operands, and zero points
are corrected for after:

    sum (x - zx)(w - zw)  =  sum x w  -  zw * sum x  -  zx * sum (w - zw)

The terms may wrap in int32. The total is exact whenever it fits, which is checked beforehand.
"""

import operator
from typing import Any, NamedTuple

import numpy as np

from nbquant._backend.job import Array
from nbquant._base import checks
from nbquant._base.dtypes import COMPUTE_DTYPE, FLOAT32, INT8, INT16, INT32, INT64, INTEGERS, UINT8
from nbquant._ops.quantized import Quantized
from nbquant.nn import _operands
from nbquant.nn._gemm import Panels
from nbquant.nn._operands import Affine
from nbquant.nn._output import (
    INT32_MAX,
    REQUANTIZATIONS,
    OutputStage,
    Sums,
    output_stage,
    per_channel,
    plain_sums,
)
from nbquant.nn._runners import AT_ONCE, Runner
from nbquant.nn._window import Window


class Goal(NamedTuple):
    """What a call returns: codes of `out`, else floats, or the bare sums."""

    out: Affine | None = None
    relu: bool = False
    bare: bool = False

    @classmethod
    def checked(cls, out_qparams: Any, relu: Any) -> "Goal":
        return cls(_operands.output_affine(out_qparams), checks.flag("relu", relu))

    @property
    def dtype(self) -> np.dtype:
        return INT32 if self.bare else FLOAT32 if self.out is None else self.out.format.dtype


BARE_SUMS = Goal(bare=True)


class Product:
    """`weight` has codes of shape `(groups, columns, length)`. Nothing passed in is kept."""

    def __init__(
        self,
        weight: _operands.Weight,
        bias: Any,
        requantization: Any,
        depthwise: bool = False,
        has_small_inputs: bool = False,
    ) -> None:
        codes, self._scale, zero = weight
        self._requantization = checks.choice("requantization", requantization, REQUANTIZATIONS)
        self._bias = _checked_bias(bias, zero.size)
        centered = codes.astype(INT16, order="C").reshape(zero.size, codes.shape[-1])
        centered -= zero.astype(INT16)[:, None]
        self._totals = centered.sum(1, INT64)
        if codes.dtype == UINT8:
            codes, zero = (codes ^ 128).view(INT8), zero - 128
        self._panels = Panels(
            codes.reshape(1, *centered.shape) if depthwise else codes, depthwise, has_small_inputs
        )
        self._zero = per_channel(zero, INT32) if zero.any() else None
        self._magnitudes = np.abs(centered).sum(1, INT64)
        self._latest: tuple[Any, Any] = (None, None)

    # The private names are in the pickles of version 0.1.0.
    bias = property(operator.attrgetter("_bias"))
    requantization = property(operator.attrgetter("_requantization"))

    @property
    def nbytes(self) -> int:
        arrays = (self._panels.data, *vars(self).values())
        return sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))

    def arguments(self) -> dict[str, Any]:
        """Plain values, from which `from_arguments` makes a product with the same results."""
        codes, channels = self._panels.unpacked(), self._bias.size
        zero = np.zeros(channels, INT64) if self._zero is None else self._zero[:channels]
        return {
            "codes": codes,
            "scale": self._scale,
            "zero": zero.astype(INT64),
            "bias": self._bias,
            "requantization": self._requantization,
            "depthwise": self._panels.depthwise,
        }

    @classmethod
    def from_arguments(
        cls, codes: np.ndarray, scale: np.ndarray, zero: np.ndarray, **options: Any
    ) -> "Product":
        if codes.dtype == INT16:
            # Earlier releases held a depthwise layer's codes less their zero points.
            zero = np.clip(0, -128 - codes[0].min(1), 127 - codes[0].max(1)).astype(INT64)
            codes = (codes + zero[:, None]).astype(INT8)
        return cls(_operands.Weight(codes, scale, zero), **options)

    def _lift(self, x: Affine) -> int:
        """What the kernel adds to each code of `x`, by flipping its top bit."""
        return x.lift - 128 if self._panels.takes_signed_bytes else x.lift

    def stage(self, x: Affine, goal: Goal) -> OutputStage:
        """The output stage. The latest is kept, since a layer's qparams seldom change."""
        key, stage = self._latest
        if key != (x, goal):
            stage = self._new_stage(x, goal)
            self._latest = (x, goal), stage
        return stage

    def _new_stage(self, x: Affine, goal: Goal) -> OutputStage:
        bound = self._magnitudes * x.reach
        if bound.max(initial=0) > INT32_MAX:
            raise ValueError(
                f"the sums of output channel {bound.argmax()} could reach {bound.max()}, more than "
                f"int32 holds: split the reduction of {self._panels.shape[-1]} products"
            )
        offset = -(x.zero + self._lift(x)) * self._totals
        if goal.bare:
            return plain_sums(offset)
        sums = Sums(offset, bound, x.scale, self._scale)
        return output_stage(sums, self._bias, goal.out, goal.relu, self._requantization)

    def run(
        self,
        stage: OutputStage,
        x: Affine,
        codes: Array,
        out: Array,
        window: Window,
        runner: Runner = AT_ONCE,
    ) -> None:
        """`codes` and `out` are dense, with the channels of a pixel together."""
        lift = self._lift(x)
        image = (codes.view(UINT8), abs(lift), x.zero + lift)
        out = out.view(UINT8) if out.dtype.itemsize == 1 else out
        self._panels.multiply(image, window, self._zero, stage, out, runner)


def filter_product(
    filters: _operands.Weight,
    groups: int,
    bias: Any,
    requantization: Any,
    has_small_inputs: bool = False,
) -> Product:
    """For a convolution's codes, of shape `(outputs, inputs / groups, height, width)`."""
    outputs, depth, height, width = filters.codes.shape
    matrices = filters.codes.transpose(0, 2, 3, 1).reshape(groups, -1, height * width * depth)
    is_depthwise = depth == 1 and outputs == groups
    return Product(
        filters._replace(codes=matrices), bias, requantization, is_depthwise, has_small_inputs
    )


def _checked_bias(value: Any, channels: int) -> np.ndarray:
    if value is None:
        return np.zeros(channels, INT64)
    if isinstance(value, Quantized):
        raise TypeError("bias must be an array, not a Quantized: pass its int32 codes")
    # Python ints must stay integers.
    if isinstance(value, list | tuple):
        value = _operands.host_array("bias", value)[1]
    bias = _operands.bias(value, channels, (*INTEGERS, *COMPUTE_DTYPE))
    if bias.dtype not in INTEGERS:
        return _operands.finite_bias(bias)
    _operands.check_bias(bias, bias == bias.astype(INT32), "within int32")
    return bias.astype(INT64)
