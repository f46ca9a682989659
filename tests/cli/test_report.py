import json
import os
import re
import shlex
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

import nbquant as nq
from tests.cli.models import LAYERS, llama_tensors, snr_db, weights, write_model

X = weights((16, 256), "float32")


@pytest.fixture
def matrix(tmp_path):
    np.save(tmp_path / "x.npy", X)
    return tmp_path / "x.npy"


def report(cli, *arguments):
    return json.loads(cli("report", *arguments, "--json"))


def symmetric(x, bits, group):
    """The oracle: what is left of `x` after symmetric quantization in groups."""
    groups, top = x.reshape(-1, group), 2 ** (bits - 1)
    scale = abs(groups).max(1, keepdims=True) / np.float32(top - 0.5)
    return (np.clip(np.rint(groups / scale), -top, top - 1) * scale).reshape(x.shape)


@pytest.mark.parametrize(
    ("options", "bits", "group"),
    [
        (["-s", "int8"], 8, 256),
        (["-s", "INT4"], 4, 128),
        (["-s", "int4", "--group-size", "32"], 4, 32),
        (["-s", "int4", "--group-size", "channel"], 4, 256),
    ],
)
def test_figures_match_the_oracle(cli, matrix, options, bits, group):
    (row,) = report(cli, matrix, *options)["tensors"]
    restored = symmetric(X, bits, group)
    assert (row["tensor"], row["dtype"], row["shape"]) == ("x", "float32", [16, 256])
    assert row["bits_per_value"] == bits + 32 / group
    assert row["snr_db"] == pytest.approx(snr_db(X, restored), abs=1e-4)
    assert row["max_error"] == abs(X - restored).max()
    assert row["values_per_second"] > 0


def test_every_kind_of_name_is_known_with_its_true_size(cli, matrix):
    expected = {
        **{"uint8": 8 + 40 / 256, "int16": 16 + 32 / 256, "fp8": 8 + 32 / 256},
        **{"float6_e3m2fn": 6.25, "nf4": 4.5, "nvfp4": 4.5 + 32 / X.size, "mxint8": 8.25},
        **{
            "mxfp8": 8.25,
            "mxfp8_e5m2": 8.25,
            "mxfp6_e2m3": 6.25,
            "mxfp6_e3m2": 6.25,
            "mxfp4": 4.25,
        },
        **{"rowwise8": 8.25, "rowwise4": 4.125, "rowwise2": 2.125, "gguf_mxfp4": 4.25},
        **{"q8_0": 8.5, "q4_0": 4.5, "q4_1": 5, "q5_0": 5.5, "q5_1": 6},
    }
    rows = report(cli, matrix, "--scheme", ",".join(expected))["tensors"]
    assert {row["scheme"]: row["bits_per_value"] for row in rows} == expected
    for row in rows:
        name = row["scheme"]
        if preset := getattr(nq, name.upper(), None):
            restored = nq.fake_quantize_dynamic(X, preset)
        elif (layout := name.removeprefix("gguf_")) in nq.LAYOUTS:
            restored = nq.decode(nq.encode(X, layout), layout)
        else:
            continue
        assert row["snr_db"] == pytest.approx(snr_db(X, restored), abs=1e-4), name


def test_zero_points_cost_bits_and_the_search_lowers_the_error(cli, matrix):
    plain, affine, searched = (
        report(cli, matrix, "-s", "int4", *option)["totals"][0]
        for option in ([], ["--asymmetric"], ["--clip-search"])
    )
    assert affine["bits_per_value"] == plain["bits_per_value"] + 4 / 128
    assert min(affine["snr_db"], searched["snr_db"]) > plain["snr_db"] + 0.3


def test_totals_are_over_all_values(cli, tmp_path):
    loud = 10 * weights((4, 256), "float32", seed=1)
    np.savez(tmp_path / "two.npz", x=X, loud=loud)
    result, both = report(cli, tmp_path / "two.npz", "-s", "int8", "--totals"), np.vstack([X, loud])
    assert result["tensors"] == []
    assert result["totals"][0]["snr_db"] == pytest.approx(snr_db(both, symmetric(both, 8, 256)))


def test_totals_say_how_many_tensors_they_are_over(cli, tmp_path):
    np.savez(tmp_path / "two.npz", x=X, odd=X[:, :50])
    arguments = (tmp_path / "two.npz", "-s", "int8,q8_0", "--totals")
    int8, q8_0 = cli("report", *arguments).splitlines()[-2:]
    assert "tensors" not in int8
    assert q8_0.endswith("   1 of 2 tensors")
    counts = [(t["tensors"], t["tensors_skipped"]) for t in report(cli, *arguments)["totals"]]
    assert counts == [(2, 0), (1, 1)]
    last = cli("report", *arguments, "--ignore", "x").splitlines()[-1]
    assert last.split(maxsplit=1) == ["q8_0", "skipped: it holds no tensor"]


