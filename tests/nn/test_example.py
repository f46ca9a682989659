"""The ResNet-18 example, on a narrow network with random weights."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

pytest.importorskip("skimage")
torch = pytest.importorskip("torch")
F = torch.nn.functional

EXAMPLE = Path(__file__).parents[2] / "examples" / "resnet18_int8.py"


def torch_resnet18(images, rng):
    """The logits, and the random tensors that gave them."""
    tensors = {}

    def tensor(name, values):
        tensors[name] = np.float32(values)
        return torch.tensor(tensors[name])

    def normalized(x, conv, norm, outputs, size, stride):
        shape = (outputs, x.shape[1], size, size)
        weight = tensor(f"{conv}.weight", rng.normal(0, np.prod(shape[1:]) ** -0.5, shape))
        statistics = [
            tensor(f"{norm}.{name}", rng.uniform(low, low + 1, outputs))
            for name, low in (
                ("running_mean", -0.5),
                ("running_var", 0.5),
                ("weight", 0.5),
                ("bias", -0.5),
            )
        ]
        return F.batch_norm(F.conv2d(x, weight, None, stride, size // 2), *statistics)

    x = F.max_pool2d(normalized(torch.tensor(images), "conv1", "bn1", 4, 7, 2).relu(), 3, 2, 1)
    for stage, channels in enumerate((4, 8, 12, 16), 1):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            stride = 1 if channels == x.shape[1] else 2
            y = normalized(x, f"{block}.conv1", f"{block}.bn1", channels, 3, stride).relu()
            y = normalized(y, f"{block}.conv2", f"{block}.bn2", channels, 3, 1)
            if stride == 2:
                x = normalized(x, f"{block}.downsample.0", f"{block}.downsample.1", channels, 1, 2)
            x = (x + y).relu()
    classifier = (
        tensor("fc.weight", rng.normal(size=(10, 16))),
        tensor("fc.bias", rng.normal(size=10)),
    )
    return F.linear(x.mean((2, 3)), *classifier).numpy(), tensors


def test_both_networks_follow_torch(rng):
    example = runpy.run_path(str(EXAMPLE))
    images = example["crops"]("coffee")[:2]
    expected, tensors = torch_resnet18(images, rng)
    layers = example["folded_layers"](tensors)
    floats = example["resnet18"](example["FloatOps"](layers), images)
    assert_allclose(floats, expected, atol=1e-4 * expected.std())
    int8s = example["resnet18"](example["Int8Ops"](layers, example["calibrate"](layers)), images)
    assert_allclose(int8s, expected, atol=0.1 * expected.std())
