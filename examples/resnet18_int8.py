"""Runs a trained ResNet-18 in int8 with nbquant alone, and compares it with the float network.

Needs scikit-image for its photographs, and huggingface_hub to download timm/resnet18.a1_in1k
(47 MB): `python examples/resnet18_int8.py [--checkpoint FILE]`.
"""

import argparse
import collections
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import load_file
from skimage import color, data, transform

import nbquant as nq
from nbquant import nn

CALIBRATION = ("astronaut", "immunohistochemistry", "hubble_deep_field", "camera", "grass", "cat")
EVALUATION = ("coffee", "rocket", "stereo_motorcycle", "retina", "coins", "brick", "clock", "moon")
SIDE = 224

WEIGHTS = nq.Scheme(nq.int8, "symmetric", axis=0)
ACTIVATIONS = nq.Scheme(nq.uint8)


class Layer(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray
    options: dict[str, int]


def folded_layers(tensors: dict[str, np.ndarray]) -> dict[str, Layer]:
    """Each convolution with the batch norm that follows it, and the classifier as a 1x1 one."""
    layers = {"fc": Layer(tensors["fc.weight"][:, :, None, None], tensors["fc.bias"], {})}
    for key, weight in tensors.items():
        if weight.ndim == 4:
            name = key.removesuffix(".weight")
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            gain = tensors[f"{norm}.weight"] / np.sqrt(tensors[f"{norm}.running_var"] + 1e-5)
            bias = tensors[f"{norm}.bias"] - gain * tensors[f"{norm}.running_mean"]
            # The image is halved wherever the number of channels grows.
            stride = 2 if weight.shape[0] > weight.shape[1] else 1
            options = {"stride": stride, "padding": weight.shape[2] // 2}
            layers[name] = Layer(weight * gain[:, None, None, None], bias, options)
    return layers


def resnet18(ops: Any, images: np.ndarray) -> np.ndarray:
    """The logits, computed with the operations of either network below."""
    x = ops.max_pool(ops.conv("conv1", ops.enter(images), relu=True))
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        y = ops.conv(f"{block}.conv2", ops.conv(f"{block}.conv1", x, relu=True))
        if f"{block}.downsample.0" in ops.layers:
            x = ops.conv(f"{block}.downsample.0", x)
        x = ops.add_relu(block, x, y)
    return ops.classify(x)[:, :, 0, 0]


class FloatOps:
    """Shows each activation, by name, to `observe`."""

    def __init__(self, layers: dict[str, Layer], observe: Callable[..., Any] | None = None) -> None:
        self.layers, self.observe = layers, observe

    def seen(self, name: str, x: np.ndarray) -> np.ndarray:
        if self.observe:
            self.observe(name, x)
        return x

    def enter(self, images: np.ndarray) -> np.ndarray:
        return self.seen("images", images)

    def conv(self, name: str, x: np.ndarray, relu: bool = False) -> np.ndarray:
        weight, bias, options = self.layers[name]
        y = nn.conv2d(x, weight, bias, **options)
        return self.seen(name, y.clip(0, np.inf) if relu else y)

    def max_pool(self, x: np.ndarray) -> np.ndarray:
        padded = np.pad(x, ((0, 0), (0, 0), (1, 0), (1, 0)), constant_values=-np.inf)
        rows = np.maximum(np.maximum(padded[:, :, :-1:2], padded[:, :, 1::2]), padded[:, :, 2::2])
        return np.maximum(np.maximum(rows[..., :-1:2], rows[..., 1::2]), rows[..., 2::2])

    def add_relu(self, name: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self.seen(name, (a + b).clip(0, np.inf))

    def classify(self, x: np.ndarray) -> np.ndarray:
        return self.conv("fc", self.seen("pooled", x.mean((2, 3), keepdims=True)))


class Int8Ops:
    """Every activation is uint8 codes, from the image to the input of the classifier."""

    def __init__(self, layers: dict[str, Layer], qparams: dict[str, nq.QParams]) -> None:
        self.qparams = qparams
        self.layers = {
            name: nn.QConv2d(nq.quantize_dynamic(weight, WEIGHTS), bias, **options)
            for name, (weight, bias, options) in layers.items()
        }

    def enter(self, images: np.ndarray) -> nq.Quantized:
        # Results keep the memory order of their input, and the layers run channels-last.
        channels_last = nn.to_nhwc(nq.quantize(images, self.qparams["images"]))
        return nq.Quantized(channels_last.transpose(0, 3, 1, 2), self.qparams["images"])

    def conv(self, name: str, x: nq.Quantized, relu: bool = False) -> nq.Quantized:
        return self.layers[name](x, self.qparams[name], relu)

    def max_pool(self, x: nq.Quantized) -> nq.Quantized:
        return nn.qmax_pool2d(x, 3, stride=2, padding=1)

    def add_relu(self, name: str, a: nq.Quantized, b: nq.Quantized) -> nq.Quantized:
        return nn.qadd(a, b, self.qparams[name], relu=True)

    def classify(self, x: nq.Quantized) -> np.ndarray:
        return self.layers["fc"](nn.qavg_pool2d(x, out_qparams=self.qparams["pooled"]))


def crops(name: str) -> np.ndarray:
    """Five normalized views of a photograph: its corners and its middle."""
    photo = getattr(data, name)()
    photo = photo[0] if isinstance(photo, tuple) else photo
    photo = color.gray2rgb(photo) if photo.ndim == 2 else photo
    photo = transform.rescale(photo, 288 / min(photo.shape[:2]), channel_axis=2, anti_aliasing=True)
    photo = ((photo - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).astype(np.float32)
    down, across = photo.shape[0] - SIDE, photo.shape[1] - SIDE
    corners = [(down // 2, across // 2), (0, 0), (0, across), (down, 0), (down, across)]
    return nn.to_nchw(np.stack([photo[y : y + SIDE, x : x + SIDE] for y, x in corners]))


def calibrate(layers: dict[str, Layer]) -> dict[str, nq.QParams]:
    observers = collections.defaultdict(lambda: nq.HistogramObserver(ACTIVATIONS))
    for photo in CALIBRATION:
        resnet18(FloatOps(layers, lambda name, x: observers[name].update(x)), crops(photo))
    return {name: observer.qparams() for name, observer in observers.items()}


def milliseconds(ops: Any, image: np.ndarray) -> float:
    # Idle threads of BLAS and of Numba spin for a while, and would slow the other network.
    time.sleep(0.3)
    samples = []
    for _ in range(15):
        start = time.perf_counter()
        resnet18(ops, image)
        samples.append(time.perf_counter() - start)
    return 1e3 * statistics.median(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", help="a ResNet-18 in safetensors, with timm's names")
    checkpoint = parser.parse_args().checkpoint
    if checkpoint is None:
        from huggingface_hub import hf_hub_download

        checkpoint = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    layers = folded_layers(load_file(checkpoint))
    floats, int8s = FloatOps(layers), Int8Ops(layers, calibrate(layers))

    images = np.concatenate([crops(photo) for photo in EVALUATION])
    expected, logits = (resnet18(ops, images) for ops in (floats, int8s))
    choices, ranking = expected.argmax(1), np.argsort(-logits)
    print(f"{'middle of':<20}{'float class':>12}{'int8 class':>12}")
    for photo, choice, best in zip(EVALUATION, choices[::5], ranking[::5, 0], strict=True):
        print(f"{photo:<20}{choice:>12}{best:>12}")
    same, close = ((ranking[:, :top] == choices[:, None]).sum() for top in (1, 5))
    print(f"\nOf {len(images)} crops, float's class is int8's first in {same}, top five in {close}")
    noise = np.mean((logits - expected) ** 2) / expected.var(1).mean()
    print(f"Signal to noise ratio of the logits: {-10 * np.log10(noise):.1f} dB")
    slow, fast = (milliseconds(ops, images[:1]) for ops in (floats, int8s))
    print(f"One image: float {slow:.1f} ms, int8 {fast:.1f} ms ({slow / fast:.1f}x)")


if __name__ == "__main__":
    main()
