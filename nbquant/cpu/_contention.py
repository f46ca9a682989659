"""Notices when other programs hold the cores.

A parallel region ends when its last thread does. If that thread is waiting for a core, a job of
microseconds takes several scheduler time slices, and one thread would have been much faster.
"""

import sys
import time
from collections.abc import Hashable

from nbquant._base.switches import YIELD_CORES

#: A generous time for one thread to spend on a value, and for a healthy region to start.
_SECONDS_PER_VALUE = 0.75e-9
_STALL_SECONDS = 1e-3
#: How long to stay serial before trying the threads again.
_BACKOFF_SECONDS = 0.25
_MOST_JOBS = 1024


class Contention:
    def __init__(self) -> None:
        self._stalls = 0
        self._preemptions = 0
        self._serial_below = 0.0
        self._serial_until = 0.0
        self._serial_seconds: dict[Hashable, float] = {}

    def favors_serial(self, work: int) -> bool:
        return work < self._serial_below and time.perf_counter() < self._serial_until

    def record_serial(self, job: Hashable, seconds: float) -> None:
        """A heavy job, or a slow CPU, is not stalled while its threads beat this time."""
        if len(self._serial_seconds) >= _MOST_JOBS:
            self._serial_seconds.clear()
        self._serial_seconds[job] = min(seconds, self._serial_seconds.get(job, seconds))

    def record_parallel(self, job: Hashable, work: int, seconds: float) -> None:
        """Slow jobs count only if threads were preempted."""
        late = seconds - _STALL_SECONDS
        if late < work * _SECONDS_PER_VALUE or late < self._serial_seconds.get(job, 0):
            self._stalls = 0
            return
        before, self._preemptions = self._preemptions, _preemptions()
        self._stalls = self._stalls + 1 if self._preemptions > before else 0
        if self._stalls >= 3 and YIELD_CORES:
            self._serial_below = min(seconds, 0.02) / _SECONDS_PER_VALUE
            self._serial_until = time.perf_counter() + _BACKOFF_SECONDS


def _preemptions() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
