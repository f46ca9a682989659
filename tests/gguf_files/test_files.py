"""What `compress` writes from a GGUF file, as gguf-py reads it and beside `llama-quantize`."""

import json
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest

import nbquant as nq
from nbquant.checkpoint import compress
from tests.gguf_files import llama_cpp
from tests.gguf_files.synthetic import (
    keys_in,
    model_tensors,
    random_importance,
    tensors_in,
    values_of,
    write_importance,
    write_model,
)


def types_in(path):
    return {name: tensor.tensor_type.name.lower() for name, tensor in tensors_in(path).items()}


@pytest.mark.parametrize(
    ("mix", "dtype"), [("q8_0", "f2"), ("q4_1", "f2"), ("f16", ml_dtypes.bfloat16), ("bf16", "f4")]
)
def test_without_a_search_the_bytes_are_llama_quantizes(mix, dtype, tmp_path, out):
    tensors = model_tensors(width=96, inner=160, experts=3, rows=3)
    tensors = {name: x.astype(dtype) if x.ndim > 1 else x for name, x in tensors.items()}
    source = write_model(tmp_path / "model.gguf", tensors, experts=3)
    llama_cpp.run("quantize", source, tmp_path / "theirs.gguf", mix, 1)
    compress(source, out, mix)
    assert out.read_bytes() == (tmp_path / "theirs.gguf").read_bytes()


