"""`scalar_functions`, in a user's kernels on the CPU and from Python."""

import doctest
import pickle
import re
import runpy
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from numba import TypingError, njit, prange, vectorize

import nbquant as nq
from tests import oracle
from tests.scalars import CASES, Trial, case_name, loop_over
from tests.support import assert_same, tie_heavy

ROOT = Path(__file__).parents[2]
INT8 = nq.scalar_functions("int8")
quantize = INT8.quantize
QP = nq.QParams("int8", 0.3, 5)
X = tie_heavy(QP, (4096,))
CODES = oracle.rounded(X, QP)[0].astype(np.int8)


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_fastmath_changes_no_bit(case):
    trial = Trial(*case)
    njit(fastmath=True)(loop_over(trial.functions, case[2] != "none"))(*trial.operands)
    trial.check_with_the_oracle()


@pytest.mark.parametrize("case", CASES[:4], ids=case_name)
def test_compiled_code_and_python_give_the_bits_of_the_array_functions(case):
    trial = Trial(*case)
    loop = loop_over(trial.functions)
    njit(loop)(*trial.operands)
    trial.check_with_the_array_functions()
    results = [np.zeros_like(result[:48]) for result in trial.results]
    loop(*(operand[:48] for operand in trial.operands[:3]), *results)
    for result, compiled in zip(results, trial.results, strict=True):
        assert_same(result, compiled[:48])


def test_constants_in_a_parallel_loop_under_fastmath():
    """A constant scale invites a reciprocal, and the sum around the call a fused multiply-add."""

    @njit(parallel=True, fastmath=True)
    def kernel(x, codes, sums):
        fake_quantize = INT8.fake_quantize
        for i in prange(x.size):
            codes[i] = quantize(x[i], 0.3, 5)
            sums[i] += fake_quantize(x[i], 0.3, zero_point=5)

    codes, sums, numbers = np.empty_like(CODES), np.ones_like(X), ~np.isnan(X)
    kernel(X, codes, sums)
    assert_same(codes, CODES)
    assert_same(sums[numbers], 1 + oracle.fake_quantize(X, QP)[numbers])


def test_a_ufunc():
    ufunc = vectorize(fastmath=True)(lambda x, scale: INT8.quantize(x, scale, 5))
    with np.errstate(all="ignore"):
        assert_same(ufunc(X, 0.3), CODES)


def test_the_functions_can_be_arguments():
    @njit(parallel=True)
    def kernel(f, x, y):
        for i in prange(x.size):
            y[i] = f.fake_quantize(x[i], 0.3)

    y = np.empty_like(X)
    for format in ("int4", "uint4", "int4"):
        kernel(nq.scalar_functions(format), X, y)
        assert_same(y, oracle.fake_quantize(X, nq.QParams(format, 0.3)))
    assert len(kernel.signatures) == 2
    assert njit(lambda function: function(1.0, 0.25))(quantize) == 4


def test_the_types_of_arguments_and_results():
    f = nq.scalar_functions("int32")

    def results(x):
        return (
            f.quantize(x, 1),
            f.fake_quantize(x, np.int8(1), np.uint8(3)),
            f.fake_quantize(np.float32(x), 1.0, None),
            f.in_range(x=x, scale=0.001),
            f.dequantize(x, 1),
            f.dequantize(x, 1, dtype=np.float64),
        )

    odd, compiled = 2**24 + 1, njit(results)
    assert compiled(odd) == results(odd) == (odd, odd, odd - 1, False, odd - 1, odd)
    dtypes = ["int32", "float64", "float32", "bool", "float32", "float64"]
    assert list(map(str, compiled.nopython_signatures[0].return_type)) == dtypes
    assert [result.dtype.name for result in results(odd)] == dtypes


