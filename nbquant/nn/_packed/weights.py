"""Turns what a user has into a packed weight, and back, a few rows at a time."""

import math
from collections.abc import Iterator
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from nbquant._base.dtypes import FLOAT32, INT8, UINT8
from nbquant._base.formats import Codebook, Int
from nbquant._layouts.bits import packed_bytes
from nbquant._layouts.layout import Layout
from nbquant._layouts.record import Codes
from nbquant._ops.bytes import blocks_of_row, decoded_width, layout_called, pack, unpack
from nbquant._ops.quantized import Packed, Quantized
from nbquant._values.qparams import QParams, scaling_of
from nbquant.nn._operands import host_array
from nbquant.nn._packed.decoders import (
    ByLayout,
    ByQParams,
    Coding,
    Decoder,
    Headers,
    Matrix,
    Scales,
)
from nbquant.nn._packed.fields import PANEL, Field
from nbquant.nn._packed.multipliers import LONGEST_SPAN
from nbquant.nn._packed.planes import STEP, Planes
from nbquant.nn._sums import round_up

#: About how many codes are unpacked at a time.
_SLAB = 1 << 18
#: A sum of larger levels could overflow before it is scaled.
_LARGEST_SUMMED_LEVEL = 2**16
#: Kernels number the columns with 32 bits.
_MOST_COLUMNS = 2**31


