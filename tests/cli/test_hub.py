"""Which files of a model on the Hub are downloaded."""

import json
import shutil
import sys
import types
from fnmatch import fnmatchcase

import pytest

from nbquant.checkpoint import compress
from tests.cli.models import LLAMA, SHARDS, read_index, snapshot, write_index

NAME = "owner/tiny-1.5B"


class NotCachedError(Exception):
    pass


class Hub:
    """Stands in for huggingface_hub. Serves the folders in `commits`, as links in a cache."""

    errors = types.SimpleNamespace(LocalEntryNotFoundError=NotCachedError)
    utils = types.SimpleNamespace(tqdm=object)

    def __init__(self, cache):
        self.cache, self.commits, self.branches = cache, {}, {None: "first"}
        self.requests, self.is_offline = [], False

    def snapshot_download(self, name, revision, allow_patterns, ignore_patterns, tqdm_class):
        self.requests.append((name, revision))
        commit = self.branches.get(revision, revision)
        if name != NAME or commit not in self.commits:
            raise RuntimeError("404 Client Error.\n\nRepository Not Found")
        for path in filter(lambda path: path.is_file(), self.commits[commit].rglob("*")):
            file = str(path.relative_to(self.commits[commit]))
            allowed, ignored = (
                any(fnmatchcase(file, pattern) for pattern in patterns)
                for patterns in (allow_patterns, ignore_patterns)
            )
            if allowed and not ignored and not (link := self.cache / commit / file).exists():
                if self.is_offline:
                    raise NotCachedError(f"{file} is missing")
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)
        return str(self.cache / commit)

    @property
    def files(self):
        folder = self.cache / "first"
        return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def hub(monkeypatch, tmp_path, sharded):
    hub = Hub(tmp_path / "cache")
    hub.commits["first"] = sharded
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    return hub


def test_a_model_whose_files_are_links(cli, hub, sharded, tmp_path, out):
    cli("compress", NAME, out)
    cli("compress", sharded, tmp_path / "local")
    assert snapshot(out) == snapshot(tmp_path / "local")
    assert not any(path.is_symlink() for path in out.iterdir())
    assert "overlaps" in cli.fails("compress", NAME, sharded, "--force")


def test_only_what_the_index_and_the_copy_rules_name(hub, sharded, out):
    (sharded / SHARDS[0]).rename(sharded / "part[1].safetensors")
    weight_map = read_index(sharded)["weight_map"]
    write_index(
        sharded, {k: v.replace(SHARDS[0], "part[1].safetensors") for k, v in weight_map.items()}
    )
    wanted = {path.name for path in sharded.iterdir()} | {"README.md", "1_Pooling/config.json"}
    others = ["model.fp16.safetensors", "pytorch_model.bin.index.json", "onnx/config.json"]
    for name in (
        "README.md",
        "1_Pooling/config.json",
        *others,
        "data/train_1/a.txt",
        "1_a/b/c.txt",
    ):
        (sharded / name).parent.mkdir(parents=True, exist_ok=True)
        (sharded / name).write_text("{}")
    compress(NAME, out)
    assert hub.files == wanted


@pytest.mark.parametrize("name", ["all.safetensors", "all.safetensors.index.json"])
def test_weights_that_the_config_names(hub, model, sharded, out, name):
    entry = (
        sharded / "model.safetensors.index.json" if "index" in name else model / "model.safetensors"
    )
    shutil.move(entry, sharded / name)
    (sharded / "config.json").write_text(json.dumps(LLAMA | {"transformers_weights": name}))
    assert len(compress(NAME, out).schemes) == 14
    assert (SHARDS[0] in hub.files) == ("index" in name)
    assert "transformers_weights" not in json.loads((out / "config.json").read_bytes())


@pytest.mark.parametrize("name", ["../model/model.safetensors", "model.bin", 3])
def test_weights_that_the_config_must_not_name(cli, model, sharded, out, name):
    (sharded / "config.json").write_text(json.dumps(LLAMA | {"transformers_weights": name}))
    assert "config.json" in cli.fails("compress", sharded, out)


def test_every_file_comes_from_the_commit_of_the_revision(cli, hub, model, tmp_path, out):
    hub.commits["second"], hub.branches["v2"] = model, "second"
    (model / "README.md").write_text("new")
    cli("compress", NAME, out, "--revision", "v2")
    assert (out / "README.md").read_text() == "new"
    assert {revision for _, revision in hub.requests[1:]} == {"second"}


def test_offline_a_side_file_may_be_missing_but_no_shard(cli, hub, sharded, tmp_path, out):
    compress(NAME, tmp_path / "online")
    (sharded / "README.md").write_text("never cached")
    hub.is_offline = True
    cli("compress", NAME, out)
    assert "README.md is missing" in cli.stderr
    assert snapshot(out) == snapshot(tmp_path / "online")
    (hub.cache / "first" / SHARDS[1]).unlink()
    assert SHARDS[1] in cli.fails("compress", NAME, tmp_path / "other")


@pytest.mark.parametrize("command", [["report"], ["compress", "out"]])
def test_failures(cli, hub, model, monkeypatch, command):
    def refusal(source):
        return cli.fails(command[0], source, *command[1:])

    monkeypatch.chdir(model.parent)
    assert "Repository Not Found" in refusal("owner/absent")
    for mistyped_path in ("model/absent", "absent", "absent/x.safetensors", "./owner/absent", ""):
        assert "no file or folder" in refusal(mistyped_path)
    assert hub.requests == [("owner/absent", None)]
    (hub.commits["first"] / "model.safetensors.index.json").unlink()
    assert "has no model.safetensors" in refusal(NAME)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "nbquant[hub]" in refusal("owner/absent")
    assert not (model.parent / "out").exists()
