"""What each 64-bit Arm CPU can do. A kernel's vector is two NEON registers."""

from functools import cached_property
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from nbquant._base.dtypes import INT8
from nbquant._lanes import Emitter
from nbquant._lanes.intrinsics import I32, VOID
from nbquant.cpu._capabilities import DotProduct, FloatMode, Intrinsic, Target
from nbquant.cpu._vectors import joined, vectors_of

_I64, _BYTES, _WORDS = ir.IntType(64), ir.VectorType(ir.IntType(8), 16), ir.VectorType(I32, 4)

#: By the number of registers that hold the table.
_TBL = {
    n: Intrinsic(f"llvm.aarch64.neon.tbl{n}.v16i8", (), _BYTES, (_BYTES,) * (n + 1))
    for n in (1, 2, 4)
}
#: By the bits of the result's items, and whether they are signed.
_NARROWING = {
    (bits, signed): Intrinsic(
        f"llvm.aarch64.neon.sqxt{'' if signed else 'u'}n.v{64 // bits}i{bits}",
        (),
        ir.VectorType(ir.IntType(bits), 64 // bits),
        (ir.VectorType(ir.IntType(2 * bits), 64 // bits),),
    )
    for bits in (8, 16)
    for signed in (False, True)
}
_SDOT = Intrinsic(
    "llvm.aarch64.neon.sdot.v4i32.v16i8", ("dotprod",), _WORDS, (_WORDS, _BYTES, _BYTES)
)
_GET_FPCR = Intrinsic("llvm.aarch64.get.fpcr", (), _I64, ())
_SET_FPCR = Intrinsic("llvm.aarch64.set.fpcr", (), VOID, (_I64,))

_SUM_OF_PRODUCTS = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @sum_of_products(<16 x i8> %a, <16 x i8> %b) {
  %x = sext <16 x i8> %a to <16 x i32>
  %y = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %x, %y
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}
"""


class Arm(Target):
    converts_half = True
    table_lanes = 16
    float_mode = FloatMode(_GET_FPCR.__call__, _SET_FPCR.__call__, settings=-1, default=0)

    INTRINSICS = (*_TBL.values(), *_NARROWING.values(), _SDOT, _GET_FPCR, _SET_FPCR)
    DOT_PRODUCTS = (DotProduct("sdot", 4, 4, (INT8, INT8), _SDOT.name),)

    def has(self, feature: str) -> bool:
        return feature == "dotprod" and self._has_dot_product

    @cached_property
    def _has_dot_product(self) -> bool:
        """A CPU's name can imply it though its features do not, so LLVM is asked to use it."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(self.name, self.features)
        return "sdot" in machine.emit_assembly(llvm.parse_assembly(_SUM_OF_PRODUCTS))

    def saturate(self, emitter: Emitter, words: Any, bits: int, signed: bool) -> Any:
        if not vectors_of(emitter, words, 8):
            return None
        for size, is_signed in [(16, signed or bits == 8), (8, signed)][: 16 // bits]:
            registers = vectors_of(emitter, words, 64 // size)
            words = joined(emitter, [_NARROWING[size, is_signed](emitter, r) for r in registers])
        return words

    def permute(self, emitter: Emitter, table: Any, index: Any) -> Any:
        builder, entries = emitter.builder, table.type.count

        def registers(words: Any) -> list[Any]:
            starts = range(0, words.type.count, 4)
            picks = (_WORDS([(start + i) % words.type.count for i in range(4)]) for start in starts)
            return [builder.bitcast(builder.shuffle_vector(words, words, p), _BYTES) for p in picks]

        # `tbl` picks bytes, so each index becomes those of its entry's four.
        index = builder.and_(index, index.type([entries - 1] * self.width))
        index = builder.mul(index, index.type([0x04040404] * self.width))
        index = builder.add(index, index.type([0x03020100] * self.width))
        held = registers(table)
        low, high = (
            builder.bitcast(_TBL[len(held)](emitter, *held, half), _WORDS)
            for half in registers(index)
        )
        return builder.shuffle_vector(low, high, index.type(list(range(self.width))))
