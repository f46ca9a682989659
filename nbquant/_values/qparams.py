"""`QParams`: everything that is needed to quantize."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

import numpy as np

from nbquant._arithmetic.scales import zero_point_dtype
from nbquant._backend.device import Array, Device
from nbquant._base import checks
from nbquant._base.blocks import Block, Granularity
from nbquant._base.dtypes import BFLOAT16, E8M0, FLOAT16, FLOAT32, FLOAT64, UINT8
from nbquant._base.eager import eager
from nbquant._base.float_mode import with_subnormals
from nbquant._base.formats import BY_DTYPE, Format, FormatLike, as_format
from nbquant._interop.arrays import export_copy, take
from nbquant._values import scale_checks
from nbquant._values.rule import Rule, checked_rule
from nbquant._values.scaling import Scales, Scaling
from nbquant.cpu._device import HOST

SCALE_FORMATS: tuple[np.dtype, ...] = (
    FLOAT32,
    FLOAT16,
    BFLOAT16,
    E8M0,
    *(dtype for dtype, format in BY_DTYPE.items() if format.bits == 8),
)


class QParams:
    """A format, scales and zero points, and how to round. Immutable, and validated once.

    `axis` alone gives each channel a scale. `block=n` gives one to each group of `n` along `axis`
    (the last by default), and `block=(m, n, ...)` one to each tile, where None is a whole axis.
    A zero point is one number or has the shape of the scale. With `saturate=False`, a value beyond
    a float format becomes infinite, or NaN if the format has no infinity.
    """

    __slots__ = ("_scaling",)
    _scaling: Scaling

    @eager
    def __init__(
        self,
        format: FormatLike,
        scale: Any,
        zero_point: Any = 0,
        *,
        axis: int | None = None,
        block: Block = None,
        rounding: str = "nearest_even",
        arithmetic: str = "divide",
        saturate: bool = True,
    ) -> None:
        rule = checked_rule(as_format(format), rounding, arithmetic, saturate)
        home, scale = scale_checks.host_numbers("scale", scale)
        scaling = _validated(
            rule, Granularity.checked(axis, block), FLOAT32, home, scale, zero_point
        )
        object.__setattr__(self, "_scaling", scaling)

    @classmethod
    @eager
    def from_stored(
        cls,
        format: FormatLike,
        stored_scale: Any,
        zero_point: Any = 0,
        *,
        tensor_scale: Any = None,
        axis: int | None = None,
        block: Block = None,
        rounding: str = "nearest_even",
        arithmetic: str = "divide",
        saturate: bool = True,
    ) -> QParams:
        """Builds qparams from scales as a format stores them: the inverse of `stored_scale`.

        The dtype of `stored_scale` is the scale format; uint8 is read as E8M0, which may be NaN.
        """
        rule = checked_rule(as_format(format), rounding, arithmetic, saturate)
        home, scale = scale_checks.host_numbers("stored_scale", stored_scale)
        scale = scale.view(E8M0) if scale.dtype == UINT8 else scale
        scale_format = checks.dtype("stored_scale's dtype", scale.dtype, SCALE_FORMATS)
        granularity = Granularity.checked(axis, block)
        scaling = _validated(rule, granularity, scale_format, home, scale, zero_point, tensor_scale)
        return qparams_from(scaling, cls)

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
    def scale_format(self) -> str:
        return self._scaling.scale_format.name

    @property
    def axis(self) -> int | None:
        return self._scaling.granularity.axis

    @property
    def block(self) -> Block:
        return self._scaling.granularity.block

    @property
    def rounding(self) -> str:
        return self._scaling.rule.rounding

    @property
    def arithmetic(self) -> str:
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

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild_qparams, self._scaling.arguments()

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
    return checks.instance(name, qp, QParams)._scaling  # noqa: SLF001


def qparams_from(scaling: Scaling, kind: type[QParams] = QParams) -> QParams:
    result = kind.__new__(kind)
    object.__setattr__(result, "_scaling", scaling)
    return result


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
        scale_checks.zero_points(rule.format, zero_point, scale.shape),
        tensor_scale,
    )
    scales = Scales(*(None if array is None else home.upload(array) for array in arrays))
    return Scaling(rule, granularity, scale_format, home, scales)


def rebuild_qparams(arguments: tuple[Any, ...], options: dict[str, Any]) -> QParams:
    """Pickles refer to this function by name."""
    return QParams.from_stored(*arguments, **options)


class Quantized(NamedTuple):
    """Codes and the qparams that give them meaning. `dequantize(*quantized)` reads them back."""

    codes: Any
    qparams: QParams
