"""The compressed-tensors format: the tensors that stand for a layer, and the config for them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import nbquant as nq
from nbquant.checkpoint._distortion import Distortion, distortion
from nbquant.checkpoint._measured import CALIBRATED_SLAB, LayerInputs
from nbquant.checkpoint._schemes import TILE, TILES

#: Layers are compressed in slabs of about this many values, so temporaries stay small.
_SLAB = 1 << 20
#: So many integers of any width fill whole words.
_WORD_BITS = 32
_SCALE_DTYPES = {"float8_e8m0fnu": "torch.uint8", "float8_e4m3fn": "torch.float8_e4m3fn"}


@dataclass(frozen=True)
class Storage:
    """How a layer is stored: one config group."""

    scheme: nq.Scheme
    format: str
    #: Whether the layer's input is quantized too, with scales that are chosen as it runs.
    activations: bool = False

    @classmethod
    def of(cls, scheme: nq.Scheme, activations: bool = False) -> "Storage":
        """`activations` counts only for the schemes that have kernels for it."""
        bits = scheme.format.bits
        if isinstance(scheme.format, nq.Int):
            # vLLM reads weights without activations only if they are packed.
            packed = cls(scheme, "pack-quantized")
            has_kernel = packed.can_be_plain and scheme.block is None
            return cls(scheme, "int-quantized", True) if activations and has_kernel else packed
        if scheme.scale_format == "float8_e8m0fnu":
            return cls(scheme, "mxfp8-quantized" if bits == 8 else "mxfp4-pack-quantized")
        if bits == 4:
            return cls(scheme, "nvfp4-pack-quantized")
        return cls(scheme, "float-quantized", activations and not isinstance(scheme.block, int))

    @property
    def name(self) -> str:
        """As `--scheme` takes it."""
        if isinstance(self.scheme.format, nq.Int):
            return f"int{self.scheme.format.bits}"
        return "fp8" if self.format == "float-quantized" else self.format.partition("-")[0]

    @property
    def is_packed(self) -> bool:
        """Whether the codes are in `weight_packed`, and not in a plain `weight`."""
        return self.format.endswith("pack-quantized")

    @property
    def is_tiled(self) -> bool:
        return isinstance(self.scheme.block, tuple)

    @property
    def can_be_plain(self) -> bool:
        return self.name == "int8" and self.scheme.mapping == "symmetric"

    @property
    def can_be_stacked(self) -> bool:
        """transformers decodes stacked experts without zero points, global scales or tiles."""
        if self.is_packed:
            return self.scheme.mapping == "symmetric" and not self.scheme.tensor_scale
        return self.scheme.block is None

    @property
    def config(self) -> dict[str, Any]:
        """The config group, but for its targets."""
        scheme = self.scheme
        numbers = {
            "num_bits": scheme.format.bits,
            "type": "int" if isinstance(scheme.format, nq.Int) else "float",
            "symmetric": scheme.mapping == "symmetric",
        }
        weights: dict[str, Any] = numbers | {"strategy": "channel", "dynamic": False}
        inputs: dict[str, Any] = numbers | {"strategy": "token", "dynamic": True}
        if isinstance(scheme.block, tuple):
            weights.update(strategy="block", block_structure=list(scheme.block))
            inputs.update(strategy="group", group_size=scheme.block[1])
        elif scheme.block is not None:
            strategy = "tensor_group" if scheme.tensor_scale else "group"
            weights.update(strategy=strategy, group_size=scheme.block)
        if scheme.scale_format in _SCALE_DTYPES:
            weights.update(scale_dtype=_SCALE_DTYPES[scheme.scale_format])
        group = {"format": self.format, "weights": weights}
        return group | {"input_activations": inputs} if self.activations else group

    def sizes(self, rows: int, columns: int) -> dict[str, int]:
        """The bytes of each tensor that `store` gives for a weight of that shape."""
        scheme, bits = self.scheme, self.scheme.format.bits
        width = scheme.block if isinstance(scheme.block, int) else columns
        height, width = (TILE, TILE) if self.is_tiled else (1, width)
        groups, scale_bytes = -(-columns // width), np.dtype(scheme.scale_format).itemsize
        sizes = {"weight_scale": -(-rows // height) * groups * scale_bytes}
        if self.format == "pack-quantized":
            sizes |= {"weight_packed": rows * _word_bytes(columns * bits), "weight_shape": 16}
        else:
            sizes["weight_packed" if self.is_packed else "weight"] = rows * columns * bits // 8
        if scheme.mapping == "affine":
            sizes["weight_zero_point"] = groups * _word_bytes(rows * bits)
        return sizes | ({"weight_global_scale": 4} if scheme.tensor_scale else {})

    def __str__(self) -> str:
        block = self.scheme.block
        groups = f"groups of {block}" if block else "per channel"
        details = [self.name, f"tiles of {TILES}" if self.is_tiled else groups]
        details += ["asymmetric"] * (self.scheme.mapping == "affine")
        details += ["clipping searched"] * bool(self.scheme.clip_search)
        return ", ".join(details + ["activations too"] * self.activations)


def store(
    weight: np.ndarray, storage: Storage, largest: float | None, inputs: LayerInputs | None = None
) -> tuple[dict[str, np.ndarray], Distortion]:
    """The tensors that replace `weight`, by their names within its module, and what was lost.

    `largest` is the magnitude that NVFP4's global scale must cover, and None for other schemes.
    """
    stored, scheme = {}, storage.scheme
    if largest is not None:
        divisor = global_scale(largest)
        stored["weight_global_scale"] = np.array([divisor])
        scheme = scheme.replace(tensor_scale=float(1 / divisor))
    if storage.format == "pack-quantized":
        stored["weight_shape"] = np.array(weight.shape, np.int64)
    step = TILE if storage.is_tiled else _WORD_BITS
    height = step * max(1, (CALIBRATED_SLAB if inputs else _SLAB) // (step * weight.shape[1]))
    height = len(weight) if inputs and inputs.is_transposed else height
    slabs, lost = [], Distortion()
    for top in range(0, len(weight), height):
        slab = weight[top : top + height]
        codes, qp = (inputs.quantize if inputs else nq.quantize_dynamic)(slab, scheme)
        lost += distortion(slab, nq.dequantize(codes, qp))
        slabs.append(_slab_tensors(codes, qp, storage))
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


def _slab_tensors(codes: np.ndarray, qp: nq.QParams, storage: Storage) -> dict[str, np.ndarray]:
    format, bits, rows = storage.format, storage.scheme.format.bits, len(codes)
    scale = qp.stored_scale if storage.is_tiled else qp.stored_scale.reshape(rows, -1)
    stored = {"weight_scale": scale.view(np.uint8) if format.startswith("mx") else scale}
    if format == "pack-quantized":
        stored["weight_packed"] = _words(codes, bits)
    elif storage.is_packed:
        stored["weight_packed"] = nq.pack(codes, bits)
    else:
        stored["weight"] = codes
    if storage.scheme.mapping == "affine":
        by_column = qp.zero_point.reshape(rows, -1).T.astype(np.int8, order="C")
        stored["weight_zero_point"] = _words(by_column, bits).T
    return stored


def _word_bytes(bits: int) -> int:
    return -(-bits // _WORD_BITS) * _WORD_BITS // 8


def _words(codes: np.ndarray, bits: int) -> np.ndarray:
    """Each row of int8 `codes` plus `2**(bits - 1)`, as a bit stream in int32. Changes `codes`."""
    unsigned = codes.view(np.uint8)
    unsigned += np.uint8(1 << bits - 1)
    data = nq.pack(unsigned, bits)
    if padding := -data.shape[1] % 4:
        data = np.pad(data, ((0, 0), (0, padding)))
    return data.view("<i4")
