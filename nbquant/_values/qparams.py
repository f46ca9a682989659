"""`QParams`: everything that is needed to quantize."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, TypedDict, Unpack, cast

import numpy as np

from nbquant._arithmetic.scales import zero_point_dtype
from nbquant._backend.device import Device
from nbquant._backend.job import Array
from nbquant._base import checks
from nbquant._base.blocks import TENSOR, Block, Granularity, checked_shape
from nbquant._base.dtypes import BFLOAT16, E8M0, FLOAT16, FLOAT32, FLOAT64, UINT8
from nbquant._base.eager import eager
from nbquant._base.float_mode import with_subnormals
from nbquant._base.formats import BY_DTYPE, Format, FormatLike
from nbquant._base.typing import Arithmetic, BlockLike, Integer, Operand, Rounding, ScaleFormatName
from nbquant._interop.arrays import export_copy, take
from nbquant._values import scale_checks
from nbquant._values.indexing import Index
from nbquant._values.rule import Rule, rule_for
from nbquant._values.scaling import Scales, Scaling
from nbquant.cpu._device import HOST

SCALE_FORMATS: tuple[np.dtype, ...] = (
    FLOAT32,
    FLOAT16,
    BFLOAT16,
    E8M0,
    *(dtype for dtype, format in BY_DTYPE.items() if format.bits == 8),
)


class _Changes(TypedDict, total=False):
    format: FormatLike
    scale: Operand
    stored_scale: Operand
    tensor_scale: Operand | None
    zero_point: Operand
    axis: Integer | None
    block: BlockLike
    rounding: Rounding
    arithmetic: Arithmetic
    saturate: bool


class QParams:
    """A format, scales and zero points, and how to round. Immutable, and validated once.

    `qp[index]` and `qp.T` are the qparams of `x[index]` and `x.T`.

    Args:
        format: An `Int`, `Float` or `Codebook`, or a name or dtype such as `"int8"`.
        scale: Positive and finite as float32, with a value for each block. Its library and device
            are those of every array that the qparams return.
        zero_point: One number, or an array in the shape of the scale.
        axis: Alone, it gives each channel along this axis a scale.
        block: `n` gives a scale to each group of `n` along `axis` (the last by default), and
            `(m, n, ...)` one to each tile, where None is a whole axis. Last blocks may be short.
        rounding: `"nearest_even"`, `"nearest_away"`, `"nearest_up"`, `"toward_zero"`, `"floor"`,
            `"ceil"` or `"stochastic"`.
        arithmetic: How the scale is applied: `"divide"`, `"reciprocal"`, `"reciprocal_fma"` or
            `"reciprocal_add"`.
        saturate: If False, a value beyond a float format becomes infinite, or NaN if the format
            has no infinity.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A name is unknown, or a scale or zero point is out of range or misshapen.

    >>> qp = nq.QParams("int8", [0.5, 2.0], axis=0)
    >>> nq.quantize([[1.0, 2.0], [4.0, 8.0]], qp).tolist()
    [[2, 4], [2, 4]]
    """

    __slots__ = ("_scaling",)
    _scaling: Scaling

    @eager
    def __init__(
        self,
        format: FormatLike,
        scale: Operand,
        zero_point: Operand = 0,
        *,
        axis: Integer | None = None,
        block: BlockLike = None,
        rounding: Rounding = "nearest_even",
        arithmetic: Arithmetic = "divide",
        saturate: bool = True,
    ) -> None:
        rule = rule_for(format, rounding, arithmetic, saturate)
        granularity = Granularity.checked(axis, block)
        if granularity is TENSOR and (scales := scale_checks.plain_scales(rule, scale, zero_point)):
            scaling = Scaling(rule, granularity, FLOAT32, HOST, scales)
        else:
            home, numbers = scale_checks.host_numbers("scale", scale)
            scaling = _validated(rule, granularity, FLOAT32, home, numbers, zero_point)
        object.__setattr__(self, "_scaling", scaling)

    @classmethod
    @eager
    def from_stored(
        cls,
        format: FormatLike,
        stored_scale: Operand,
        zero_point: Operand = 0,
        *,
        tensor_scale: Operand | None = None,
        axis: Integer | None = None,
        block: BlockLike = None,
        rounding: Rounding = "nearest_even",
        arithmetic: Arithmetic = "divide",
        saturate: bool = True,
    ) -> QParams:
        """Builds qparams from scales as a format stores them: the inverse of `stored_scale`.

        The dtype of `stored_scale` is the scale format; uint8 is read as E8M0, which may be NaN.
        `tensor_scale` is one number that multiplies every scale. The other arguments, and the
        errors, are those of `QParams`.

        >>> nq.QParams.from_stored("float4_e2m1fn", np.uint8([127, 129]), block=32).scale.tolist()
        [1.0, 4.0]
        """
        rule = rule_for(format, rounding, arithmetic, saturate)
        scale_format, home, scale = _stored(stored_scale)
        granularity = Granularity.checked(axis, block)
        scaling = _validated(rule, granularity, scale_format, home, scale, zero_point, tensor_scale)
        return qparams_from(scaling, cls)

    @eager
    def replace(self, **changes: Unpack[_Changes]) -> QParams:
        """Qparams like these, but for the arguments of `QParams` or `from_stored` that are given.

        `scale` is the whole scale, as float32, so it also drops the `tensor_scale`. To keep that,
        give `stored_scale`. If new scales have another shape, a zero point that is the same
        everywhere carries over.

        Raises:
            TypeError: A keyword is unknown, or `scale` comes with `stored_scale` or `tensor_scale`.
            ValueError: `QParams` would refuse the result.

        >>> nq.QParams("int8", 0.5).replace(format="int4", rounding="floor")
        QParams(int4, scale=0.5, zero_point=0, rounding='floor')
        """
        for name in changes:
            if name not in _Changes.__annotations__:
                allowed = ", ".join(_Changes.__annotations__)
                raise TypeError(f"each keyword must be one of {allowed}, not {name!r}")
        return qparams_from(_replaced(self._scaling, dict(changes)))

    @eager
    def __getitem__(self, index: Index) -> QParams:
        """The qparams of `x[index]`: `sliced`, for an index that needs no shape.

        Qparams know neither the rank of a per-channel array nor the length of a last block. If the
        meaning of the index depends on one, as that of `[-40:]` can, this raises `ValueError`.

        >>> qp = nq.QParams("int4", [[1, 2, 3], [4, 5, 6]], block=32)
        >>> qp[1:, 32:].scale.tolist()
        [[5.0, 6.0]]
        """
        return qparams_from(self._scaling.sliced(index))

    # Python would otherwise iterate with `__getitem__`, and for one scale it would never stop.
    __iter__ = None

    @eager
    def sliced(self, index: Index, shape: Sequence[int]) -> QParams:
        """The qparams of `x[index]`, where `x` has `shape`. The scales stay on their device.

        Args:
            index: As in NumPy: integers, slices, None and `...`. In place of the integers it may
                have one array of integers or booleans, with one axis. Along an axis that has
                blocks, it must be an integer or a slice. That slice must lie within a block, or
                start where one does and have a step of 1. With one scale, any index will do.
            shape: The shape of the array that these qparams go with.

        Raises:
            IndexError: The index is beyond the scales, or names too many axes.
            TypeError: It is not an index.
            ValueError: No qparams describe the result, or `shape` does not fit the scales.

        >>> qp = nq.QParams("int4", [1, 2, 3], block=32)
        >>> qp.sliced(np.s_[-40:], (72,)).scale.tolist()
        [2.0, 3.0]
        """
        return qparams_from(self._scaling.sliced(index, checked_shape(shape)))

    @eager
    def transpose(self, axes: Sequence[Integer] | np.ndarray | None = None) -> QParams:
        """The qparams of NumPy's `x.transpose(axes)`, or torch's `x.permute(axes)`.

        Args:
            axes: A sequence that names every axis once. None reverses them.

        Raises:
            TypeError: `axes` is not a sequence of integers.
            ValueError: It is not an order of the axes of an array that these qparams fit.

        >>> nq.QParams("int8", [1, 2], axis=1).transpose((0, 2, 3, 1)).axis
        3
        """
        return qparams_from(self._scaling.transposed(axes))

    @property
    def T(self) -> QParams:
        """The qparams of `x.T`, whose axes are reversed.

        >>> nq.QParams("int8", [[1, 2]], block=(4, 32)).T.block
        (32, 4)
        """
        return self.transpose()

    @property
    def format(self) -> Format:
        return self._scaling.rule.format

    @property
    @eager
    def scale(self) -> Any:
        """Each block's scale, as float32, with the tensor scale multiplied in."""
        return self._exported(self._scaling.whole_scale())

    @property
    @eager
    def zero_point(self) -> Any:
        """In the shape of the scale: integers, unless they were given or chosen as floats."""
        zero = self._scaling.scales.zero
        if zero is not None:
            return self._exported(zero)
        zeros = np.zeros(self._scaling.scales.block.shape, zero_point_dtype(self.format))
        return self._scaling.home.export(self._scaling.home.upload(zeros))

    @property
    @eager
    def stored_scale(self) -> Any:
        """Each block's scale as `scale_format`. `scale` is this times `tensor_scale`."""
        dtype, stored = self._scaling.scale_format, self._scaling.stored_scale()
        result = self._scaling.home.export(stored)
        # A library that lacks the dtype would get bits, which `from_stored` takes for E8M0.
        is_exact = dtype == E8M0 or take("stored_scale", result)[1].dtype == dtype
        return result if is_exact else self._scaling.home.download(stored)

    @property
    @eager
    def tensor_scale(self) -> Any:
        """The 0-d float32 factor of two-level formats such as NVFP4, or None."""
        tensor = self._scaling.scales.tensor
        return None if tensor is None else self._exported(tensor)

    @property
    def scale_format(self) -> ScaleFormatName:
        return cast(ScaleFormatName, self._scaling.scale_format.name)

    @property
    def axis(self) -> int | None:
        return self._scaling.granularity.axis

    @property
    def block(self) -> Block:
        return self._scaling.granularity.block

    @property
    def rounding(self) -> Rounding:
        return self._scaling.rule.rounding

    @property
    def arithmetic(self) -> Arithmetic:
        return self._scaling.rule.arithmetic

    @property
    def saturate(self) -> bool:
        return self._scaling.rule.saturate

    def _exported(self, array: Array) -> Any:
        if self._scaling.home is not HOST:
            return export_copy(self._scaling.home, array)
        view = array.view()
        view.flags.writeable = False
        return view

    def __getstate__(self) -> dict[str, Any]:
        """The arguments of `from_stored`, by name."""
        (format, stored, zero), options = self._scaling.arguments()
        return {"format": format, "stored_scale": stored, "zero_point": zero, **options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        object.__setattr__(self, "_scaling", scaling_of(QParams.from_stored(**state)))

    def _key(self) -> tuple[Any, ...]:
        (format, stored, zero), options = self._scaling.arguments()
        tensor = options.pop("tensor_scale")
        zero = np.broadcast_to(np.asarray(zero, FLOAT64) + 0, stored.shape)
        arrays = (stored.dtype, stored.shape, stored.tobytes(), zero.tobytes())
        return format, *arrays, None if tensor is None else float(tensor), *options.values()

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, QParams) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError("QParams are immutable: build new ones")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("QParams are immutable: build new ones")

    def __repr__(self) -> str:
        fields = [repr(self.format)]
        scale, zero = (
            self._scaling.home.download(self._scaling.whole_scale()),
            self._scaling.scales.zero,
        )
        zero = np.zeros(scale.shape, int) if zero is None else self._scaling.home.download(zero)
        for name, values in ("scale", scale), ("zero_point", zero):
            fields.append(f"{name}={values if values.size <= 4 else f'<{values.shape} array>'!s}")
        for name, default in _OPTIONS.items():
            if getattr(self, name) != default:
                fields.append(f"{name}={getattr(self, name)!r}")
        return f"QParams({', '.join(fields)})"


