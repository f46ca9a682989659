"""`compat.onnx` against ONNX's own cases, its reference and onnxruntime."""

import collections
import importlib

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nbquant.compat import onnx as ops

OPERATORS = {
    "QuantizeLinear": (ops.quantize_linear, 13),
    "DequantizeLinear": (ops.dequantize_linear, 14),
    "DynamicQuantizeLinear": (ops.dynamic_quantize_linear, 4),
    "QLinearMatMul": (ops.qlinear_matmul, 8),
    "QLinearConv": (ops.qlinear_conv, 1),
    "MatMulInteger": (ops.matmul_integer, 1),
    "ConvInteger": (ops.conv_integer, 2),
}


@pytest.fixture(scope="module")
def onnx():
    return pytest.importorskip("onnx")


def run(operator, *inputs, **attributes):
    results = OPERATORS[operator][0](*inputs, **attributes)
    return results if isinstance(results, tuple) else (results,)


def assert_same(results, expected, message=""):
    for ours, theirs in zip(results, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), message
        assert_array_equal(ours.astype(np.float64), theirs.astype(np.float64), message)


def test_onnx_node_cases(onnx):
    from onnx.backend.test.case import node

    def arrays(values):
        return [
            onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
            for value in values
        ]

    # Importing a module of cases registers them. All the modules would take many seconds.
    for operator in OPERATORS:
        importlib.import_module(f"{node.__name__}.{operator.lower()}")
    passed = collections.Counter()
    for case in node._NodeTestCases:
        first, *others = case.model.graph.node
        if first.op_type in OPERATORS and not others:
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in first.attribute}
            for inputs, outputs in case.data_sets:
                results = run(first.op_type, *arrays(inputs), **attributes)
                assert_same(results, arrays(outputs), case.name)
            passed[first.op_type] += 1
    assert passed == {operator: count for operator, (_, count) in OPERATORS.items()}
    assert passed.total() == 43


def test_type_numbers(onnx):
    for dtype, number in (ops._REALS | ops._CODES).items():
        assert onnx.helper.tensor_dtype_to_np_dtype(number) == dtype


def one_node_model(onnx, operator, inputs, attributes, opset):
    helper = onnx.helper
    feeds = {f"input{i}": np.asarray(value) for i, value in enumerate(inputs)}
    outputs = ["y", "scale", "zero"] if operator == "DynamicQuantizeLinear" else ["y"]
    graph = helper.make_graph(
        [helper.make_node(operator, feeds, outputs, **attributes)],
        operator,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=11
    ), feeds


@pytest.fixture(scope="module")
def agrees_with_runtime(onnx):
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1

    def check(operator, *inputs, **attributes):
        model, feeds = one_node_model(onnx, operator, inputs, attributes, 23)
        session = runtime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        assert_same(run(operator, *inputs, **attributes), session.run(None, feeds), str(attributes))

    return check


@pytest.fixture(scope="module")
def agrees_with_reference(onnx):
    from onnx.reference import ReferenceEvaluator

    def check(operator, *inputs, **attributes):
        model, feeds = one_node_model(onnx, operator, inputs, attributes, 25)
        expected = ReferenceEvaluator(model).run(None, feeds)
        assert_same(run(operator, *inputs, **attributes), expected, str(attributes))

    return check


def codes(rng, dtype, shape=()):
    return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape, dtype))


def weight_codes(rng, dtype, shape):
    """Signed weights keep to seven bits, or onnxruntime itself saturates on AVX2."""
    return codes(rng, dtype, shape) // (2 if dtype == np.int8 else 1)


def scales(rng, shape=(), dtype=np.float32):
    return np.asarray(rng.uniform(0.01, 0.05, shape), dtype)


GRANULARITIES = [
    ((), {}),
    ((1,), {}),
    ((50,), {}),
    ((37,), {"axis": -1}),
    ((6, 4, 37), {"block_size": 16}),
    ((6, 50, 5), {"axis": 2, "block_size": 8}),
]


@pytest.mark.parametrize(
    ("real", "dtype"), [(np.float32, np.uint8), (np.float32, np.int16), (np.float16, np.int8)]
)
def test_quantize_and_dequantize(agrees_with_runtime, rng, real, dtype):
    for shape, attributes in GRANULARITIES:
        scale, zero = scales(rng, shape, real), codes(rng, dtype, shape)
        near_ties = (rng.integers(-150, 150, (6, 50, 37)) + 0.5) * scale.flat[0]
        agrees_with_runtime("QuantizeLinear", near_ties.astype(real), scale, zero, **attributes)
        agrees_with_runtime(
            "DequantizeLinear", codes(rng, dtype, (6, 50, 37)), scale, zero, **attributes
        )


