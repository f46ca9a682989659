"""What every public function promises about its inputs and about `out=`."""

import tracemalloc
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import nbquant as nq
from tests.support import assert_same, normal, permuted, strided

SHAPE = (4, 6, 32)
SCHEME = nq.Scheme("int8", axis=1)
QP = nq.QParams("int8", np.linspace(0.005, 0.03, 6), np.arange(6), axis=1)
TENSOR_QP, TENSOR_SCHEME = nq.QParams("int8", 0.01, 3), nq.Scheme("int8")


def reals(shape):
    return normal(shape)


def gradients(shape):
    return normal(shape, seed=1)


def codes(shape):
    return np.random.default_rng(0).integers(-8, 8, shape, np.int8)


def mask(shape):
    return np.asarray(reals(shape) > 0)


def packed(shape):
    return codes(shape).view(np.uint8)


def encoded(shape):
    return nq.encode(reals(shape), "rowwise8")


def table(shape):
    return encoded(shape).reshape(-1, shape[-1] + 8)


def indices(shape):
    return np.array([3, 0, 5, 5, 1, 2])


def offsets(shape):
    return np.array([0, 2, 2])


def weights(shape):
    return reals(6)


class Call(NamedTuple):
    function: Callable
    #: The arguments in order: each array's name and maker, and other arguments as they are.
    arguments: list
    has_out: bool = True
    #: Whether it accepts any shape, and results keep the input's memory order.
    any_shape: bool = True

    def arrays(self, shape=SHAPE):
        return {a[0]: a[1](shape) for a in self.arguments if isinstance(a, tuple)}

    def __call__(self, arrays, per_tensor=False, **options):
        swaps = {id(QP): TENSOR_QP, id(SCHEME): TENSOR_SCHEME} if per_tensor else {}
        values = (
            arrays[a[0]] if isinstance(a, tuple) else swaps.get(id(a), a) for a in self.arguments
        )
        return self.function(*values, **options)


def observing(kind):
    return Call(lambda x, scheme: kind(scheme).update(x), [X, SCHEME], has_out=False)


X, DY = ("x", reals), ("dy", gradients)
BAGS = [("indices", indices), ("offsets", offsets), "sum", ("weights", weights)]
CALLS = {
    "quantize": Call(nq.quantize, [X, QP]),
    "dequantize": Call(nq.dequantize, [("q", codes), QP]),
    "fake_quantize": Call(nq.fake_quantize, [X, QP]),
    "gradient_mask": Call(nq.gradient_mask, [X, QP]),
    "apply_mask": Call(nq.apply_mask, [DY, ("mask", mask)]),
    "fake_quantize_backward": Call(nq.fake_quantize_backward, [DY, X, QP]),
    "learnable_backward": Call(nq.learnable_backward, [DY, X, QP], has_out=False),
    "minmax": Call(lambda x, scheme: nq.minmax(x, scheme.axis), [X, SCHEME], has_out=False),
    "choose_qparams": Call(nq.choose_qparams, [X, SCHEME], has_out=False),
    "quantize_dynamic": Call(nq.quantize_dynamic, [X, SCHEME], has_out=False),
    "fake_quantize_dynamic": Call(nq.fake_quantize_dynamic, [X, SCHEME]),
    "MinMaxObserver": observing(nq.MinMaxObserver),
    "HistogramObserver": observing(nq.HistogramObserver),
    "hadamard": Call(nq.hadamard, [X, 2], any_shape=False),
    "pack": Call(nq.pack, [("q", codes), 4], any_shape=False),
    "unpack": Call(nq.unpack, [("data", packed), 4, 64], any_shape=False),
    "encode": Call(nq.encode, [X, "rowwise8"], any_shape=False),
    "decode": Call(nq.decode, [("data", encoded), "rowwise8"], any_shape=False),
    "embedding_bag": Call(nq.embedding_bag, [("data", table), "rowwise8", *BAGS], any_shape=False),
}


def calls(condition=lambda call: True, but=()):
    chosen = {name: call for name, call in CALLS.items() if condition(call) and name not in but}
    return pytest.mark.parametrize("call", chosen.values(), ids=list(chosen))


