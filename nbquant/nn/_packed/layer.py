"""`PackedLinear`."""

from __future__ import annotations

import reprlib
from typing import Any, Literal

import numpy as np

from nbquant._base.dtypes import BFLOAT16, COMPUTE_DTYPE, FLOAT16, FLOAT32
from nbquant._base.eager import eager
from nbquant._base.formats import Int
from nbquant._base.typing import ArrayLike, ArrayT, LayoutLike, Operand
from nbquant._ops.quantized import Packed, Quantized
from nbquant.nn import _operands
from nbquant.nn._packed.kernel import product_for
from nbquant.nn._packed.multipliers import InputRounding
from nbquant.nn._packed.weights import arranged_weight

_INPUT_DTYPES: tuple[np.dtype, ...] = (FLOAT32, FLOAT16, BFLOAT16)


class PackedLinear:
    """`x @ weight.T + bias` for float `x`, straight from a weight's packed codes, on the CPU.

    `layer(x)` takes float32, float16 or bfloat16 of any leading shape, sums in float32, and returns
    the dtype and the array type of `x`. It passes no gradient.

    Args:
        weight: `(out_features, in_features)`, in any format of up to 8 bits: a `Quantized`, a
            `Packed`, or the arguments of `decode`: `(bytes, layout)`, or for an odd width
            `(bytes, layout, count)`. It is copied.
        bias: A float for each output.
        activations: `"int8"` rounds each group of an input row to 8 bits, with a scale of its own.
            With integer weights that is up to three times as fast.

    Raises:
        TypeError: An argument or `x` has the wrong type or dtype.
        ValueError: A shape does not fit, or an array is on a GPU.

    >>> weight = nq.Quantized(np.int8([[1, 2], [-8, 7]]), nq.QParams("int4", 0.5))
    >>> nq.nn.PackedLinear(weight)(np.float32([2, 4]))
    array([5., 6.], dtype=float32)
    """

    @eager
    def __init__(
        self,
        weight: Quantized | Packed | tuple[Operand, LayoutLike] | tuple[Operand, LayoutLike, int],
        bias: Operand | None = None,
        *,
        activations: Literal["int8"] | Int | None = None,
    ) -> None:
        name = str(activations) if isinstance(activations, Int) else activations
        if not (name is None or (isinstance(name, str) and name == "int8")):
            raise ValueError(f"activations must be 'int8' or None, not {reprlib.repr(name)}")
        self._activations: Literal["int8"] | None = None if activations is None else "int8"
        self._arrangement, self._data = arranged_weight(weight)
        self._bias = None if bias is None else _checked_bias(bias, self.shape[0])
        self._product = product_for(
            self._arrangement, None if activations is None else InputRounding()
        )

    @eager
    def __call__(self, x: ArrayLike[ArrayT]) -> ArrayT:
        device, rows = _operands.host_array("x", x, _INPUT_DTYPES)
        return device.export(self._product.run(device, rows, self._data, self._bias))

    @property
    @eager
    def weight(self) -> Any:
        """A copy, in NumPy: a `Packed`, or the arguments of `decode` if it came in a layout."""
        return self._arrangement.restored(self._data)

    @property
    def bias(self) -> np.ndarray | None:
        """A copy, as float32."""
        return None if self._bias is None else self._bias.copy()

    @property
    def activations(self) -> Literal["int8"] | None:
        return self._activations

    @property
    def shape(self) -> tuple[int, int]:
        """That of the weight: `(out_features, in_features)`."""
        return self._arrangement.shape

    @property
    def nbytes(self) -> int:
        """The bytes that it holds: of codes, scales, zero points and the bias."""
        return self._data.nbytes + (0 if self._bias is None else self._bias.nbytes)

    def _options(self) -> dict[str, Any]:
        """The constructor's keywords."""
        return {"activations": self._activations}

    def __getstate__(self) -> dict[str, Any]:
        return {"weight": self.weight, "bias": self.bias} | self._options()

    def __setstate__(self, state: dict[str, Any]) -> None:
        PackedLinear.__init__(self, **state)

    def __repr__(self) -> str:
        outputs, inputs = self.shape
        return (
            f"PackedLinear(in_features={inputs}, out_features={outputs}, "
            f"activations={self._activations!r})"
        )


def _checked_bias(value: Any, outputs: int) -> np.ndarray:
    return _operands.finite_bias(_operands.bias(value, outputs, COMPUTE_DTYPE))
