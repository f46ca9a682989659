"""Quantized checkpoints decode to the weights that compressed-tensors and transformers compute."""

import json

import numpy as np
import pytest

from nbquant.checkpoint import compress
from nbquant.checkpoint._decoding import decoded_tensors
from nbquant.checkpoint._source import open_source
from tests.cli.models import LLAMA, llama_tensors, weights, write_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
quantization = pytest.importorskip("compressed_tensors.quantization")
compressors = pytest.importorskip("compressed_tensors.compressors")
save_file = pytest.importorskip("safetensors.torch").save_file

GROUPS = {"strategy": "group", "group_size": 32}
CHANNELS = {"strategy": "channel"}
TILES = {"strategy": "block", "block_structure": [128, 128]}
FP8, FP4 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4}
MX = GROUPS | {"scale_dtype": "torch.uint8"}
NV = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
AFFINE = {"symmetric": False}
SCHEMES = [
    *(("pack-quantized", {"num_bits": bits} | GROUPS) for bits in (1, 2, 3, 4, 7, 8)),
    *(("pack-quantized", {"num_bits": bits} | GROUPS | AFFINE) for bits in (3, 4, 8)),
    ("pack-quantized", {"num_bits": 5} | CHANNELS | AFFINE),
    ("pack-quantized", {"num_bits": 4, "strategy": "tensor"} | AFFINE),
    ("pack-quantized", {"num_bits": 4, "group_size": -1}),
    ("pack-quantized", {"num_bits": 4, "actorder": "weight"} | GROUPS),
    *(("int-quantized", options) for options in ({}, CHANNELS, CHANNELS | AFFINE, GROUPS, TILES)),
    *(("float-quantized", FP8 | options) for options in ({}, CHANNELS, GROUPS, TILES)),
    ("float-quantized", FP8 | TILES | {"block_structure": [16, 128]}),
    ("mxfp8-quantized", FP8 | MX),
    ("mxfp4-pack-quantized", FP4 | MX),
    ("nvfp4-pack-quantized", FP4 | NV),
]


def decoded(folder):
    config = json.loads((folder / "config.json").read_bytes())
    tensors = decoded_tensors(open_source(folder), config)
    arrays = {tensor.name: tensor.read() for tensor in tensors}
    assert [(t.dtype, t.shape) for t in tensors] == [(x.dtype, x.shape) for x in arrays.values()]
    return arrays


def assert_same(arrays, expected):
    assert arrays.keys() == expected.keys()
    for name, tensor in expected.items():
        assert f"torch.{arrays[name].dtype}" == str(tensor.dtype)
        np.testing.assert_array_equal(arrays[name].astype("f4"), tensor.detach().float(), name)


