"""How arithmetic, loads and stores become NVIDIA's instructions."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from llvmlite import ir

from nbquant._lanes import Emitter, register_emitter
from nbquant._lanes.intrinsics import I32
from nbquant._lanes.numba_internals import alloca_once

#: The widest load or store.
VECTOR_BYTES = 16

_LIBDEVICE_NAMES = {
    "fma": ("fmaf_rn", "fma_rn"),
    "fmuladd": ("fmaf_rn", "fma_rn"),
    "multiply": ("fmul_rn", "dmul_rn"),
    "divide": ("fdiv_rn", "ddiv_rn"),
}
_MOVES = {ir.FloatType(): ("mov.f32 $0, $1;", "=f,f"), ir.DoubleType(): ("mov.f64 $0, $1;", "=d,d")}


class _Conversion(NamedTuple):
    """An instruction that narrows two float32 numbers at once."""

    opcode: str
    bits: int
    since: tuple[int, int]


_PAIR_CONVERSIONS = {
    "float16": _Conversion("cvt.rn.f16x2.f32", 16, (8, 0)),
    "bfloat16": _Conversion("cvt.rn.bf16x2.f32", 16, (8, 0)),
    "float8_e4m3fn": _Conversion("cvt.rn.satfinite.e4m3x2.f32", 8, (8, 9)),
    "float8_e5m2": _Conversion("cvt.rn.satfinite.e5m2x2.f32", 8, (8, 9)),
}


class GpuEmitter(Emitter):
    """The lanes of a vector are separate registers of one thread.

    A scalar may be at any address, and a vector at any multiple of its element's size.
    """

    converts_half = True
    has_divider = False
    # Most loops here turn a few times, and unrolling one costs a 64-bit division to count them.
    unrolls = False
    #: What the address of the next access is known to be a multiple of, if anything.
    alignment: int | None = None
    _pairs: Mapping[str, _Conversion] = {}

    def specialize(self, architecture: tuple[int, int]) -> None:
        """Allows the instructions that only newer GPUs have."""
        self._pairs = {n: c for n, c in _PAIR_CONVERSIONS.items() if c.since <= architecture}
        self.small_floats = [name for name, c in self._pairs.items() if c.bits == 8]

    def math(self, name: str, *operands: Any) -> Any:
        single, double = _LIBDEVICE_NAMES.get(name, (f"{name}f", name))

        def scalar(*lanes: Any) -> Any:
            function = single if lanes[0].type == ir.FloatType() else double
            return self.call(f"__nv_{function}", lanes[0].type, *lanes)

        return self.each_lane(scalar, *operands)

    def multiply(self, left: Any, right: Any) -> Any:
        # Both NVVM and the assembler would fuse a plain product into the next sum.
        return self.math("multiply", left, right)

    def divide(self, left: Any, right: Any) -> Any:
        # A plain quotient can be moved out of loops, and only one by a constant becomes a product.
        if isinstance(left, ir.Constant):
            return self.builder.fdiv(left, right)
        return self.math("divide", left, right)

    def select(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        # NVVM would turn `x < 0 ? x : 0` into `min(x, 0)`, which differs for -0. It cannot see
        # through a move, and the assembler removes it.
        element = _element(if_false.type)
        if element in _MOVES and _may_be_zero(if_true) and _may_be_zero(if_false):
            if_false = self._instruction(*_MOVES[element], element, if_false)
        return super().select(condition, if_true, if_false)

    # These avoid LLVM's half type: NVVM 13.0 drops the conversion from a vector load of it.
    def widen_half(self, bits: Any) -> Any:
        return self._instruction("cvt.f32.f16 $0, $1;", "=f,h", ir.FloatType(), bits)

    def narrow(self, name: str, x: Any, portable: Callable[[], Any]) -> Any:
        if name not in self._pairs:
            if name != "float16":
                return portable()
            return self._instruction("cvt.rn.f16.f32 $0, $1;", "=h,f", ir.IntType(16), x)
        (opcode, bits, _), lanes, results = self._pairs[name], self._split(x), []
        registers, both = "=r,f,f" if bits == 16 else "=h,f,f", ir.IntType(2 * bits)
        for low, high in zip(lanes[::2], lanes[1::2] or lanes, strict=True):
            pair = self._instruction(f"{opcode} $0, $1, $2;", registers, both, high, low)
            for half in (pair, self.builder.lshr(pair, both(bits))):
                results.append(self.builder.trunc(half, ir.IntType(bits)))
        return self.vector(results) if len(lanes) > 1 else results[0]

    def _instruction(self, text: str, registers: str, result: Any, *operands: Any) -> Any:
        def scalar(*lanes: Any) -> Any:
            code = ir.InlineAsm(ir.FunctionType(result, [x.type for x in lanes]), text, registers)
            return self.builder.call(code, lanes, attrs=("readnone", "nounwind"))

        return self.each_lane(scalar, *operands)

    def each_lane(self, scalar: Callable[..., Any], *operands: Any) -> Any:
        if not isinstance(operands[0].type, ir.VectorType):
            return scalar(*operands)
        return self.vector(
            [scalar(*lanes) for lanes in zip(*map(self._split, operands), strict=True)]
        )

    def load(self, pointer: Any, mask: Any = None) -> Any:
        builder = self.builder
        result = alloca_once(builder, pointer.type.pointee, zfill=True)
        if mask is None:
            for alignment in self._alignments(pointer):
                builder.store(self._load_words(pointer, alignment), result)
        else:
            for lane, active in enumerate(self._split(mask)):
                with builder.if_then(active):
                    item = builder.load(self._lane_of(pointer, lane))
                    builder.store(item, self._lane_of(result, lane))
        return builder.load(result)

    def store(self, pointer: Any, value: Any, mask: Any = None) -> None:
        if mask is None:
            for alignment in self._alignments(pointer):
                self._store_words(pointer, value, alignment)
        else:
            items = self._split(value)
            for lane, active in enumerate(self._split(mask)):
                with self.builder.if_then(active):
                    self.builder.store(items[lane], self._lane_of(pointer, lane))

    def _alignments(self, pointer: Any) -> Iterator[int]:
        """Branches on the address unless it is known. Yields the alignment in each branch."""
        accessed, builder = pointer.type.pointee, self.builder
        best = math.gcd(_size(accessed), VECTOR_BYTES)
        worst = _size(accessed.element) if isinstance(accessed, ir.VectorType) else 1
        if self.alignment or best == worst:
            yield min(self.alignment or best, best)
            return
        low_bits = builder.and_(builder.ptrtoint(pointer, I32), I32(best - 1))
        with builder.if_else(builder.icmp_unsigned("==", low_bits, I32(0))) as (wide, narrow):
            with wide:
                yield best
            with narrow:
                # Without these, LLVM merges the two accesses into the narrow one.
                self._opaque_marker()
                yield worst
                self._opaque_marker()

    def _opaque_marker(self) -> None:
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    def _lane_of(self, pointer: Any, lane: int) -> Any:
        element = _element(pointer.type.pointee)
        return self.builder.gep(self.builder.bitcast(pointer, element.as_pointer()), [I32(lane)])

    # PTX moves four items at most, so vectors of small ones travel as 32-bit words.
    def _load_words(self, pointer: Any, alignment: int) -> Any:
        builder, vector = self.builder, pointer.type.pointee
        if not _travels_as_words(vector, alignment):
            return builder.load(pointer, align=alignment)
        words = builder.load(_as_words(builder, pointer), align=alignment)
        return self.vector(
            [
                builder.trunc(builder.lshr(word, I32(shift)), vector.element)
                for word in self._split(words)
                for shift in range(0, 32, vector.element.width)
            ]
        )

    def _store_words(self, pointer: Any, value: Any, alignment: int) -> None:
        builder = self.builder
        if _travels_as_words(value.type, alignment):
            words = [I32(0)] * (_size(value.type) // 4)
            for lane, item in enumerate(self._split(value)):
                word, shift = divmod(lane * item.type.width, 32)
                placed = builder.shl(builder.zext(item, I32), I32(shift))
                words[word] = builder.or_(words[word], placed)
            pointer, value = _as_words(builder, pointer), self.vector(words)
        builder.store(value, pointer, align=alignment)

    def _split(self, value: Any) -> list[Any]:
        if not isinstance(value.type, ir.VectorType):
            return [value]
        return [self.builder.extract_element(value, I32(i)) for i in range(value.type.count)]


def _may_be_zero(value: Any) -> bool:
    if not isinstance(value, ir.Constant):
        return True
    items = value.constant
    return any(map(_may_be_zero, items)) if isinstance(items, list) else not items


def _element(llvm: Any) -> Any:
    return llvm.element if isinstance(llvm, ir.VectorType) else llvm


def _size(llvm: Any) -> int:
    if isinstance(llvm, ir.VectorType):
        return int(llvm.count * _size(llvm.element))
    return llvm.width // 8 if isinstance(llvm, ir.IntType) else 4 if llvm == ir.FloatType() else 8


def _travels_as_words(llvm: Any, alignment: int) -> bool:
    return isinstance(llvm, ir.VectorType) and _size(llvm.element) < 4 and alignment > 4


def _as_words(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(
        pointer, ir.VectorType(I32, _size(pointer.type.pointee) // 4).as_pointer()
    )


register_emitter("nvptx64", GpuEmitter)
