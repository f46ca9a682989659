"""What this CPU can do, and the instructions that use it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba import config
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

from nbquant._lanes import Emitter, register_emitter
from nbquant._lanes.emitter import I32

#: The features that Numba compiles for, which `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` can narrow.
FEATURES = frozenset(
    feature[1:]
    for feature in (
        get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    ).split(",")
    if feature.startswith("+")
)

CPU_NAME = config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
CACHE_LINE = 64

#: How many values a kernel handles at a time.
WIDTH = 16 if "avx512f" in FEATURES else 8

_ARCHITECTURE = llvmlite.binding.get_process_triple().split("-")[0]


class CpuEmitter(Emitter):
    converts_half = "f16c" in FEATURES or _ARCHITECTURE in ("aarch64", "arm64")
    permute_width = WIDTH if "avx2" in FEATURES else 0
    #: While this is set, whole vectors are stored around the caches.
    streaming = False
    #: While this is set, an access to a vector also asks for the memory that lies ahead of it.
    looks_ahead = False

    def permute(self, table: Any, index: Any) -> Any:
        if table.type.count != self.permute_width or table.type.element not in _32_BIT_TYPES:
            return super().permute(table, index)
        name = "llvm.x86.avx512.permvar.si.512" if WIDTH == 16 else "llvm.x86.avx2.permd"
        permuted = self.call(name, index.type, self.builder.bitcast(table, index.type), index)
        return self.builder.bitcast(permuted, table.type)

    def narrow(self, name: str, x: Any, portable: Callable[[], Any]) -> Any:
        if name != "bfloat16" or "avx512bf16" not in FEATURES or x.type != _ZMM_FLOATS:
            return super().narrow(name, x, portable)
        builder, halves = self.builder, ir.VectorType(ir.IntType(16), 16)
        converted = self.call("llvm.x86.avx512bf16.cvtneps2bf16.512", halves, x)
        usual = builder.block
        # The instruction would flush a subnormal to zero, and keep the payload of a NaN.
        flags = ir.VectorType(ir.IntType(1), 16)
        odd = self.call("llvm.x86.avx512.fpclass.ps.512", flags, x, I32(_NAN_OR_SUBNORMAL))
        with cgutils.if_unlikely(
            builder, cgutils.is_not_null(builder, builder.bitcast(odd, ir.IntType(16)))
        ):
            otherwise = portable(), builder.block
        result = builder.phi(halves)
        result.add_incoming(converted, usual)
        result.add_incoming(*otherwise)
        return result

    def _size(self, llvm_type: Any) -> int:
        return int(llvm_type.get_abi_size(self.context.target_data))

    def _look_ahead(self, pointer: Any) -> None:
        accessed = pointer.type.pointee
        if self.looks_ahead and isinstance(accessed, ir.VectorType):
            for line in range(0, self._size(accessed), CACHE_LINE):
                prefetch_line(self, pointer, _BYTES_AHEAD + line)

    def load(self, pointer: Any, mask: Any = None) -> Any:
        self._look_ahead(pointer)
        return super().load(pointer, mask)

    def store(self, pointer: Any, value: Any, mask: Any = None) -> None:
        builder = self.builder
        if not self.streaming:
            self._look_ahead(pointer)
        size = self._size(value.type) if self.streaming else 0
        if mask is not None or size < 32 or size % _STREAM_ALIGNMENT:
            return super().store(pointer, value, mask)
        misaligned = builder.and_(builder.ptrtoint(pointer, I32), I32(_STREAM_ALIGNMENT - 1))
        with builder.if_else(cgutils.is_null(builder, misaligned)) as (aligned, otherwise):
            with aligned:
                store = builder.store(value, pointer, align=_STREAM_ALIGNMENT)
                store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
            with otherwise:
                # The barriers keep LLVM from merging the two stores, which would drop the hint.
                builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)
                super().store(pointer, value)
                builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)

    def check_bounds(self, index: Any, count: Any, length: Any) -> None:
        if not config.BOUNDSCHECK:
            return
        builder = self.builder
        before = builder.icmp_signed("<", index, index.type(0))
        after = builder.icmp_signed(">", builder.add(index, count), length)
        touches = builder.icmp_signed(">", count, count.type(0))
        with cgutils.if_unlikely(builder, builder.and_(touches, builder.or_(before, after))):
            self.context.call_conv.return_user_exc(builder, IndexError, ("out of bounds",))


def prefetch_line(emitter: Emitter, pointer: Any, byte_offset: int = 0) -> None:
    builder = emitter.builder
    address = builder.gep(builder.bitcast(pointer, cgutils.voidptr_t), [I32(byte_offset)])
    for_reading, in_all_levels, is_data = I32(0), I32(3), I32(1)
    emitter.call("llvm.prefetch.p0", ir.VoidType(), address, for_reading, in_all_levels, is_data)


@contextmanager
def ieee_mode(builder: Any) -> Iterator[None]:
    """On x86, what is emitted inside keeps subnormals and rounds to nearest, in any thread."""
    if _ARCHITECTURE != "x86_64":
        yield
        return
    call, saved = Emitter(builder).call, cgutils.alloca_once(builder, I32)
    call("llvm.x86.sse.stmxcsr", ir.VoidType(), saved)
    controls = builder.and_(builder.load(saved), I32(~_MXCSR_FLAGS))
    unusual = builder.icmp_unsigned("!=", controls, I32(_MXCSR_DEFAULT))
    with cgutils.if_unlikely(builder, unusual):
        default = cgutils.alloca_once_value(builder, I32(_MXCSR_DEFAULT))
        call("llvm.x86.sse.ldmxcsr", ir.VoidType(), default)
    yield
    with cgutils.if_unlikely(builder, unusual):
        call("llvm.x86.sse.ldmxcsr", ir.VoidType(), saved)


_MXCSR_DEFAULT, _MXCSR_FLAGS = 0x1F80, 0x3F
_STREAM_ALIGNMENT = 16
#: The hardware's own prefetching stops at each page, and falls behind a busy loop.
_BYTES_AHEAD = 2048
_ZMM_FLOATS = ir.VectorType(ir.FloatType(), 16)
_NAN_OR_SUBNORMAL = 0x01 | 0x20 | 0x80
_32_BIT_TYPES = (ir.FloatType(), ir.IntType(32))


register_emitter(_ARCHITECTURE, CpuEmitter)
