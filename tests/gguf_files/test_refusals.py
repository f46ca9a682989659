"""Bad input gets one line, and nothing is lost."""

import struct
import sys

import numpy as np
import pytest

from nbquant.checkpoint import compress
from tests.gguf_files.synthetic import (
    model_tensors,
    random_importance,
    write_importance,
    write_model,
)


@pytest.fixture
def refusal(cli, out, tmp_path):
    def refuse(source, *options):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        error = cli.fails("compress", source, out, *options)
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        return error

    return refuse


def test_a_file_that_is_cut_anywhere(source, refusal):
    whole = source.read_bytes()
    for size in (*range(4, 1600, 37), len(whole) - 1):
        source.write_bytes(whole[:size])
        assert "truncated" in refusal(source)


@pytest.mark.parametrize(
    ("after", "skip", "new", "message"),
    [
        (b"", 0, b"GGML", "not a GGUF file"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "oversized count"),
        (b"GGUF", 12, struct.pack("<Q", 2**60), "oversized count"),
        (b"ggml.tokens", 8, struct.pack("<Q", 2**60), "oversized count"),
        (b"ggml.tokens", 4, struct.pack("<I", 9), "values of type 9"),
        (b"token_embd.weight", 0, struct.pack("<I", 2**31), "axes"),
        (b"token_embd.weight", 4, struct.pack("<Q", 2**63), "beyond the limit"),
        (b"token_embd.weight", 20, struct.pack("<I", 99), "unknown type 99"),
        (b"token_embd.weight", 24, struct.pack("<Q", 32), "bad offset for token_embd"),
        (b"blk.0.attn_", 0, b"k", "two tensors named blk.0.attn_k"),
        (b"general.", 0, b"x", "no general.architecture"),
    ],
)
def test_a_damaged_header(after, skip, new, message, source, refusal):
    data = source.read_bytes()
    at = data.index(after) + len(after) + skip
    source.write_bytes(data[:at] + new + data[at + len(new) :])
    assert message in refusal(source)


def test_bad_parts(tmp_path, refusal):
    first = write_model(tmp_path / "m.gguf", model_tensors(), split_max_tensors=6)
    _, second, third = sorted(tmp_path.iterdir())
    assert "give the first part" in refusal(second)
    third.replace(second)
    assert f"{third} is missing" in refusal(first)
    third.write_bytes(second.read_bytes())
    assert "is not part 2" in refusal(first)
    assert "must end in -00001-of-00003.gguf" in refusal(first.rename(tmp_path / "m.gguf"))


def test_a_quantized_source(source, tmp_path, refusal):
    compress(source, tmp_path / "q8.gguf", "q8_0")
    assert "already quantized" in refusal(tmp_path / "q8.gguf")


@pytest.mark.parametrize("name", ["imatrix.gguf", "imatrix.dat"])
def test_bad_importance(name, source, tmp_path, refusal):
    def error(means):
        return refusal(source, "--imatrix", write_importance(tmp_path / name, means))

    means = random_importance(model_tensors())
    assert "another model" in error(random_importance(model_tensors(inner=512)))
    assert "another model" in error(random_importance(model_tensors(layers=3)))
    assert "no entries" in error({})
    assert "not finite" in error({key: mean * np.nan for key, mean in means.items()})
    path = write_importance(tmp_path / name, means)
    path.write_bytes(path.read_bytes()[:5000])
    assert "truncated" in refusal(source, "--imatrix", path)
    assert "not an importance file" in refusal(source, "--imatrix", source)


@pytest.mark.parametrize(
    ("name", "value", "mix"),
    [("ffn_up", np.nan, "q8_0"), ("attn_norm", np.inf, "q8_0"), ("ffn_up", 1e6, "f16")],
)
def test_a_bad_value_keeps_the_old_output(name, value, mix, source, out, refusal):
    compress(source, out, "f16")
    tensors = {key: x.astype("f4") for key, x in model_tensors().items()}
    tensors[f"blk.1.{name}.weight"].flat[7] = value
    assert f"blk.1.{name}" in refusal(write_model(source, tensors), "-s", mix, "--force")


def test_force_replaces_only_a_gguf_file(source, out, refusal, cli):
    out.write_text("notes")
    assert "not a GGUF file" in refusal(source, "--force")
    out.unlink()
    out.symlink_to(source)
    assert "one of the inputs" in refusal(source, "--force")
    out.unlink()
    size = compress(source, out, "f32").bytes_after
    assert "use --force" in refusal(source)
    cli("compress", source, out, "-s", "f16", "--force")
    assert out.stat().st_size < size


def test_a_file_that_arrives_meanwhile_is_kept(source, out):
    with pytest.raises(OSError, match="nothing was written"):
        compress(source, out, "f16", force=True, progress=lambda *_: out.write_text("notes"))
    assert out.read_text() == "notes"
    assert set(out.parent.iterdir()) == {source, out}


def test_an_interrupt_keeps_the_old_output(source, out):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    compress(source, out, "f16")
    old = out.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        compress(source, out, "f32", force=True, progress=interrupt)
    assert out.read_bytes() == old
    assert set(out.parent.iterdir()) == {source, out}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-s int4", "must be one of q2_k"),
        ("-s q2_k_s", "give --imatrix"),
        ("--layer ffn_up=q4_k_m", "must be one of q2_k"),
        ("--embeddings int8", "must be one of q2_k"),
        ("--group-size 32", "--group-size does not apply"),
        ("--shard-size 1GB", "--shard-size does not apply"),
        ("--revision v2", "local path"),
        ("--imatrix absent", "no file named 'absent'"),
        ("--ignore *", "no matrix to quantize"),
    ],
)
def test_bad_options(options, message, source, refusal):
    assert message in refusal(source, *options.split())


def test_a_folder_is_no_output_for_gguf(source, tmp_path, cli):
    for arguments in ([source], [tmp_path, "-s", "q4_k_m"], [tmp_path, "--imatrix", source]):
        assert "ends in .gguf" in cli.fails(
            "compress", arguments[0], tmp_path / "o", *arguments[1:]
        )


def test_without_the_extra(source, refusal, monkeypatch):
    for name in [name for name in sys.modules if "._gguf." in f"{name}."]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "nbquant[gguf]" in refusal(source)
