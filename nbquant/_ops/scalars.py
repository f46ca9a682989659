"""The steps of the array functions, one number at a time, for a user's own kernels."""

import functools
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from numba import TypingError, from_dtype, types

from nbquant._arithmetic import elementwise
from nbquant._arithmetic.equation import BlockScale, Shared
from nbquant._arithmetic.scales import zero_point_dtype
from nbquant._arithmetic.step import Site
from nbquant._base import checks
from nbquant._base.dtypes import BOOL, FLOAT32, FLOAT64, INT64, unsigned
from nbquant._base.float_mode import with_subnormals
from nbquant._base.formats import Float, Format, FormatLike, as_format
from nbquant._base.typing import Arithmetic, Integer, Rounding
from nbquant._lanes import Emitter, Lanes, constant
from nbquant._lanes.emitter import emitting
from nbquant._lanes.numba_internals import Inlined, as_dtype, without_fastmath
from nbquant._lanes.tables import constant_buffer
from nbquant._ops import apply
from nbquant._values.qparams import QParams
from nbquant._values.rule import Rule, checked_rule
from nbquant.cpu._scalars import VectorizableEmitter

_Real: TypeAlias = float | np.floating | np.integer
_ARRAY_ADVICE = ": pass one element, such as a[i], or a[()] if the array has no axes"


class _Function(Inlined):
    """Compiled code gets a step's instructions in place. Python gets the array function."""

    name: ClassVar[str]

    def __init__(self, rule: Rule) -> None:
        self._rule, format = rule, rule.format
        self._code_dtype = unsigned(format.dtype) if isinstance(format, Float) else format.dtype
        super().__init__(self.name, self._define)
        self.__doc__ = type(self).__doc__

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._rule.options.items())
        return f"scalar_functions({self._rule.format}, {options}).{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild_scalar_function, (self.name, self._rule.format, *self._rule.options.values())

    def _define(self, typing_context: Any, x: Any, scale: Any, zero_point: Any = None) -> Any:
        """The signature for these Numba types, and the function that emits the call."""
        x = _number_type("x", x)
        dtype = FLOAT32 if x == types.float32 else FLOAT64
        return self._typed(self._result_dtype(dtype), dtype, dtype, x, scale, zero_point)

    def _result_dtype(self, dtype: np.dtype) -> np.dtype:
        return dtype

    def _step(self, dtype: np.dtype) -> elementwise.RuleStep:
        raise NotImplementedError

    def _typed(
        self,
        result: np.dtype,
        dtype: np.dtype,
        taken_as: np.dtype,
        first: Any,
        scale: Any,
        zero_point: Any,
        *others: Any,
    ) -> Any:
        """The step computes in `dtype`, and is given its first argument `taken_as` that."""
        scale = _number_type("scale", scale)
        zero_point = types.none if _is_none(zero_point) else _number_type("zero_point", zero_point)

        @with_subnormals()
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            with emitting(builder, context, _emitter_for(builder)), without_fastmath(builder):
                x = Lanes(values[0], as_dtype(first)).to(taken_as)
                zero = None if _is_none(zero_point) else Lanes(values[2], as_dtype(zero_point))
                site = self._site(Lanes(values[1], as_dtype(scale)), zero, dtype)
                return self._step(dtype).apply(site, x)[0].to(result).value

        return from_dtype(result)(first, scale, zero_point, *others), generate

    def _site(self, scale: Lanes, zero: Lanes | None, dtype: np.dtype) -> Site:
        """With the scale and the zero point in the dtypes that `QParams` keeps them in."""
        if zero is not None:
            is_float = zero.dtype.kind == "f"
            zero = zero.to(FLOAT32 if is_float else zero_point_dtype(self._rule.format))
        operands = tuple(
            constant(operand, INT64) if isinstance(operand, int) else constant_buffer(operand)
            for operand in self._rule.host_operands(dtype)
        )
        return Site(constant(0, INT64), BlockScale(scale.to(FLOAT32), zero), Shared(), operands)

    def _qparams(self, scale: Any, zero_point: Any) -> QParams:
        zero_point = 0 if zero_point is None else _number("zero_point", zero_point)
        return QParams(self._rule.format, _number("scale", scale), zero_point, **self._rule.options)


