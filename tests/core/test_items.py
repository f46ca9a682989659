"""Traced programs with loops, state and scratch memory, on independent items."""

import numpy as np
import pytest

from nbquant._base.dtypes import FLOAT32, INT32, UINT8
from nbquant._interop.arrays import Source
from nbquant._lanes import rint, static, where
from nbquant._lanes.control import loop, loop_while, when
from nbquant._lanes.items import MOST_SCRATCH_BYTES, ItemProgram
from tests.support import normal

TILE = 11


@static
class CarryError(ItemProgram):
    """Rounds a row, adding each value's error to the next."""

    def run(self, items, columns, x, y, last_error):
        error = items.variable(0, FLOAT32)
        for start in loop(0, columns, TILE):
            tile = items.read(x, TILE, FLOAT32, stride=columns, start=start)
            for i in loop(0, TILE):
                wanted = tile[i] + error.get()
                tile[i] = rint(wanted)
                error.set(wanted - tile[i])
            items.write(y, tile, stride=columns, start=start)
        items.put(last_error, error.get())


@static
class Halvings(ItemProgram):
    """Items take different numbers of turns."""

    can_refuse = True

    def run(self, items, x, turns):
        value, count = items.read(x, 1, FLOAT32), items.variable(0, INT32)
        for _ in loop_while(lambda: items.any(value[0] > 1)):
            count.set(count.get() + (value[0] > 1).to(INT32))
            value[0] = where(value[0] > 1, value[0] * 0.5, value[0])
        items.put(turns, count.get())
        return value[0] >= 0


@pytest.mark.parametrize(("rows", "dtype"), [(0, "f4"), (1, "f4"), (3001, "f4"), (21, "f2")])
def test_state_is_carried_along_each_row(device, rows, dtype):
    x = normal((rows, 3 * TILE - 2), dtype)
    source = Source("x", device.put(x))
    own = source.device
    y, last_error = own.allocate(x.shape, FLOAT32), own.allocate((rows,), FLOAT32)
    assert own.run_items(CarryError(), *x.shape, x.shape[1], source.array, y, last_error) is None

    expected, error = np.empty(x.shape, FLOAT32), np.zeros(rows, FLOAT32)
    for i, column in enumerate(x.T):
        expected[:, i] = np.rint(column + error)
        error = column + error - expected[:, i]
    np.testing.assert_array_equal(own.download(y), expected)
    np.testing.assert_array_equal(own.download(last_error), error)


@pytest.mark.parametrize(("negative", "first"), [([], None), ([290, 77, 78], 77), ([300], 300)])
def test_items_that_differ_in_their_turns_and_verdicts(device, negative, first):
    x = np.arange(1, 302, dtype=FLOAT32)
    x[negative] = -1
    source = Source("x", device.put(x))
    turns = source.device.allocate(x.shape, INT32)
    # At this size, each task has a few items.
    assert source.device.run_items(Halvings(), x.size, 1000, source.array, turns) == first
    np.testing.assert_array_equal(source.device.download(turns), np.ceil(np.log2(abs(x))))


_MISTAKES = {
    "bytes of scratch": lambda items: items.scratch(UINT8, MOST_SCRATCH_BYTES + 1),
    "no cell 4 among 4": lambda items: items.scratch(UINT8, 4)[4],
    "no cell 5 among 4": lambda items: items.scratch(UINT8, 4)[np.int64(5)],
    "needs a stride": lambda items: items.read(None, 4, UINT8, start=4),
    "share an index": lambda items: items.scratch(UINT8, 4)[items.index],
    "cannot branch apart": lambda items: when(items.index > 0),
    "if it can_refuse": lambda items: items.index > 0,
}


@static
class Mistake(ItemProgram):
    name: str

    def run(self, items):
        return _MISTAKES[self.name](items)


@pytest.mark.parametrize("message", _MISTAKES)
def test_a_mistake_in_a_program_is_a_python_error(message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        Source("x", np.zeros(1)).device.run_items(Mistake(message), 1, 1)
