"""The options that choose a storage for each module, read back by `report`'s decoder."""

import json
import re

import numpy as np
import pytest

import nbquant as nq
from nbquant.checkpoint import compress
from nbquant.checkpoint._decoding import decoded_tensors
from nbquant.checkpoint._source import open_source
from tests.cli.models import (
    LAYERS,
    llama_tensors,
    read_quantization,
    read_weights,
    snapshot,
    weights,
    write_model,
)

TILES = nq.Scheme("float8_e4m3fn", "symmetric", block=(128, 128), scale_format="bfloat16")
EMBEDDING = "model.embed_tokens.weight"


def decoded(folder):
    config = json.loads((folder / "config.json").read_bytes())
    return {tensor.name: tensor.read() for tensor in decoded_tensors(open_source(folder), config)}


def assert_holds(out, tensors, summary):
    """Each tensor is the source's, in the scheme that the summary gives it."""
    found = decoded(out)
    assert found.keys() == tensors.keys()
    for name, x in tensors.items():
        scheme = summary.schemes.get(name.removesuffix(".weight"))
        expected = nq.fake_quantize_dynamic(x, scheme) if scheme else x
        np.testing.assert_array_equal(found[name], expected, err_msg=name)


def widths(summary):
    return {module: scheme.format.bits for module, scheme in summary.schemes.items()}


def test_the_last_pattern_that_matches_chooses_the_scheme(model, out):
    summary = compress(model, out, layer=["layers.1=int8", "down_proj=int3"])
    expected = {m: 3 if "down" in m else 8 if ".1." in m else 4 for m in LAYERS}
    assert widths(summary) == expected
    assert len(read_quantization(out)["config_groups"]) == 3
    assert_holds(out, llama_tensors(), summary)


def test_fused_layers_follow_each_other(cli, model, out, tmp_path):
    cli("compress", "--layer", "v_proj=int8", model, out)
    assert "also covers k_proj and q_proj" in cli.stderr
    compress(model, tmp_path / "named", layer={"[qkv]_proj": "int8"})
    assert snapshot(out) == snapshot(tmp_path / "named")


@pytest.mark.parametrize("scheme", ["int4", "int8", "fp8"])
def test_a_tied_embedding_is_stored_once(model, out, scheme):
    summary = compress(model, out, embeddings=scheme)
    assert widths(summary)["model.embed_tokens"] == int(scheme[-1])
    assert not {"lm_head.weight", "lm_head.weight_packed"} & read_weights(out).keys()
    assert summary.loads_in == ("transformers",)
    assert "tie" in summary.caveats["vLLM"]
    assert_holds(out, llama_tensors(), summary)


def test_ignoring_a_head_that_is_tied_to_a_compressed_embedding_warns(cli, model, out, tmp_path):
    cli("compress", model, tmp_path / "floats", "--ignore", "lm_head")
    assert not cli.stderr
    cli("compress", model, out, "--embeddings", "int4", "--ignore", "lm_head")
    assert "'lm_head' cannot spare the head" in cli.stderr
    compress(model, tmp_path / "plain", embeddings="int4")
    assert snapshot(out) == snapshot(tmp_path / "plain")


def test_an_untied_embedding_suits_both_runtimes(tmp_path, out):
    tensors = llama_tensors() | {"lm_head.weight": weights((50, 64))}
    source = write_model(tmp_path / "model", tensors, tie_word_embeddings=False)
    summary = compress(source, out, embeddings="int4")
    assert summary.loads_in == ("transformers", "vLLM")
    assert_holds(out, tensors, summary)


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({"scheme": "int8"}, {"type": "int", "strategy": "token"}),
        ({"scheme": "fp8"}, {"type": "float", "strategy": "token"}),
        ({"scheme": "fp8", "group_size": "128x128"}, {"strategy": "group", "group_size": 128}),
    ],
)
def test_activations(tmp_path, out, options, inputs):
    tensors = {"fc.weight": weights((200, 256)), "ragged.weight": weights((8, 192))}
    source = write_model(tmp_path / "model", tensors, dtype="bfloat16")
    summary = compress(source, out, activations=True, **options)
    (group,) = read_quantization(out)["config_groups"].values()
    assert group["input_activations"].items() >= (inputs | {"dynamic": True}).items()
    assert ("ragged.weight" in summary.kept) == ("group_size" in options)
    assert_holds(out, tensors, summary)


@pytest.fixture
def wide(tmp_path):
    return write_model(
        tmp_path / "wide", {"fc.weight": weights((300, 256)), EMBEDDING: weights((4, 8))}
    )


def test_tiles_as_an_output_and_as_a_source(wide, tmp_path, out):
    compress(wide, tmp_path / "tiles", "fp8", group_size="128x128")
    assert read_weights(tmp_path / "tiles")["fc.weight_scale"].shape == (3, 2)
    once = nq.fake_quantize_dynamic(weights((300, 256)), TILES)
    summary = compress(tmp_path / "tiles", out)
    assert_holds(out, {"fc.weight": once, EMBEDDING: weights((4, 8))}, summary)


