"""The record of each CPU, and the tracing layer's refusal of what LLVM would abort on."""

import numpy as np
import pytest
from llvmlite import ir

from nbquant._base.dtypes import FLOAT32, INT32
from nbquant._lanes import Table, constant, current_emitter, iota, rint
from nbquant._lanes.emitter import emitting
from nbquant._lanes.intrinsics import I1, I32
from nbquant.cpu._arm import Arm
from nbquant.cpu._emitter import CpuEmitter
from nbquant.cpu._target import ARCHITECTURE, TARGET, WIDTH
from nbquant.cpu._x86 import X86

AVX2 = "+avx,+avx2,+f16c,+fma"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq"


@pytest.fixture
def emitter():
    module = ir.Module()
    module.triple = ARCHITECTURE
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), []), "kernel")
    with emitting(ir.IRBuilder(function.append_basic_block())):
        assert isinstance(current_emitter(), CpuEmitter)
        yield current_emitter()


@pytest.mark.parametrize(
    ("features", "width", "products"),
    [
        ("", 8, []),
        (AVX2, 8, ["avx2"]),
        (f"{AVX2},+avxvnni", 8, ["avx_vnni", "avx2"]),
        (AVX512, 16, ["avx512", "avx2"]),
        (f"{AVX512},+avx512vnni", 16, ["avx512_vnni", "avx512", "avx2"]),
        (f"{AVX512},+avx512vnni,-avx512f", 8, ["avx2"]),
        (f"{AVX512},-avx", 8, []),
    ],
)
def test_what_an_x86_can_do(features, width, products):
    target = X86("x86-64", features)
    assert [product.name for product in target.dot_products] == [*products, "portable"]
    assert (target.width, target.converts_half) == (width, bool(products))
    assert target.table_lanes == (width if products else 0)


# Only an Arm build of LLVM can be asked.
if isinstance(TARGET, Arm):

    def test_the_dot_product_follows_an_arm_cpus_name_or_features():
        cpus = [("neoverse-n1", ""), ("generic", "+dotprod"), ("cortex-a72", "")]
        assert [Arm(*cpu).dot_products[0].name for cpu in cpus] == ["sdot", "sdot", "portable"]


def test_tables_are_looked_up_in_registers_where_they_can_be(emitter):
    Table(np.arange(16, dtype=FLOAT32))[iota(WIDTH)]
    text = str(emitter.builder.module)
    instruction = "neon.tbl4" if isinstance(TARGET, Arm) else ".perm"
    in_registers = isinstance(TARGET, Arm) or TARGET.has("avx2")
    assert (instruction in text, "load" in text) == (in_registers, not in_registers)


def _vector(count, item=I32):
    return ir.VectorType(item, count)(None)


MALFORMED = {
    "a masked scalar": ("llvm.masked.load.i32.p0", I32, I32.as_pointer()(None), I32(1), I1(1)),
    "a short mask": (
        *("llvm.masked.load.v4i32.p0", _vector(4).type, _vector(4).type.as_pointer()(None)),
        *(I32(1), _vector(2, I1), _vector(4)),
    ),
    "too few operands": ("llvm.fma.f32", ir.FloatType(), ir.FloatType()(1)),
    "another type's name": ("llvm.rint.f64", ir.FloatType(), ir.FloatType()(1)),
    "no such intrinsic": ("llvm.quantize", I32, I32(1)),
    "another architecture's": ("llvm.nvvm.barrier0", ir.VoidType()),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_intrinsic_is_refused(emitter, case):
    with pytest.raises(TypeError, match=MALFORMED[case][0]):
        emitter.call(*MALFORMED[case])


def test_float_arithmetic_on_integers_is_refused(emitter):
    with pytest.raises(TypeError, match=r"no intrinsic llvm\.rint\.i32"):
        rint(constant(1, INT32))


@pytest.mark.parametrize("intrinsic", X86.INTRINSICS + Arm.INTRINSICS, ids=lambda each: each.name)
def test_an_intrinsic_needs_its_cpu_and_its_operands(emitter, intrinsic):
    operands = [kind(None) for kind in intrinsic.operands]
    if intrinsic in TARGET.INTRINSICS and all(map(TARGET.has, intrinsic.needs)):
        assert intrinsic(emitter, *operands).type == intrinsic.result
        operands.append(I32(0))
    with pytest.raises(TypeError, match=intrinsic.name):
        intrinsic(emitter, *operands)


def test_float16_needs_its_instructions(emitter):
    emitter.converts_half = False
    with pytest.raises(TypeError, match="no instructions for float16"):
        emitter.widen_half(ir.IntType(16)(0))
