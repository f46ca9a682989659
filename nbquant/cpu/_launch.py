"""Runs the tasks of a job, on Numba's threads where that is worthwhile and safe."""

import contextlib
import functools
import operator
import os
import threading
import time
from collections.abc import Hashable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import intrinsic

from nbquant._backend.compiling import compile_once
from nbquant._backend.planner import Action, Planner
from nbquant._lanes.numba_internals import memset
from nbquant.cpu._compiler import CELL_WORDS, WORD, Stage
from nbquant.cpu._contention import Contention
from nbquant.cpu._emitter import ieee_mode
from nbquant.cpu._frames import END, NO_TEMPLATE, TEMPLATE, VALUES, frame_address, template_of
from nbquant.cpu._numba_cache import DiskCache

#: With fewer values than this to visit, waking the threads costs more than they save.
PARALLEL_WORK = 1 << 16

_SHARES_HELPED = 4
#: Counters lie this many bytes apart, so that no two are fetched together.
_COUNTER_SPACING = 128
_FORKED_WITHOUT_EXEC = 0x40


def launch(tasks: int, work: int, *stages: Stage) -> None:
    """For each task in `range(tasks)`, runs `stages` in order on one thread.

    `work` is about the number of values that all the tasks visit. Tasks must be independent.
    """
    frame = _frame_of(stages)
    _launcher(NO_TEMPLATE, frame[0], tasks, work)(frame)


def plan_launch(planner: Planner, tasks: int, work: int, *stages: Stage) -> None:
    """`launch`, for stages that have slots in place of all arrays but those that never change."""
    frame = _frame_of(stages)
    action: Any = _launcher(template_of(frame), frame[0], tasks, work)
    action.arrays = [item for item in frame if type(item) is np.ndarray]
    planner.act(action)


def _frame_of(stages: tuple[Stage, ...]) -> Stage:
    return functools.reduce(operator.add, stages) + END


def _launcher(template: bytes, kernel: int, tasks: int, work: int) -> Action:
    if tasks > 1 and work >= PARALLEL_WORK:
        shares = min(tasks, thread_limit())
        return functools.partial(_run_large, template, (kernel, work), tasks, shares, work)
    return functools.partial(_runner(False), template, tasks, 1)


def thread_limit() -> int:
    """The most threads that a launch can use. Asking does not start them."""
    return int(numba.config.NUMBA_NUM_THREADS)


_POOL = threading.Lock()
_CONTENTION = Contention()
_IMPORTED_BY = os.getpid()


def _run_large(
    template: bytes, job: Hashable, tasks: int, shares: int, work: int, values: list[Any]
) -> None:
    """Uses the threads, unless other programs have lately been holding the cores."""
    # The workqueue layer aborts if two threads enter it, so a second caller runs serially.
    if not (os.getpid() == _threaded_process() and _POOL.acquire(False)):
        return _runner(False)(template, tasks, 1, values)
    try:
        parallel = not _CONTENTION.favors_serial(work)
        run, start = _runner(parallel), time.perf_counter()
        run(template, tasks, shares if parallel else 1, values)
        seconds = time.perf_counter() - start
        if parallel:
            _CONTENTION.record_parallel(job, work, seconds)
        else:
            _CONTENTION.record_serial(job, seconds)
    finally:
        _POOL.release()


@contextlib.contextmanager
def leaving_the_cores() -> Iterator[None]:
    """Keeps launches on one thread, while another library's threads have the cores."""
    is_held = _POOL.acquire(blocking=False)
    try:
        yield
    finally:
        if is_held:
            _POOL.release()


@functools.cache
def _threaded_process() -> int | None:
    """The one that may use threads: the importer, unless that is itself a fork.

    OpenMP kills or hangs a forked child if the parent used it, even through another library.
    """
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        flags = 0
    return None if flags & _FORKED_WITHOUT_EXEC else _IMPORTED_BY


def _start_threads() -> None:
    """Starts Numba's threading layer without the side effects that it has on the caller."""
    import multiprocessing

    start_method = multiprocessing.get_start_method(allow_none=True)
    # OpenMP resets the thread count of the thread that starts it, which torch shares.
    starter = threading.Thread(target=numba.get_num_threads)
    starter.start()
    starter.join()
    multiprocessing.set_start_method(start_method, force=True)


def _run_tasks(template: Any, tasks: int, shares: int, values: Any) -> None:
    """Each thread works through its share of the tasks, then helps with the next few shares."""
    first_stage, counters = frame_address(template, values), _zeroed_counters(shares)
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
    if failures:
        raise RuntimeError("an nbquant kernel failed, which is a bug: its error is printed above")


@compile_once
def _runner(parallel: bool) -> Any:
    if parallel:
        _start_threads()
    cache = DiskCache(f"runner {parallel=}", (_run_tasks,))
    function = FunctionType(_run_tasks.__code__, globals())
    function.__qualname__ = cache.symbol
    dispatcher = njit(nogil=True, parallel=parallel, no_cfunc_wrapper=True)(function)
    with cache.serving(dispatcher):
        return dispatcher.compile((TEMPLATE, types.int64, types.int64, VALUES))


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
            return builder.call(function, [builder.add(stage, WORD(8 * CELL_WORDS)), task])

    return types.int64(types.int64, types.int64, types.int64), generate
