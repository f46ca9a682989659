"""How arithmetic, loads and stores become the instructions of the `TARGET`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import config

from nbquant._lanes import Emitter, register_emitter
from nbquant._lanes.intrinsics import BYTE_POINTER, I32, VOID
from nbquant._lanes.numba_internals import if_unlikely, is_null, raise_in_kernel
from nbquant.cpu._target import ARCHITECTURE, CACHE_LINE, TARGET

_STREAM_ALIGNMENT = 16
#: The hardware's own prefetching stops at each page, and falls behind a busy loop.
_BYTES_AHEAD = 2048


class CpuEmitter(Emitter):
    converts_half = TARGET.converts_half
    saturates = True
    packs = TARGET.packs
    #: While this is set, whole vectors are stored around the caches.
    streaming = False
    #: While this is set, an access to a vector also asks for the memory that lies ahead of it.
    looks_ahead = False

    def own_signature(self, name: str, called_as: Any) -> Any:
        return TARGET.signature(name)

    def table_lanes(self, width: int) -> int:
        return TARGET.table_lanes if width == TARGET.width else 0

    def permute(self, table: Any, index: Any) -> Any:
        return TARGET.permute(self, table, index)

    def narrow(self, name: str, x: Any, portable: Callable[[], Any]) -> Any:
        if name == "bfloat16":
            return TARGET.narrow_bfloat16(self, x, portable)
        return super().narrow(name, x, portable)

    def saturate(self, words: Any, bits: int, signed: bool, portable: Callable[[], Any]) -> Any:
        return TARGET.saturate(self, words, bits, signed) or portable()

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
        with builder.if_else(is_null(builder, misaligned)) as (aligned, otherwise):
            with aligned:
                store = builder.store(value, pointer, align=_STREAM_ALIGNMENT)
                store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
            with otherwise:
                # The barriers keep LLVM from merging the two stores, which would drop the hint.
                builder.asm(ir.FunctionType(VOID, []), "", "~{memory}", [], True)
                super().store(pointer, value)
                builder.asm(ir.FunctionType(VOID, []), "", "~{memory}", [], True)

    def check_bounds(self, index: Any, count: Any, length: Any) -> None:
        if not config.BOUNDSCHECK:
            return
        builder = self.builder
        before = builder.icmp_signed("<", index, index.type(0))
        after = builder.icmp_signed(">", builder.add(index, count), length)
        touches = builder.icmp_signed(">", count, count.type(0))
        with if_unlikely(builder, builder.and_(touches, builder.or_(before, after))):
            raise_in_kernel(self.context, builder, IndexError, "out of bounds")


def prefetch_line(emitter: Emitter, pointer: Any, byte_offset: int = 0, level: int = 1) -> None:
    builder = emitter.builder
    address = builder.gep(builder.bitcast(pointer, BYTE_POINTER), [I32(byte_offset)])
    for_reading, locality, is_data = I32(0), I32(4 - level), I32(1)
    emitter.call("llvm.prefetch.p0", VOID, address, for_reading, locality, is_data)


@contextmanager
def ieee_mode(builder: Any) -> Iterator[None]:
    """What is emitted inside keeps subnormals and rounds to nearest, in any thread."""
    mode, emitter = TARGET.float_mode, CpuEmitter(builder)
    if mode is None:
        yield
        return
    saved = mode.read(emitter)
    default = saved.type(mode.default)
    unusual = builder.icmp_unsigned("!=", builder.and_(saved, saved.type(mode.settings)), default)
    with if_unlikely(builder, unusual):
        mode.write(emitter, default)
    yield
    with if_unlikely(builder, unusual):
        mode.write(emitter, saved)


register_emitter(ARCHITECTURE, CpuEmitter)
