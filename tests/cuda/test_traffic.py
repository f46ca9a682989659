"""Kernels touch little more memory than they must, by the interpreter's count of sectors."""

import math

import pytest

import nbquant as nq
from tests.cuda.families import FAMILIES, SHAPE, launches_of
from tests.support import normal, strided

#: Headers and unaligned bytes are separate accesses, so a warp comes back to the same sectors.
_LAYOUT_ALLOWANCE = 1.35
_ALLOWANCE = 1.15


def bytes_per_value(launches):
    moved = sum(launch.traffic.read + launch.traffic.written for launch in launches)
    return moved / math.prod(SHAPE)


@pytest.mark.parametrize("name", FAMILIES)
def test_traffic_is_near_the_least_possible(device, name):
    least = FAMILIES[name].read + FAMILIES[name].written
    is_layout = name.startswith(("encode", "decode", "embedding"))
    allowed = least * (_LAYOUT_ALLOWANCE if is_layout else _ALLOWANCE)
    assert least <= bytes_per_value(launches_of(name, device)) <= allowed


def test_the_count_shows_a_wasteful_read(device, driver):
    x = device.put(strided(normal(math.prod(SHAPE)), 8))
    with driver.recording() as (_, launches):
        nq.minmax(x)
    assert bytes_per_value(launches[:1]) == 32 + 4
