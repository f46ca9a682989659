"""`report` measures the decoded weights of a quantized checkpoint, or refuses it. No torch."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import nbquant as nq
from nbquant.checkpoint import compress
from tests.cli.models import LAYERS, llama_tensors, weights, write_model

W = weights((16, 64))
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
PACKED = {
    "fc.weight_packed": np.ones((16, 8), np.int32),
    "fc.weight_scale": np.ones((16, 2), np.float32),
    "fc.weight_shape": np.array([16, 64]),
}
FP8 = {"fc.weight": W.astype(ml_dtypes.float8_e4m3fn), "fc.weight_scale_inv": np.ones((1, 1), "f4")}
GPTQ = {"fc.qweight": np.ones((8, 16), np.int32), "fc.scales": W[:2]}


def int4(weights=(), **settings):
    group = {"targets": ["Linear"], "weights": INT4 | dict(weights)}
    common = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return common | {"config_groups": {"group_0": group}} | settings


def without(tensors, name):
    return {key: x for key, x in tensors.items() if key != name}


def figures(cli, source):
    result = json.loads(cli("report", source, "-s", "int3,fp8", "--json"))
    assert result["skipped"] == []
    return [without(row, "values_per_second") for row in result["tensors"] + result["totals"]]


@pytest.mark.parametrize(("name", "scheme"), [("mxfp4", nq.MXFP4), ("mxfp8", nq.MXFP8)])
def test_the_figures_are_those_of_the_same_weights_as_floats(cli, model, out, name, scheme):
    tensors = llama_tensors()
    for layer in LAYERS:
        tensors[f"{layer}.weight"] = nq.fake_quantize_dynamic(tensors[f"{layer}.weight"], scheme)
    expected = figures(cli, write_model(out.with_name("floats"), tensors))
    assert cli.stderr == ""
    compress(model, out, name)
    assert figures(cli, out) == expected
    assert cli.stderr.startswith("nbquant: warning: the model is already quantized (compressed-")


def test_the_config_of_the_text_model_counts_too(cli, out):
    write_model(out, PACKED, text_config={"quantization_config": int4()})
    assert {row.get("tensor") for row in figures(cli, out)} == {"fc.weight", None}


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        *((GPTQ, {"quant_method": m}, f"is '{m}'") for m in ("gptq", "awq", "bitsandbytes")),
        (GPTQ, {"bits": 4}, "quant_method is None"),
        (GPTQ, "gptq", "quantization_config must be a JSON object"),
        (GPTQ, None, "fc.qweight holds codes (I32), and no quantization_config"),
        (PACKED, None, "fc.weight_packed holds codes (I32), and no quantization_config"),
        (FP8, None, "fc.weight holds codes (F8_E4M3), and no quantization_config"),
        (without(FP8, "fc.weight_scale_inv"), {"quant_method": "fp8"}, "has no scale"),
        (FP8, {"quant_method": "fp8", "weight_block_size": [0, 1]}, "two positive integers"),
        (FP8 | {"fc.weight_scale_inv": W[:2, :2].copy()}, {"quant_method": "fp8"}, "fits none"),
        (FP8 | {"fc.weight": W.astype("i1")}, {"quant_method": "fp8"}, "fits none"),
        (FP8 | {"fc.weight": W}, {"quant_method": "fp8"}, "fits none"),
        (FP8 | {"fc.weight": FP8["fc.weight"][0]}, {"quant_method": "fp8"}, "not a matrix"),
        (PACKED, int4({"actorder": "group"}), "reordered by activation"),
        (PACKED | {"fc.weight_g_idx": np.arange(64) % 2}, int4(), "reordered by activation"),
        (PACKED, int4(format="marlin-24"), "format is 'marlin-24'"),
        (PACKED, int4(sparsity_config={"format": "sparse-bitmask"}), "stored sparse"),
        (PACKED, int4(transform_config={"config_groups": {"u": {}}}), "rotated"),
        (PACKED, int4(config_groups={"W4A16": ["Linear"]}), "must be a JSON object"),
        (PACKED, int4({"type": "codebook"}), "type 'codebook' with 4 bits"),
        (PACKED, int4({"num_bits": [4]}), "with [4] bits"),
        (PACKED, int4({"group_size": 0}), "group_size 0"),
        (PACKED, int4({"num_bits": 8}), "weight_packed I32 [16, 8]"),
        (PACKED, int4({"group_size": 16}), "fits none"),
        (PACKED, int4({"symmetric": False}), "fits none"),
        (without(PACKED, "fc.weight_shape"), int4(), "fits none"),
        (PACKED | {"fc.weight_shape": np.array([16, 2**62])}, int4(), "fits none"),
        (PACKED | {"fc.weight_shape": np.array([16, 0])}, int4(), "is [16, 0]"),
        (PACKED | {"fc.weight_global_scale": np.ones(1, "f4")}, int4(), "fits none"),
        (PACKED | {"fc.weight": W}, int4(), "stored twice"),
        (PACKED | {"fc.weight_zero_point": np.ones((16, 2), "i1")}, int4(), "are not 0"),
        (PACKED | {"fc.weight_scale": np.full((16, 2), np.nan)}, int4(), "NaN or infinite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(cli, out, tensors, settings, message):
    write_model(out, tensors | {"norm.weight": W[0]}, quantization_config=settings)
    error = cli.fails("report", out, "-s", "int8")
    assert "is quantized, and cannot be decoded" in error
    assert message in error


def test_a_lone_file_of_codes_is_refused_unless_they_are_ignored(cli, tmp_path):
    save_file(FP8 | {"norm.weight": W[0]}, path := tmp_path / "shard.safetensors")
    assert "fc.weight holds codes" in cli.fails("report", path)
    assert "norm.weight" in cli("report", path, "-s", "int8", "--ignore", "fc")
    nq.save(path, {"w": nq.quantize_dynamic(W, nq.Scheme("int8", axis=0))})
    assert "w.codes holds codes" in cli.fails("report", path)
