"""Small GGUF files, which gguf-py writes and reads."""

import struct

import gguf
import numpy as np


def model_tensors(layers=2, width=256, inner=256, experts=0, tied=False, fused=False, rows=2):
    """Only the lengths of rows are those of a real model."""
    rng = np.random.default_rng(0)
    shapes = {"token_embd": (rows, width), "output_norm": (width,)}
    shapes |= {} if tied else {"output": (rows, width)}
    for layer in range(layers):
        attention = ("qkv", "output") if fused else ("q", "k", "v", "output")
        block = {f"attn_{name}": (rows, width) for name in attention} | {"attn_norm": (width,)}
        if experts:
            block |= {"ffn_gate_inp": (experts, width), "ffn_down_shexp": (rows, inner)}
            block |= {"ffn_up_exps": (experts, rows, width)}
            block |= {"ffn_down_exps": (experts, rows, inner)}
        else:
            block |= {"ffn_up": (rows, width), "ffn_down": (rows, inner)}
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    return {
        f"{name}.weight": rng.normal(0, 0.05, shape).astype("f2" if shape[1:] else "f4")
        for name, shape in shapes.items()
    }


def write_model(path, tensors, family="llama", shared_heads=8, experts=0, edit=None, **options):
    writer = gguf.GGUFWriter(path, family, **options)
    writer.add_block_count(len({name.split(".")[1] for name in tensors if name[:4] == "blk."}))
    writer.add_context_length(64)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(256)
    writer.add_head_count(8)
    writer.add_head_count_kv(shared_heads)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_token_list(["a", "é", b"\xe6\x97\xa5", ""])
    if family == "qwen2vl":
        writer.add_rope_dimension_sections([4, 6, 6, 0])
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
    if edit:
        edit(writer)
    return _finish(writer, tensors)


def random_importance(tensors):
    rng = np.random.default_rng(1)
    return {
        name: np.exp(rng.normal(0, 2, (len(x) if x.ndim > 2 else 1, x.shape[-1]))).astype("f4")
        for name, x in tensors.items()
        if name.startswith("blk.") and x.ndim > 1
    }


def write_importance(path, means, tokens=4):
    """In the older format, unless `path` ends in .gguf."""
    if path.suffix != ".gguf":
        parts = [struct.pack("<i", len(means))]
        for name, mean in means.items():
            parts += [struct.pack(f"<i{len(name)}sii", len(name), name.encode(), tokens, mean.size)]
            parts += [(mean * tokens).tobytes()]
        path.write_bytes(b"".join([*parts, struct.pack("<ii", 3, 8), b"wiki.txt"]))
        return path
    writer = gguf.GGUFWriter(path, "")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["wiki.txt"])
    writer.add_uint32("imatrix.chunk_count", 3)
    writer.add_uint32("imatrix.chunk_size", 512)
    tensors = {}
    for name, mean in means.items():
        counts = np.full((len(mean), 1), tokens, "f4")
        tensors |= {f"{name}.in_sum2": mean * counts, f"{name}.counts": counts}
    return _finish(writer, tensors)


def tensors_in(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def keys_in(path):
    return {key: (f.types, f.contents()) for key, f in gguf.GGUFReader(path).fields.items()}


def values_of(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)


def _finish(writer, tensors):
    for name, array in tensors.items():
        is_bfloat16 = array.dtype.name == "bfloat16"
        type = gguf.GGMLQuantizationType.BF16 if is_bfloat16 else None
        writer.add_tensor(name, array.view("u2") if is_bfloat16 else array, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(writer.path)[0]
