"""`compress --size`: within the budget, loadable, as printed, and as good as it foresees."""

import re
import shlex
import warnings

import pytest

from nbquant.checkpoint import compress
from tests.running.models import load, save_model
from tests.running.test_blockwise import edit_tensors
from tests.running.test_calibration import (  # noqa: F401
    CALIBRATED,
    LENGTH,
    SAMPLES,
    _beside_a_text,
    calibration_of,
    kls,
    needs_loader,
)

TEXT_OPTIONS = "--calibration", "text.txt", "--samples", SAMPLES, "--sample-length", LENGTH
FRAGILE = "model.layers.1.mlp.down_proj"


@pytest.fixture
def model(tmp_path):
    """One layer writes far more into the residual stream than the others, with the same SNR."""
    folder = save_model(tmp_path / "model", dtype="bfloat16")

    def scale(tensors):
        for name in tensors:
            if name.endswith(("o_proj.weight", "down_proj.weight")) and FRAGILE not in name:
                tensors[name] = (tensors[name] / 30).astype(tensors[name].dtype)

    edit_tensors(folder, scale)
    return folder


def weights_of(path):
    return path.read_bytes() if path.is_file() else (path / "model.safetensors").read_bytes()


def kl_in_transformers(source, out):
    tokens = calibration_of(source).samples
    p, q = (load(folder)(tokens).logits.double().log_softmax(-1) for folder in (source, out))
    return float((p.exp() * (p - q)).sum(-1).mean())


@needs_loader
def test_bits_go_where_they_matter(model):
    uniform = compress(model, "uniform", "int5", **CALIBRATED)
    summary = compress(model, "sized", size=uniform.bytes_after, **CALIBRATED)
    assert 0.97 * uniform.bytes_after < summary.bytes_after <= uniform.bytes_after
    assert summary.loads_in == ("transformers", "vLLM")
    bits = {name: scheme.format.bits for name, scheme in summary.schemes.items()}
    assert bits[FRAGILE] >= 2 + max(bits[FRAGILE.replace("1", block)] for block in "02")
    found = kl_in_transformers(model, "sized")
    assert found < 0.4 * kl_in_transformers(model, "uniform")
    assert summary.expected_kl == pytest.approx(found, rel=0.35)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_gguf_foresees_its_kl_and_beats_a_mix(model_type, tmp_path):
    pytest.importorskip("gguf")
    folder = save_model(tmp_path / "model", model_type, hidden_size=256, num_hidden_layers=1)
    mix = compress(folder, "mix.gguf", "q5_k_m", **CALIBRATED)
    summary = compress(folder, "sized.gguf", size=mix.bytes_after, **CALIBRATED)
    assert 0.97 * mix.bytes_after < summary.bytes_after <= mix.bytes_after
    ours, theirs = kls(folder, "sized.gguf", "mix.gguf")
    assert ours < theirs
    assert summary.expected_kl == pytest.approx(ours, rel=0.5)


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("", "--size 190kB"),
        ("", "--size 260kB --asymmetric --group-size 32 --ignore layers.0 --layer lm_head=fp8"),
        (".gguf", "--size 175kB --embeddings q8_0 --layer blk.2.attn_q=f16 --ignore blk.0.ffn_up"),
    ],
)
def test_the_printed_options_give_the_same_file(cli, model, suffix, options, tmp_path):
    printed = cli("compress", model, f"sized{suffix}", *TEXT_OPTIONS, *options.split())
    arguments = shlex.split(re.search(r"--size:\n(.*?)\n\n", printed, re.S)[1].replace("\\\n", ""))
    assert any(argument.startswith("re:") for argument in arguments)
    cli("compress", model, f"again{suffix}", *TEXT_OPTIONS, *arguments)
    assert cli.stderr == ""
    assert weights_of(tmp_path / f"again{suffix}") == weights_of(tmp_path / f"sized{suffix}")


def test_the_users_options_prevail(model):
    options = {"layer": {FRAGILE: "int2"}, "ignore": "layers.2", "group_size": 32}
    summary = compress(model, "out", size=230_000, asymmetric=True, **options, **CALIBRATED)
    assert summary.schemes[FRAGILE].format.bits == 2
    assert not [name for name in summary.schemes if "layers.2" in name]
    assert {(s.block, s.mapping) for s in summary.schemes.values()} == {(32, "affine")}
    pytest.importorskip("gguf")
    options = {"layer": "blk.1.ffn_down=q4_0", "embeddings": "f16"}
    summary = compress(model, "out.gguf", size=10**6, **options, **CALIBRATED)
    assert summary.schemes.pop("blk.1.ffn_down") == "q4_0"
    assert summary.schemes.pop("token_embd") == "f16"
    assert set(summary.schemes.values()) == {"q8_0"}


