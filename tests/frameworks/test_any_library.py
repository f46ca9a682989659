"""The input decides the result's type, for every public function and every library."""

import gc
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest

import nbquant as nq
from nbquant import nn
from nbquant._interop.arrays import take
from nbquant._interop.recycling import recycled_empty
from nbquant.compat import caffe2, deepspeed, onnx, pytorch

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")
strict = pytest.importorskip("array_api_strict")

X = np.random.default_rng(0).normal(size=(4, 32)).astype(np.float32)
DY = X[::-1].copy()
CODES = np.arange(128, dtype=np.int8).reshape(4, 32) % 16 - 8
SCALES = np.float32([0.1, 0.2, 0.3, 0.4])
ZEROS = np.int32([1, 0, -2, 3])
SCHEME = nq.Scheme("int4", axis=0)
QP = nq.QParams("int4", SCALES, ZEROS, axis=0)


def to_torch(array):
    bits = torch.from_numpy(array.view(f"u{array.itemsize}").copy())
    return bits.view(getattr(torch, array.dtype.name))


def from_torch(tensor):
    bits = tensor.detach().view(getattr(torch, f"uint{8 * tensor.itemsize}"))
    return bits.numpy().view(str(tensor.dtype).removeprefix("torch."))


#: The type of each library's arrays, and conversions from and to NumPy that do not use nbquant.
LIBRARIES = {
    "torch": (torch.Tensor, to_torch, from_torch),
    "jax": (jax.Array, jax.numpy.array, np.asarray),
    "strict": (type(strict.ones(1)), lambda a: strict.asarray(a.copy()), np.from_dlpack),
}


def observe(kind):
    def call(put):
        observer = kind(SCHEME).update(put(X)).update(put(DY))
        return observer.min, observer.max, observer.qparams()

    return call


def table(put):
    return put(nq.encode(X, "rowwise8"))


def images(put):
    return put(X.reshape(4, 2, 4, 4))


def quantized(put, shape=(4, 2, 4, 4)):
    return nq.Quantized(put(CODES.reshape(shape)), nq.QParams("int8", put(SCALES[0, ...])))


def onnx_inputs(put, *shapes):
    """Two operands, each with its scale and zero point, and then those of the result."""
    qparams = put(SCALES[0, ...]), put(CODES[0, 9, ...])
    first, second = (put(CODES.reshape(shape)) for shape in shapes)
    return first, *qparams, second, *qparams, *qparams


