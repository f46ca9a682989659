"""Runs again, with other compiler settings, the tests whose machine code depends on them."""

import os
import subprocess
import sys

import pytest
from llvmlite.binding import get_host_cpu_features

from tests.process.scenarios import ROOT, run, write_beyond_an_output

AVX2 = ["avx", "avx2", "bmi", "bmi2", "f16c", "fma", "sse4.1", "sse4.2"]

#: Rounding, fused multiply-add, half precision, table look-ups, partial vectors and reductions.
INSTRUCTIONS = [
    "core/test_equation.py::test_arithmetics[reciprocal_fma-int]",
    "core/test_equation.py::test_every_half_precision_value_is_read_and_written_exactly[float16]",
    "core/test_equation.py::test_results_are_rounded_once_to_half_precision[float16]",
    "core/test_floats.py::test_every_boundary_rounds_as_in_ml_dtypes[float8_e4m3fn]",
    "core/test_floats.py::test_values_and_masks_at_every_boundary[nf4-nearest_even-True]",
    *(
        f"core/test_granularity.py::test_across_tasks_and_threads[{name}-check_dynamic]"
        for name in ("groups", "short groups", "columns", "pixels")
    ),
    "core/test_histogram_observer.py::test_counts[1]",
    "core/test_stochastic.py::test_a_seed_gives_the_same_codes_everywhere",
    "layouts/test_rowwise.py::test_bytes_and_values_follow_the_formula_at_any_width_and_rank[rowwise4]",
]
#: Every loop, with the shapes that end it in odd places.
LOOPS = [
    "core/test_granularity.py::test_any_layout[check_applied]",
    "core/test_granularity.py::test_any_layout[check_sums]",
    "core/test_granularity.py::test_across_tasks_and_threads",
    "core/test_histogram_observer.py::test_counts",
    "core/test_rules.py::test_storage_does_not_matter[embedding_bag]",
    "layouts/test_pack.py::test_pack_across_threads",
    INSTRUCTIONS[-1],
]


def run_tests(tests, **environment):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    result = subprocess.run(
        command, cwd=ROOT / "tests", env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_no_kernel_goes_out_of_bounds():
    run_tests(LOOPS, NUMBA_BOUNDSCHECK="1")


def test_the_bounds_check_would_notice():
    run(write_beyond_an_output, NUMBA_BOUNDSCHECK=1)


def test_a_cpu_without_extensions():
    run_tests(INSTRUCTIONS, NUMBA_CPU_NAME="generic")


def test_a_cpu_with_avx2_only():
    if not all(get_host_cpu_features().get(feature) for feature in AVX2):
        pytest.skip("this CPU cannot run AVX2")
    features = ",".join(f"+{feature}" for feature in AVX2)
    run_tests(INSTRUCTIONS, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=features)
