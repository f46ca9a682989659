"""Runs the tests of each loop again, with every access checked."""

import os
import subprocess
import sys

from tests.process.scenarios import ROOT, run, write_beyond_an_output

#: Every loop, with the shapes that end it in odd places.
LOOPS = [
    "calibrating/test_feedback.py::test_any_strides_and_out_give_the_same_codes",
    "calibrating/test_importance.py::test_no_block_is_worse_than_the_oracles_best",
    "core/test_items.py::test_state_is_carried_along_each_row",
    "layouts/test_records.py",
    "core/test_granularity.py::test_any_layout[check_applied]",
    "core/test_granularity.py::test_any_layout[check_sums]",
    "core/test_granularity.py::test_across_tasks_and_threads",
    "core/test_hadamard.py::test_dtypes_and_directions_in_place",
    "core/test_histogram_observer.py::test_counts",
    "core/test_rules.py::test_storage_does_not_matter[embedding_bag]",
    "layouts/test_pack.py::test_pack_across_threads",
    "layouts/test_rowwise.py::test_bytes_and_values_follow_the_formula_at_any_width_and_rank[rowwise4]",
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
