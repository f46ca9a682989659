"""A verdict is one word, in which the tasks of a kernel tell the first item that they refused."""

import numpy as np

from nbquant._backend.planner import NO_FAULT, Planner, Slot
from nbquant._lanes import Buffer, Lanes, current_emitter

_UNSPOILED = np.array([NO_FAULT])


def new_verdict(planner: Planner) -> Slot:
    return planner.act(lambda values: _UNSPOILED.copy(), _UNSPOILED.shape, _UNSPOILED.dtype)


def refuse(verdict: Buffer, item: Lanes) -> None:
    """In a kernel."""
    current_emitter().builder.atomic_rmw("min", verdict.address(0), item.value, "monotonic")


def first_refused(planner: Planner, verdict: Slot) -> Slot:
    """That item's number, or None."""
    return planner.later(lambda _, word: None if word[0] == NO_FAULT else word.item(), verdict)
