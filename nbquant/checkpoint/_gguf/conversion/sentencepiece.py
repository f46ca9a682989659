"""SentencePiece's BPE, from tokenizer.model. Only that file has the scores that order merges.

It is a protocol buffer, of which so few fields matter that no library is needed.
"""

import io
import struct
from collections import defaultdict
from pathlib import Path
from typing import Any

from gguf import TokenType

from nbquant.checkpoint._files import CONFIG_LIMITS, check_readable
from nbquant.checkpoint._gguf.conversion.settings import Settings, cannot_convert, steps_of
from nbquant.checkpoint._gguf.conversion.vocabulary import Vocabulary

#: The numbers of fields: in the model, in a piece, and in the settings of the other two.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM, _SPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_CHARACTER_MAP, _ADDS_SPACE, _SQUEEZES_SPACES, _ESCAPES_SPACES = 2, 3, 4, 5
_UNIGRAM, _BPE = 1, 2
#: Wire types.
_VARINT, _COUNTED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}


def read_sentencepiece(path: Path) -> Vocabulary:
    check_readable(path)
    CONFIG_LIMITS.check_size(path, path.stat().st_size)
    try:
        model = _fields(path.read_bytes())
        pieces = [_message(piece) for piece in model[_PIECES]]
        tokens = [(piece[_TEXT].decode(), TokenType(piece.get(_TYPE, 1))) for piece in pieces]
        scores = [struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0] for piece in pieces]
        trainer, normalizer = _message(model[_TRAINER][-1]), _message(model[_NORMALIZER][-1])
    except (ValueError, LookupError, TypeError, AttributeError, struct.error):
        raise ValueError(f"{path} is not a SentencePiece model, or is truncated") from None
    for fault, is_present in {
        "is not BPE": trainer.get(_ALGORITHM, _UNIGRAM) != _BPE,
        "has no byte fallback": not trainer.get(_BYTE_FALLBACK),
        "ends words with their spaces": trainer.get(_SPACE_AS_SUFFIX),
        "normalizes text": normalizer.get(_CHARACTER_MAP) or normalizer.get(_SQUEEZES_SPACES, 1),
        "does not escape spaces": not normalizer.get(_ESCAPES_SPACES, 1),
    }.items():
        if is_present:
            raise cannot_convert(f"the SentencePiece model {path} {fault}")
    adds_space = bool(normalizer.get(_ADDS_SPACE, 1))
    keys = {"model": "llama", "pre": "default", "add_space_prefix": adds_space}
    return Vocabulary(dict(enumerate(tokens)), keys, scores)


def adds_space(tokenizer: Settings) -> bool:
    """Whether tokenizer.json puts a space before a text. Beyond that it may only mark spaces."""
    adds = marks = False
    steps = steps_of(tokenizer.get("normalizer"), "normalizers")
    for step in steps + steps_of(tokenizer.get("pre_tokenizer"), "pretokenizers"):
        match step:
            case {"type": "Prepend", "prepend": "▁"} if not adds:
                adds = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                marks = True
            case {"type": "Metaspace", "replacement": "▁", "split": False}:
                adds, marks = adds or step.get("prepend_scheme") != "never", True
            case _:
                raise cannot_convert(f"{tokenizer.path} has an unknown pre-tokenizer or normalizer")
    if not marks:
        raise cannot_convert(f"{tokenizer.path} does not mark spaces as tokenizer.model does")
    return adds


def _message(data: bytes) -> dict[int, Any]:
    return {number: values[-1] for number, values in _fields(data).items()}


def _fields(data: bytes) -> dict[int, list[Any]]:
    """The integers or bytes of each field."""
    stream, fields = io.BytesIO(data), defaultdict[int, list[Any]](list)
    while stream.tell() < len(data):
        number, wire_type = divmod(_varint(stream), 8)
        if wire_type == _VARINT:
            fields[number].append(_varint(stream))
            continue
        size = _varint(stream) if wire_type == _COUNTED else _FIXED_SIZES[wire_type]
        if size > len(data) - stream.tell():
            raise ValueError("a field goes past the end")
        fields[number].append(stream.read(size))
    return fields


def _varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = stream.read(1)
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError("an integer has more than 64 bits")
