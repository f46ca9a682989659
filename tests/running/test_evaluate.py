"""`evaluate` finds what transformers does when it loads each checkpoint itself."""

import json
import math
import shutil
import statistics
from xml.etree import ElementTree

import numpy as np
import pytest
import tokenizers
import torch

from nbquant.checkpoint import compress, evaluate
from tests.gguf_files.folders import edit_json
from tests.running.models import TEXT, load, save_model, write_text
from tests.running.test_blockwise import edit_tensors

FEW = ("--samples", 3, "--sample-length", 16)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    compress(save_model(folder / "source"), folder / "int4", "int4")
    compress(folder / "source", folder / "w8a8", "int8", activations=True)
    write_text(folder / "text.txt")
    return folder


@pytest.fixture(autouse=True)
def _among_the_files(files, monkeypatch):
    monkeypatch.chdir(files)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree("int4", tmp_path / "copy")


def score_of(quantized, source="source"):
    return evaluate(source, quantized, text="text.txt", samples=2, sample_length=16).quantized[0]


@pytest.mark.parametrize(
    ("model_type", "settings", "options"),
    [
        ("llama", {}, {"asymmetric": True}),
        ("llama", {"tie_word_embeddings": True}, {"embeddings": "int8"}),
        ("mixtral", {}, {}),
    ],
)
def test_against_transformers(model_type, settings, options, tmp_path):
    pytest.importorskip("compressed_tensors")
    source, out, length = tmp_path / "source", tmp_path / "out", 300
    save_model(source, model_type, max_position_embeddings=512, **settings)
    summary = compress(source, out, **options)
    result = evaluate(source, [out], text="text.txt", samples=3, sample_length=length)

    ids = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).encode(TEXT).ids
    tokens = torch.tensor(ids[: 3 * length]).view(3, length)
    with torch.no_grad():
        original, quantized = (load(folder)(tokens, labels=tokens) for folder in (source, out))
    p, q = (torch.distributions.Categorical(logits=o.logits[:, :-1]) for o in (original, quantized))
    means = torch.distributions.kl_divergence(p, q).mean(1).tolist()
    (score,) = result.quantized
    assert score.kl == pytest.approx(statistics.mean(means), rel=1e-4)
    assert score.kl_standard_error == pytest.approx(statistics.stdev(means) / 3**0.5, rel=1e-2)
    assert score.perplexity == pytest.approx(math.exp(quantized.loss), rel=1e-4)
    assert score.top_token_agreement == pytest.approx((p.mode == q.mode).numpy().mean(), abs=2e-3)
    assert (score.bytes, score.bits_per_weight) == (summary.bytes_after, summary.bits_per_weight)
    assert result.source.perplexity == pytest.approx(math.exp(original.loss), rel=1e-4)
    assert (result.source.kl, result.source.top_token_agreement) == (0, 1)
    assert (result.source.bytes, result.positions) == (summary.bytes_before, p.mode.numel())


def test_the_table_the_json_and_the_function_agree(cli):
    arguments = "evaluate", "source", "int4", "--text", "text.txt", *FEW
    table, content = cli(*arguments).splitlines(), json.loads(cli(*arguments, "--json"))
    steps = []
    options = {"samples": 3, "sample_length": 16, "progress": lambda *step: steps.append(step)}
    (score,) = evaluate("source", "int4", text="text.txt", **options).quantized
    assert cli.stderr == ""
    assert content["quantized"] == [vars(score) | {"not_simulated": []}]
    assert (content["source"]["kl"], content["positions"]) == (0, 45)
    assert table[1].startswith("source ")
    name, _, _, *figures, share = table[2].split()
    expected = score.bits_per_weight, score.perplexity, score.kl, score.kl_standard_error
    assert (name, share) == ("int4", f"{score.top_token_agreement:.1%}")
    assert list(map(float, figures)) == pytest.approx(expected, rel=0.03)
    assert steps == [(done, len(steps) - 1) for done in range(len(steps))]


def test_one_sample_has_no_standard_error(cli):
    text = cli("evaluate", "source", "int4", "--text", "text.txt", "--samples", 1, "--json")
    assert json.loads(text)["quantized"][0]["kl_standard_error"] is None


@pytest.mark.filterwarnings("default")
def test_quantized_activations_are_flagged(cli, copy):
    settings = json.loads((copy / "config.json").read_text())["quantization_config"]
    edit_json(copy / "config.json", quantization_config=settings | {"kv_cache_scheme": {"a": 8}})
    rows = cli("evaluate", "source", "int4", "w8a8", copy, "--text", "text.txt", *FEW).splitlines()
    assert "weights alone" not in rows[2]
    assert rows[3].endswith("weights alone: activations not simulated")
    assert rows[4].endswith("weights alone: KV cache not simulated")
    assert "warning: w8a8 is scored on its weights alone" in cli.stderr


def test_outputs_that_are_not_finite(copy, tmp_path):
    source = shutil.copytree("source", tmp_path / "source")
    for folder in source, copy:
        edit_tensors(folder, lambda t: t.update({"model.norm.weight": np.full(64, np.inf, "f4")}))
    with pytest.warns(UserWarning, match="copy are not finite"):
        score = score_of(copy)
    assert np.isnan([score.kl, score.perplexity, score.top_token_agreement]).all()
    with pytest.raises(ValueError, match="source are not finite"):
        score_of("int4", source)


