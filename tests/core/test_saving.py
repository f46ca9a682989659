import json
import os
import pickle
import stat
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import nbquant as nq
from tests.data.make_saved_file import version_1_values
from tests.support import assert_same, normal, strided

DTYPES = [
    *"? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16 g U3 M8[s]".split(),  # noqa: SIM905
    *(name for name in dir(ml_dtypes) if name.startswith(("bfloat", "float", "int", "uint"))),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


def assert_same_value(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes()
    elif isinstance(expected, nq.Quantized):
        for parts in zip(actual, expected, strict=True):
            assert_same_value(*parts)
    elif isinstance(expected, nq.QParams):
        assert actual == expected
        assert actual.scale_format == expected.scale_format
        assert_same(actual.scale, expected.scale)
        assert_same(actual.zero_point, expected.zero_point)
    elif isinstance(expected, nq.Scheme):
        assert actual == expected
    else:
        assert repr(actual) == repr(expected)
        assert_same_values(actual.state_dict(), expected.state_dict())


def assert_same_values(actual, expected):
    assert list(actual) == list(expected)
    for name, value in expected.items():
        assert_same_value(actual[name], value)


def rewrite(path, **changes):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, metadata | changes)


def test_every_kind_of_value_comes_back(path):
    nq.save(path, version_1_values())
    assert_same_values(nq.load(path), version_1_values())


def test_every_kind_of_value_pickles():
    assert_same_values(pickle.loads(pickle.dumps(version_1_values())), version_1_values())


def test_a_version_1_file_still_opens():
    frozen = Path(__file__).parents[1] / "data" / "saved_version_1.safetensors"
    assert_same_values(nq.load(frozen), version_1_values())


def test_a_version_1_pickle_still_opens():
    """A pickle names the private modules of its classes, so moving one needs an alias."""
    frozen = Path(__file__).parents[1] / "data" / "saved_version_1.pickle"
    assert_same_values(pickle.loads(frozen.read_bytes()), version_1_values())


@pytest.mark.parametrize("scheme", [nq.MXFP4, nq.MXINT8, nq.NVFP4, nq.NF4], ids=repr)
def test_chosen_qparams_come_back_for_any_data(device, path, scheme):
    x = normal((5, 64)) * np.float32([0, 1e-42, 1, 1e38, 1])[:, None]
    x[-1, 0] = np.nan
    quantized = nq.quantize_dynamic(device.put(x), scheme)
    nq.save(path, {"w": quantized})
    loaded = nq.load(path)["w"]
    assert loaded.qparams == quantized.qparams
    assert_same(nq.dequantize(*loaded), device.get(nq.dequantize(*quantized)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_arrays_of_any_dtype_and_strides_come_back(path, dtype):
    x = (np.arange(24) % 7).reshape(2, 3, 4).astype(dtype)
    arrays = {
        "dense": x,
        "transposed": x.T,
        "reversed": x[::-1, :, ::-2],
        "broadcast": np.broadcast_to(x[0, 0], (3, 4)),
        "0-d": x[1, 1, 1, ...],
        "empty": x[:, :0],
    }
    nq.save(path, arrays)
    loaded = nq.load(path)
    assert_same_values(loaded, arrays)
    assert all(array.flags.writeable for array in loaded.values())


def test_big_endian_arrays_and_lists_come_back_as_native_arrays(path):
    nq.save(path, {"big": strided(np.array([1.5, -2], ">f4")), "list": [1.5, -2]})
    assert_same_values(nq.load(path), {"big": np.float32([1.5, -2]), "list": np.array([1.5, -2])})


def test_names_never_clash(path):
    names = ["qp.stored_scale", "qp.stored_scale_", "__metadata__", "", "é/\n"]
    values = {"qp": nq.QParams("int8", 0.5)} | {name: np.array([len(name)]) for name in names}
    nq.save(path, values)
    assert_same_values(nq.load(path), values)


def test_other_tools_can_read_the_tensors(path):
    nq.save(path, version_1_values())
    assert_same(safetensors.numpy.load_file(path)["weight.codes"], np.int8([[-8, 7], [0, 1]]))


def test_an_empty_mapping_comes_back(path):
    nq.save(str(path), {})
    assert nq.load(os.fsencode(path)) == {}


class CustomObserver(nq.MinMaxObserver):
    pass


@pytest.mark.parametrize(
    "values",
    [
        [np.ones(2)],
        {1: np.ones(2)},
        {"a": {"b": np.ones(2)}},
        {"a": None},
        {"a": "text"},
        {"a": np.array([None])},
        {"a": np.zeros(2, "i4,f4")},
        {"a": np.ma.masked_array([1.0])},
        {"a": nq.Quantized(np.int8([1]), "int8")},
        {"a": nq.Quantized(None, nq.QParams("int8", 1))},
        {"a": nq.Quantized(np.float32([0.5]), nq.QParams("int8", 1))},
        {"a": nq.Quantized(nq.QParams("int8", 1), nq.QParams("int8", 1))},
        {"a": CustomObserver(nq.Scheme("int8"))},
    ],
)
def test_a_value_that_would_not_come_back_is_refused(path, values):
    path.write_bytes(b"old")
    with pytest.raises(TypeError, match="must"):
        nq.save(path, values)
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize("codes", [np.int8([1, 2]), np.uint8([1] * 4), np.uint8(1)])
def test_codes_that_do_not_fit_their_scales_are_refused(path, codes):
    with pytest.raises(ValueError, match=r"the codes of 'a', of shape .* must fit their qparams"):
        nq.save(path, {"a": nq.Quantized(codes, nq.QParams("int4", [1, 1, 1], axis=0))})
    assert not path.exists()


@pytest.mark.parametrize("scheme", [nq.MXFP4, nq.NF4, nq.Scheme("uint3", axis=1)], ids=repr)
def test_packed_codes_come_back(path, scheme):
    codes, qparams = nq.quantize_dynamic(normal((2, 129)), scheme)
    values = {"w": nq.Quantized(nq.pack(codes, scheme.format.bits), qparams)}
    nq.save(path, values)
    assert_same_values(nq.load(path), values)


def test_packed_codes_are_not_taken_for_half_as_many(path):
    codes, qparams = nq.quantize_dynamic(normal((2, 64)), nq.Scheme("int4", axis=0))
    nq.save(path, {"w": nq.Quantized(nq.pack(codes, 4), qparams)})
    with pytest.raises(ValueError, match="unpack them first"):
        nq.dequantize(*nq.load(path)["w"])


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("no space left")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="no space"):
        nq.save(path, {"a": np.ones(2)})
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_permissions_and_links(path):
    ordinary, link = path.with_name("ordinary"), path.with_name("link")
    ordinary.touch()
    nq.save(path, {})
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    nq.save(link, {"a": np.ones(2)})
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert list(nq.load(path)) == ["a"]


def test_missing_places_raise_the_usual_errors(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        nq.load(path)
    with pytest.raises(FileNotFoundError, match="inner"):
        nq.save(path / "inner", {})
    with pytest.raises(IsADirectoryError):
        nq.load(path.parent)
    with pytest.raises(TypeError, match="path must be"):
        nq.save({}, path)


def test_only_a_regular_file_is_replaced(path):
    os.mkfifo(path)
    for target in path, path.parent:
        with pytest.raises(ValueError, match="path must be a regular file"):
            nq.save(target, {})
    assert path.is_fifo()


def test_a_newer_file_asks_for_an_upgrade(path):
    nq.save(path, {"a": np.ones(2)})
    rewrite(path, nbquant_version="6")
    with pytest.raises(ValueError, match=r"format version 6.*upgrade"):
        nq.load(path)


def test_a_foreign_file_is_named_as_such(path):
    safetensors.numpy.save_file({"a": np.ones(2)}, path)
    with pytest.raises(ValueError, match="not written by nbquant"):
        nq.load(path)


def test_any_truncation_or_flipped_bit_is_reported(path):
    nq.save(path, {"w": version_1_values()["weight"]})
    content = path.read_bytes()
    for at in range(len(content)):
        for damaged in content[:at], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=path.name):
                nq.load(path)


@pytest.mark.parametrize(
    "manifest",
    [
        [],
        {"a": 1},
        {"a": {"type": "Unknown"}},
        {"a": {"type": "QParams"}},
        {"a": {"type": "array", "tensor": "missing", "dtype": "float64", "crc32": 0}},
        {"a": {"type": "Scheme", "format": {"type": "Int", "min": 3, "max": 1}}},
    ],
)
def test_a_manifest_that_makes_no_sense_is_reported(path, manifest):
    nq.save(path, {"a": np.ones(2)})
    text = json.dumps(manifest)
    rewrite(path, nbquant_manifest=text, nbquant_crc32=str(zlib.crc32(text.encode())))
    with pytest.raises(ValueError, match="damaged"):
        nq.load(path)