def write(folder, tensors, settings, dtype="bfloat16"):
    folder.mkdir()
    config = {"dtype": dtype, "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    return folder


def write_groups(folder, layers, dtype="bfloat16", signs=(1,)):
    """compressed-tensors stores random `layers`. Returns what it reads back from them.

    Each is a module's name, its shape and its config group. Scales are multiplied by `signs`.
    """
    torch.manual_seed(0)
    stored, expected = {}, {}
    for module, shape, group in layers:
        scheme = quantization.QuantizationScheme.model_validate(group)
        layer = torch.nn.Linear(*shape[::-1], bias=False, dtype=getattr(torch, dtype))
        quantization.initialize_module_for_quantization(layer, scheme)
        state, bits = dict(layer.state_dict()), scheme.weights.num_bits
        state["weight"].normal_(std=0.3 * 2**bits).div_(64)
        scale = state["weight_scale"]
        state["weight_scale"] = torch.empty(scale.shape).uniform_(1, 3).div(64).to(scale.dtype)
        if not scheme.weights.symmetric:
            state["weight_zero_point"].random_(-(2 ** (bits - 1)), 2 ** (bits - 1))
        if "weight_global_scale" in state:
            state["weight_global_scale"].fill_(1.7)
        compressor = compressors.BaseCompressor.get_value_from_registry(group["format"])
        state = compressor.compress(state, scheme)
        if signs != (1,):
            state["weight_scale"] *= torch.tensor(signs)[torch.randint(len(signs), scale.shape)]
        stored |= {f"{module}.{name}": tensor for name, tensor in state.items()}
        expected[f"{module}.weight"] = compressor.decompress(state, scheme)["weight"]
    groups = {f"group_{index}": group for index, (*_, group) in enumerate(layers)}
    write(folder, stored, {"quant_method": "compressed-tensors", "config_groups": groups}, dtype)
    return expected


def group(format, options, *targets):
    return {"targets": list(targets or ["Linear"]), "format": format, "weights": options}


@pytest.mark.parametrize(("format", "options"), SCHEMES, ids=repr)
def test_each_scheme_of_compressed_tensors(out, format, options):
    expected = write_groups(out, [("fc", (150, 288), group(format, options))])
    assert len(expected["fc.weight"].unique()) > min(2 ** options.get("num_bits", 8) / 2, 8)
    assert_same(decoded(out), expected)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_other_float_types_and_rows_that_end_inside_a_word(out, dtype):
    odd = group("pack-quantized", {"num_bits": 3} | CHANNELS | AFFINE)
    expected = write_groups(out, [("fc", (7, 45), odd)], dtype)
    assert_same(decoded(out), expected)


@pytest.mark.parametrize("options", [GROUPS | AFFINE, TILES], ids=repr)
def test_scales_that_are_zero_or_negative(out, options):
    layers = [("fc", (300, 288), group("int-quantized", options))]
    expected = write_groups(out, layers, signs=(1, 0, -1))
    assert_same(decoded(out), expected)


def test_all_schemes_in_one_checkpoint(out):
    layers = [(f"fc{i}", (150, 288), group(*s, f"fc{i}")) for i, s in enumerate(SCHEMES)]
    expected = write_groups(out, layers)
    assert_same(decoded(out), expected)


def test_targets_decide_where_shapes_cannot(out):
    """Eight codes of any of these widths take one word."""
    two, three, four = ({"num_bits": bits} | CHANNELS for bits in (2, 3, 4))
    layers = [
        ("mlp.up", (4, 8), group("pack-quantized", two, r"re:.*\.(up|down)$")),
        ("mlp.down", (4, 8), group("pack-quantized", three, "mlp.down")),
        ("wide", (4, 64), group("pack-quantized", four, "Linear")),
    ]
    expected = write_groups(out, layers)
    assert_same(decoded(out), expected)
    config = out / "config.json"
    config.write_text(config.read_text().replace("up|", ""))
    with pytest.raises(ValueError, match=r"mlp\.up\.weight is stored .* fits more than one"):
        decoded(out)


def loaded_weights(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        model(torch.tensor([[1, 2, 3]]))
    return {name: x for name, x in model.state_dict().items() if name.endswith(".weight")}


@pytest.mark.parametrize("scheme", ["int3", "int8", "fp8", "mxfp8", "mxfp4", "nvfp4"])
def test_what_compress_writes(tmp_path, out, scheme):
    tensors = llama_tensors()
    tensors["model.layers.1.mlp.up_proj.weight"][0] = 0
    compress(write_model(tmp_path / "model", tensors), out, scheme, shard_size=20_000)
    expected = loaded_weights(out)
    del expected["lm_head.weight"]
    assert_same(decoded(out), expected)


def test_a_model_with_an_embedding_static_activations_and_three_kinds_of_target(out):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**LLAMA | {"tie_word_embeddings": False})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    groups = [
        group("pack-quantized", {"num_bits": 4} | GROUPS, "Linear"),
        group("pack-quantized", {"num_bits": 8} | GROUPS, "Embedding"),
        group("float-quantized", FP8 | CHANNELS, r"re:.*mlp.*_proj") | {"input_activations": FP8},
        group("int-quantized", CHANNELS, "model.layers.1.mlp.up_proj"),
    ]
    settings = quantization.QuantizationConfig(
        config_groups={f"group_{index}": each for index, each in enumerate(groups)},
        ignore=["lm_head"],
        kv_cache_scheme=FP8,
    )
    quantization.apply_quantization_config(model, settings, show_progress=False)
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.uniform_(0.002, 0.01)
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)
    stored = {tensor.name.rpartition(".")[2] for tensor in open_source(out).tensors}
    assert stored >= {"input_scale", "k_scale", "weight_packed"}
    compressor.decompress_model(model)
    expected = {name: x for name, x in model.state_dict().items() if name.endswith(".weight")}
    assert_same(decoded(out), expected)


def fp8_tiles(shape, tile=128):
    """Random codes, and a float32 scale for each tile."""
    codes = torch.from_numpy(500 * weights(shape, "float32")).clamp(-448, 448)
    grid = (*shape[:-2], *(-(-n // tile) for n in shape[-2:]))
    return codes.to(torch.float8_e4m3fn), torch.empty(grid).uniform_(1e-4, 1e-3)


@pytest.mark.parametrize("shape", [(256, 384), (3, 128, 256)])
def test_fp8_tiles_as_transformers_expands_them(out, shape):
    """It takes the tile from the scales' shape, so it cannot judge ragged edges."""
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    torch.manual_seed(0)
    tensors = dict(zip(("fc.weight", "fc.weight_scale_inv"), fp8_tiles(shape), strict=True))
    (expected,) = fp8.Fp8Dequantize(None).convert(tensors)["fc.weight"]
    write(out, tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]}, "float32")
    assert_same(decoded(out), {"fc.weight": expected})


@pytest.mark.parametrize(
    ("name", "shape", "tile"),
    [
        ("fc.weight", (192, 300), 128),
        ("fc.weight", (5, 7), 128),
        ("fc.weight", (70, 64), 32),
        ("experts.gate_up_proj", (3, 256, 130), 128),
    ],
)
@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
def test_fp8_tiles_that_are_ragged_or_stacked(out, name, shape, tile, scale_type):
    torch.manual_seed(0)
    codes, scale = fp8_tiles(shape, tile)
    scale = scale.to(scale_type)
    each = scale.float().repeat_interleave(tile, -1).repeat_interleave(tile, -2)
    expected = codes.float() * each[..., : shape[-2], : shape[-1]]
    settings = {"quant_method": "fp8", "weight_block_size": [tile, tile]}
    write(out, {name: codes, f"{name}_scale_inv": scale}, settings)
    assert_same(decoded(out), {name: expected.bfloat16()})


def test_fp8_with_one_scale_and_static_activations(out):
    codes, scale = fp8_tiles((200, 200))[0], torch.tensor(0.003)
    tensors = {"fc.weight": codes, "fc.weight_scale": scale, "fc.input_scale": torch.tensor(2.0)}
    write(out, tensors, {"quant_method": "fp8", "activation_scheme": "static"}, "float16")
    assert_same(decoded(out), {"fc.weight": (codes.float() * scale).half()})
