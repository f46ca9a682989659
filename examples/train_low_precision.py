"""Trains from scratch with MXFP8 and NVFP4 weights, activations and gradients, beside float32.

Needs torch and scikit-learn: `python examples/train_low_precision.py [--epochs 20]`.
"""

import argparse
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import nbquant as nq
from nbquant.torch import fake_quantize, quantize_gradient


class Recipe(NamedTuple):
    #: For weights and activations.
    forward: nq.Scheme
    gradient: nq.Scheme


# Scales round up, so that nothing is clipped. Stochastic rounding then has no bias.
MXFP8, NVFP4 = (scheme.replace(scale_rule="rceil") for scheme in (nq.MXFP8, nq.NVFP4))
RECIPES = {
    "float32": None,
    "MXFP8": Recipe(MXFP8, MXFP8),
    "NVFP4": Recipe(nq.NVFP4, NVFP4.replace(rounding="stochastic")),
}


class LowPrecisionLinear(nn.Linear):
    """Each operand is rounded once, in blocks along its last axis, for all three products."""

    def __init__(self, inputs: int, outputs: int, recipe: Recipe | None) -> None:
        super().__init__(inputs, outputs)
        self.recipe = recipe

    def forward(self, input: Tensor) -> Tensor:
        if self.recipe is None:
            return super().forward(input)
        x, weight = (fake_quantize(each, self.recipe.forward) for each in (input, self.weight))
        return quantize_gradient(x @ weight.T, self.recipe.gradient) + self.bias


def trained(recipe: Recipe | None, images: Tensor, labels: Tensor, epochs: int) -> nn.Module:
    torch.manual_seed(0)
    first, second, last = (LowPrecisionLinear(64, outputs, recipe) for outputs in (64, 64, 10))
    model = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), last)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(128):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    epochs = parser.parse_args().epochs
    pixels, digits = load_digits(return_X_y=True)
    parts = train_test_split((pixels / 16).astype("float32"), digits, test_size=0.3, random_state=0)
    images, test_images, labels, test_labels = map(torch.from_numpy, parts)
    print(f"Accuracy on {len(test_labels)} held-out images")
    for name, recipe in RECIPES.items():
        predictions = trained(recipe, images, labels, epochs)(test_images).argmax(1)
        print(f"{name}: {(predictions == test_labels).float().mean():.1%}")


if __name__ == "__main__":
    main()
