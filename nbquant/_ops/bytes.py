"""The functions that write and read packed bytes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Literal, NoReturn, TypeGuard, cast

import numpy as np

from nbquant._backend.device import Device
from nbquant._backend.job import Array, Bags
from nbquant._base import checks
from nbquant._base.dtypes import BOOL, COMPUTE_DTYPE, FLOAT32, INT8, INT64, INTEGERS, UINT8
from nbquant._base.eager import eager
from nbquant._base.formats import BY_DTYPE
from nbquant._base.typing import ArrayLike, ArrayT, FloatDType, LayoutLike, LayoutName, Operand, Out
from nbquant._interop.arrays import Source, lazy_version, result_dtype
from nbquant._layouts import BY_NAME
from nbquant._layouts.bits import Pack, Unpack, packed_bytes
from nbquant._layouts.encoders import Search
from nbquant._layouts.layout import Decode, Layout
from nbquant._layouts.levels import Graded
from nbquant._layouts.search import search_for
from nbquant._ops.apply import check_codes, code_range
from nbquant._ops.feedback import recode
from nbquant._ops.hessian import HasHessian, checked_hessian
from nbquant._ops.importance import checked_importance, relative_importance

LAYOUTS = cast(tuple[LayoutName, ...], tuple(BY_NAME))

#: The width of the codes in each one-byte dtype that is not an integer.
_CODE_BITS = {dtype: format.bits for dtype, format in BY_DTYPE.items() if format.bits <= 8}
_CODE_BITS[BOOL] = 1
_PACKABLE = (*INTEGERS, *_CODE_BITS)
#: A strided table is encoded from copies of about this many values at a time.
_SLAB_SIZE = 1 << 20


@eager
def pack(q: ArrayLike[ArrayT], bits: int, *, out: Out[ArrayT] = None) -> ArrayT:
    """Packs codes along the last axis, lowest bits first. Zeros pad each row to a whole byte.

    The codes must all fit `bits` bits, as signed or as unsigned numbers. Float codes are packed as
    their bits.

    `bits` is from 1 to 8. Returns uint8, with `ceil(count * bits / 8)` bytes for a row of `count`
    codes. Raises `ValueError`, with its index, for a code that does not fit.

    >>> nq.pack(np.int8([1, -1, 2]), bits=4)
    array([241,   2], dtype=uint8)
    """
    bits = checks.integer("bits", bits, 1, 8)
    source = Source("q", q, _PACKABLE, keep_order=False)
    *rows, count = _rows_and_width("q", source.array)
    known_bits = _CODE_BITS.get(source.array.dtype)
    codes = source.array if known_bits is None else source.array.view(UINT8)
    if (known_bits or 8 * codes.dtype.itemsize) > bits:
        lo, hi = code_range(source.device, codes)
        lowest = -(1 << bits - 1) if lo < 0 else 0
        if lo < lowest or hi >= lowest + (1 << bits):
            check_codes("q", source.device, codes, lowest, lowest + (1 << bits) - 1)
    data = source.result(UINT8, out, (*rows, packed_bytes(count, bits)))
    source.device.transcode(Pack(bits), codes, data, *as_streams(rows, count, bits))
    return source.deliver(data, out)


@eager
def unpack(
    data: ArrayLike[ArrayT], bits: int, count: int, signed: bool = False, *, out: Out[ArrayT] = None
) -> ArrayT:
    """The inverse of `pack`, as uint8 or int8. `count` is the length of the codes' last axis.

    With `signed`, codes are read as two's complement. Raises `TypeError` unless `data` is uint8,
    and `ValueError` unless its rows have the length that `pack` gives `count` codes.

    >>> nq.unpack(np.uint8([241, 2]), bits=4, count=3, signed=True)
    array([ 1, -1,  2], dtype=int8)
    """
    bits, count = checks.integer("bits", bits, 1, 8), checks.integer("count", count, 0)
    source = Source("data", data, (UINT8,), keep_order=False)
    *rows, size = _rows_and_width("data", source.array)
    if size != packed_bytes(count, bits):
        raise ValueError(
            f"data must have {packed_bytes(count, bits)} bytes a row for count={count} and "
            f"bits={bits}, not {size}"
        )
    codes = source.result(INT8 if checks.flag("signed", signed) else UINT8, out, (*rows, count))
    source.device.transcode(Unpack(bits), source.array, codes, *as_streams(rows, count, bits))
    return source.deliver(codes, out)


@eager
def encode(
    x: ArrayLike[ArrayT],
    layout: LayoutLike,
    *,
    importance: Operand | None = None,
    hessian: Operand | HasHessian | None = None,
    out: Out[ArrayT] = None,
) -> ArrayT:
    """Quantizes each row of the last axis to the bytes of `layout`, scales included.

    A value that is not finite, or a scale that the layout cannot hold, raises a `ValueError` that
    names the row. To leave `out` untouched in that case, the input is read twice if it is given.

    `layout` is one of `LAYOUTS`: `"rowwise8"`, `"rowwise4"` or `"rowwise2"`, with a scale and a
    bias for each row, or a type of GGUF. `"q8_0"`, `"q4_0"`, `"q4_1"`, `"q5_0"`, `"q5_1"`,
    `"iq4_nl"` and `"mxfp4"` raise `ValueError` unless rows hold a multiple of 32 values, and
    `"q2_k"` to `"q6_k"` and `"iq4_xs"` need one of 256. Returns uint8, lazily for a Dask array.

    `importance` has a finite number, 0 or more, for each column. It weights the errors in the
    search for scales, and turns that search on for `"q8_0"` to `"q5_1"`. The row-wise layouts and
    `"mxfp4"` refuse it. `hessian` then chooses the codes by error feedback, as in `quantize`, for
    any type of GGUF. Its diagonal is the default `importance`.

    >>> nq.encode(np.ones((2, 16), np.float32), "rowwise8").shape
    (2, 24)
    """
    codec, feedback = layout_called(layout), checked_hessian(hessian)
    if feedback and not isinstance(codec, Graded):
        raise ValueError(
            f"hessian must be None for {layout}, which is for tables that are looked up"
        )
    importance = checked_importance(importance, feedback if _is_searchable(codec) else None)
    if not feedback and (lazy := lazy_version(x)):
        return lazy.map_rows(encode, "x", x, out, layout=layout, importance=importance)
    encoder = _encoder(layout) if importance is None else _weighing_encoder(layout)
    source = Source("x", x, keep_order=False, dense=False)
    *rows, width = _rows_and_width("x", source.array)
    if codec.block and width % codec.block:
        raise ValueError(
            f"x must have a multiple of {codec.block} columns for {layout}, not {width}"
        )
    length, per_row = blocks_of_row(codec, width)
    if feedback:
        feedback.check_fits(source.device, source.array)
    if importance is not None:
        weights = relative_importance(importance, width, codec.block, codec.code_bits)
        importance = source.device.upload(weights)
    result = source.result(UINT8, out, (*rows, per_row * codec.block_bytes(length)))
    # Feedback can still refuse the Hessian, and must then leave `out` as it was.
    data = source.device.empty(result.shape, UINT8) if feedback and out is not None else result
    for target in (data,) if out is None or feedback else (None, data):
        for first_row, slab, slab_data in _slabs(source.device, source.array, target):
            blocks = math.prod(slab.shape[:-1]) * per_row
            if isinstance(encoder, Search):
                operands = slab, slab_data, importance, per_row
                bad = source.device.run_items(encoder, blocks, length, *operands)
            else:
                bad = source.device.encode(encoder, slab, slab_data, blocks, length)
            if bad is not None:
                values = source.device.download(slab).reshape(blocks, length)[bad]
                row, part = divmod(first_row * per_row + bad, per_row)
                _refuse_block(layout, values, np.unravel_index(row, rows), part * length)
    if feedback:
        recode(source.device, source.array, data, cast(Graded, codec), feedback)
    return source.deliver(data, out)


@eager
def decode(
    data: ArrayLike[ArrayT],
    layout: LayoutLike,
    count: int | None = None,
    *,
    dtype: FloatDType | None = None,
    out: Out[ArrayT] = None,
) -> ArrayT:
    """The values in the bytes of `layout`, as `dtype`: float32, or that of `out`.

    `count` is the length of their last axis. It is needed to drop the padding of an odd width.

    A Dask array gives a lazy result. Raises `TypeError` unless `data` is uint8, and `ValueError` if
    the length of its rows does not fit `layout` or `count`.

    >>> data = nq.encode(np.float32([0, 1.2, 255]), "rowwise8")
    >>> nq.decode(data, "rowwise8")
    array([  0.,   1., 255.], dtype=float32)
    """
    if lazy := lazy_version(data):
        return lazy.map_rows(decode, "data", data, out, layout=layout, count=count, dtype=dtype)
    codec = layout_called(layout)
    source = Source("data", data, (UINT8,), keep_order=False)
    *rows, size = _rows_and_width("data", source.array)
    width = decoded_width(layout, size, count)
    length, per_row = blocks_of_row(codec, width)
    y = source.result(result_dtype(dtype, out), out, (*rows, width))
    source.device.transcode(Decode(codec), source.array, y, math.prod(rows) * per_row, length)
    return source.deliver(y, out)


@eager
def embedding_bag(
    data: ArrayLike[ArrayT],
    layout: LayoutLike,
    indices: Operand,
    offsets: Operand,
    mode: Literal["sum", "mean"] = "sum",
    weights: Operand | None = None,
    *,
    count: int | None = None,
    out: Out[ArrayT] = None,
) -> ArrayT:
    """The float32 sum or mean of each bag of rows of an encoded table. Only those rows are read.

    Bag `i` is `indices[offsets[i]:offsets[i + 1]]`, and the last one runs to the end. An empty bag
    gives zeros. `weights` has a factor for each index. `count` is as in `decode`.

    `mode` is `"sum"` or `"mean"`. Returns a row for each offset. Raises `ValueError` for an index
    outside the table, or offsets that do not start at 0, fall, or pass the end of `indices`.

    >>> table = nq.encode(np.float32([[0, 255], [255, 0]]), "rowwise8")
    >>> nq.embedding_bag(table, "rowwise8", indices=[0, 1, 1], offsets=[0, 2])
    array([[255., 255.],
           [255.,   0.]], dtype=float32)
    """
    codec, mean = layout_called(layout), checks.choice("mode", mode, ("sum", "mean")) == "mean"
    source = Source("data", data, (UINT8,), keep_order=False)
    if source.array.ndim != 2:
        raise ValueError(f"data must be a table with two axes, not shape {source.array.shape}")
    width = decoded_width(layout, source.array.shape[1], count)
    device, table = source.device, source.array
    bags = _bags(source, indices, offsets, weights, mean)
    y = source.result(FLOAT32, out, (bags.offsets.size, width))
    # The kernel checks as it goes, which is too late for `out`.
    if out is not None or not (y.size and table.size):
        _check_bags(device, bags, table.shape[0])
    blocks = blocks_of_row(codec, width)
    if y.size and device.embedding_bag(codec, table, bags, y, *blocks) is not None:
        _check_bags(device, bags, table.shape[0])
        raise ValueError("indices and offsets must not change during the call")
    return source.deliver(y, out)


def _encoder(name: Any) -> Any:
    return BY_NAME[
        checks.choice("layout", name.lower() if isinstance(name, str) else name, BY_NAME)
    ]


def layout_called(name: Any) -> Layout:
    return _encoder(name).layout


def _weighing_encoder(name: Any) -> Search:
    layout = layout_called(name)
    if not _is_searchable(layout):
        raise ValueError(f"importance must be None for {name}, which has no search to weight")
    return search_for(layout)


def _is_searchable(layout: Layout) -> TypeGuard[Graded]:
    return isinstance(layout, Graded) and layout.is_searchable


def _rows_and_width(name: str, array: Array) -> tuple[int, ...]:
    if not array.ndim:
        raise ValueError(f"{name} must have at least one axis, not shape ()")
    return tuple(array.shape)


def as_streams(rows: list[int], count: int, bits: int) -> tuple[int, int]:
    """The number and length of the bit streams. Rows without padding join into one."""
    return (math.prod(rows), count) if count * bits % 8 else (1, math.prod(rows) * count)


def blocks_of_row(codec: Layout, width: int) -> tuple[int, int]:
    """The length and number of the blocks in a row."""
    return (width, 1) if codec.block is None else (codec.block, width // codec.block)


def decoded_width(layout: str, size: int, count: int | None) -> int:
    """The number of values in a row of `size` bytes."""
    codec = layout_called(layout)
    if codec.block is None:
        most = (size - codec.header_bytes) * 8 // codec.code_bits
        fewest, allowed = max(most - 8 // codec.code_bits + 1, 0), f"at least {codec.header_bytes}"
    else:
        blocks, extra = divmod(size, codec.block_bytes(codec.block))
        fewest = most = -1 if extra else blocks * codec.block
        allowed = f"a multiple of {codec.block_bytes(codec.block)}"
    if most < 0:
        raise ValueError(
            f"data must have {allowed} bytes a row for {layout}, not {size}: truncated?"
        )
    if count is not None and not fewest <= checks.integer("count", count) <= most:
        allowed = f"{most}" if fewest == most else f"from {fewest} to {most}"
        raise ValueError(f"count must be {allowed} for {size} bytes of {layout}, not {count}")
    return most if count is None else int(count)


def _slabs(device: Device, x: Array, data: Array | None) -> Iterator[tuple[int, Array, Array]]:
    """Dense parts of `x`, each after the number of its first row and before its part of `data`."""
    if x.flags.c_contiguous or x.ndim == 1 or not device.is_host:
        yield 0, device.dense(x), data
        return
    step = max(_SLAB_SIZE // x[0].size, 1)
    for start in range(0, len(x), step):
        part = slice(start, start + step)
        first_row = start * math.prod(x.shape[1:-1])
        yield first_row, device.dense(x[part]), None if data is None else data[part]


def _refuse_block(layout: str, values: np.ndarray, row: tuple[Any, ...], column: int) -> NoReturn:
    row = tuple(map(int, row))
    place = f"row {row if len(row) > 1 else row[0] if row else 0} of x"
    values = values.astype(np.float64)
    if not np.isfinite(values).all():
        at = int(np.argmin(np.isfinite(values)))
        raise ValueError(f"{place} must be finite, not {values[at]} in column {column + at}")
    holder = next(
        (f.dtype for f in layout_called(layout).header.values() if f.dtype.kind == "f"), FLOAT32
    )
    raise ValueError(
        f"{place} spans {values.min():g} to {values.max():g} from column {column}, which overflows "
        f"the {holder} scale or bias of {layout}"
    )


def _bags(table: Source, indices: Any, offsets: Any, weights: Any, mean: bool) -> Bags:
    indices = table.vector("indices", indices, INTEGERS)
    offsets = table.vector("offsets", offsets, INTEGERS)
    if weights is not None:
        weights = table.vector("weights", weights, COMPUTE_DTYPE)
        if weights.size != indices.size:
            raise ValueError(
                f"weights must have {indices.size} values like indices, not {weights.size}"
            )
    return Bags(indices, offsets, weights, mean)


def _check_bags(device: Device, bags: Bags, rows: int) -> None:
    indices, offsets = bags[:2]
    check_codes("indices", device, indices, 0, rows - 1)
    starts = device.download(offsets).astype(INT64, copy=False)
    bad = starts > indices.size
    bad[1:] |= starts[1:] < starts[:-1]
    bad[:1] = starts[:1] != 0
    if bad.any():
        at = int(bad.argmax())
        raise ValueError(
            f"offsets must start at 0 and rise to at most {indices.size}, the number of indices, "
            f"not {starts[at]} at index {at}"
        )
