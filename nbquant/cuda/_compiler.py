"""Compiles a kernel for the operands that it is called with, once per machine.

A kernel is a traced function. An operand is a device array, an int, a `Static`, a bool, None, or
a tuple of these, and reaches it as a `Buffer`, as int64 `Lanes`, or as itself. Arrays and ints are
passed as one 64-bit word each, so a launch has no array descriptors to build.
"""

import functools
import importlib.metadata
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda, types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from nbquant import _disk_cache
from nbquant._dtypes import COMPUTE_DTYPE, INT64, unsigned
from nbquant._lanes import Lanes
from nbquant._lanes.emitter import emitting
from nbquant.cuda._array import DeviceArray, Memory
from nbquant.cuda._plan import Plan
from nbquant.cuda._target import THREADS, global_memory

Kernel: TypeAlias = Callable[..., None]
#: A compute capability, such as (9, 0).
Architecture: TypeAlias = tuple[int, int]
#: The name of every compiled kernel.
ENTRY = "nbquant"


class Program(NamedTuple):
    """A kernel, and all that the compiler must know of its operands."""

    kernel: Kernel
    kinds: tuple[Any, ...]


def bind(kernel: Kernel, *operands: Any) -> tuple[Program, list[int], list[Memory]]:
    """The program to run, the words to pass to it, and the memory that they point to."""
    words: list[int] = []
    memories: list[Memory] = []
    return Program(kernel, _flatten(operands, words, memories)), words, memories


def _flatten(
    operands: tuple[Any, ...], words: list[int], memories: list[Memory]
) -> tuple[Any, ...]:
    """Appends the run-time operands to `words`, and returns what the compiler must know."""
    kinds: list[Any] = [type(operands)]
    for operand in operands:
        if type(operand) is int:
            words.append(operand)
            kinds.append(int)
        elif type(operand) is DeviceArray:
            words.append(operand.address)
            memories.append(operand.memory)
            kinds.append((DeviceArray, operand.dtype))
        elif type(operand) is Plan:
            kind, numbers = _flat_plan(operand)
            words += numbers
            kinds.append(kind)
        elif isinstance(operand, tuple):
            kinds.append(_flatten(operand, words, memories))
        else:
            kinds.append(operand)
    return tuple(kinds)


@functools.lru_cache(maxsize=4096)
def _flat_plan(plan: Plan) -> tuple[tuple[Any, ...], list[int]]:
    """Most of a launch's words are its plan's, and plans recur."""
    words: list[int] = []
    return _flatten(plan, words, []), words


def _rebuild(kind: Any, words: Iterator[Lanes]) -> Any:
    """The inverse of `bind`, inside the kernel."""
    if kind is int:
        return next(words)
    if not isinstance(kind, tuple):
        return kind
    container, *items = kind
    if container is DeviceArray:
        (dtype,) = items
        is_number = dtype in COMPUTE_DTYPE or dtype.kind in "biu"
        return global_memory(next(words), dtype if is_number else unsigned(dtype))
    items = [_rebuild(item, words) for item in items]
    return tuple(items) if container is tuple else container(*items)


def _count_words(kind: Any) -> int:
    if not isinstance(kind, tuple):
        return kind is int
    return 1 if kind[0] is DeviceArray else sum(map(_count_words, kind[1:]))


def _entry(program: Program) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        count = len(signature.args[0])
        words = (Lanes(builder.extract_value(values[0], i), INT64) for i in range(count))
        with emitting(builder, context):
            program.kernel(*_rebuild(program.kinds, words))
        return context.get_dummy_value()

    trace = intrinsic(lambda typing_context, words: (types.none(words), generate))

    @cuda.jit
    def entry(words: tuple[int, ...]) -> None:
        trace(words)

    return entry


@global_compiler_lock
def compile_ptx(program: Program, architecture: Architecture) -> str:
    signature = (types.UniTuple(types.int64, _count_words(program.kinds)),)
    _load_numba_cuda()
    ptx: str = cuda.compile_ptx(
        _entry(program).py_func, signature, cc=architecture, launch_bounds=THREADS
    )[0]
    (mangled,) = re.findall(r"\.entry (\w+)", ptx)
    return ptx.replace(mangled, ENTRY)


@functools.cache
def _load_numba_cuda() -> None:
    """numba-cuda names `np.row_stack` while it loads, which NumPy 2.5 has dropped."""
    if not hasattr(np, "row_stack"):
        np.row_stack = np.vstack  # noqa: NPY201
        try:
            importlib.import_module("numba.cuda.np.arrayobj")
        finally:
            del np.row_stack  # noqa: NPY201


def assemble(ptx: str, architecture: Architecture) -> tuple[bytes, str]:
    """Machine code, and the assembler's report of registers and spills."""
    options = LinkerOptions(arch="sm_{}{}".format(*architecture), verbose=True)
    linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=options)
    return bytes(linker.link("cubin").code), linker.get_info_log()


def cached(name: str, program: Program, build: Callable[[], bytes]) -> bytes:
    """What `build` makes of `program`, from the disk cache if it is there."""
    kernel = f"{program.kernel.__module__}.{program.kernel.__qualname__}"
    key = f"{name} {kernel} {program.kinds} {_toolchain()}"
    code = _disk_cache.read(key)
    if code is None:
        code = build()
        _disk_cache.write(key, code)
    return code


def machine_code(program: Program, architecture: Architecture) -> bytes:
    def build() -> bytes:
        return assemble(compile_ptx(program, architecture), architecture)[0]

    return cached(f"cubin {architecture}", program, build)


@functools.cache
def _toolchain() -> tuple[str, ...]:
    return tuple(importlib.metadata.version(name) for name in ("numba-cuda", "cuda-bindings"))
