"""A GPU's threads, memories and intrinsics, for traced code."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import numpy as np
from llvmlite import ir

from nbquant._base.dtypes import INT32, UINT8, UINT32, UINT64, unsigned
from nbquant._lanes import Buffer, Lanes, current_emitter
from nbquant._lanes.intrinsics import I32
from nbquant._lanes.numba_internals import alloca_once_value
from nbquant._lanes.values import llvm_type
from nbquant.cuda._emitter import VECTOR_BYTES, GpuEmitter

WARP = 32
#: The threads of every CTA. (CUDA's "block" is called a CTA here: a block is what shares a scale.)
THREADS = 256
#: The shared memory that every GPU gives a CTA without being asked for more.
SHARED_BYTES = 48 << 10

_GLOBAL_SPACE, _SHARED_SPACE = 1, 3


def _emitter() -> GpuEmitter:
    return cast(GpuEmitter, current_emitter())


def set_architecture(architecture: tuple[int, int]) -> None:
    _emitter().specialize(architecture)


@contextmanager
def _aligned(alignment: int) -> Iterator[None]:
    """Promises that the accesses inside start at multiples of `alignment`, which saves a test."""
    _emitter().alignment = alignment
    yield
    _emitter().alignment = None


def aligned_items() -> AbstractContextManager[None]:
    """Promises that the single items which shared code accesses inside are aligned."""
    return _aligned(VECTOR_BYTES)


def load(buffer: Buffer, at: Lanes | int, width: int = 1, wide: bool = True) -> Lanes:
    """`wide` promises that the address is a multiple of the whole vector's size."""
    with _aligned(buffer.dtype.itemsize * (width if wide else 1)):
        return buffer.load(at, width)


def move(
    source: Buffer, at: Lanes | int, to: Buffer, place: Lanes | int, width: int, wide: bool
) -> None:
    """Copies `width` items without unpacking them. `to` must be aligned for a wide store."""
    words = _words(source, at, width, wide)
    store(to.view(words.dtype, place), 0, words)


def prefetched(buffer: Buffer, at: Lanes, width: int = 1, wide: bool = True) -> Buffer:
    """Starts to load these items into registers. The thread only waits when it reads the result."""
    words = _words(buffer, at, width, wide).value
    return Buffer(alloca_once_value(_emitter().builder, words), buffer.dtype, None)


def _words(buffer: Buffer, at: Lanes | int, width: int, wide: bool) -> Lanes:
    size = buffer.dtype.itemsize * width
    word = UINT32 if wide and size >= UINT32.itemsize else unsigned(buffer.dtype)
    return load(buffer.view(word, at), 0, size // word.itemsize, wide)


def warm(buffer: Buffer, at: Lanes | int) -> None:
    """Asks the second-level cache for an item, which need not exist."""
    builder = _emitter().builder
    address = builder.ptrtoint(buffer.address(at), llvm_type(UINT64))
    signature = ir.FunctionType(ir.VoidType(), [address.type])
    builder.asm(signature, "prefetch.L2 [$0];", "l", [address], side_effect=True)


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
    """The upper half of the whole product of two uint32 or two uint64 numbers."""
    name = "__nv_umulhi" if a.dtype.itemsize == 4 else "__nv_umul64hi"
    scalar = functools.partial(_emitter().call, name, llvm_type(a.dtype))
    return Lanes(_emitter().each_lane(scalar, a.value, b.value), a.dtype)
