"""Arranges a weight for the kernels, and gives it back, a few rows at a time."""

import functools
import math
from collections.abc import Iterator
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from nbquant._base.blocks import Granularity, Shape, grid_of
from nbquant._base.dtypes import FLOAT32, INT8, UINT8
from nbquant._base.formats import Codebook, Int
from nbquant._layouts.bits import packed_bytes
from nbquant._layouts.layout import Layout
from nbquant._layouts.record import Codes
from nbquant._ops.bytes import blocks_of_row, decoded_width, layout_called, pack, unpack
from nbquant._ops.quantized import Packed, Quantized
from nbquant._values.qparams import QParams, scaling_of
from nbquant._values.rule import Rule
from nbquant.cpu._caches import aligned_empty
from nbquant.cpu._device import HOST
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
from nbquant.nn._packed.regions import Room
from nbquant.nn._sums import round_up

#: About how many codes are unpacked at a time.
_SLAB = 1 << 18
#: A sum of larger levels could overflow before it is scaled.
_LARGEST_SUMMED_LEVEL = 2**16
#: Kernels number the columns with 32 bits.
_MOST_COLUMNS = 2**31


class Arrangement:
    """Where everything lies in the data of a weight. It has no data, so like weights share one.

    The `state_dict`s of torch modules hold such data, so what `ForQParams` does must stay.
    """

    def __init__(self, shape: Shape, bits: int, is_integer: bool, panel: int = PANEL) -> None:
        if len(shape) != 2 or shape[1] > _MOST_COLUMNS:
            raise ValueError(f"weight must have shape (out_features, in_features), not {shape}")
        self.shape = self._rows, self._columns = shape[0], shape[1]
        self.panel, self._room = panel, Room()
        self._planes = Planes(self._field, self._columns, bits, is_integer)

    def arranged(self, weight: Any) -> np.ndarray:
        """The data of a weight."""
        data = aligned_empty((self.nbytes,), UINT8, smallest=0)
        data[:] = 0
        self.write(data, weight)
        return data

    def restored(self, data: np.ndarray) -> Any:
        """A copy of the weight, in a form that `arranged_weight` takes."""
        raise NotImplementedError

    def write(self, data: np.ndarray, weight: Any) -> None:
        """`data` starts as zeros."""
        raise NotImplementedError

    def _field(self, count: int, dtype: np.dtype) -> Field:
        return Field(self._room, self._rows, count, dtype, self.panel)

    def _complete(self, decoder: Decoder, numbers: Any) -> None:
        padded, planes = round_up(self._columns, STEP), self._planes.regions
        self.matrix = Matrix(decoder, *self.shape, padded, self._planes.held, planes, numbers)
        self.nbytes = self._room.nbytes

    def _slabs(self) -> Iterator[tuple[int, int]]:
        """The first row of each, and its number of rows."""
        rows = round_up(_SLAB // (self._columns + 1) + 1, PANEL)
        return ((start, min(rows, self._rows - start)) for start in range(0, self._rows, rows))


def arranged_weight(weight: Any) -> tuple[Arrangement, np.ndarray]:
    """For what a user has. Nothing of it is kept."""
    match weight:
        case Packed():
            _check_bits(weight.qparams)
            # This checks the shape again, since an array can be resized in place.
            data = host_array("weight.data", weight.data)[1]
            return _with_qparams(Packed(data, weight.shape, weight.qparams))
        case tuple((codes, QParams() as qparams)):
            _check_bits(qparams)
            return _with_qparams(Quantized(host_array("weight.codes", codes)[1], qparams).pack())
        case tuple((data, str(layout), *count)) if len(count) < 2:
            return _in_layout(host_array("the weight's bytes", data, (UINT8,))[1], layout, *count)
    found = type(weight).__name__
    if type(weight) is tuple:
        found = f"({', '.join(type(item).__name__ for item in weight[:4])})"
    raise TypeError(f"weight must be a Quantized, a Packed or (bytes, layout), not {found}")


def _check_bits(qparams: QParams) -> None:
    if qparams.format.bits > 8:
        raise TypeError(f"weight must have a format of at most 8 bits, not {qparams.format}")


def _with_qparams(weight: Packed[np.ndarray]) -> tuple[Arrangement, np.ndarray]:
    scaling = scaling_of(weight.qparams)
    _, zero, tensor = scaling.on(HOST)
    zero_dtype = None if zero is None else zero.dtype
    held = None if zero is None or not zero.any() else _narrowest_dtype(zero)
    options = scaling.rule, scaling.granularity, scaling.scale_format, tensor is not None
    arrangement = for_qparams(weight.shape, Form(*options, zero_dtype, held))
    return arrangement, arrangement.arranged(weight)


def _narrowest_dtype(zero: np.ndarray) -> np.dtype:
    """Bytes, for integers that fit."""
    for dtype in (INT8, UINT8) if zero.dtype.kind != "f" else ():
        if (zero.astype(dtype) == zero).all():
            return dtype
    return zero.dtype


class Form(NamedTuple):
    """A weight's qparams, less their numbers."""

    rule: Rule
    granularity: Granularity
    scale_format: np.dtype
    has_tensor_scale: bool
    #: The dtype of the zero points, and that which they are held in. None stands for zeros.
    zero_dtype: np.dtype | None
    held_zero_dtype: np.dtype | None


class ForQParams(Arrangement):
    def __init__(self, shape: Shape, form: Form, panel: int = PANEL) -> None:
        self.form, format = form, form.rule.format
        super().__init__(shape, format.bits, isinstance(format, Int), panel)
        self._scale_shape = grid_of(shape, form.granularity).scale_shape
        # Inverting the sign bit puts the lowest integer at 0.
        self._flipped = 1 << format.bits - 1 if isinstance(format, Int) and format.signed else 0

        lengths = zip(form.granularity.lengths(shape), shape, strict=True)
        height, width = (max(min(length or whole, whole), 1) for length, whole in lengths)
        per_row = -(-self._columns // width)
        band = PANEL if height >= self._rows else math.gcd(height, PANEL) if height > 1 else None
        self._scale = self._per_block(form.scale_format, band)
        zero_dtype = form.held_zero_dtype
        self._zero = None if zero_dtype is None else self._per_block(zero_dtype, band)
        self._tensor = self._room.reserve(1, FLOAT32) if form.has_tensor_scale else None

        coding = Coding(
            format.bits,
            math.gcd(width, LONGEST_SPAN) if per_row > 1 else LONGEST_SPAN,
            -self._flipped if isinstance(format, Int) else None,
            max(-format.min, format.max) < _LARGEST_SUMMED_LEVEL,
        )
        regions = self._scale.region, self._zero and self._zero.region, self._tensor
        numbers = Scales(*regions, per_row, width, height, form.rule.host_operands(FLOAT32))
        self._complete(
            ByQParams(form.rule.method.outline, coding, form.scale_format, band), numbers
        )

    def _per_block(self, dtype: np.dtype, band: int | None) -> Field:
        """Numbers that rows share are a plain matrix, which is a field of one row."""
        size = math.prod(self._scale_shape)
        return Field(self._room, 1, size, dtype) if band else self._field(size // self._rows, dtype)

    def write(self, data: np.ndarray, weight: Packed[np.ndarray]) -> None:
        (format, scale, zero), options = scaling_of(weight.qparams).arguments()
        for start, rows in self._slabs():
            codes = unpack(weight.data[start : start + rows], format.bits, self._columns)
            if isinstance(format, Codebook) and codes.max(initial=0) >= len(format.values):
                raise ValueError(
                    f"weight must have codes from 0 to {len(format.values) - 1} for its codebook, "
                    f"not {codes.max()}"
                )
            self._planes.write(data, start, codes ^ self._flipped)
        for field, numbers in (self._scale, scale), (self._zero, zero):
            if field:
                field.write(data, 0, numbers.reshape(field.rows, field.count))
        if self._tensor:
            self._tensor.of(data)[:] = options["tensor_scale"]

    def restored(self, data: np.ndarray) -> Packed:
        form, format = self.form, self.form.rule.format
        packed = np.empty((self._rows, packed_bytes(self._columns, format.bits)), UINT8)
        for start, rows in self._slabs():
            codes = self._planes.read(data, start, rows) ^ self._flipped
            packed[start : start + rows] = pack(codes, format.bits)

        def read(field: Field) -> np.ndarray:
            return field.read(data, 0, field.rows).reshape(self._scale_shape)

        zero = read(self._zero).astype(form.zero_dtype) if self._zero else 0
        options = form.granularity._asdict() | form.rule.options
        options["tensor_scale"] = self._tensor.of(data).copy() if self._tensor else None
        qparams = QParams.from_stored(format, read(self._scale), zero, **options)
        return Packed(packed, self.shape, qparams)


for_qparams = functools.lru_cache(maxsize=1024)(ForQParams)


def _in_layout(
    encoded: np.ndarray, name: str, count: int | None = None
) -> tuple[Arrangement, np.ndarray]:
    if encoded.ndim != 2:
        raise ValueError(
            f"the weight's bytes must have a row for each output, not shape {encoded.shape}"
        )
    layout, columns = layout_called(name), decoded_width(name, encoded.shape[1], count)
    arrangement = _for_layout(name.lower(), layout, encoded.shape, columns)
    return arrangement, arrangement.arranged(encoded)


class _ForLayout(Arrangement):
    def __init__(self, name: str, layout: Layout, encoded_shape: Shape, columns: int) -> None:
        self._name, (rows, self._row_bytes) = name, encoded_shape
        self._is_padded = columns != decoded_width(name, self._row_bytes, None)
        self._decoder = ByLayout.of(layout)
        is_integer = self._decoder.coding.lowest is not None
        super().__init__((rows, columns), layout.code_bits, is_integer)
        block, blocks = blocks_of_row(layout, columns)
        self._record = _record_dtype(layout, block)
        self._header = {
            name: self._field(blocks * length, dtype)
            for name, (dtype, length) in layout.header.items()
        }
        regions = tuple(field.region for field in self._header.values())
        self._complete(self._decoder, Headers(blocks, regions))

    def write(self, data: np.ndarray, weight: np.ndarray) -> None:
        for start, rows in self._slabs():
            records = np.ascontiguousarray(weight[start : start + rows]).view(self._record)
            for name, field in self._header.items():
                field.write(data, start, records[name].reshape(rows, field.count))
            parts = (bits.unpacked(records[name]) for name, bits in self._decoder.layout.codes)
            codes = functools.reduce(or_, parts)[:, : self._columns]
            self._planes.write(data, start, codes ^ self._decoder.flipped)

    def restored(self, data: np.ndarray) -> tuple[Any, ...]:
        encoded = np.empty((self._rows, self._row_bytes), UINT8)
        for start, rows in self._slabs():
            records = encoded[start : start + rows].view(self._record)
            for name, field in self._header.items():
                records[name] = field.read(data, start, rows).reshape(records[name].shape)
            codes = self._planes.read(data, start, rows) ^ self._decoder.flipped
            for name, bits in self._decoder.layout.codes:
                records[name] = bits.packed(codes).reshape(records[name].shape)
        return (encoded, self._name, self._columns) if self._is_padded else (encoded, self._name)


_for_layout = functools.lru_cache(maxsize=1024)(_ForLayout)


def _record_dtype(layout: Layout, length: int) -> np.dtype:
    """A block of `length` values, with an array for each field."""

    def items(name: str, field: Any) -> tuple[np.dtype, int]:
        is_codes = isinstance(field, Codes)
        return (UINT8, packed_bytes(length, field.bits)) if is_codes else layout.header[name]

    fields = ((name, *items(name, field)) for name, field in layout.record.items())
    return np.dtype([(name, dtype, (count,)) for name, dtype, count in fields])
