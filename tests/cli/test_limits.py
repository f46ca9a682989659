"""Files that ask for too much are refused in one line, by a process with little memory."""

import io
import json
import os
import zipfile

import numpy as np
import pytest

from nbquant.checkpoint import _numpy_files
from nbquant.checkpoint._source import open_source
from tests.capped import SPARE_BYTES, attempts_under_a_cap, write_sparse
from tests.cli.models import SHARDS, llama_tensors, weights, write_index, write_model

W = weights((16, 256), "float32")
INDEX = "model.safetensors.index.json"
DEFLATE64 = 9

COMMAND = """
import contextlib, io
from nbquant._cli import main
def attempt(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            return main(arguments), stdout.getvalue(), stderr.getvalue()
"""


def npy_start(shape, descr="'<f4'"):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header


def write_npz(path, start=b"", zeros=0, method=zipfile.ZIP_DEFLATED, copies=1, **claims):
    """`w`, then entries named `odd`, with `claims` about them in the directory."""
    np.savez(path, w=W)
    with zipfile.ZipFile(path, "a", method, compresslevel=1) as archive:
        for number in range(copies):
            with archive.open(f"odd.{number}.npy", "w") as entry:
                entry.write(start)
                for _ in range(zeros >> 20):
                    entry.write(bytes(2**20))
            for field, value in claims.items():
                setattr(archive.filelist[-1], field, value)


def write_long_directory(path):
    """A zip file whose last record says that all before it is the directory."""
    write_sparse(path, b"PK\3\4", 2**30)
    with path.open("ab") as file:
        file.write(b"PK\5\6" + bytes(8) + (2**30).to_bytes(4, "little") + bytes(6))


def write_header(path, header):
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode())


def write_empty_tensor(path, name="odd", shape="[0]"):
    write_header(path, f'{{"{name}": {{"dtype": "F32", "shape": {shape}, "data_offsets": [0,0]}}}}')


def writing(content):
    return lambda path: path.write_bytes(content)


def huge(path):
    write_sparse(path, b'{"a": "', 2**31)


def device(path):
    path.symlink_to("/dev/zero")


LONG_NPY_HEADER = b"\x93NUMPY\2\0" + (2**30).to_bytes(4, "little")
TOO_MANY_VALUES = "beyond the limit of 1,152,921,504,606,846,975 values"
NOT_REGULAR = "must be a regular file"

