"""Formats, qparams and schemes: what they say, and what they refuse."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

import nbquant as nq
from tests.support import assert_same

VALUES = [
    nq.int8,
    nq.Int(8, narrow=True),
    nq.Float(3, 2, bias=1),
    nq.Codebook([0, 0.1]),
    nq.Scheme("int8"),
    nq.Scheme("int8", axis=0),
    nq.NVFP4,
    nq.NVFP4.replace(tensor_scale=1.0),
    nq.QParams("int8", 1),
    nq.QParams("int8", 1, 1),
    nq.QParams("int8", 1, rounding="floor"),
    nq.QParams("int8", [1], axis=0),
]


@pytest.mark.parametrize(
    ("format", "lowest", "highest", "dtype"),
    [
        (nq.Int(1), -1, 0, "int8"),
        (nq.uint2, 0, 3, "uint8"),
        (nq.int4, -8, 7, "int8"),
        (nq.Int(8, narrow=True), -127, 127, "int8"),
        (nq.Int(9, signed=False), 0, 511, "uint16"),
        (nq.Int(17), -(2**16), 2**16 - 1, "int32"),
        (nq.Int(32, signed=False), 0, 2**32 - 1, "uint32"),
        (nq.Int.between(-1, 128), -1, 128, "int16"),
        (nq.Float(4, 4), -248, 248, "uint16"),
        (nq.nf4, -1, 1, "uint8"),
    ],
    ids=str,
)
def test_ranges_and_code_dtypes(format, lowest, highest, dtype):
    assert (format.min, format.max, format.dtype) == (lowest, highest, dtype)


@pytest.mark.parametrize(
    ("alias", "format"),
    [
        ("INT8", nq.int8),
        ("uint3", nq.Int(3, signed=False)),
        (np.uint16, nq.uint16),
        (np.dtype("int32"), nq.int32),
        (ml_dtypes.int4, nq.int4),
        (np.dtype(ml_dtypes.float8_e5m2), nq.float8_e5m2),
        ("Float4_E2M1FN", nq.float4_e2m1fn),
        ("NF4", nq.nf4),
        (nq.Int.between(0, 255), nq.uint8),
    ],
    ids=str,
)
def test_formats_by_name_or_dtype(alias, format):
    assert nq.QParams(alias, 1).format == nq.Scheme(alias).format == format


@pytest.mark.parametrize("value", VALUES, ids=repr)
def test_values_are_immutable_comparable_and_copyable(value):
    assert VALUES.count(value) == 1
    for twin in pickle.loads(pickle.dumps(value)), copy.deepcopy(value):
        assert (twin, hash(twin)) == (value, hash(value))
    with pytest.raises(AttributeError):
        value.format = nq.int4


def test_qparams_keep_their_own_read_only_arrays():
    scale, zero_point = np.float32([1, 2]), np.int32([3, 4])
    qp = nq.QParams("int8", scale, zero_point, axis=0)
    scale[0] = zero_point[0] = 9
    assert_same(qp.scale, np.float32([1, 2]))
    assert_same(qp.zero_point, np.int32([3, 4]))
    with pytest.raises(ValueError, match="read-only"):
        qp.scale[0] = 0


def test_a_zero_point_stays_an_integer_or_a_float():
    kinds = [nq.QParams("int8", 1, zero).zero_point.dtype.kind for zero in (0, 1, 0.0, 1.0, 300.5)]
    assert kinds == ["i", "i", "f", "f", "f"]


def test_default_mappings():
    mappings = [nq.Scheme(format).mapping for format in ("int8", "float8_e4m3fn", "nf4")]
    assert mappings == ["affine", "symmetric", "symmetric"]


@pytest.mark.parametrize(
    ("kind", "arguments", "options", "message"),
    [
        (nq.Int, [0], {}, "bits must be from 1 to 32, not 0"),
        (nq.Int, [33], {}, "bits must be from 1 to 32, not 33"),
        (nq.Int, [8.0], {}, "bits must be an integer, not 8.0"),
        (nq.Int.between, [3, 3], {}, "hi must be from 4"),
        (nq.Int.between, [-1, 2**31], {}, "hi must be from 0"),
        (nq.Float, [9, 2], {}, "exponent_bits must be"),
        (nq.Float, [4, 3], {"specials": "inf"}, "specials must be one of"),
        (nq.Float, [8, 3], {"specials": "none"}, "must be a float32"),
        (nq.Codebook, [[1]], {}, "2 to 256"),
        (nq.Codebook, [[1, 0]], {}, "increasing"),
        (nq.Codebook, [[0, np.inf]], {}, "finite"),
        (nq.QParams, ["int64", 1], {}, "format must be int1 to int32"),
        (nq.QParams, [8, 1], {}, "format must be"),
        *(
            (nq.QParams, ["int8", scale], {}, "scale must be positive and finite")
            for scale in (0, -1, np.nan, np.inf, 1e39, 1e-46)
        ),
        (nq.QParams, ["int8", [1, 0]], {"axis": 0}, r"not 0 at index \(1,\)"),
        (nq.QParams, ["int8", [1, 2]], {}, "scale must be one number unless axis"),
        (nq.QParams, ["int8", 1], {"axis": 0}, "scale must have one value per channel"),
        (nq.QParams, ["int8", [1]], {"block": (2, 2)}, "scale must have 2 axes"),
        *(
            (nq.QParams, ["int8", scale], {}, "scale must hold real numbers")
            for scale in ("1", 1j, None, True)
        ),
        (nq.QParams, ["int8", 1e-40], {"arithmetic": "reciprocal"}, "large enough to invert"),
        (nq.QParams, ["int8", 1, 128], {}, "zero_point must be from -128 to 127 for int8, not 128"),
        (nq.QParams, ["uint8", 1, -1], {}, "zero_point must be from 0 to 255"),
        (nq.QParams, ["int8", 1, np.uint64(2**63)], {}, "zero_point must be from"),
        (nq.QParams, ["int8", 1, 2**70], {}, "zero_point must"),
        (nq.QParams, ["int8", 1, np.nan], {}, "zero_point must be finite"),
        (nq.QParams, ["int8", [1, 1], [0] * 3], {"axis": 0}, r"or have shape \(2,\)"),
        (nq.QParams, ["int8", 1], {"rounding": "up"}, "rounding must be one of"),
        (nq.QParams, ["int8", 1], {"arithmetic": "fast"}, "arithmetic must be one of"),
        (nq.QParams, ["float4_e2m1fn", 1], {"saturate": False}, "saturate must be True"),
        (nq.Scheme, ["int8", "asymmetric"], {}, "mapping must be one of"),
        (nq.Scheme, ["nf4", "affine"], {}, "mapping must be one of symmetric, float"),
        (nq.Scheme, ["nf4"], {"reduce_range": True}, "reduce_range needs integers"),
        (nq.Scheme, ["int8"], {"scale_format": "int8"}, "scale_format must be one of"),
        (nq.Scheme, ["int8"], {"scale_rule": "ceil"}, "scale_rule needs"),
        (nq.Scheme, ["int8"], {"min_scale": 0}, "min_scale must be positive"),
        (nq.Scheme, ["int8"], {"min_scale": 10**400}, "min_scale must be"),
        (nq.Scheme, ["int8"], {"min_scale": 1e6, "scale_format": "float16"}, "at most 65504"),
        (nq.Scheme, ["int8"], {"tensor_scale": True}, "tensor_scale=True needs"),
        (nq.Scheme, ["int8"], {"clip_search": -1}, "clip_search must be"),
    ],
)
def test_bad_arguments(kind, arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kind(*arguments, **options)
