"""Tiny tokenizers and model folders, made by the libraries that own their formats."""

import io
import json
import pydoc_data.topics

import numpy as np
import pytest
from safetensors.numpy import save_file

TEXT = (
    "It's 2024: I'LL pay $1234567.89 for   naïve café crème,\tdon't you?\n\n  "
    "日本語のテキスト 🦙🎉 camelCaseWord a/b//\n/c    the object's 007 value  "
)
_CORPUS = [*pydoc_data.topics.topics["objects"].splitlines(), *[TEXT] * 20]
ROWS = 640

#: As the models' own tokenizer.json files have them.
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def write_byte_level(folder, regex=None, digits=False, ignore_merges=False, adds_bos=False):
    tokenizers = pytest.importorskip("tokenizers")
    splitters = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=ignore_merges))
    # Trained on unsplit text, its merges cross every boundary, so a wrong splitter shows.
    tokenizer.pre_tokenizer = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=splitters.ByteLevel.alphabet(), max_token_length=6
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    steps = [splitters.Split(tokenizers.Regex(regex), "isolated")] if regex else []
    steps += [splitters.Digits(individual_digits=True)] * digits
    steps += [splitters.ByteLevel(add_prefix_space=False, use_regex=not regex)]
    tokenizer.pre_tokenizer = splitters.Sequence(steps)
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.add_tokens(["<think>"])
    if adds_bos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", bos_token="<s>", eos_token={"content": "</s>"})
    return tokenizer


def write_sentencepiece(folder, **options):
    sentencepiece = pytest.importorskip("sentencepiece")
    as_llama = {
        **{"model_type": "bpe", "byte_fallback": True, "split_digits": True},
        **{"normalization_rule_name": "identity", "remove_extra_whitespaces": False},
        **{"allow_whitespace_only_pieces": True, "character_coverage": 0.98},
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS),
        model_writer=model,
        **{"vocab_size": 500, "minloglevel": 2, "num_threads": 1} | as_llama | options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def write_llama(folder, **more_tensors):
    """One layer, and no tokenizer."""
    shapes = {f"self_attn.{name}_proj": (32, 32) for name in "qkvo"}
    shapes |= {f"mlp.{name}_proj": (32, 32) for name in ("gate", "up", "down")}
    shapes |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    shapes = {f"layers.0.{name}": shape for name, shape in shapes.items()}
    shapes |= {"embed_tokens": (ROWS, 32), "norm": (32,)}
    tensors = {f"model.{name}.weight": np.ones(shape, "f2") for name, shape in shapes.items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors | more_tensors, folder / "model.safetensors")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "vocab_size": ROWS, "max_position_embeddings": 512}
    edit_json(folder / "config.json", model_type="llama", tie_word_embeddings=True, **sizes)
    return folder


def edit_json(path, **changes):
    old = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    path.write_text(json.dumps(old | changes))
