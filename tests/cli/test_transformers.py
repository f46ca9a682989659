"""transformers loads each checkpoint, and finds exactly the weights that nbquant means."""

import json

import numpy as np
import pytest

import nbquant as nq
from nbquant.checkpoint import compress
from tests.cli.models import (
    LAYERS,
    LLAMA,
    llama_tensors,
    read_weights,
    weights,
    write_model,
)

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")

TOKENS = torch.tensor([[1, 2, 3]])


def load(folder, loader=transformers.AutoModelForCausalLM):
    """The model after its first call, which expands the weights."""
    model, info = loader.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"]
    assert not info["mismatched_keys"]
    with torch.no_grad():
        assert model(TOKENS)[0].isfinite().all()
    return model


def values(tensor):
    return tensor.detach().float().numpy()


def symmetric(format, **granularity):
    return nq.Scheme(format, "symmetric", scale_format="bfloat16", **granularity)


def affine(format, **granularity):
    return symmetric(format, **granularity).replace(mapping="affine")


CASES = [
    ("int8", {}, symmetric("int8", axis=0)),
    ("int8", {"asymmetric": True}, affine("int8", axis=0)),
    ("int8", {"group_size": 32}, symmetric("int8", block=32)),
    *((f"int{bits}", {}, symmetric(f"int{bits}", block=64)) for bits in (2, 4, 7)),
    ("int4", {"asymmetric": True}, affine("int4", block=64)),
    ("int3", {"asymmetric": True}, affine("int3", block=64)),
    ("int4", {"group_size": "channel"}, symmetric("int4", axis=0)),
    ("int4", {"clip_search": True}, symmetric("int4", block=64, clip_search=True)),
    ("fp8", {}, symmetric("float8_e4m3fn", axis=0)),
    ("fp8", {"group_size": 32}, symmetric("float8_e4m3fn", block=32)),
    ("mxfp8", {}, nq.MXFP8),
    ("mxfp4", {}, nq.MXFP4),
    ("nvfp4", {}, nq.NVFP4),
]


def assert_loads_as(scheme, tensors, out, dtype="bfloat16"):
    stored, loaded = read_weights(out), load(out).state_dict()
    for name, x in tensors.items():
        if name.removesuffix(".weight") in LAYERS:
            if scheme.tensor_scale:
                scheme = scheme.replace(tensor_scale=float(1 / stored[f"{name}_global_scale"][0]))
            x = nq.dequantize(*nq.quantize_dynamic(x, scheme), dtype)
        np.testing.assert_array_equal(values(loaded[name]), x.astype(dtype), err_msg=name)


@pytest.mark.parametrize(("name", "options", "scheme"), CASES, ids=repr)
def test_each_scheme(tmp_path, out, name, options, scheme):
    tensors = llama_tensors()
    tensors["model.layers.1.mlp.down_proj.weight"][:] = 0
    tensors["model.layers.1.mlp.up_proj.weight"][0] = 0
    summary = compress(write_model(tmp_path / "model", tensors), out, name, **options)
    assert summary.scheme == scheme
    assert_loads_as(scheme, tensors, out)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", ["int4", "fp8"])
def test_each_source_type_in_shards(tmp_path, out, name, dtype):
    tensors = llama_tensors(dtype)
    source = write_model(tmp_path / "model", tensors, shards=2, dtype=dtype)
    summary = compress(source, out, name, shard_size=20_000)
    assert_loads_as(summary.scheme, tensors, out, dtype)


@pytest.mark.parametrize(("name", "dtype"), [("mxfp8", "float32"), ("nvfp4", "float16")])
def test_block_floats_make_the_model_bfloat16(tmp_path, out, name, dtype):
    tensors = llama_tensors(dtype)
    with pytest.warns(UserWarning, match=f"instead of {dtype}"):
        summary = compress(write_model(tmp_path / "model", tensors, dtype=dtype), out, name)
    assert_loads_as(summary.scheme, tensors, out)


def test_scales_take_the_type_that_the_model_is_loaded_in(tmp_path, out):
    tensors = {name: x.astype(np.float32) for name, x in llama_tensors().items()}
    compress(write_model(tmp_path / "model", tensors, torch_dtype="bfloat16"), out)
    assert_loads_as(symmetric("int4", block=64), tensors, out)


def test_an_untied_head_is_compressed(tmp_path, out):
    head = weights((50, 64))
    tensors = llama_tensors() | {"lm_head.weight": head}
    compress(write_model(tmp_path / "model", tensors, tie_word_embeddings=False), out)
    expected = nq.fake_quantize_dynamic(head, symmetric("int4", block=64))
    np.testing.assert_array_equal(values(load(out).lm_head.weight), expected.astype(np.float32))


