"""Runs the tasks of a job, on Numba's threads where that is worthwhile and safe."""

import functools
import operator
import os
import threading
import time
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from nbquant._backend.compiling import compile_once
from nbquant._lanes.intrinsics import BYTE_POINTER
from nbquant._lanes.numba_internals import array_reader, for_range, memset
from nbquant.cpu._compiler import SLOT_WORDS, WORD, Stage
from nbquant.cpu._contention import Contention
from nbquant.cpu._emitter import ieee_mode
from nbquant.cpu._numba_cache import DiskCache

#: With fewer values than this to visit, waking the threads costs more than they save.
PARALLEL_WORK = 1 << 16

_SHARES_HELPED = 4
#: Counters lie this many bytes apart, so that no two are fetched together.
_COUNTER_SPACING = 128
_FORKED_WITHOUT_EXEC = 0x40
#: In place of a kernel's address, it ends a frame.
_END = [0]


def launch(tasks: int, work: int, *stages: Stage) -> None:
    """For each task in `range(tasks)`, runs `stages` in order on one thread.

    `work` is about the number of values that all the tasks visit. Tasks must be independent.
    """
    frame = functools.reduce(operator.add, stages) + _END
    is_large = tasks > 1 and work >= PARALLEL_WORK
    # The workqueue layer aborts if two threads enter it, so a second caller runs serially.
    if is_large and _threads_are_safe() and _POOL.acquire(blocking=False):
        try:
            failures = _run_large(frame, tasks, work)
        finally:
            _POOL.release()
    else:
        failures = _runner(False)(frame, tasks, 1)
    if failures:
        raise RuntimeError("an nbquant kernel failed, which is a bug: its error is printed above")


def thread_limit() -> int:
    """The most threads that a launch can use. Asking does not start them."""
    return int(numba.config.NUMBA_NUM_THREADS)


_POOL = threading.Lock()
_CONTENTION = Contention()
_IMPORTED_BY = os.getpid()


def _run_large(frame: Stage, tasks: int, work: int) -> int:
    """Uses the threads, unless other programs have lately been holding the cores."""
    parallel, job = not _CONTENTION.favors_serial(work), (frame[0], work)
    run, start = _runner(parallel), time.perf_counter()
    failures: int = run(frame, tasks, min(tasks, thread_limit()) if parallel else 1)
    seconds = time.perf_counter() - start
    if parallel:
        _CONTENTION.record_parallel(job, work, seconds)
    else:
        _CONTENTION.record_serial(job, seconds)
    return failures


def _threads_are_safe() -> bool:
    """OpenMP kills or hangs a forked child if the parent used it, even through another library."""
    return os.getpid() == _IMPORTED_BY and not _imported_after_fork()


@functools.cache
def _imported_after_fork() -> bool:
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return False
    return bool(flags & _FORKED_WITHOUT_EXEC)


def _start_threads() -> None:
    """Starts Numba's threading layer without the side effects that it has on the caller."""
    import multiprocessing

    start_method = multiprocessing.get_start_method(allow_none=True)
    # OpenMP resets the thread count of the thread that starts it, which torch shares.
    starter = threading.Thread(target=numba.get_num_threads)
    starter.start()
    starter.join()
    multiprocessing.set_start_method(start_method, force=True)


def _run_tasks(frame: Any, tasks: int, shares: int) -> int:
    """Each thread works through its share of the tasks, then helps with the next few shares."""
    first_stage, counters = _address(frame), _zeroed_counters(shares)
    failures = 0
    for thread in prange(shares):
        for helped in range(min(shares, _SHARES_HELPED)):
            share = (np.int64(thread) + helped) % shares
            first, stop = tasks * share // shares, tasks * (share + 1) // shares
            task = first + _count_up(counters, share)
            while task < stop:
                stage = first_stage
                while stage != 0 and _kernel_at(stage) != 0:
                    stage = _run_stage(_kernel_at(stage), stage, task)
                failures += stage == 0
                task = first + _count_up(counters, share)
    return failures


@compile_once
def _runner(parallel: bool) -> Any:
    if parallel:
        _start_threads()
    cache = DiskCache(f"runner {parallel=}", (_run_tasks,))
    function = FunctionType(_run_tasks.__code__, globals())
    function.__qualname__ = cache.symbol
    dispatcher = njit(nogil=True, parallel=parallel, no_cfunc_wrapper=True)(function)
    with cache.serving(dispatcher):
        return dispatcher.compile((_FrameType(), types.int64, types.int64))


class _FrameType(types.Opaque):
    """A list of ints and NumPy arrays, copied to the stack as slots."""

    def __init__(self) -> None:
        super().__init__("nbquant_frame")


register_model(_FrameType)(models.OpaqueModel)


@unbox(_FrameType)
def _unbox_frame(frame_type: Any, items: Any, unboxing: Any) -> Any:
    builder, python = unboxing.builder, unboxing.pyapi
    length = python.list_size(items)
    frame = builder.alloca(WORD, builder.mul(length, WORD(SLOT_WORDS)))
    read_array = array_reader(unboxing)
    with for_range(builder, length) as loop:
        item = python.list_getitem(items, loop.index)
        slot = builder.gep(frame, [builder.mul(loop.index, WORD(SLOT_WORDS))])
        is_ndarray, array = read_array(item)
        with builder.if_else(builder.not_(is_ndarray)) as (is_int, is_array):
            with is_int:
                builder.store(python.long_as_longlong(item), slot)
            with is_array:
                builder.store(builder.ptrtoint(array.data, WORD), slot)
                builder.store(array.nitems, builder.gep(slot, [WORD(1)]))
    return NativeValue(builder.bitcast(frame, BYTE_POINTER), is_error=python.c_api_error())


@intrinsic
def _address(typing_context: Any, frame: Any) -> Any:
    return types.int64(frame), lambda _, builder, __, values: builder.ptrtoint(values[0], WORD)


@intrinsic
def _zeroed_counters(typing_context: Any, count: Any) -> Any:
    """Their address, on the stack."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        size = builder.mul(values[0], WORD(_COUNTER_SPACING))
        memory = builder.alloca(ir.IntType(8), size)
        memory.align = 8
        memset(builder, memory, size, 0)
        return builder.ptrtoint(memory, WORD)

    return types.int64(types.int64), generate


@intrinsic
def _count_up(typing_context: Any, counters: Any, which: Any) -> Any:
    """Adds one to a counter atomically, and returns what it held."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.add(values[0], builder.mul(values[1], WORD(_COUNTER_SPACING)))
        counter = builder.inttoptr(address, WORD.as_pointer())
        return builder.atomic_rmw("add", counter, WORD(1), "monotonic")

    return types.int64(types.int64, types.int64), generate


@intrinsic
def _kernel_at(typing_context: Any, stage: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.inttoptr(values[0], WORD.as_pointer()))

    return types.int64(types.int64), generate


@intrinsic
def _run_stage(typing_context: Any, kernel: Any, stage: Any, task: Any) -> Any:
    """Returns the address of the next stage, or 0 if the kernel raised."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kernel, stage, task = values
        function = builder.inttoptr(kernel, ir.FunctionType(WORD, [WORD, WORD]).as_pointer())
        with ieee_mode(builder):
            return builder.call(function, [builder.add(stage, WORD(8 * SLOT_WORDS)), task])

    return types.int64(types.int64, types.int64, types.int64), generate
