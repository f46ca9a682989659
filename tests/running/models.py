"""Tiny causal language models that transformers saves, with a tokenizer, and a text for them.

Importing this skips a test module unless torch and transformers are installed.
"""

import pydoc_data.topics

import pytest

from tests.gguf_files.folders import ROWS, edit_json, write_byte_level

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

#: Over 10,000 tokens of the Python Language Reference.
TEXT = "\n".join(pydoc_data.topics.topics[topic] for topic in ("objects", "execmodel", "types"))
CHAT_TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
CONTEXT = 128

_SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 3, "vocab_size": ROWS}
_SIZES |= {"max_position_embeddings": CONTEXT, "bos_token_id": 600, "eos_token_id": 601}
#: Each counts only for a config that has it.
_OPTIONAL = {
    **dict.fromkeys(("intermediate_size", "ffn_dim", "ffn_hidden_size"), 128),
    **dict.fromkeys(("moe_intermediate_size", "word_embed_proj_dim"), 64),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **{"num_experts_per_tok": 2, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": None},
}
_WINDOWS = {"sliding_window": 8}
_OF_TYPE = {
    "gemma2": _WINDOWS,
    "gemma3_text": _WINDOWS | {"sliding_window_pattern": 2},
    "deepseek_v3": {
        **{"q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 4, "head_dim": 8},
        **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
        **{"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    },
}


def save_model(folder, model_type="llama", *, dtype="float32", seed=0, adds_bos=False, **settings):
    """Returns `folder`. It has 3 blocks of width 64, unless `settings` change the config.

    The weights are large enough for attention to matter, and no two tensors are alike.
    """
    known = transformers.AutoConfig.for_model(model_type).to_dict()
    optional = {key: value for key, value in _OPTIONAL.items() if key in known}
    settings = _SIZES | optional | _OF_TYPE.get(model_type, {}) | settings
    return _save(
        folder, transformers.AutoConfig.for_model(model_type, **settings), dtype, seed, adds_bos
    )


def save_with_tower(folder, width=64):
    """A Gemma 3 whose vision tower has as many blocks as its language model."""
    text = _SIZES | {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
    vision = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 4}
    vision |= {"num_hidden_layers": 3, "image_size": 28, "patch_size": 14, "vision_use_head": False}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    return _save(folder, config)


def _save(folder, config, dtype="float32", seed=0, adds_bos=False):
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(float(tensor.ndim == 1 and "weight" in name), 0.15, generator=generator)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    write_tokenizer(folder, adds_bos=adds_bos)
    return folder


def write_tokenizer(folder, *, adds_bos=False, chat_template=CHAT_TEMPLATE):
    """Returns it, as one of the tokenizers library."""
    tokenizer = write_byte_level(folder, adds_bos=adds_bos)
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class="PreTrainedTokenizerFast",
        eos_token="</s>",
        chat_template=chat_template,
    )
    return tokenizer


def write_text(path):
    path.write_text(TEXT, encoding="utf-8")
    return path


def load(folder):
    """As transformers does, in float32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.eval().requires_grad_(False)
