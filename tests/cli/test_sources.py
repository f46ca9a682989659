"""What both commands accept as a source, and how they refuse the rest."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.cli.models import SHARDS, llama_tensors, read_index, snapshot, write_index, write_model

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture(params=["report", "compress"])
def refusal(request, cli, out):
    def refuse(source):
        error = cli.fails(request.param, source, *[out] * (request.param == "compress"))
        assert not out.exists()
        return error

    return refuse


class Tripwire:
    """Makes a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-1], "truncated"),
        (lambda content: content[:100], "truncated"),
        (lambda content: b"", "truncated"),
        (lambda content: content + b"\0", "damaged"),
        (lambda content: content.replace(b"[64,64]", b"[64,65]"), "damaged"),
        (lambda content: LFS_POINTER, "git lfs pull"),
        (lambda content: (2**62).to_bytes(8, "little") + content[8:], "oversized header"),
        (lambda content: pickle.dumps({}), "pickle"),
    ],
)
def test_a_damaged_shard_is_named(refusal, sharded, damage, message):
    shard = sharded / SHARDS[1]
    shard.write_bytes(damage(shard.read_bytes()))
    error = refusal(sharded)
    assert str(shard) in error
    assert message in error.replace(str(shard), "")


def test_a_missing_shard(refusal, sharded):
    (sharded / SHARDS[1]).unlink()
    assert f"{SHARDS[1]} is missing" in refusal(sharded)


@pytest.mark.parametrize("name", ["../model/{}", "a/../../model/{}", "..\\model\\{}", "C:{}", None])
def test_a_shard_outside_the_folder(refusal, sharded, model, name):
    shard = name.format("model.safetensors") if name else str(model / "model.safetensors")
    write_index(sharded, dict.fromkeys(llama_tensors(), shard))
    assert f"{shard!r}, which is outside" in refusal(sharded)


def test_an_index_that_disagrees_with_its_shards(refusal, sharded):
    weight_map = read_index(sharded)["weight_map"]
    write_index(sharded, weight_map | {"lost.weight": SHARDS[0]})
    assert f"{SHARDS[0]} lacks lost.weight" in refusal(sharded)
    write_index(sharded, weight_map)
    save_file(llama_tensors(), sharded / SHARDS[0])
    assert "is in both" in refusal(sharded)


@pytest.mark.parametrize("text", ["", "{", "[]", "{}", '{"weight_map": {"a": 1}}', "[" * 10**5])
def test_a_malformed_index(refusal, sharded, text):
    (sharded / "model.safetensors.index.json").write_text(text)
    assert "model.safetensors.index.json" in refusal(sharded)


def test_nothing_is_unpickled(cli, refusal, model, tmp_path):
    tripwire = Tripwire(tmp_path / "tripped")
    (model / "model.safetensors").unlink()
    for name in ("pytorch_model.bin", "raw.npy"):
        (model / name).write_bytes(pickle.dumps(tripwire))
    np.save(model / "objects.npy", np.array([tripwire]))
    np.savez(model / "objects.npz", x=np.array([tripwire]))
    assert "pytorch_model.bin is a pickle" in refusal(model)
    for name in ("pytorch_model.bin", "raw.npy"):
        assert "pickle" in refusal(model / name).partition(name)[2]
    for name in ("objects.npy", "objects.npz"):
        assert name in refusal(model / name)
        assert "(pickled objects)" in cli.fails("report", model / name)
    assert not tripwire.path.exists()


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("length", [0, 20, -30])
def test_a_truncated_numpy_file(cli, tmp_path, save, length):
    save(tmp_path / "x", np.ones(100))
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:length])
    assert str(path) in cli.fails("report", path)


def test_sources_that_are_no_model(refusal, model, tmp_path):
    assert "neither model.safetensors nor" in refusal(tmp_path)
    assert "not a .safetensors" in refusal(model / "config.json")
    assert "no file or folder" in refusal(tmp_path / "absent")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_text_and_unusual_paths_change_nothing(cli, tmp_path, encoding):
    plain = write_model(tmp_path / "plain", llama_tensors(), shards=2, note="é")
    unusual = write_model(tmp_path / "mon modèle [1]", llama_tensors(), shards=2, note="é")
    for path in unusual.glob("*.json"):
        text = json.dumps(json.loads(path.read_bytes()), ensure_ascii=False)
        text = text if path.name == "tokenizer.json" else text.replace(", ", ",\r\n")
        path.write_bytes(text.encode(encoding))
    cli("compress", plain, tmp_path / "out")
    cli("compress", unusual, tmp_path / "été 2" / "sortie")
    assert snapshot(tmp_path / "été 2" / "sortie") == snapshot(tmp_path / "out")