@pytest.mark.parametrize("options", [[], ["--totals"], ["--json"]])
def test_measuring_nothing_is_an_error(cli, matrix, options):
    np.save(matrix, [1, np.nan])
    assert "every tensor was skipped: it holds NaN" in cli.fails("report", matrix, *options)


@pytest.mark.parametrize("factor", [1e-30, 1e30])
def test_squares_that_leave_float32_do_not_spoil_the_ratio(cli, matrix, factor):
    x = X * np.float32(factor)
    np.save(matrix, x)
    (row,) = report(cli, matrix, "-s", "mxfp8")["tensors"]
    assert row["snr_db"] == pytest.approx(snr_db(x, nq.fake_quantize_dynamic(x, nq.MXFP8)))


def test_every_file_type_and_memory_order_gives_the_same_figures(cli, tmp_path):
    save_file({"x": X, "steps": np.arange(3)}, tmp_path / "a.safetensors")
    np.savez_compressed(tmp_path / "b.npz", x=np.asfortranarray(X), label=np.array("text"))
    np.save(tmp_path / "c.npy", X.astype(">f4"))
    np.save(tmp_path / "d.npy", X.reshape(16, 4, 8, 8))
    results = [report(cli, path, "-s", "int8")["tensors"] for path in tmp_path.iterdir()]
    assert len({(row["snr_db"], row["max_error"]) for (row,) in results}) == 1


def test_awkward_tensors_are_explained_and_the_rest_measured(cli, tmp_path):
    arrays = {"empty": X[:0], "nan": np.array([1, np.nan]), "scalar": X[0, 0], "zeros": 0 * X}
    np.savez(tmp_path / "odd.npz", **arrays)
    rows = report(cli, tmp_path / "odd.npz", "-s", "int8", "-s", "q8_0")["tensors"]
    rows = {(row["tensor"], row["scheme"]): row for row in rows}
    assert "empty" in rows["empty", "int8"]["skipped"]
    assert "NaN" in rows["nan", "int8"]["skipped"]
    assert "32" in rows["scalar", "q8_0"]["skipped"]
    assert rows["scalar", "int8"]["bits_per_value"] == 40
    assert (rows["zeros", "int8"]["snr_db"], rows["zeros", "int8"]["max_error"]) == (None, 0)
    assert "skipped: it is empty" in cli("report", tmp_path / "odd.npz", "-s", "int8")


def test_what_is_not_floats_is_listed_as_skipped(cli, tmp_path):
    path = tmp_path / "run.npz"
    np.savez(path, w=X, meta={"epoch": 3}, steps=np.arange(3))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("notes.txt", "a run")
    result = report(cli, path, "-s", "int8")
    (row,) = result["tensors"]
    assert (row["tensor"], row["max_error"]) == ("w", abs(X - symmetric(X, 8, 256)).max())
    contents = {"meta": "pickled objects", "notes.txt": "not an array", "steps": "int64"}
    reasons = {name: f"it is not a float tensor ({what})" for name, what in contents.items()}
    assert {entry["tensor"]: entry["skipped"] for entry in result["skipped"]} == reasons
    lines = cli("report", path, "-s", "int8").splitlines()
    assert {f"{name}  skipped: {reason}" for name, reason in reasons.items()} <= set(lines)


def test_a_sharded_model_is_listed_whole_and_patterns_thin_it(cli, sharded):
    rows = report(cli, sharded, "-s", "int4")["tensors"]
    assert [row["tensor"] for row in rows] == sorted(llama_tensors())
    assert {row["bits_per_value"] for row in rows} == {4 + 16 / 64}
    rows = report(cli, sharded, "-s", "int4", "--ignore", "*norm", "embed_tokens")["tensors"]
    assert {row["tensor"] for row in rows} == {f"{layer}.weight" for layer in LAYERS}


def test_a_pattern_that_matches_nothing_is_pointed_out(cli, matrix):
    assert len(report(cli, matrix, "-s", "int8", "--ignore", "typo")["tensors"]) == 1
    assert cli.stderr == "nbquant: warning: the pattern 'typo' matches no tensor\n"


def test_a_source_among_the_patterns_is_not_replaced_by_built_in_data(cli, matrix):
    for source in matrix, "owner/name":
        assert "put SOURCE before --ignore" in cli.fails("report", "--ignore", "norm", source)


