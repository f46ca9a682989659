"""llama.cpp computes the logits that transformers does, for a tiny model of each family."""

import json
import warnings

import numpy as np
import pytest

from nbquant.checkpoint import compress
from nbquant.checkpoint._gguf.importance import Importance
from tests.gguf_files import llama_cpp
from tests.gguf_files.folders import ROWS, TEXT, write_byte_level

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": ROWS}
SIZES |= {"max_position_embeddings": 256, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {"intermediate_size": 96, "num_key_value_heads": 2, "rms_norm_eps": 1e-2}
LONGER = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **LONGER}
MODELS = {
    "llama": ("llama", {}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA_3}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": None}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "yarn": ("qwen2", {"rope_parameters": LONGER | {"rope_type": "yarn", "factor": 3.0}}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gpt2": ("gpt2", {"n_inner": 96, "layer_norm_epsilon": 1e-2}),
}


def save_model(name, folder):
    """Its weights are large enough for attention to matter, and exact in both 16-bit types."""
    family, options = MODELS[name]
    options = SIZES | ({} if family == "gpt2" else DECODER) | options
    config = transformers.AutoConfig.for_model(family, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.named_parameters():
        tensor.normal_(float(tensor.ndim == 1 and "weight" in key), 0.15, generator=generator)
        tensor.mul_(256).round_().div_(256).copy_(tensor.bfloat16())
    model.save_pretrained(folder)
    write_byte_level(folder)
    return model


def relative_error(model, path):
    """Of the logits that follow `TEXT`."""
    options = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "--no-escape", "--save-logits"]
    llama_cpp.run("debug", "-m", path, "-p", TEXT, *options, "--logits-output-dir", path.parent)
    tokens = np.fromfile(path.with_name(f"llamacpp-{path.stem}-tokens.bin"), np.int32)
    logits = np.fromfile(path.with_name(f"llamacpp-{path.stem}.bin"), np.float32)
    expected = model(torch.tensor(tokens[None]).long()).logits[0, -1].numpy()
    assert len(tokens) > 64
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", MODELS)
def test_logits(name, tmp_path, out):
    model = save_model(name, tmp_path / "model")
    compress(tmp_path / "model", out, "f32")
    # ggml looks GELU up in a table of float16.
    assert relative_error(model, out) < (2e-3 if name == "gpt2" else 1e-4)


def test_a_tied_embedding_that_is_saved_as_the_head(tmp_path, out):
    model = save_model("qwen2", folder := tmp_path / "model")
    pytest.importorskip("safetensors.torch").save_model(model, folder / "model.safetensors")
    compress(folder, out, "f32")
    assert relative_error(model, out) < 1e-4


@pytest.mark.parametrize(("mix", "bound"), [("f16", 0.005), ("bf16", 0.03), ("q8_0", 0.08)])
def test_narrower_types_from_shards_of_bfloat16(mix, bound, tmp_path, out):
    model = save_model("qwen3", tmp_path / "float32")
    narrow = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "float32", dtype="bfloat16"
    )
    narrow.save_pretrained(tmp_path / "model", max_shard_size="100KB")
    write_byte_level(tmp_path / "model")
    compress(tmp_path / "model", out, mix)
    assert relative_error(model, out) < bound


@pytest.mark.parametrize("format", ["gguf", "dat"])
def test_what_llama_imatrix_writes_is_the_mean_square_of_inputs(format, tmp_path, out):
    model, imatrix = save_model("llama", tmp_path / "model"), tmp_path / f"imatrix.{format}"
    compress(tmp_path / "model", out, "f32")
    options = ["-c", 32, "-b", 32, "--chunks", 2, "-t", 1, "--no-escape", "--output-format", format]
    llama_cpp.run("imatrix", "-m", out, "-p", TEXT, "-o", imatrix, *options)
    tokens = torch.tensor(write_byte_level(tmp_path).encode(TEXT).ids[:64])
    inputs = model.model.layers[0].input_layernorm(model.model.embed_tokens(tokens))
    found = Importance.read(imatrix).entries["blk.0.attn_q.weight"]
    np.testing.assert_allclose(found, inputs.square().mean(0), rtol=1e-4)
    with warnings.catch_warnings(action="error", category=UserWarning):
        compress(tmp_path / "model", out, "q8_0", imatrix=imatrix, force=True)


def test_the_config_of_transformers_4_gives_the_same_file(tmp_path, out):
    save_model("llama3", folder := tmp_path / "model")
    compress(folder, tmp_path / "new.gguf", "f16")
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    (folder / "config.json").write_text(json.dumps(config))
    compress(folder, out, "f16")
    assert out.read_bytes() == (tmp_path / "new.gguf").read_bytes()
