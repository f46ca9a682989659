import subprocess
import sys

from tests.process.scenarios import ROOT


def test_every_kernel_and_step_is_in_the_table_that_each_cpu_runs():
    command = [sys.executable, "-m", "tests.targets.census"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
