"""The types of the public signatures. A test compares each `Literal` with the table it names."""

from collections.abc import MutableSequence, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypeVar

import numpy as np

Rounding: TypeAlias = Literal[
    "nearest_even", "nearest_away", "nearest_up", "toward_zero", "floor", "ceil", "stochastic"
]
Arithmetic: TypeAlias = Literal["divide", "reciprocal", "reciprocal_fma", "reciprocal_add"]
MappingName: TypeAlias = Literal["affine", "symmetric", "float"]
ScaleRule: TypeAlias = Literal["floor", "ceil", "even", "rceil"]
Specials: TypeAlias = Literal["ieee", "fn", "fnuz", "none"]
LayoutName: TypeAlias = Literal[
    "rowwise8", "rowwise4", "rowwise2", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "mxfp4"
]
FloatName: TypeAlias = Literal["float16", "bfloat16", "float32", "float64"]
Float8Name: TypeAlias = Literal[
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
]
ScaleFormatName: TypeAlias = Literal["float32", "float16", "bfloat16", "float8_e8m0fnu", Float8Name]


class TorchDType(Protocol):
    @property
    def is_floating_point(self) -> bool: ...


#: A dtype or scalar type of NumPy, ml_dtypes, JAX or torch.
DType: TypeAlias = np.dtype | type | TorchDType
FloatDType: TypeAlias = FloatName | DType
ScaleFormat: TypeAlias = ScaleFormatName | DType


# A type variable that no argument solves takes its default, which Python 3.11 has no syntax for.
if TYPE_CHECKING:
    import typing_extensions

    ArrayT = typing_extensions.TypeVar("ArrayT", default=np.ndarray, covariant=True)
else:
    ArrayT = TypeVar("ArrayT", covariant=True)


class Foreign(Protocol[ArrayT]):
    """An array of class `ArrayT` from a library other than NumPy.

    NumPy's arrays are left out by having no hash, and its scalars by having no items to set.
    """

    @property
    def __class__(self) -> type[ArrayT]: ...  # type: ignore[override]
    @property
    def shape(self) -> Any: ...
    def __hash__(self) -> int: ...
    def __setitem__(self, index: Any, value: Any, /) -> Any: ...


class HasArray(Protocol):
    def __array__(self) -> Any: ...


class HasDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


class HasCudaInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...


#: Numbers, and nested sequences of them or of arrays. A `Sequence[Any]` would let `str` in.
Numbers: TypeAlias = (
    float | Sequence[float] | Sequence[Sequence[float]] | MutableSequence[Any] | tuple[Any, ...]
)
AnyArray: TypeAlias = HasArray | HasDLPack | HasCudaInterface
#: With `x: ArrayLike[ArrayT]`, a result of `ArrayT` is an array of the library of `x`. For NumPy's
#: arrays, numbers and lists it is an `np.ndarray` that claims no dtype or shape.
ArrayLike: TypeAlias = Foreign[ArrayT] | AnyArray | Numbers
#: An input that has no bearing on the type of the result.
Operand: TypeAlias = AnyArray | Numbers
#: A function returns its `out`, which is then what decides `ArrayT` for a NumPy input.
Out: TypeAlias = Foreign[ArrayT] | AnyArray | None