def test_the_table_shows_the_figures(cli, matrix):
    lines, restored = cli("report", matrix, "-s", "int8").splitlines(), symmetric(X, 8, 256)
    assert lines[2] == "x  float32 [16, 256]"
    figures = ["int8", "8.12", f"{snr_db(X, restored):.1f}", f"{abs(X - restored).max():.2e}"]
    assert lines[3].split()[:4] == figures
    assert len(lines[3]) == len(lines[0])
    assert cli.stderr == ""


def test_a_model_gets_its_totals_and_its_worst_layers(cli, tmp_path):
    tensors = llama_tensors("float32")
    tensors["model.norm.weight"][0] = 3
    source = write_model(tmp_path / "model", tensors)
    snr = {name: snr_db(x, symmetric(x, 4, 64)) for name, x in tensors.items() if x.ndim == 2}
    _, totals, worst, hint = cli("report", source, "-s", "int4").split("\n\n")
    values = sum(x.size for x in tensors.values())
    assert totals.startswith(f"Total of 20 float tensors, {values:,} values\n  int4 ")
    title, *lines, median = worst.splitlines()
    assert median.split()[-1] == f"{np.median([*snr.values()]):.1f}"
    assert "worst 10 of 15 layers" in title
    expected = [[name, f"{snr[name]:.1f}"] for name in sorted(snr, key=snr.get)[:10]]
    assert [line.split() for line in lines] == expected
    assert "--full" in hint
    _, full_totals, *sections = cli("report", source, "-s", "int4", "--full").split("\n\n")
    assert full_totals.split()[:-1] == totals.split()[:-1]
    assert [section.split()[0] for section in sections] == sorted(tensors)


def test_a_layer_that_only_the_finer_scheme_spoils_is_among_the_worst(cli, tmp_path):
    """One loud group coarsens a whole channel of int8, and no other group of nf4."""
    arrays = {f"w{seed}": weights(X.shape, "float32", seed) for seed in range(20)}
    arrays["loud"] = np.random.default_rng(0).normal(size=(16, 1 << 14)).astype("f4")
    arrays["loud"][:, :64] = 60
    np.savez(tmp_path / "w.npz", **arrays)
    worst = cli("report", tmp_path / "w.npz", "-s", "nf4,int8").split("\n\n")[2].splitlines()
    (name, nf4, int8, scheme), (_, next_nf4, next_int8, _) = (line.split() for line in worst[1:3])
    assert (name, scheme) == ("loud", "int8")
    assert float(nf4) > float(next_nf4)
    assert float(int8) < float(next_int8)


def test_the_short_table_counts_what_was_skipped(cli, tmp_path):
    odd = {"odd\x1b": X[:, :50], "other": X[:, :40], "steps": np.arange(3)}
    np.savez(tmp_path / "w.npz", **{f"w{i}": X for i in range(5)}, **odd)
    text = cli("report", tmp_path / "w.npz", "-s", "int8,q8_0")
    assert "\nSkipped by q8_0: 2 tensors, such as odd\\x1b: " in text
    assert "\nSkipped by every scheme: 1 tensor, namely steps: it is not a float" in text
    assert re.search(r"^  odd\\x1b +[0-9.]+ +- +int8$", text, re.MULTILINE)


def test_the_built_in_data_is_seeded(cli):
    first, second = ([r["snr_db"] for r in report(cli, "-s", "int8")["tensors"]] for _ in range(2))
    assert first == second
    assert len(set(first)) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-s", "int4,q9"], "q8_0"),
        (["--group-size", "0"], "positive integer"),
        (["--ignore", "x"], "not ignored"),
        (["--ignore", "re:("], "not a valid regex"),
    ],
)
def test_bad_options(cli, matrix, options, message):
    assert message in cli.fails("report", matrix, *options)


def test_the_examples_in_the_help_run(cli, capsys, model, monkeypatch):
    pytest.importorskip("matplotlib")
    with pytest.raises(SystemExit, match="0"):
        cli("report", "--help")
    examples = re.findall(r"^ +nbquant (report .*)", capsys.readouterr().out, re.MULTILINE)
    assert len(examples) > 2
    monkeypatch.chdir(model)
    for command, _, *options in map(shlex.split, examples):
        assert "int4" in cli(command, model, *options)
        assert cli.stderr == ""


def test_the_module_draws_a_bar_on_a_terminal_and_keeps_its_output_clean(matrix, child_environment):
    controller, terminal = pytest.importorskip("pty").openpty()
    command = [sys.executable, "-m", "nbquant", "report", matrix, "-s", "int8", "--json"]
    environment = child_environment | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment) as run:
        os.close(terminal)
        drawn = b""
        while b"100%" not in drawn:
            drawn += os.read(controller, 4096) or pytest.fail("the bar never filled")
        assert json.load(run.stdout)["totals"][0]["scheme"] == "int8"
    os.close(controller)
    assert run.returncode == 0
    assert b"Measuring" in drawn
