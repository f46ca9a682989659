"""The CPU that kernels are compiled for: this one, or what Numba's settings make of it."""

import llvmlite.binding
from numba import config

from nbquant._lanes.numba_internals import get_host_cpu_features
from nbquant.cpu._arm import Arm
from nbquant.cpu._capabilities import Target
from nbquant.cpu._x86 import X86

ARCHITECTURE = llvmlite.binding.get_process_triple().split("-")[0]

TARGET = {"x86_64": X86, "aarch64": Arm, "arm64": Arm}.get(ARCHITECTURE, Target)(
    llvmlite.binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME,
    get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES,
)
WIDTH = TARGET.width
#: The values in a turn of a long loop. Four vectors narrow to one of bytes with few shuffles.
STRIDE = 4 * WIDTH
CACHE_LINE = 64
