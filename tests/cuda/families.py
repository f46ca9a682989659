"""One call for each family of kernels, on enough data to show how it behaves on more."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import nbquant as nq
from tests.support import normal

SHAPE = (128, 1024)


class Family(NamedTuple):
    #: Takes the function that puts an array on the device, and returns the call.
    prepare: Callable
    #: The bytes that it must read and write, for each value.
    read: float
    written: float


def _apply(function, dtype="float32", format="int8", **options):
    def prepare(put):
        x = normal(SHAPE, dtype)
        qp = nq.choose_qparams(x, nq.Scheme(format, **options))
        array = put(nq.quantize(x, qp) if function is nq.dequantize else x)
        return lambda: function(array, qp)

    return prepare


def _call(function, *arguments, source=lambda x: x, **options):
    def prepare(put):
        array = put(source(normal(SHAPE)))
        return lambda: function(array, *arguments, **options)

    return prepare


def _with_mask(x, qp):
    return nq.fake_quantize(x, qp, return_mask=True)


def _learnable(put):
    x, dy = put(normal(SHAPE)), put(normal(SHAPE, seed=1))
    qp = nq.QParams("int4", np.full(SHAPE[0], 0.2), axis=0)
    return lambda: nq.learnable_backward(dy, x, qp)


def _histogram(x):
    return nq.HistogramObserver(nq.Scheme("int8"), 64).update(x)


def _bfloat16(x):
    return x.astype("bfloat16")


def _long_rows(dtype):
    return lambda x: x.reshape(-1, 16384).astype(dtype)


def _table(layout):
    return lambda x: nq.encode(x, layout)


_BAGS = range(SHAPE[0]), range(0, SHAPE[0], 8)
FAMILIES = {
    "quantize": Family(_apply(nq.quantize), 4, 1),
    "quantize rows": Family(_apply(nq.quantize, axis=0), 4, 1),
    "quantize columns": Family(_apply(nq.quantize, axis=1), 4, 1),
    "quantize groups": Family(_apply(nq.quantize, block=128), 4, 1),
    "quantize tiles to float8": Family(
        _apply(nq.quantize, format="float8_e5m2", block=(64, 128)), 4, 1
    ),
    "quantize float16": Family(_apply(nq.quantize, dtype="float16", axis=0), 2, 1),
    "quantize stochastically": Family(_apply(nq.quantize, rounding="stochastic"), 4, 1),
    "dequantize": Family(_apply(nq.dequantize, axis=0), 1, 4),
    "fake-quantize bfloat16": Family(_apply(nq.fake_quantize, dtype="bfloat16", axis=0), 2, 2),
    "fake-quantize with mask": Family(_apply(_with_mask), 4, 5),
    "learnable backward": Family(_learnable, 8, 4),
    "min-max": Family(_call(nq.minmax), 4, 0),
    "min-max of columns": Family(_call(nq.minmax, axis=1), 4, 0),
    "histogram, after its min-max": Family(_call(_histogram), 8, 0),
    "dynamic rows": Family(_call(nq.quantize_dynamic, nq.Scheme("int8", axis=0)), 4, 1),
    "dynamic groups": Family(_call(nq.fake_quantize_dynamic, nq.Scheme("int4", block=128)), 4, 4),
    "dynamic groups down": Family(
        _call(nq.fake_quantize_dynamic, nq.Scheme("int4", block=64, axis=0)), 4, 4
    ),
    "dynamic MXFP8": Family(_call(nq.quantize_dynamic, nq.MXFP8, source=_bfloat16), 2, 1.125),
    "dynamic NF4": Family(_call(nq.quantize_dynamic, nq.NF4), 4, 1.0625),
    "hadamard": Family(_call(nq.hadamard, 1024, seed=1), 4, 4),
    "hadamard of bfloat16": Family(_call(nq.hadamard, 32, source=_bfloat16), 2, 2),
    "hadamard in passes": Family(_call(nq.hadamard, 4096, source=_long_rows("float32")), 4, 4),
    "hadamard of float16 in passes": Family(
        _call(nq.hadamard, 16384, seed=1, inverse=True, source=_long_rows("float16")), 2, 2
    ),
    "pack, after its check": Family(_call(nq.pack, 4, source=lambda x: x.astype(np.int8)), 2, 0.5),
    "unpack": Family(_call(nq.unpack, 4, 1024, source=lambda x: nq.pack(x > 0, 4)), 0.5, 1),
    "encode rowwise8, in two passes": Family(_call(nq.encode, "rowwise8"), 8, 1),
    "encode q5_1, in two passes": Family(_call(nq.encode, "q5_1"), 8, 0.75),
    "decode rowwise4": Family(_call(nq.decode, "rowwise4", source=_table("rowwise4")), 0.5, 4),
    "decode q4_0": Family(_call(nq.decode, "q4_0", source=_table("q4_0")), 0.5625, 4),
    "embedding bag": Family(
        _call(nq.embedding_bag, "rowwise8", *_BAGS, source=_table("rowwise8")), 1, 0.5
    ),
}


def launches_of(name, device):
    call = FAMILIES[name].prepare(device.put)
    with device.driver.recording() as (_, launches):
        call()
    return launches