def test_a_source_in_the_fp8_method(tmp_path, out):
    codes = weights((130, 256), "float32").astype(nq.float8_e4m3fn.dtype)
    scale = np.array([[1, 2], [4, 8]], np.float32)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    tensors = {"fc.weight": codes, "fc.weight_scale_inv": scale}
    source = write_model(tmp_path / "fp8", tensors, quantization_config=settings, dtype="bfloat16")
    x = codes.astype(np.float32) * np.kron(scale, np.ones((128, 128)))[:130]
    assert_holds(out, {"fc.weight": x.astype("bfloat16")}, compress(source, out, "int8"))


def test_the_experts_of_gpt_oss(cli, tmp_path, out):
    name = "model.layers.0.mlp.experts.gate_up_proj"
    tensors = {name: weights((3, 64, 10)), "fc.weight": weights((4, 64))}
    source = write_model(tmp_path / "model", tensors, model_type="gpt_oss")
    cli("compress", source, tmp_path / "int4")
    assert "88% of the model, stay floats" in cli.stderr
    cli("compress", source, out, "-s", "mxfp4")
    assert read_weights(out)[f"{name}_blocks"].shape == (3, 10, 2, 16)
    expected = nq.fake_quantize_dynamic(tensors[name].swapaxes(1, 2).copy(), nq.MXFP4)
    np.testing.assert_array_equal(decoded(out)[name], expected.swapaxes(1, 2))


def test_an_unknown_model_type_is_called_unchecked(cli, tmp_path, out):
    source = write_model(tmp_path / "model", llama_tensors(), model_type="new\x1b[2J")
    assert "Not checked in transformers." in cli("compress", source, out)
    assert r"'new\x1b[2J' is unchecked" in cli.stderr


def test_the_known_parts_of_an_unknown_type_keep_their_doubts(tmp_path, out):
    tensors = {"h.0.c_attn.weight": weights((64, 192)), "fc.weight": weights((8, 64))}
    source = write_model(tmp_path / "model", tensors, model_type="new", lm={"model_type": "gpt2"})
    with pytest.warns(UserWarning, match="unchecked"):
        assert list(compress(source, out).schemes) == ["fc"]


def test_one_regex_names_a_matrix_of_all_experts(tmp_path, out):
    """Loaders try each on every module, and Python caches only 512."""
    owners = ["shared_experts", *(f"experts.{number}" for number in range(12))]
    roles = ("gate_proj", "up_proj", "down_proj")
    modules = [f"model.layers.0.mlp.{owner}.{role}" for owner in owners for role in roles]
    tensors = {f"{module}.weight": weights((64, 64)) for module in modules}
    source = write_model(tmp_path / "model", tensors, model_type="deepseek_v3")
    compress(source, out, layer="experts=int8")
    targets = read_quantization(out)["config_groups"]["group_1"]["targets"]
    assert len(targets) == len(roles) + 1
    assert [m for m in modules if any(re.match(t[3:], m) for t in targets)] == modules[3:]


def test_the_summary_names_the_largest_of_what_is_left(cli, tmp_path, out):
    tensors = llama_tensors() | {"model.embed_positions.weight": weights((4, 64))}
    assert f"{EMBEDDING}, ..." in cli("compress", write_model(tmp_path / "model", tensors), out)


def test_a_part_of_a_fused_layer_is_said_not_to_suit_vllm(cli, model, out):
    assert "Not in vLLM: it fuses" in cli("compress", model, out, "--ignore", "v_proj")


@pytest.mark.parametrize(("rows", "is_read"), [((128, 64), True), ((64, 128), False)])
def test_only_the_last_fused_part_may_end_within_a_tile(tmp_path, out, rows, is_read):
    parts = zip(("q_a_proj", "kv_a_proj_with_mqa"), rows, strict=True)
    tensors = {f"attn.{role}.weight": weights((count, 128)) for role, count in parts}
    summary = compress(write_model(tmp_path / "model", tensors), out, "fp8", group_size="128x128")
    assert ("vLLM" in summary.loads_in) == is_read


def write_family(folder, model_type, architecture, modules, **config):
    tensors = {f"{module}.weight": weights((64, 64)) for module in modules}
    config |= {"model_type": model_type, "architectures": [architecture]}
    return write_model(folder / "model", tensors, **config)


@pytest.mark.parametrize("options", [{"ignore": "out_proj"}, {"layer": "out_proj=fp8"}], ids=repr)
def test_a_layer_that_vllm_calls_otherwise_cannot_differ(tmp_path, out, options):
    modules = [f"encoder.layers.0.{role}" for role in ("attn.out_proj", "mlp.fc11", "mlp.fc12")]
    source = write_family(tmp_path, "nomic_bert", "NomicBertModel", modules)
    summary = compress(source, out, **options)
    assert summary.loads_in == ("transformers",)
    assert "out_proj" in summary.caveats["vLLM"]


