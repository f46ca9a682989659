"""Runs the table for the CPU that `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` describe."""

import numpy as np
import pytest
from llvmlite.binding import get_host_cpu_features

from nbquant._backend.device import ROUTINES
from nbquant.cpu import _launch
from nbquant.cpu._frames import NO_TEMPLATE
from nbquant.cpu._target import TARGET
from tests.targets.table import rows

_HOST = get_host_cpu_features()
CAN_RUN = all(_HOST.get(item[1:]) for item in TARGET.features.split(",") if item.startswith("+"))


@pytest.mark.parametrize("name", rows(), ids=lambda name: name if CAN_RUN else f"{name}-compiles")
def test_row(name, monkeypatch):
    addresses = []

    def note_the_first_kernel(template, tasks, shares, values):
        addresses.append(values[0] if template == NO_TEMPLATE else np.frombuffer(template, int)[2])

    if not CAN_RUN:
        monkeypatch.setattr(_launch, "_runner", lambda parallel: note_the_first_kernel)
        # An earlier row's routines would report to that row.
        ROUTINES.clear()
    row = rows()[name]()
    next(row)
    if CAN_RUN:
        assert list(row) == []
    else:
        assert addresses
        assert all(addresses)
