"""Holds nbquant and its peers to AVX2, on a CPU that has more.

Libraries read their variables on import, so this module imports none until it has set them.
"""

import ctypes
import os
import runpy
import sys
from pathlib import Path

from benchmarks import machine

NUMBA_VARIABLES = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+bmi,+bmi2,+f16c,+fma",
}
_VARIABLES = NUMBA_VARIABLES | {
    # NumPy's BLAS multiplies for our float convolution.
    "OPENBLAS_CORETYPE": "Haswell",
    "ATEN_CPU_CAPABILITY": "avx2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    # Inductor's vectors follow ATEN_CPU_CAPABILITY, but its compiler would get -march=native.
    "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
#: The peers that have no switch, and may still use AVX-512.
NOT_HELD = ("onnxruntime",)
#: FBGEMM's `inst_set_t`.
_FBGEMM_AVX2 = 1
#: The start of `struct cpuinfo_x86_isa`, which has a byte for each feature.
_CpuFlags = ctypes.c_uint8 * 48


def hold() -> None:
    """Raises `RuntimeError` unless each library that can be asked says that it uses AVX2."""
    if loaded := {"numpy", "numba", "torch"} & set(sys.modules):
        raise RuntimeError(f"{' and '.join(sorted(loaded))} chose instructions already")
    if "avx2" not in machine.host_features():
        raise RuntimeError("this CPU has no AVX2")
    os.environ.update(_VARIABLES)

    import threadpoolctl
    import torch
    from torch._inductor import cpu_vec_isa

    in_use = {
        "Numba": machine.instruction_set(),
        "torch": torch.backends.cpu.get_cpu_capability(),
        "torch.compile": str(cpu_vec_isa.pick_vec_isa()).upper(),
        "FBGEMM": _hold_fbgemm(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"),
    }
    for library in threadpoolctl.threadpool_info():
        if library["internal_api"] == "openblas":
            in_use["OpenBLAS"] = library["architecture"].replace("Haswell", "AVX2")
    for name, instructions in in_use.items():
        if instructions != "AVX2":
            raise RuntimeError(f"{name} uses {instructions}, not AVX2")


def _hold_fbgemm(path: Path) -> str:
    """Its 4-bit embedding bag ignores the variable, and reads cpuinfo's flags.

    So the flag behind each of its questions about AVX-512 is found by trial, and cleared.
    """
    library = ctypes.CDLL(str(path))
    library.cpuinfo_initialize()
    flags = _CpuFlags.in_dll(library, "cpuinfo_isa")
    for question in ("fbgemmHasAvx512Support", "fbgemmHasAvx512VnniSupport"):
        has_feature = library[f"_ZN6fbgemm{len(question)}{question}Ev"]
        has_feature.restype = ctypes.c_bool
        for i, flag in enumerate(flags):
            if has_feature():
                flags[i] = 0
                flags[i] = flag if has_feature() else 0
        if has_feature():
            return "AVX-512"
    chosen = library._ZN6fbgemm20fbgemmInstructionSetEv()
    return "AVX2" if chosen == _FBGEMM_AVX2 else f"instruction set {chosen}"


if __name__ == "__main__":
    # For a benchmark that has no option of its own: python -m benchmarks.avx2 MODULE ARGUMENTS
    hold()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
