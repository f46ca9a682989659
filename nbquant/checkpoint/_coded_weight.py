"""One quantized weight: the tensors that stand for it, and the values that they hold."""

import functools
import math
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

import nbquant as nq
from nbquant.checkpoint._encodings import Encoding, Tile, cannot_decode
from nbquant.checkpoint._tensor import FLOATS, Tensor

_FLOAT8_CODES = ("F8_E4M3", "F8_E5M2")
#: Powers of two, as their exponents plus 127.
_EXPONENTS = ("U8", "F8_E8M0")
_WORD_BITS = 32


@dataclass(frozen=True)
class CodedWeight:
    """Its last two axes are a matrix. Any before them count matrices, such as experts."""

    name: str
    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    global_scale: Tensor | None
    #: Of packed integers, whose last word may be padded.
    stored_shape: Tensor | None

    @property
    def parts(self) -> list[Tensor]:
        parts = self.codes, self.scale, self.zero_point, self.global_scale, self.stored_shape
        return [part for part in parts if part]

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        stored, shape = self.stored_shape, self.codes.shape
        if len(shape) < 2 or 0 in shape:
            raise cannot_decode(f"{self.codes.name} is not a matrix: its shape is {list(shape)}")
        if stored and stored.dtype in ("I32", "I64") and stored.shape == (len(shape),):
            lengths = tuple(stored.read().tolist())
            if min(lengths) < 1:
                raise cannot_decode(f"{stored.name} is {list(lengths)}")
            return lengths
        return (*shape[:-1], 2 * shape[-1]) if self.codes.dtype == "U8" else shape

    def fitted(self, encoding: Encoding) -> Encoding | None:
        """`encoding` with its tile cut to this weight, or None if it stores other tensors."""
        grid = self._grid(encoding.tile)
        fits = (
            (self.codes.dtype, self.codes.shape) in self._possible_codes(encoding)
            and self._scales_fit(encoding, grid)
            and self._zero_point_fits(encoding, grid)
        )
        return replace(encoding, tile=self._cut(encoding.tile)) if fits else None

    def decode(self, encoding: Encoding, dtype: str) -> np.ndarray:
        """`(code - zero point) * scale` in float32, rounded to `dtype`. `encoding` is `fitted`."""
        codes, format, offset = self._read_codes(encoding)
        scale = self._read_scale().reshape(self._grid(encoding.tile))
        zero_point = self._read_zero_point(encoding, scale.shape) + offset
        block = (*[1] * (codes.ndim - 2), *self._cut(encoding.tile))
        # Other tools write scales that are zero or negative, which `QParams` does not take.
        magnitude = np.where(scale == 0, np.float32(1), abs(scale))
        qparams = nq.QParams(format, magnitude, zero_point, block=block)
        values = nq.dequantize(codes, qparams, np.dtype(dtype))
        if (scale <= 0).any():
            signs = np.sign(scale).astype(values.dtype)
            for axis in (-2, -1):
                signs = signs.take(np.arange(values.shape[axis]) // block[axis], axis)
            values *= signs
        return values

    def _cut(self, tile: Tile) -> tuple[int, int]:
        rows, columns = self.shape[-2:]
        return min(tile[0] or rows, rows), min(tile[1] or columns, columns)

    def _grid(self, tile: Tile) -> tuple[int, ...]:
        """The shape of the scales. The last tile of an axis may be short."""
        counts = (math.ceil(n / (side or n)) for side, n in zip(tile, self.shape[-2:], strict=True))
        return (*self.shape[:-2], *counts)

    def _possible_codes(self, encoding: Encoding) -> list[tuple[str, tuple[int, ...]]]:
        *rows, columns = self.shape
        is_packed = self.codes.name != self.name
        if encoding.type == "int" and is_packed:
            return [("I32", (*rows, _words(columns, encoding.bits)))] if self.stored_shape else []
        if encoding.type == "int":
            return [("I8", self.shape)]
        if encoding.bits == 4:
            return [("U8", (*rows, columns // 2))] if is_packed and columns % 2 == 0 else []
        return [(dtype, self.shape) for dtype in _FLOAT8_CODES]

    def _scales_fit(self, encoding: Encoding, grid: tuple[int, ...]) -> bool:
        dtypes: tuple[str, ...]
        if divisor := self.global_scale:
            dtypes = (*FLOATS, "F8_E4M3") if divisor.is_float and divisor.size == 1 else ()
        else:
            dtypes = (*FLOATS, *_EXPONENTS) if encoding.type == "float" else FLOATS
        return (
            encoding.has_global_scale == bool(divisor)
            and self.scale.dtype in dtypes
            and _covers(self.scale, grid)
        )

    def _zero_point_fits(self, encoding: Encoding, grid: tuple[int, ...]) -> bool:
        if self.zero_point is None:
            return encoding.symmetric
        if self.zero_point.dtype == "I32":
            packed = (*grid[:-2], _words(grid[-2], encoding.bits), grid[-1])
            return not encoding.symmetric and self.zero_point.shape == packed
        dtypes = ("I8", *_FLOAT8_CODES, *FLOATS) if encoding.symmetric else ("I8",)
        return self.zero_point.dtype in dtypes and _covers(self.zero_point, grid)

    def _read_codes(self, encoding: Encoding) -> tuple[np.ndarray, str, int]:
        """The codes, their format, and what was added to each to make it unsigned."""
        data, bits, columns = self.codes.read(), encoding.bits, self.shape[-1]
        if self.codes.dtype == "I32":
            return _unpack_words(data, bits, columns), "uint8", 1 << bits - 1
        if self.codes.dtype == "U8":
            return nq.unpack(data, bits, columns), "float4_e2m1fn", 0
        return data, data.dtype.name, 0

    def _read_scale(self) -> np.ndarray:
        stored = self.scale.read()
        if self.scale.dtype in _EXPONENTS:
            stored = stored.view(ml_dtypes.float8_e8m0fnu)
        with np.errstate(all="ignore"):
            scale = stored.astype(np.float32)
            if self.global_scale:
                scale /= self.global_scale.read().astype(np.float32).item()
        if not np.isfinite(scale).all():
            raise cannot_decode(f"a scale of {self.name} is NaN or infinite")
        return scale

    def _read_zero_point(self, encoding: Encoding, grid: tuple[int, ...]) -> np.ndarray | int:
        if self.zero_point is None:
            return 0
        stored, bits = self.zero_point.read(), encoding.bits
        if encoding.symmetric:
            if stored.astype(np.float32).any():
                raise cannot_decode(f"{self.name} is symmetric, but its zero points are not 0")
            return 0
        if self.zero_point.dtype == "I32":
            by_column = _unpack_words(stored.swapaxes(-1, -2), bits, grid[-2])
            return by_column.swapaxes(-1, -2).astype(np.int32, order="C") - (1 << bits - 1)
        return stored.astype(np.int32).reshape(grid)


def _covers(tensor: Tensor, grid: tuple[int, ...]) -> bool:
    return tensor.shape == grid or tensor.size == math.prod(grid) == 1


def _words(count: int, bits: int) -> int:
    return math.ceil(count * bits / _WORD_BITS)


def _unpack_words(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Each row of `words` is a little-endian stream of `count` unsigned codes."""
    data = np.ascontiguousarray(words, "<i4").view(np.uint8)
    return nq.unpack(data[..., : math.ceil(count * bits / 8)], bits, count)
