"""The bridge between Numba's loops and traced arithmetic."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, dataclass_transform

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.extending import intrinsic, models, register_model

from nbquant._base.dtypes import BFLOAT16, FLOAT16, INT64, unsigned
from nbquant._lanes.emitter import emitting
from nbquant._lanes.memory import Buffer
from nbquant._lanes.numba_internals import as_dtype, default_manager, make_array
from nbquant._lanes.values import Lanes, llvm_type

_T = TypeVar("_T")
_INSTANCES: dict[tuple[type, str], Any] = {}


class _Interned(type):
    @functools.lru_cache(maxsize=None, typed=True)  # noqa: B019
    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        # Calls that spell out defaults, or come from two threads, must get one instance too.
        instance = super().__call__(*arguments, **options)
        return _INSTANCES.setdefault((cls, repr(instance)), instance)


class Static(metaclass=_Interned):
    """A compile-time argument: each value gets a kernel of its own.

    Subclasses are decorated with `static`. Instances are interned, so that finding their kernel is
    cheap, and their `repr` names it in the disk cache, so it must show everything that they hold.
    Neither they nor their kernels are ever freed, so a number that users can vary is no field.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles and copies give the interned instance."""
        return type(self), tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    # Generating these three for each dataclass would be a large part of the time to import.
    def __repr__(self) -> str:
        fields = dataclasses.fields(self)
        shown = ", ".join(f"{field.name}={getattr(self, field.name)!r}" for field in fields)
        return f"{type(self).__qualname__}({shown})"

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__ or name not in self.__dataclass_fields__:
            raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot delete field {name!r}")


@dataclass_transform(frozen_default=True)
def static(cls: type[_T]) -> type[_T]:
    return dataclasses.dataclass(repr=False, eq=False)(cls)


class StaticType(types.Dummy):
    """Numba's type for one `Static` value."""

    def __init__(self, value: Static) -> None:
        self.value = value
        identity = f"{type(value).__module__} {value!r}"
        super().__init__(f"static_{hashlib.sha256(identity.encode()).hexdigest()[:24]}")


class VectorType(types.Type):
    """Numba's type for `Lanes` that are wider than one."""

    def __init__(self, element: np.dtype, width: int) -> None:
        self.element = element
        self.width = width
        super().__init__(f"{element}x{width}")


register_model(StaticType)(models.OpaqueModel)


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, llvm_type(vector.element, vector.width))


# Numba has no 16-bit floats, so arrays of them are typed as records that carry the name.
_RECORDS = {dtype: np.dtype([(dtype.name, np.uint16)]) for dtype in (FLOAT16, BFLOAT16)}
_HALVES = {record: dtype for dtype, record in _RECORDS.items()}


def element_type(dtype: np.dtype) -> Any:
    """Numba's type for the elements of an array. Float codes such as float8 are raw bits."""
    if dtype in _RECORDS:
        return from_dtype(_RECORDS[dtype])
    # Not `isbuiltin`, which is 0 for a float32 that was unpickled or byte-swapped.
    return from_dtype(dtype if dtype.type.__module__ == "numpy" else unsigned(dtype))


def traced(function: Callable[..., Any]) -> Any:
    """Makes `function` callable, with positional arguments, from a kernel on any device.

    Numbers and vectors reach it as `Lanes`, flat arrays and pointers as `Buffer`s, a `Static` and
    None as themselves, and tuples as tuples of these. It may return the same, but for a `Static`.
    The result's `py_func` is `function`, for other traced code to call.
    """

    def define(typing_context: Any, *argument_types: Any) -> Any:
        arguments_type = types.StarArgTuple.from_types(argument_types)
        result_type = _result_type(function, arguments_type)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            with emitting(builder, context):
                result = function(*from_numba(builder, arguments_type, values[0]))
                return _to_numba(context, builder, result_type, result)

        return result_type(arguments_type), generate

    define.__name__ = function.__name__
    compiled = intrinsic(define)
    compiled.py_func = function
    return compiled


def _result_type(function: Callable[..., Any], arguments_type: Any) -> Any:
    """Traces `function` into a throwaway module, to see what it returns."""
    signature = ir.FunctionType(ir.VoidType(), [default_manager[arguments_type].get_value_type()])
    throwaway = ir.Function(ir.Module(), signature, "throwaway")
    builder = ir.IRBuilder(throwaway.append_basic_block())
    with emitting(builder):
        return _type_of(function(*from_numba(builder, arguments_type, throwaway.args[0])))


def _type_of(result: Any) -> Any:
    if result is None:
        return types.none
    if isinstance(result, Lanes):
        scalar = result.width == 1
        return from_dtype(result.dtype) if scalar else VectorType(result.dtype, result.width)
    if isinstance(result, Buffer):
        element = element_type(result.dtype)
        return types.CPointer(element) if result.length is None else types.Array(element, 1, "C")
    return types.BaseTuple.from_types([_type_of(item) for item in result])


def from_numba(builder: Any, numba_type: Any, value: Any) -> Any:
    if isinstance(numba_type, StaticType):
        return numba_type.value
    if isinstance(numba_type, VectorType):
        return Lanes(value, numba_type.element)
    if isinstance(numba_type, types.NoneType):
        return None
    if isinstance(numba_type, types.BaseTuple):
        items = (
            from_numba(builder, item, builder.extract_value(value, position))
            for position, item in enumerate(numba_type)
        )
        return tuple.__new__(getattr(numba_type, "instance_class", tuple), items)
    if isinstance(numba_type, types.Array | types.CPointer):
        dtype = as_dtype(numba_type.dtype)
        dtype = _HALVES.get(dtype, dtype)
        if isinstance(numba_type, types.CPointer):
            return Buffer(value, dtype, None)
        model = default_manager[numba_type]
        length = Lanes(model.get(builder, value, "nitems"), INT64)
        return Buffer(model.get(builder, value, "data"), dtype, length)
    return Lanes(value, as_dtype(numba_type))


def _to_numba(context: Any, builder: Any, numba_type: Any, result: Any) -> Any:
    if result is None:
        return context.get_dummy_value()
    if isinstance(result, Lanes):
        return result.value
    if isinstance(result, Buffer):
        if result.length is None:
            return builder.bitcast(result.pointer, context.get_value_type(numba_type))
        return make_array(context, builder, numba_type, result.pointer, result.length.value)
    items = zip(numba_type, result, strict=True)
    values = [_to_numba(context, builder, item_type, item) for item_type, item in items]
    return context.make_tuple(builder, numba_type, values)
