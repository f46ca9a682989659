"""Tells a `progress` function how far a job has come."""

from collections.abc import Callable
from typing import Any, TypeAlias

Progress: TypeAlias = Callable[[int, int], None]


def checked_progress(progress: Any) -> Progress:
    if not (progress is None or callable(progress)):
        raise TypeError(f"progress must be a function or None, not {progress!r}")
    return progress or (lambda done, total: None)


class Meter:
    """A unit of work is what it takes to quantize one value."""

    def __init__(self, show: Progress, total: int) -> None:
        self._show, self._done, self._total = show, 0, total
        show(0, total)

    def advance(self, work: int) -> None:
        self._done += work
        self._show(self._done, self._total)
