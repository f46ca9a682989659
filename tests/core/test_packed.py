import copy
import io
import json
import pickle
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import nbquant as nq
from tests.core.test_saving import rewrite
from tests.data.make_packed_file import version_2_values
from tests.data.make_saved_file import version_1_values
from tests.support import assert_same, normal, strided

FORMATS = [
    *(f"{sign}int{bits}" for bits in range(1, 9) for sign in ("", "u")),
    *("float4_e2m1fn", "float6_e2m3fn", "float8_e4m3fn", "nf4"),
    nq.Float(2, 2, specials="none"),
    nq.Codebook([-1, 0, 2]),
    nq.Int.between(-3, 20),
]
INT4 = nq.QParams("int4", 0.5)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


def random_codes(format, shape):
    rng = np.random.default_rng(0)
    if isinstance(format, nq.Int):
        return rng.integers(format.min, format.max + 1, shape).astype(format.dtype)
    count = len(format.values) if isinstance(format, nq.Codebook) else 2**format.bits
    return rng.integers(0, count, shape).astype(np.uint8).view(format.dtype)


def numpy_pack(codes, bits):
    codes = np.atleast_1d(codes).view(np.uint8)
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    stream = stream.reshape(*codes.shape[:-1], codes.shape[-1] * bits)
    return np.packbits(stream, axis=-1, bitorder="little")


def assert_same_bytes(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_codes_take_their_bits_and_come_back(device, path, format):
    qp = nq.QParams(format, 0.5)
    for shape in (3, 13), (2, 2, 8), (), (0, 5), (2, 0):
        codes = random_codes(qp.format, shape)
        packed = nq.Quantized(device.put(strided(codes)), qp).pack()
        assert (packed.shape, packed.qparams) == (shape, qp)
        assert_same(device.get(packed.data), numpy_pack(codes, qp.format.bits))
        nq.save(path, {"w": packed})
        copies = pickle.loads(pickle.dumps(packed)), copy.deepcopy(packed), nq.load(path)["w"]
        for each in packed, *copies:
            assert_same_bytes(device.get(each.unpack().codes), codes)


def test_values_and_size(device):
    codes, scale = random_codes(nq.int4, (3, 7)), np.float32([0.5, 2, 3])
    packed = nq.Quantized(device.put(codes), nq.QParams("int4", scale, 1, axis=0)).pack()
    expected = (codes - np.float32(1)) * scale[:, None]
    assert_same(device.get(packed.dequantize()), expected)
    out = device.put(np.zeros((3, 7), np.float32))
    assert packed.dequantize(out=out) is out
    assert_same(device.get(out), expected)
    assert packed.nbytes == 3 * 4 + 3 * 4 + 3 * 4
    assert type(copy.deepcopy(packed).data) is type(packed.data)


@pytest.mark.parametrize("format", ["int12", "bfloat16"])
def test_wide_codes_stay_as_they_are(device, path, format):
    qp = nq.QParams(format, 1)
    codes = np.array([-256, 3, 1024], qp.format.dtype)
    packed = nq.Quantized(on_device := device.put(codes), qp).pack()
    assert packed.data is packed.unpack().codes is on_device
    nq.save(path, {"w": packed})
    assert_same(nq.load(path)["w"].data, codes)


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
@pytest.mark.parametrize("format", ["int4", "float4_e2m1fn", "float6_e2m3fn", "float8_e4m3fn"])
def test_the_library_is_kept(library, format):
    asarray, qp = pytest.importorskip(library).asarray, nq.QParams(format, 0.5)
    for values in np.float32([[0.5, -1, 3]]), np.array(1.5, np.float32):
        codes = nq.quantize(asarray(values), qp)
        packed = pickle.loads(pickle.dumps(nq.Quantized(codes, qp).pack()))
        assert type(packed.data) is type(packed.dequantize()) is type(codes)
        assert packed.unpack().codes.dtype == codes.dtype
        assert_same(packed.dequantize(), values)


@pytest.mark.parametrize(
    ("format", "codes"),
    [
        ("int4", np.int8([8])),
        ("int4", np.uint8([15])),
        ("uint4", np.int8([-1])),
        ("int8", np.uint8([200])),
        ("uint7", np.uint8([200])),
        ("float4_e2m1fn", np.uint8([16])),
        (nq.Codebook([-1, 0, 2]), np.uint8([3])),
    ],
    ids=str,
)
def test_a_code_that_would_not_come_back_is_refused(device, format, codes):
    with pytest.raises(ValueError, match=r"codes of .* must be from"):
        nq.Quantized(device.put(codes), nq.QParams(format, 1)).pack()


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        (TypeError, (np.int8([1]), (2,), INT4)),
        (TypeError, (None, (2,), INT4)),
        (TypeError, (np.uint8([1]), 2, INT4)),
        (TypeError, (np.uint8([1]), (2.0,), INT4)),
        (TypeError, (np.uint8([1]), (2,), "int4")),
        (ValueError, (np.uint8([1]), (3,), INT4)),
        (ValueError, (np.uint8([]), (-1,), INT4)),
        (ValueError, (np.uint8([1]), (2,), nq.QParams("int4", [1, 2, 3], axis=0))),
        (ValueError, (np.int16([1]), (2,), nq.QParams("int16", 1))),
    ],
)
def test_the_constructor_validates(error, arguments):
    with pytest.raises(error, match="must"):
        nq.Packed(*arguments)


