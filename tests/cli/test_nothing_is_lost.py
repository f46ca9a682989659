"""However `compress` fails, every file is as it was before."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from nbquant.checkpoint import _output, _storage, compress
from tests.cli.models import llama_tensors, read_quantization, snapshot, weights, write_model

LAST_LAYER = "model.layers.1.self_attn.v_proj.weight"


@pytest.fixture
def old(model, out):
    """An earlier checkpoint in the place of the output."""
    compress(model, out, "int8", shard_size=50_000)
    return out


@contextlib.contextmanager
def unchanged(folder):
    before = snapshot(folder)
    yield
    assert snapshot(folder) == before


def test_replacing_needs_force(cli, model, old, tmp_path):
    with unchanged(tmp_path):
        assert "--force" in cli.fails("compress", model, old)
    with unchanged(model):
        cli("compress", model, old, "--force")
    assert read_quantization(old)["format"] == "pack-quantized"
    assert [path.name for path in old.glob("model*")] == ["model.safetensors"]
    assert sorted(tmp_path.iterdir()) == [model, old]


@pytest.mark.parametrize(
    ("destination", "message"),
    [
        *((name, "overlaps") for name in ("model", "model/int4", ".", "link", "link/int4")),
        ("notes.txt", "not a folder"),
        ("documents", "neither empty nor a checkpoint"),
        ("documents/taxes", "working directory"),
    ],
)
def test_force_has_limits(cli, model, tmp_path, monkeypatch, destination, message):
    (tmp_path / "link").symlink_to(model)
    (tmp_path / "notes.txt").write_text("keep")
    (tmp_path / "documents" / "taxes").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / (destination if "working" in message else "model"))
    with unchanged(tmp_path):
        assert message in cli.fails("compress", model, tmp_path / destination, "--force")


def write_files(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("keep")


@pytest.mark.parametrize(
    "names", [["thesis.docx"], ["config.json"], ["config.json", "src/a.py", ".git/HEAD"]]
)
def test_force_replaces_only_a_checkpoint(cli, model, out, tmp_path, names):
    write_files(out, names)
    with unchanged(tmp_path):
        assert "neither empty nor a checkpoint" in cli.fails("compress", model, out, "--force")


@pytest.mark.parametrize(
    "name", ["notes.txt", "README.md", "train_config.json", ".git/HEAD", "1_Pooling/notes.txt"]
)
def test_force_spares_what_was_added_to_a_checkpoint(cli, model, old, tmp_path, name):
    write_files(model, ["1_Pooling/config.json"])
    write_files(old, [name])
    with unchanged(tmp_path):
        error = cli.fails("compress", model, old, "--force")
    assert f"move {Path(name.removesuffix('/HEAD'))}, or" in error


def test_force_replaces_side_files_and_drops_another_models_tokenizer(model, old):
    names = ["README.md", "1_Pooling/config.json"]
    write_files(old, [*names, "merges.txt"])
    write_files(model, names)
    (model / "README.md").write_text("new")
    compress(model, old, force=True)
    assert (old / "README.md").read_text() == "new"
    assert snapshot(old).keys() == snapshot(model).keys()


def test_a_file_that_arrives_meanwhile_is_spared(model, old):
    before = snapshot(old)
    with pytest.raises(OSError, match=r"move notes\.txt"):
        compress(model, old, force=True, progress=lambda *_: write_files(old, ["notes.txt"]))
    assert snapshot(old) == before | {Path("notes.txt"): b"keep"}


def test_an_empty_folder_needs_no_force_and_stays_private(model, out):
    out.mkdir(0o700)
    mode = out.stat().st_mode
    compress(model, out)
    assert read_quantization(out)["format"] == "pack-quantized"
    assert out.stat().st_mode == mode


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--group-size", "128"], "192 columns of model.layers.0.mlp.down_proj.weight: use 64"),
        (["--group-size", "-1"], "positive integer or 'channel'"),
        (["-s", "nf4"], "one of int2"),
        (["-s", "fp8", "--asymmetric"], "only integer schemes"),
        (["-s", "mxfp4", "--group-size", "64"], "always 32"),
        (["--ignore", "*"], "no layer that int4 can compress"),
        (["--shard-size", "0"], "shard size"),
        (["--layer", "down_proj"], "PATTERN=SCHEME"),
        (["--layer", "down_proj=nf4"], "scheme of 'down_proj' must be one of"),
        (["--layer", "re:(=int8"], "not a valid regex"),
        (["--layer", "q_proj=int8", "k_proj=fp8"], "give them the same scheme"),
        (["--embeddings", "nf4"], "one of int2"),
        (["--embeddings", "int8", "--ignore", "embed_tokens"], "no token embedding"),
        (["--activations"], "--scheme int8 or --scheme fp8"),
        (["--group-size", "128x128"], "only fp8"),
        (["--revision", "main"], "local path"),
        (["--revision", ""], "revision is empty"),
    ],
)
def test_bad_options_are_refused_before_any_work(cli, model, out, monkeypatch, options, message):
    monkeypatch.delattr(_output, "staged")
    assert message in cli.fails("compress", model, out, *options)


@pytest.mark.parametrize(
    ("name", "value", "scheme", "message"),
    [
        *((LAST_LAYER, np.nan, scheme, "NaN") for scheme in ("int4", "fp8", "mxfp4", "nvfp4")),
        (LAST_LAYER, -np.inf, "nvfp4", "an infinity"),
        ("model.embed_tokens.weight", np.nan, "int4", "NaN"),
        ("model.embed_tokens.weight", -np.nan, "int4", "NaN"),
    ],
)
def test_a_bad_weight_is_named(cli, old, tmp_path, name, value, scheme, message):
    tensors = llama_tensors()
    tensors[name][3, 5] = value
    source = write_model(tmp_path / "bad", tensors)
    with unchanged(tmp_path):
        error = cli.fails("compress", source, old, "-s", scheme, "--force", "--shard-size", "9kB")
    assert f"{name} holds {message} at index (3, 5)" in error


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("force", "no"), ("asymmetric", "false"), ("clip_search", 1), ("progress", True)),
        *(("ignore", None), ("ignore", [1]), ("ignore", b"fc")),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(model, old, name, value):
    with unchanged(old), pytest.raises(TypeError, match=f"{name} must be"):
        compress(model, old, **{name: value})


def test_an_infinite_mask_is_no_bad_weight(tmp_path, out):
    tensors = {"fc.weight": weights((4, 32)), "mask": np.array([-np.inf, np.inf], np.float16)}
    assert "mask" in compress(write_model(tmp_path / "model", tensors), out).kept


def test_a_quantized_model_is_refused(cli, old, tmp_path):
    error = cli.fails("compress", old, tmp_path / "again")
    assert f"already quantized: {old / 'config.json'}" in error
    disguises = {"a.qweight": np.int32, "b.weight": np.int8, "c.w": ml_dtypes.float8_e4m3fn}
    for name, dtype in disguises.items():
        source = write_model(tmp_path / name, llama_tensors() | {name: np.zeros((4, 32), dtype)})
        assert f"already quantized: it has {name}" in cli.fails("compress", source, tmp_path / "x")


def test_missing_companions(cli, model, sharded, out):
    assert "single file" in cli.fails("compress", next(sharded.glob("*.safetensors")), out)
    (model / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "tokenizer.json is a Git LFS pointer" in cli.fails("compress", model, out)
    (model / "config.json").unlink()
    assert "config.json" in cli.fails("compress", model, out)


def test_a_source_that_shrinks_meanwhile(model, out):
    with pytest.raises(ValueError, match=r"cannot read .* from .*model\.safetensors"):
        compress(model, out, progress=lambda *_: os.truncate(model / "model.safetensors", 5000))
    assert list(out.parent.iterdir()) == [model]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal(cli, model, old, tmp_path, monkeypatch, number):
    store = _storage.store

    def store_until_a_shard_is_written(*arguments):
        if any(tmp_path.glob(".nbquant-*/*/*")):
            signal.raise_signal(number)
        return store(*arguments)

    monkeypatch.setattr(_storage, "store", store_until_a_shard_is_written)
    # A shell starts background jobs with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with unchanged(tmp_path):
            error = cli.fails("compress", model, old, "--force", "--shard-size", "9kB")
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert "interrupted" in error
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_an_interrupt_between_the_two_renames(model, old, tmp_path, monkeypatch):
    rename = Path.rename

    def rename_then_stop(path, target):
        rename(path, target)
        if path == old:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", rename_then_stop)
    with unchanged(tmp_path), pytest.raises(KeyboardInterrupt):
        compress(model, old, force=True)


def test_a_disk_that_takes_no_more(model, old, tmp_path, child_environment):
    script = (
        "import resource, sys; from nbquant._cli import main\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)); sys.exit(main())"
    )
    command = [sys.executable, "-B", "-c", script, "compress", model, old, "-s", "int8", "--force"]
    with unchanged(tmp_path):
        result = subprocess.run(command, env=child_environment, capture_output=True, text=True)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert f"nothing was written to {old}" in line
    assert "File too large" in line