@pytest.mark.parametrize(
    ("format", "name"),
    [*product(["int8", "float8_e4m3fn"], ["quantize", "fake_quantize"]), ("nf4", "quantize")],
)
def test_a_simple_loop_is_vectorized(format, name):
    function = getattr(nq.scalar_functions(format), name)

    @njit(boundscheck=False)
    def loop(x, scale, zero_point, out):
        for i in range(x.size):
            out[i] = function(x[i], scale, zero_point)

    loop(X, 0.3, 5, np.empty(X.size, type(function(1.0, 1.0)) if name == "quantize" else X.dtype))
    assert re.search(r"fdiv <(vscale x )?\d+ x float>", loop.inspect_llvm(loop.signatures[0]))


_CACHED = """
import sys
from numba import njit
import nbquant as nq

INT8 = nq.scalar_functions("int8")

@njit(cache=True)
def with_global(x):
    return INT8.quantize(x, 1.0)

@njit(cache=True)
def with_argument(f, x):
    return f.quantize(x, 1.0)

def closure(f):
    return njit(cache=True)(lambda x: f.quantize(x, 1.0))

print(with_global(99.0), len(with_global.stats.cache_hits))
for format in sys.argv[1:]:
    f = nq.scalar_functions(format)
    with_closure = closure(f)
    print(with_closure(99.0), with_argument(f, 99.0), len(with_closure.stats.cache_hits))
print(len(with_argument.stats.cache_hits), "numba.cuda" in sys.modules)
"""


def test_numbas_cache_tells_formats_apart(tmp_path, monkeypatch):
    (tmp_path / "user.py").write_text(_CACHED)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))

    def run(*formats):
        command = [sys.executable, tmp_path / "user.py", *formats]
        return subprocess.check_output(command, text=True).splitlines()

    assert run("int4") == ["99 0", "7 7 0", "0 False"]
    assert run("uint4", "int4") == ["99 1", "15 15 0", "7 7 1", "1 False"]


def test_pickles_give_the_same_functions():
    f = nq.scalar_functions(nq.Codebook([0, 1, 5]), rounding="floor")
    assert pickle.loads(pickle.dumps(f)) == f


BAD_CALLS = {
    r"x must be a float32, float64 or integer, not .*array.*a\[i\]": lambda: quantize(X, 1.0),
    "x must be .* not bool": lambda: INT8.in_range(X.size > 0, 1.0),
    "x must be .* not complex": lambda: INT8.fake_quantize(1j, 1.0),
    "scale must be .*array": lambda: quantize(1.0, X),
    "zero_point must be .*(str|unicode)": lambda: quantize(1.0, 1.0, "0"),
    "q must be an integer": lambda: INT8.dequantize(1.0, 1.0),
    "dtype must be .*float32.*float64": lambda: INT8.dequantize(1, 1.0, 0, np.int8),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_wrong_types_are_refused(message):
    with pytest.raises(TypeError, match=message):
        BAD_CALLS[message]()
    with pytest.raises(TypingError, match=message):
        njit(BAD_CALLS[message])()


def test_python_also_checks_values():
    with pytest.raises(ValueError, match="scale must be positive"):
        quantize(1.0, 0.0)
    with pytest.raises(ValueError, match="zero_point must be from -128 to 127"):
        quantize(1.0, 1.0, 128)
    with pytest.raises(ValueError, match="q must be from 0 to 15"):
        nq.scalar_functions("float4_e2m1fn").dequantize(16, 1.0)


@pytest.mark.parametrize(
    "options",
    [{"rounding": "stochastic"}, {"rounding": "up"}, {"arithmetic": "fast"}, {"saturate": False}],
    ids=str,
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must"):
        nq.scalar_functions("int8", **options)


def test_the_docstrings_example():
    (test,) = doctest.DocTestFinder().find(nq.scalar_functions, globs={"np": np, "nq": nq})
    assert doctest.DocTestRunner().run(test).failed == 0


def test_the_fused_activation_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "fused_activation.py"), run_name="__main__")
    assert "the same as" in capsys.readouterr().out
