"""What each PTX instruction computes, on NumPy arrays with one item for each thread.

Only the forms that give the same bits on every GPU are here. So a kernel with `div.approx`, a
flush to zero, or a plain `mul.f32` (which the assembler may fuse into a sum) is refused.
"""

import ctypes
import ctypes.util
import operator

import ml_dtypes
import numpy as np

TYPES = {"pred": np.dtype(bool)} | {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in ("bu", "uu", "si", "ff")
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
}
U32, PRED = TYPES["u32"], TYPES["pred"]


class PtxError(AssertionError):
    """A kernel did something that is wrong, or undefined, on a GPU."""


def _fma(a, b, c):
    name, kind = ("fmaf", ctypes.c_float) if a.itemsize == 4 else ("fma", ctypes.c_double)
    function = ctypes.CFUNCTYPE(kind, kind, kind, kind)((name, _LIBM))
    return np.array(list(map(function, a.tolist(), b.tolist(), c.tolist())), a.dtype)


_LIBM = ctypes.CDLL(ctypes.util.find_library("m"))


def _extreme(beats, tie):
    """A float `min` or `max` drops NaN, and puts -0 below +0."""

    def pick(a, b):
        first = beats(a, b) | np.isnan(b) | ((a == b) & (np.signbit(a) == tie))
        return np.where(first, a, b)

    return pick


def _wider(dtype):
    return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def _multiply_high(a, b):
    if a.itemsize < 8:
        return (a.astype(_wider(a.dtype)) * b >> 8 * a.itemsize).astype(a.dtype)
    (a1, a0), (b1, b0) = (divmod(x.view(np.uint64), 1 << 32) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    high = (a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)).view(a.dtype)
    return high - (a < 0) * b - (b < 0) * a


def _quotient(a, b):
    return (a - np.fmod(a, b)) // b


def _shift(function):
    """NumPy, like PTX, shifts everything out if the count is too large."""
    return lambda a, count: function(a, np.minimum(count, 64).astype(a.dtype))


_left, _right = _shift(np.left_shift), _shift(np.right_shift)


def _extract_field(a, start, length):
    spare = 8 * a.itemsize - length
    return _right(_left(_right(a, start), spare), spare)


def _insert_field(field, into, start, length):
    mask = _left(~_left(~np.zeros_like(into), length), start)
    return into & ~mask | _left(field, start) & mask


def _permute_bytes(a, b, selector):
    pool, result = b.astype(np.uint64) << 32 | a, 0
    for place in range(4):
        choice = selector >> 4 * place
        byte = pool >> 8 * (choice & 7) & 255
        result |= np.where(choice & 8, (byte >> 7) * 255, byte) << 8 * place
    return result.astype(U32)


_FLOAT = {
    "add": operator.add,
    "sub": operator.sub,
    "add.rn": operator.add,
    "sub.rn": operator.sub,
    "mul.rn": operator.mul,
    "div.rn": operator.truediv,
    "rcp.rn": np.reciprocal,
    "fma.rn": _fma,
    "neg": operator.neg,
    "abs": operator.abs,
    "min": _extreme(operator.lt, True),
    "max": _extreme(operator.gt, False),
}
_INTEGER = {
    "add": operator.add,
    "sub": operator.sub,
    "mul.lo": operator.mul,
    "mad.lo": lambda a, b, c: a * b + c,
    "mul.hi": _multiply_high,
    "mul.wide": lambda a, b: a.astype(_wider(a.dtype)) * b,
    "div": _quotient,
    "rem": np.fmod,
    "neg": operator.neg,
    "abs": operator.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "prmt": _permute_bytes,
    "shf.l.wrap": lambda a, b, n: ((b.astype(np.uint64) << 32 | a) << (n & 31) >> 32).astype(U32),
}
#: These end with as many 32-bit counts as is given.
_WITH_COUNTS = {
    "shl": (_left, 1),
    "shr": (_right, 1),
    "bfe": (_extract_field, 2),
    "bfi": (_insert_field, 2),
}
_ORDERED = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
_ORDERED["ne"] = lambda a, b: (a < b) | (a > b)
_COMPARISONS = {
    **_ORDERED,
    **{f"{name}u": lambda a, b, f=f: f(a, b) | (a != a) | (b != b) for name, f in _ORDERED.items()},
    "nan": lambda a, b: (a != a) | (b != b),
    "num": lambda a, b: (a == a) & (b == b),
}
_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _with_gpu_nans(function):
    """A GPU has a single NaN for float16 and float32 results: no payload or sign gets through."""

    def compute(*operands):
        result = function(*operands)
        if result.itemsize == 8:
            return result
        bits = result.view(f"i{result.itemsize}")
        return np.where(np.isnan(result), np.iinfo(bits.dtype).max, bits)

    return compute


