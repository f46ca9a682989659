"""The interpreter notices faults, which are planted in the PTX of real kernels."""

import re

import numpy as np
import pytest

import nbquant as nq
from nbquant._backend.device import ROUTINES
from nbquant.cuda import _driver
from tests.cuda.instructions import PtxError, meaning
from tests.cuda.simulator import ptx_of
from tests.support import assert_same, normal

X = normal(8192)


def quantize(x):
    return nq.fake_quantize(x, nq.QParams("int8", 0.05), return_mask=True)[0]


def smallest(x):
    return nq.minmax(x)[0]


def histogram(x):
    return nq.HistogramObserver(nq.Scheme("int8"), 64).update(x).histogram


@pytest.fixture
def plant(monkeypatch):
    """Edits the first match, or the one with that number, in each kernel that is loaded."""

    def edit(pattern, replacement, number=0):
        def faulty(program, architecture):
            ptx = ptx_of(program, architecture)
            for match in list(re.finditer(pattern, ptx))[number : number + 1]:
                ptx = ptx[: match.start()] + match.expand(replacement) + ptx[match.end() :]
            return program, ptx

        monkeypatch.setattr(_driver, "machine_code", faulty)
        monkeypatch.setattr(_driver.gpu(0), "_functions", {})
        ROUTINES.clear()

    yield edit
    ROUTINES.clear()


_WIDE_LOAD = r"(ld\.global\.v4.*\[%rd\d+)\]"
FAULTS = {
    "unknown opcode": (quantize, r"cvt\.rni\.f32\.f32", "sin.approx.f32", "unknown opcode"),
    "approximate division": (quantize, r"rcp\.rn", "rcp.approx", "unknown opcode rcp.approx"),
    "fusable product": (quantize, r"mul\.rn\.f32", "mul.f32", "unknown opcode mul.f32"),
    "flush to zero": (quantize, r"cvt\.rni\.", "cvt.rni.ftz.", "unknown opcode"),
    "read past the end": (quantize, _WIDE_LOAD, r"\1+16384]", "out of bounds"),
    "write before the start": (
        quantize,
        r"(st\.global\.v4.*%rd\d+)\]",
        r"\1+-16]",
        "out of bounds",
    ),
    "misaligned load": (quantize, _WIDE_LOAD, r"\1+4]", "misaligned"),
    "past shared memory": (smallest, r"(st\.shared.*%rd?\d+)\]", r"\1+2048]", "out of bounds"),
    "unwritten shared memory": (smallest, r"st\.shared.*;", "", "nobody wrote"),
    "part of a warp": (smallest, r"(shfl\.sync.*, )\S+;", r"\g<1>65535;", "whole warp"),
    "barrier in a branch": (quantize, r"ld\.global\.v4", r"bar.sync 0; \g<0>", "deadlock"),
    "float atomic": (histogram, r"atom\.shared\.add\.u32", "atom.shared.add.f32", "float atomic"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(device, plant, fault):
    call, pattern, replacement, message = FAULTS[fault]
    x = X[:100] if message == "deadlock" else X
    assert_same(device.get(call(device.put(x))), call(x))
    plant(pattern, replacement)
    with pytest.raises(PtxError, match=message):
        call(device.put(x))


_BARRIER = r"(?s)bar\.sync\s+0;"


@pytest.mark.parametrize(
    ("pattern", "number"),
    [(_BARRIER, 0), *((_BARRIER + r"(?=.*atom\.global)", number) for number in (0, 1))],
    ids=["fold", "before a tally", "after a tally"],
)
def test_a_missing_barrier_is_found(device, plant, pattern, number):
    plant(pattern, "", number)
    with pytest.raises(PtxError, match="missing barrier"):
        histogram(device.put(X))


def test_wrong_rounding_changes_the_result(device, plant):
    plant(r"cvt\.rni", "cvt.rzi")
    assert (device.get(quantize(device.put(X))) != quantize(X)).any()


_NAN = np.nan
#: Corners that the PTX manual defines, and where NumPy alone would differ.
CORNERS = [
    ("min.f32", (_NAN, 1), np.float32(1)),
    ("max.f32", (1, _NAN), np.float32(1)),
    ("min.f32", (0.0, -0.0), np.float32(-0.0)),
    ("max.f32", (-0.0, 0.0), np.float32(0.0)),
    ("add.f32", (-_NAN, 1), np.uint32(0x7FFFFFFF)),
    ("fma.rn.f32", (1 + 2**-12, 1 + 2**-12, -1), np.float32(2**-11 + 2**-24)),
    ("cvt.rzi.s32.f32", (3e9,), np.int32(2**31 - 1)),
    ("cvt.rzi.u32.f32", (-5,), np.uint32(0)),
    ("cvt.rzi.s32.f32", (_NAN,), np.int32(0)),
    ("cvt.rni.f32.f32", (2.5,), np.float32(2)),
    ("cvt.rn.f16.f32", (65520,), np.float16(np.inf)),
    ("cvt.rn.bf16x2.f32", (1 + 2**-8, _NAN), np.uint32(0x3F807FFF)),
    ("cvt.rn.satfinite.e5m2x2.f32", (-np.inf, 1), np.uint16(0xFB3C)),
    ("setp.ne.f32", (_NAN, 1), np.False_),
    ("setp.neu.f32", (_NAN, 1), np.True_),
    ("shl.b32", (1, 256), np.uint32(0)),
    ("shr.s32", (-8, 40), np.int32(-1)),
    ("div.s32", (-7, 2), np.int32(-3)),
    ("rem.s32", (-7, 2), np.int32(-1)),
    ("mul.hi.u64", (2**64 - 1, 2**64 - 1), np.uint64(2**64 - 2)),
    ("mul.hi.s64", (-(2**62), 12), np.int64(-3)),
    ("copysign.f32", (-1, 2), np.float32(-2)),
    ("min.s16x2", (0x0001FFFF, 0x80000002), np.uint32(0x8000FFFF)),
    ("shf.l.wrap.b32", (0xA0000000, 0x1, 36), np.uint32(0x1A)),
    ("bfe.s32", (0x0F00, 8, 4), np.int32(-1)),
    ("bfi.b32", (0xAB, 0x1111, 4, 4), np.uint32(0x11B1)),
    ("prmt.b32", (0x33221180, 0x77665544, 0x8740), np.uint32(0xFF774480)),
]


@pytest.mark.parametrize(("opcode", "operands", "expected"), CORNERS)
def test_instruction_corners(opcode, operands, expected):
    function, dtypes = meaning(opcode, len(operands))
    with np.errstate(all="ignore"):
        result = function(*(np.array([x], d) for x, d in zip(operands, dtypes, strict=True)))
    assert result.tobytes() == expected.tobytes()