#: Each takes a function that makes the library's array from NumPy's.
CALLS = {
    "choose_qparams": lambda put: nq.choose_qparams(put(X), SCHEME),
    "choose_qparams, with importance": lambda put: nq.choose_qparams(
        put(X), SCHEME, importance=put(abs(DY[0]))
    ),
    "quantize, with a Hessian": lambda put: nq.quantize(put(X), QP, hessian=put(DY.T @ DY)),
    "minmax": lambda put: nq.minmax(put(X), axis=0),
    "quantize": lambda put: nq.quantize(put(X), QP),
    "dequantize": lambda put: nq.dequantize(put(CODES), QP),
    "fake_quantize": lambda put: nq.fake_quantize(put(X), QP, return_mask=True),
    "gradient_mask": lambda put: nq.gradient_mask(put(X), QP),
    "apply_mask": lambda put: nq.apply_mask(put(DY), put(X > 0)),
    "fake_quantize_backward": lambda put: nq.fake_quantize_backward(put(DY), put(X), QP),
    "learnable_backward": lambda put: nq.learnable_backward(put(DY), put(X), QP),
    "quantize_dynamic": lambda put: nq.quantize_dynamic(put(X), SCHEME),
    "fake_quantize_dynamic": lambda put: nq.fake_quantize_dynamic(put(X), SCHEME),
    "hadamard": lambda put: nq.hadamard(put(X), 8, seed=1),
    "pack": lambda put: nq.pack(put(CODES), 4),
    "unpack": lambda put: nq.unpack(put(CODES.view(np.uint8)), 4, 64),
    "encode": lambda put: nq.encode(put(X), "rowwise8"),
    "decode": lambda put: nq.decode(table(put), "rowwise8"),
    "embedding_bag": lambda put: nq.embedding_bag(
        table(put), "rowwise8", put(ZEROS % 4), put(np.int32([0, 1])), weights=put(SCALES)
    ),
    "QParams": lambda put: nq.QParams("int4", put(SCALES), put(ZEROS), axis=0),
    "MinMaxObserver": observe(nq.MinMaxObserver),
    "MovingAverageObserver": observe(nq.MovingAverageObserver),
    "HistogramObserver": observe(nq.HistogramObserver),
    "InputObserver": lambda put: nq.InputObserver().update(put(X)).update(put(DY)).importance,
    "quantize_per_tensor": lambda put: pytorch.quantize_per_tensor(put(X), 0.1, 1, torch.qint8)[0],
    "quantize_per_channel": lambda put: pytorch.quantize_per_channel(
        put(X), put(SCALES), put(ZEROS), 0, torch.qint8
    ),
    "fake_quantize_per_tensor_affine": lambda put: pytorch.fake_quantize_per_tensor_affine(
        put(X), put(SCALES[:1]), put(ZEROS[:1]), 0, 255
    ),
    "fake_quantize_per_channel_affine": lambda put: pytorch.fake_quantize_per_channel_affine(
        put(X), put(SCALES), put(ZEROS), 0, -8, 7
    ),
    "fake_quantize_per_tensor_affine_forward": lambda put: (
        pytorch.fake_quantize_per_tensor_affine_forward(put(X), 0.1, 1)
    ),
    "fake_quantize_per_tensor_affine_backward": lambda put: (
        pytorch.fake_quantize_per_tensor_affine_backward(put(X), put(DY), 0.1, 1)
    ),
    "float_to_fused_8bit_rowwise_quantized": lambda put: (
        caffe2.float_to_fused_8bit_rowwise_quantized(put(X))
    ),
    "fused_8bit_rowwise_quantized_to_float": lambda put: (
        caffe2.fused_8bit_rowwise_quantized_to_float(table(put))
    ),
    "QLinear": lambda put: nn.QLinear(quantized(put, (4, 32)), put(SCALES))(
        quantized(put, (4, 32))
    ),
    "PackedLinear": lambda put: nn.PackedLinear(quantized(put, (4, 32)), put(SCALES))(
        put(np.linspace(-1, 1, 32, dtype=np.float32))
    ),
    "QConv2d": lambda put: nn.QConv2d(quantized(put), put(SCALES))(quantized(put)),
    "qmatmul": lambda put: nn.qmatmul(quantized(put, (4, 32)), quantized(put, (32, 4))),
    "qadd": lambda put: nn.qadd(quantized(put), quantized(put)),
    "qrelu": lambda put: nn.qrelu(quantized(put)),
    "qmax_pool2d": lambda put: nn.qmax_pool2d(quantized(put), 2),
    "qavg_pool2d": lambda put: nn.qavg_pool2d(quantized(put), 2),
    "to_nhwc": lambda put: nn.to_nhwc(images(put)),
    "to_nchw": lambda put: nn.to_nchw(images(put)),
    "conv2d": lambda put: nn.conv2d(images(put), images(put), put(SCALES)),
    "conv2d_backward": lambda put: nn.conv2d_backward(
        put(X[:, :4, None, None]), images(put), images(put)
    ),
    "quantize_linear": lambda put: onnx.quantize_linear(put(X), put(SCALES), axis=0),
    "dequantize_linear": lambda put: onnx.dequantize_linear(put(CODES), put(SCALES), axis=0),
    "dynamic_quantize_linear": lambda put: onnx.dynamic_quantize_linear(put(X)),
    "matmul_integer": lambda put: onnx.matmul_integer(put(CODES), put(CODES.T)),
    "conv_integer": lambda put: onnx.conv_integer(quantized(put)[0], quantized(put)[0]),
    "qlinear_matmul": lambda put: onnx.qlinear_matmul(*onnx_inputs(put, (4, 32), (32, 4))),
    "qlinear_conv": lambda put: onnx.qlinear_conv(*onnx_inputs(put, (4, 2, 4, 4), (4, 2, 4, 4))),
}


def arrays_in(result):
    if isinstance(result, nq.QParams):
        return [result.scale, result.zero_point, result.stored_scale]
    return (
        [a for part in result for a in arrays_in(part)] if isinstance(result, tuple) else [result]
    )


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def assert_like_numpy(library, call):
    kind, put, get = LIBRARIES[library]
    for result, expected in zip(arrays_in(call(put)), arrays_in(call(np.array)), strict=True):
        assert isinstance(result, kind)
        assert_same_bits(get(result), expected)