def tiny(model_type, folder, loader=transformers.AutoModelForCausalLM, **options):
    """Saves a seeded model of any architecture, and returns it."""
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 128}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
    torch.manual_seed(0)
    model = loader.from_config(transformers.AutoConfig.for_model(model_type, **sizes | options))
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("ignore", [(), "lm_head", "embed_out"])
def test_the_head_of_gpt_neox(tmp_path, out, ignore):
    head = values(tiny("gpt_neox", tmp_path / "model").get_output_embeddings().weight)
    summary = compress(tmp_path / "model", out, ignore=ignore)
    expected = head if ignore else nq.fake_quantize_dynamic(head, summary.scheme)
    np.testing.assert_array_equal(values(load(out).get_output_embeddings().weight), expected)


def test_a_tied_embed_out_is_kept(tmp_path, out):
    tensors = {"embed_out.weight": weights((50, 64)), "fc.weight": weights((4, 64))}
    summary = compress(write_model(tmp_path / "model", tensors), out)
    assert summary.kept == {"embed_out.weight": "head tied to the embedding"}


def test_a_mixture_of_experts(tmp_path, out):
    torch.manual_seed(0)
    sizes = {key: value for key, value in LLAMA.items() if type(value) is int}
    original = transformers.MixtralForCausalLM(
        transformers.MixtralConfig(num_local_experts=2, **sizes)
    )
    original.to(torch.bfloat16).save_pretrained(tmp_path / "model")
    summary = compress(tmp_path / "model", out, "int8")
    before, after = (model.model.layers[0].mlp for model in (original, load(out)))
    assert torch.equal(after.gate.weight, before.gate.weight)
    x = values(before.experts.down_proj).astype("bfloat16")
    expected = nq.fake_quantize_dynamic(x, summary.scheme)
    np.testing.assert_array_equal(values(after.experts.down_proj), expected)
    with pytest.warns(UserWarning, match="cannot read these experts"):
        compress(tmp_path / "model", tmp_path / "nvfp4", "nvfp4")


def test_a_model_whose_loader_drops_a_prefix_and_ties_another_head(tmp_path, out):
    sizes = {"hidden_size": 64, "intermediate_size": 100, "num_attention_heads": 2}
    torch.manual_seed(0)
    bert = transformers.BertForPreTraining(
        transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    )
    bert.save_pretrained(tmp_path / "model")
    summary = compress(tmp_path / "model", out)
    assert "100 columns" in summary.kept["bert.encoder.layer.0.output.dense.weight"]
    original = bert.bert.encoder.layer[0]
    for loader in (transformers.AutoModel, transformers.AutoModelForMaskedLM):
        layer = load(out, loader).base_model.encoder.layer[0]
        assert torch.equal(layer.output.dense.weight, original.output.dense.weight)
        x, y = (values(block.attention.output.dense.weight) for block in (original, layer))
        np.testing.assert_array_equal(y, nq.fake_quantize_dynamic(x, summary.scheme))


@pytest.mark.parametrize(
    ("model_type", "kind", "options"),
    [
        *((name, "ForCausalLM", {}) for name in ("falcon", "mamba", "gpt_bigcode", "rwkv")),
        ("modernbert", "ForMaskedLM", {}),
        ("t5", "ForSeq2SeqLM", {"d_ff": 64}),
        ("siglip_vision_model", "", {"image_size": 32}),
    ],
)
def test_models_that_read_their_weights_as_they_load(tmp_path, out, model_type, kind, options):
    loader = getattr(transformers, f"AutoModel{kind}")
    original = tiny(model_type, tmp_path / "model", loader, **options).state_dict()
    summary = compress(tmp_path / "model", out)
    loaded = loader.from_pretrained(out).state_dict()
    changed = [name for name in original if not torch.equal(original[name], loaded[name])]
    assert len(changed) == len(summary.snr_db)
    for name in changed:
        expected = nq.fake_quantize_dynamic(values(original[name]), summary.scheme)
        np.testing.assert_array_equal(values(loaded[name]), expected, err_msg=name)


@pytest.mark.parametrize(("name", "options", "scheme"), CASES, ids=repr)
def test_each_scheme_in_compressed_modules(tmp_path, out, name, options, scheme):
    """A user can still choose these, which hold the codes until the first call."""
    compress(write_model(tmp_path / "model", llama_tensors()), out, name, **options)
    config = json.loads((out / "config.json").read_bytes())
    assert config["quantization_config"].pop("dequantize")
    (out / "config.json").write_text(json.dumps(config))
    assert_loads_as(scheme, llama_tensors(), out)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_scales_beside_a_preset_are_bfloat16_as_the_model_then_is(tmp_path, out, dtype):
    tensors = llama_tensors(dtype)
    source = write_model(tmp_path / "model", tensors, dtype=dtype)
    with pytest.warns(UserWarning, match="only to bfloat16"):
        summary = compress(source, out, layer="down_proj=mxfp4")
    loaded = load(out).state_dict()
    for module, scheme in summary.schemes.items():
        name = f"{module}.weight"
        expected = nq.dequantize(*nq.quantize_dynamic(tensors[name], scheme), "bfloat16")
        np.testing.assert_array_equal(values(loaded[name]), expected, err_msg=name)