class _Quantize(_Function):
    """`quantize(x, scale, zero_point=None)`: the code, or for a float format its unsigned bits."""

    name = "quantize"

    def __call__(self, x: _Real, scale: _Real, zero_point: _Real | None = None) -> Any:
        codes = apply.quantize(_real(x), self._qparams(scale, zero_point))
        return codes.view(self._code_dtype)[()]

    def _result_dtype(self, dtype: np.dtype) -> np.dtype:
        return self._code_dtype

    def _step(self, dtype: np.dtype) -> elementwise.RuleStep:
        return elementwise.Quantize(self._rule.method)


class _Dequantize(_Function):
    """`dequantize(q, scale, zero_point=None, dtype=None)`: the value, as float32 by default."""

    name = "dequantize"

    def __call__(
        self, q: Integer, scale: _Real, zero_point: _Real | None = None, dtype: Any = None
    ) -> Any:
        format = self._rule.format
        dtype = FLOAT32 if dtype is None else checks.dtype("dtype", dtype, (FLOAT32, FLOAT64))
        checks.integer("q", _number("q", q))
        if isinstance(format, Float):
            q = self._code_dtype.type(checks.integer("q", q, 0, (1 << format.bits) - 1))
        return apply.dequantize(q, self._qparams(scale, zero_point), dtype)[()]

    def _define(
        self, typing_context: Any, q: Any, scale: Any, zero_point: Any = None, dtype: Any = None
    ) -> Any:
        if not isinstance(q, types.Integer):
            raise TypingError(f"q must be an integer, not {q}{_advice(q)}")
        q, dtype = types.unliteral(q), types.none if dtype is None else dtype
        wanted = dtype.dtype if isinstance(dtype, types.DTypeSpec) else dtype
        if not (_is_none(dtype) or (wanted is not dtype and wanted in types.real_domain)):
            raise TypingError(f"dtype must be np.float32 or np.float64, not {dtype}")
        result = FLOAT64 if wanted == types.float64 else FLOAT32
        taken_as = self._code_dtype if isinstance(self._rule.format, Float) else as_dtype(q)
        return self._typed(result, result, taken_as, q, scale, zero_point, dtype)

    def _step(self, dtype: np.dtype) -> elementwise.RuleStep:
        return elementwise.Dequantize(self._rule.method, dtype)


class _FakeQuantize(_Function):
    """`fake_quantize(x, scale, zero_point=None)`: the value of the code of `x`. NaN stays."""

    name = "fake_quantize"

    def __call__(self, x: _Real, scale: _Real, zero_point: _Real | None = None) -> Any:
        return apply.fake_quantize(_real(x), self._qparams(scale, zero_point))[()]

    def _step(self, dtype: np.dtype) -> elementwise.RuleStep:
        return elementwise.RoundTrip(self._rule.method, False)


class _InRange(_Function):
    """`in_range(x, scale, zero_point=None)`: False if `x` is clamped or NaN."""

    name = "in_range"

    def __call__(self, x: _Real, scale: _Real, zero_point: _Real | None = None) -> Any:
        return apply.gradient_mask(_real(x), self._qparams(scale, zero_point))[()]

    def _result_dtype(self, dtype: np.dtype) -> np.dtype:
        return BOOL

    def _step(self, dtype: np.dtype) -> elementwise.RuleStep:
        return elementwise.GradientMask(self._rule.method)


def _emitter_for(builder: Any) -> type[Emitter]:
    if not builder.module.triple.startswith("nvptx"):
        return VectorizableEmitter
    from nbquant.cuda._scalars import ExactGpuEmitter

    return ExactGpuEmitter


def _is_none(kind: Any) -> bool:
    return kind is None or kind == types.none


def _advice(kind: Any) -> str:
    return _ARRAY_ADVICE if isinstance(kind, types.Array | np.ndarray) else ""


