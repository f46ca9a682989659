"""The text that a model is run on: a UTF-8 file, or JSON Lines of texts or chat messages."""

import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeAlias

from nbquant._base import checks
from nbquant._base.limits import JsonLimits
from nbquant.checkpoint._files import check_readable

Chat: TypeAlias = list[dict[str, Any]]

DEFAULT_LENGTH = 512
CALIBRATION_SAMPLES = 128
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_LINE_LIMITS = JsonLimits(size=16_000_000, values=1_000_000)
_FORMS = 'a string, {"text": "..."} or {"messages": [{"role": "user", "content": "..."}, ...]}'


@dataclass(frozen=True)
class Text:
    path: Path
    #: How many samples to take, and the tokens in each. None leaves it to the text and the model.
    samples: int | None
    length: int | None

    @classmethod
    def checked(cls, name: str, path: Any, samples: Any, length: Any) -> Self:
        """Also reads the start of the file, so that a wrong one is refused before a download."""
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"{name} must be the path of a text file, not {path!r}")
        text = cls(
            Path(os.path.expanduser(path)),
            None if samples is None else checks.integer("samples", samples, 1),
            None if length is None else checks.integer("the sample length", length, 2),
        )
        if not text.path.exists() or text.path.is_dir():
            raise FileNotFoundError(f"there is no text file named '{path}'")
        check_readable(text.path)
        if not text.start(1 << 16)[0]:
            raise ValueError(f"{text.path} has no text")
        return text

    def start(self, characters: int) -> tuple[list[str | Chat], bool]:
        """The documents in about the first so many characters, and whether those are all."""
        documents, size = [], 0
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                if self.path.suffix.lower() not in _JSON_LINES:
                    text = file.read(characters)
                    if "\0" in text:
                        raise UnicodeError("it has a NUL character")
                    return [text] * bool(text.strip()), len(text) < characters
                for document, length in self._lines(file):
                    documents.append(document)
                    if (size := size + length) >= characters:
                        return documents, False
        except UnicodeError as error:
            raise ValueError(f"{self.path} must be UTF-8 text: {error}") from None
        return documents, True

    def _lines(self, file: Any) -> Iterator[tuple[str | Chat, int]]:
        for number in itertools.count(1):
            line, place = file.readline(_LINE_LIMITS.size + 1), f"line {number} of {self.path}"
            if not line:
                return
            if "\0" in line:
                raise UnicodeError("it has a NUL character")
            if not line.strip():
                continue
            _LINE_LIMITS.check(place, line.encode())
            try:
                document = _document(json.loads(line))
                # An escape can spell half of a surrogate pair, which no tokenizer takes.
                json.dumps(document, ensure_ascii=False).encode()
            except ValueError as error:
                raise ValueError(f"{place} must be JSON Lines of {_FORMS}: {error}") from None
            if document and not (isinstance(document, str) and document.isspace()):
                yield document, len(line)


def _document(value: Any) -> str | Chat:
    match value:
        case [str() | {"text": _} | {"messages": _} as first, *_] if not _has_role(first):
            raise ValueError("it is one JSON array. Give each of its items a line")
        case {"messages": list(messages)} | list(messages):
            if not all(map(_is_message, messages)):
                raise ValueError("each message needs a role and a content")
            return messages
        case str(text) | {"text": str(text)}:
            return text
        case dict():
            raise ValueError(f"it has the keys {list(value)[:10]}, and no text or list of messages")
    raise ValueError(f"it is {json.dumps(value)[:40]}")


def _has_role(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value


def _is_message(value: Any) -> bool:
    """A template renders a content that is missing as nothing."""
    match value:
        case {"role": str(), "content": str() | list()} | {"role": str(), "tool_calls": list()}:
            return True
    return False
