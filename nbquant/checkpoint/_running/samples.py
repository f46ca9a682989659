"""Cuts a text into samples of tokens, all of one length."""

from pathlib import Path
from typing import Any

import torch
import transformers

from nbquant.checkpoint._running.errors import as_refusal, quietly
from nbquant.checkpoint._text import DEFAULT_LENGTH, Chat, Text

#: Nearly always enough, so that a text is read once.
_CHARACTERS_A_TOKEN = 6


def samples_of(text: Text, folder: Path, model: Any, most: int) -> torch.Tensor:
    """A row for each sample, from the start of the text. `most` counts unless the text names one.

    If the tokenizer begins a text with a token of its own, that replaces the first of each sample.
    """
    with as_refusal(f"the tokenizer of {folder} cannot be loaded"), quietly():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        probe = tokenizer("a").input_ids
    # Without its files, transformers makes a tokenizer that knows only special tokens.
    if set(probe) <= set(tokenizer.all_special_ids):
        raise ValueError(f"{folder} has no tokenizer, such as a tokenizer.json")
    settings = model.config.get_text_config()
    length = _length(text, getattr(settings, "max_position_embeddings", None))
    first = probe[:1] * (probe[0] == tokenizer.bos_token_id)
    wanted = text.samples or most
    tokens = _tokens(text, tokenizer, wanted * length)
    tokens = tokens if tokens[:1] == first else first + tokens
    count = min(len(tokens) // length, wanted)
    if count < (needed := text.samples or 1):
        raise ValueError(
            f"{text.path} is too short: it has {len(tokens):,} tokens, and {needed:,} x {length:,} "
            f"are needed. Give more text, or {'fewer --samples or ' * (needed > 1)}a lower "
            "--sample-length"
        )
    samples = torch.tensor(tokens[: count * length]).view(count, length)
    samples[:, : len(first)] = torch.tensor(first, dtype=samples.dtype)
    if (largest := int(samples.max())) >= (known := model.get_input_embeddings().num_embeddings):
        raise ValueError(f"the tokenizer gives the token {largest}, and the model has only {known}")
    return samples


def _length(text: Text, context: Any) -> int:
    if not (isinstance(context, int) and context > 1):
        return text.length or DEFAULT_LENGTH
    if text.length and text.length > context:
        raise ValueError(
            f"the sample length must be at most the model's context of {context}, not {text.length}"
        )
    return text.length or min(DEFAULT_LENGTH, context)


def _tokens(text: Text, tokenizer: Any, count: int) -> list[int]:
    """All of the text's, or else so many more than `count` that none of those is cut short."""
    characters = (count + 64) * _CHARACTERS_A_TOKEN
    while True:
        documents, is_whole = text.start(characters)
        tokens: list[int] = []
        for document in documents:
            if tokens and isinstance(document, str) and tokenizer.eos_token_id is not None:
                tokens.append(tokenizer.eos_token_id)
            rendered = document if isinstance(document, str) else _chat(text, tokenizer, document)
            tokens += tokenizer(rendered, add_special_tokens=False, verbose=False).input_ids
        if is_whole or len(tokens) >= count + 64:
            return tokens
        characters *= 4


def _chat(text: Text, tokenizer: Any, messages: Chat) -> str:
    if not tokenizer.chat_template:
        raise ValueError(f"{text.path} has chat messages, but the model has no chat template")
    with as_refusal(f"the model's chat template refuses messages of {text.path}"):
        return tokenizer.apply_chat_template(messages, tokenize=False)