def test_an_embedding_that_must_be_like_the_layers(model):
    summary = compress(model, "out", size=10**6, embeddings="int4", group_size=32, **CALIBRATED)
    assert {(s.format.bits, s.block) for s in summary.schemes.values()} == {(4, 32)}


def test_what_the_text_does_not_reach_is_not_given_up(model):
    extra = {
        "mtp.layers.0.mlp.up_proj.weight": "model.layers.0.mlp.up_proj.weight",
        "mtp.layers.0.mlp.down_proj.weight": f"{FRAGILE}.weight",
    }
    edit_tensors(model, lambda t: t.update({new: t[old] for new, old in extra.items()}))
    uniform = compress(model, "uniform", "int6")
    with pytest.warns(UserWarning, match="no token of the text reached 2 of the matrices"):
        summary = compress(model, "out", size=uniform.bytes_after, **CALIBRATED)
    assert all(summary.schemes[name.removesuffix(".weight")].format.bits >= 4 for name in extra)
    assert summary.advice is None


def test_conv1d_is_sized_only_for_gguf(tmp_path):
    with pytest.raises(ValueError, match=r"no layer that --size can .* or write a \.gguf file"):
        compress(save_model(tmp_path / "model", "gpt2"), "out", size=10**6, **CALIBRATED)


def test_a_size_that_ruins_the_model_is_pointed_out(tmp_path):
    folder = save_model(tmp_path / "model", dtype="bfloat16")
    edit_tensors(folder, lambda t: t.update({"model.norm.weight": t["model.norm.weight"] * 8}))
    smallest = compress(folder, "int2", "int2", embeddings="int2").bytes_after
    summary = compress(folder, "out", size=int(1.1 * smallest), **CALIBRATED)
    assert "give a larger --size" in summary.advice
    assert kls(folder, "out")[0] > 1


@pytest.mark.parametrize("out", ["out", "out.gguf"])
def test_the_smallest_size_is_named_and_can_be_had(cli, model, out, tmp_path):
    error = cli.fails("compress", model, out, *TEXT_OPTIONS, "--size", "10kB")
    smallest = float(re.search(r"smallest size .* is ([0-9.]+)kB", error)[1])
    cli.fails("compress", model, out, *TEXT_OPTIONS, "--size", f"{smallest - 0.1:.1f}kB")
    cli("compress", model, out, *TEXT_OPTIONS, "--size", f"{smallest}kB")
    assert 0.9 * smallest < len(weights_of(tmp_path / out)) / 1000 <= smallest


@needs_loader
@pytest.mark.parametrize(
    "model_type", ["gemma2", "qwen3_moe", "deepseek_v3", "gpt_neox", "opt", "falcon", "phi3"]
)
def test_it_fits_and_loads_in_transformers(model_type, tmp_path):
    folder = save_model(tmp_path / "model", model_type, num_hidden_layers=2)
    with warnings.catch_warnings(action="ignore"):
        plain = compress(folder, "plain", "int5", shard_size=20_000)
        budget = plain.bytes_after
        summary = compress(folder, "out", size=budget, shard_size=20_000, **CALIBRATED)
    assert summary.bytes_after == sum(f.stat().st_size for f in tmp_path.glob("out/*.safetensors"))
    assert summary.bytes_after <= budget
    assert kl_in_transformers(folder, "out") < kl_in_transformers(folder, "plain")


def test_only_a_tied_embedding_costs_a_runtime(tmp_path):
    folder = save_model(tmp_path / "model", tie_word_embeddings=True)
    with pytest.warns(UserWarning, match="For vLLM, add --ignore model.embed_tokens"):
        summary = compress(folder, "small", size=150_000, **CALIBRATED)
    assert summary.loads_in == ("transformers",)
    summary = compress(folder, "out", size=270_000, ignore="model.embed_tokens", **CALIBRATED)
    assert summary.loads_in == ("transformers", "vLLM")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ("--size 1MB", "--size needs a text to run the model on"),
        ("--size 1MB --calibration text.txt --scheme int4", "--size chooses the schemes"),
        ("--size 1MB --calibration text.txt --activations", "leave out --activations"),
        ("--size 0 --calibration text.txt", "size must be"),
    ],
)
def test_options_that_do_not_go_with_it(cli, model, options, error):
    assert error in cli.fails("compress", model, "out", *options.split())
