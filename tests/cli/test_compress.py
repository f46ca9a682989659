"""What `compress` writes. test_transformers.py has the format's owner read it."""

import json
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import nbquant as nq
from nbquant.checkpoint import _storage, compress
from tests.cli.models import (
    LAYERS,
    LLAMA,
    llama_tensors,
    read_index,
    read_quantization,
    read_weights,
    snr_db,
    weights,
    write_model,
)

Q_PROJ = "model.layers.0.self_attn.q_proj"


def model_of(tmp_path, shapes, **config):
    tensors = {name: weights(shape) for name, shape in shapes.items()}
    return write_model(tmp_path / "custom", tensors, **config)


def signed_fields(words, bits, count):
    """The oracle: reads each row as one little-endian number."""
    rows = [int.from_bytes(row.tobytes(), "little") for row in words]
    fields = [[row >> bits * i & (1 << bits) - 1 for i in range(count)] for row in rows]
    return np.array(fields) - (1 << bits - 1)


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_codes_follow_from_the_stored_scales(tmp_path, out, monkeypatch, bits):
    monkeypatch.setattr(_storage, "_SLAB", 1)
    x = weights((70, 40))
    source = write_model(tmp_path / "model", {"fc.weight": x})
    summary = compress(source, out, f"int{bits}", group_size=20, asymmetric=True)
    stored = read_weights(out)
    assert stored["fc.weight_shape"].tolist() == [70, 40]
    assert stored["fc.weight_scale"].dtype == x.dtype
    assert stored["fc.weight_packed"].shape == (70, -(-40 * bits // 32))
    assert stored["fc.weight_zero_point"].shape == (-(-70 * bits // 32), 2)
    codes = signed_fields(stored["fc.weight_packed"], bits, 40)
    zero = signed_fields(stored["fc.weight_zero_point"].T, bits, 70).T.repeat(20, 1)
    scale, top = stored["fc.weight_scale"].astype(np.float32).repeat(20, 1), 2 ** (bits - 1)
    expected = np.clip(np.rint(x.astype(np.float32) / scale) + zero, -top, top - 1)
    np.testing.assert_array_equal(codes, expected)
    assert summary.snr_db == {"fc": pytest.approx(snr_db(x, (codes - zero) * scale))}
    assert summary.snr_db["fc"] > 5 * bits


def test_everything_else_is_carried_over(model, out):
    (model / "1_Pooling").mkdir()
    wanted = ["LICENSE", "merges.txt", "chat_template.jinja", "1_Pooling/config.json"]
    wanted += ["tokenizer.model.v3", "vocab.bpe", "spiece.vocab", "prophetnet.tokenizer"]
    wanted += ["licence", "license.rst", "MODEL_LICENSE", "Notice", "COPYING", "README.MD"]
    for name in (*wanted, "pytorch_model.bin", "pytorch_model.bin.index.json", ".secret.json"):
        (model / name).write_text(name)
    summary, stored = compress(model, out), read_weights(out)
    files = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    assert files == {*wanted, "config.json", "tokenizer.json", "model.safetensors"}
    assert len({(out / name).stat().st_mode for name in files}) == 1
    for name in (*wanted, "tokenizer.json"):
        assert (out / name).read_bytes() == (model / name).read_bytes()
    assert json.loads((out / "config.json").read_bytes()).items() > LLAMA.items()
    assert summary.snr_db.keys() == LAYERS.keys()
    assert len(summary.kept) == 6
    for name in summary.kept:
        assert stored[name].tobytes() == llama_tensors()[name].tobytes()
    sizes = [(folder / "model.safetensors").stat().st_size for folder in (model, out)]
    assert [summary.bytes_before, summary.bytes_after] == sizes


def test_sharding_changes_no_tensor(cli, model, sharded, tmp_path, out):
    cli("compress", model / "model.safetensors", tmp_path / "whole", "-s", "nvfp4")
    cli("compress", sharded, out, "-s", "nvfp4", "--shard-size", "12kB")
    whole, parts, index = read_weights(tmp_path / "whole"), read_weights(out), read_index(out)
    assert {n: a.tobytes() for n, a in parts.items()} == {n: a.tobytes() for n, a in whole.items()}
    assert index["weight_map"].keys() == whole.keys()
    sizes = dict.fromkeys((path.name for path in out.glob("*.safetensors")), 0)
    for name, shard in index["weight_map"].items():
        sizes[shard] += whole[name].nbytes
    assert 0 < min(sizes.values()) <= max(sizes.values()) <= 12_000
    assert index["metadata"]["total_size"] == sum(sizes.values())


@pytest.mark.parametrize(
    ("widths", "group_size", "misfits"),
    [((256, 128), 128, 0), ((576, 1536), 64, 0), ((96, 128), 32, 0), ((128, 100), 128, 1)],
)
def test_the_default_group_size(tmp_path, out, widths, group_size, misfits):
    shapes = {f"fc{width}.weight": (4, width) for width in widths} | {"wte.weight": (4, 32)}
    summary = compress(model_of(tmp_path, shapes), out)
    config = read_quantization(out)
    assert config["config_groups"]["group_0"]["weights"]["group_size"] == group_size
    assert len(summary.snr_db) == 2 - misfits
    if misfits:
        assert summary.kept["fc100.weight"] == "100 columns do not divide into groups of 128"
        assert "fc100" in config["ignore"]


def test_what_is_kept_and_why(tmp_path, out):
    matrix = (4, 32)
    kept = {
        "wte.weight": (matrix, "embedding"),
        "codec.embed_tokens.3.weight": (matrix, "embedding"),
        "attention.relative_attention_bias.weight": (matrix, "embedding"),
        "ln_f.weight": (32, "norm"),
        "attention.q_norm.weight": (matrix, "norm"),
        "fc.bias": (4, "bias"),
        "lm_head.weight": (matrix, "tied"),
        "stem.weight": ((4, 32, 3), "convolution"),
        "h.0.attn.c_attn.weight": (matrix, "Conv1D"),
        "h.0.mlp.gate.weight": (matrix, "router"),
        "mixer.A_log": (matrix, "not the weight of a Linear"),
    }
    shapes = {name: shape for name, (shape, _) in kept.items()} | {"fc.weight": matrix}
    summary = compress(model_of(tmp_path, shapes, model_type="gpt2"), out)
    assert summary.kept.keys() == kept.keys()
    for name, (_, reason) in kept.items():
        assert reason in summary.kept[name]


@pytest.mark.parametrize(
    ("pattern", "count"),
    [("down_proj", 2), ("layers.1", 7), ("*.mlp.*", 6), (r"re:.*\.[qk]_proj$", 4), ("lm_head", 0)],
)
def test_ignore(cli, model, out, pattern, count):
    cli("compress", model, out, "--ignore", pattern)
    ignored = {layer for layer in LAYERS if f"{layer}.weight" in read_weights(out)}
    assert len(ignored) == count
    entries = read_quantization(out)["ignore"]
    assert ignored == LAYERS.keys() & set(entries)
    regexes = [entry[3:] for entry in entries if entry.startswith("re:")]
    assert ignored == {layer for layer in LAYERS if any(re.match(r, layer) for r in regexes)}
    assert cli.stderr == ""


def test_a_pattern_that_matches_nothing_is_pointed_out(cli, model, out):
    cli("compress", model, out, "--ignore", "proj")
    assert cli.stderr == "nbquant: warning: the pattern 'proj' matches no tensor\n"


def test_paths_that_follow_the_patterns_are_pointed_out(cli, capsys, model, out):
    with pytest.raises(SystemExit, match="2"):
        cli("compress", "--ignore", "o_proj", model, out)
    assert "put SOURCE and OUT before --ignore" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        cli("compress", model)
    assert capsys.readouterr().err.endswith("required: OUT\n")
    assert "10 layers" in cli("compress", "--ignore", "o_proj", "q_proj", "--", model, out)


def test_fused_layers_share_a_global_scale(model, out):
    compress(model, out, "nvfp4")
    stored, source = read_weights(out), llama_tensors()
    attention = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
    for roles in (attention, ["mlp.gate_proj", "mlp.up_proj"], ["mlp.down_proj"]):
        for block in range(2):
            layers = [f"model.layers.{block}.{role}.weight" for role in roles]
            (shared,) = {stored[f"{layer}_global_scale"].item() for layer in layers}
            largest = max(float(abs(source[layer]).max()) for layer in layers)
            assert shared == pytest.approx(2688 / largest, rel=1e-5)


def test_dividing_by_the_global_scale_is_multiplying_by_its_reciprocal():
    block_scales = np.arange(1, 127, dtype=np.uint8).view(nq.float8_e4m3fn.dtype).astype(np.float32)
    for largest in (0.0, 1e-45, 3.4e38, *np.random.default_rng(0).lognormal(0, 5, 300).tolist()):
        divisor = _storage.global_scale(largest)
        np.testing.assert_array_equal(block_scales / divisor, block_scales * (1 / divisor))
        assert (
            divisor == pytest.approx(2688 / largest, rel=1e-3) if largest > 1e-20 else divisor > 0
        )


@pytest.mark.parametrize("scheme", ["int4", "nvfp4"])
def test_the_search_improves_every_layer(model, tmp_path, scheme):
    plain = compress(model, tmp_path / "plain", scheme).snr_db
    searched = compress(model, tmp_path / "searched", scheme, clip_search=True).snr_db
    assert all(searched[layer] > plain[layer] for layer in LAYERS)


def test_the_summary(cli, tmp_path, out):
    tensors = llama_tensors()
    tensors[f"{Q_PROJ}.weight"][:, ::64] = 2
    lines = cli("compress", write_model(tmp_path / "model", tensors), out).splitlines()
    before, after = (
        (tmp_path / name / "model.safetensors").stat().st_size for name in ("model", out)
    )
    assert lines[0] == f"Compressed 14 layers (int4, groups of 64) into {out}"
    assert lines[1].startswith(f"{before / 1e3:.1f} kB -> {after / 1e3:.1f} kB")
    assert lines[4].split()[0] == Q_PROJ
    values = sum(x.size for x in tensors.values())
    assert f", {8 * after / values:.2f} bits per weight" in lines[1]
    assert [" ".join(line.split()) for line in lines[10:]] == [
        "Compressed: tensors size share bits/weight",
        "int4, groups of 64 14 50.3 kB 87.7% 4.27",
        "Left as they are:",
        "embedding 1 6.4 kB 11.2% 16.00 model.embed_tokens.weight",
        "norm 5 0.6 kB 1.1% 16.00 model.layers.*.input_layernorm.weight, ...",
        "",
        "Loads in transformers and vLLM.",
    ]


def test_progress_counts_every_value(model, out):
    calls, total = [], sum(array.size for array in llama_tensors().values())
    compress(model, out, progress=lambda *call: calls.append(call))
    assert (calls[0], calls[-1]) == ((0, total), (total, total))
    assert calls == sorted(set(calls))


def test_memory_holds_one_tensor_and_one_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(_storage, "_SLAB", 1 << 14)
    x, shard = weights((2048, 256)), 1 << 20
    source = write_model(tmp_path / "model", {f"fc.{i}.weight": x for i in range(24)})
    compress(source, tmp_path / "compiles the kernels")
    tracemalloc.start()
    try:
        compress(source, tmp_path / "out", shard_size=shard)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert shard < peak < shard + 2 * x.nbytes


def test_no_framework_or_extra_is_imported(model, out, child_environment):
    script = (
        "import sys; from nbquant._cli import main; assert main(sys.argv[1:]) == 0\n"
        "loaded = {'torch', 'rich', 'matplotlib', 'huggingface_hub'} & {*sys.modules}\n"
        "assert not loaded, loaded"
    )
    command = [sys.executable, "-c", script, "compress", model, out]
    subprocess.run(command, env=child_environment, check=True)
