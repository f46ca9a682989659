"""Writes a checkpoint so that it appears whole or not at all."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nbquant._saving.archive import write_tensors
from nbquant.checkpoint._files import json_encoding
from nbquant.checkpoint._source import CONFIG, INDEX, WEIGHTS

#: What tools generate for a checkpoint. A README, a licence or code may be somebody's own work.
_GENERATED = re.compile(
    r"model(-[0-9]+-of-[0-9]+)?\.safetensors|model\.safetensors\.index\.json"
    r"|((generation|tokenizer|(video_)?(pre)?processor)_)?config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|chat_template)\.json|chat_template\.jinja"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model"
)
_MOST_NAMES = 5


@dataclass(frozen=True)
class Destination:
    #: Resolved.
    path: Path
    force: bool
    #: The side files of the new checkpoint, relative to it.
    side_files: Collection[Path]

    def check_apart_from(self, folder: Path, files: Sequence[Path]) -> None:
        """`files` are the source's, which may be links that leave its `folder`."""
        out = self.path
        if _is_within(out, folder) or any(_is_within(path, out) for path in (folder, *files)):
            raise ValueError(
                f"the output {out} overlaps the source {folder}: choose another folder"
            )

    def check_replaceable(self) -> None:
        """Passes nothing, an empty folder, and with `force` a checkpoint that has nothing else."""
        out = self.path
        if not out.exists():
            return
        if not out.is_dir():
            raise FileExistsError(f"the output {out} exists and is not a folder")
        if _is_within(Path.cwd(), out):
            raise ValueError(
                f"the output {out} holds the working directory, so it cannot be replaced"
            )
        if os.path.ismount(out):
            raise ValueError(f"the output {out} is a mount point: choose a folder inside it")
        if not any(out.iterdir()):
            return
        if not ((out / CONFIG).is_file() and any((out / n).is_file() for n in (WEIGHTS, INDEX))):
            raise FileExistsError(
                f"the output {out} is neither empty nor a checkpoint: choose another folder"
            )
        if others := [str(path) for path in self._foreign_paths(out)]:
            names = ", ".join(others[:_MOST_NAMES] + ["..."] * (len(others) > _MOST_NAMES))
            raise FileExistsError(
                f"the output {out} holds more than a checkpoint, so it is not replaced: "
                f"move {names}, or choose another folder"
            )
        if not self.force:
            raise FileExistsError(f"the output {out} exists: use --force to replace it")

    def _foreign_paths(self, folder: Path) -> Iterator[Path]:
        """What is not generated, and would have no successor in the new checkpoint."""
        for path in sorted(folder.iterdir()):
            name = path.relative_to(self.path)
            if not path.is_dir():
                if not (name in self.side_files or _GENERATED.fullmatch(str(name))):
                    yield name
            elif any(name in file.parents for file in self.side_files):
                yield from self._foreign_paths(path)
            else:
                yield name


@contextlib.contextmanager
def staged(destination: Destination) -> Iterator[Path]:
    """Yields an empty folder, which takes the destination's place if the block succeeds."""
    out = destination.path
    out.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".nbquant-", dir=out.parent))
    new, old = scratch / "partial", scratch / "previous"
    try:
        new.mkdir()
        yield new
        if out.exists():
            _flush(new)
            destination.check_replaceable()  # Files may have arrived meanwhile.
            shutil.copymode(out, new)
            out.rename(old)
        new.rename(out)
    except OSError as error:
        raise OSError(f"nothing was written to {out}: {error}") from error
    finally:
        if old.exists() and new.exists():
            old.rename(out)  # If this fails too, the old checkpoint stays in the scratch folder.
        shutil.rmtree(scratch, ignore_errors=True)


def write_weights(folder: Path, modules: Iterable[Mapping[str, np.ndarray]], limit: int) -> None:
    """Holds one shard at a time. A module is never split, so only a lone one exceeds `limit`."""
    shards: list[dict[str, int]] = []
    pending: dict[str, np.ndarray] = {}

    def write_shard() -> None:
        write_tensors(folder / str(len(shards)), pending, {"format": "pt"}, label="the weights")
        shards.append({name: array.nbytes for name, array in pending.items()})
        pending.clear()

    held = 0
    for arrays in modules:
        size = sum(array.nbytes for array in arrays.values())
        if pending and held + size > limit:
            write_shard()
            held = 0
        pending.update(arrays)
        held += size
        del arrays  # Otherwise a written module would live on while the next one is made.
        if held >= limit:
            write_shard()
            held = 0
    if pending:
        write_shard()
    _name_shards(folder, shards)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="ascii")


def copy_side_file(source: Path, destination: Path) -> None:
    """Copies in pieces and parses nothing, so a side file may have any size."""
    destination.parent.mkdir(exist_ok=True)
    if source.suffix == ".json":
        # transformers reads JSON as UTF-8 without a byte-order mark.
        with (
            contextlib.suppress(UnicodeError),
            source.open(encoding=json_encoding(source), newline="") as text,
            destination.open("w", encoding="utf-8", newline="") as copy,
        ):
            shutil.copyfileobj(text, copy)
            return
    shutil.copyfile(source, destination)


def _name_shards(folder: Path, shards: Sequence[Mapping[str, int]]) -> None:
    if len(shards) == 1:
        (folder / "0").rename(folder / WEIGHTS)
        return
    weight_map = {}
    for number, sizes in enumerate(shards):
        name = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(number)).rename(folder / name)
        weight_map.update(dict.fromkeys(sizes, name))
    total_size = sum(sum(sizes.values()) for sizes in shards)
    write_json(folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})


def _flush(folder: Path) -> None:
    """The old checkpoint must outlive any chance that the new one is not on the disk."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def _is_within(path: Path, folder: Path) -> bool:
    """Compares the folders themselves, since links and letter case give one many names."""
    path = path.resolve()
    return folder.exists() and any(p.exists() and p.samefile(folder) for p in (path, *path.parents))
