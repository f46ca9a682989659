"""Tells a model's Linear layers from its other modules.

A checkpoint does not record its modules' classes, so names and shapes must. A doubtful module is
left alone: that only costs space, while a compressed module that is not Linear would not load.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from nbquant.checkpoint._tensor import Tensor, matches

_EMBEDDING = re.compile(
    r"emb|position|codebook|bias|_tokens?$|^(wte|wpe|w|pe_k|shared|query_feat|reference_points)$"
)
_ROUTER = re.compile(r"router|^(gate|shared_expert_gate)$")
#: Output layers that transformers can tie to the embedding. Checkpoints often omit them.
_HEAD = (
    r"(.*\.)?(\w*lm_head(\.decoder|\.out_proj)?|predictions\.decoder|vocab_projector)$"
    r"|(decoder|proj_out|output_projection|unembedding_projection|output|head|embed_out|lm_loss"
    r"|pred_layer\.proj)$"
)
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_MODULES = ("c_attn", "q_attn", "c_proj", "c_fc")
#: Their layers look like ordinary Linear ones, but are tied to each other or of another class.
_UNSUPPORTED_MODELS = ("zamba", "zamba2", "ibert")
#: transformers loads these with packed layers. Many others read each Linear layer's `weight` while
#: they load, and a packed layer has none.
MODELS_THAT_LOAD_PACKED = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma2"),
    *("gemma3_text", "phi", "phi3", "granite", "olmo", "olmo2", "smollm3", "starcoder2"),
    *("stablelm", "cohere", "gpt_neox", "opt", "bloom", "bert"),
)
#: Siblings that inference engines fuse into one matrix.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q", "k", "v"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)


def module_of(tensor: Tensor) -> str:
    return tensor.name.removesuffix(".weight")


def is_expert(tensor: Tensor) -> bool:
    return bool(re.search(r"\.experts\.[0-9]+\.", tensor.name))


def is_ignored_by(name: str, pattern: str) -> bool:
    return matches(name, pattern) or matches(_loaded_name(name), pattern)


def reason_to_keep(tensor: Tensor, config: dict[str, Any]) -> str | None:
    """Why no scheme should touch this tensor, or None for the weight of a Linear layer."""
    module = module_of(tensor)
    if not tensor.is_float:
        return "not floating-point"
    if tensor.name.endswith(".weight") and len(tensor.shape) > 2:
        return "convolution, or stack of matrices"
    if module != tensor.name and (len(tensor.shape) < 2 or "norm" in _role(module)):
        return "norm"
    if not _is_weight_matrix(tensor):
        return "bias" if tensor.name.endswith("bias") else "not the weight of a Linear layer"
    if _is_embedding(module):
        return "embedding"
    if re.match(_HEAD, module) and any([*_settings(config, "tie_word_embeddings")] or [True]):
        return "head tied to the embedding"
    if _ROUTER.search(_role(module)):
        return "router of a mixture of experts"
    if _role(module) in _CONV1D_MODULES and _is_one_of(_CONV1D_MODELS, config):
        return "Conv1D, which the format cannot hold"
    if _is_one_of(_UNSUPPORTED_MODELS, config):
        return "layer of an architecture that the format cannot hold"
    return None if tensor.size else "empty"


def fused_name(tensor: Tensor) -> str:
    """A name that is the same for the layers that are fused with each other."""
    parent, _, role = module_of(tensor).rpartition(".")
    return f"{parent}.{next((roles[0] for roles in _FUSED if role in roles), role)}"


def ignore_list(kept: Sequence[Tensor], compressed: Sequence[Tensor]) -> list[str]:
    """The config's `ignore`. A loader expects every other Linear layer to be compressed."""
    layers = [module_of(tensor) for tensor in compressed]
    modules = [module_of(tensor) for tensor in kept if _is_weight_matrix(tensor)]
    names = dict.fromkeys(modules)
    if not any(_loaded_name(layer) == "lm_head" for layer in layers):
        names["lm_head"] = None
    # Loaders add, drop and rename prefixes, so a layer also goes by its shortest unique ending.
    taken = {ending for layer in layers for ending in _endings(layer)}
    for module in modules:
        ending = next((ending for ending in _endings(module) if ending not in taken), None)
        if ending and not _is_embedding(module):
            names[rf"re:(.*\.)?{re.escape(ending)}$"] = None
    if not any(re.match(_HEAD, layer) for layer in layers):
        names[f"re:{_HEAD}"] = None
    return list(names)


def _loaded_name(name: str) -> str:
    """transformers renames GPT-NeoX's head."""
    return re.sub(r"^embed_out\b", "lm_head", name)


def _is_weight_matrix(tensor: Tensor) -> bool:
    return tensor.name.endswith(".weight") and len(tensor.shape) == 2


def _is_embedding(module: str) -> bool:
    return bool(_EMBEDDING.search(_role(module))) and not re.match(_HEAD, module)


def _role(module: str) -> str:
    """The last part of a name that is not an index into a list of modules."""
    return re.sub(r"(\.[0-9]+)+$", "", module).rpartition(".")[2].lower()


def _endings(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def _is_one_of(models: tuple[str, ...], config: dict[str, Any]) -> bool:
    return any(model in models for model in _settings(config, "model_type"))


def _settings(config: dict[str, Any], key: str) -> Iterator[Any]:
    """The values of `key` in a config and in those of the model's parts."""
    if key in config:
        yield config[key]
    for value in config.values():
        if isinstance(value, dict):
            yield from _settings(value, key)