every_call, calls_with_out = calls(), calls(lambda call: call.has_out)
calls_of_any_shape = calls(lambda call: call.any_shape)


def parts(result, get=np.asarray):
    """All the arrays in a result."""
    if isinstance(result, tuple):
        return [array for item in result for array in parts(item, get)]
    if isinstance(result, nq.QParams):
        return parts((result.scale, result.zero_point), get)
    return list(result.state_dict().values()) if hasattr(result, "update") else [get(result)]


def assert_same_result(call, actual, expected):
    for number, pair in enumerate(zip(actual, expected, strict=True)):
        if call.function is nq.learnable_backward and number:
            # Sums depend on the order of memory, and on the device.
            np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-4, strict=True)
        else:
            assert_same(*pair)


def channels_last(x):
    return permuted(x, (0, *range(2, x.ndim), 1)[: x.ndim])


def channel_slice(x):
    wider = channels_last(np.concatenate([x, x], min(x.ndim - 1, 1)))
    return wider[tuple(map(slice, x.shape))]


def unaligned(x):
    result = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    result[...] = x
    return result


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


def big_endian(x):
    return x.astype(x.dtype.newbyteorder(">"))


def reversed_in_memory(x):
    return strided(x, -1)


STRIDES = [np.asfortranarray, channels_last, channel_slice, strided, reversed_in_memory]


def check_each_input(call, change, put=np.asarray, get=np.asarray):
    """Changes how one input is stored at a time, and then all of them."""
    arrays = call.arrays()
    expected = parts(call(arrays))
    for names in [*([name] for name in arrays), list(arrays)]:
        given = {name: put(change(x) if name in names else x) for name, x in arrays.items()}
        assert_same_result(call, parts(call(given), get), expected)
        for name, x in given.items():
            np.testing.assert_array_equal(get(x), arrays[name])


@every_call
def test_strides_do_not_matter(device, call):
    for change in STRIDES:
        check_each_input(call, change, device.put, device.get)


@every_call
def test_storage_does_not_matter(call, tmp_path):
    def memory_mapped(x):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"
        np.save(path, x)
        return np.load(path, mmap_mode="r")

    for change in unaligned, read_only, big_endian, memory_mapped:
        check_each_input(call, change, np.asanyarray)


@calls(but=["embedding_bag"])
def test_broadcast_inputs(call):
    arrays = {name: np.broadcast_to(x[:1], x.shape) for name, x in call.arrays().items()}
    copies = {name: x.copy() for name, x in arrays.items()}
    assert_same_result(call, parts(call(arrays)), parts(call(copies)))


@calls(lambda call: "data" not in call.arrays((1, 6, 2)))
def test_lists_are_float64_or_int64(call):
    lists = {name: x.tolist() for name, x in call.arrays((1, 6, 2)).items()}
    arrays = {name: np.array(x) for name, x in lists.items()}
    assert_same_result(call, parts(call(lists)), parts(call(arrays)))


def test_python_numbers_and_whole_numbers_in_lists():
    assert_same(nq.fake_quantize([[1, 2], [3, 900]], nq.QParams("int8", 2)), [[0.0, 2], [4, 254]])
    assert_same(nq.fake_quantize(3, nq.QParams("int8", 2)), np.float64(4))
    assert_same(nq.fake_quantize(np.float32(3), nq.QParams("int8", 2)), np.float32(4))


@calls_of_any_shape
@pytest.mark.parametrize("shape", [(), (1,) * 20, (1, 2, 1, 3, 2, 1, 2)])
def test_any_rank(device, call, shape):
    arrays = call.arrays(shape)
    actual = call({name: device.put(x) for name, x in arrays.items()}, per_tensor=True)
    flat = call({name: x.ravel() for name, x in arrays.items()}, per_tensor=True)
    expected = [x.reshape(shape) if x.shape == (np.prod(shape),) else x for x in parts(flat)]
    assert_same_result(call, parts(actual, device.get), expected)


