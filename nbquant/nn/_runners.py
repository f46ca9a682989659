"""The two ways to do a layer's work: at once, on arrays, or as part of a routine, on slots."""

import functools
from typing import Any

import numpy as np

from nbquant._backend.planner import Planner, Slot
from nbquant.cpu._compiler import Stage
from nbquant.cpu._launch import launch, plan_launch
from nbquant.nn._workspace import SMALLEST_KEPT, workspace


class Runner:
    def launch(self, tasks: int, work: int, stage: Stage) -> None:
        launch(tasks, work, stage)

    def workspace(self, purpose: str, size: int, dtype: np.dtype) -> Any:
        return workspace(purpose, size, dtype)


AT_ONCE = Runner()


class Planned(Runner):
    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self._workspaces: dict[tuple[str, np.dtype], Slot] = {}

    def launch(self, tasks: int, work: int, stage: Stage) -> None:
        plan_launch(self.planner, tasks, work, stage)

    def workspace(self, purpose: str, size: int, dtype: np.dtype) -> Slot:
        """A call holds every action's result to its end, so its pieces share theirs."""
        slot = self._workspaces.get((purpose, dtype))
        if slot is None or slot.size < size:
            is_small = size * dtype.itemsize < SMALLEST_KEPT
            allocate = np.empty if is_small else functools.partial(workspace, purpose)
            slot = self.planner.act(lambda _: allocate(size, dtype), (size,), dtype)
            self._workspaces[purpose, dtype] = slot
        return self.part(slot, 0, size)

    def part(self, flat: Slot, start: int, size: int) -> Slot:
        if size == flat.size:
            return flat
        index, offset = flat.index, start * flat.dtype.itemsize
        if not flat.is_address:
            return self.planner.act(
                lambda values: values[index][start : start + size], (size,), flat.dtype
            )
        address = self.planner.act(lambda values: values[index] + offset)
        return Slot(address.index, (size,), flat.dtype, is_address=True)
