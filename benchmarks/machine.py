"""What a run was timed on. Libraries are imported late, so that `avx2.hold` can come first."""

import importlib.metadata
import importlib.util
import platform
import re
from pathlib import Path
from typing import Any

_PACKAGES = ("numpy", "numba", "torch", "onnxruntime", "torchao", "bitsandbytes", "fht_cpu")
_INSTRUCTION_SETS = {"avx512f": "AVX-512", "avx2": "AVX2", "neon": "NEON"}


def match_torch_threads() -> None:
    """torch starts with a thread for each core, and Numba with one for each hardware thread."""
    if importlib.util.find_spec("torch"):
        import numba
        import torch

        torch.set_num_threads(numba.config.NUMBA_NUM_THREADS)


def has_vnni() -> bool:
    return not _numba_features().isdisjoint({"avxvnni", "avx512vnni"})


def instruction_set() -> str:
    """What Numba compiles for."""
    features = _numba_features()
    names = (name for feature, name in _INSTRUCTION_SETS.items() if feature in features)
    return next(names, platform.machine()) + (" with VNNI" if has_vnni() else "")


def describe(is_held_to_avx2: bool) -> dict[str, Any]:
    import numba

    from benchmarks import ggml

    versions = {name: _version(name) for name in _PACKAGES} | {"llama.cpp": ggml.build()}
    return {
        "cpu": _cpu(),
        "instruction_set": instruction_set(),
        "is_held_to_avx2": is_held_to_avx2,
        "threads": numba.config.NUMBA_NUM_THREADS,
        "system": platform.system(),
        "versions": {"Python": platform.python_version()}
        | {name: version for name, version in versions.items() if version},
    }


def summary(machine: dict[str, Any]) -> str:
    """Of what `describe` returned."""
    held = "held to " if machine["is_held_to_avx2"] else ""
    threads = f"{machine['threads']} thread{'s' * (machine['threads'] != 1)}"
    return f"{threads} of {machine['cpu']}, {held}{machine['instruction_set']}"


def details(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{summary(machine)}, on {machine['system']} with {versions}"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _cpu() -> str:
    """A virtual machine may give only the brand, so LLVM's name for the design is added."""
    from llvmlite import binding

    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return f"{model[1] if model else platform.machine()} ({binding.get_host_cpu_name()})"


def host_features() -> set[str]:
    from llvmlite import binding

    return {name for name, is_present in binding.get_host_cpu_features().items() if is_present}


def _numba_features() -> set[str]:
    import numba

    chosen = numba.config.CPU_FEATURES
    return host_features() if chosen is None else set(re.findall(r"\+([\w.-]+)", chosen))
