"""The int8 and float layers against torch's, on the shapes of ResNet-18 and MobileNetV2."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import nbquant as nq
from benchmarks.harness import Call, Case, Contest
from nbquant import nn

X_QPARAMS = nq.QParams(nq.uint8, 0.02, 100)
OUT_QPARAMS = nq.QParams(nq.uint8, 0.5, 128)


class Convolution(NamedTuple):
    inputs: int
    outputs: int
    size: int
    kernel: int
    stride: int
    groups: int = 1

    @property
    def options(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.kernel // 2, "groups": self.groups}

    def arrays(self) -> tuple[np.ndarray, ...]:
        return _normal(
            (1, self.inputs, self.size, self.size),
            (self.outputs, self.inputs // self.groups, self.kernel, self.kernel),
            (self.outputs,),
        )

    def __str__(self) -> str:
        channels = f"{self.inputs} to {self.outputs}" if self.groups == 1 else f"dw {self.inputs}"
        return f"{self.kernel}x{self.kernel}/{self.stride}, {channels} at {self.size}"


CONVOLUTIONS = (
    Convolution(3, 64, 224, 7, 2),
    Convolution(64, 64, 56, 3, 1),
    Convolution(64, 128, 56, 3, 2),
    Convolution(64, 128, 56, 1, 2),
    Convolution(128, 128, 28, 3, 1),
    Convolution(256, 256, 14, 3, 1),
    Convolution(512, 512, 7, 3, 1),
    Convolution(32, 32, 112, 3, 1, groups=32),
    Convolution(144, 144, 56, 3, 2, groups=144),
    Convolution(384, 384, 14, 3, 1, groups=384),
)


def cases() -> Iterator[Case]:
    yield Case("int8 linear 768 x 1024 x 1024", 0.8, _int8_linear)
    for shape in CONVOLUTIONS:
        yield Case(f"int8 conv {shape}", 0.7, functools.partial(_int8_convolution, shape))
    for shape in CONVOLUTIONS:
        yield Case(f"float conv {shape}", 0.5, functools.partial(_float_convolution, shape))


def _normal(*shapes: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    generator = np.random.default_rng(0)
    return tuple(generator.standard_normal(shape, np.float32) for shape in shapes)


def _quantized(x: np.ndarray, w: np.ndarray) -> tuple[nq.Quantized, nq.Quantized]:
    weight = nq.quantize_dynamic(w, nq.Scheme(nq.int8, "symmetric", axis=0))
    return nq.Quantized(nq.quantize(x, X_QPARAMS), X_QPARAMS), weight


def _torch_int8(
    engine: str, name: str, x: np.ndarray, w: np.ndarray, bias: np.ndarray, *options: Any
) -> Call:
    """A call of the operator itself, on weights that `engine` has packed."""
    import torch

    torch.backends.quantized.engine = engine
    weight = torch.from_numpy(w)
    scales = weight.abs().flatten(1).amax(1).double() / 127.5
    zeros = torch.zeros(len(w), dtype=torch.int64)
    weight = torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
    prepack = getattr(torch.ops.quantized, f"{name}_prepack")
    packed = prepack(weight, torch.from_numpy(bias), *options)
    codes = torch.quantize_per_tensor(torch.from_numpy(x), *_numbers(X_QPARAMS), torch.quint8)
    operator = getattr(torch.ops.quantized, name)
    return functools.partial(operator, codes, packed, *_numbers(OUT_QPARAMS))


def _numbers(qparams: nq.QParams) -> tuple[float, int]:
    return float(qparams.scale), int(qparams.zero_point)


def _int8_linear() -> Contest:
    x, w, bias = _normal((768, 1024), (1024, 1024), (1024,))
    codes, weight = _quantized(x, w)
    peers = {f"torch {e}": _torch_int8(e, "linear", x, w, bias) for e in ("fbgemm", "onednn")}
    return Contest(functools.partial(nn.QLinear(weight, bias), codes, OUT_QPARAMS), peers)


def _int8_convolution(shape: Convolution) -> Contest:
    """Both sides get channels-last images, which is what each passes from layer to layer."""
    x, w, bias = shape.arrays()
    x = nn.to_nhwc(x).transpose(0, 3, 1, 2)
    codes, weight = _quantized(x, w)
    options = ([shape.stride] * 2, [shape.kernel // 2] * 2, [1, 1], shape.groups)
    return Contest(
        functools.partial(nn.QConv2d(weight, bias, **shape.options), codes, OUT_QPARAMS),
        {"torch x86": _torch_int8("x86", "conv2d", x, w, bias, *options)},
    )


def _float_convolution(shape: Convolution) -> Contest:
    import torch

    arrays = shape.arrays()
    tensors = map(torch.from_numpy, arrays)
    return Contest(
        functools.partial(nn.conv2d, *arrays, **shape.options),
        {"torch": functools.partial(torch.nn.functional.conv2d, *tensors, **shape.options)},
    )
