"""`load`, and the other readers of JSON, refuse what is past their limits."""

import json
import os
import traceback
import zlib

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import nbquant as nq
from nbquant._base.limits import JsonLimits
from nbquant._saving import archive
from nbquant._values.descriptions import settings_from, settings_text
from nbquant._values.qparams import scaling_of
from tests.capped import attempts_under_a_cap, write_sparse

ZEROS = np.zeros(2**18, np.float32)
ARRAY = {"type": "array", "tensor": "a", "dtype": "float32", "crc32": zlib.crc32(ZEROS)}

LOAD = """
from nbquant import load
sys.setrecursionlimit(10**6)  # As many programs do: then a parser overflows the stack.
def attempt(path):
    try:
        load(path)
    except ValueError as error:
        return str(error)
"""


def with_manifest(path, manifest, tensors=None, version="1"):
    text = manifest if isinstance(manifest, str) else json.dumps(manifest)
    metadata = {
        "nbquant_version": version,
        "nbquant_manifest": text,
        "nbquant_crc32": str(zlib.crc32(text.encode())),
    }
    safetensors.numpy.save_file(tensors or {"a": ZEROS}, path, metadata)


def with_header(path, header):
    path.write_bytes(len(header).to_bytes(8, "little") + header)


def with_false_bins(path):
    observer = nq.HistogramObserver(nq.Scheme("int8", axis=0), bins=2)
    counts = np.zeros((4096, 2), np.int64)
    state = {"min": ZEROS[:4096], "max": ZEROS[:4096], "nonfinite": counts[:, 0]}
    nq.save(path, {"o": observer.load_state_dict(state | {"histogram": counts})})
    with safetensors.safe_open(path, "numpy") as file:
        manifest = json.loads(file.metadata()["nbquant_manifest"])
    manifest["o"]["options"]["bins"] = 2**20
    with_manifest(path, manifest, safetensors.numpy.load_file(path))


#: How to write each file, and what its refusal says.
FILES = {
    "nested lists": (lambda p: with_manifest(p, "[" * 10**5 + "]" * 10**5), "limit of 32 levels"),
    "nested parts": (
        lambda p: with_manifest(p, '{"a": {"type": "Quantized", "parts": ' * 10**5),
        "limit of 32 levels",
    ),
    "nested header": (lambda p: with_header(p, b'{"a":' * 10**5), "limit of 32 levels"),
    "long header": (
        lambda p: write_sparse(p, (2**31).to_bytes(8, "little"), 2**31 + 8),
        "2,147,483,648 bytes, and the limit is 100,000,000",
    ),
    "one tensor many times": (
        lambda p: with_manifest(p, dict.fromkeys(range(1000), ARRAY)),
        "refers to tensor 'a' twice",
    ),
    "bins that are not there": (
        with_false_bins,
        "shape (4096, 1048576), not int64 of shape (4096, 2)",
    ),
    "long dtype": (
        lambda p: with_manifest(p, {"a": ARRAY | {"dtype": "f4," * 10**6}}),
        "unknown dtype",
    ),
    "dtype with a shape": (
        lambda p: with_manifest(p, {"a": ARRAY | {"dtype": "(1,,)f4"}}),
        "unknown dtype",
    ),
    "huge number": (
        lambda p: with_manifest(
            p, {"a": {"type": "Scheme", "format": {"type": "Codebook", "values": [0, 10**400]}}}
        ),
        "damaged",
    ),
    "long version": (lambda p: with_manifest(p, {}, version="9" * 10**4), "format version is"),
    "pipe": (os.mkfifo, "must be a regular file"),
    "device": (lambda p: p.symlink_to("/dev/zero"), "must be a regular file"),
}


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    paths = {name: folder / f"{number}.safetensors" for number, name in enumerate(FILES)}
    for name, (write, _) in FILES.items():
        write(paths[name])
    return attempts_under_a_cap(LOAD, paths)


@pytest.mark.parametrize("name", FILES)
def test_load_refuses_in_one_line_and_little_memory(refusals, name):
    assert FILES[name][1] in refusals[name]
    assert ".safetensors" in refusals[name]
    assert refusals[name].isprintable()
    assert len(refusals[name]) <= 2000


def test_a_traceback_shows_a_file_and_its_content_as_text(tmp_path):
    path = tmp_path / "a\x1b[2Jb"
    with_header(path, json.dumps({"a": {"dtype": "c\x1b[2Jd"}}).encode())
    with pytest.raises(ValueError, match=r"a\\x1b\[2Jb is damaged.*c\\x1b\[2Jd") as raised:
        nq.load(path)
    assert "\x1b" not in "".join(traceback.format_exception(raised.value))


def test_names_count_for_neither_nesting_nor_values(tmp_path):
    names = ["[{" * 1000, '\\"[' * 1000, "\\", "[" * 1000, "a\x1b[2Jb", "x" * 10**6]
    nq.save(tmp_path / "saved", {name: np.array(len(name)) for name in names})
    assert nq.load(tmp_path / "saved") == {name: len(name) for name in names}


def test_the_densest_header_that_save_writes_is_within_the_limit(tmp_path):
    count = 500
    nq.save(tmp_path / "saved", {f"{i:03}": np.zeros((0,) * 64, "u1") for i in range(count)})
    header = (tmp_path / "saved").read_bytes()[8:]
    values, _ = measured(json.loads(header))
    assert values > 64 * count
    assert values * 100_000_000 / len(header) < archive._LIMITS.values


def test_save_refuses_what_load_would(tmp_path, monkeypatch):
    path, values = tmp_path / "saved", dict.fromkeys("abcdefgh", nq.NF4)
    nq.save(path, values)
    before = path.read_bytes()
    monkeypatch.setattr(archive, "_LIMITS", archive._LIMITS._replace(values=100))
    with pytest.raises(ValueError, match="limit of 100 values"):
        nq.load(path)
    with pytest.raises(ValueError, match="limit of 100 values"):
        nq.save(path, values | {"more": nq.NF4})
    assert path.read_bytes() == before


def test_settings_have_limits_that_the_longest_ones_meet():
    codebook = nq.Codebook(np.linspace(-1e-30, 1e-30, 256))
    qp = nq.QParams(codebook, np.ones((1,) * 64), block=(2**62,) * 64)
    rule, granularity = settings_from(
        settings_text(scaling_of(qp).rule, scaling_of(qp).granularity)
    )
    assert (rule.format, granularity.block) == (codebook, qp.block)
    for text, limit in ("[" * 500, "32 levels"), ("[" * 10**5, "64,000"):
        with pytest.raises(ValueError, match=limit):
            settings_from(text)


def measured(value):
    """The oracle: the values and the depth of parsed JSON."""
    if not isinstance(value, list | dict):
        return 1, 0
    children = [measured(v) for v in (value.values() if isinstance(value, dict) else value)]
    counts, depths = zip(*children or [(1, 0)], strict=True)
    return 1 + sum(counts), 1 + max(depths)


TEXT = st.text('[]{},"\\é\n', max_size=6)
JSON = st.recursive(st.integers() | TEXT, lambda v: st.lists(v) | st.dictionaries(TEXT, v))


@settings(max_examples=100)
@given(JSON, st.booleans())
def test_limits_are_exact(value, ensure_ascii):
    text = json.dumps(value, ensure_ascii=ensure_ascii).encode()
    exact = JsonLimits(len(text), *measured(value))
    exact.check("it", text)
    for field, unit in ("size", "bytes"), ("values", "values"), ("depth", "levels"):
        with pytest.raises(ValueError, match=unit):
            exact._replace(**{field: getattr(exact, field) - 1}).check("it", text)
