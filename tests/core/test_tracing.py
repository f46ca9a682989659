"""The tracing layer on its own, against NumPy."""

import operator

import numpy as np
import pytest

from nbquant._base.dtypes import FLOAT32, INT32, INT64
from nbquant._interop.arrays import Source
from nbquant._lanes import clamp, constant, copysign, maximum, minimum, static
from nbquant._lanes.control import Variable, either, loop, pieces
from nbquant._lanes.items import ItemProgram

_WHOLE = {name: (getattr(operator, name),) * 2 for name in ("add", "sub", "mul", "xor", "lt", "ge")}
_WHOLE["shift"] = (lambda a, b: a >> (b & 7),) * 2
_WHOLE["minimum"] = minimum, np.minimum
_REAL = {name: (getattr(operator, name),) * 2 for name in ("add", "truediv", "ne", "le")}
_REAL["never fused"] = (lambda a, b: a * b - b,) * 2
_REAL["copysign"] = copysign, np.copysign
_REAL["maximum"] = maximum, lambda a, b: np.where(a > b, a, b)
_REAL["clamp"] = lambda a, b: clamp(a, -1, 2), lambda a, b: np.fmin(np.fmax(a, -1), 2)


def operations(dtype):
    return _REAL if dtype.kind == "f" else _WHOLE


@static
class EachOperation(ItemProgram):
    def run(self, items, pairs, results):
        pair, table = items.read(pairs, 2, pairs.dtype), operations(pairs.dtype)
        row = items.scratch(pairs.dtype, len(table))
        for i, (traced, _) in enumerate(table.values()):
            row[i] = traced(pair[0], pair[1])
        items.write(results, row)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint64", "float32", "float64"])
def test_operations_wrap_compare_and_round_as_in_numpy(device, dtype):
    dtype, rng = np.dtype(dtype), np.random.default_rng(0)
    pairs = rng.integers(0, 256, (99, 2 * dtype.itemsize), np.uint8).view(dtype)
    if dtype.kind == "f":
        pairs = rng.normal(size=pairs.shape).astype(dtype)
        pairs[:4] = [[np.nan, 1], [1, -0.0], [np.inf, np.inf], [0.5, 0.5]]
    source, table = Source("pairs", device.put(pairs), (dtype,)), operations(dtype)
    results = source.device.allocate((len(pairs), len(table)), dtype)
    source.device.run_items(EachOperation(), len(pairs), 2, source.array, results)
    for name, column in zip(table, source.device.download(results).T, strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(column, table[name][1](*pairs.T), name)


@static
class Loops(ItemProgram):
    def run(self, items, stop, results):
        strided, doubled, whole, rest = (Variable(constant(0, INT64)) for _ in range(4))
        for i in loop(0, stop, 3):
            with either(i % 2 == 0) as (even, odd):
                with even:
                    strided.set(strided.get() + i)
                with odd:
                    strided.set(strided.get() - 1)
        for i in loop(1, stop, None):
            doubled.set(doubled.get() + i)
        for _, count in pieces(constant(0, INT64), stop, 8):
            if count is None:
                whole.set(whole.get() + 1)
            else:
                rest.set(count)
        for i, variable in enumerate((strided, doubled, whole, rest)):
            results.store(i, variable.get())


@pytest.mark.parametrize("stop", [0, 1, 8, 29])
def test_loops_and_branches_run_as_in_python(device, stop):
    own = Source("x", device.put(np.zeros(1))).device
    results = own.allocate((4,), INT64)
    own.run_items(Loops(), 1, 1, stop, results)
    strided = sum(-1 if i % 2 else i for i in range(0, stop, 3))
    doubled = sum(1 << i for i in range(9) if 1 << i < stop)
    assert own.download(results).tolist() == [strided, doubled, *divmod(stop, 8)]


def test_nothing_is_promoted_or_decided_while_tracing():
    with pytest.raises(TypeError, match="operands mix dtypes"):
        constant(1, FLOAT32) + constant(1, INT32)
    with pytest.raises(TypeError, match="use where"):
        bool(constant(1, INT32))
