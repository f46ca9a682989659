"""What llama.cpp must know of each family. A new one is a function and a line in `_FAMILIES`."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from nbquant.checkpoint._gguf.conversion import rope
from nbquant.checkpoint._gguf.conversion.settings import Settings, cannot_convert
from nbquant.checkpoint._gguf.metadata import Scalar

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Description:
    """Modules go by their names in GGUF, and those of a layer without `blk.N.`."""

    architecture: str
    layers: int
    #: Without the architecture's prefix.
    keys: dict[str, Scalar]
    #: The shape of each module's weight, outside the layers and in each. The head is implied.
    outer: Shapes
    inner: Shapes
    biased: tuple[str, ...] = ()
    is_tied: bool = False
    #: For the modules whose values llama.cpp wants in another order.
    reorder: dict[str, Callable[[np.ndarray], np.ndarray]] = field(default_factory=dict)
    #: Whether the source has the matrices of layers with a row for each input.
    is_transposed: bool = False
    #: Tensors that the source does not have.
    computed: dict[str, np.ndarray] = field(default_factory=dict)


def family_of(config: Settings) -> str:
    family = config.get("model_type")
    if not (isinstance(family, str) and family in _FAMILIES):
        raise cannot_convert(f"the model type {family!r} is none of {', '.join(_FAMILIES)}")
    return family


def describe(config: Settings) -> Description:
    family = family_of(config)
    if config.get("auto_map"):
        # Such code can compute anything from the same tensors.
        warnings.warn(f"the model's own code is ignored: it is converted as {family}", stacklevel=2)
    return _FAMILIES[family](config)


def _decoder(config: Settings, name: str, window: int | None = None) -> Description:
    """What Llama and its descendants share. `window` is the reach of sliding attention."""
    config.require({"hidden_act": ("silu", "swish")})
    width, inner = config.count("hidden_size"), config.count("intermediate_size")
    heads, tokens = config.count("num_attention_heads"), config.count("vocab_size")
    shared_heads = config.count("num_key_value_heads", heads)
    head_size = config.count("head_dim", 128 if name == "qwen3" else width // heads)
    context = config.count("max_position_embeddings")
    if window and window < context:
        context = window
        warnings.warn(
            f"llama.cpp has no sliding window for {name}, so the context is cut to {window} tokens",
            stacklevel=2,
        )
    rope_keys, divisors = rope.describe(config, head_size)
    if divisors is not None and name != "llama":
        raise cannot_convert(f"llama.cpp has no RoPE scaling 'llama3' for {name}")
    keys = rope_keys | {
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": inner,
        "vocab_size": tokens,
        "attention.head_count": heads,
        "attention.head_count_kv": shared_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.real("rms_norm_eps", 1e-6),
    }
    return Description(
        name,
        config.count("num_hidden_layers"),
        keys,
        {"token_embd": (tokens, width), "output_norm": (width,)},
        {
            **dict.fromkeys(("attn_norm", "ffn_norm"), (width,)),
            "attn_q": (heads * head_size, width),
            **dict.fromkeys(("attn_k", "attn_v"), (shared_heads * head_size, width)),
            "attn_output": (width, heads * head_size),
            **dict.fromkeys(("ffn_gate", "ffn_up"), (inner, width)),
            "ffn_down": (width, inner),
        },
        is_tied=bool(config.get("tie_word_embeddings")),
        computed={} if divisors is None else {"rope_freqs.weight": divisors},
    )


def _llama(config: Settings, window: int | None = None) -> Description:
    model = _decoder(config, "llama", window)
    head_size = int(model.keys["attention.key_length"])
    prefixes = ("attn_",) * bool(config.get("attention_bias"))
    prefixes += ("ffn_",) * bool(config.get("mlp_bias"))
    matrices = [name for name, shape in model.inner.items() if len(shape) == 2]
    return replace(
        model,
        biased=tuple(name for name in matrices if name.startswith(prefixes)),
        reorder=dict.fromkeys(("attn_q", "attn_k"), lambda x: rope.interleaved(x, head_size)),
    )


def _mistral(config: Settings) -> Description:
    return _llama(config, _window(config))


def _qwen2(config: Settings) -> Description:
    config.require(
        {"head_dim": (config.count("hidden_size") // config.count("num_attention_heads"),)}
    )
    model = _decoder(config, "qwen2", _window(config) if config.get("use_sliding_window") else None)
    return replace(model, biased=("attn_q", "attn_k", "attn_v"))


def _qwen3(config: Settings) -> Description:
    config.require({"attention_bias": (False,)})
    model = _decoder(config, "qwen3", _window(config) if config.get("use_sliding_window") else None)
    norms = dict.fromkeys(
        ("attn_q_norm", "attn_k_norm"), (int(model.keys["attention.key_length"]),)
    )
    return replace(model, inner=model.inner | norms)


def _gpt2(config: Settings) -> Description:
    config.require(
        {
            "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
        }
    )
    width, context = config.count("n_embd"), config.count("n_positions")
    inner = config.count("n_inner", 4 * width)
    keys: dict[str, Scalar] = {
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": inner,
        "attention.head_count": config.count("n_head"),
        "attention.layer_norm_epsilon": config.real("layer_norm_epsilon", 1e-5),
    }
    layer: Shapes = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (width,)),
        **{"attn_qkv": (3 * width, width), "attn_output": (width, width)},
        **{"ffn_up": (inner, width), "ffn_down": (width, inner)},
    }
    outer: Shapes = {
        "token_embd": (config.count("vocab_size"), width),
        "position_embd": (context, width),
        "output_norm": (width,),
    }
    return Description(
        "gpt2",
        config.count("n_layer"),
        keys,
        outer,
        layer,
        biased=("output_norm", *layer),
        is_tied=bool(config.get("tie_word_embeddings", True)),
        is_transposed=True,
    )


def _window(config: Settings) -> int | None:
    """`null` turns the window off, while transformers has a default for an absent key."""
    is_off = config.values.get("sliding_window", True) is None
    return None if is_off else config.count("sliding_window", 4096)


_FAMILIES: dict[str, Callable[[Settings], Description]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gpt2": _gpt2,
}
