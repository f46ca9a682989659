"""Times contestants in alternation and reports the median ratio."""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

Call = Callable[[], object]

_PAUSE_SECONDS, _MOST_PAUSES = 0.025, 40
_TURN_SECONDS = 0.04
_MOST_TRIES = 5


@dataclass(frozen=True)
class Contest:
    ours: Call
    peers: dict[str, Call]
    #: For peers that do a different amount of work: ours divided by theirs.
    work_ratio: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    """`prepare` builds the data and the calls, so a case that is filtered out costs nothing."""

    name: str
    #: The least acceptable ratio of the fastest peer's time to ours.
    target: float
    prepare: Callable[[], Contest]


@dataclass(frozen=True)
class Result:
    name: str
    target: float
    ratio: float
    fastest_peer: str
    #: The median time of a call, by contestant.
    seconds: dict[str, float]


def measure(case: Case, rounds: int) -> Result:
    contest = case.prepare()
    calls = {"nbquant": contest.ours, **contest.peers}
    for call in calls.values():
        call()
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(_undisturbed_turn(call))
    ratios = {
        peer: contest.work_ratio.get(peer, 1.0)
        * statistics.median(t / ours for t, ours in zip(times[peer], times["nbquant"], strict=True))
        for peer in contest.peers
    }
    fastest = min(ratios, key=ratios.__getitem__)
    seconds = {name: statistics.median(values) for name, values in times.items()}
    return Result(case.name, case.target, ratios[fastest], fastest, seconds)


def _undisturbed_turn(call: Call) -> float:
    """Repeats a turn, any contestant's, if the host took the cores away for over a tenth of it."""
    for _ in range(_MOST_TRIES):
        start, stolen = time.perf_counter(), _stolen_seconds()
        seconds = _turn(call)
        if _stolen_seconds() - stolen < (time.perf_counter() - start) / 10:
            break
    return seconds


def _stolen_seconds() -> float:
    """How long a Linux guest's average core has waited for its host."""
    try:
        ticks = int(Path("/proc/stat").read_text().split(maxsplit=9)[8])
    except OSError:
        return 0
    return ticks / os.sysconf("SC_CLK_TCK") / os.cpu_count()


def _turn(call: Call) -> float:
    """The median time of the calls that fit in one turn, after one that wakes the threads."""
    _wait_for_quiet()
    call()
    samples = []
    end = time.perf_counter() + _TURN_SECONDS
    while not samples or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def _wait_for_quiet() -> None:
    """Idle threads of OpenMP, BLAS and onnxruntime spin, and would slow the next contestant."""
    for _ in range(_MOST_PAUSES):
        before = time.process_time()
        time.sleep(_PAUSE_SECONDS)
        if time.process_time() - before < _PAUSE_SECONDS / 10:
            return
