"""Embeddings and bags, beside torch's own on the decoded table."""

import pytest
import torch
from torch import nn

import nbquant as nq
import nbquant.torch as nt
from tests.nn.test_packed import SCHEMES
from tests.torch_models.models import INT4, assert_equal, assert_near, with_rounded_weights

INDICES = torch.tensor([4, 3, 3, 69, 0, 3, 17, 17, 8, 64])
OFFSETS = torch.tensor([0, 1, 3, 3, 9])


@pytest.mark.parametrize("name", SCHEMES)
def test_rows_have_the_bits_of_dequantize(name):
    table = nn.Embedding(70, 589)
    expected = nq.fake_quantize_dynamic(table.weight.detach(), SCHEMES[name])
    assert_equal(
        nt.quantize_model(table, SCHEMES[name])(INDICES.view(2, 5)), expected[INDICES.view(2, 5)]
    )


@pytest.mark.parametrize("name", ["int4", "uint5", "int8 tiles", "own codebook"])
def test_so_do_those_of_a_linear_layer(name):
    layer = nn.Linear(589, 70)
    expected = nq.fake_quantize_dynamic(layer.weight.detach(), SCHEMES[name])
    assert_equal(nt.quantize_model(layer, SCHEMES[name]).weight.clone(), expected)


def test_any_indices():
    table = nn.Embedding(70, 40)
    small, reference = nt.quantize_model(table, INT4), with_rounded_weights(table, INT4)
    many = torch.randint(70, (50, 200))
    for indices in torch.tensor(5), INDICES[:0], INDICES.int(), INDICES[::3], many.T:
        assert_equal(small(indices), reference(indices))


@pytest.mark.parametrize("padding_idx", [None, 3, -1])
@pytest.mark.parametrize("include_last_offset", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags(mode, include_last_offset, padding_idx):
    bag = nn.EmbeddingBag(
        70, 77, mode=mode, include_last_offset=include_last_offset, padding_idx=padding_idx
    )
    small, reference = nt.quantize_model(bag, INT4), with_rounded_weights(bag, INT4)
    offsets = torch.cat([OFFSETS, torch.tensor([10])]) if include_last_offset else OFFSETS
    many = torch.randint(70, (300, 20))
    for inputs in (
        (INDICES, offsets),
        (INDICES.int(), offsets.int()),
        (INDICES.view(5, 2),),
        (many,),
    ):
        torch.testing.assert_close(small(*inputs), reference(*inputs))


def test_per_sample_weights_and_their_derivatives():
    bag = nn.EmbeddingBag(70, 77, mode="sum", padding_idx=3)
    pair = nt.quantize_model(bag, INT4), with_rounded_weights(bag, INT4)
    weights, dy = torch.randn(10, requires_grad=True), torch.randn(5, 77)
    results = [each(INDICES, OFFSETS, weights) for each in pair]
    assert_near(*results)
    assert_near(*(torch.autograd.grad(y, weights, dy)[0] for y in results))
    _, tangent = torch.func.jvp(lambda w: pair[0](INDICES, OFFSETS, w), (weights,), (2 * weights,))
    assert_near(tangent, 2 * results[1])
    assert_near(*(each(INDICES.view(5, 2), None, weights.detach().view(5, 2)) for each in pair))


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ((torch.tensor([[70]]),), IndexError, "from 0 to 69, not 70"),
        ((torch.tensor([[-1]]),), IndexError, "from 0 to 69, not -1"),
        ((torch.ones(1, 1),), TypeError, "int64, int32, not float32"),
        ((INDICES,), ValueError, "one axis and offsets"),
        ((INDICES.view(2, 5), OFFSETS), ValueError, "two axes and no offsets"),
        ((INDICES, OFFSETS.float()), TypeError, "offsets must be int32 or int64"),
        ((INDICES, OFFSETS + 1), ValueError, "offsets must start at 0"),
        ((INDICES, OFFSETS.flip(0) - 9), ValueError, "neither fall"),
        ((INDICES, OFFSETS * 2), ValueError, "nor pass the 10 indices"),
        ((INDICES, OFFSETS, torch.ones(10)), ValueError, "needs mode='sum'"),
    ],
)
def test_bad_bags(inputs, error, message):
    with pytest.raises(error, match=message):
        nt.quantize_model(nn.EmbeddingBag(70, 8))(*inputs)
