"""The int8 and float layers against torch's, on the shapes of ResNet-18 and MobileNetV2."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import nbquant as nq
from benchmarks import machine
from benchmarks.checks import close
from benchmarks.data import as_torch
from benchmarks.harness import Case, Contest, Peer
from nbquant import nn

X_QPARAMS = nq.QParams(nq.uint8, 0.04, 64)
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
    yield Case("int8 linear 768 x 1024 x 1024", 1 if machine.has_vnni() else 0.75, _int8_linear)
    for shape in CONVOLUTIONS:
        yield Case(f"int8 conv {shape}", 0.7, functools.partial(_int8_convolution, shape))
    for shape in CONVOLUTIONS:
        yield Case(f"float conv {shape}", 0.5, functools.partial(_float_convolution, shape))


def _normal(*shapes: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    generator = np.random.default_rng(0)
    return tuple(generator.standard_normal(shape, np.float32) for shape in shapes)


def _quantized(x: np.ndarray, w: np.ndarray) -> tuple[nq.Quantized, nq.Quantized]:
    """Activations keep to 7 bits, as torch advises: without VNNI its sums saturate on more."""
    weight = nq.quantize_dynamic(w, nq.Scheme(nq.int8, "symmetric", axis=0))
    return nq.Quantized(np.minimum(nq.quantize(x, X_QPARAMS), 127), X_QPARAMS), weight


def _torch_int8(
    engine: str, name: str, x: nq.Quantized, w: nq.Quantized, bias: np.ndarray, *options: Any
) -> Peer:
    """A call of the operator itself, on weights that `engine` has packed."""
    import torch

    torch.backends.quantized.engine = engine
    scales, zeros = as_torch(w.qparams.scale).double(), torch.zeros(len(bias), dtype=torch.int64)
    weight = torch._make_per_channel_quantized_tensor(as_torch(w.codes), scales, zeros, 0)
    prepack = getattr(torch.ops.quantized, f"{name}_prepack")
    packed = prepack(weight, torch.from_numpy(bias), *options)
    codes = torch._make_per_tensor_quantized_tensor(as_torch(x.codes), *_numbers(X_QPARAMS))
    operator = getattr(torch.ops.quantized, name)
    # torch keeps the bias as a float. We round it to a step of the sum, which moves an output by up
    # to half that step, and so this share of them at most to the next code.
    share = float(X_QPARAMS.scale * w.qparams.scale.max() / OUT_QPARAMS.scale) / 2
    check = close(step=1, share=share)
    return Peer(
        functools.partial(operator, codes, packed, *_numbers(OUT_QPARAMS)),
        lambda ours, theirs: check(ours.codes, theirs),
    )


def _numbers(qparams: nq.QParams) -> tuple[float, int]:
    return float(qparams.scale), int(qparams.zero_point)


def _int8_linear() -> Contest:
    x, w, bias = _normal((768, 1024), (1024, 1024), (1024,))
    codes, weight = _quantized(x, w)
    peers = {
        f"torch {e}": _torch_int8(e, "linear", codes, weight, bias) for e in ("fbgemm", "onednn")
    }
    return Contest(functools.partial(nn.QLinear(weight, bias), codes, OUT_QPARAMS), peers)


def _int8_convolution(shape: Convolution) -> Contest:
    """Both sides get channels-last images, which is what each passes from layer to layer."""
    x, w, bias = shape.arrays()
    x = nn.to_nhwc(x).transpose(0, 3, 1, 2)
    codes, weight = _quantized(x, w)
    options = ([shape.stride] * 2, [shape.kernel // 2] * 2, [1, 1], shape.groups)
    return Contest(
        functools.partial(nn.QConv2d(weight, bias, **shape.options), codes, OUT_QPARAMS),
        {"torch x86": _torch_int8("x86", "conv2d", codes, weight, bias, *options)},
    )


def _float_convolution(shape: Convolution) -> Contest:
    import torch

    arrays = shape.arrays()
    tensors = map(torch.from_numpy, arrays)
    peer = functools.partial(torch.nn.functional.conv2d, *tensors, **shape.options)
    # The sums are in another order, or by Winograd's method, which rounds more. An output's
    # standard deviation is the root of its number of products.
    check = close(noise=1e-4 * arrays[1][0].size ** 0.5)
    ours = functools.partial(nn.conv2d, *arrays, **shape.options)
    return Contest(ours, {"torch": Peer(peer, check)})
