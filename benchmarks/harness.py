"""Times contestants in alternation and reports the median ratio."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

Call = Callable[[], object]

#: Idle OpenMP and onnxruntime threads spin for a while, and would slow the next contestant.
_PAUSE_SECONDS = 0.05
_TURN_SECONDS = 0.04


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
            times[name].append(_turn(call))
    ratios = {
        peer: contest.work_ratio.get(peer, 1.0)
        * statistics.median(t / ours for t, ours in zip(times[peer], times["nbquant"], strict=True))
        for peer in contest.peers
    }
    fastest = min(ratios, key=ratios.__getitem__)
    seconds = {name: statistics.median(values) for name, values in times.items()}
    return Result(case.name, case.target, ratios[fastest], fastest, seconds)


def _turn(call: Call) -> float:
    """The median time of the calls that fit in one turn, after one that wakes the threads."""
    time.sleep(_PAUSE_SECONDS)
    call()
    samples = []
    end = time.perf_counter() + _TURN_SECONDS
    while not samples or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)