def test_such_layers_are_the_first_group_even_as_a_minority(tmp_path, out):
    modules = ["query", "key", "value", *(f"{number}.dense" for number in range(4))]
    source = write_family(tmp_path, "bert", "BertModel", modules)
    assert "vLLM" in compress(source, out, layer="dense=int8").loads_in
    first = read_quantization(out)["config_groups"]["group_0"]
    assert (first["targets"], first["weights"]["num_bits"]) == (["Linear"], 4)


def test_int8_stays_packed_for_vllm_if_transformers_fails_anyway(tmp_path, out):
    source = write_family(tmp_path, "falcon", "FalconForCausalLM", ["query_key_value", "dense"])
    with pytest.warns(UserWarning, match="only vLLM"):
        assert compress(source, out, layer="dense=int8").loads_in == ("vLLM",)
    assert "dense.weight_packed" in read_weights(out)


def test_an_encoder_decoder_in_two_schemes_warns_of_generate(tmp_path, out):
    modules = ["model.decoder.embed_tokens", "model.decoder.layers.0.fc1"]
    architecture = "WhisperForConditionalGeneration"
    source = write_family(tmp_path, "whisper", architecture, modules, is_encoder_decoder=True)
    assert "generate() fails" in compress(source, out, embeddings="int8").caveats["transformers"]


def test_a_detector_is_not_told_to_use_the_one_scheme_that_it_has(tmp_path, out):
    modules = ["model.decoder.layers.0.fc1"]
    source = write_family(tmp_path, "detr", "DetrModel", modules, is_encoder_decoder=True)
    assert compress(source, out).caveats["transformers"].startswith("call the whole model")


def test_experts_per_channel_are_said_to_need_a_kernel(tmp_path, out):
    modules = [f"model.layers.0.mlp.experts.0.{role}_proj" for role in ("gate", "up", "down")]
    source = write_family(tmp_path, "qwen3_moe", "Qwen3MoeForCausalLM", modules)
    assert "Marlin" in compress(source, out, group_size="channel").caveats["vLLM"]
    assert not compress(source, out, force=True).caveats
    summary = compress(source, out, "int3", group_size="channel", force=True)
    assert summary.loads_in == ("transformers",)
    assert "only in groups" in summary.caveats["vLLM"]


@pytest.mark.parametrize(
    ("options", "is_advised"),
    [
        (["-s", "nvfp4"], True),
        (["-s", "fp8", "--group-size", "128x128"], True),
        (["-s", "fp8", "--group-size", "128x128", "--activations"], True),
        (["-s", "fp8", "--group-size", "64"], False),
    ],
    ids=repr,
)
def test_the_advice_on_experts_can_be_followed(cli, tmp_path, out, options, is_advised):
    roles = ("gate_proj", "up_proj", "down_proj")
    tensors = {f"model.layers.0.mlp.experts.0.{role}.weight": weights((128, 128)) for role in roles}
    config = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
    source = write_model(tmp_path / "model", tensors, **config)
    cli("compress", source, tmp_path / "first", *options)
    advice = cli.stderr.partition("For vLLM alone, add ")[2].split()
    assert bool(advice) == is_advised
    if advice:
        assert "Loads in vLLM." in cli("compress", source, out, *options, *advice)
    else:
        error = cli.fails("compress", source, out, *options, "--layer", "experts=fp8")
        assert "Nor would vLLM: it has no fp8 in groups" in error


def test_shared_experts_are_not_the_experts(tmp_path, out):
    tensors = {
        "mlp.experts.gate_up_proj": weights((2, 64, 128)),
        "mlp.experts.down_proj": weights((2, 64, 64)),
        "mlp.shared_experts.down_proj.weight": weights((64, 64)),
    }
    config = {"model_type": "qwen3_vl_moe", "architectures": ["Qwen3VLMoeForConditionalGeneration"]}
    source = write_model(tmp_path / "model", tensors, **config)
    with pytest.warns(UserWarning, match="stay floats"):
        summary = compress(source, out, layer="shared_experts=int8")
    assert widths(summary) == {"mlp.shared_experts.down_proj": 8}


def test_a_second_scheme_is_pointed_out(cli, model, out):
    assert "(int4" in cli("compress", model, out, "-s", "int8", "-s", "int4")
    assert cli.stderr == "nbquant: warning: --scheme takes one value, so the last one is used\n"


@pytest.mark.parametrize(
    "options",
    [
        {"layer": 8},
        {"layer": {1: "int8"}},
        {"embeddings": True},
        {"activations": "int8"},
        {"revision": 2},
    ],
    ids=repr,
)
def test_keywords_of_the_wrong_type(model, out, options):
    with pytest.raises(TypeError, match=next(iter(options))):
        compress(model, out, **options)


def test_the_examples_of_the_help_parse(cli, capsys, monkeypatch):
    with pytest.raises(SystemExit):
        cli("compress", "--help")
    examples = [line.split() for line in capsys.readouterr().out.splitlines()]
    examples = [words[1:] for words in examples if words[:2] == ["nbquant", "compress"]]
    assert len(examples) > 3
    for command, _, out, *options in examples:
        missing = next((name for name in ("imatrix.gguf", "text.txt") if name in options), "absent")
        assert f"named '{missing}'" in cli.fails(command, "absent", out, *options)
