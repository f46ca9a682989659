"""Which settings give the bits of LiteRT's reference kernels, and that the others do not."""

import numpy as np
import pytest

import nbquant as nq
from nbquant import nn
from nbquant.nn._output import REQUANTIZATIONS
from tests.nn.oracle import centered, random_quantized

flatbuffers = pytest.importorskip("flatbuffers")
litert = pytest.importorskip("ai_edge_litert.interpreter")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")

OUT = nq.QParams("int8", 0.37, -5)


def filled(kind, **fields):
    record = getattr(schema, f"{kind}T")()
    vars(record).update(fields)
    return record


def described(array, qp, buffer):
    tensor = filled("Tensor", shape=list(array.shape), buffer=buffer)
    tensor.type = getattr(schema.TensorType, array.dtype.name.upper())
    if qp is not None:
        numbers = {
            "scale": np.ravel(qp.scale).tolist(),
            "zeroPoint": np.ravel(qp.zero_point).tolist(),
        }
        tensor.quantization = filled("QuantizationParameters", **numbers)
    return tensor


def by_litert(name, inputs, constants, like, options=None, **fields):
    """A model of one operator. Each operand is an array with its qparams, or with None."""
    operands = [*inputs, *constants, like]
    contents = [None] * len(inputs) + [list(array.tobytes()) for array, _ in constants] + [None]
    ends = {"inputs": list(range(len(operands) - 1)), "outputs": [len(operands) - 1]}
    operator = filled("Operator", **ends)
    if options:
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
        operator.builtinOptions = filled(options, **fields)
    tensors = [described(*operand, i + 1) for i, operand in enumerate(operands)]
    graph = filled(
        "SubGraph",
        **ends | {"inputs": list(range(len(inputs)))},
        tensors=tensors,
        operators=[operator],
    )
    code = getattr(schema.BuiltinOperator, name)
    model = filled(
        "Model",
        version=3,
        operatorCodes=[filled("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code)],
        subgraphs=[graph],
        buffers=[filled("Buffer", data=data) for data in (None, *contents)],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    interpreter = litert.Interpreter(
        model_content=bytes(builder.Output()),
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
    )
    interpreter.allocate_tensors()
    for index, (array, _) in enumerate(inputs):
        interpreter.set_tensor(index, array)
    interpreter.invoke()
    return interpreter.get_tensor(len(operands) - 1)


def test_quantize_rounds_ties_away_from_zero():
    x, qp = np.arange(-300, 300, dtype=np.float32) / 8, nq.QParams("int8", 0.25, 3)
    theirs = by_litert("QUANTIZE", [(x, None)], [], (x.astype(np.int8), qp))
    roundings = ["nearest_even", "nearest_away", "nearest_up"]
    same = [r for r in roundings if (nq.quantize(x, qp.replace(rounding=r)) == theirs).all()]
    assert same == ["nearest_away"]


def operands(rng, x_shape, w_shape):
    """Scales that are powers of two make ties, where the modes differ."""
    x = nq.Quantized(rng.integers(-20, 20, x_shape, np.int8), nq.QParams("int8", 0.25, 2))
    scale = np.float32(OUT.scale) * np.where(
        np.arange(w_shape[0]) % 2, 1 / 16, rng.uniform(0.01, 0.1, w_shape[0])
    )
    w = nq.Quantized(rng.integers(-30, 30, w_shape, np.int8), nq.QParams("int8", scale, axis=0))
    bias = rng.integers(-500, 500, w_shape[0], np.int32)
    return x, w, (bias, nq.QParams("int32", 0.25 * w.qparams.scale, axis=0))


def test_fully_connected_rounds_once_but_takes_negative_ties_down(rng):
    x, w, bias = operands(rng, (300, 24), (16, 24))
    like = np.empty((300, 16), np.int8), OUT
    theirs = by_litert("FULLY_CONNECTED", [x], [w, bias], like, "FullyConnectedOptions")
    ours = nn.QLinear(w, bias[0], requantization="fixed_point_single")(x, OUT).codes
    steps = (centered(x) @ centered(w).T + bias[0]) * (bias[1].scale.astype(float) / OUT.scale)
    is_negative_tie = (steps < 0) & (steps % 1 == 0.5)
    assert is_negative_tie.any()
    assert (ours - is_negative_tie == theirs).all()


def test_convolution_rounds_twice(rng):
    x, w, bias = operands(rng, (2, 12, 13, 4), (16, 4, 3, 3))
    filters, like = (
        (w.codes.transpose(0, 2, 3, 1), w.qparams),
        (np.empty((2, 12, 13, 16), np.int8), OUT),
    )
    theirs = by_litert("CONV_2D", [x], [filters, bias], like, "Conv2DOptions", strideW=1, strideH=1)
    options = {"padding": "same", "layout": "NHWC"}
    layers = {
        mode: nn.QConv2d(w, bias[0], requantization=mode, **options) for mode in REQUANTIZATIONS
    }
    same = [mode for mode, layer in layers.items() if (layer(x, OUT).codes == theirs).all()]
    assert same == ["fixed_point_double"]


def test_addition_agrees_but_for_ties(rng):
    a, b = (random_quantized(rng, (20_000,), "int8") for _ in range(2))
    out = nq.QParams("int8", 1.3 * a.qparams.scale + b.qparams.scale, 4)
    theirs = by_litert("ADD", [a, b], [], (a.codes, out), "AddOptions")
    steps = (nq.dequantize(*a).astype(float) + nq.dequantize(*b)) / out.scale
    is_tie = abs(steps % 1 - 0.5) < 1e-3
    assert is_tie.mean() < 0.01
    assert (nn.qadd(a, b, out).codes == theirs)[~is_tie].all()
    halves = nq.Quantized(np.int8([1, 3, 5]), nq.QParams("int8", 0.25)), nq.QParams("int8", 1.0)
    theirs = by_litert("ADD", [halves[0]] * 2, [], (halves[0].codes, halves[1]), "AddOptions")
    assert (theirs.tolist(), nn.qadd(halves[0], *halves).codes.tolist()) == ([1, 2, 3], [0, 2, 2])


def test_average_pooling_differs_on_ties_alone(rng):
    x = nq.Quantized(rng.integers(-128, 128, (1, 20, 20, 8), np.int8), OUT)
    window = {"filterWidth": 2, "filterHeight": 2, "strideW": 2, "strideH": 2}
    like = np.empty((1, 10, 10, 8), np.int8), OUT
    theirs = by_litert("AVERAGE_POOL_2D", [x], [], like, "Pool2DOptions", **window)
    differs = nn.qavg_pool2d(x, 2, layout="NHWC").codes != theirs
    is_tie = x.codes.reshape(1, 10, 2, 10, 2, 8).sum((2, 4), int) % 4 == 2
    assert differs[is_tie].any()
    assert not differs[~is_tie].any()