def odd_scales(rng, shape, dtype=np.float32):
    """Of both signs, and with each value that `QParams` refuse if there is room for them."""
    scale = scales(rng, shape, dtype)
    scale.flat[::2] *= -1
    if scale.size > 5:
        scale.flat[1:6] = 0.0, -0.0, np.inf, -np.inf, np.nan
    return scale


@pytest.mark.parametrize(("real", "dtype"), [(np.float32, np.uint8), (np.float16, np.int8)])
def test_scales_that_are_not_positive(agrees_with_runtime, rng, real, dtype):
    for shape, attributes in GRANULARITIES:
        scale, zero = odd_scales(rng, shape, real), codes(rng, dtype, shape)
        q = codes(rng, dtype, (6, 50, 37))
        agrees_with_runtime("DequantizeLinear", q, scale, zero, **attributes)
        # Blocked, onnxruntime casts an infinite quotient to an integer before it clamps.
        if "block_size" in attributes:
            scale[(scale == 0) | np.isnan(scale)] = -0.02
        near_ties = (rng.integers(-150, 150, q.shape) + 0.5) * scale.flat[0]
        agrees_with_runtime("QuantizeLinear", near_ties.astype(real), scale, zero, **attributes)


def test_a_scale_of_zero_saturates_by_sign():
    x, zero = np.float32([[-2, 0, 3]] * 2), np.int8([[5], [5]])
    y = ops.quantize_linear(x, np.float32([[0.0], [-0.0]]), zero, block_size=3)
    assert y.tolist() == [[-128, -128, 127], [127, -128, -128]]


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.float8_e4m3fn])
def test_narrow_codes_with_negative_scales(agrees_with_reference, rng, dtype):
    """onnxruntime's int4 quantizer divides each block by its extreme value over -8."""
    w = rng.standard_normal((2, 16, 5), np.float32)
    scale = np.take_along_axis(w, np.abs(w).argmax(1, keepdims=True), 1)[:, 0] / -8
    assert scale.min() < 0 < scale.max()
    w, zero, blocks = w.reshape(32, 5), np.zeros(scale.shape, dtype), {"axis": 0, "block_size": 16}
    agrees_with_reference("QuantizeLinear", w, scale, zero, **blocks)
    q = ops.quantize_linear(w, scale, zero, **blocks)
    agrees_with_reference("DequantizeLinear", q, scale, **blocks)


@pytest.mark.parametrize("signs", [(-1, 1, 1), (1, 1, -1), (-1, 1, -1), (0, 1, 1), (1, -1, 1)])
def test_products_with_scales_that_are_not_positive(agrees_with_runtime, rng, signs):
    x_scale, w_scale, y_scale = scales(rng), scales(rng, 6), scales(rng) * 50
    x_scale, y_scale = x_scale * signs[0], y_scale * signs[2]
    w_scale[:3] *= np.float32([signs[1], signs[1], signs[1] > 0])
    x, w = codes(rng, np.uint8, (2, 4, 9, 9)), weight_codes(rng, np.int8, (6, 4, 3, 3))
    x_inputs, y_inputs = (x, x_scale, np.uint8(120)), (y_scale, np.uint8(130))
    bias = rng.integers(-5000, 5000, 6, np.int32)
    agrees_with_runtime("QLinearConv", *x_inputs, w, w_scale, np.int8(0), *y_inputs, bias)
    b_inputs = w.reshape(-1, 6)[:9].copy(), w_scale, np.zeros(6, np.int8)
    agrees_with_runtime("QLinearMatMul", *x_inputs, *b_inputs, *y_inputs)


@pytest.mark.parametrize(
    ("real", "attributes"),
    [
        (np.float32, {"output_dtype": 17, "saturate": 0}),
        (np.float32, {"output_dtype": 22, "saturate": 0}),
        (np.float32, {"output_dtype": 3, "precision": 10}),
        (np.float16, {"output_dtype": 3, "precision": 1}),
        (ml_dtypes.bfloat16, {"output_dtype": 3}),
    ],
)
def test_quantize_attributes(agrees_with_reference, rng, real, attributes):
    x = (rng.standard_normal(3000) * 10 ** rng.uniform(-2, 1.5, 3000)).astype(real)
    agrees_with_reference("QuantizeLinear", x, scales(rng, (), real), **attributes)


