"""`scalar_functions` in a user's `@cuda.jit` kernel, whose PTX is interpreted."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from numba import TypingError, cuda, from_dtype, types

import nbquant as nq
from nbquant.cuda._compiler import assemble
from nbquant.cuda._numba_cuda import load_arrays
from tests.cuda.interpreter import Kernel
from tests.cuda.memory import GlobalMemory
from tests.scalars import CASES, SIZE, Trial, case_name

THREADS = 256


def compiled(kernel, *argument_types, architecture=(8, 0), fastmath=True):
    load_arrays()
    # A device function is compiled for the current GPU.
    gpu = SimpleNamespace(compute_capability=architecture)
    with mock.patch("numba.cuda.dispatcher.get_current_device", return_value=gpu):
        return cuda.compile_ptx(kernel, argument_types, cc=architecture, fastmath=fastmath)[0]


def check(case, **options):
    trial = Trial(*case)
    f, quantize = trial.functions, trial.functions.quantize

    @cuda.jit
    def code_of(x, scale, zero_point):
        return quantize(x, scale, zero_point)

    def kernel(x, scale, zero, codes, faked, inside, values):
        i = cuda.grid(1)
        codes[i] = code = code_of(x[i], scale[i], zero[i])
        faked[i] = f.fake_quantize(x[i], scale[i], zero[i])
        inside[i] = f.in_range(x[i], scale[i], zero[i])
        values[i] = f.dequantize(code, scale[i], zero[i])

    # Numba cannot store through a pointer to bools.
    dtypes = [np.uint8 if array.dtype == bool else array.dtype for array in trial.operands]
    ptx = compiled(kernel, *(types.CPointer(from_dtype(dtype)) for dtype in dtypes), **options)
    assert assemble(ptx, options.get("architecture", (8, 0)))[0].startswith(b"\x7fELF")
    memory, ctas = GlobalMemory(), SIZE // THREADS
    addresses = [memory.make_visible(array).ctypes.data for array in trial.operands]
    # The interpreter refuses any instruction that flushes, approximates or may be fused.
    Kernel(ptx, memory).launch(addresses, ctas, THREADS, 0, None, np.arange(ctas))
    trial.check_with_the_oracle()
    return trial


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_fastmath_changes_no_bit(case):
    check(case)


@pytest.mark.parametrize("case", CASES[:3], ids=case_name)
def test_the_bits_are_those_of_the_array_functions(case):
    check(case, fastmath=False).check_with_the_array_functions()


@pytest.mark.parametrize("case", [CASES[0], CASES[1], CASES[4], CASES[13]], ids=case_name)
def test_the_newer_compiler_of_recent_gpus(case):
    check(case, architecture=(12, 0))


def test_arrays_are_indexed_by_the_caller():
    f, array = nq.scalar_functions("int8"), types.float32[::1]

    def kernel(x):
        x[0] = f.fake_quantize(x[0], 0.3)

    def without_an_index(x):
        x[0] = f.fake_quantize(x, 0.3)

    assert "div.rn.f32" in compiled(kernel, array)
    with pytest.raises(TypingError, match="x must be a float32, float64 or integer, not array"):
        compiled(without_an_index, array)
