"""What both kinds of tokenizer come down to."""

from dataclasses import dataclass
from typing import Any

from gguf import TokenType


@dataclass(frozen=True)
class Vocabulary:
    #: By id: the text and the type.
    tokens: dict[int, tuple[str, TokenType]]
    #: Those under `tokenizer.ggml.` that say how text is split and merged.
    keys: dict[str, Any]
    #: By id, for SentencePiece: the higher, the sooner a piece is merged.
    scores: list[float] | None = None