_OPTIONS = {
    "axis": None,
    "block": None,
    "rounding": "nearest_even",
    "arithmetic": "divide",
    "saturate": True,
}


def scaling_of(qp: Any, name: str = "qp") -> Scaling:
    """The record inside an argument that must be a `QParams`."""
    if type(qp) is not QParams:
        checks.instance(name, qp, QParams)
    return qp._scaling  # noqa: SLF001


def qparams_from(scaling: Scaling, kind: type[QParams] = QParams) -> QParams:
    result = kind.__new__(kind)
    object.__setattr__(result, "_scaling", scaling)
    return result


def _stored(stored_scale: Any) -> tuple[np.dtype, Device, np.ndarray]:
    """The format, the home and the values of stored scales."""
    home, scale = scale_checks.host_numbers("stored_scale", stored_scale)
    scale = scale.view(E8M0) if scale.dtype == UINT8 else scale
    return checks.dtype("stored_scale's dtype", scale.dtype, SCALE_FORMATS), home, scale


@with_subnormals()
def _replaced(old: Scaling, changes: dict[str, Any]) -> Scaling:
    (format, stored, zero), options = old.arguments()
    new = {"format": format, **options, **changes}
    rule = rule_for(new["format"], new["rounding"], new["arithmetic"], new["saturate"])
    scale_format, home, scale = old.scale_format, old.home, stored
    if "scale" in changes:
        if "stored_scale" in changes or changes.get("tensor_scale") is not None:
            raise TypeError(
                "scale must not be given with stored_scale or tensor_scale, its factors"
            )
        home, scale = scale_checks.host_numbers("scale", changes["scale"])
        scale_format, new["tensor_scale"] = FLOAT32, None
    elif "stored_scale" in changes:
        scale_format, home, scale = _stored(changes["stored_scale"])
    if scale.shape != stored.shape and np.unique(zero).size == 1:
        zero = np.ravel(zero)[0]
    granularity = Granularity.checked(new["axis"], new["block"])
    zero = changes.get("zero_point", zero)
    return _validated(rule, granularity, scale_format, home, scale, zero, new["tensor_scale"])


