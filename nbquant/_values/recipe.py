"""`Recipe`: the record inside a `Scheme`, which is how the rest of the package reads one."""

import functools
import math

import ml_dtypes
import numpy as np

from nbquant._arithmetic.scales import Choose, Limits, TensorLimits, middle, reach
from nbquant._arithmetic.statistics import Extremes, LargestMagnitude
from nbquant._arithmetic.step import Step, as_operand
from nbquant._backend.device import Device
from nbquant._backend.job import Array
from nbquant._base.blocks import Granularity
from nbquant._base.dtypes import E8M0
from nbquant._base.float_mode import with_subnormals
from nbquant._base.formats import Int
from nbquant._values.rule import Rule
from nbquant._values.scaling import Scales, Scaling

#: The ranges that a search tries between the whole and half of it, unless a scheme names a number.
DEFAULT_STEPS = 20
_SMALLEST_NORMAL = 2.0**-126


class Recipe:
    """The steps that choose scales, and their operands. `rule` has any reduced range."""

    def __init__(
        self,
        rule: Rule,
        granularity: Granularity,
        choose: Choose,
        min_scale: float | None,
        tensor_scale: bool | float,
        clip_search: int,
        from_mean: bool,
    ) -> None:
        self.rule = rule
        self.granularity = granularity
        self.choose = choose
        self.scale_format = choose.scale_format
        self.tensor_scale = tensor_scale
        self.clip_search = clip_search
        self.from_mean = from_mean
        self.largest_scale = float(ml_dtypes.finfo(self.scale_format).max)
        self.smallest_scale = self._usable(min_scale)
        self._limits: dict[np.dtype, Limits] = {}

    def statistic(self, dtype: np.dtype) -> Step:
        """The reduction that the choice of scales starts from."""
        if self.choose.mapping != "symmetric":
            return Extremes(dtype)
        is_mx = self.granularity.block is not None and self.scale_format == E8M0
        return LargestMagnitude(dtype, not is_mx)

    def limits(self, dtype: np.dtype) -> Limits:
        """The operands of `choose`, for statistics of `dtype`."""
        if dtype not in self._limits:
            format, zero = self.rule.format, middle(self.rule.format)
            if self.choose.mapping == "symmetric" and zero % 1 and abs(zero) > 2**23:
                raise ValueError(f"the middle of {format} must be a float32, for its zero point")
            with with_subnormals():
                self._limits[dtype] = Limits.of(format, self.choose, self.smallest_scale, dtype)
        return self._limits[dtype]

    @np.errstate(over="ignore")
    def tensor_limits(self, dtype: np.dtype) -> TensorLimits:
        """The operands of `ChooseTensorScale`."""
        divisor = reach(self.rule.format) * self.largest_scale
        smallest = _SMALLEST_NORMAL / min(self.smallest_scale, 1)
        return TensorLimits(as_operand(divisor, dtype), as_operand(smallest, dtype))

    def scaling(self, device: Device, arrays: tuple[Array, ...]) -> Scaling:
        """`arrays` are the fields of `Scales`."""
        scales = tuple.__new__(Scales, arrays)
        return Scaling(self.rule, self.granularity, self.scale_format, device, scales)

    @with_subnormals()
    def _usable(self, min_scale: float | None) -> float:
        """`min_scale` or its default, raised to a usable value of the scale format."""
        is_power = self.scale_format == E8M0
        plain = isinstance(self.rule.format, Int) and not is_power and self.tensor_scale is False
        wanted = min_scale or (2.0**-23 if plain else 0.0)
        # A whole scale must not underflow, nor its reciprocal overflow.
        usable = 2.0**-149 if self.rule.arithmetic == "divide" else _SMALLEST_NORMAL
        if not isinstance(self.tensor_scale, bool):
            usable /= self.tensor_scale
        limits = ml_dtypes.finfo(self.scale_format)
        lowest = max(float(limits.smallest_subnormal), 0 if is_power else _SMALLEST_NORMAL)
        wanted = max(wanted, usable, lowest)
        exponent = max(math.frexp(wanted)[1] - 1, limits.minexp)
        spacing = math.ldexp(1, exponent - limits.nmant)
        return math.ceil(wanted / spacing) * spacing


#: Equal schemes get one recipe, and so the same routines. `tensor_scale=True` is not 1.0.
shared_recipe = functools.lru_cache(maxsize=1024, typed=True)(Recipe)
