"""Everything that is specific to NVIDIA's instruction set, for traced code."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from nbquant._dtypes import INT32, INT64, UINT8, UINT64
from nbquant._lanes import Buffer, Emitter, Lanes, current_emitter, register_emitter
from nbquant._lanes.emitter import I32
from nbquant._lanes.values import llvm_type

WARP = 32
#: The threads of every CTA. (CUDA's "block" is called a CTA here: a block is what shares a scale.)
THREADS = 256
#: The widest load or store.
VECTOR_BYTES = 16
#: The shared memory that every GPU gives a CTA without being asked for more.
SHARED_BYTES = 48 << 10

_GLOBAL_SPACE, _SHARED_SPACE = 1, 3
_LIBDEVICE_NAMES = {
    "fma": ("fmaf_rn", "fma_rn"),
    "multiply": ("fmul_rn", "dmul_rn"),
    "divide": ("fdiv_rn", "ddiv_rn"),
}
_MOVES = {ir.FloatType(): ("mov.f32 $0, $1;", "=f,f"), ir.DoubleType(): ("mov.f64 $0, $1;", "=d,d")}


class GpuEmitter(Emitter):
    """The lanes of a vector are separate registers of one thread.

    A scalar may be at any address, and a vector at any multiple of its element's size.
    """

    converts_half = True
    #: What the address of the next access is known to be a multiple of, if anything.
    alignment: int | None = None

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

    def narrow_half(self, x: Any) -> Any:
        return self._instruction("cvt.rn.f16.f32 $0, $1;", "=h,f", ir.IntType(16), x)

    def _instruction(self, text: str, registers: str, result: Any, operand: Any) -> Any:
        def scalar(lane: Any) -> Any:
            code = ir.InlineAsm(ir.FunctionType(result, [lane.type]), text, registers)
            return self.builder.call(code, [lane], attrs=("readnone", "nounwind"))

        return self.each_lane(scalar, operand)

    def each_lane(self, scalar: Callable[..., Any], *operands: Any) -> Any:
        if not isinstance(operands[0].type, ir.VectorType):
            return scalar(*operands)
        return self.vector(
            [scalar(*lanes) for lanes in zip(*map(self._split, operands), strict=True)]
        )

    def load(self, pointer: Any, mask: Any = None) -> Any:
        builder = self.builder
        result = cgutils.alloca_once(builder, pointer.type.pointee, zfill=True)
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


def _emitter() -> GpuEmitter:
    return cast(GpuEmitter, current_emitter())


@contextmanager
def _aligned(alignment: int) -> Iterator[None]:
    """Promises that the accesses inside start at multiples of `alignment`, which saves a test."""
    _emitter().alignment = alignment
    yield
    _emitter().alignment = None


def load(buffer: Buffer, at: Lanes | int, width: int = 1, wide: bool = True) -> Lanes:
    """`wide` promises that the address is a multiple of the whole vector's size."""
    with _aligned(buffer.dtype.itemsize * (width if wide else 1)):
        return buffer.load(at, width)


def store(buffer: Buffer, at: Lanes | int, lanes: Lanes, wide: bool = True) -> None:
    with _aligned(buffer.dtype.itemsize * (lanes.width if wide else 1)):
        buffer.store(at, lanes)


def _special_register(name: str) -> Lanes:
    return Lanes(_emitter().call(f"llvm.nvvm.read.ptx.sreg.{name}.x", I32), INT32)


thread_index = functools.partial(_special_register, "tid")
cta_index = functools.partial(_special_register, "ctaid")
cta_count = functools.partial(_special_register, "nctaid")


def global_memory(address: Lanes, dtype: np.dtype) -> Buffer:
    pointer = _emitter().builder.inttoptr(address.value, llvm_type(UINT8).as_pointer(_GLOBAL_SPACE))
    return _buffer(pointer, dtype)


def shared_memory(dtype: np.dtype) -> Buffer:
    """The CTA's shared memory, whose size is given at the launch."""
    module = _emitter().builder.module
    if "shared" not in module.globals:
        memory = ir.GlobalVariable(
            module, ir.ArrayType(llvm_type(UINT8), 0), "shared", _SHARED_SPACE
        )
        memory.linkage, memory.align = "external", VECTOR_BYTES
    return _buffer(module.globals["shared"], dtype)


def _buffer(pointer: Any, dtype: np.dtype) -> Buffer:
    generic = _emitter().builder.addrspacecast(pointer, llvm_type(UINT8).as_pointer())
    return Buffer(generic, dtype, None)


def barrier() -> None:
    """Waits for all the threads of the CTA, and makes their writes to shared memory visible."""
    _emitter().call("llvm.nvvm.barrier0", ir.VoidType())


def shuffle_xor(x: Lanes, distance: Lanes) -> Lanes:
    """The `x` of the thread whose index differs by `^ distance`. The whole warp must call this."""
    emitter = _emitter()

    def scalar(word: Any) -> Any:
        result = ir.LiteralStructType([I32, ir.IntType(1)])
        everyone, butterfly = I32(-1), I32(3)
        operands = everyone, butterfly, word, distance.value, I32(WARP - 1)
        shuffled = emitter.call("llvm.nvvm.shfl.sync.i32", result, *operands)
        return emitter.builder.extract_value(shuffled, 0)

    is_narrow = x.dtype.itemsize < 4
    words = x.to(INT32) if is_narrow else x.view(INT32)
    words = Lanes(emitter.each_lane(scalar, words.value), INT32)
    return words.to(x.dtype) if is_narrow else words.view(x.dtype)


def atomic(operation: str, buffer: Buffer, index: Lanes | int, x: Lanes) -> Lanes:
    """Combines an integer into `buffer[index]` by `"add"` or `"min"`. Returns what was there."""
    old = _emitter().builder.atomic_rmw(operation, buffer.address(index), x.value, "monotonic")
    return Lanes(old, x.dtype)


def multiply_high(a: Lanes, b: Lanes) -> Lanes:
    """The upper half of the 128-bit product of two unsigned 64-bit numbers."""
    return Lanes(_emitter().call("__nv_umul64hi", llvm_type(UINT64), a.value, b.value), INT64)
