"""The int8 layers hold a byte for each weight, give it back, and are saved."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nbquant as nq
from nbquant import nn
from nbquant.cpu._target import TARGET
from nbquant.nn import _tiles
from tests.data.make_layers_file import packed_layers
from tests.data.make_pickles import CODES, OUT, X, layers
from tests.nn.oracle import random_quantized

SHAPES = {
    "linear": ((130, 1024), None),
    "one output": ((1, 4096), None),
    "narrow groups": ((16, 64, 3, 3), 8),
    "depthwise": ((70, 1, 31, 31), 70),
}


@pytest.mark.parametrize("path", TARGET.dot_products, ids=lambda path: path.name)
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("name", SHAPES)
def test_a_layer_holds_its_weight_as_bytes(name, dtype, path, rng, monkeypatch):
    monkeypatch.setattr(_tiles, "fastest_path", lambda: path)
    shape, groups = SHAPES[name]
    w, bias = random_quantized(rng, shape, dtype, axis=0), rng.random(shape[0], np.float32)
    layer = nn.QConv2d(w, bias, groups=groups) if groups else nn.QLinear(w, bias)
    assert w.codes.size < layer.nbytes < w.codes.size + 48 * shape[0] + 600
    for _ in range(2):
        codes, qparams = layer.weight
        assert_array_equal(codes, w.codes, strict=True)
        assert_array_equal(layer.bias, bias, strict=True)
        assert qparams == w.qparams
        codes[...] = layer.bias[...] = 0


@pytest.mark.parametrize("name", layers())
def test_a_saved_layer_runs_on_another_cpu(name, tmp_path, monkeypatch):
    layer = layers()[name]
    nq.save(tmp_path / "layer", {"layer": layer})
    monkeypatch.setattr(_tiles, "fastest_path", lambda: TARGET.dot_products[-1])
    loaded = nq.load(tmp_path / "layer")["layer"]
    assert repr(loaded) == repr(layer)
    assert_array_equal(loaded(CODES, OUT).codes, layer(CODES, OUT).codes)


@pytest.mark.parametrize("name", layers())
def test_a_pickle_of_version_1_gives_its_weights_values(name):
    content = (Path(__file__).parents[1] / "data" / "layers_version_1.pickle").read_bytes()
    old, _ = pickle.loads(content)["layers"][name]
    assert_array_equal(nq.dequantize(*old.weight), nq.dequantize(*layers()[name].weight))


def test_a_version_4_file_still_opens():
    loaded = nq.load(Path(__file__).parents[1] / "data" / "saved_version_4.safetensors")
    for name, layer in layers().items():
        assert_array_equal(loaded[name](CODES, OUT).codes, layer(CODES, OUT).codes)
    x = X.ravel()[:63]
    for name, layer in packed_layers().items():
        assert_array_equal(loaded[name](x), layer(x))
