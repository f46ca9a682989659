"""Finds the files of a source: one file, a model folder, or a model on the Hugging Face Hub."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath

from nbquant.checkpoint._files import (
    CONFIG_LIMITS,
    INDEX_LIMITS,
    PICKLE_SUFFIXES,
    pickle_error,
    read_json,
    read_tensors,
)
from nbquant.checkpoint._hub import Repository
from nbquant.checkpoint._tensor import Tensor

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_INDEX_SUFFIX = ".safetensors.index.json"

#: What a model needs besides its weights: configs, templates, code, tokenizers and licences.
#: The patterns match in any letter case, here and on the Hub.
_SIDE_FILES = tuple(
    re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", pattern)
    for pattern in (
        *("*.json", "*.txt", "*.jinja", "*.py", "*.md"),
        *("*.model", "*.model.v*", "*.spm", "*.tiktoken", "*.tokenizer"),
        *("*.codes", "*.bpe", "*.vocab"),
        *("licen?e*", "*licen?e", "*licen?es", "notice*", "*notice", "*notices", "copying*"),
        *("copyright*", "use_policy*"),
        "spk_dict.pt",  # Qwen2.5-Omni does not load without its voices.
    )
)
#: The numbered modules of sentence-transformers, and named chat templates.
_SIDE_FOLDERS = ("[0-9]*_*", "*chat_templates")
_LONGEST_SHARD_NAME = 1000
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Model:
    #: None for a file that is not the whole of a model.
    folder: Path | None
    weight_files: list[Path]
    #: In the order of their names, with numbers in numerical order.
    tensors: list[Tensor]


def open_source(
    source: str | os.PathLike[str],
    is_ignored: Callable[[str], bool] = lambda name: False,
    revision: str | None = None,
    check_config: Callable[[Path], object] = lambda path: None,
) -> Model:
    """Reads and checks every header, but no weights. An ignored entry of an `.npz` stays shut.

    `check_config` can refuse a model on the Hub before its weights are downloaded.
    """
    path = _locate(source, revision, check_config)
    folder = path if path.is_dir() else path.parent if path.name in (WEIGHTS, INDEX) else None
    if path == folder:
        path = _entry_point(path)
    is_index = path.name.endswith(_INDEX_SUFFIX)
    listed = _read_index(path, folder or path.parent) if is_index else {}
    files = list(dict.fromkeys(listed.values())) if is_index else [path]
    tensors: list[Tensor] = []
    homes: dict[str, Path] = {}
    for file in files:
        for tensor in read_tensors(file, is_ignored):
            if homes.setdefault(tensor.name, file) != file:
                raise ValueError(f"{tensor.name} is in both {homes[tensor.name]} and {file}")
            tensors.append(tensor)
    for name, file in listed.items():
        if homes.get(name) != file:
            raise ValueError(f"{file} lacks {name}, which the index says it holds")
    return Model(folder, files, sorted(tensors, key=_natural_order))


def side_files(folder: Path) -> list[Path]:
    """The files that go with the model in `folder`, apart from its config and weights."""
    files = [
        path
        for path in folder.iterdir()
        if any(fnmatchcase(path.name, pattern) for pattern in _SIDE_FILES)
        and path.name != CONFIG
        and not path.name.lower().endswith(".index.json")
    ]
    files += [path for pattern in _SIDE_FOLDERS for path in folder.glob(f"{pattern}/*")]
    return sorted(path for path in files if not (path.is_dir() or path.name.startswith(".")))


def _natural_order(tensor: Tensor) -> str:
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(12), tensor.name)


def check_revision(revision: object) -> None:
    if not (revision is None or isinstance(revision, str)):
        raise TypeError(f"revision must be a branch, a tag, a commit or None, not {revision!r}")
    if revision == "":
        raise ValueError("the revision is empty: give a branch, a tag or a commit")


def check_has_no_revision(source: str | os.PathLike[str], revision: str | None) -> None:
    if revision is not None:
        raise ValueError(f"only a model on the Hub has revisions, and {source} is a local path")


def _locate(
    source: str | os.PathLike[str], revision: str | None, check_config: Callable[[Path], object]
) -> Path:
    path = Path(os.path.expanduser(source))
    if source != "" and path.exists():
        check_has_no_revision(source, revision)
        return path
    # A mistyped path must not turn into a request to a server.
    is_path = path.parent.is_dir() or path.suffix in (".safetensors", ".npy", ".npz", ".json")
    if isinstance(source, str) and _HUB_NAME.fullmatch(source) and not is_path:
        return _download(Repository(source, revision, CONFIG), check_config)
    raise FileNotFoundError(f"there is no file or folder named '{source}'")


def _download(repository: Repository, check_config: Callable[[Path], object]) -> Path:
    """Each file says which others are needed, so no variant of the weights comes along."""
    folder = repository.fetch([CONFIG])
    check_config(folder / CONFIG)
    for name in _entry_names(folder):
        if (repository.fetch([name]) / name).exists():
            if name.endswith(_INDEX_SUFFIX):
                repository.fetch(set(_weight_map(folder / name).values()))
            break
    else:
        raise FileNotFoundError(
            f"{repository.name} has no {' or '.join(_entry_names(folder))}. "
            "A pickle checkpoint can run code, and is never opened"
        )
    repository.fetch_if_online(_SIDE_FILES, ["*/*", ".*", "*.index.json"])
    repository.fetch_if_online([f"{name}/*" for name in _SIDE_FOLDERS], ["*/*/*", "*/.*"])
    return folder


def _entry_names(folder: Path) -> list[str]:
    """The files that transformers would start from, best first."""
    config = folder / CONFIG
    name = read_json(config, CONFIG_LIMITS).get("transformers_weights") if config.exists() else None
    if name is None:
        return [WEIGHTS, INDEX]
    if not (isinstance(name, str) and name.endswith((".safetensors", _INDEX_SUFFIX))):
        raise ValueError(
            f"the transformers_weights of {config} must name a safetensors file or index"
        )
    _check_shard_name(config, name)
    return [name]


def _entry_point(folder: Path) -> Path:
    names = _entry_names(folder)
    for name in names:
        if os.path.lexists(folder / name):
            return folder / name
    if len(names) == 1:
        raise FileNotFoundError(f"{folder / names[0]} is missing, though {CONFIG} names it")
    for path in sorted(folder.iterdir()):
        if path.suffix in PICKLE_SUFFIXES and not any(folder.glob("*.safetensors")):
            raise pickle_error(path)
    raise FileNotFoundError(f"{folder} has neither {WEIGHTS} nor {INDEX}")


def _read_index(index: Path, folder: Path) -> dict[str, Path]:
    """The shard of each tensor."""
    weight_map = _weight_map(index)
    paths = {shard: folder / shard for shard in dict.fromkeys(weight_map.values())}
    for path in paths.values():
        if not path.exists():
            raise FileNotFoundError(f"the shard {path} is missing")
    return {name: paths[shard] for name, shard in weight_map.items()}


def _weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json(index, INDEX_LIMITS).get("weight_map")
    if not (isinstance(weight_map, dict) and all(isinstance(v, str) for v in weight_map.values())):
        raise ValueError(f"{index} needs a weight_map from tensor names to file names")
    for shard in dict.fromkeys(weight_map.values()):
        _check_shard_name(index, shard)
    return weight_map


def _check_shard_name(index: Path, shard: str) -> None:
    if len(shard) > _LONGEST_SHARD_NAME:
        raise ValueError(
            f"{index} names a shard beyond the limit of {_LONGEST_SHARD_NAME:,} characters"
        )
    # The name is judged, not where a link leads: the Hub's cache is made of links that leave.
    # Windows' rules cover both kinds of slash.
    if PureWindowsPath(shard).anchor or ".." in PureWindowsPath(shard).parts:
        raise ValueError(f"{index} names the shard {shard!r}, which is outside its folder")
