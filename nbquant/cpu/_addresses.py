"""Routines whose arrays come as bare addresses.

Viewing three tensors takes longer than a small product does, and a model has hundreds of those.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbquant._backend.planner import Slot
from nbquant.cpu._device import HOST
from nbquant.cpu._planner import CpuPlanner


def on_addresses(
    prepare: Callable[..., Any], *arrays: tuple[int, np.dtype] | None
) -> Callable[..., None]:
    """Plans `prepare(planner, *slots)` for dense arrays of these sizes and dtypes, or for None.

    The result takes the address of each. Nothing checks them, so its caller must.
    """
    planner = CpuPlanner(HOST, None)
    slots = []
    for array in arrays:
        address: Any = planner.given(0)
        slots.append(array and Slot(address.index, array[:1], array[1], is_address=True))
    prepare(planner, *slots)
    actions, _ = planner.routine(None)

    def run(*addresses: int | None) -> None:
        values = [HOST, None, *addresses]
        for action in actions:
            values.append(action(values))

    return run
