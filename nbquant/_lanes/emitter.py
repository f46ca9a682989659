"""The few instructions that a target may want to emit in its own way."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from nbquant._lanes.intrinsics import I32, VOID, mangled, portable_signature
from nbquant._lanes.numba_internals import get_or_insert_function


class Emitter:
    """Emits portable LLVM IR. Operands and results are llvmlite values, scalar or vector."""

    #: Whether this target has instructions for float16.
    converts_half = False
    #: The 8-bit floats that `narrow` has an instruction for.
    small_floats: Collection[str] = ()
    #: Whether `saturate` takes about one instruction for each vector.
    saturates = False
    #: Whether it takes even fewer than dropping the high bits does.
    packs = False
    #: Whether a float quotient is one instruction.
    has_divider = True
    #: Whether the compiler may unroll loops.
    unrolls = True
    #: The most thresholds that a number is compared with one by one, not by a binary search.
    most_compared = 0

    def __init__(self, builder: Any, context: Any = None) -> None:
        self.builder = builder
        self.context = context

    def call(self, name: str, result: Any, *operands: Any) -> Any:
        """Raises TypeError for an intrinsic that LLVM would abort on."""
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        if name.startswith("llvm."):
            subject = operands[0].type if result == VOID and operands else result
            expected = portable_signature(name, subject) or self.own_signature(name, signature)
            if expected is None:
                raise TypeError(f"this target has no intrinsic {name}")
            if signature != expected:
                raise TypeError(f"{name} must be called as {expected}, not as {signature}")
        function = get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, operands)

    def own_signature(self, name: str, called_as: Any) -> Any:
        """That of an intrinsic that only some targets have, or None if this one lacks it.

        Any call will do where the IR is thrown away, or goes to a compiler that reports its errors.
        """
        return called_as

    def math(self, name: str, *operands: Any) -> Any:
        """`rint`, `floor`, `ceil`, `trunc`, `fabs`, `fma` or `fmuladd`."""
        result = operands[0].type
        return self.call(f"llvm.{name}.{mangled(result)}", result, *operands)

    def multiply(self, left: Any, right: Any) -> Any:
        """A float product that is rounded on its own, never fused into a later sum."""
        return self.builder.fmul(left, right)

    def divide(self, left: Any, right: Any) -> Any:
        """A float quotient, which must not become a product that is then fused either."""
        return self.builder.fdiv(left, right)

    def select(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        """One operand's exact bits, down to the sign of a zero."""
        return self.builder.select(condition, if_true, if_false)

    def widen_half(self, bits: Any) -> Any:
        """The float32 of a float16's bits."""
        if not self.converts_half:
            # LLVM would call a library that is not there.
            raise TypeError("this target has no instructions for float16")
        half = self.builder.bitcast(bits, _like(bits, ir.HalfType()))
        return self.builder.fpext(half, _like(bits, ir.FloatType()))

    def narrow(self, name: str, x: Any, portable: Callable[[], Any]) -> Any:
        """The bits of the nearest value of a dtype to a float32. `portable` also emits them.

        NaN gives any NaN. The 8-bit floats saturate.
        """
        if name != "float16" or not self.converts_half:
            return portable()
        half = self.builder.fptrunc(x, _like(x, ir.HalfType()))
        return self.builder.bitcast(half, _like(x, ir.IntType(16)))

    def saturate(self, words: Any, bits: int, signed: bool, portable: Callable[[], Any]) -> Any:
        """The integer of 8 or 16 bits that is nearest to each int32. `portable` also emits it."""
        return portable()

    def table_lanes(self, width: int) -> int:
        """The most entries that `permute` takes for that many indices: 0, or a power of two."""
        return 0

    def permute(self, table: Any, index: Any) -> Any:
        """Lane `i` is `table[index[i] % len(table)]`. They are int32, of a power-of-2 length."""
        raise NotImplementedError

    def vector(self, scalars: Sequence[Any]) -> Any:
        result = ir.VectorType(scalars[0].type, len(scalars))(ir.Undefined)
        for lane, scalar in enumerate(scalars):
            result = self.builder.insert_element(result, scalar, I32(lane))
        return result

    def load(self, pointer: Any, mask: Any = None) -> Any:
        """Reads from any address. Lanes that are off in `mask` touch no memory and are zero."""
        if mask is None:
            return self.builder.load(pointer, align=1)
        result = pointer.type.pointee
        if not isinstance(result, ir.VectorType):
            single = self.load(self._as_vector(pointer), self.vector([mask]))
            return self.builder.extract_element(single, I32(0))
        name = f"llvm.masked.load.{mangled(result)}.p0"
        return self.call(name, result, pointer, I32(1), mask, result(None))

    def store(self, pointer: Any, value: Any, mask: Any = None) -> None:
        if mask is None:
            self.builder.store(value, pointer, align=1)
        elif not isinstance(value.type, ir.VectorType):
            self.store(self._as_vector(pointer), self.vector([value]), self.vector([mask]))
        else:
            name = f"llvm.masked.store.{mangled(value.type)}.p0"
            self.call(name, VOID, value, pointer, I32(1), mask)

    def _as_vector(self, pointer: Any) -> Any:
        """Only vectors can be masked, so a masked scalar is a vector of one lane."""
        return self.builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, 1).as_pointer())

    def check_bounds(self, index: Any, count: Any, length: Any) -> None:
        """Called before `count` elements are touched at `index`. All three are int64."""


def _like(value: Any, element: Any) -> Any:
    """The type with as many lanes of `element` as `value` has."""
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if is_vector else element


_BY_ARCHITECTURE: dict[str, type[Emitter]] = {}
# A plain list is enough: Numba compiles one function at a time, under a global lock.
_ACTIVE: list[Emitter] = []


def register_emitter(architecture: str, emitter: type[Emitter]) -> None:
    """Uses `emitter` for modules whose target triple starts with `architecture`."""
    _BY_ARCHITECTURE[architecture] = emitter


def current_emitter() -> Emitter:
    return _ACTIVE[-1]


@contextmanager
def emitting(
    builder: Any, context: Any = None, emitter: type[Emitter] | None = None
) -> Iterator[None]:
    """`emitter` replaces the one that is registered for the builder's target."""
    architecture = builder.module.triple.split("-")[0]
    _ACTIVE.append((emitter or _BY_ARCHITECTURE.get(architecture, Emitter))(builder, context))
    try:
        yield
    finally:
        _ACTIVE.pop()
