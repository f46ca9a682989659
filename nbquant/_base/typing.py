"""The types of the public signatures. A test compares the literals with the tables of options."""

from collections.abc import MutableSequence, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, TypeAlias, TypeVar

import numpy as np

Rounding: TypeAlias = Literal[
    "nearest_even", "nearest_away", "nearest_up", "toward_zero", "floor", "ceil", "stochastic"
]
Arithmetic: TypeAlias = Literal["divide", "reciprocal", "reciprocal_fma", "reciprocal_add"]
MappingName: TypeAlias = Literal["affine", "symmetric", "float"]
ScaleRule: TypeAlias = Literal["floor", "ceil", "even", "rceil"]
ScaleSource: TypeAlias = Literal["range", "mean_magnitude"]
Specials: TypeAlias = Literal["ieee", "fn", "fnuz", "none"]
LayoutName: TypeAlias = Literal[
    "rowwise8", "rowwise4", "rowwise2", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "mxfp4",
    "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs",
]  # fmt: skip
#: A layout's name, also as GGUF spells it.
LayoutLike: TypeAlias = Literal[
    LayoutName, "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4",
    "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS",
]  # fmt: skip
Integer: TypeAlias = int | np.integer
BlockLike: TypeAlias = Integer | Sequence[Integer | None] | None
ClipMethod: TypeAlias = Literal["mse", "percentile", "entropy"]
ImageLayout: TypeAlias = Literal["NCHW", "NHWC"]
Requantization: TypeAlias = Literal[
    "onnxruntime", "fbgemm", "fixed_point_single", "fixed_point_double"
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


class _Foreign(Protocol[ArrayT]):
    """An array of class `ArrayT`. NumPy's are left out by having no hash."""

    @property  # type: ignore[misc]
    def __class__(self) -> type[ArrayT]: ...  # type: ignore[override]
    def __hash__(self) -> int: ...


class DLPackArray(_Foreign[ArrayT], Protocol[ArrayT]):
    def __dlpack__(self) -> Any: ...


class CudaArray(_Foreign[ArrayT], Protocol[ArrayT]):
    @property
    def __cuda_array_interface__(self) -> Any: ...


class DaskArray(_Foreign[ArrayT], Protocol[ArrayT]):
    @property
    def numblocks(self) -> Any: ...


class NumPyArray(Protocol):
    """Also the containers of pandas and xarray. It must match no `_Foreign` array."""

    __hash__: ClassVar[None]  # type: ignore[assignment]

    def __array__(self) -> Any: ...


class HasArray(Protocol):
    def __array__(self) -> Any: ...


#: Numbers, and nested sequences of them or of arrays. A `Sequence[Any]` would let `str` in.
Numbers: TypeAlias = (
    float
    | np.generic
    | Sequence[float]
    | Sequence[Sequence[float]]
    | MutableSequence[Any]
    | tuple[Any, ...]
)
AnyArray: TypeAlias = DLPackArray[ArrayT] | CudaArray[ArrayT] | DaskArray[ArrayT] | NumPyArray
#: With `x: ArrayLike[ArrayT]`, a result of `ArrayT` is an array of the library of `x`. For NumPy's
#: arrays, numbers and lists it is an `np.ndarray` that claims no dtype or shape.
ArrayLike: TypeAlias = AnyArray[ArrayT] | Numbers
#: An input that has no bearing on the type of the result.
Operand: TypeAlias = ArrayLike[Any] | HasArray
#: A function returns its `out`, which is then what decides `ArrayT` for a NumPy input.
Out: TypeAlias = AnyArray[ArrayT] | None
