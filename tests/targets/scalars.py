"""The family of the scalar functions, in a loop that LLVM vectorizes for each CPU."""

from numba import njit, typeof

import nbquant as nq
from tests.scalars import CASES, Trial, loop_over
from tests.targets.table import family


@family(case=range(6))
def scalar_loop(case):
    trial = Trial(*CASES[case])
    loop = njit(tuple(map(typeof, trial.operands)), fastmath=True)(loop_over(trial.functions))
    codes = nq.quantize(trial.x, trial.qp)
    yield
    loop(*trial.operands)
    trial.check_with_the_oracle()
    assert trial.results[0].tobytes() == codes.tobytes()
