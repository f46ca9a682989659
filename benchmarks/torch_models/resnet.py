"""`prepare` and `convert` beside torch.ao's graph mode."""

import copy
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx

import nbquant as nq
import nbquant.torch as nt
from benchmarks.commands import print_row
from benchmarks.torch_models.common import (
    FLOAT,
    Models,
    divergence,
    megabytes,
    print_header,
    print_race,
)
from examples.resnet18_int8 import CALIBRATION, EVALUATION, crops


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x if self.downsample is None else self.downsample(x)
        return self.relu(y)


class ResNet18(nn.Module):
    """With the names that timm's and torchvision's checkpoints have."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.relu, self.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
            for width in (64, 128, 256, 512)
        )
        self.avgpool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(torch.flatten(self.avgpool(x), 1))


def models() -> Models:
    model = ResNet18().eval()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    batches = [torch.from_numpy(crops(photo)) for photo in CALIBRATION]
    mapping = ao.get_default_qconfig_mapping("x86")
    ours, reduced = (
        nt.prepare(model),
        nt.prepare(model, activations=nq.Scheme("uint8", reduce_range=True)),
    )
    theirs = quantize_fx.prepare_fx(copy.deepcopy(model), mapping, batches[:1])
    for batch in batches:
        ours(batch), reduced(batch), theirs(batch)
    return {
        "nbquant": nt.convert(ours),
        "nbquant reduce_range": nt.convert(reduced),
        "torch.ao": quantize_fx.convert_fx(theirs),
        FLOAT: model,
    }


def print_times(models: Models, rounds: int) -> None:
    print_header("ResNet-18, images", "ms", *list(models)[1:])
    for count in 1, 8:
        images = torch.randn(count, 3, 224, 224, generator=torch.manual_seed(0))
        print_race(str(count), models, lambda model, images=images: model(images), rounds)


def print_errors(models: Models, folder: Path) -> None:
    images = torch.from_numpy(np.concatenate([crops(photo) for photo in EVALUATION]))
    expected = models[FLOAT](images)
    print_header("ResNet-18", "MB", f"Float's class, of {len(images)}", "KL")
    for name, model in models.items():
        logits = model(images)
        same = (logits.argmax(1) == expected.argmax(1)).sum()
        print_row(name, megabytes(model), f"{same}", f"{divergence(expected, logits):.4f}")
