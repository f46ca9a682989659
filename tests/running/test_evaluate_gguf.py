"""`evaluate` undoes the conversion to GGUF, and finds what `llama-perplexity` does."""

import re

import numpy as np
import pytest

from nbquant.checkpoint import compress, evaluate
from nbquant.checkpoint._comparing.comparison import Comparison
from nbquant.checkpoint._text import Text
from tests.gguf_files import llama_cpp
from tests.gguf_files.folders import edit_json
from tests.running.models import save_model, write_text
from tests.running.test_blockwise import edit_tensors

gguf = pytest.importorskip("gguf")

LONGER = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **LONGER}
YARN = {"rope_type": "yarn", **LONGER}
TIED = {"tie_word_embeddings": True}


@pytest.fixture(autouse=True)
def _beside_a_text(tmp_path, monkeypatch):
    monkeypatch.chdir(write_text(tmp_path / "text.txt").parent)


def score_of(source, path, length=16):
    return evaluate(source, path, text="text.txt", samples=2, sample_length=length).quantized[0]


def perplexity_log(last_line, *arguments):
    """On a busy machine, the program can exit before its logging thread has printed everything."""
    for _ in range(20):
        done = llama_cpp.run("perplexity", *arguments)
        if last_line in (log := done.stdout + done.stderr):
            return log
    pytest.fail(f"llama-perplexity does not print {last_line!r}: {log[-2000:]}")


def rewrite(path, out, edit):
    """With gguf-py. `edit` changes the tensors, by their names."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(out, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.", "tokenizer.")):
            writer.add_key_value(key, field.contents(), field.types[0])
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    edit(tensors)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"attention_bias": True, "rope_parameters": LLAMA_3}),
        ("mistral", {"head_dim": 32}),
        ("qwen2", TIED | {"rope_parameters": YARN}),
        ("qwen3", {}),
        ("gpt2", {}),
    ],
)
def test_a_file_of_float32_is_the_source(model_type, settings, tmp_path):
    compress(save_model(tmp_path / "model", model_type, **settings), "out.gguf", "f32")
    assert score_of("model", "out.gguf").kl == 0


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_against_llama_perplexity(model_type, tmp_path):
    save_model(tmp_path / "model", model_type, adds_bos=model_type == "llama")
    compress("model", "f32.gguf", "f32")
    llama_cpp.run("quantize", "f32.gguf", "q4.gguf", "q4_0", 1)
    options = ["-c", 64, "-b", 64, "--chunks", 4, "-t", 1, "--kl-divergence-base", "logits"]
    options += ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-escape"]
    log = perplexity_log("estimate: PPL", "-m", "f32.gguf", "-f", "text.txt", *options)
    log += perplexity_log("Same top p:", "-m", "q4.gguf", "--kl-divergence", *options)

    def figure(name):
        return float(re.search(rf"{name} *[:=] +([0-9.]+)", log)[1])

    comparison = Comparison("model", ["q4.gguf"], None, Text.checked("", "text.txt", 4, 64), 4)
    (_, source), (_, quantized) = comparison.run(lambda done, total: None)
    scored = np.s_[:, 32:]
    assert np.exp(source.loss[scored].mean()) == pytest.approx(figure("estimate: PPL"), rel=1e-3)
    # Without BLAS, llama.cpp also rounds the input of each quantized matrix to 8 bits.
    assert np.exp(quantized.loss[scored].mean()) == pytest.approx(
        figure(r"Mean PPL\(Q\)"), rel=0.01
    )
    assert quantized.kl[scored].mean() == pytest.approx(figure("Mean +KLD"), rel=0.03)
    assert 100 * quantized.agrees[scored].mean() == pytest.approx(figure("Same top p"), abs=5)


def test_a_head_of_its_own_in_a_tied_model(tmp_path):
    compress(save_model(tmp_path / "model", **TIED), "tied.gguf", "f32")
    rewrite(
        "tied.gguf", "a.gguf", lambda t: t.update({"output.weight": t["token_embd.weight"] / 2})
    )
    rewrite(
        "tied.gguf",
        "b.gguf",
        lambda t: t.update({"output_norm.weight": t["output_norm.weight"] / 2}),
    )
    assert score_of("model", "a.gguf").kl == score_of("model", "b.gguf").kl > 0


def test_a_tied_embedding_that_is_saved_as_the_head(tmp_path):
    save_model(tmp_path / "model", **TIED)
    embedding = "model.embed_tokens.weight"
    edit_tensors(tmp_path / "model", lambda t: t.update({"lm_head.weight": t.pop(embedding)}))
    compress("model", "out.gguf", "f32")
    assert score_of("model", "out.gguf").kl == 0


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("qwen3", {}, "its architecture is 'qwen3', not 'llama'"),
        ("llama", {"num_hidden_layers": 2}, "llama.block_count is 2, and the source's is 3"),
        ("llama", {"rms_norm_eps": 1e-5}, "epsilon is 1e-05, and the source's is 1e-06"),
        ("llama", {"rope_parameters": {"rope_theta": 500.0}}, "freq_base is 500.0"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "factor is 2.0"),
        ("llama", {"rope_parameters": LLAMA_3 | {"rope_theta": 1e4}}, "the tensor rope_freqs"),
        ("llama", {"mlp_bias": True}, "it has the tensor blk.0.ffn_down.bias"),
        ("llama", TIED, "it lacks the tensor output.weight"),
        ("llama", {"vocab_size": 704}, r"has the shape \(704, 64\)"),
    ],
)
def test_another_model_is_refused(model_type, settings, message, tmp_path):
    compress(save_model(tmp_path / "other", model_type, **settings), "out.gguf", "f16")
    with pytest.raises(ValueError, match=f"out.gguf cannot be compared with .*{message}"):
        score_of(save_model(tmp_path / "model"), "out.gguf")


def test_what_llama_cpp_would_compute_otherwise(tmp_path):
    compress(save_model(tmp_path / "model", "mistral"), "out.gguf", "f32")
    edit_json(tmp_path / "model" / "config.json", sliding_window=16)
    assert score_of("model", "out.gguf", 16).kl == 0
    with pytest.raises(ValueError, match="sliding window: give a --sample-length of 16 or less"):
        score_of("model", "out.gguf", 17)
    with pytest.raises(ValueError, match=r"only for models that convert: .*'phi3' is none of .*2$"):
        score_of(save_model(tmp_path / "phi", "phi3"), "out.gguf")
