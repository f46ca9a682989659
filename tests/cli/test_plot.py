"""The picture that `report --plot` draws."""

import json
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.cli.models import LINEAR_SHAPES, weights

matplotlib = pytest.importorskip("matplotlib")
Figure = pytest.importorskip("matplotlib.figure").Figure
Text = pytest.importorskip("matplotlib.text").Text


@pytest.fixture
def plot(cli, tmp_path, monkeypatch):
    """Returns the report's JSON and its figure."""
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: (figures.append(f), save(f, *a)))

    def run(source, schemes):
        text = cli("report", source, "-s", schemes, "--json", "--plot", tmp_path / "plot.png")
        assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
        assert cli.stderr == ""
        return json.loads(text), figures.pop()

    return run


def error(entry):
    return 10 ** (-entry["snr_db"] / 20)


def test_it_draws_the_reported_figures_over_their_kinds(plot, model):
    result, figure = plot(model, "int4,int8")
    by_size, by_layer = figure.axes
    kinds = [label.get_text() for label in by_layer.get_xticklabels()]
    assert kinds == ["embed_tokens", *sorted(f"layers.*.{role}" for role in LINEAR_SHAPES)]
    for total, point, line in zip(result["totals"], by_size.lines, by_layer.lines, strict=True):
        assert point.get_label() == total["scheme"]
        assert point.get_xydata().tolist() == [[total["bits_per_value"], error(total)]]
        errors = {
            e["tensor"]: error(e) for e in result["tensors"] if e["scheme"] == total["scheme"]
        }
        for centre, kind in zip(by_layer.get_xticks(), kinds, strict=True):
            names = dict.fromkeys(f"model.{kind}.weight".replace("*", index) for index in "01")
            band = sorted((x, y) for x, y in line.get_xydata() if abs(x - centre) < 0.5)
            assert [y for _, y in band] == [errors[name] for name in names]


def test_each_letter_is_on_the_layer_that_the_key_names(plot, model):
    result, figure = plot(model, "int4,int8")
    errors = {(e["tensor"], e["scheme"]): error(e) for e in result["tensors"]}
    by_layer = figure.axes[1]
    int4, int8 = (dict(line.get_xydata()) for line in by_layer.lines)
    (key,) = (each for each in figure.legends if each.get_texts()[0].get_text() != "int4")
    names = dict(entry.get_text().split() for entry in key.get_texts())
    assert len(by_layer.texts) == len(set(names.values())) == 10
    for mark, guide in zip(by_layer.texts, by_layer.collections, strict=True):
        name, x = names[mark.get_text()], mark.xy[0]
        assert (int4[x], int8[x]) == (errors[name, "int4"], errors[name, "int8"])
        assert mark.xy == (x, int4[x])
        assert guide.get_segments()[0].tolist() == [[x, int8[x]], [x, int4[x]]]


@pytest.mark.parametrize("first", [0, 70, 140])
def test_the_letters_of_neighbours_do_not_overlap(plot, tmp_path, first):
    arrays = {f"layers.{i}.w": weights((4, 64), "float32", i) for i in range(150)}
    loud = [f"layers.{i}.w" for i in range(first, first + 10)]
    for name in loud:
        arrays[name][:, 0] = 8 * abs(arrays[name]).max()
    np.savez(tmp_path / "w.npz", **arrays)
    figure = plot(tmp_path / "w.npz", "int8")[1]
    assert {text.get_text().split()[1] for text in figure.legends[0].get_texts()} == set(loud)
    # An annotation's own extent includes its line.
    boxes = [Text.get_window_extent(mark) for mark in figure.axes[1].texts]
    frame = figure.axes[1].get_window_extent()
    edges = [frame.x0, *(x for box in boxes for x in box.intervalx), frame.x1]
    assert edges == sorted(edges)


@pytest.mark.parametrize("lone", [False, True])
@pytest.mark.parametrize("schemes", ["fp8", "int4,nvfp4", "int4,int6", "int4,int8", "int2,int16"])
def test_the_error_axis_has_several_true_labels(plot, model, tmp_path, schemes, lone):
    np.save(tmp_path / "x.npy", weights((16, 64), "float32"))
    axes = plot(tmp_path / "x.npy" if lone else model, schemes)[1].axes[0]
    lowest, highest = axes.get_ylim()
    ticks = zip(axes.get_yticks(), axes.get_yticklabels(), strict=True)
    shown = {y: label.get_text() for y, label in ticks if lowest <= y <= highest}
    assert 3 <= len(shown) <= 12
    assert [float(text.removesuffix("%")) / 100 for text in shown.values()] == pytest.approx(
        [*shown]
    )


def test_weights_that_lose_nothing_have_no_peaks(plot, tmp_path):
    np.savez(tmp_path / "zeros.npz", *np.zeros((12, 2, 32), "f4"))
    assert not plot(tmp_path / "zeros.npz", "int8")[1].axes[1].texts


def test_names_in_the_key_are_text(cli, tmp_path):
    tensors = {f"$\\frac{{$\x1b.{i}.<w>": weights((4, 64), seed=i) for i in range(9)}
    save_file(tensors, tmp_path / "w.safetensors")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        cli("report", tmp_path / "w.safetensors", "-s", "int8", "--plot", tmp_path / "plot.svg")
    texts = [each.text or "" for each in ElementTree.parse(tmp_path / "plot.svg").iter()]
    assert sum(r"  $\frac{$\x1b." in text for text in texts) == 9
    assert r"$\frac{$\x1b.*.<w>" in texts


def test_a_bad_destination_is_refused(cli, model, tmp_path):
    assert ".svg" in cli.fails("report", model, "--plot", tmp_path / "plot.txt")
    assert "does not exist" in cli.fails("report", model, "--plot", tmp_path / "no" / "plot.png")


def test_it_names_its_extra(cli, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "nbquant._cli.plot", raising=False)
    monkeypatch.delattr("nbquant._cli.plot", raising=False)
    assert "nbquant[plot]" in cli.fails("report", model, "--plot", "plot.png")
