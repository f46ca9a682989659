"""The format that gpt-oss is published in, and the only one that its compressed experts load from.

A stack `[experts, columns, rows]` becomes MXFP4 `_blocks` of `[experts, rows, columns / 32, 16]`,
and their `_scales`. Every other tensor stays a float.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

import nbquant as nq
from nbquant.checkpoint._distortion import Distortion
from nbquant.checkpoint._measured import LayerInputs
from nbquant.checkpoint._storage import Storage, store
from nbquant.checkpoint._tensor import Tensor

FORMAT = "mxfp4-blocks"
QUANTIZATION_CONFIG = {"quant_method": "mxfp4", "dequantize": True}

_STACKS = (".experts.gate_up_proj", ".experts.down_proj")
_BLOCK = 32


def stacks_in(tensors: Sequence[Tensor], config: Mapping[str, Any]) -> list[Tensor]:
    """Empty unless the format can hold them all."""
    stacks = [tensor for tensor in tensors if tensor.name.endswith(_STACKS)]
    fit = (t.is_float and t.size and len(t.shape) == 3 and t.shape[1] % _BLOCK == 0 for t in stacks)
    return stacks if config.get("model_type") == "gpt_oss" and all(fit) else []


def store_stack(
    stack: np.ndarray, scheme: nq.Scheme, inputs: Iterable[LayerInputs | None]
) -> tuple[dict[str, np.ndarray], Distortion]:
    """The tensors that replace `stack`, by what follows its name, and what was lost."""
    experts, columns, rows = stack.shape
    scales = np.empty((experts, rows, columns // _BLOCK), np.uint8)
    blocks, lost = np.empty((*scales.shape, _BLOCK // 2), np.uint8), Distortion()
    for expert, (matrix, own) in enumerate(zip(stack, inputs, strict=True)):
        stored, loss = store(np.ascontiguousarray(matrix.T), Storage.of(scheme), None, own)
        blocks[expert] = stored["weight_packed"].reshape(blocks.shape[1:])
        scales[expert] = stored["weight_scale"]
        lost += loss
    return {"_blocks": blocks, "_scales": scales}, lost


def with_decoded_stacks(tensors: Sequence[Tensor], dtype: str) -> list[Tensor]:
    """Blocks without fitting scales are passed on as they are."""
    decoded = {tensor.name: tensor for tensor in tensors}
    for blocks in tensors:
        name = blocks.name.removesuffix("_blocks")
        scales = decoded.get(f"{name}_scales")
        if not (scales and name != blocks.name and blocks.dtype == scales.dtype == "U8"):
            continue
        if len(scales.shape) == 3 and blocks.shape == (*scales.shape, _BLOCK // 2):
            experts, rows, count = decoded.pop(scales.name).shape
            read = functools.partial(_decode, blocks, scales, dtype)
            decoded[blocks.name] = Tensor(name, dtype, (experts, count * _BLOCK, rows), read)
    return list(decoded.values())


def _decode(blocks: Tensor, scales: Tensor, dtype: str) -> np.ndarray:
    experts, rows, count = scales.shape
    stack = np.empty((experts, count * _BLOCK, rows), dtype)
    powers = scales.read().view(ml_dtypes.float8_e8m0fnu)
    if np.isnan(powers).any():
        raise ValueError(f"{scales.name} holds NaN")
    for matrix, data, scale in zip(stack, blocks.read(), powers, strict=True):
        codes = nq.unpack(data.reshape(rows, -1), 4, count * _BLOCK)
        qp = nq.QParams("float4_e2m1fn", scale.astype(np.float32), block=_BLOCK)
        matrix[...] = nq.dequantize(codes, qp, stack.dtype).T
    return stack