def test_every_public_function_is_in_the_table():
    public = {
        name
        for module in (nq, nn, pytorch, caffe2, onnx)
        for name in module.__all__
        if callable(getattr(module, name))
    }
    assert public - CALLS.keys() == {
        "Codebook",
        "Float",
        "Int",
        "Observer",
        "Arithmetic",
        "LayoutName",
        "Packed",
        "Rounding",
        "ScalarFunctions",
        "Quantized",
        "Scheme",
        "load",
        "save",
        "scalar_functions",
    }


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("name", CALLS)
def test_results_are_the_callers_type(name, library):
    assert_like_numpy(library, CALLS[name])


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("x", [X[0, 0, ...], X[:0]], ids=["0-d", "empty"])
def test_degenerate_shapes(library, x):
    assert_like_numpy(library, lambda put: nq.quantize(put(x), nq.QParams("int4", 0.1)))


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_bfloat16_and_float8(library):
    def call(put):
        codes, qp = nq.quantize_dynamic(put(X.astype(ml_dtypes.bfloat16)), nq.MXFP8)
        rebuilt = nq.QParams.from_stored(codes.dtype, qp.stored_scale, block=32)
        return codes, qp, nq.dequantize(codes, rebuilt, put(X.astype(ml_dtypes.bfloat16)).dtype)

    assert_like_numpy(library, call)


@pytest.mark.parametrize(
    ("library", "format"),
    [("torch", "float4_e2m1fn"), ("jax", "float6_e2m3fn"), ("strict", "float8_e5m2")],
)
def test_codes_of_a_dtype_that_the_library_lacks_are_bits(library, format):
    (_, put, get), qp = LIBRARIES[library], nq.QParams(format, 0.5)
    codes = nq.quantize(put(X), qp)
    assert_same_bits(get(codes), nq.quantize(X, qp).view(np.uint8))
    assert_same_bits(get(nq.dequantize(codes, qp)), nq.fake_quantize(X, qp))
    if library != "jax":
        out = put(np.zeros(X.shape, np.uint8))
        assert_same_bits(get(nq.quantize(put(X), qp, out=out)), get(codes))


def test_scales_of_a_dtype_that_the_library_lacks_keep_it():
    scheme = nq.Scheme("int4", "symmetric", axis=0, scale_format="float8_e4m3fn")
    qp = nq.choose_qparams(strict.asarray(X), scheme)
    assert nq.QParams.from_stored("int4", qp.stored_scale, axis=0) == qp


@pytest.mark.parametrize(
    ("library", "dtype", "message"),
    [("jax", "float64", "jax_enable_x64"), ("strict", "bfloat16", "cannot hold")],
)
def test_values_are_never_narrowed_to_suit_the_library(library, dtype, message):
    with pytest.raises(TypeError, match=message):
        nq.dequantize(LIBRARIES[library][1](CODES), QP, dtype)


@pytest.mark.parametrize("library", LIBRARIES)
def test_nothing_is_copied_either_way(library):
    _, put, get = LIBRARIES[library]
    x = put(X)
    device, view = take("x", x)
    assert np.shares_memory(view, get(x))
    # Some allocations are aligned by chance, but not this many.
    for result in [device.allocate((size,), X.dtype) for size in range(1, 30)]:
        assert np.shares_memory(get(device.export(result)), result)


@pytest.mark.parametrize("library", ["torch", "strict"])
def test_out_is_written_in_place(library):
    _, put, get = LIBRARIES[library]
    x, y = put(X), put(X)
    assert nq.fake_quantize(x, QP, out=x) is x
    assert_same_bits(get(x), nq.fake_quantize(X, QP))
    assert deepspeed.ds_quantize(y, 4, 8) is y
    assert_same_bits(get(y), deepspeed.ds_quantize(X.copy(), 4, 8))


def test_an_immutable_array_is_not_written():
    x = jax.numpy.array(X)
    with pytest.raises(ValueError, match="immutable"):
        nq.fake_quantize(x, QP, out=x)
    with pytest.raises(ValueError, match="immutable"):
        deepspeed.ds_quantize(x, 4, 8)
    assert_same_bits(np.asarray(x), X)


@pytest.mark.parametrize("library", LIBRARIES)
def test_saving(library, tmp_path):
    quantized = nq.quantize_dynamic(LIBRARIES[library][1](X), SCHEME)
    nq.save(tmp_path / "file", {"weight": quantized})
    codes, qp = nq.load(tmp_path / "file")["weight"]
    assert_same_bits(nq.dequantize(codes, qp), nq.fake_quantize_dynamic(X, SCHEME))