def _conversion(rounding, to, source):
    if source.kind != "f" or to.kind == "f":
        whole = _TO_WHOLE[rounding] if rounding not in ("", "rn") else lambda x: x
        convert = lambda x: whole(x).astype(to)  # noqa: E731
        return _with_gpu_nans(convert) if to.kind == "f" else convert
    whole, limits = _TO_WHOLE[rounding], np.iinfo(to)

    def saturate(x):
        x = np.maximum(np.nan_to_num(whole(x).astype(float)), limits.min)
        return np.where(x >= limits.max, to.type(limits.max), x.astype(to))

    return saturate


def _narrow_pair(dtype, saturates):
    """The first source goes to the upper half. NaN has all its bits set but the sign."""
    size = np.dtype(dtype).itemsize
    limit = float(ml_dtypes.finfo(dtype).max) if saturates else np.inf

    def narrow(x):
        bits = np.clip(x, -limit, limit).astype(dtype).view(f"u{size}").astype(f"u{2 * size}")
        return np.where(np.isnan(x), (1 << 8 * size - 1) - 1, bits)

    return lambda high, low: narrow(high) << 8 * size | narrow(low)


_PAIRS = {
    "cvt.rn.f16x2.f32": _narrow_pair(np.float16, False),
    "cvt.rn.bf16x2.f32": _narrow_pair(ml_dtypes.bfloat16, False),
    "cvt.rn.satfinite.e4m3x2.f32": _narrow_pair(ml_dtypes.float8_e4m3fn, True),
    "cvt.rn.satfinite.e5m2x2.f32": _narrow_pair(ml_dtypes.float8_e5m2, True),
}


def meaning(opcode, count):
    """The function of an instruction with `count` sources, and the dtype of each."""
    if opcode in _PAIRS:
        return _PAIRS[opcode], [TYPES["f32"]] * 2
    if opcode.endswith("16x2"):
        function, (half, *_) = meaning(opcode[:-2], count)
        return (lambda *pairs: function(*(x.view(half) for x in pairs)).view(U32)), [U32] * count
    *parts, last = opcode.split(".")
    name = ".".join(parts)
    try:
        dtype = TYPES[last]
        if name in ("mov", "cvta.global", "cvta.to.global"):
            return (lambda x: x), [dtype]
        if name == "copysign":
            return (lambda sign, magnitude: np.copysign(magnitude, sign)), [dtype] * 2
        if name == "selp":
            return (lambda a, b, condition: np.where(condition, a, b)), [dtype, dtype, PRED]
        if parts[0] == "setp":
            return _COMPARISONS[".".join(parts[1:])], [dtype] * 2
        if parts[0] == "set" and parts[-1] == "u32":
            compare = _COMPARISONS[".".join(parts[1:-1])]
            return (lambda a, b: -compare(a, b).astype(U32)), [dtype] * 2
        if parts[0] == "cvt":
            return _conversion(".".join(parts[1:-1]), TYPES[parts[-1]], dtype), [dtype]
        if name in _WITH_COUNTS:
            function, counts = _WITH_COUNTS[name]
            return function, [dtype] * (count - counts) + [U32] * counts
        function = _with_gpu_nans(_FLOAT[name]) if dtype.kind == "f" else _INTEGER[name]
    except KeyError:
        raise PtxError(f"unknown opcode {opcode}") from None
    return function, [dtype] * count
