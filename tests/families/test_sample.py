"""A family for each way in which a checkpoint has gone wrong. `make test-families` has them all."""

import json

import pytest

pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")

import torch
from safetensors.torch import load_file, save_file

from nbquant._cli import main
from nbquant.checkpoint import _families, compress
from tests.families import tiny
from tests.families.facts import facts_of
from tests.families.loading import Source

MIXED = {"layer": {"down_proj": "int8"}}
#: The cause, the model type, its options, and what must then be compressed.
CASES = {
    "a renamed head": ("llava", {"scheme": "fp8"}, "language_model.lm_head"),
    "an ignored head in groups": ("llava", MIXED | {"ignore": "lm_head"}, "down_proj"),
    "experts that become layers": ("llama4_text", {}, "experts.3.up_proj"),
    "the same, some ignored": ("llama4_text", {"ignore": "layers.0"}, "1.feed_forward.experts"),
    "a router named like a layer": ("granitemoe", MIXED | {"layer": "o_proj=int8"}, "o_proj"),
    "a router that is a Linear layer": ("gemma4_text", {}, "down_proj"),
    "a weight that is split": ("nomic_bert", {}, "fc11"),
    "the same, in groups": ("nomic_bert", MIXED, "fc2"),
    "an ignored part of experts": ("qwen3_moe", {"ignore": "down_proj"}, "experts.0.up_proj"),
    "experts in their own scheme": ("qwen3_moe", {"layer": "experts=int8"}, "experts.0.up_proj"),
    "experts without global scales": ("mixtral", {"scheme": "nvfp4"}, "experts.0.w1"),
    "stacks with biases": ("gpt_oss", {"scheme": "mxfp4"}, "experts.gate_up_proj"),
    "a tied embedding": ("gemma3_text", {"embeddings": "int4"}, "embed_tokens"),
    "the same, in its own scheme": ("gemma3_text", {"embeddings": "int8"}, "embed_tokens"),
    "an untied embedding": ("llama", {"embeddings": "int8"}, "embed_tokens"),
    "tiles": ("llama", {"scheme": "fp8", "group_size": "128x128"}, "down_proj"),
    "a tower that cannot be packed": ("gemma3", MIXED, "language_model"),
    "an embedding with many names": ("bart", {"embeddings": "int8"}, "shared"),
    "code that reads weights": ("t5", {}, "wo"),
    "Conv1D": ("gpt2", {"layer": "*=int4"}, "c_attn"),
    "a tied head of another name": ("whisper", {"embeddings": "int4"}, "embed_tokens"),
}


def source_of(model_type, folder, **overrides):
    class_name = tiny.classes_by_type()[model_type][0]
    return Source(class_name, tiny.tiny_config(model_type, **overrides), folder / "source")


@pytest.mark.parametrize(("model_type", "options", "module"), CASES.values(), ids=CASES)
def test_it_loads_right_and_can_be_reported(tmp_path, model_type, options, module):
    source = source_of(model_type, tmp_path)
    summary = source.compress(**options)
    assert any(module in name for name in summary.schemes)
    assert source.compare(source.output, summary) == "weights and outputs"
    assert main(["report", str(source.output), "-s", "int8", "--totals"]) == 0


def test_experts_that_no_group_divides_stay_floats(tmp_path):
    source = source_of("qwen3_moe", tmp_path, moe_intermediate_size=48)
    summary = source.compress()
    assert "48 columns" in summary.kept["model.layers.0.mlp.experts.0.down_proj.weight"]
    assert source.compare(source.output, summary) == "weights and outputs"


def test_layers_that_are_tied_to_each_other(tmp_path):
    source = source_of("zamba2", tmp_path)
    summary = source.compress()
    assert any("shared_transformer" in name for name in summary.schemes)
    assert source.compare(source.output, summary).startswith("weights")


def test_tied_layers_stay_floats_if_only_compressed_modules_load(tmp_path):
    source = source_of("rt_detr_v2", tmp_path)
    summary = source.compress(scheme="fp8")
    assert "share" in summary.kept["model.decoder.bbox_embed.0.layers.0.weight"]
    assert source.compare(source.output, summary).startswith("weights")


@pytest.mark.parametrize("options", [{"ignore": "proj.0"} | MIXED, {"layer": "proj.0=fp8"}])
def test_a_layer_whose_number_becomes_a_name(tmp_path, options):
    """`proj.0` and `proj.2` are loaded as `in_proj` and `out_proj`."""
    source = source_of("kimi_k25", tmp_path)
    outcome = source.outcome_of(**options)
    assert outcome.verdict == "right", outcome.detail


