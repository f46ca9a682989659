"""Every undocumented name of Numba that the package uses. Check each before raising Numba's cap.

numba-cuda is another package, whose internals are in `cuda/_numba_cuda.py`.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.cgutils import (
    alloca_once,
    alloca_once_value,
    for_range,
    get_or_insert_function,
    global_constant,
    if_unlikely,
    is_not_null,
    is_null,
    memset,
    pack_array,
    voidptr_t,
)
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.datamodel import default_manager
from numba.core.fastmathpass import FastFloatBinOpVisitor
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.typing.templates import make_intrinsic_template
from numba.extending import NativeValue, models, register_model, unbox
from numba.np.numpy_support import as_dtype

__all__ = [
    "CFunc",
    "Inlined",
    "NullCache",
    "alloca_once",
    "alloca_once_value",
    "array_reader",
    "as_dtype",
    "call_dispatcher",
    "default_manager",
    "dump_compiled",
    "for_range",
    "get_host_cpu_features",
    "get_or_insert_function",
    "global_compiler_lock",
    "global_constant",
    "if_unlikely",
    "is_not_null",
    "is_null",
    "load_compiled",
    "machine",
    "make_array",
    "memset",
    "raise_in_kernel",
    "use_cache",
    "without_fastmath",
]

_WORD = ir.IntType(64)
#: Numba's struct for this type has room for any NumPy array.
_ANY_ARRAY = types.Array(types.uint8, 64, "A")


def make_array(context: Any, builder: Any, array_type: Any, pointer: Any, length: Any) -> Any:
    """A flat Numba array over memory that it does not own."""
    array = context.make_array(array_type)(context, builder)
    itemsize = _WORD(as_dtype(array_type.dtype).itemsize)
    array.data = builder.bitcast(pointer, array.data.type)
    array.nitems, array.itemsize = length, itemsize
    array.shape = pack_array(builder, [length])
    array.strides = pack_array(builder, [itemsize])
    return array._getvalue()


def array_reader(unboxing: Any) -> Any:
    """A function that takes a Python object, and gives whether it is an array and that array.

    The array's `data` and `nitems` are found by name, as in Numba's own unboxing, so a change in
    their layout is followed or raises.
    """
    context, builder = unboxing.context, unboxing.builder
    adapt_type = ir.FunctionType(ir.IntType(32), [unboxing.pyapi.pyobj, voidptr_t])
    adapt = get_or_insert_function(builder.module, adapt_type, "numba_adapt_ndarray")
    struct = builder.alloca(context.get_value_type(_ANY_ARRAY))
    array = context.make_array(_ANY_ARRAY)(context, builder, ref=struct)

    def read(item: Any) -> tuple[Any, Any]:
        refused = builder.call(adapt, [item, builder.bitcast(struct, voidptr_t)])
        return is_null(builder, refused), array

    return read


def call_dispatcher(
    context: Any, builder: Any, dispatcher: Any, argument_types: Any, arguments: Any
) -> None:
    """Compiles an `njit` function for those types, and emits a call of it."""
    kind = types.Dispatcher(dispatcher)
    signature = kind.get_call_type(context.typing_context, argument_types, {})
    context.get_function(kind, signature)(builder, arguments)


def raise_in_kernel(context: Any, builder: Any, error: type[Exception], message: str) -> None:
    context.call_conv.return_user_exc(builder, error, (message,))


class Inlined:
    """An object that compiled code can call, on any device. `define` is as for `intrinsic`.

    Unlike an intrinsic, it can be in a tuple or be an argument. Its `repr` names its type, and its
    pickle is part of the key in Numba's cache, so each must show everything that shapes its code.
    """

    def __init__(self, name: str, define: Callable[..., Any]) -> None:
        self._numba_type_ = _InlinedType(make_intrinsic_template(self, define, name))


class _InlinedType(types.Function):
    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.typing_key, "_numba_type_")


register_model(_InlinedType)(models.OpaqueModel)


@unbox(_InlinedType)
def _unbox_inlined(kind: Any, value: Any, unboxing: Any) -> Any:
    return NativeValue(unboxing.context.get_dummy_value())


class _NoFlags(ir.instructions.FastMathFlags):
    def add(self, name: str) -> None:
        pass


@contextmanager
def without_fastmath(builder: Any) -> Iterator[None]:
    """Keeps the CPU's `fastmath` pass away from what is emitted inside.

    The pass adds its flags to every call that returns a float, and to any arithmetic without flags.
    """

    def instructions() -> list[Any]:
        return [each for block in builder.function.blocks for each in block.instructions]

    earlier = set(map(id, instructions()))
    yield
    for instruction in instructions():
        if id(instruction) in earlier:
            continue
        if isinstance(instruction, ir.CallInstr):
            instruction.fastmath = _NoFlags()
        elif instruction.opname in FastFloatBinOpVisitor.float_binops:
            instruction.flags = [""]


def machine() -> Any:
    """The triple, CPU and features that Numba compiles for."""
    return cpu_target.target_context.codegen().magic_tuple()


def use_cache(compiled: Any, cache: Any) -> None:
    """Gives a dispatcher or a `CFunc` its cache. The caller must check that this took effect."""
    compiled._cache = cache


def dump_compiled(result: Any) -> bytes:
    return bytes(serialize.dumps(result._reduce()))


def load_compiled(target_context: Any, payload: bytes) -> Any:
    # Finished code needs only the runtime. Refreshing the context would also import SciPy.
    rtsys.initialize(target_context)
    return CompileResult._rebuild(target_context, *pickle.loads(payload))
