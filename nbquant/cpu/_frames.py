"""A frame holds a launch's operands, on the stack: each stage's kernel and its cells, and a 0.

A template is a frame that was made beforehand, and lacks only the values of a call.
"""

import array
from typing import Any

import numpy as np
from numba import types
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from nbquant._backend.planner import Slot
from nbquant._lanes.numba_internals import array_reader, for_range, raise_in_kernel
from nbquant.cpu._compiler import CELL_WORDS, WORD, Stage

#: In place of a kernel's address, it ends a frame.
END = [0]
#: For a launch whose values are already a whole frame.
NO_TEMPLATE = array.array("q", [0]).tobytes()
_NOT_AN_ARRAY = (-1, 0)
_ANY_SIZE = -2
_MISMATCH = "an nbquant routine was given other operands than it was prepared for, which is a bug"


def template_of(frame: Stage) -> bytes:
    """The number of cells, and each cell after the index of its value, or 0 if it is constant.

    An array is a constant too, so whoever keeps the template must keep that.
    """
    words = [len(frame)]
    for item in frame:
        if type(item) is np.ndarray:
            words += (0, item.ctypes.data, item.size, item.itemsize)
        elif type(item) is not Slot:
            words += (0, item, 0, 0)
        elif item.dtype is None:
            words += (item.index, 0, *_NOT_AN_ARRAY)
        else:
            size = _ANY_SIZE if item.is_ragged else item.size
            words += (item.index, item.is_address, size, item.dtype.itemsize)
    return array.array("q", words).tobytes()


class _Template(types.Opaque):
    """The bytes of `template_of`."""


class _Values(types.Opaque):
    """A list, whose ints and NumPy arrays are copied to the stack as cells."""


TEMPLATE, VALUES = _Template("nbquant_template"), _Values("nbquant_values")
register_model(_Template)(models.OpaqueModel)
register_model(_Values)(models.OpaqueModel)


@unbox(_Template)
def _unbox_template(kind: Any, template: Any, unboxing: Any) -> Any:
    return NativeValue(unboxing.pyapi.bytes_as_string(template))


@unbox(_Values)
def _unbox_values(kind: Any, items: Any, unboxing: Any) -> Any:
    builder, python = unboxing.builder, unboxing.pyapi
    length, int_type = python.list_size(items), python.get_c_object("PyLong_Type")
    cells = builder.alloca(WORD, builder.mul(length, WORD(CELL_WORDS)))
    read_array = array_reader(unboxing)
    with for_range(builder, length) as loop:
        item = python.list_getitem(items, loop.index)
        word, size, itemsize = _cell(builder, cells, loop.index)
        is_ndarray, ndarray = read_array(item)
        with builder.if_else(is_ndarray) as (is_array, is_other):
            with is_array:
                builder.store(builder.ptrtoint(ndarray.data, WORD), word)
                builder.store(ndarray.nitems, size)
                builder.store(ndarray.itemsize, itemsize)
            with is_other:
                for place, number in zip((size, itemsize), _NOT_AN_ARRAY, strict=True):
                    builder.store(WORD(number), place)
                with builder.if_then(builder.icmp_unsigned("==", python.get_type(item), int_type)):
                    builder.store(python.long_as_longlong(item), word)
    return NativeValue(builder.bitcast(cells, python.voidptr), is_error=python.c_api_error())


@intrinsic
def frame_address(typing_context: Any, template: Any, values: Any) -> Any:
    """Fills a copy of the template, and raises if an array is not of the planned size."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words, given = (builder.bitcast(each, WORD.as_pointer()) for each in arguments)
        count, entries = builder.load(words), builder.gep(words, [WORD(1)])
        frame = builder.alloca(WORD, builder.mul(count, WORD(CELL_WORDS)))
        with for_range(builder, count) as loop:
            index, *planned = map(builder.load, _cell(builder, entries, loop.index, 1 + CELL_WORDS))
            cell = _cell(builder, frame, loop.index)
            for place, word in zip(cell, planned, strict=True):
                builder.store(word, place)
            with builder.if_then(builder.icmp_signed("!=", index, WORD(0))):
                word, size, itemsize = map(builder.load, _cell(builder, given, index))
                is_address = builder.icmp_signed("!=", planned[0], WORD(0))
                size = builder.select(is_address, planned[1], size)
                itemsize = builder.select(is_address, planned[2], itemsize)
                is_ragged = builder.icmp_signed("==", planned[1], WORD(_ANY_SIZE))
                expected = builder.select(is_ragged, size, planned[1]), planned[2]
                differences = map(builder.xor, (size, itemsize), expected)
                differs = builder.icmp_signed("!=", builder.or_(*differences), WORD(0))
                with builder.if_then(differs, likely=False):
                    raise_in_kernel(context, builder, RuntimeError, _MISMATCH)
                builder.store(word, cell[0])
                builder.store(size, cell[1])
        is_frame = builder.icmp_signed("==", count, WORD(0))
        return builder.ptrtoint(builder.select(is_frame, given, frame), WORD)

    return types.int64(template, values), generate


def _cell(builder: Any, words: Any, index: Any, size: int = CELL_WORDS) -> list[Any]:
    """A pointer to each of its words."""
    first = builder.gep(words, [builder.mul(index, WORD(size))])
    return [builder.gep(first, [WORD(offset)]) for offset in range(size)]
