"""The families of `PackedLinear`: each decoder, and each way to multiply on each tile."""

from unittest import mock

import numpy as np

import nbquant as nq
from nbquant import nn
from nbquant.cpu._device import HOST
from nbquant.cpu._target import TARGET
from nbquant.nn import _tiles
from nbquant.nn._packed import lookup
from nbquant.nn._packed.kernel import Product
from nbquant.nn._packed.multipliers import InputRounding
from nbquant.nn._packed.weights import arranged_weight, for_qparams
from tests.nn.packed import check_product, normal, weight_in
from tests.targets.table import family

ROWS, COLUMNS = 83, 768
#: A format, a block, the scales' dtype, and whether there are zero points.
KINDS = {
    "int4": ("int4", (1, 32), "float32", False),
    "uint3": ("uint3", (1, 16), "float16", True),
    "int8": ("int8", (1, COLUMNS), "bfloat16", True),
    "fp8": ("float8_e4m3fn", (16, 128), "float32", False),
    "MXFP4": ("float4_e2m1fn", (1, 32), "float8_e8m0fnu", False),
    "NVFP4": ("float4_e2m1fn", (1, 16), "float8_e4m3fn", False),
}


def _random_packed(format, block, scale_dtype, has_zeros):
    """It is made by NumPy, since no kernel's result can be trusted yet."""
    rng, shape = np.random.default_rng(0), (-(-ROWS // block[0]), COLUMNS // block[1])
    scale, zero = rng.uniform(0.1, 4, shape).astype(scale_dtype), rng.integers(0, 8, shape)
    qp = nq.QParams.from_stored(format, scale, zero * has_zeros, block=block)
    # 127 and 255 are float8's NaN.
    data = rng.choice(np.uint8([*range(127), *range(128, 255)]), (ROWS, 96 * qp.format.bits))
    return nq.Packed(data, (ROWS, COLUMNS), qp)


def _product(name, rows, activations=None):
    weight = _random_packed(*KINDS[name]) if name in KINDS else weight_in(name, ROWS, COLUMNS)
    x = normal(rows, COLUMNS)
    y = nn.PackedLinear(weight, activations=activations)(x)
    yield
    check_product(y, x, weight.unpack() if name in KINDS else weight, activations=activations)


@family(name=[*KINDS, "q4_k", "iq4_nl", "rowwise4"])
def packed_decoding(name):
    yield from _product(name, 1)


@family(case=[("uint3", 64, "rows"), ("int4", 1, "mean"), ("int8", 1, "sum"), ("NVFP4", 1, "max")])
def packed_lookups(case):
    (name, panel, mode), indices = case, np.array([82, 0, 64, 64, 5, 63, 1, 9, 70, 2])
    weight = _random_packed(*KINDS[name])
    table = for_qparams(weight.shape, arranged_weight(weight)[0].form, panel)
    operands = HOST, table, table.arranged(weight), indices
    if mode == "rows":
        y = lookup.rows_of(*operands, np.dtype("float32"))
    else:
        y = lookup.pooled(*operands, lookup.Bags(np.array([0, 5, 10]), -1, None), mode)
    yield
    rows = weight.dequantize()[indices]
    expected = rows if mode == "rows" else getattr(np, mode)(rows.reshape(2, 5, -1), 1)
    np.testing.assert_array_equal(y, expected, strict=True)


@family(activations=[None, "int8"])
def packed_floats(activations):
    yield from _product("NVFP4", 11, activations)


@family(path=TARGET.dot_products, rows=[1, 7])
def limited_pairs(path, rows):
    """The largest codes meet inputs whose neighbours are as large, of either sign."""
    weight = nq.Packed(
        np.full((ROWS, COLUMNS), 255, "u1"), (ROWS, COLUMNS), nq.QParams("uint8", 0.5)
    )
    x = normal(rows, COLUMNS)
    x[:, :4], x[:, 600:602] = (9, 9, -9, -9), (-8.7, -9.3)
    arrangement, data = arranged_weight(weight)
    y = Product(arrangement, InputRounding(limits_pairs=True), path).run(HOST, x, data, None)
    yield
    check_product(y, x, weight.unpack(), activations="int8", limits_pairs=True)


@family(path=TARGET.dot_products, case=[("int4", 1), ("int8", 3), ("uint3", 11), ("q6_k", 7)])
def packed_bytes(path, case):
    with mock.patch.object(_tiles, "fastest_path", return_value=path):
        product = _product(*case, "int8")
        next(product)
    yield
    next(product, None)