@with_subnormals()
def _validated(
    rule: Rule,
    granularity: Granularity,
    scale_format: np.dtype,
    home: Device,
    scale: np.ndarray,
    zero_point: Any,
    tensor_scale: Any = None,
) -> Scaling:
    scale_checks.check_rank(scale, granularity)
    scale = scale_checks.positive_float32("scale", scale, allow_nan=scale_format == E8M0)
    if tensor_scale is not None:
        tensor_scale = scale_checks.host_numbers("tensor_scale", tensor_scale)[1]
        if tensor_scale.size != 1:
            raise ValueError(f"tensor_scale must be one number, not shape {tensor_scale.shape}")
        tensor_scale = scale_checks.positive_float32("tensor_scale", tensor_scale.reshape(()))
    scale_checks.check_usable(rule, scale, tensor_scale)
    arrays = (
        scale,
        scale_checks.zero_points(rule, zero_point, scale.shape),
        tensor_scale,
    )
    scales = Scales(*(None if array is None else home.upload(array) for array in arrays))
    return Scaling(rule, granularity, scale_format, home, scales)


def rebuild_qparams(arguments: tuple[Any, ...], options: dict[str, Any]) -> QParams:
    """Older pickles refer to this function by name."""
    return QParams.from_stored(*arguments, **options)
