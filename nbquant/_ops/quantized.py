"""Codes with their qparams: a byte or more each in `Quantized`, and as bits in `Packed`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, NoReturn, TypeVar

import numpy as np

from nbquant._base.blocks import Shape, checked_shape, grid_of
from nbquant._base.dtypes import INT8, UINT8
from nbquant._base.eager import eager
from nbquant._base.formats import Codebook, Format, Int
from nbquant._base.typing import ArrayLike, ArrayT, FloatDType, Out
from nbquant._interop.arrays import Source, export_copy, take, take_typed
from nbquant._interop.frameworks import library_of
from nbquant._layouts.bits import Pack, Unpack, packed_bytes
from nbquant._ops.apply import UNPACK_ADVICE, check_codes, dequantize, raw_bits
from nbquant._ops.bytes import as_streams
from nbquant._values.qparams import QParams, scaling_of
from nbquant._values.rule import code_dtypes

#: The widest codes that `pack` takes.
_MOST_BITS = 8
#: Unlike `ArrayT` it has no default, so that a bare `Quantized` holds any library's codes.
_Codes = TypeVar("_Codes", covariant=True)


class Quantized(NamedTuple, Generic[_Codes]):
    """Codes and the qparams that give them meaning. `dequantize(*quantized)` reads them back.

    It is a named tuple, and checks nothing until it is used.

    >>> w = nq.Quantized(np.int8([-8, 0, 7]), nq.QParams("int4", 0.5))
    >>> nq.dequantize(*w).tolist()
    [-4.0, 0.0, 3.5]
    """

    codes: _Codes
    qparams: QParams

    @eager
    def pack(self) -> Packed[_Codes]:
        """A `Packed` that holds each code in its format's bits, on the device of the codes.

        Codes of more than 8 bits stay as they are, and are not copied.

        Raises:
            TypeError: The codes have a dtype that `dequantize` would refuse.
            ValueError: They do not fit the scales, or one does not fit the format's bits.

        >>> nq.Quantized(np.int8([1, 2, -1]), nq.QParams("int4", 0.5)).pack().data.tolist()
        [33, 15]
        """
        format = scaling_of(self.qparams, "qparams").rule.format
        if format.bits > _MOST_BITS:
            shape = take_typed("codes", self.codes, code_dtypes(format))[1].shape
            return Packed(self.codes, shape, self.qparams)  # type: ignore[arg-type]
        source = Source("codes", self.codes, code_dtypes(format), keep_order=False)
        device, shape = source.device, tuple(source.array.shape)
        _check_fits(shape, self.qparams)
        *rows, count = shape or (1,)
        codes = raw_bits(source.array, format).reshape((*rows, count))
        lowest, highest = _storable(format)
        limits = np.iinfo(codes.dtype)
        if limits.min < lowest or limits.max > highest:
            advice = UNPACK_ADVICE if codes.dtype == UINT8 else ""
            check_codes(f"codes of {format}", device, codes, lowest, highest, advice)
        data = device.allocate(_data_shape(shape, format), UINT8)
        device.transcode(Pack(format.bits), codes, data, *as_streams(rows, count, format.bits))
        return Packed(device.export(data), shape, self.qparams)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Packed(Generic[_Codes]):
    """Codes in as many bits as their format has, with their qparams. `Quantized.pack` makes one.

    It can be saved and pickled. Data on a GPU is pickled as a NumPy array, as scales are.

    Args:
        data: `nq.pack(codes, format.bits)`, in which each row of the last axis fills whole bytes,
            and a 0-d code is a row of one. For a format of more than 8 bits, the codes themselves.
            It is not copied.
        shape: The shape of the codes.
        qparams: Those of the codes.

    Raises:
        TypeError: An argument has the wrong type, or `data` the wrong dtype.
        ValueError: `shape` does not fit `data` or the scales.

    >>> packed = nq.quantize_dynamic(np.ones((8, 64), np.float32), nq.MXFP4).pack()
    >>> packed.shape, packed.data.shape, packed.nbytes
    ((8, 64), (8, 32), 272)
    """

    data: _Codes
    shape: Shape
    qparams: QParams

    @eager
    def __init__(
        self: Packed[ArrayT], data: ArrayLike[ArrayT], shape: Sequence[int], qparams: QParams
    ) -> None:
        format = scaling_of(qparams, "qparams").rule.format
        shape = checked_shape(shape)
        array = take_typed("data", data, _data_dtypes(format))[1]
        if array.shape != _data_shape(shape, format):
            raise ValueError(
                f"data must have shape {_data_shape(shape, format)} for {format} codes of shape "
                f"{shape}, not {array.shape}"
            )
        _check_fits(shape, qparams)
        object.__setattr__(self, "data", data if library_of(data) else array)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "qparams", qparams)

    @property
    @eager
    def nbytes(self) -> int:
        """The bytes of `data`, of the scales in their `scale_format`, and of any zero points."""
        data = take("data", self.data)[1]
        return int(data.size * data.dtype.itemsize) + scaling_of(self.qparams).nbytes

    @eager
    def unpack(self) -> Quantized[_Codes]:
        """A `Quantized` of the codes as `quantize` returns them, on the device of `data`.

        Codes of more than 8 bits are `data` itself.

        >>> nq.Packed(np.uint8([33, 15]), (3,), nq.QParams("int4", 0.5)).unpack().codes
        array([ 1,  2, -1], dtype=int8)
        """
        format = self.qparams.format
        if format.bits > _MOST_BITS:
            return Quantized(self.data, self.qparams)
        source = Source("data", self.data, (UINT8,), keep_order=False)
        # An array can be resized in place, and the kernel trusts the shape.
        if source.array.shape != _data_shape(self.shape, format):
            raise ValueError(f"data must keep its shape, not change it to {source.array.shape}")
        *rows, count = self.shape or (1,)
        codes = source.device.allocate(self.shape, format.dtype)
        bits = codes.view(INT8 if format.dtype == INT8 else UINT8).reshape((*rows, count))
        streams = as_streams(rows, count, format.bits)
        source.device.transcode(Unpack(format.bits), source.array, bits, *streams)
        return Quantized(source.deliver(codes), self.qparams)

    def dequantize(self, dtype: FloatDType | None = None, *, out: Out[Any] = None) -> _Codes:
        """`nq.dequantize(*self.unpack(), dtype, out=out)`: the values, as float32 by default.

        >>> nq.Packed(np.uint8([33, 15]), (3,), nq.QParams("int4", 0.5)).dequantize().tolist()
        [0.5, 1.0, -0.5]
        """
        codes: Any = self.unpack().codes
        return dequantize(codes, self.qparams, dtype, out=out)

    # Type checkers must not see this method, or they would take a `Packed` for an array.
    if not TYPE_CHECKING:

        def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
            raise TypeError(
                "a Packed cannot be used as an array: call its unpack() or dequantize(), "
                "or take its data"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        device, array = take("data", self.data)
        data = self.data if device.is_host else device.download(array)
        return Packed, (data, self.shape, self.qparams)

    def __copy__(self) -> Packed[_Codes]:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Packed[_Codes]:
        return Packed(export_copy(*take("data", self.data)), self.shape, self.qparams)

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, qparams={self.qparams!r})"


def _data_dtypes(format: Format) -> Collection[np.dtype]:
    return code_dtypes(format) if format.bits > _MOST_BITS else (UINT8,)


def _data_shape(shape: Shape, format: Format) -> Shape:
    if format.bits > _MOST_BITS:
        return shape
    *rows, count = shape or (1,)
    return (*rows, packed_bytes(count, format.bits))


def _storable(format: Format) -> tuple[int, int]:
    """The lowest and highest code that comes back from the format's bits, and has a value."""
    if isinstance(format, Codebook):
        return 0, len(format.values) - 1
    lowest = -(1 << format.bits - 1) if isinstance(format, Int) and format.signed else 0
    return lowest, lowest + (1 << format.bits) - 1


def _check_fits(shape: Shape, qparams: QParams) -> None:
    scaling = scaling_of(qparams)
    try:
        scaling.check_fits(grid_of(shape, scaling.granularity))
    except ValueError as error:
        raise ValueError(f"codes of shape {shape} must fit their qparams: {error}") from None
