"""Times contestants in alternation and reports the median ratio."""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Call = Callable[[], object]
#: Takes our result and a peer's, and raises `MismatchError` unless they agree.
Check = Callable[[Any, Any], None]

_PAUSE_SECONDS, _MOST_PAUSES = 0.025, 40
_TURN_SECONDS = 0.04
_MOST_TRIES = 5
#: A call this long is not helped by threads that are awake already.
_LONG_CALL_SECONDS = 0.25


class MismatchError(Exception):
    """A peer does not compute what we do, or is not what its name says."""


class MissingPeerError(Exception):
    """A peer that pip cannot install is absent, so its cases are skipped."""


@dataclass(frozen=True)
class Peer:
    """Another library's way to get our result."""

    call: Call
    check: Check


@dataclass(frozen=True)
class Contest:
    ours: Call
    #: A bare call is a yardstick that computes something else, such as a copy.
    peers: dict[str, Peer | Call]
    #: For peers that do a different amount of work: ours divided by theirs.
    work_ratio: dict[str, float] = field(default_factory=dict)
    #: How many calls to time at once. Reading the clock would distort a call of microseconds.
    batch: int = 1


@dataclass(frozen=True)
class Case:
    """`prepare` builds the data and the calls, so a case that is filtered out costs nothing."""

    name: str
    #: The least acceptable ratio of the fastest peer's time to ours.
    target: float
    prepare: Callable[[], Contest]
    #: Higher targets beside peers that are not expected to be the fastest, by their names.
    peer_targets: dict[str, float] = field(default_factory=dict)
    rounds: int = 7


@dataclass(frozen=True)
class Result:
    name: str
    target: float
    ratio: float
    fastest_peer: str
    #: The median time of a call, by contestant.
    seconds: dict[str, float]
    #: Whether each contestant was a `Peer`, and so was seen to compute what we do.
    is_checked: bool = False
    #: The ratio beside each peer.
    ratios: dict[str, float] = field(default_factory=dict)
    peer_targets: dict[str, float] = field(default_factory=dict)


def checked_calls(contest: Contest, needs_checks: bool = False) -> dict[str, Call]:
    """Each contestant's call, once it has run and passed its check.

    With `needs_checks`, only nbquant's own functions, named "nq.…", can be yardsticks.
    """
    calls, ours = {"nbquant": contest.ours}, contest.ours()
    for name, peer in contest.peers.items():
        if isinstance(peer, Peer):
            calls[name] = peer.call
            try:
                peer.check(ours, peer.call())
            except MismatchError as error:
                raise MismatchError(f"{name}: {error}") from None
        elif needs_checks and not name.startswith("nq."):
            raise MismatchError(f"{name} has no check")
        else:
            calls[name] = peer
            peer()
    return calls


def measure(case: Case, rounds: int, needs_checks: bool = False) -> Result:
    contest = case.prepare()
    calls = checked_calls(contest, needs_checks)
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(_undisturbed_turn(call, contest.batch))
    ratios = {
        peer: contest.work_ratio.get(peer, 1.0)
        * statistics.median(t / ours for t, ours in zip(times[peer], times["nbquant"], strict=True))
        for peer in contest.peers
    }
    fastest = min(ratios, key=ratios.__getitem__)
    seconds = {name: statistics.median(values) for name, values in times.items()}
    is_checked = all(isinstance(peer, Peer) for peer in contest.peers.values())
    figures = ratios[fastest], fastest, seconds, is_checked, ratios
    return Result(case.name, case.target, *figures, case.peer_targets)


def _undisturbed_turn(call: Call, batch: int) -> float:
    """Repeats a turn, any contestant's, if the host took the cores away for over a tenth of it."""
    for _ in range(_MOST_TRIES):
        start, stolen = time.perf_counter(), _stolen_seconds()
        seconds = _turn(call, batch)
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


def _turn(call: Call, batch: int) -> float:
    """The median time of the calls that fit in one turn, after one that wakes the threads."""
    _wait_for_quiet()
    start = time.perf_counter()
    call()
    if (seconds := time.perf_counter() - start) > _LONG_CALL_SECONDS:
        return seconds
    samples, repeats = [], (None,) * batch
    end = time.perf_counter() + _TURN_SECONDS
    while not samples or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in repeats:
            call()
        samples.append((time.perf_counter() - start) / batch)
    return statistics.median(samples)


def _wait_for_quiet() -> None:
    """Idle threads of OpenMP, BLAS and onnxruntime spin, and would slow the next contestant."""
    for _ in range(_MOST_PAUSES):
        before = time.process_time()
        time.sleep(_PAUSE_SECONDS)
        if time.process_time() - before < _PAUSE_SECONDS / 10:
            return
