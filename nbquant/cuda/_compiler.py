"""Compiles a kernel, a traced function, for the kinds of its operands, once per machine."""

import functools
import importlib.metadata
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from cuda.core import Linker, LinkerOptions, ObjectCode
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib
from numba import config, cuda, types
from numba.extending import intrinsic

from nbquant._backend import disk_cache
from nbquant._backend.compiling import undisturbed
from nbquant._base.dtypes import INT64
from nbquant._lanes import Lanes
from nbquant._lanes.emitter import emitting
from nbquant.cuda._numba_cuda import load_arrays, oldest_architecture
from nbquant.cuda._operands import count_words, rebuild
from nbquant.cuda._target import THREADS, set_architecture

Kernel: TypeAlias = Callable[..., None]
#: A compute capability, such as (9, 0).
Architecture: TypeAlias = tuple[int, int]
#: The name of every compiled kernel.
ENTRY = "nbquant"
#: The settings of Numba that change the code that it compiles for a GPU.
_SETTINGS = (
    "BOUNDSCHECK",
    "CUDA_DEBUGINFO_DEFAULT",
    "CUDA_ENABLE_NRT",
    "DEBUG_JIT",
    "DEBUGINFO_DEFAULT",
    "EXTEND_VARIABLE_LIFETIMES",
    "FORCE_CUDA_CC",
    "OPT",
)


class Program(NamedTuple):
    """A kernel, and all that the compiler must know of its operands."""

    kernel: Kernel
    #: The kind of the first operands, which describe the work, and the dtype of their ints.
    fixed: tuple[Any, ...]
    integer: np.dtype
    #: The kind of the other operands, which change from call to call.
    varying: tuple[Any, ...]


_THRIFTY: set[Kernel] = set()


def thrifty(kernel: Kernel) -> Kernel:
    """Holds a kernel to 64 registers, so that enough threads are resident to hide its waits."""
    _THRIFTY.add(kernel)
    return kernel


def _entry(program: Program, architecture: Architecture) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        count = len(signature.args[0])
        words = (Lanes(builder.extract_value(values[0], i), INT64) for i in range(count))
        with emitting(builder, context):
            set_architecture(architecture)
            fixed = rebuild(program.fixed, words, program.integer)
            program.kernel(*fixed, *rebuild(program.varying, words, INT64))
        return context.get_dummy_value()

    trace = intrinsic(lambda typing_context, words: (types.none(words), generate))

    @cuda.jit
    def entry(words: tuple[int, ...]) -> None:
        trace(words)

    return entry


@undisturbed()
def compile_ptx(program: Program, architecture: Architecture) -> str:
    _check_supported(architecture)
    words = count_words(program.fixed) + count_words(program.varying)
    signature = (types.UniTuple(types.int64, words),)
    bounds = (THREADS, 4) if program.kernel in _THRIFTY else THREADS
    load_arrays()
    ptx: str = cuda.compile_ptx(
        _entry(program, architecture).py_func,
        signature,
        cc=architecture,
        launch_bounds=bounds,
    )[0]
    (mangled,) = re.findall(r"\.entry (\w+)", ptx)
    return ptx.replace(mangled, ENTRY)


def _check_supported(architecture: Architecture) -> None:
    oldest = oldest_architecture()
    if architecture < oldest:
        raise RuntimeError(
            "this GPU has compute capability {}.{}, and the installed CUDA compiler needs {}.{} or "
            "later: for 6.0 to 7.2, as in a P100 or V100, pip install 'nbquant[cuda12]' in an "
            "environment without CUDA 13".format(*architecture, *oldest)
        )


def assemble(ptx: str, architecture: Architecture) -> tuple[bytes, str]:
    """Machine code, and the assembler's report of registers and spills."""
    options = LinkerOptions(arch="sm_{}{}".format(*architecture), verbose=True)
    linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=options)
    return bytes(linker.link("cubin").code), linker.get_info_log()


def cached(name: str, program: Program, build: Callable[[], bytes]) -> bytes:
    """What `build` makes of `program`, from the disk cache if it is there."""
    if not disk_cache.covers(program):
        return build()
    kernel = f"{program.kernel.__module__}.{program.kernel.__qualname__}"
    key = f"{name} {kernel} {program[1:]} {_toolchain()} {_settings()}"
    code = disk_cache.read(key)
    if code is None:
        code = build()
        disk_cache.write(key, code)
    return code


def machine_code(program: Program, architecture: Architecture) -> bytes:
    def build() -> bytes:
        return assemble(compile_ptx(program, architecture), architecture)[0]

    return cached(f"cubin {architecture}", program, build)


def _settings() -> list[Any]:
    # Numba reads the environment again before it compiles.
    config.reload_config()
    return [getattr(config, name, None) or None for name in _SETTINGS]


@functools.cache
def _toolchain() -> tuple[Any, ...]:
    packages = ("numba-cuda", "cuda-bindings", "cuda-core")
    # NVRTC only decides which architecture the other two compile for.
    libraries = ("nvvm", "nvJitLink", "nvrtc")
    return *map(importlib.metadata.version, packages), *map(_build_of, libraries)


def _build_of(library: str) -> tuple[int, int] | None:
    """Tells builds apart by their files: NVVM gives its version as 2.0 in every toolkit."""
    try:
        file = os.stat(load_nvidia_dynamic_lib(library).abs_path or "")
    except (DynamicLibNotFoundError, OSError):
        return None
    return file.st_size, file.st_mtime_ns