@pytest.mark.parametrize(("low", "high"), [(-1, 1), (-3, 0.2), (0.5, 7), (-9, -2), (0, 0)])
def test_dynamic_quantize(agrees_with_runtime, rng, low, high):
    for _ in range(5):
        agrees_with_runtime("DynamicQuantizeLinear", np.float32(rng.uniform(low, high, (7, 300))))


def test_dynamic_quantize_skips_what_is_not_finite_and_survives_a_huge_range():
    y, scale, zero = ops.dynamic_quantize_linear(np.float32([-3e38, 0, 1.5e38, np.inf, np.nan]))
    assert (y.tolist(), zero) == ([0, 170, 255, 255, 0], 170)
    assert scale == pytest.approx(4.5e38 / 255)


BYTE_PAIRS = [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)]


@pytest.mark.parametrize(("a_dtype", "b_dtype"), BYTE_PAIRS)
def test_matmuls(agrees_with_runtime, rng, a_dtype, b_dtype):
    for a_shape, b_shape, per_column in [
        ((300, 20), (20, 70), ()),
        ((3, 9, 20), (20, 70), (70,)),
        ((2, 1, 9, 20), (3, 20, 70), ()),
        ((3, 9, 20), (3, 20, 70), (3, 1, 70)),
        ((20,), (20, 70), ()),
    ]:
        a, a_zero = codes(rng, a_dtype, a_shape), codes(rng, a_dtype)
        b, b_zero = weight_codes(rng, b_dtype, b_shape), codes(rng, b_dtype, per_column)
        agrees_with_runtime("MatMulInteger", a, b, a_zero, b_zero)
        inputs = (a, scales(rng), a_zero, b, scales(rng, per_column), b_zero)
        agrees_with_runtime("QLinearMatMul", *inputs, scales(rng) * 30, codes(rng, a_dtype))


@pytest.mark.parametrize(("a_shape", "per_row"), [((5, 5), (5,)), ((2, 5, 5), (2, 5, 1))])
def test_matmuls_per_row(rng, a_shape, per_row):
    a, a_scale, a_zero = (
        codes(rng, np.uint8, a_shape),
        scales(rng, per_row),
        codes(rng, np.uint8, per_row),
    )
    b, b_scale, b_zero = codes(rng, np.int8, (5, 5)), scales(rng, 5), codes(rng, np.int8, 5)
    column = (*a_shape[:-1], 1)
    sums = (np.int32(a) - a_zero.reshape(column)) @ (np.int32(b) - b_zero)
    assert_array_equal(ops.matmul_integer(a, b, a_zero, b_zero), sums, strict=True)
    y = ops.qlinear_matmul(a, a_scale, a_zero, b, b_scale, b_zero, 0.5, np.int8(3))
    steps = np.float32(sums) * (a_scale.reshape(column) * b_scale / 0.5)
    assert_array_equal(y, np.int8(np.clip(np.rint(steps) + 3, -128, 127)), strict=True)