@pytest.mark.parametrize("name", ["imatrix.gguf", "imatrix.dat"])
def test_each_expert_gets_its_importance(name, tmp_path, out, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tensors = model_tensors(experts=3)
    source = write_model(tmp_path / "model.gguf", tensors, experts=3)
    means = random_importance(tensors)
    write_importance(tmp_path / name, means)
    cli("compress", source, out, "-s", "Q4_K_M", "--imatrix", name)
    llama_cpp.run("quantize", "--imatrix", name, source, "theirs.gguf", "q4_k_m", 1)
    assert keys_in(out) == keys_in("theirs.gguf")
    assert types_in(out) == types_in("theirs.gguf")
    up = "blk.1.ffn_up_exps.weight"
    for data, x, mean in zip(tensors_in(out)[up].data, tensors[up], means[up], strict=True):
        assert (data == nq.encode(x, "q4_k", importance=mean)).all()
        assert (data != nq.encode(x, "q4_k")).any()


def test_an_expert_that_no_token_reached_has_equal_importance(source, tmp_path, out):
    tensors, name = model_tensors(), "blk.0.ffn_up.weight"
    imatrix = write_importance(tmp_path / "i.gguf", {name: random_importance(tensors)[name]}, 0)
    with pytest.warns(UserWarning, match="no importance for 11 of 12 layers"):
        compress(source, out, imatrix=imatrix)
    expected = nq.encode(tensors[name], "q4_k", importance=np.ones(256))
    assert (tensors_in(out)[name].data == expected).all()


@pytest.mark.parametrize(
    ("name", "norm", "tied"),
    [
        ("blk.1.attn_k", "blk.1.attn_norm", False),
        ("blk.0.ffn_up", "blk.0.ffn_norm", False),
        ("output", "output_norm", False),
        ("token_embd", "output_norm", True),
        ("token_embd", None, False),
        ("blk.1.attn_output", None, False),
        ("blk.0.ffn_down", None, False),
    ],
)
def test_without_a_file_importance_is_guessed_from_norms_and_peaks(name, norm, tied, tmp_path, out):
    tensors, rng = model_tensors(tied=tied, rows=8), np.random.default_rng(2)
    for vector in ("blk.0.ffn_norm.weight", "output_norm.bias"):
        tensors[vector] = rng.normal(0, 0.05, 256).astype("f4")
    compress(write_model(tmp_path / "model.gguf", tensors), out, layer={"*": "q4_k"})
    x = tensors[f"{name}.weight"]
    gains = [tensors[key].astype("f8") ** 2 for key in tensors if key.startswith(f"{norm}.")]
    terms = np.abs(x).max(0).astype("f8") ** 2, sum(gains) if norm else np.ones(256)
    expected = nq.encode(x, "q4_k", importance=sum(term / term.mean() for term in terms))
    assert (tensors_in(out)[f"{name}.weight"].data == expected).all()


def test_fallbacks_are_searched(tmp_path, out, cli):
    tensors, name = model_tensors(width=96, rows=64), "blk.0.attn_q.weight"
    printed = cli("compress", write_model(tmp_path / "model.gguf", tensors), out)
    x = tensors[name].astype("f4")
    rounded = gguf.dequantize(gguf.quantize(x, q5_0 := gguf.GGMLQuantizationType.Q5_0), q5_0)
    assert np.linalg.norm(values_of(tensors_in(out)[name]) - x) < np.linalg.norm(rounded - x)
    assert "q5_0 as a fallback" in printed


def test_the_summary_describes_the_file(source, out):
    calls = []
    summary = compress(source, out, progress=lambda *call: calls.append(call))
    before, after = tensors_in(source), tensors_in(out)
    for module, snr_db in summary.snr_db.items():
        x, y = (values_of(file[f"{module}.weight"]) for file in (before, after))
        assert snr_db == pytest.approx(10 * np.log10((x**2).sum() / ((x - y) ** 2).sum()), abs=0.01)
        assert snr_db > 20
        assert summary.schemes[module] == types_in(out)[f"{module}.weight"]
    assert (summary.scheme, len(summary.snr_db), len(summary.kept)) == ("q4_k_m", 14, 3)
    assert sum(part[2] for part in summary.parts.values()) == sum(t.n_bytes for t in after.values())
    assert calls[-1] == (sum(tensor.n_elements for tensor in before.values()),) * 2


def test_one_tensor_is_held_at_a_time(tmp_path, out):
    matrix = np.ones((4096, 1024), "f2")
    source = write_model(
        tmp_path / "model.gguf", {f"blk.{i}.ffn_up.weight": matrix for i in range(4)}
    )
    compress(source, out, "q8_0")  # Loads the kernels.
    tracemalloc.start()
    try:
        compress(source, out, "q8_0", force=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert matrix.nbytes < peak < 2 * matrix.nbytes


def test_an_architecture_that_llama_cpp_lacks(source, tmp_path, out):
    other = write_model(tmp_path / "other.gguf", model_tensors(), "homemade")
    assert compress(other, out, "f32").loads_in == ()
    assert compress(source, out, "f32", force=True).loads_in == ("llama.cpp",)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_parts_are_merged(small_first_shard, source, tmp_path, out):
    options = {"split_max_tensors": 5, "small_first_shard": small_first_shard}
    compress(write_model(tmp_path / "split.gguf", model_tensors(), **options), out, "q8_0")
    compress(source, tmp_path / "whole.gguf", "q8_0")
    assert out.read_bytes() == (tmp_path / "whole.gguf").read_bytes()


def test_every_kind_of_key_and_the_alignment_are_kept(tmp_path, out):
    def edit(writer):
        writer.add_custom_alignment(256)
        for kind in set(gguf.GGUFValueType) - {gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING}:
            writer.add_key_value(f"one.{kind.name}", 1, kind)
            writer.add_key_value(f"many.{kind.name}", [1, 0, 1], gguf.GGUFValueType.ARRAY, kind)

    tensors = model_tensors(width=96) | {"table.weight": np.arange(6, dtype="i4").reshape(2, 3)}
    source = write_model(tmp_path / "model.gguf", tensors, edit=edit)
    compress(source, out, "f32")
    before, after = keys_in(source), keys_in(out)
    assert [key for key in before if before[key] != after[key]] == ["GGUF.kv_count"]
    for name, tensor in tensors_in(out).items():
        assert (tensor.data == tensors[name]).all()


def test_options_override_the_mix(source, out, cli):
    options = ["--layer", "ffn_*=f32", "blk.1.ffn_up=q6_k", "down_proj=q8_0"]
    cli(
        "compress",
        source,
        out,
        "-s",
        "q8_0",
        "--embeddings",
        "q4_k",
        *options,
        "--ignore",
        "output",
    )
    assert "'down_proj' matches no tensor" in cli.stderr
    names = ("token_embd", "output", "blk.0.ffn_up", "blk.1.ffn_up", "blk.1.attn_output")
    types = [types_in(out)[f"{name}.weight"] for name in names]
    assert types == ["q4_k", "f16", "f32", "q6_k", "q8_0"]


@pytest.mark.parametrize("mix", ["f16", "q4_k_m", "tq2_0"])
def test_report_measures_what_a_file_decodes_to(mix, tmp_path, out, cli):
    source = write_model(tmp_path / "model.gguf", model_tensors(1, experts=3), experts=3)
    llama_cpp.run("quantize", source, out, mix, 1)
    rows = json.loads(cli("report", out, "-s", "q8_0,q6_k", "--json"))["tensors"]
    assert ("already quantized" in cli.stderr) == (mix != "f16")
    name = "blk.0.ffn_up_exps.weight"
    q8_0, q6_k = (row for row in rows if row["tensor"] == name)
    x, type = values_of(tensors_in(out)[name]), gguf.GGMLQuantizationType.Q8_0
    error = np.abs(gguf.dequantize(gguf.quantize(x, type), type) - x).max()
    assert (q8_0["max_error"], q6_k["bits_per_value"]) == (pytest.approx(error), 6.5625)
