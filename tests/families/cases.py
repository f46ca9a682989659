"""The options that each tiny model is compressed with."""

import re
from collections import Counter

from nbquant.checkpoint._families import numberless

STORAGES = {
    "int4": {},
    "asymmetric": {"asymmetric": True},
    "int8 activations": {"scheme": "int8", "activations": True},
    "fp8": {"scheme": "fp8"},
    "fp8 tiles": {"scheme": "fp8", "group_size": "128x128", "activations": True},
    "mxfp8": {"scheme": "mxfp8"},
    "mxfp4": {"scheme": "mxfp4"},
    "nvfp4": {"scheme": "nvfp4"},
    "embeddings": {"embeddings": "int4"},
    "mixed embeddings": {"embeddings": "int8"},
}
#: Each kind of storage that a loader treats in its own way, once without `ignore` and once with it.
ESSENTIAL = (
    *("int4", "asymmetric, ignoring"),
    *("int8 activations", "fp8 tiles, ignoring"),
    *("nvfp4", "mxfp4, ignoring"),
    *("mixed", "mixed, ignoring"),
    *("mixed embeddings", "embeddings, ignoring"),
)
#: These model types get every case, and go through vLLM too.
MAIN_FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_5_text", "gemma2", "gemma3_text", "phi3"),
    *("granite", "olmo2", "gpt_neox", "opt", "falcon", "mamba"),
    *("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_next", "deepseek_v3", "glm4_moe", "olmoe"),
    *("granitemoe", "gpt_oss", "llama4_text", "qwen3_5_moe_text"),
    *("llava", "gemma3", "gemma4", "llama4", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"),
    *("qwen3_5", "qwen3_5_moe"),
    *("bert", "xlm-roberta", "modernbert", "nomic_bert", "clip", "whisper"),
)


def cases_for(layers, projection=None):
    """`{name: options}` for a model of which the default compresses the modules `layers`."""
    roles = Counter(numberless(layer).rpartition(".")[2] for layer in layers)
    roles.pop("#", None)
    # Those that are fused with no other, in a block's feed-forward part if it has the usual names.
    usual = [role for role in ("down_proj", "w2", "fc2", "dense_4h_to_h", "wo") if role in roles]
    projection = projection or next(iter([*usual, *roles]), "down_proj")
    blocks = [match[0] for layer in layers if (match := re.match(r"(\w*[^\W\d]\w*\.)+0\b", layer))]
    ignore = ["lm_head", *blocks[:1], *[projection] * (len(roles) > 1)]
    cases = STORAGES | {"mixed": {"layer": {projection: "int8"}}}
    ignoring = {
        f"{name}, ignoring": options | {"ignore": ignore} for name, options in cases.items()
    }
    # The pattern would otherwise choose the scheme of no layer.
    ignoring["mixed, ignoring"]["ignore"] = ["lm_head", *blocks[:1]]
    return cases | ignoring
