"""Whatever a tensor or a file is called, the name is shown as text."""

import json
import traceback
from xml.etree import ElementTree

import numpy as np
import pytest
from safetensors.numpy import save_file

from nbquant.checkpoint import compress
from tests.cli.models import read_weights, weights, write_index, write_model

W = weights((16, 256), "float32")
#: Each name, and how it is shown.
NAMES = {
    "a\x1b[2Jb": r"a\x1b[2Jb",
    "c\r\nd\te\x7f\x9b": r"c\r\nd\te\x7f\x9b",
    "f\u202eg\u2028\u2066\ufffe": r"f\u202eg\u2028\u2066\ufffe",
    r"$\frac{$ [/bold] <h>&--": r"$\frac{$ [/bold] <h>&--",
    "modèle": "modèle",
}
ODD, SHOWN = "".join(NAMES), "".join(NAMES.values())


def assert_shows(text, *shown):
    assert text.replace("\n", "").isprintable()
    assert [name for name in shown if name not in text] == []


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "$x^$\x1b[1m\udcff.safetensors"
    save_file(dict.fromkeys(NAMES, W) | {ODD: np.arange(3)}, path)
    return path


def test_the_table(cli, file):
    lines = (f"\n{shown}  float32" for shown in NAMES.values())
    assert_shows(cli("report", file, "-s", "int8"), *lines, f"\n{SHOWN}  skipped")


def test_json_keeps_the_names_themselves(cli, file):
    text = cli("report", file, "-s", "int8", "--json")
    assert_shows(text)
    assert {row["tensor"] for row in json.loads(text)["tensors"]} == NAMES.keys()


def test_the_plot(cli, file, monkeypatch):
    matplotlib = pytest.importorskip("matplotlib")
    monkeypatch.chdir(file.parent)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        cli("report", file.name, "-s", "int8", "--plot", "plot.svg")
    texts = {element.text for element in ElementTree.parse("plot.svg").iterfind(".//{*}text")}
    assert texts >= {*NAMES.values(), r"$x^$\x1b[1m\udcff.safetensors"}
    assert cli.stderr == ""


def test_a_name_is_no_tex(tmp_path):
    plot = pytest.importorskip("nbquant._cli.plot", exc_type=ImportError)
    assert plot.name_in_plot(r"\input{x}_^^5c", 80, tmp_path / "plot.pgf") == "?input?x?_??5c"


def test_the_summary_and_the_checkpoint(cli, tmp_path):
    source = write_model(tmp_path / "model", {f"{ODD}.fc.weight": W, f"{ODD}.fc.bias": W[0]})
    summary = cli("compress", source, tmp_path / "out\x07", "-s", "int8")
    assert_shows(summary, "out\\x07\n", f"  {SHOWN}.fc   ", f"  {SHOWN}.fc.bias\n")
    assert f"{ODD}.fc.weight_scale" in read_weights(tmp_path / "out\x07")


def test_errors_and_tracebacks(cli, tmp_path, sharded, out):
    with_nan = write_model(tmp_path / "nan", {"fc.weight": W, ODD: np.float32([np.nan])})
    write_index(sharded, {"a": "\x1b[2J\ud800\0"})
    for source, shown in [
        (with_nan, f"{SHOWN} holds NaN"),
        (sharded, r"\x1b[2J\ud800\x00 is missing"),
        (tmp_path / "\x1b[2J\n", r"\x1b[2J\n'"),
    ]:
        assert_shows(cli.fails("compress", source, out, "-s", "int8"), shown)
        with pytest.raises((ValueError, OSError)) as raised:
            compress(source, out, "int8")
        assert_shows("".join(traceback.format_exception(raised.value)), shown)


def test_a_long_error_keeps_both_ends(cli, sharded):
    write_index(sharded, {"\x1b" * 10**6: next(sharded.glob("*.safetensors")).name})
    error = cli.fails("report", sharded)
    assert_shows(error, str(sharded), "which the index says it holds")
    assert len(error) < 2100


def test_usage_errors(cli, capsys, file):
    with pytest.raises(SystemExit, match="2"):
        cli("report", file, ODD)
    assert_shows(capsys.readouterr().err, f"unrecognized arguments: {SHOWN}")


def test_warnings(model, out):
    with pytest.warns(UserWarning, match="matches no tensor") as warnings:
        compress(model, out, "int8", ignore="a\x1b\u202eb")
    assert_shows(str(warnings[0].message), r"a\x1b\u202eb")
    assert warnings[0].filename == __file__