@calls(but=["embedding_bag", "MinMaxObserver", "HistogramObserver"])
def test_empty_input(device, call):
    arrays = {name: device.put(x[:0]) for name, x in call.arrays().items()}
    full = parts(call(call.arrays()))
    for actual, like in zip(parts(call(arrays), device.get), full, strict=True):
        assert actual.dtype == like.dtype
        assert actual.shape == ((0, *like.shape[1:]) if like.ndim == 3 else like.shape)


def test_statistics_of_nothing(device):
    x = device.put(np.empty((0, 6), np.float32))
    assert [device.get(end).tolist() for end in nq.minmax(x)] == [np.inf, -np.inf]
    assert device.get(nq.minmax(x, block=4)[0]).shape == (0, 2)
    assert (device.get(nq.choose_qparams(x, SCHEME).scale) == 2**-23).all()
    assert not np.any(parts(nq.learnable_backward(x, x, QP)[1:], device.get))


@calls_of_any_shape
def test_a_permuted_input_keeps_its_order(call):
    arrays = {name: channels_last(x) for name, x in call.arrays().items()}
    for result in parts(call(arrays)):
        assert result.shape != SHAPE or result.transpose(0, 2, 1).flags.c_contiguous


@every_call
def test_dense_input_is_never_copied(call):
    shape = (2**13, *SHAPE[1:])
    arrays = call.arrays(shape)
    if call.any_shape:
        arrays = {name: channels_last(x) for name, x in arrays.items()}
    result_bytes = sum(part.nbytes for part in parts(call(arrays)))
    smallest_copy = np.prod(shape)
    tracemalloc.start()
    try:
        call(arrays)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < result_bytes + smallest_copy / 2


@every_call
def test_unfit_arrays_are_refused_by_name(call):
    arrays = call.arrays()
    for name, x in arrays.items():
        wrong_kind = x.astype(np.int32 if x.dtype.kind == "f" else np.float32)
        unfit = [np.ma.masked_array(x), x.astype(complex), x.astype(object), wrong_kind]
        for value in *unfit, "text", [[1], [1, 2]], {}:
            with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
                call(arrays | {name: value})


@calls(but=["apply_mask", "minmax"])
def test_unfit_options_are_refused_by_name(call):
    for place, argument in enumerate(call.arguments):
        for value in () if isinstance(argument, tuple) else (None, "int8", -1, 0.5, [1]):
            arguments = [*call.arguments[:place], value, *call.arguments[place + 1 :]]
            with pytest.raises((TypeError, ValueError), match=r"^\w+ must .*not "):
                call._replace(arguments=arguments)(call.arrays())


@calls(lambda call: any(argument is QP for argument in call.arguments))
@pytest.mark.parametrize(("shape", "message"), [((4, 5), r"shape \(5,\)"), ((6,), "axis 1")])
def test_qparams_that_do_not_fit_are_refused(call, shape, message):
    with pytest.raises(ValueError, match=message):
        call(call.arrays(shape))


@calls(lambda call: len(call.arrays()) == 2)
def test_inputs_must_have_one_shape(call):
    for name, x in call.arrays().items():
        with pytest.raises(ValueError, match="must have shape"):
            call(call.arrays() | {name: x[:1]})


@calls_with_out
def test_out_may_have_any_strides(device, call):
    arrays, expected = call.arrays(), call(call.arrays())
    for change in np.asarray, *STRIDES:
        out = device.put(change(np.zeros_like(expected)))
        assert call({name: device.put(x) for name, x in arrays.items()}, out=out) is out
        assert_same(device.get(out), expected)


@calls_with_out
def test_out_may_be_stored_in_any_way_and_nothing_around_it_changes(call, tmp_path):
    arrays, expected = call.arrays(), call(call.arrays())
    fenced = np.ones((3, *expected.shape), expected.dtype)
    mapped = np.memmap(tmp_path / "out", expected.dtype, "w+", shape=expected.shape)
    for out in fenced[1], mapped, unaligned(fenced[0]), big_endian(fenced[0]):
        assert call(arrays, out=out) is out
        np.testing.assert_array_equal(out, expected)
    assert (fenced[::2] == 1).all()


