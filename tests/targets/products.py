"""The families of `PackedLinear`: each decoder, and each way to multiply on each tile."""

from unittest import mock

import nbquant as nq
from nbquant import nn
from nbquant.cpu._target import TARGET
from nbquant.nn import _tiles
from tests.nn.packed import check_product, normal, weight_in
from tests.targets.table import family

SCHEMES = {
    "int4": nq.Scheme("int4", "symmetric", block=32),
    "uint3": nq.Scheme("uint3", block=16, scale_format="float16"),
    "int8": nq.Scheme("int8", axis=0),
    "fp8": nq.Scheme("float8_e4m3fn", block=(128, 128)),
    "mxfp4": nq.MXFP4,
    "nvfp4": nq.NVFP4,
}


def _product(name, rows, activations=None):
    weight, x = weight_in(SCHEMES.get(name, name), 83, 768), normal(rows, 768)
    y = nn.PackedLinear(weight, activations=activations)(x)
    yield
    check_product(y, x, weight, activations=activations)


@family(name=[*SCHEMES, "q4_k", "iq4_nl", "rowwise4"])
def packed_decoding(name):
    yield from _product(name, 1)


@family(activations=[None, "int8"])
def packed_floats(activations):
    yield from _product("nvfp4", 11, activations)


@family(path=TARGET.dot_products, case=[("int4", 1), ("int8", 3), ("uint3", 11), ("q6_k", 7)])
def packed_bytes(path, case):
    with mock.patch.object(_tiles, "fastest_path", return_value=path):
        product = _product(*case, "int8")
        next(product)
    yield
    next(product, None)
