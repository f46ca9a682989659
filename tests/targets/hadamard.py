"""The family of the Hadamard transform: blocks within a vector, in registers, and in passes."""

import nbquant as nq
from tests.core.test_hadamard import SEED, check, ragged
from tests.targets.table import family


@family(dtype=["float32", "float16", "bfloat16", "float64"], block=[2, 64, 16384])
def hadamard(dtype, block):
    x = ragged(block, dtype)
    options = {"seed": SEED, "inverse": dtype in ("float16", "float64")}
    y = nq.hadamard(x, block, **options)
    yield
    check(y, x, block, **options)
