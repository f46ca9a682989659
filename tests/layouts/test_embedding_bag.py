from itertools import pairwise

import numpy as np
import pytest

import nbquant as nq
from tests.layouts.test_rowwise import TORCH_NAMES


def lookup(width, lengths, index_dtype=np.int64):
    rng = np.random.default_rng(width)
    table = rng.standard_normal((50, width), np.float32)
    indices = rng.integers(0, 50, sum(lengths)).astype(index_dtype)
    offsets = np.cumsum([0, *lengths[:-1]]).astype(index_dtype)
    return table, indices, offsets, rng.standard_normal(len(indices), np.float32)


@pytest.mark.parametrize(
    ("layout", "width", "mode", "weighted", "index_dtype"),
    [
        ("rowwise8", 37, "sum", False, np.int64),
        ("rowwise4", 301, "sum", False, np.int64),
        ("rowwise8", 512, "mean", False, np.int32),
        ("rowwise4", 21, "sum", True, np.int32),
        ("rowwise2", 5, "mean", True, np.int64),
        ("q5_1", 64, "sum", True, np.int64),
        ("q8_0", 96, "mean", False, np.int64),
    ],
)
def test_bags_add_up_the_decoded_rows(device, layout, width, mode, weighted, index_dtype):
    table, indices, offsets, weights = lookup(width, [0, 3, 1, 0, 20, 0], index_dtype)
    data = nq.encode(table, layout)
    terms = nq.decode(data, layout, width)[indices].astype(np.float64)
    terms *= weights[:, None] if weighted else 1
    bags = [terms[start:stop] for start, stop in pairwise([*offsets, len(indices)])]
    expected = [bag.sum(0) / (max(len(bag), 1) if mode == "mean" else 1) for bag in bags]

    data, indices, offsets = map(device.put, (data, indices, offsets))
    weights = device.put(weights) if weighted else None
    result = device.get(
        nq.embedding_bag(data, layout, indices, offsets, mode, weights, count=width)
    )
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("layout", TORCH_NAMES)
def test_sums_equal_torch(layout, weighted):
    torch = pytest.importorskip("torch")
    table, indices, offsets, weights = lookup(72, [5, 0, 40] * 100)
    data, weights = nq.encode(table, layout), weights if weighted else None
    operator = getattr(torch.ops.quantized, f"embedding_bag_{TORCH_NAMES[layout]}_rowwise_offsets")
    expected = operator(
        *map(torch.from_numpy, (data, indices, offsets)),
        per_sample_weights=torch.from_numpy(weights) if weighted else None,
    )
    result = nq.embedding_bag(data, layout, indices, offsets, weights=weights)
    np.testing.assert_array_equal(result, expected.numpy())


def test_no_indices_or_no_bags(device):
    data = device.put(nq.encode(np.ones((3, 4), np.float32), "rowwise8"))
    assert device.get(nq.embedding_bag(data, "rowwise8", [], [0, 0])).tolist() == [[0] * 4] * 2
    assert nq.embedding_bag(data, "rowwise8", [], []).shape == (0, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 3], [0]), "indices must be from 0 to 2, not 3 at index 1"),
        (([-1], [0]), "indices must be from 0 to 2, not -1 at index 0"),
        (([0, 2**40], [0, 1]), "indices must be from 0 to 2, not 1099511627776 at index 1"),
        (([7], []), "indices must be from 0 to 2, not 7 at index 0"),
        (([0, 1], [0, -(2**40), 1]), "offsets .* not -1099511627776 at index 1"),
        (([0, 1], [1]), "offsets must start at 0 .* not 1 at index 0"),
        (([0, 1], [0, 2, 1]), "offsets .* not 1 at index 2"),
        (([0, 1], [0, 3]), "offsets .* at most 2, .* not 3 at index 1"),
        (([[0, 1]], [0]), r"indices must have one axis, not shape \(1, 2\)"),
        (([0, 1], [0], "max"), "mode must be one of sum, mean, not 'max'"),
        (([0, 1], [0], "sum", [1.0]), "weights must have 2 values like indices, not 1"),
    ],
)
def test_bad_bags(device, arguments, message):
    data = device.put(nq.encode(np.ones((3, 4), np.float32), "rowwise8"))
    with pytest.raises(ValueError, match=message):
        nq.embedding_bag(data, "rowwise8", *arguments)


def test_a_bad_index_leaves_out_untouched(device):
    data = device.put(nq.encode(np.ones((3, 4), np.float32), "rowwise8"))
    out = device.put(np.full((2, 4), 9, np.float32))
    with pytest.raises(ValueError, match="not 3 at index 1"):
        nq.embedding_bag(data, "rowwise8", [0, 3], [0, 1], out=out)
    assert (device.get(out) == 9).all()


def test_a_table_without_rows_takes_no_index(device):
    data = device.put(np.empty((0, 12), np.uint8))
    assert device.get(nq.embedding_bag(data, "rowwise8", [], [0])).tolist() == [[0] * 4]
    with pytest.raises(ValueError, match=r"indices must be .* not 0 at index 0"):
        nq.embedding_bag(data, "rowwise8", [0], [0])