class PackedWeight:
    """A subclass sets `matrix` by `_hold`. Nothing passed in is kept."""

    def __init__(self, shape: tuple[int, ...], bits: int, is_integer: bool) -> None:
        if len(shape) != 2 or shape[1] > _MOST_COLUMNS:
            raise ValueError(f"weight must have shape (out_features, in_features), not {shape}")
        self.shape = self._rows, self._columns = shape[0], shape[1]
        self._planes = Planes(*self.shape, bits, is_integer)

    def restored(self) -> Any:
        """A copy of the weight, in a form that `packed_weight` takes."""
        raise NotImplementedError

    def _hold(self, decoder: Decoder, numbers: Any, *arrays: np.ndarray | None) -> None:
        """`arrays` are those in `numbers`."""
        padded, planes = round_up(self._columns, STEP), self._planes.arrays
        self.matrix = Matrix(decoder, *self.shape, padded, self._planes.held, planes, numbers)
        self.nbytes = sum(array.nbytes for array in (*planes, *arrays) if array is not None)

    def _slabs(self) -> Iterator[tuple[int, int]]:
        """The first row of each, and its number of rows."""
        rows = round_up(_SLAB // (self._columns + 1) + 1, PANEL)
        return ((start, min(rows, self._rows - start)) for start in range(0, self._rows, rows))


def packed_weight(weight: Any) -> PackedWeight:
    match weight:
        case Packed():
            _check_bits(weight.qparams)
            # This checks the shape again, since an array can be resized in place.
            data = host_array("weight.data", weight.data)[1]
            return _WithQParams(Packed(data, weight.shape, weight.qparams))
        case tuple((codes, QParams() as qparams)):
            _check_bits(qparams)
            return _WithQParams(Quantized(host_array("weight.codes", codes)[1], qparams).pack())
        case tuple((data, str(layout), *count)) if len(count) < 2:
            return _InLayout(host_array("the weight's bytes", data, (UINT8,))[1], layout, *count)
    found = type(weight).__name__
    if type(weight) is tuple:
        found = f"({', '.join(type(item).__name__ for item in weight[:4])})"
    raise TypeError(f"weight must be a Quantized, a Packed or (bytes, layout), not {found}")


def _check_bits(qparams: QParams) -> None:
    if qparams.format.bits > 8:
        raise TypeError(f"weight must have a format of at most 8 bits, not {qparams.format}")


class _WithQParams(PackedWeight):
    def __init__(self, weight: Packed[np.ndarray]) -> None:
        scaling = scaling_of(weight.qparams)
        (format, scale, zero), self._options = scaling.arguments()
        super().__init__(weight.shape, format.bits, isinstance(format, Int))
        self._format, self._scale_shape = format, scale.shape
        self._zero_dtype = np.asarray(zero).dtype
        # Inverting the sign bit puts the lowest integer at 0.
        self._flipped = 1 << format.bits - 1 if isinstance(format, Int) and format.signed else 0
        self._write_codes(weight.data)

        lengths = zip(scaling.granularity.lengths(self.shape), self.shape, strict=True)
        height, width = (max(min(length or whole, whole), 1) for length, whole in lengths)
        per_row = -(-self._columns // width)
        band = PANEL if height >= self._rows else math.gcd(height, PANEL) if height > 1 else None
        self._scale = self._arranged(scale, band)
        self._zero = self._arranged(_narrowed(zero), band) if np.any(zero) else None
        arrays = [n.data if isinstance(n, Field) else n for n in (self._scale, self._zero)]
        arrays.append(self._options["tensor_scale"])

        coding = Coding(
            format.bits,
            math.gcd(width, LONGEST_SPAN) if per_row > 1 else LONGEST_SPAN,
            -self._flipped if isinstance(format, Int) else None,
            max(-format.min, format.max) < _LARGEST_SUMMED_LEVEL,
        )
        decoder = ByQParams(scaling.rule.method.outline, coding, scaling.scale_format, band)
        numbers = Scales._make(
            (*arrays, per_row, width, height, scaling.rule.host_operands(FLOAT32))
        )
        self._hold(decoder, numbers, *arrays)

    def _write_codes(self, data: np.ndarray) -> None:
        format = self._format
        for start, rows in self._slabs():
            codes = unpack(data[start : start + rows], format.bits, self._columns)
            if isinstance(format, Codebook) and codes.max(initial=0) >= len(format.values):
                raise ValueError(
                    f"weight must have codes from 0 to {len(format.values) - 1} for its codebook, "
                    f"not {codes.max()}"
                )
            self._planes.write(start, codes ^ self._flipped)

    def _arranged(self, numbers: np.ndarray, band: int | None) -> Field | np.ndarray:
        if band:
            return np.array(numbers, order="C")
        return Field.of(numbers.reshape(self._rows, numbers.size // self._rows))

    def _as_given(self, numbers: Field | np.ndarray) -> np.ndarray:
        held = numbers.read(0, self._rows) if isinstance(numbers, Field) else numbers
        return held.reshape(self._scale_shape)

    def restored(self) -> Packed:
        bits = self._format.bits
        data = np.empty((self._rows, packed_bytes(self._columns, bits)), UINT8)
        for start, rows in self._slabs():
            data[start : start + rows] = pack(self._planes.read(start, rows) ^ self._flipped, bits)
        zero = 0 if self._zero is None else self._as_given(self._zero).astype(self._zero_dtype)
        scale = self._as_given(self._scale)
        qparams = QParams.from_stored(self._format, scale, zero, **self._options)
        return Packed(data, self.shape, qparams)


def _narrowed(zero: np.ndarray) -> np.ndarray:
    """Zero points as bytes, if they are integers that fit."""
    for dtype in (INT8, UINT8) if zero.dtype.kind != "f" else ():
        if ((narrow := zero.astype(dtype)) == zero).all():
            return narrow
    return zero


class _InLayout(PackedWeight):
    def __init__(self, data: np.ndarray, name: str, count: int | None = None) -> None:
        if data.ndim != 2:
            raise ValueError(
                f"the weight's bytes must have a row for each output, not shape {data.shape}"
            )
        layout, columns = layout_called(name), decoded_width(name, data.shape[1], count)
        self._name, self._row_bytes = name.lower(), data.shape[1]
        self._is_padded = columns != decoded_width(name, data.shape[1], None)
        self._decoder = ByLayout.of(layout)
        is_integer = self._decoder.coding.lowest is not None
        super().__init__((len(data), columns), layout.code_bits, is_integer)
        block, blocks = blocks_of_row(layout, columns)
        self._record = _record_dtype(layout, block)
        self._header = {
            name: Field(len(data), blocks * length, dtype)
            for name, (dtype, length) in layout.header.items()
        }
        for start, rows in self._slabs():
            records = np.ascontiguousarray(data[start : start + rows]).view(self._record)
            for name, field in self._header.items():
                field.write(start, records[name].reshape(rows, field.count))
            codes = reduce(or_, (field.unpacked(records[name]) for name, field in layout.codes))
            self._planes.write(start, codes[:, :columns] ^ self._decoder.flipped)
        fields = tuple(field.data for field in self._header.values())
        self._hold(self._decoder, Headers(blocks, fields), *fields)

    def restored(self) -> tuple[Any, ...]:
        data = np.empty((self._rows, self._row_bytes), UINT8)
        for start, rows in self._slabs():
            records = data[start : start + rows].view(self._record)
            for name, field in self._header.items():
                records[name] = field.read(start, rows).reshape(records[name].shape)
            codes = self._planes.read(start, rows) ^ self._decoder.flipped
            for name, bits in self._decoder.layout.codes:
                records[name] = bits.packed(codes).reshape(records[name].shape)
        return (data, self._name, self._columns) if self._is_padded else (data, self._name)


def _record_dtype(layout: Layout, length: int) -> np.dtype:
    """A block of `length` values, with an array for each field."""

    def items(name: str, field: Any) -> tuple[np.dtype, int]:
        is_codes = isinstance(field, Codes)
        return (UINT8, packed_bytes(length, field.bits)) if is_codes else layout.header[name]

    fields = ((name, *items(name, field)) for name, field in layout.record.items())
    return np.dtype([(name, dtype, (count,)) for name, dtype, count in fields])
