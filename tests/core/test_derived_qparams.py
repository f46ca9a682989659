"""Qparams made from others: by `replace`, by slicing and by transposing."""

import itertools
import math
from collections.abc import Iterable

import ml_dtypes
import numpy as np
import pytest

import nbquant as nq
from tests import oracle
from tests.support import assert_same, normal, on_host, random_qparams

s_ = np.s_


def scales_and_zeros(qp, shape):
    """What each element is dequantized with, by NumPy alone."""
    assert qp.scale.shape == oracle.scale_shape(shape, qp.axis, qp.block)
    parts = qp.scale, qp.zero_point
    if not math.prod(shape):
        return [np.zeros(shape, part.dtype) for part in parts]
    spread = (oracle.per_element(part, shape, qp.axis, qp.block) for part in parts)
    return [np.broadcast_to(part, shape) for part in spread]


def random_case(rng):
    shape = tuple(rng.integers(1, 10, rng.integers(1, 4)).tolist())
    axis, block = int(rng.integers(-len(shape), len(shape))), int(rng.integers(1, 5))
    tiles = tuple([None, 1, 2, 3, 4][i] for i in rng.integers(0, 5, len(shape)))
    kinds = {}, {"axis": axis}, {"block": block}, {"axis": axis, "block": block}, {"block": tiles}
    return shape, random_qparams(nq.int8, shape, "int", rng, **kinds[rng.integers(5)])


def random_index(rng, rank):
    def bound():
        return None if rng.random() < 0.4 else int(rng.integers(-10, 11))

    def item():
        step = [None, None, None, 1, 2, -1, -3][rng.integers(7)]
        array = rng.integers(-2, 3, rng.integers(3))
        slices = [slice(bound(), bound(), step)] * 4
        return [*slices, slice(None), int(rng.integers(-6, 6)), None, ..., array][rng.integers(9)]

    return tuple(item() for _ in range(rng.integers(rank + 2)))


@pytest.mark.parametrize("knows_shape", [False, True])
def test_any_index_is_right_or_refused(knows_shape):
    rng, accepted = np.random.default_rng(0), 0
    for _ in range(3000):
        shape, qp = random_case(rng)
        index = random_index(rng, len(shape))
        try:
            expected = [part[index] for part in scales_and_zeros(qp, shape)]
        except IndexError:
            continue
        try:
            part = qp.sliced(index, shape) if knows_shape else qp[index]
        except ValueError:
            continue
        accepted += 1
        for pair in zip(scales_and_zeros(part, expected[0].shape), expected, strict=True):
            np.testing.assert_array_equal(*pair, err_msg=f"{shape} {qp} {index}")
    assert accepted > 2000


def test_any_order_of_axes():
    rng = np.random.default_rng(0)
    for _ in range(200):
        shape, qp = random_case(rng)
        for axes in None, *itertools.permutations(range(-1, len(shape) - 1)):
            expected = [part.transpose(axes) for part in scales_and_zeros(qp, shape)]
            turned = qp.T if axes is None else qp.transpose(axes)
            for pair in zip(scales_and_zeros(turned, expected[0].shape), expected, strict=True):
                assert_same(*pair)


SCHEMES = [
    nq.Scheme("uint8"),
    nq.Scheme("uint8", axis=0),
    nq.Scheme("uint8", block=(2, 16)),
    nq.MXFP4,
    nq.NVFP4,
]


@pytest.mark.parametrize("scheme", SCHEMES, ids=repr)
def test_dequantizing_commutes(device, scheme):
    codes, qp = nq.quantize_dynamic(device.put(normal((5, 70))), scheme)
    codes, values = device.get(codes), device.get(nq.dequantize(codes, qp))
    cases = [(codes[i], qp[i], values[i]) for i in (s_[2:, 32:], s_[3], s_[:, 65], s_[4, 1])]
    for part, derived, expected in *cases, (codes.T, qp.T, values.T):
        assert_same(device.get(nq.dequantize(device.put(np.array(part)), derived)), expected)
        assert (derived.scale_format, type(derived.scale)) == (qp.scale_format, type(qp.scale))
    assert qp.T.T == qp == qp.replace() == qp[...]
    floored = qp.replace(rounding="floor")
    assert type(floored.scale) is type(qp.scale)
    assert on_host(floored, device).replace(rounding=qp.rounding) == qp


def test_channels_may_be_picked_in_any_way():
    scale, codes = np.float32([1, 2, 3, 4, 5]), np.ones((5, 3), np.int8)
    qp = nq.QParams("int8", scale, axis=0)
    for index in s_[::2], s_[::-1], [4, 0, 0], scale > 2, []:
        assert_same(nq.dequantize(codes[index], qp[index]), (codes * scale[:, None])[index])


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_scales_stay_in_their_library(library):
    asarray, scale = pytest.importorskip(library).asarray, np.float32([[1, 2], [3, 4]])
    qp = nq.QParams("int8", asarray(scale), block=4)
    for derived, expected in (
        (qp[asarray([1])], scale[[1]]),
        (qp[1, 5], scale[1, 1]),
        (qp.T, scale.T),
        (qp.replace(format="int4"), scale),
    ):
        assert type(derived.scale) is type(qp.scale)
        assert_same(derived.scale, expected)


