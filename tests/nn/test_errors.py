"""What does not fit is refused, by name."""

import numpy as np
import pytest

import nbquant as nq
from nbquant import nn
from nbquant.cpu._device import CpuDevice
from nbquant.nn import _operands

UINT8 = nq.QParams("uint8", 1.0)


def ones(*shape, qparams=UINT8):
    return nq.Quantized(np.ones(shape, np.uint8), qparams)


def channels(count, axis):
    return nq.QParams("uint8", np.ones(count), axis=axis)


X, W, MATRIX = ones(1, 4, 5, 5), ones(6, 4, 3, 3), ones(3, 4)
REAL_X, REAL_W = np.ones((1, 4, 5, 5)), np.ones((6, 4, 3, 3))
TINY = nq.QParams("uint8", 1e-30)

WRONG_TYPES = {
    "weight must be a Quantized": lambda: nn.QLinear(np.ones((3, 4))),
    "x must be a Quantized": lambda: nn.QConv2d(W)(REAL_X),
    "x.codes must be an array of int8": lambda: nn.QConv2d(W)((REAL_X, UINT8)),
    "weight.qparams must have an integer format": lambda: nn.QLinear(
        ones(3, 4, qparams=nq.QParams("nf4", 1.0))
    ),
    "out_qparams must have .* 8 bits, not int16": lambda: nn.QConv2d(W)(X, nq.QParams("int16", 1)),
    "out_qparams must be a QParams": lambda: nn.QConv2d(W)(X, 0.5),
    "relu must be True or False": lambda: nn.qadd(X, X, relu="yes"),
    "stride must be an integer": lambda: nn.QConv2d(W, stride=1.5),
    "bias must be an array": lambda: nn.QLinear(MATRIX, "abc"),
    "pass its int32 codes": lambda: nn.QLinear(MATRIX, ones(3)),
    "x must be an array of float16": lambda: nn.conv2d(X.codes, REAL_W),
    "x must be an array of numbers": lambda: nn.to_nhwc(REAL_X.astype(object)),
}

WRONG_VALUES = {
    r"weight must have shape \(out_features": lambda: nn.QLinear(W),
    r"weight must have shape .*, not \(\)": lambda: nn.QLinear(ones()),
    r"weight must have shape \(out_channels": lambda: nn.QConv2d(MATRIX),
    "none of them 0": lambda: nn.QConv2d(ones(6, 0, 3, 3)),
    r"x must have 4 features .* \(2, 5\)": lambda: nn.QLinear(MATRIX)(ones(2, 5)),
    "x must have the four axes NCHW": lambda: nn.QConv2d(W)(MATRIX),
    "x must have 8 channels .* not 4": lambda: nn.QConv2d(W, groups=2)(X),
    "x must have 4 channels .* layout NHWC": lambda: nn.QConv2d(W, layout="NHWC")(X),
    "groups must divide the 6 output channels": lambda: nn.QConv2d(W, groups=4),
    "groups must be at least 1": lambda: nn.conv2d(REAL_X, REAL_W, groups=0),
    "padded width of at least 7 .* not 5": lambda: nn.QConv2d(W, dilation=(1, 3))(X),
    "stride must be from 1": lambda: nn.QConv2d(W, stride=0),
    "padding must be from 0": lambda: nn.QConv2d(W, padding=(1, (0, -1))),
    "padding must be one of same, valid": lambda: nn.QConv2d(W, padding="full"),
    "dilation must be one integer or a pair": lambda: nn.QConv2d(W, dilation=(1, 1, 1)),
    "layout must be one of NCHW, NHWC": lambda: nn.qmax_pool2d(X, layout="CHW"),
    "requantization must be one of": lambda: nn.qmatmul(ones(3), MATRIX, requantization="tflite"),
    r"bias must have shape \(6,\)": lambda: nn.QConv2d(W, np.ones(4)),
    r"bias must have shape .*, not \(\)": lambda: nn.conv2d(REAL_X, REAL_W, 1.0),
    "bias must be finite .* nan at index 1": lambda: nn.QLinear(MATRIX, [0, np.nan, 0]),
    "bias must be within int32": lambda: nn.QLinear(MATRIX, [0, 2**31, 0]),
    "x.qparams must be per tensor": lambda: nn.QConv2d(W)((X.codes, channels(4, 1))),
    r"per output channel \(axis=0\), not axis=1": lambda: nn.QConv2d((W.codes, channels(4, 1))),
    r"b.qparams must .*\(axis=1\)": lambda: nn.qmatmul(ones(3), (MATRIX.codes, channels(3, 0))),
    "weight.qparams must have 6 scales": lambda: nn.QConv2d((W.codes, channels(4, 0))),
    "zero points that are codes of uint8, not 0.5": lambda: nn.qrelu(
        ones(2, qparams=nq.QParams("uint8", 1, 0.5))
    ),
    "x.codes must be from 0 to 255, not 256": lambda: nn.qrelu(([256], UINT8)),
    "out_qparams must have rounding": lambda: nn.qadd(X, X, nq.QParams("int8", 1, rounding="ceil")),
    "x's scale times the weight's": lambda: nn.QConv2d((W.codes, TINY))((X.codes, TINY)),
    r"a and b must .* not \(3, 4\) and \(3, 4\)": lambda: nn.qmatmul(MATRIX, MATRIX),
    r"a and b must .* not \(3,\) and \(\)": lambda: nn.qmatmul(ones(3), ones()),
    r"a and b must .* and \(3, 4, 1\)": lambda: nn.qmatmul(ones(2, 1, 4), ones(3, 4, 1)),
    "a and b must have shapes that broadcast": lambda: nn.qadd(X, W),
    "x must have pixels to pool": lambda: nn.qavg_pool2d(ones(1, 2, 0, 3)),
    "kernel_size must cover at most": lambda: nn.qavg_pool2d(X, 3000, padding=1500),
    "algorithm must be one of": lambda: nn.conv2d(REAL_X, REAL_W, algorithm="fft"),
    "needs a 3x3 kernel": lambda: nn.conv2d(REAL_X, REAL_W, stride=2, algorithm="winograd"),
    r"dy must have .* \(1, 6, 3, 3\)": lambda: nn.conv2d_backward(REAL_X, REAL_X, REAL_W),
}


@pytest.mark.parametrize("message", WRONG_TYPES)
def test_wrong_types(message):
    with pytest.raises(TypeError, match=message):
        WRONG_TYPES[message]()


@pytest.mark.parametrize("message", WRONG_VALUES)
def test_wrong_values(message):
    with pytest.raises(ValueError, match=message):
        WRONG_VALUES[message]()


def test_arrays_on_a_gpu_are_refused(monkeypatch):
    class Gpu(CpuDevice):
        name, is_host = "cuda:0", False

    layer = nn.QConv2d(W)
    for taker in ("take", "take_typed"):
        monkeypatch.setattr(_operands, taker, lambda name, value, *_: (Gpu(), value))
    for call in (lambda: layer(X), lambda: nn.conv2d(REAL_X, REAL_W), lambda: nn.to_nhwc(REAL_X)):
        with pytest.raises(ValueError, match=r"x.* must be on the CPU.* not on cuda:0"):
            call()


@pytest.mark.parametrize("use", [nn.qrelu, nn.QLinear])
def test_packed_codes_are_refused(use):
    packed = nq.Quantized(nq.pack([[3, 9, 5, 1]], 4), nq.QParams("uint4", 1))
    with pytest.raises(ValueError, match="unpack them first"):
        use(packed)
