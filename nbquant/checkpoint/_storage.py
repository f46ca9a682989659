"""The compressed-tensors format: the tensors that stand for a layer, and the config for them."""

from typing import Any

import numpy as np

import nbquant as nq
from nbquant.checkpoint._distortion import Distortion, distortion

#: Layers are compressed in slabs of about this many values, so temporaries stay small.
_SLAB = 1 << 20
#: So many integers of any width fill whole words.
_WORD_BITS = 32
_SCALE_DTYPES = {"float8_e8m0fnu": "torch.uint8", "float8_e4m3fn": "torch.float8_e4m3fn"}


def quantization_config(scheme: nq.Scheme, ignore: list[str], loads_packed: bool) -> dict[str, Any]:
    """Unless the model `loads_packed`, transformers is told to expand packed layers as it loads."""
    weights: dict[str, Any] = {
        "num_bits": scheme.format.bits,
        "type": "int" if isinstance(scheme.format, nq.Int) else "float",
        "symmetric": scheme.mapping == "symmetric",
        "strategy": "channel",
        "dynamic": False,
    }
    if scheme.block is not None:
        strategy = "tensor_group" if scheme.tensor_scale else "group"
        weights.update(strategy=strategy, group_size=scheme.block)
    if scheme.scale_format in _SCALE_DTYPES:
        weights.update(scale_dtype=_SCALE_DTYPES[scheme.scale_format])
    format = _format_name(scheme)
    expand = format.endswith("pack-quantized") and not loads_packed
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "ignore": ignore,
        "config_groups": {"group_0": {"targets": ["Linear"], "format": format, "weights": weights}},
        **({"dequantize": True} if expand else {}),
    }


def store(
    weight: np.ndarray, scheme: nq.Scheme, largest: float | None
) -> tuple[dict[str, np.ndarray], Distortion]:
    """The tensors that replace `weight`, by their names within its module, and what was lost.

    `largest` is the magnitude that NVFP4's global scale must cover, and None for other schemes.
    """
    stored = {}
    if largest is not None:
        divisor = global_scale(largest)
        stored["weight_global_scale"] = np.array([divisor])
        scheme = scheme.replace(tensor_scale=float(1 / divisor))
    if _format_name(scheme) == "pack-quantized":
        stored["weight_shape"] = np.array(weight.shape, np.int64)
    height = _WORD_BITS * max(1, _SLAB // (_WORD_BITS * weight.shape[1]))
    slabs, lost = [], Distortion()
    for top in range(0, len(weight), height):
        slab = weight[top : top + height]
        codes, qp = nq.quantize_dynamic(slab, scheme)
        lost += distortion(slab, nq.dequantize(codes, qp))
        slabs.append(_slab_tensors(codes, qp, scheme))
    for name in list(slabs[0]):
        parts = [slab.pop(name) for slab in slabs]
        stored[name] = np.ascontiguousarray(np.concatenate(parts) if parts[1:] else parts[0])
    return stored, lost


def global_scale(largest: float) -> np.float32:
    """NVFP4's divisor: 2688 / `largest`, or a float32 just below that.

    Loaders divide block scales by it, while nbquant multiplies them by its reciprocal. This is the
    first candidate for which the two agree on every mantissa that a block scale can have.
    """
    reach = nq.float4_e2m1fn.max * nq.float8_e4m3fn.max
    divisor = np.float32(min(reach / largest, 2.0**100) if largest > 0 else 1)
    mantissas = np.arange(8, 16, dtype=np.float32)
    while (mantissas / divisor != mantissas * (1 / divisor)).any():
        divisor = np.nextafter(divisor, np.float32(0))
    return divisor


def _format_name(scheme: nq.Scheme) -> str:
    bits = scheme.format.bits
    if isinstance(scheme.format, nq.Int):
        is_plain = bits == 8 and scheme.block is None and scheme.mapping == "symmetric"
        return "int-quantized" if is_plain else "pack-quantized"
    if scheme.scale_format == "float8_e8m0fnu":
        return "mxfp8-quantized" if bits == 8 else "mxfp4-pack-quantized"
    return "float-quantized" if bits == 8 else "nvfp4-pack-quantized"


def _slab_tensors(codes: np.ndarray, qp: nq.QParams, scheme: nq.Scheme) -> dict[str, np.ndarray]:
    format, bits, rows = _format_name(scheme), scheme.format.bits, len(codes)
    scale = qp.stored_scale.reshape(rows, -1)
    stored = {"weight_scale": scale.view(np.uint8) if format.startswith("mx") else scale}
    if format == "pack-quantized":
        stored["weight_packed"] = _words(codes, bits)
    elif format.endswith("pack-quantized"):
        stored["weight_packed"] = nq.pack(codes, bits)
    else:
        stored["weight"] = codes
    if scheme.mapping == "affine":
        by_column = qp.zero_point.reshape(rows, -1).T.astype(np.int8, order="C")
        stored["weight_zero_point"] = _words(by_column, bits).T
    return stored


def _words(codes: np.ndarray, bits: int) -> np.ndarray:
    """Each row of int8 `codes` plus `2**(bits - 1)`, as a bit stream in int32. Changes `codes`."""
    unsigned = codes.view(np.uint8)
    unsigned += np.uint8(1 << bits - 1)
    data = nq.pack(unsigned, bits)
    if padding := -data.shape[1] % 4:
        data = np.pad(data, ((0, 0), (0, padding)))
    return data.view("<i4")