def test_it_is_not_taken_for_codes(path):
    packed = nq.Packed(np.uint8([[1]]), (1, 2), INT4)
    for call in (
        lambda: nq.dequantize(packed, INT4),
        lambda: nq.unpack(packed, 4, 2),
        lambda: nq.Quantized(packed, INT4).pack(),
        lambda: nq.save(path, {"w": nq.Quantized(packed, INT4)}),
        lambda: nq.nn.to_nhwc(packed),
    ):
        with pytest.raises(TypeError, match=r"Packed.*unpack"):
            call()
    with pytest.raises(AttributeError):
        packed.shape = (2, 1)


def test_four_bit_codes_take_four_bits_in_a_file(path):
    nq.save(path, {"w": nq.Quantized(random_codes(nq.int4, (100, 1000)), INT4).pack()})
    assert 50_000 < path.stat().st_size < 52_000


def metadata(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def test_only_a_file_with_a_packed_has_version_2(path):
    nq.save(path, version_1_values())
    assert metadata(path)["nbquant_version"] == "1"
    nq.save(path, {"w": nq.Packed(np.uint8([1]), (2,), INT4), "b": normal(2)})
    assert metadata(path)["nbquant_version"] == "2"


def test_a_version_2_file_still_opens():
    loaded = nq.load(Path(__file__).parents[1] / "data" / "saved_version_2.safetensors")
    assert list(loaded) == list(version_2_values())
    for name, (codes, qp) in version_2_values().items():
        assert loaded[name].qparams == qp
        assert_same_bytes(loaded[name].unpack().codes, codes)


@pytest.mark.parametrize("options", [{}, *({"shape": s} for s in ([3], [10**30], "2", [1] * 65))])
def test_an_entry_that_makes_no_sense_is_reported(path, options):
    nq.save(path, {"w": nq.Packed(np.uint8([1]), (2,), INT4)})
    manifest = json.loads(metadata(path)["nbquant_manifest"])
    manifest["w"]["options"] = options
    text = json.dumps(manifest)
    rewrite(path, nbquant_manifest=text, nbquant_crc32=str(zlib.crc32(text.encode())))
    with pytest.raises(ValueError, match="damaged"):
        nq.load(path)


def test_pickles_name_only_the_classes():
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("nbquant"):
                named.add(name)
            return super().find_class(module, name)

    quantized = nq.Quantized(np.int8([1]), INT4)
    Recorder(io.BytesIO(pickle.dumps((quantized, quantized.pack())))).load()
    assert named == {"Quantized", "Packed", "QParams", "Int"}