def test_a_config_in_another_spelling_is_the_same(copy):
    config = json.loads((copy / "config.json").read_text())
    config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
    config |= {"use_cache": False, "pad_token_id": 5, "made_by": "a tool", "torch_dtype": "float32"}
    del config["mlp_bias"]
    (copy / "config.json").write_text(json.dumps(config))
    assert score_of(copy).kl == score_of("int4").kl


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({"rms_norm_eps": 0.1}, {}, "its config has the rms_norm_eps 0.1"),
        ({"rope_parameters": {"rope_theta": 50.0}}, {}, "rope_parameters.rope_theta 50.0"),
        ({"model_type": "mistral"}, {}, "model_type 'mistral'"),
        ({"sliding_window": 4}, {}, "sliding_window 4"),
        ({}, {"model.layers.0.mlp.up_proj.bias": 128}, "has the tensor model.layers.0.mlp.up"),
        ({}, {"model.norm.weight": 32}, "model.norm.weight has the shape"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "cannot be decoded"),
    ],
)
def test_another_model_is_refused_before_any_work(changes, tensors, message, copy):
    edit_json(copy / "config.json", **changes)
    edit_tensors(copy, lambda t: t.update({name: np.ones(n, "f4") for name, n in tensors.items()}))
    with pytest.raises(ValueError, match=f"copy cannot be compared with source: .*{message}"):
        evaluate("source", "int4", copy, text="text.txt", progress=lambda *_: pytest.fail("work"))


def test_a_head_that_is_neither_tied_nor_stored(tmp_path):
    source = save_model(tmp_path / "source", tie_word_embeddings=True)
    compress(source, tmp_path / "out")
    edit_json(tmp_path / "out" / "config.json", tie_word_embeddings=False)
    with pytest.raises(ValueError, match="known to be lm_head"):
        score_of(tmp_path / "out", source)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("int4", "source"), "the source, which comes first, must be a float model"),
        (("source.gguf", "int4"), "not the GGUF file"),
        (("source", "absent"), "no file or folder named 'absent'"),
        (("source", "int4", "--revision", "v2"), "source is a local path"),
        (("source", "int4", "--samples", 0), "samples"),
        (("source", "int4", "--samples", 5000), "too short"),
    ],
)
def test_bad_arguments(arguments, message, cli):
    assert message in cli.fails("evaluate", *arguments, "--text", "text.txt")


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (("source",), {}, ValueError, "at least one"),
        (("source", [3]), {}, TypeError, "not 3"),
        ((None, "int4"), {}, TypeError, "source must"),
        (("source", "int4"), {"text": None}, TypeError, "text must"),
        (("source", "int4"), {"text": "Some words."}, FileNotFoundError, "no text file"),
        (("source", "int4"), {"progress": True}, TypeError, "progress must"),
    ],
)
def test_bad_keywords(arguments, options, error, message):
    with pytest.raises(error, match=message):
        evaluate(*arguments, **{"text": "text.txt"} | options)


def test_the_plot_has_each_score_and_keeps_names_as_text(cli, tmp_path, monkeypatch):
    matplotlib = pytest.importorskip("matplotlib")
    figure_class = pytest.importorskip("matplotlib.figure").Figure
    figures, save = [], figure_class.savefig
    monkeypatch.setattr(figure_class, "savefig", lambda f, p, **_: (figures.append(f), save(f, p)))
    monkeypatch.setitem(matplotlib.rcParams, "svg.fonttype", "none")
    odd = shutil.copytree("int4", tmp_path / "_$\\frac{<a>$\x1b")
    options = "--text", "text.txt", *FEW, "--json", "--plot", tmp_path / "kl.svg"
    score, _ = json.loads(cli("evaluate", "source", odd, "source", *options))["quantized"]
    ((point, _, (bar,)),) = figures[0].axes[0].containers
    x, kl, error = score["bytes"] / 1e6, score["kl"], score["kl_standard_error"]
    assert point.get_xydata().tolist() == [[x, kl]]
    assert bar.get_segments()[0].tolist() == [[x, kl - error], [x, kl + error]]
    texts = set(ElementTree.parse(tmp_path / "kl.svg").getroot().itertext())
    assert {"_$\\frac{<a>$\\x1b", "Not shown: source (KL 0)"} <= texts


def test_a_series_is_joined_in_the_order_of_size(tmp_path, monkeypatch):
    figure_class, figures = pytest.importorskip("matplotlib.figure").Figure, []
    monkeypatch.setattr(figure_class, "savefig", lambda figure, *_, **__: figures.append(figure))
    from nbquant._cli.kl_plot import Point, draw_points

    points = [Point("a", "_$x", 3 * 10**6, 0.1), Point("b", "y", 10**6, 0.3)]
    draw_points([*points, Point("c", "_$x", 10**6, 0.2)], "$", tmp_path / "a.png", joined=True)
    lines = [container[0] for container in figures[0].axes[0].containers]
    assert [line.get_xydata().tolist() for line in lines] == [[[1, 0.2], [3, 0.1]], [[1, 0.3]]]
    assert lines[0].get_linestyle() == "-"
    assert [text.get_text() for text in figures[0].legends[0].get_texts()] == ["_$x", "y"]
