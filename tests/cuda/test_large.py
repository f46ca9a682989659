"""Beyond 2**31 elements. Only the first and last CTA run, so only a few pages are ever touched."""

import numpy as np
import pytest

import nbquant as nq
from nbquant._interop.arrays import Source
from nbquant._lanes import static
from nbquant._lanes.items import ItemProgram
from nbquant.cuda._divisor import Divisor
from tests.cuda.lookalikes import Interface

SHAPE = (2**20 + 1, 4096)


@pytest.fixture
def arrays(driver, monkeypatch):
    """Makes an untouched array of that dtype and shape, as the host and the device see it."""
    monkeypatch.setattr(driver, "only", lambda ctas: [0, ctas - 1])

    def make(dtype, shape=SHAPE):
        size = np.prod(shape) * np.dtype(dtype).itemsize
        memory = driver.memory.allocate(size)
        host = memory.view(dtype).reshape(shape)
        return host, Interface(host, keep=memory)

    return make


@pytest.mark.parametrize(
    ("granularity", "shape"), [({"axis": 0}, SHAPE[:1]), ({"block": (2, 512)}, (2**19 + 1, 8))]
)
def test_the_last_row_is_quantized_with_its_own_scale(arrays, granularity, shape):
    (x, on_device), (codes, out) = arrays(np.float32), arrays(np.int8)
    x[-1] = 12
    scale = np.ones(shape, np.float32)
    scale[-1] = 3
    nq.quantize(on_device, nq.QParams("int8", scale, **granularity), out=out)
    assert (codes[-1, -8:] == 4).all()


def test_the_tail_of_a_tensor_is_reached(arrays):
    (x, on_device), (codes, out) = (
        arrays(dtype, (2**32 + 4099,)) for dtype in (np.float32, np.int8)
    )
    x[-100:] = 12
    nq.quantize(on_device, nq.QParams("int8", 3), out=out)
    assert (codes[-100:] == 4).all()


def test_noise_follows_the_whole_index(arrays):
    """The last row starts at element 2**32, where a 32-bit index would repeat the first row."""
    (x, on_device), (y, out) = arrays(np.float32), arrays(np.float32)
    x[-1], x[-1, 0] = 0.5, 127.5
    scheme = nq.Scheme("int8", "symmetric", axis=0, rounding="stochastic")
    nq.fake_quantize_dynamic(on_device, scheme, seed=1, out=out)
    assert y[-1, 1:].mean() == pytest.approx(0.5, abs=0.04)
    assert (y[-1] != nq.fake_quantize_dynamic(x[-1:], scheme, seed=1)).mean() > 0.4


def test_the_last_bytes_are_decoded(arrays, monkeypatch):
    monkeypatch.setattr("nbquant.cuda._launches._ENOUGH_CTAS", 2**31 - 1)
    (data, on_device), (y, out) = arrays(np.uint8, (SHAPE[0], 4104)), arrays(np.float32)
    data[-1] = nq.encode(np.linspace(0, 1, 4096), "rowwise8")
    nq.decode(on_device, "rowwise8", out=out)
    np.testing.assert_array_equal(y[-1, -1024:], nq.decode(data[-1], "rowwise8")[-1024:])


@static
class Divide(ItemProgram):
    def run(self, items, divisor, numbers, results):
        pair = items.scratch(numbers.dtype, 2)
        divisor = Divisor(*(field.to(numbers.dtype) for field in divisor))
        pair[0], pair[1] = divisor.divide(numbers.load(items.index))
        items.write(results, pair)


_DIVISORS = [1, 2, 3, 7, 4096, 50257, 2**31 - 1]


@pytest.mark.parametrize(
    ("dtype", "values"), [("int32", _DIVISORS), ("int64", [*_DIVISORS, 2**32 + 1, 2**62 + 1])]
)
def test_divisors_are_exact_up_to_the_largest_index(device, dtype, values):
    own, largest = Source("x", device.put(np.zeros(1))).device, np.iinfo(dtype).max
    for value in values:
        last = largest // value * value
        numbers = [0, value - 1, value, last - 1, last, largest]
        given, results = own.upload(np.array(numbers, dtype)), own.allocate((6, 2), np.dtype(dtype))
        own.run_items(Divide(), len(numbers), 1, Divisor.of(value), given, results)
        assert own.download(results).tolist() == [[*divmod(n, value)] for n in numbers]