BLOCKS = nq.QParams("int8", np.ones((2, 3)), block=4)
ROWS = nq.QParams("int8", [1, 2], axis=0)


@pytest.mark.parametrize(
    ("qp", "index", "error", "message"),
    [
        (BLOCKS, s_[:, 2:], ValueError, "start where a block does"),
        (BLOCKS, s_[:, ::2], ValueError, "step of 1"),
        (BLOCKS, s_[:, ::-1], ValueError, "step of 1"),
        (BLOCKS, s_[:, -4:], ValueError, "length of the last block"),
        (BLOCKS, s_[:, [0]], ValueError, "has blocks of 4"),
        (BLOCKS, s_[[0], 0], ValueError, "index in steps"),
        (BLOCKS, np.ones((2, 12), bool), ValueError, "one axis"),
        (BLOCKS, s_[0, 12], IndexError, "beyond axis 1"),
        (BLOCKS, s_[0, 0, 0], IndexError, "at most"),
        (ROWS, s_[..., :1], ValueError, "rank"),
        (ROWS.T, 0, ValueError, "rank"),
        (ROWS, [True], IndexError, "2 values"),
        (ROWS, s_[..., ...], IndexError, "ellipsis"),
        *((ROWS[0], index, TypeError, "must") for index in ("scale", 1.0, True, s_[0.5:])),
    ],
)
def test_what_cannot_be_expressed_is_refused(qp, index, error, message):
    with pytest.raises(error, match=message):
        qp[index]


def test_a_shape_or_axes_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="scale must have shape"):
        BLOCKS.sliced(0, (2, 13))
    for qp, axes in (BLOCKS, (0, 0)), (BLOCKS, (0, 1, 2)), (BLOCKS, (0, 2)), (ROWS, ()):
        with pytest.raises(ValueError, match="axes"):
            qp.transpose(axes)
    with pytest.raises(TypeError, match="sequence"):
        BLOCKS.transpose(1)


@pytest.mark.parametrize("qp", [ROWS, ROWS[0]])
def test_qparams_are_no_sequence(qp):
    assert not isinstance(qp, Iterable)
    for call in list, len, reversed, lambda qp: 1 in qp:
        with pytest.raises(TypeError):
            call(qp)
    assert (np.asarray(qp).shape, np.asarray([qp, qp]).shape) == ((), (2,))
    assert pytest.importorskip("jax").tree.leaves(qp) == [qp]
    with pytest.raises((TypeError, RuntimeError)):
        pytest.importorskip("torch").tensor(qp)


def test_replace():
    qp = nq.QParams("uint8", 0.5, 3, rounding="floor")
    assert qp.replace(format="int4") == nq.QParams("int4", 0.5, 3, rounding="floor")
    assert qp.replace(scale=[1, 2], axis=0) == nq.QParams(
        "uint8", [1, 2], 3, axis=0, rounding="floor"
    )
    stored = np.array([1, 2], ml_dtypes.float8_e4m3fn)
    two_level = nq.QParams.from_stored("int4", stored, tensor_scale=0.5, block=4)
    assert two_level.replace(scale=[3, 0.1]) == nq.QParams("int4", [3, 0.1], block=4)
    assert two_level.replace(stored_scale=stored[::-1]).scale.tolist() == [1, 0.5]
    assert two_level.replace(tensor_scale=None).scale.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"roundng": "floor"}, TypeError),
        ({"scale": [1, 2], "tensor_scale": 2}, TypeError),
        ({"rounding": "nearst"}, ValueError),
        ({"format": "int4"}, ValueError),
        ({"scale": [0, 1]}, ValueError),
        ({"scale": [1, 2, 3]}, ValueError),
        ({"axis": None}, ValueError),
    ],
)
def test_replace_validates(changes, error):
    with pytest.raises(error, match="must"):
        nq.QParams("uint8", [1, 2], [0, 200], axis=0).replace(**changes)


def test_an_index_that_torch_would_read_as_a_mask_is_refused():
    qp = nq.QParams("int8", [1, 2, 3], axis=0)
    with pytest.raises(TypeError, match="must not be a uint8 array"):
        qp[np.ones(3, np.uint8)]
    assert qp[np.uint8(1)].scale == 2


def test_a_quantized_in_place_of_its_codes_gets_advice():
    qp = nq.QParams("int8", 1)
    with pytest.raises(ValueError, match="pass its codes and its qparams"):
        nq.dequantize(nq.Quantized(np.int8([1, 2]), qp), qp)
