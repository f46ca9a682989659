"""Small float models, and references for what their quantized forms must compute."""

import copy

import torch
from torch import nn
from torch.nn import functional

import nbquant as nq
import nbquant.torch as nt
from tests import oracle

INT4 = nq.Scheme("int4", block=32)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.bag = nn.Embedding(70, 96), nn.EmbeddingBag(70, 96, padding_idx=3)
        self.norm, self.hidden = nn.LayerNorm(96), nn.Linear(96, 96)
        self.head = nn.Linear(96, 70, bias=False)
        self.head.weight = self.table.weight
        # A padding row is left out whatever it holds.
        nn.init.normal_(self.bag.weight)

    def forward(self, tokens):
        x = self.table(tokens) + self.bag(tokens)[:, None]
        return self.head(self.hidden(self.norm(x)).relu())


class Residual(nn.Module):
    """A stem with a pool, a residual, a branch, a depthwise layer, and a 1-D tail."""

    def __init__(self):
        super().__init__()
        self.stem, self.stem_norm = nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)
        self.pool, self.relu = nn.MaxPool2d(3, 2, 1), nn.ReLU(inplace=True)
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.BatchNorm2d(16))
        self.left, self.right = nn.Conv2d(16, 4, 1), nn.Conv2d(16, 4, 3, padding="same")
        self.line, self.line_norm = nn.Conv1d(8, 6, 3, stride=2), nn.BatchNorm1d(6)
        self.head = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5))
        randomize_norms(self)

    def forward(self, x):
        x = self.pool(self.relu(self.stem_norm(self.stem(x))))
        x = self.relu(x + self.block(x))
        x = torch.cat([self.left(x), self.right(x)], 1)
        x = self.line_norm(self.line(x.view(x.size(0), 8, -1)))
        return self.head(functional.dropout(x.mean(2), 0.0, self.training))


def randomize_norms(model):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            norm.running_mean.normal_(0, 0.2), norm.running_var.uniform_(0.3, 2)
            nn.init.normal_(norm.weight, 0.5, 1), nn.init.normal_(norm.bias, 0, 0.3)
    return model


def tokens(seed=0, batch=3):
    return torch.randint(70, (batch, 9), generator=torch.Generator().manual_seed(seed))


def images(seed=0, batch=4):
    return torch.randn(batch, 3, 12, 12, generator=torch.Generator().manual_seed(seed))


def calibrated(model, *batches, **options):
    prepared = nt.prepare(model.eval(), **options)
    with torch.no_grad():
        for batch in batches:
            prepared(batch)
    return nt.freeze(prepared)


def rounded(weight, scheme):
    """By the NumPy oracle, with a row for each output."""
    rows = weight.detach().flatten(1).numpy()
    options = {"axis": scheme.axis, "block": scheme.block, "arithmetic": scheme.arithmetic}
    qp = nq.QParams(scheme.format, *oracle.choose(rows, scheme), **options)
    return torch.from_numpy(oracle.fake_quantize(rows, qp)).reshape(weight.shape)


def with_rounded_weights(model, scheme):
    model = copy.deepcopy(model)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data = rounded(weight, scheme)
    return model


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, expected, share=1e-5):
    """The error is at most that share of the whole."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual.double() - expected.double()).norm() <= share * expected.double().norm()
