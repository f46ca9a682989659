"""A model's tokenizer, its special tokens and its chat templates, as GGUF keys."""

import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import TokenType

from nbquant._base.limits import JsonLimits
from nbquant.checkpoint._files import CONFIG_LIMITS, check_readable, read_json
from nbquant.checkpoint._gguf.conversion.byte_level import is_byte_level, read_byte_level
from nbquant.checkpoint._gguf.conversion.sentencepiece import adds_space, read_sentencepiece
from nbquant.checkpoint._gguf.conversion.settings import Settings, cannot_convert, steps_of
from nbquant.checkpoint._gguf.conversion.vocabulary import Vocabulary

_TOKENIZER_LIMITS = JsonLimits(size=100_000_000, values=8_000_000)
#: transformers' names, and GGUF's.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
#: What transformers' classes for these families fall back on. llama.cpp falls back on fixed ids.
_USUAL = {"bos": ("<s>", "<|endoftext|>"), "eos": ("</s>", "<|endoftext|>"), "unk": ("<unk>",)}
#: llama.cpp ends a reply at these without being told.
_KNOWN_ENDS = re.compile(r"<\|(eot_id|eom_id|im_end|end|endoftext|end_of_text)\|>|<end_of_turn>")
_LOWEST_SCORE = -10_000.0


def tokenizer_keys(folder: Path, config: Settings, rows: int) -> dict[str, Any]:
    """There is a token for each of the embedding's `rows`."""
    path = folder / "tokenizer.json"
    tokenizer = Settings(read_json(path, _TOKENIZER_LIMITS) if path.exists() else {}, path)
    options = Settings.read(folder / "tokenizer_config.json")
    vocabulary = _vocabulary(folder, tokenizer, options)
    added = list(_added_tokens(folder, tokenizer, options))
    tokens = _with_added_tokens(vocabulary, added)
    if strays := [id for id in tokens if not 0 <= id < rows]:
        raise ValueError(
            f"the tokenizer has the id {strays[0]}, but the embedding has only {rows} rows"
        )
    padded = [tokens.get(id) or (f"[PAD{id}]", TokenType.UNUSED) for id in range(rows)]
    texts = [text for text, _ in padded]
    ids = {text: id for id, text in enumerate(texts)}
    if len(ids) < rows:
        twice = next(text for id, text in enumerate(texts) if ids[text] != id)
        raise ValueError(f"the tokenizer has two ids for {twice!r}")
    for text, id in tokenizer.part("model").part("vocab").values.items():
        # A fine-tune may have changed this file, and left tokenizer.model as it was.
        if id != ids.get(text) and not any(token["id"] == id for token in added):
            raise cannot_convert(f"{path} and tokenizer.model disagree about the token {text!r}")
    keys: dict[str, Any] = vocabulary.keys | {
        "tokens": texts,
        "token_type": np.array([type for _, type in padded], np.int32),
        **_special_ids(folder, config, options, texts, ids),
    }
    if (scores := vocabulary.scores) is not None:
        keys["scores"] = np.array(scores + [_LOWEST_SCORE] * (rows - len(scores)), np.float32)
        if tokenizer.values:
            keys["add_space_prefix"] = adds_space(tokenizer)
        keys["add_space_prefix"] &= options.get("add_prefix_space") is not False
    if tokenizer.values:
        keys |= _ends_of_post_processor(tokenizer, ids)
    else:
        keys["add_bos_token"] = bool(options.get("add_bos_token", True))
        keys["add_eos_token"] = bool(options.get("add_eos_token"))
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return keys | _chat_templates(folder, options)


def _vocabulary(folder: Path, tokenizer: Settings, options: Settings) -> Vocabulary:
    if is_byte_level(tokenizer):
        return read_byte_level(tokenizer, options)
    if (folder / "tokenizer.model").exists():
        return read_sentencepiece(folder / "tokenizer.model")
    if tokenizer.part("model").get("byte_fallback"):
        # transformers 5 no longer saves that file, and llama.cpp's script would lose the scores.
        raise ValueError(
            f"{folder} has no tokenizer.model, whose scores llama.cpp needs for a SentencePiece "
            "tokenizer: copy it there from the base model"
        )
    raise cannot_convert(
        f"{folder} has neither a byte-level tokenizer.json nor SentencePiece's tokenizer.model"
    )


def _added_tokens(folder: Path, tokenizer: Settings, options: Settings) -> Iterator[Any]:
    """From the oldest kind of file to the newest, which has the last word."""
    for text, id in Settings.read(folder / "added_tokens.json").values.items():
        yield {"id": id, "content": text}
    for id, token in options.part("added_tokens_decoder").values.items():
        yield token | {"id": int(id)} if id.isdecimal() and isinstance(token, dict) else token
    listed = tokenizer.get("added_tokens", [])
    yield from listed if isinstance(listed, list) else [listed]


