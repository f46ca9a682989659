"""Quantization-aware training beside post-training quantization, on handwritten digits.

Needs torch and scikit-learn: `python examples/train_digits.py [--bits 4 3 2]`.
"""

import argparse
import copy

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.nn.utils import parametrize

import nbquant as nq
from nbquant.torch import LearnableFakeQuantize


def with_quantizers(model: nn.Sequential, bits: int) -> nn.Sequential:
    """A copy in which the weight and the input of every linear layer have `bits` bits."""
    weights = nq.Scheme(f"int{bits}", "symmetric", axis=0, clip_search=True)
    activations = nq.Scheme(f"uint{bits}", clip_search=True)
    result = nn.Sequential()
    for layer in copy.deepcopy(model):
        if isinstance(layer, nn.Linear):
            parametrize.register_parametrization(layer, "weight", LearnableFakeQuantize(weights))
            result.append(LearnableFakeQuantize(activations))
        result.append(layer)
    return result


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(128):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    return (model(images).argmax(1) == labels).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, nargs="+", choices=range(2, 9), default=[4, 3, 2])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)

    pixels, digits = load_digits(return_X_y=True)
    parts = train_test_split((pixels / 16).astype("float32"), digits, test_size=0.3, random_state=0)
    images, test_images, labels, test_labels = map(torch.from_numpy, parts)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    train(model, images, labels, epochs=40)
    print(f"Accuracy on {len(test_labels)} held-out images")
    print(f"float32: {accuracy(model, test_images, test_labels):.1%}")

    for bits in arguments.bits:
        quantized = with_quantizers(model, bits)
        # Each quantizer starts from its first input, so this is post-training quantization.
        with torch.no_grad():
            quantized(images)
        before = accuracy(quantized, test_images, test_labels)
        train(quantized, images, labels, epochs=15)
        after = accuracy(quantized, test_images, test_labels)
        print(f"{bits} bits: post-training {before:.1%}, quantization-aware {after:.1%}")


if __name__ == "__main__":
    main()