#: How to write each file, and what `report` says of it.
FILES = {
    "inflates.npz": (
        lambda p: write_npz(p, npy_start((2**28,)), 2**30),
        "makes the file inflate to 1,073,7",
    ),
    "inflates in parts.npz": (
        lambda p: write_npz(p, npy_start((2**24,)), 2**26, copies=5),
        "and its limit is 268,435,456",
    ),
    "encrypted.npz": (lambda p: write_npz(p, flag_bits=1), "is encrypted"),
    "deflate64.npz": (lambda p: write_npz(p, compress_type=DEFLATE64), "only Deflate is read"),
    "bzip2.npz": (lambda p: write_npz(p, method=zipfile.ZIP_BZIP2), "only Deflate is read"),
    "shape.npz": (lambda p: write_npz(p, npy_start((2**70,))), TOO_MANY_VALUES),
    "no values.npz": (lambda p: write_npz(p, npy_start((2**40,))), "is truncated: it has"),
    "header.npz": (lambda p: write_npz(p, LONG_NPY_HEADER), "the limit is 10,000"),
    "directory.npz": (write_long_directory, "the limit is 16,000,000"),
    "version.npz": (lambda p: write_npz(p, extract_version=99), "damaged"),
    "shape.npy": (writing(npy_start((2**70,))), TOO_MANY_VALUES),
    "empty.npy": (writing(npy_start((0, 2**70))), TOO_MANY_VALUES),
    "negative.npy": (writing(npy_start((-1,))), "0 or more"),
    "axes.npy": (writing(npy_start((1,) * 65)), "65 axes, and the limit is 64"),
    "header.npy": (lambda p: write_sparse(p, LONG_NPY_HEADER, 2**31), "the limit is 10,000"),
    "nested.npy": (writing(npy_start("(" * 4000 + ")" * 4000)), "header cannot be read"),
    "signs.npy": (writing(npy_start("-" * 9000 + "1")), "header cannot be read"),
    "dtype.npy": (writing(npy_start((1,), "()")), "header cannot be read"),
    "pipe.npy": (os.mkfifo, NOT_REGULAR),
    "device.safetensors": (device, NOT_REGULAR),
    "header.safetensors": (
        lambda p: write_sparse(p, (2**31).to_bytes(8, "little"), 2**31 + 8),
        "the limit is 100,000,000",
    ),
    "nested.safetensors": (lambda p: write_header(p, '{"a":' * 10**5), "limit of 32 levels"),
    "values.safetensors": (
        lambda p: write_empty_tensor(p, shape="[0" + ",0" * 8_000_000 + "]"),
        "limit of 8,000,000 values",
    ),
    "axes.safetensors": (lambda p: write_empty_tensor(p, shape=[0] * 65), "the limit is 64"),
    "empty.safetensors": (lambda p: write_empty_tensor(p, shape=[0, 2**63]), TOO_MANY_VALUES),
    "shape.safetensors": (lambda p: write_empty_tensor(p, shape=[2**70]), "damaged"),
    "name.safetensors": (lambda p: write_empty_tensor(p, "a" * 1001), "limit of 1,000 characters"),
    "dots.safetensors": (lambda p: write_empty_tensor(p, "a." * 64), "64 dotted parts"),
}
#: Which file of a model to replace, how, and what `compress` says of it.
MODELS = {
    "large config": ("config.json", huge, "2,147,483,648 bytes, and the limit is 32,000,000"),
    "nested config": ("config.json", writing(b'{"a":' * 900 + b"1" + b"}" * 900), "32 levels"),
    "nested UTF-16": ("config.json", writing(('["•",' * 40).encode("utf-16")), "32 levels"),
    "dense config": ("config.json", writing(b"[" + b"[]," * 5_000_000), "1,000,000 values"),
    "piped config": ("config.json", os.mkfifo, NOT_REGULAR),
    "large index": (INDEX, huge, "the limit is 100,000,000"),
    "nested index": (INDEX, writing(b"[" * 10**5), "32 levels"),
    "dense index": (INDEX, writing(b"[" + b"[]," * 5_000_000), "2,000,000 values"),
    "long shard name": (INDEX, lambda p: write_index(p.parent, {"a": "a/" * 10**6}), "1,000 char"),
    "endless index": (INDEX, device, NOT_REGULAR),
    "piped shard": (SHARDS[1], os.mkfifo, NOT_REGULAR),
    "piped tokenizer": ("tokenizer.json", os.mkfifo, NOT_REGULAR),
    "endless vocabulary": ("vocab.txt", device, NOT_REGULAR),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for name, (write, _) in FILES.items():
        write(folder / name)
    for name, (file, write, _) in MODELS.items():
        path = write_model(folder / name, llama_tensors(), shards=2) / file
        path.unlink(missing_ok=True)
        write(path)
    return folder


@pytest.fixture(scope="module")
def refusals(folder):
    reports = {name: ["report", folder / name] for name in FILES}
    return attempts_under_a_cap(
        COMMAND, reports | {name: ["compress", folder / name, folder / "out"] for name in MODELS}
    )


@pytest.mark.parametrize("name", FILES | MODELS)
def test_a_refusal_names_the_file_and_the_limit(refusals, folder, name):
    status, stdout, stderr = refusals[name]
    (line,) = stderr.splitlines()
    assert (status, stdout) == (1, "")
    assert str(folder / name) in line
    assert (FILES | MODELS)[name][-1] in line
    assert not (folder / "out").exists()


@pytest.mark.parametrize(
    "name", ["inflates", "inflates in parts", "encrypted", "deflate64", "shape", "header"]
)
def test_an_ignored_entry_is_never_opened(cli, folder, monkeypatch, name):
    opened, open_entry = set(), zipfile.ZipFile.open
    monkeypatch.setattr(
        zipfile.ZipFile, "open", lambda z, entry: opened.add(entry.filename) or open_entry(z, entry)
    )
    result = json.loads(
        cli("report", folder / f"{name}.npz", "-s", "int8", "--json", "--ignore", "odd")
    )
    assert ([row["tensor"] for row in result["tensors"]], result["skipped"]) == (["w"], [])
    assert (opened, cli.stderr) == ({"w.npy"}, "")


def test_what_is_only_listed_or_copied_may_exceed_the_memory(tmp_path):
    size = SPARE_BYTES + 2**26
    write_npz(tmp_path / "integers.npz", npy_start((size,), "'u1'"), size)
    write_sparse(tmp_path / "large.json", b'{"a": "', size)
    script = """
from pathlib import Path
from nbquant.checkpoint._output import copy_side_file
from nbquant.checkpoint._source import open_source
def attempt(path):
    if path.endswith(".npz"):
        return {tensor.name: tensor.size for tensor in open_source(path).tensors}
    copy_side_file(Path(path), copy := Path(path + ".copy"))
    size = copy.stat().st_size
    copy.unlink()
    return size
"""
    results = attempts_under_a_cap(script, {path.name: path for path in tmp_path.iterdir()})
    assert results == {"integers.npz": {"odd.0": size, "w": W.size}, "large.json": size}


def test_sparse_weights_may_inflate_to_any_size(tmp_path, monkeypatch):
    monkeypatch.setattr(_numpy_files, "_ALWAYS_INFLATED", 0)
    pruned = weights((512, 512), "float32")
    pruned[np.random.default_rng(1).random(pruned.shape) < 0.98] = 0
    np.savez_compressed(tmp_path / "pruned.npz", pruned=pruned, bias=np.zeros(10_000))
    bias, weight = open_source(tmp_path / "pruned.npz").tensors
    np.testing.assert_array_equal(weight.read(), pruned)
    np.testing.assert_array_equal(bias.read(), np.zeros(10_000))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_of_the_npy_format(tmp_path, version):
    with (tmp_path / "w.npy").open("wb") as file:
        np.lib.format.write_array(file, W.T, version)
    (tensor,) = open_source(tmp_path / "w.npy").tensors
    np.testing.assert_array_equal(tensor.read(), W.T)


def test_any_flipped_byte_of_an_npz_is_refused_or_harmless(tmp_path):
    np.savez_compressed(buffer := io.BytesIO(), w=W[0, :4])
    content, path, refused = buffer.getvalue(), tmp_path / "w.npz", 0
    for at, byte in enumerate(content):
        path.write_bytes(content[:at] + bytes([byte ^ 0xFF]) + content[at + 1 :])
        try:
            arrays = [tensor.read() for tensor in open_source(path).tensors]
        except ValueError:
            refused += 1
        else:
            np.testing.assert_array_equal(arrays, [W[0, :4]], f"byte {at}")
    assert refused > len(content) / 2


@pytest.mark.parametrize("pattern", ["re:" + "(" * 5000, "re:a{99999999999}"], ids=["deep", "long"])
def test_a_pattern_that_is_too_much_for_the_parser(cli, model, pattern):
    assert "not a valid regex" in cli.fails("report", model, "--ignore", pattern)


def test_a_shard_size_beyond_any_float(cli, capsys, model, out):
    with pytest.raises(SystemExit, match="2"):
        cli("compress", model, out, "--shard-size", "9" * 400)
    assert "must be a size" in capsys.readouterr().err


def test_the_home_of_nobody(cli):
    assert "no file or folder" in cli.fails("report", "~no such user/w.npy")
