"""Finds the files of a source: one file, a model folder, or a model on the Hugging Face Hub."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath

from nbquant.checkpoint._files import (
    INDEX_LIMITS,
    PICKLE_SUFFIXES,
    pickle_error,
    read_json,
    read_tensors,
)
from nbquant.checkpoint._tensor import Tensor

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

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
    source: str | os.PathLike[str], is_ignored: Callable[[str], bool] = lambda name: False
) -> Model:
    """Reads and checks every header, but no weights. An ignored entry of an `.npz` stays shut."""
    path = _locate(source)
    folder = path if path.is_dir() else path.parent if path.name in (WEIGHTS, INDEX) else None
    if path == folder:
        path = _entry_point(path)
    listed = _read_index(path) if path.name == INDEX else {}
    files = list(dict.fromkeys(listed.values())) if path.name == INDEX else [path]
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


def _locate(source: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(source))
    if source != "" and path.exists():
        return path
    # A mistyped path must not turn into a request to a server.
    is_path = path.parent.is_dir() or path.suffix in (".safetensors", ".npy", ".npz", ".json")
    if isinstance(source, str) and _HUB_NAME.fullmatch(source) and not is_path:
        return _download(source)
    raise FileNotFoundError(f"there is no file or folder named '{source}'")


def _download(name: str) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise ImportError(
            f"{name} is not a file or folder, and downloading it needs the hub extra: "
            "pip install 'nbquant[hub]'"
        ) from None
    wanted = ["model*.safetensors", f"{_SIDE_FOLDERS[0]}/*.safetensors", *_SIDE_FILES]
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
    except Exception as error:  # Its HTTP client's errors have no common base with its own.
        why = " ".join(str(error).split())
        raise OSError(f"{name} is not a file or folder, and its download failed: {why}") from error


def _entry_point(folder: Path) -> Path:
    """The file that transformers would start from."""
    for name in (WEIGHTS, INDEX):
        if os.path.lexists(folder / name):
            return folder / name
    for path in sorted(folder.iterdir()):
        if path.suffix in PICKLE_SUFFIXES and not any(folder.glob("*.safetensors")):
            raise pickle_error(path)
    raise FileNotFoundError(f"{folder} has neither {WEIGHTS} nor {INDEX}")


def _read_index(index: Path) -> dict[str, Path]:
    """The shard of each tensor."""
    weight_map = read_json(index, INDEX_LIMITS).get("weight_map")
    if not (isinstance(weight_map, dict) and all(isinstance(v, str) for v in weight_map.values())):
        raise ValueError(f"{index} needs a weight_map from tensor names to file names")
    paths = {shard: _shard_path(index, shard) for shard in dict.fromkeys(weight_map.values())}
    return {name: paths[shard] for name, shard in weight_map.items()}


def _shard_path(index: Path, shard: str) -> Path:
    if len(shard) > _LONGEST_SHARD_NAME:
        raise ValueError(
            f"{index} names a shard beyond the limit of {_LONGEST_SHARD_NAME:,} characters"
        )
    # The name is judged, not where a link leads: the Hub's cache is made of links that leave.
    # Windows' rules cover both kinds of slash.
    if PureWindowsPath(shard).anchor or ".." in PureWindowsPath(shard).parts:
        raise ValueError(f"{index} names the shard {shard!r}, which is outside its folder")
    path = index.parent / shard
    if not path.exists():
        raise FileNotFoundError(f"the shard {path} is missing")
    return path
