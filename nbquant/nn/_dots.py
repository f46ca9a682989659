"""Exact sums of products of small integers, by each CPU's instructions, on any whole vectors."""

from collections.abc import Callable

from llvmlite import ir

from nbquant._base.dtypes import INT8, INT16, INT32, UINT8
from nbquant._lanes import Lanes, concatenate, constant, current_emitter
from nbquant._lanes.values import llvm_type
from nbquant.cpu._capabilities import DotProduct


def in_pairs(path: DotProduct) -> DotProduct:
    """A faster way, if there is one, for bytes of which any two products fit int16."""
    return path._replace(operands=(UINT8, INT8)) if path.pairs else path


def add_products(path: DotProduct, sums: Lanes, first: Lanes, second: Lanes) -> Lanes:
    """Adds to each int32 lane the products of its `depth` neighbouring elements of the factors.

    They have the bits of `path.operands`.
    """

    if path.saturates:
        return widen_pairs(path, sums, add_pairs(path, None, first, second))

    def in_register(sums: Lanes, first: Lanes, second: Lanes) -> Lanes:
        if path.intrinsic is None:
            products = first.to(INT32) * second.to(INT32)
            return sums + (products[0::2] + products[1::2])
        call, result = current_emitter().call, sums.value.type
        if path.depth == 4:
            return Lanes(call(path.intrinsic, result, sums.value, first.value, second.value), INT32)
        return sums + Lanes(call(path.intrinsic, result, first.value, second.value), INT32)

    return _by_register(path, in_register, sums, first, second)


def add_pairs(path: DotProduct, sums: Lanes | None, unsigned: Lanes, signed: Lanes) -> Lanes:
    """Adds two products of bytes to each int16 lane. The caller sees to it that they fit."""

    def in_register(unsigned: Lanes, signed: Lanes) -> Lanes:
        assert path.pairs
        result = llvm_type(INT16, 2 * path.width)
        return Lanes(
            current_emitter().call(path.pairs, result, unsigned.value, signed.value), INT16
        )

    pairs = _by_register(path, in_register, unsigned, signed)
    return pairs if sums is None else sums + pairs


def widen_pairs(path: DotProduct, sums: Lanes, pairs: Lanes) -> Lanes:
    """Adds the sums of `add_pairs` to int32 lanes."""
    wide = path._replace(operands=(INT16, INT16))
    return add_products(wide, sums, pairs, constant([1] * pairs.width, INT16))


def in_turn(path: DotProduct, sums: Lanes) -> Lanes:
    """Finishes these sums before the next. LLVM would regroup x86's additions, and spill them."""

    def in_register(sums: Lanes) -> Lanes:
        opaque = ir.FunctionType(sums.value.type, [sums.value.type])
        same = current_emitter().builder.asm(opaque, "", "=v,0", [sums.value], True)
        same.attributes.add("readnone")
        return Lanes(same, sums.dtype)

    return _by_register(path, in_register, sums) if path.pairs else sums


def _by_register(path: DotProduct, function: Callable[..., Lanes], *operands: Lanes) -> Lanes:
    if operands[0].width * operands[0].dtype.itemsize == 4 * path.width:
        return function(*operands)
    low, high = zip(*((x[: x.width // 2], x[x.width // 2 :]) for x in operands), strict=True)
    return concatenate(_by_register(path, function, *low), _by_register(path, function, *high))
