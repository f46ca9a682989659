"""What each x86-64 CPU can do."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from nbquant._base.dtypes import INT8, INT16, UINT8
from nbquant._lanes import Emitter
from nbquant._lanes.intrinsics import I1, I32, VOID
from nbquant._lanes.numba_internals import alloca_once, alloca_once_value, if_unlikely, is_not_null
from nbquant.cpu._capabilities import DotProduct, FloatMode, Intrinsic, Target
from nbquant.cpu._vectors import joined, lane_indices, vectors_of

#: Turning a feature off also turns off those that are built on it.
_BUILT_ON = {
    "avx": ("sse4.2", "sse4.1", "ssse3", "sse3"),
    "fma": ("avx",),
    "f16c": ("avx",),
    "avx2": ("avx",),
    "avxvnni": ("avx2",),
    "avx512f": ("avx2", "fma", "f16c"),
    "avx512dq": ("avx512f",),
    "avx512bw": ("avx512f",),
    "avx512vnni": ("avx512f",),
    "avx512bf16": ("avx512bw",),
}


def _vector(bits: int, item_bits: int) -> Any:
    return ir.VectorType(ir.IntType(item_bits), bits // item_bits)


def _on_vectors(name: str, feature: str, bits: int, *item_bits: int, result: int = 32) -> Intrinsic:
    """An instruction that makes a vector of integers from vectors of items of those widths."""
    operands = tuple(_vector(bits, each) for each in item_bits)
    return Intrinsic(f"llvm.x86.{name}", (feature,), _vector(bits, result), operands)


_PERMD_256 = _on_vectors("avx2.permd", "avx2", 256, 32, 32)
_PERMD_512 = _on_vectors("avx512.permvar.si.512", "avx512f", 512, 32, 32)
_PMADDWD_256 = _on_vectors("avx2.pmadd.wd", "avx2", 256, 16, 16)
_PMADDWD_512 = _on_vectors("avx512.pmaddw.d.512", "avx512bw", 512, 16, 16)
_PMADDUBSW_256 = _on_vectors("avx2.pmadd.ub.sw", "avx2", 256, 8, 8, result=16)
_PMADDUBSW_512 = _on_vectors("avx512.pmaddubs.w.512", "avx512bw", 512, 8, 8, result=16)
_PDPBUSD_256 = _on_vectors("avx512.vpdpbusd.256", "avxvnni", 256, 32, 8, 8)
_PDPBUSD_512 = _on_vectors("avx512.vpdpbusd.512", "avx512vnni", 512, 32, 8, 8)

#: By the bits of the result's items, and whether they are signed.
_PACKS = {
    (bits, signed): Intrinsic(
        f"llvm.x86.avx2.pack{'s' if signed else 'u'}s{'dw' if bits == 16 else 'wb'}",
        ("avx2",),
        _vector(256, bits),
        (_vector(256, 2 * bits),) * 2,
    )
    for bits in (8, 16)
    for signed in (False, True)
}

_ZMM_FLOATS = ir.VectorType(ir.FloatType(), 16)
_TO_BFLOAT16 = Intrinsic(
    "llvm.x86.avx512bf16.cvtneps2bf16.512", ("avx512bf16",), _vector(256, 16), (_ZMM_FLOATS,)
)
_CLASSIFY = Intrinsic(
    "llvm.x86.avx512.fpclass.ps.512", ("avx512dq",), ir.VectorType(I1, 16), (_ZMM_FLOATS, I32)
)
_NAN_OR_SUBNORMAL = 0x01 | 0x20 | 0x80

_STORE_MXCSR = Intrinsic("llvm.x86.sse.stmxcsr", (), VOID, (I32.as_pointer(),))
_LOAD_MXCSR = Intrinsic("llvm.x86.sse.ldmxcsr", (), VOID, (I32.as_pointer(),))


def _read_mxcsr(emitter: Emitter) -> Any:
    slot = alloca_once(emitter.builder, I32)
    _STORE_MXCSR(emitter, slot)
    return emitter.builder.load(slot)


def _write_mxcsr(emitter: Emitter, value: Any) -> None:
    _LOAD_MXCSR(emitter, alloca_once_value(emitter.builder, value))


class X86(Target):
    float_mode = FloatMode(_read_mxcsr, _write_mxcsr, settings=~0x3F, default=0x1F80)

    INTRINSICS = (
        *(_PERMD_256, _PERMD_512, _PMADDWD_256, _PMADDWD_512, _PDPBUSD_256, _PDPBUSD_512),
        *(_PMADDUBSW_256, _PMADDUBSW_512, _TO_BFLOAT16, _CLASSIFY, _STORE_MXCSR, _LOAD_MXCSR),
        *_PACKS.values(),
    )
    # Without VNNI codes of eight bits are widened: `vpmaddubsw` would saturate their sums.
    DOT_PRODUCTS = (
        DotProduct("avx512_vnni", 16, 4, (UINT8, INT8), _PDPBUSD_512.name),
        DotProduct("avx_vnni", 8, 2, (UINT8, INT8), _PDPBUSD_256.name),
        DotProduct("avx512", 16, 4, (INT16, INT16), _PMADDWD_512.name, _PMADDUBSW_512.name),
        DotProduct("avx2", 8, 2, (INT16, INT16), _PMADDWD_256.name, _PMADDUBSW_256.name),
    )

    def __init__(self, name: str, features: str) -> None:
        super().__init__(name, features)
        self._switches = {item[1:]: item[0] == "+" for item in features.split(",") if item}
        self.width = 16 if self.has("avx512f") else 8
        self.converts_half = self.has("f16c")
        self.table_lanes = self.width if self.has("avx2") else 0
        # Skylake's servers take longer to write around their caches than through them.
        self.streams = name not in ("skylake-avx512", "cascadelake", "cooperlake")

    def has(self, feature: str) -> bool:
        return feature in self._switches and not self._is_off(feature)

    def _is_off(self, feature: str) -> bool:
        bases = _BUILT_ON.get(feature, ())
        return not self._switches.get(feature, True) or any(map(self._is_off, bases))

    def permute(self, emitter: Emitter, table: Any, index: Any) -> Any:
        filled = [lane % table.type.count for lane in range(self.width)]
        table = emitter.builder.shuffle_vector(table, table, index.type(filled))
        return (_PERMD_512 if self.width == 16 else _PERMD_256)(emitter, table, index)

    @property
    def packs(self) -> bool:
        return self.width == 8 and self.has("avx2")

    def saturate(self, emitter: Emitter, words: Any, bits: int, signed: bool) -> Any:
        """A pack works within each half of a vector. One shuffle at the end restores the order."""
        vectors = vectors_of(emitter, words, 8) if self.packs else []
        if len(vectors) not in (1, 2, 4):
            return None
        builder = emitter.builder
        halves = [[[2 * i], [2 * i + 1]] for i in range(len(vectors))]
        for pack in (_PACKS[16, signed or bits == 8], _PACKS[8, signed])[: 16 // bits]:
            pairs = [(i, min(i + 1, len(vectors) - 1)) for i in range(0, len(vectors), 2)]
            vectors = [pack(emitter, vectors[i], vectors[j]) for i, j in pairs]
            halves = [[halves[i][h] + halves[j][h] for h in (0, 1)] for i, j in pairs]
        # Each number stands for four of the words.
        order = [quarter for vector in halves for half in vector for quarter in half]
        lanes = [4 * order.index(i // 4) + i % 4 for i in range(words.type.count)]
        return builder.shuffle_vector(vectors[0], vectors[-1], lane_indices(lanes))

    def narrow_bfloat16(self, emitter: Emitter, x: Any, portable: Callable[[], Any]) -> Any:
        vectors = vectors_of(emitter, x, 16)
        if not (vectors and self.has("avx512bf16") and self.has("avx512dq")):
            return portable()
        builder, usual = emitter.builder, emitter.builder.block
        converted = joined(emitter, [_TO_BFLOAT16(emitter, vector) for vector in vectors])
        # The instruction would flush a subnormal to zero, and keep the payload of a NaN.
        classes = (_CLASSIFY(emitter, vector, I32(_NAN_OR_SUBNORMAL)) for vector in vectors)
        odd = builder.bitcast(functools.reduce(builder.or_, classes), ir.IntType(16))
        with if_unlikely(builder, is_not_null(builder, odd)):
            otherwise = portable(), builder.block
        result = builder.phi(converted.type)
        result.add_incoming(converted, usual)
        result.add_incoming(*otherwise)
        return result