@calls_with_out
@pytest.mark.parametrize("shift", [0, 8, -8, 200])
def test_out_may_overlap_an_input(call, shift):
    arrays, expected = call.arrays(), call(call.arrays())
    for name, x in arrays.items():
        memory = np.zeros(1 << 13, np.uint8)
        inside = np.ndarray(x.shape, x.dtype, memory, 256)
        inside[...] = x
        out = np.ndarray(expected.shape, expected.dtype, memory, 256 + shift)
        assert_same(call(arrays | {name: inside}, out=out), expected)


@pytest.mark.parametrize(
    "name", ["fake_quantize", "fake_quantize_dynamic", "apply_mask", "fake_quantize_backward"]
)
def test_out_may_be_the_input_itself(device, name):
    call = CALLS[name]
    for change in np.asarray, channels_last, strided:
        arrays = {name: device.put(change(x)) for name, x in call.arrays().items()}
        out = next(iter(arrays.values()))
        assert_same(device.get(call(arrays, out=out)), call(call.arrays()))


def test_out_may_be_the_inputs_transpose():
    x = normal((40, 40))
    expected = nq.fake_quantize(x, TENSOR_QP)
    assert_same(nq.fake_quantize(x, TENSOR_QP, out=x.T), expected)


@calls_with_out
def test_an_out_that_does_not_fit_is_refused_untouched(call):
    arrays = call.arrays()
    ones = np.ones_like(call(arrays))
    repeated = np.lib.stride_tricks.as_strided(ones, strides=(0, *ones.strides[1:]))
    shapes = ones[1:], ones.ravel(), ones[None]
    for out in (
        *shapes,
        ones.astype("i8"),
        read_only(ones),
        repeated,
        ones.tolist(),
        np.ma.array(ones),
    ):
        with pytest.raises((TypeError, ValueError), match=r"^out must"):
            call(arrays, out=out)
        assert (np.asarray(out) == 1).all()


@pytest.mark.parametrize(
    ("name", "changes", "options", "message"),
    [
        ("quantize", {}, {"seed": -1}, "seed must be from 0"),
        ("fake_quantize", {}, {"seed": 1.5}, "seed must be an integer"),
        ("fake_quantize", {}, {"return_mask": "yes"}, "return_mask must be True or False"),
        ("fake_quantize_dynamic", {}, {"seed": "1"}, "seed must be an integer"),
        ("dequantize", {}, {"dtype": "int8"}, "dtype must be one of"),
        ("dequantize", {}, {"dtype": "float64"}, "out must have dtype float64"),
        ("pack", {"q": 100}, {}, "q must be from -8 to 7"),
        ("encode", {"x": np.nan}, {}, "must be finite"),
        ("embedding_bag", {"indices": 24}, {}, "indices must"),
        ("embedding_bag", {"offsets": 7}, {}, "offsets must"),
    ],
)
def test_nothing_is_written_before_an_error(name, changes, options, message):
    arrays = CALLS[name].arrays()
    out = np.ones_like(CALLS[name](arrays))
    for key, value in changes.items():
        arrays[key].flat[-1] = value
    with pytest.raises((TypeError, ValueError), match=message):
        CALLS[name](arrays, out=out, **options)
    assert (out == 1).all()


def test_a_code_beyond_a_codebook_is_refused():
    with pytest.raises(ValueError, match="from 0 to 15, not 16 at index 1"):
        nq.dequantize(np.uint8([3, 16]), nq.QParams("nf4", 1))


@pytest.mark.parametrize(
    ("granularity", "message"),
    [
        ({"axis": 3}, "axis 3 does not exist"),
        ({"axis": -4, "block": 2}, "axis -4 does not exist"),
        ({"axis": 1.0}, "axis must be an integer"),
        ({"block": 0}, "block must be at least 1"),
        ({"block": (2, 2)}, "block must have one length per axis"),
        ({"block": (2, 2, 2), "axis": 0}, "axis must be None"),
    ],
)
def test_a_granularity_that_does_not_fit_is_refused(granularity, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nq.minmax(reals(SHAPE), **granularity)
    with pytest.raises((TypeError, ValueError), match=message):
        nq.quantize_dynamic(reals(SHAPE), nq.Scheme("int8", **granularity))
