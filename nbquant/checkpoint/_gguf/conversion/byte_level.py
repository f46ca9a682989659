"""Byte-level BPE, from tokenizer.json."""

from typing import Any

from gguf import TokenType

from nbquant.checkpoint._gguf.conversion.settings import Settings, cannot_convert, steps_of
from nbquant.checkpoint._gguf.conversion.vocabulary import Vocabulary

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
_MARKS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA_3 = "|".join((_WORDS, r"\p{N}{1,3}", _MARKS + r"[\r\n]*", _SPACES))
_QWEN_2 = "|".join((_WORDS, r"\p{N}", _MARKS + r"[\r\n]*", _SPACES))
_TEKKEN = "|".join((_CASED_WORDS, r"\p{N}", _MARKS + r"[\r\n/]*", _SPACES))

#: The splitters that are built into llama.cpp, by their steps and by whether a word that is a
#: token skips the merges.
_SPLITTERS = {
    (("bytes of words",), False): "gpt-2",
    (("digits", "bytes of words"), False): "smollm",
    ((_LLAMA_3, "bytes"), True): "llama-bpe",
    ((_LLAMA_3, "bytes"), False): "smaug-bpe",
    ((_QWEN_2, "bytes"), False): "qwen2",
    ((_TEKKEN, "bytes"), True): "tekken",
}
_PLAIN_BPE = {
    **{"type": ("BPE",), "dropout": (0,), "byte_fallback": (False,)},
    **{"continuing_subword_prefix": ("",), "end_of_word_suffix": ("",)},
}


def is_byte_level(tokenizer: Settings) -> bool:
    steps = steps_of(tokenizer.get("pre_tokenizer"), "pretokenizers")
    return any(isinstance(step, dict) and step.get("type") == "ByteLevel" for step in steps)


def read_byte_level(tokenizer: Settings, options: Settings) -> Vocabulary:
    model = tokenizer.part("model")
    model.require(_PLAIN_BPE)
    # llama.cpp does not normalize, and nearly all text is in NFC as it comes.
    if steps_of(tokenizer.get("normalizer"), "normalizers") not in ([], [{"type": "NFC"}]):
        raise cannot_convert(f"{tokenizer.path} has an unsupported normalizer")
    steps = tuple(map(_step, steps_of(tokenizer.get("pre_tokenizer"), "pretokenizers")))
    splitter = _SPLITTERS.get((steps, bool(model.get("ignore_merges"))))
    if splitter is None:
        raise cannot_convert(f"{tokenizer.path} has an unknown pre-tokenizer")
    if "bytes of words" in steps:
        # For these splitters, transformers lets the config overrule tokenizer.json.
        options.require({"add_prefix_space": (False,)})
    ids, merges = model.part("vocab").values, model.get("merges")
    if not (merges and isinstance(merges, list) and all(type(id) is int for id in ids.values())):
        raise ValueError(f"{tokenizer.path} needs a vocab from tokens to ids, and a list of merges")
    tokens = {id: (text, TokenType.NORMAL) for text, id in ids.items()}
    if len(tokens) < len(ids):
        raise ValueError(f"{tokenizer.path} gives two tokens the same id")
    keys = {"model": "gpt2", "pre": splitter, "merges": [_merge(m, tokenizer) for m in merges]}
    return Vocabulary(tokens, keys)


def _step(step: Any) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "bytes of words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"pattern": {"Regex": str(regex)}, "behavior": "Isolated", "invert": False}:
            return regex
    return "unknown"


def _merge(merge: Any, tokenizer: Settings) -> str:
    match merge:
        case [str(left), str(right)]:
            merge = f"{left} {right}"
    if not (isinstance(merge, str) and merge.count(" ") == 1):
        raise cannot_convert(f"{tokenizer.path} has the unsupported merge {merge!r}")
    return merge