def test_conv1d_layers_with_activations(tmp_path):
    source = source_of("gpt2", tmp_path)
    summary = source.compress(scheme="int8", layer="*=int8", activations=True)
    assert summary.caveats["transformers"] == "activations stay floats"
    assert source.compare(source.output, summary) == "weights"


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({"scheme": "fp8", "embeddings": "int8"}, "refused"),
        ({"scheme": "fp8", "layer": "wo=int8"}, "refused"),
        ({"scheme": "fp8", "layer": "lm_head=int8", "embeddings": "int8"}, "right"),
        ({"scheme": "fp8", "layer": "lm_head=int8"}, "right"),
        ({"scheme": "int8", "activations": True, "embeddings": "int8"}, "right"),
        ({"embeddings": "int4"}, "right"),
        ({"scheme": "fp8", "layer": "wo=int8", "embeddings": "fp8"}, "right"),
    ],
    ids=repr,
)
def test_a_head_of_its_own_in_a_family_that_always_ties(tmp_path, options, verdict):
    """As in Flan-T5."""
    source = source_of("t5", tmp_path)
    tensors = load_file(path := source.folder / "model.safetensors")
    save_file(tensors | {"lm_head.weight": -tensors["shared.weight"]}, path, {"format": "pt"})
    config = json.loads((path := source.folder / "config.json").read_bytes())
    path.write_text(json.dumps(config | {"tie_word_embeddings": False}))
    outcome = source.outcome_of(**options)
    assert outcome.verdict == verdict, outcome.detail


@pytest.mark.parametrize(("model_type", "ignore"), [("llama4_text", ()), ("qwen3_moe", "experts")])
@pytest.mark.parametrize("options", [{}, {"ignore": "layers.0"}], ids=repr)
def test_a_mixture_in_tiles_as_a_source(tmp_path, model_type, ignore, options):
    source = source_of(model_type, tmp_path)
    source.compress(scheme="fp8", group_size="128x128", ignore=ignore)
    summary = compress(source.output, tmp_path / "again", "int8", **options)
    assert source.compare(tmp_path / "again", summary) == "weights and outputs"


def test_stored_stacks_are_split(tmp_path):
    source = source_of("qwen3_moe", tmp_path)
    save_file(source.original[2], source.folder / "model.safetensors", {"format": "pt"})
    summary = source.compress()
    assert "model.layers.1.mlp.experts.3.gate_proj" in summary.schemes
    assert source.compare(source.output, summary) == "weights and outputs"


@pytest.mark.parametrize(
    ("model_type", "options", "advice"),
    [
        ("t5", {"layer": "wo=int8"}, "give all layers and embeddings the same"),
        ("qwen3_moe", {"ignore": "experts.0"}, "ignore all of its layers, or none"),
        ("qwen3_moe", {"ignore": "up_proj"}, "ignore all of its layers, or none"),
        ("gemma3_text", MIXED | {"embeddings": "int4"}, "--embeddings int8"),
        ("gpt2", {}, "--layer '*=int4'"),
        ("dinov2", {}, "use the float model"),
    ],
)
def test_what_no_loader_reads_is_refused_with_advice(tmp_path, model_type, options, advice):
    source = source_of(model_type, tmp_path)
    outcome = source.outcome_of(**options)
    assert outcome.verdict == "refused"
    assert advice in outcome.detail
    assert not source.output.exists()


@pytest.mark.parametrize("scheme", ["int8", "fp8"])
def test_activations_are_quantized_token_by_token(tmp_path, scheme):
    source = source_of("llama", tmp_path)
    source.compress(scheme=scheme, activations=True)
    model, _ = source._load(source.output)
    model(torch.tensor([[1]]))
    layer = model.model.layers[0].mlp.down_proj
    x = (torch.randn(1, 2, tiny.WIDTH) * torch.tensor([[1], [1000]])).bfloat16()
    exact = x @ layer.weight.T
    error = ((layer(x) - exact).float().norm(dim=-1) / exact.float().norm(dim=-1))[0]
    assert ((error > 0.002) & (error < 0.06)).all()


@pytest.mark.parametrize("damage", [lambda scale: scale.flip(0), lambda scale: scale * 1.25])
def test_the_comparison_finds_a_wrong_scale(tmp_path, damage):
    source = source_of("llama", tmp_path)
    summary, path = source.compress(), source.output / "model.safetensors"
    tensors, name = load_file(path), "model.layers.1.mlp.up_proj.weight_scale"
    save_file(tensors | {name: damage(tensors[name])}, path, {"format": "pt"})
    with pytest.raises(AssertionError, match=r"up_proj\.weight differs"):
        source.compare(source.output, summary)


@pytest.mark.parametrize("model_type", sorted({"kimi_k25", *(c[0] for c in CASES.values())}))
def test_the_table_is_what_the_classes_say(model_type):
    known = dict(_families.table("transformers")[model_type])
    known.pop("cannot", None)
    assert facts_of(model_type, tiny.tiny_config(model_type)) == known
