"""Tiny checkpoints, built without torch."""

import json

import ml_dtypes
import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "vocab_size": 50,
    "tie_word_embeddings": True,
}
LINEAR_SHAPES = {
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (16, 64),
    "self_attn.v_proj": (16, 64),
    "self_attn.o_proj": (64, 64),
    "mlp.gate_proj": (192, 64),
    "mlp.up_proj": (192, 64),
    "mlp.down_proj": (64, 192),
}
LAYERS = {f"model.layers.{i}.{role}": s for i in range(2) for role, s in LINEAR_SHAPES.items()}
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")

_DTYPES = {
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    **{f"{kind}{8 * size}": f"{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)},
}


def weights(shape, dtype="bfloat16", seed=0):
    return (0.05 * np.random.default_rng(seed).standard_t(5, shape)).astype(dtype)


def llama_tensors(dtype="bfloat16"):
    norms = [
        f"model.layers.{i}.{k}_layernorm" for i in range(2) for k in ("input", "post_attention")
    ]
    shapes = {"model.embed_tokens": (50, 64), **dict.fromkeys([*norms, "model.norm"], 64), **LAYERS}
    return {
        f"{module}.weight": weights(shape, dtype, seed)
        for seed, (module, shape) in enumerate(shapes.items())
    }


def write_model(folder, tensors, shards=1, **config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(LLAMA | config, indent=2))
    (folder / "tokenizer.json").write_text('{"model": {"vocab": {"é": 0}}}', encoding="utf-8")
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    weight_map = {name: SHARDS[position % 2] for position, name in enumerate(tensors)}
    for shard in SHARDS:
        save_file({n: a for n, a in tensors.items() if weight_map[n] == shard}, folder / shard)
    write_index(folder, weight_map)
    return folder


def write_index(folder, weight_map):
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def read_index(folder):
    return json.loads((folder / "model.safetensors.index.json").read_bytes())


def read_weights(folder):
    return {
        name: np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for path in folder.glob("*.safetensors")
        for name, entry in deserialize(path.read_bytes())
    }


def read_quantization(folder):
    return json.loads((folder / "config.json").read_bytes())["quantization_config"]


def snapshot(folder):
    """Every path under a folder, with the bytes of the files."""
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def snr_db(original, restored):
    x, y = original.astype(np.float64), restored.astype(np.float64)
    return 10 * np.log10((x**2).sum() / ((x - y) ** 2).sum())
