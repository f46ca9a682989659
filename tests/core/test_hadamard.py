"""The Hadamard transform, beside its definition in float64 and its documented order of sums."""

import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import nbquant as nq
from tests.support import assert_same, normal, permuted, strided

SEED = 2**64 - 59


def splitmix64(state):
    while True:
        state = word = (state + 0x9E3779B97F4A7C15) % 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        yield word ^ word >> 31


def signs(block, seed):
    if seed is None:
        return np.ones(block, np.int8)
    words = np.fromiter(splitmix64(seed), "<u8", -(-block // 64))
    return 1 - 2 * np.unpackbits(words.view(np.uint8), bitorder="little")[:block].astype(np.int8)


def sylvester(size):
    return np.kron([[1, 1], [1, -1]], sylvester(size // 2)) if size > 1 else np.ones((1, 1))


def by_matrices(x, block, seed=None, inverse=False):
    """In float64. A large matrix is the Kronecker product of two small ones."""
    inner, flips = min(block, 128), signs(block, seed)
    y = x.astype(np.float64).reshape(-1, block) * (1 if inverse else flips)
    y = sylvester(block // inner) @ y.reshape(-1, block // inner, inner) @ sylvester(inner)
    return (y.reshape(-1, block) * (flips if inverse else 1)).reshape(x.shape) / math.sqrt(block)


def by_butterflies(x, block, seed=None, inverse=False):
    """The bits that docs/numerics.md promises."""
    dtype, flips = np.float64 if x.dtype == np.float64 else np.float32, signs(block, seed)
    y = x.astype(dtype).reshape(-1, block) * dtype(math.sqrt(1 / block))
    y = y if inverse else y * flips
    for shift in range(1, block.bit_length()):
        a, b = y.reshape(-1, 2, block >> shift).swapaxes(0, 1)
        y = np.stack([a + b, a - b], 1).reshape(-1, block)
    return (y * flips if inverse else y).reshape(x.shape).astype(x.dtype)


def check(y, x, block, **options):
    assert_same(y, by_butterflies(x, block, **options))
    eps = float(ml_dtypes.finfo(x.dtype).eps)
    noise = 1e-13 if x.dtype == np.float64 else 2e-6
    expected = by_matrices(x, block, **options)
    np.testing.assert_allclose(y.astype(np.float64), expected, rtol=eps / 2, atol=noise)


def ragged(block, dtype="float32"):
    """More than a task or a CTA takes, and an odd number of blocks."""
    return normal(((1 << 14) // block + 3, block), dtype)


@pytest.mark.parametrize("block", [1 << bits for bits in range(15)])
def test_every_block(device, block):
    x = ragged(block)
    check(device.get(nq.hadamard(device.put(x), block, seed=SEED)), x, block, seed=SEED)


@pytest.mark.parametrize(
    ("dtype", "block", "options"),
    [
        ("float32", 64, {}),
        ("float32", 2048, {"inverse": True}),
        ("float32", 2, {"seed": 0, "inverse": True}),
        ("float16", 4, {"seed": 0}),
        ("float16", 512, {"seed": 1, "inverse": True}),
        ("bfloat16", 128, {}),
        ("bfloat16", 16384, {"seed": 1}),
        ("float64", 32, {"seed": 2}),
        ("float64", 1024, {}),
        ("float64", 16384, {"seed": 2, "inverse": True}),
    ],
)
def test_dtypes_and_directions_in_place(device, dtype, block, options):
    x = ragged(block, dtype)
    array = device.put(x.copy())
    assert nq.hadamard(array, block, out=array, **options) is array
    check(device.get(array), x, block, **options)


def test_the_inverse_undoes_a_seed(device):
    x = normal((3, 128))
    y = nq.hadamard(device.put(x), 64, seed=SEED)
    np.testing.assert_allclose(device.get(nq.hadamard(y, 64, seed=SEED, inverse=True)), x, 0, 1e-6)


def test_the_signs_are_the_published_outputs_of_splitmix64(device):
    impulse = np.float32([1] + [0] * 127)
    flipped = device.get(nq.hadamard(device.put(impulse), 128, seed=0, inverse=True)) < 0
    words = np.packbits(flipped, bitorder="little").view("<u8")
    assert words.tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@pytest.mark.parametrize(("dtype", "block"), [("float32", 64), ("float32", 2048), ("float16", 4)])
def test_nothing_overflows_on_the_way(device, dtype, block):
    large = 0.99 * float(np.finfo(dtype).max)
    impulse, level = np.eye(1, block)[0] * large, np.full(block, large / math.sqrt(block))
    dense = np.random.default_rng(0).choice([-large, large], block) / 8
    x = np.array([impulse, level, dense], dtype)
    y = device.get(nq.hadamard(device.put(x), block)).astype(np.float64)
    np.testing.assert_allclose(y, by_matrices(x, block), 0, large / 1000)


def test_edge_values_stay_in_their_block(device):
    x = normal((5, 64))
    x[0, 3], x[1, 5], x[2], x[3] = np.nan, np.inf, -0.0, x[3] * 1e-40
    y = device.get(nq.hadamard(device.put(x), 64))
    assert np.isnan(y[0]).all()
    assert y[1:].tobytes() == by_butterflies(x[1:], 64).tobytes()


@pytest.mark.parametrize("shape", [(0,), (0, 64), (3, 0)])
def test_empty(device, shape):
    x = np.empty(shape, np.float16)
    assert_same(device.get(nq.hadamard(device.put(x), 64)), x)


@pytest.mark.parametrize("block", [64, 2048])
def test_arrays_that_start_within_a_vector(device, block):
    x = normal(3 * block + 1)[1:]
    check(device.get(nq.hadamard(device.put(x), block)), x, block)


@pytest.mark.parametrize("order", [(1, 0, 2), (0, 2, 1), (2, 1, 0)])
def test_a_permuted_input_keeps_its_order(device, order):
    x = permuted(normal((3, 5, 128)), order)
    y = device.get(nq.hadamard(device.put(x), 64))
    check(y, x, 64)
    assert y.strides == x.strides


@pytest.mark.parametrize("shape", [(640,), (5, 64), (2, 2, 384)])
def test_a_strided_out_is_written_in_slabs(device, monkeypatch, shape):
    for name in ("_HOST_SLAB_SIZE", "_GPU_SLAB_SIZE"):
        monkeypatch.setattr(f"nbquant._ops.hadamard.{name}", 256)
    x = normal(shape)
    array = device.put(strided(x, -2))
    nq.hadamard(array, 64, out=array)
    check(device.get(array), x, 64)


@pytest.mark.parametrize(
    ("source", "destination"),
    [(np.s_[:-1], np.s_[1:]), (np.s_[:], np.s_[::-1]), (np.s_[:32], np.s_[::2])],
)
def test_out_may_overlap_the_input(monkeypatch, source, destination):
    monkeypatch.setattr("nbquant._ops.hadamard._HOST_SLAB_SIZE", 256)
    memory = normal((64, 64))
    x = memory[source].copy()
    check(nq.hadamard(memory[source], 64, out=memory[destination]), x, 64)


@pytest.mark.parametrize("change", [np.array, strided, np.asfortranarray])
def test_no_temporary_is_the_size_of_the_input(change):
    x = change(normal((512, 4096)))
    for out in x, np.empty(x.shape, x.dtype):
        nq.hadamard(x, 2048, out=out)
        tracemalloc.start()
        try:
            nq.hadamard(x, 2048, out=out)
            assert tracemalloc.get_traced_memory()[1] < x.nbytes / 4
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("block", [64, 2048])
def test_an_array_for_several_threads(block):
    x = normal((131, 4096))
    check(nq.hadamard(x, block, seed=SEED), x, block, seed=SEED)


def test_dask_is_lazy_and_chunks_may_cut_blocks():
    da = pytest.importorskip("dask.array")
    x, options = normal((6, 128)), {"seed": SEED, "inverse": True}
    y = nq.hadamard(da.from_array(x, chunks=(4, 24)), 64, **options)
    assert isinstance(y, da.Array)
    check(y.compute(), x, 64, **options)
    with pytest.raises(ValueError, match="multiple of block=256"):
        nq.hadamard(y, 256)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"block": 0}, ValueError, "block must be a power of two from 1 to 16384, not 0"),
        ({"block": 12}, ValueError, "block must be a power of two .* not 12"),
        ({"block": 32768}, ValueError, "block must be a power of two .* not 32768"),
        ({"block": 16}, ValueError, "x must have a multiple of block=16 columns, not 24"),
        ({"block": 4.0}, TypeError, "block must be an integer"),
        ({"seed": -1}, ValueError, "seed must be from 0"),
        ({"seed": 2**64}, ValueError, "seed must be from 0"),
        ({"inverse": 1}, TypeError, "inverse must be True or False"),
        ({"x": 1.0}, ValueError, "x must have at least one axis"),
        ({"x": np.ones(24, np.int8)}, TypeError, "x must be an array of float16"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(arguments, error, message):
    out = np.zeros(24)
    with pytest.raises(error, match=message):
        nq.hadamard(**{"x": np.ones(24), "block": 4, "out": out} | arguments)
    assert not out.any()