@pytest.mark.parametrize(("x_dtype", "w_dtype"), BYTE_PAIRS)
@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ((3, 3), {}),
        ((3, 2), {"pads": [0, 1, 2, 3], "strides": [2, 1], "dilations": [1, 2], "group": 2}),
        ((3, 3), {"pads": [1, 1, 1, 1], "group": 12, "kernel_shape": [3, 3]}),
        ((2, 4), {"auto_pad": "SAME_UPPER", "strides": [1, 2]}),
        ((2, 4), {"auto_pad": "SAME_LOWER", "strides": [1, 2]}),
        ((2, 4), {"auto_pad": "VALID"}),
        ((4,), {"pads": [2, 1], "strides": [2], "dilations": [2]}),
    ],
)
def test_convolutions(agrees_with_runtime, rng, x_dtype, w_dtype, kernel, attributes):
    x, x_zero = codes(rng, x_dtype, (2, 12, *(23,) * len(kernel))), codes(rng, x_dtype)
    w = weight_codes(rng, w_dtype, (12, 12 // attributes.get("group", 1), *kernel))
    w_zero, bias = weight_codes(rng, w_dtype, ()), rng.integers(-5000, 5000, 12, np.int32)
    agrees_with_runtime("ConvInteger", x, w, x_zero, w_zero, **attributes)
    inputs = (
        x,
        scales(rng),
        x_zero,
        w,
        scales(rng, 12),
        w_zero,
        scales(rng) * 50,
        codes(rng, x_dtype),
    )
    agrees_with_runtime("QLinearConv", *inputs, bias, **attributes)


def test_conv_integer_with_a_zero_point_for_each_channel(agrees_with_reference, rng):
    x, w = codes(rng, np.uint8, (1, 2, 5, 5)), codes(rng, np.int8, (3, 2, 2, 2))
    agrees_with_reference("ConvInteger", x, w, codes(rng, np.uint8), codes(rng, np.int8, 3))


def test_python_numbers_stand_for_float32_and_for_codes():
    assert_same([ops.quantize_linear([0.3, -200], 0.2, 128)], [np.uint8([130, 0])])
    assert_same([ops.quantize_linear([-3.0], 1, -2, output_dtype="int8")], [np.int8([-5])])
    assert_same([ops.dequantize_linear(np.int8([-5]), 0.5, -2)], [np.float32([-1.5])])


@pytest.mark.parametrize(
    ("number", "expected"),
    [(22, np.int8([-8, 1, 7])), (21, np.uint8([0, 1, 15])), (26, np.int8([-2, 1, 1]))],
)
def test_torch_gets_narrow_integers_as_bytes(number, expected):
    x = pytest.importorskip("torch").tensor([-9, 0.5, 9])
    y = ops.quantize_linear(x, 0.5, output_dtype=number)
    assert_same([y.numpy(), ops.dequantize_linear(y, 1).numpy()], [expected, np.float32(expected)])


@pytest.mark.parametrize(
    ("scale", "y_scale", "expected"),
    [(1e30, 1, [3, 127, -128]), (2.0**64, 2.0**127, [3, 5, -1]), (2.0**-75, 2.0**-149, [3, 3, 2])],
)
def test_scales_whose_product_leaves_float32(scale, y_scale, expected):
    a, b = np.int8([1]), np.int8([[0, 1, -2]])
    y = ops.qlinear_matmul(a, scale, 0, b, scale, 0, y_scale, np.int8(3))
    assert_same([y], [np.int8(expected)])


def test_saturate_may_be_a_bool():
    y = [ops.quantize_linear([1e9], 1, output_dtype=19, saturate=s)[0] for s in (True, np.False_)]
    assert y == [57344, np.inf]


X, IMAGE = np.ones((2, 2), np.uint8), np.ones((1, 1, 2, 2), np.uint8)
REFUSED = {
    "x_scale must stay nonzero .* float32.* not -1e-60": lambda: ops.dequantize_linear(X, -1e-60),
    "y_scale must hold real numbers": lambda: ops.quantize_linear([1.0], 1j),
    "finite as a float16.* not 1e-08": lambda: ops.quantize_linear([0.0], 1e-8, precision=10),
    "finite as a float16.* not 100000": lambda: ops.quantize_linear([1e6], 1e5, precision=10),
    "saturate must be an integer": lambda: ops.quantize_linear([1.0], 1.0, saturate=0.5),
    "conv_integer has .* strides, not 'stride'": lambda: ops.conv_integer(IMAGE, IMAGE, stride=1),
    "qlinear_conv has .* not 'groups'": lambda: ops.qlinear_conv(
        IMAGE, 1, 0, IMAGE, 1, 0, 1, 0, groups=1
    ),
    "y_zero_point's dtype must be one of int8": lambda: ops.quantize_linear(
        [1.0], 1.0, np.uint8(0), output_dtype=3
    ),
    "output_dtype must be one of": lambda: ops.quantize_linear([1.0], 1.0, output_dtype=8),
    "x_zero_point's dtype must be one of uint8": lambda: ops.dequantize_linear(X, 1.0, np.int8(0)),
    r"scale must have shape \(2,\)": lambda: ops.dequantize_linear(X, [1.0] * 3),
    "B must be an array of uint8, int8": lambda: ops.matmul_integer(X, X * 1.0),
    "a_zero_point must be one number or have": lambda: ops.matmul_integer(X, X, [0] * 3),
    "b_zero_point must be within uint8": lambda: ops.matmul_integer(X, X, 0, [0, 256]),
    "y_scale must be one number": lambda: ops.qlinear_matmul(X, 1, 0, X, 1, 0, [1, 1], 0),
    "must both have 3 or 4 axes": lambda: ops.conv_integer(IMAGE[None], IMAGE[None]),
    "kernel_shape must be that of w": lambda: ops.conv_integer(IMAGE, IMAGE, kernel_shape=[3, 3]),
    "pads must have 4 integers": lambda: ops.conv_integer(IMAGE, IMAGE, pads=[1, 1]),
    "pads must not be given": lambda: ops.conv_integer(
        IMAGE, IMAGE, pads=[1] * 4, auto_pad="VALID"
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message]()