def _with_added_tokens(
    vocabulary: Vocabulary, added: list[Any]
) -> dict[int, tuple[str, TokenType]]:
    tokens, fussy = dict(vocabulary.tokens), []
    for token in added:
        match token:
            case {"id": int(id), "content": str(text)} if text:
                is_control = token.get("special") or re.fullmatch(r"<\|.*\|>", text)
                if tokens.get(id) not in ((text, TokenType.UNKNOWN), (text, TokenType.CONTROL)):
                    tokens[id] = text, TokenType.CONTROL if is_control else TokenType.USER_DEFINED
                fussy += [text] * any(map(token.get, ("lstrip", "rstrip", "single_word")))
            case _:
                raise ValueError(f"an added token needs an id and its content, unlike {token!r}")
    if fussy:
        warnings.warn(
            f"llama.cpp ignores lstrip, rstrip and single_word, which {fussy[0]!r} has",
            stacklevel=2,
        )
    return tokens


def _special_ids(
    folder: Path, config: Settings, options: Settings, texts: list[str], ids: Mapping[str, int]
) -> dict[str, int]:
    def ids_in(settings: Settings, role: str) -> list[int]:
        value = settings.get(f"{role}_token_id")
        values = value if isinstance(value, list) else [value]
        return [id for id in values if type(id) is int and 0 <= id < len(texts)]

    found, named = {}, Settings.read(folder / "special_tokens_map.json")
    generation = Settings.read(folder / "generation_config.json")
    for role, key in _ROLES.items():
        token = options.get(f"{role}_token", named.get(f"{role}_token"))
        text = token.get("content") if isinstance(token, dict) else token
        candidates = [ids[text]] if isinstance(text, str) and text in ids else ids_in(config, role)
        candidates += ids_in(generation, role) + [ids[t] for t in _USUAL.get(role, ()) if t in ids]
        if candidates:
            found[key] = candidates[0]
    if "eos" not in found:
        warnings.warn(
            f"llama.cpp will end a text at an arbitrary token: give {options.path} an eos_token",
            stacklevel=2,
        )
    ends = ids_in(generation, "eos") + ids_in(config, "eos")
    others = [id for id in ends if id != found.get("eos") and not _KNOWN_ENDS.fullmatch(texts[id])]
    # llama.cpp also stops at the end of a turn and of a message.
    found.update(zip(("eot", "eom"), dict.fromkeys(others), strict=False))
    return {f"{key}_token_id": id for key, id in found.items()}


def _ends_of_post_processor(tokenizer: Settings, ids: Mapping[str, int]) -> dict[str, int]:
    """The tokens that are put around a text."""
    keys: dict[str, int] = {"add_bos_token": False, "add_eos_token": False}
    problem = f"{tokenizer.path} has an unsupported post-processor"
    for step in steps_of(tokenizer.get("post_processor"), "processors"):
        match step:
            case {"type": "ByteLevel"}:
                continue
            case {"type": "TemplateProcessing", "single": list(template)}:
                role = "bos"
            case _:
                raise cannot_convert(problem)
        for item in template:
            match item:
                case {"Sequence": _}:
                    role = "eos"
                case {"SpecialToken": {"id": str(text)}} if text in ids:
                    if keys[f"add_{role}_token"]:
                        raise cannot_convert(problem)
                    keys |= {f"add_{role}_token": True, f"{role}_token_id": ids[text]}
                case _:
                    raise cannot_convert(problem)
    return keys


def _chat_templates(folder: Path, options: Settings) -> dict[str, Any]:
    """As in transformers, files take precedence over the config."""
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    templates = {name: _text_of(path) for name, path in files.items()}
    listed = [] if files else options.get("chat_template", [])
    for entry in listed if isinstance(listed, list) else [{"name": "default", "template": listed}]:
        match entry:
            case {"name": str(name), "template": str(template)}:
                templates[name] = template
            case _:
                raise ValueError(
                    f"the chat_template of {options.path} must be text, or named texts"
                )
    named = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in templates.items()}
    keys: dict[str, Any] = {}
    if "default" in named:
        keys["tokenizer.chat_template"] = named.pop("default")
    if named:
        keys["tokenizer.chat_templates"] = list(named)
    return keys | {f"tokenizer.chat_template.{name}": text for name, text in named.items()}


def _text_of(path: Path) -> str:
    check_readable(path)
    CONFIG_LIMITS.check_size(path, path.stat().st_size)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
