"""Ways to be faster that users can turn off. Each is read once, and none changes a result."""

import os

from nbquant._base import checks


def _is_on(name: str) -> bool:
    return checks.choice(name, os.environ.get(name) or "1", ("0", "1")) == "1"


#: Whether freed results and scratch memory are kept for later calls.
REUSE_MEMORY = _is_on("NBQUANT_REUSE_MEMORY")
#: Whether calls stay on one thread while other programs hold the cores.
YIELD_CORES = _is_on("NBQUANT_YIELD_CORES")