def _number_type(name: str, kind: Any) -> Any:
    if not (isinstance(kind, types.Integer) or kind in types.real_domain):
        raise TypingError(
            f"{name} must be a float32, float64 or integer, not {kind}{_advice(kind)}"
        )
    return types.unliteral(kind)


def _number(name: str, value: Any) -> Any:
    """Python takes what compiled code takes, so that a function means the same in both."""
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.float32):
        found = f"{type(value).__name__}{_advice(value)}"
        raise TypeError(f"{name} must be a float32, float64 or integer, not {found}")
    return value


def _real(x: Any) -> Any:
    return x if isinstance(_number("x", x), np.float32) else np.float64(x)


class ScalarFunctions(NamedTuple):
    """What `scalar_functions` returns. It can be an argument of a compiled function.

    >>> nq.scalar_functions("int8").quantize(1.3, 0.5)
    np.int8(3)
    """

    quantize: _Quantize
    dequantize: _Dequantize
    fake_quantize: _FakeQuantize
    in_range: _InRange


def scalar_functions(
    format: FormatLike,
    *,
    rounding: Rounding = "nearest_even",
    arithmetic: Arithmetic = "divide",
    saturate: bool = True,
) -> ScalarFunctions:
    """Functions of one number, to call inside `@njit`, `@vectorize` or `@cuda.jit`, or from Python.

    They give the bits of the array functions, also under `fastmath=True`. A float32 `x` is computed
    in float32, and a float64 or an integer in float64. As in `QParams`, a scale or a float zero
    point is first rounded to float32. Compiled code checks the types of its arguments, but not
    their values: a scale must be positive and finite, and a zero point or a code in range.

    Args:
        format: An `Int`, `Float` or `Codebook`, or its name or dtype.
        rounding: `"nearest_even"`, `"nearest_away"`, `"nearest_up"`, `"toward_zero"`, `"floor"` or
            `"ceil"`.
        arithmetic: `"divide"`, `"reciprocal"`, `"reciprocal_fma"` or `"reciprocal_add"`.
        saturate: If False, a value beyond a float format becomes infinite, or NaN.

    Returns:
        A named tuple of four functions. An omitted zero point is 0.

        - `quantize(x, scale, zero_point)`: the code. That of a float format is its unsigned bits.
        - `dequantize(q, scale, zero_point, dtype)`: the code's value, as float32 or `np.float64`.
        - `fake_quantize(x, scale, zero_point)`: the value of the code of `x`. NaN stays.
        - `in_range(x, scale, zero_point)`: as `gradient_mask`, False if `x` is clamped or NaN.

    Raises:
        ValueError: For an unknown format or option, for `saturate=False` with a format that has no
            NaN, and for stochastic rounding, whose noise depends on a place in an array.
        TypeError: For a format or a `saturate` of the wrong type.

    Example:
        >>> from numba import njit
        >>> f = nq.scalar_functions("uint8")
        >>> @njit
        ... def relu_code(x):
        ...     return f.quantize(max(x, 0.0), 0.5, 10)
        >>> relu_code(-3.0), relu_code(1.3)
        (10, 13)
        >>> f.dequantize(13, 0.5, 10)
        np.float32(1.5)
    """
    rule = checked_rule(as_format(format), rounding, arithmetic, saturate)
    if rule.rounding == "stochastic":
        raise ValueError(
            "rounding must not be 'stochastic' for scalar functions, since its noise depends on a "
            "place in an array: use nq.quantize, or add noise of your own and round with 'floor'"
        )
    return _functions(rule.format, rule.rounding, rule.arithmetic, rule.saturate)


@functools.cache
def _functions(format: Format, rounding: str, arithmetic: str, saturate: bool) -> ScalarFunctions:
    """One set for each rule, so that a kernel which takes it as an argument is compiled once."""
    rule = checked_rule(format, rounding, arithmetic, saturate)
    return ScalarFunctions(_Quantize(rule), _Dequantize(rule), _FakeQuantize(rule), _InRange(rule))


def rebuild_scalar_function(name: str, *rule: Any) -> _Function:
    function: _Function = getattr(_functions(*rule), name)
    return function
