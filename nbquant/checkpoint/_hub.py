"""Downloads chosen files of a model on the Hugging Face Hub, all from one commit."""

import glob
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any


class Repository:
    def __init__(self, name: str, revision: str | None, first_file: str) -> None:
        """Every download names `first_file` too, since the client warns of one that is empty."""
        try:
            import huggingface_hub
        except ImportError:
            raise ImportError(
                f"{name} is not a file or folder, and downloading it needs the hub extra: "
                "pip install 'nbquant[hub]'"
            ) from None
        self._hub, self.name, self._revision = huggingface_hub, name, revision
        self._first_file = first_file

    def fetch(self, files: Iterable[str]) -> Path:
        """Returns the folder that has those of `files` which the model has."""
        return self._download([glob.escape(file) for file in files], ())

    def fetch_if_online(self, patterns: Sequence[str], exceptions: Sequence[str]) -> None:
        """In a pattern, `*` crosses folders."""
        try:
            self._download(patterns, exceptions)
        except OSError as error:
            if not isinstance(error.__cause__, self._hub.errors.LocalEntryNotFoundError):
                raise
            why = str(error.__cause__).partition(" Re-run")[0]
            warnings.warn(f"only the cached files of {self.name} are used: {why}", stacklevel=2)

    def _download(self, patterns: Sequence[str], exceptions: Sequence[str]) -> Path:
        try:
            folder = self._hub.snapshot_download(
                self.name,
                revision=self._revision,
                allow_patterns=[self._first_file, *patterns],
                ignore_patterns=list(exceptions),
                tqdm_class=_fleeting(self._hub.utils.tqdm),
            )
        except Exception as error:  # Its HTTP client's errors have no common base with its own.
            why = " ".join(str(error).split())
            raise OSError(
                f"{self.name} is not a file or folder, and its download failed: {why}"
            ) from error
        # The folder is named after the commit. A branch could move between two downloads.
        self._revision = Path(folder).name
        return Path(folder)


def _fleeting(bar: Any) -> type:
    """A progress bar that shows only in a terminal, and is gone once its files have come."""

    class Fleeting(bar):
        def __init__(self, *arguments: Any, disable: bool | None = None, **options: Any) -> None:
            super().__init__(*arguments, disable=disable or None, **options | {"leave": False})

    return Fleeting