def test_qparams_cannot_be_changed_through_a_tensor():
    scale = to_torch(SCALES)
    qp = nq.QParams("int4", scale, to_torch(ZEROS), axis=0)
    for tensor in scale, qp.scale, qp.zero_point, qp.stored_scale:
        tensor.zero_()
    assert qp == QP


VIEWS = {
    "strided": lambda x: x[:, ::2, 1:],
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "slice of channels last": lambda x: x.contiguous(memory_format=torch.channels_last)[:, 1:3],
    "expanded": lambda x: x[:, :1].expand(4, 5, 2, 4),
    "parameter": torch.nn.Parameter,
    "computed with gradients": lambda x: x.requires_grad_() * 2,
    "lazily negated": lambda x: x._neg_view(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("view", VIEWS)
def test_any_tensor_gives_what_its_copy_gives(view, dtype):
    x = VIEWS[view](to_torch(X).reshape(4, 4, 2, 4).to(dtype))
    codes = nq.quantize(x, QP)
    assert_same_bits(
        codes.numpy(), nq.quantize(x.detach().float().resolve_neg().numpy().copy(), QP)
    )
    if "channels last" in view:
        assert codes.is_contiguous(memory_format=torch.channels_last)


def test_a_tensor_is_left_as_it_was():
    x = torch.ones(4, 3)
    nq.fake_quantize(x, QP, out=x)
    assert x.resize_(100).shape == (100,)


def test_a_results_memory_is_reused_only_when_its_last_view_is_gone():
    x = torch.zeros(4, 2, 1 << 16).transpose(1, 2)
    view = nq.fake_quantize(x, QP)[0]
    address = view.data_ptr()
    other = nq.fake_quantize(x + 1, QP)
    assert other.all()
    assert not view.any()
    del view
    assert nq.fake_quantize(x, QP).data_ptr() == address


def test_little_memory_is_kept_for_reuse():
    tracemalloc.start()
    try:
        for mebibytes in range(20, 40):
            recycled_empty((mebibytes << 20,), np.dtype(np.uint8))
        assert 39 << 20 <= tracemalloc.get_traced_memory()[0] <= 64 << 20
    finally:
        tracemalloc.stop()


def test_autograd_learns_of_a_write():
    x = torch.nn.Parameter(to_torch(X))
    loss = (x * x).sum()
    with pytest.raises(ValueError, match="out must not require gradients"):
        nq.fake_quantize(x, QP, out=x)
    with pytest.raises(ValueError, match="out must not be a lazily negated view"):
        nq.fake_quantize(x, QP, out=x.detach()._neg_view())
    with torch.no_grad():
        nq.fake_quantize(x, QP, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Producer:
    """DLPack as it was before version 1, and nothing else."""

    def __init__(self, array, device_type=1):
        self.array, self.device_type = array, device_type

    def __dlpack_device__(self):
        return self.device_type, 0

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


def test_a_bare_producer_gets_numpy_results():
    x = X.astype(ml_dtypes.bfloat16)
    assert_same_bits(nq.quantize(Producer(to_torch(x)), QP), nq.quantize(x, QP))


def test_a_producers_memory_is_held_by_a_view_and_no_longer():
    array = X.copy()
    alive, view = weakref.ref(array), take("x", Producer(array))[1]
    del array
    gc.collect()
    assert alive() is not None
    del view
    assert alive() is None


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: torch.ones(4, 3, device="meta"), ValueError, "not on meta"),
        (lambda: Producer(X, device_type=8), ValueError, "not on Metal"),
        (lambda: torch.ones(4, 3).to_sparse(), TypeError, "sparse_coo"),
        (lambda: torch.ones(4, 3, dtype=torch.complex64), TypeError, "not complex64"),
    ],
)
def test_what_cannot_be_read_is_named(make, error, message):
    x = make()
    with pytest.raises(error, match=f"x must .*{message}"):
        nq.quantize(x, QP)


def test_tracers_are_refused_but_constants_work_while_tracing():
    with pytest.raises(TypeError, match=r"use nbquant\.jax"):
        jax.jit(lambda x: nq.quantize(x, QP))(X)
    constant = jax.numpy.array(X)
    codes = jax.jit(lambda: nq.unpack(nq.pack(nq.quantize(constant, QP), 4), 4, 32, True))()
    assert_same_bits(np.asarray(codes), nq.quantize(X, QP))
