"""What the compiler and the assembler make of each family of kernels."""

import re
import types

import numpy as np
import pytest
from numba.core import config

import nbquant as nq
from nbquant._backend.device import ROUTINES
from nbquant.cuda import _compiler, _copy, _driver
from tests.cuda.families import FAMILIES, launches_of
from tests.cuda.simulator import ptx_of
from tests.support import normal

_WIDE = r"\.global\.(v4\.[bsuf]32|v2\.[bsuf]64)"
_BITS = np.dtype("uint32")
_COPY = _compiler.Program(
    _copy.copy, (tuple, int, (tuple,)), np.dtype("int64"), (tuple, _BITS, _BITS)
)


@pytest.fixture(autouse=True)
def _settings_as_before():
    yield
    config.reload_config()


@pytest.mark.parametrize(
    "architecture", [(8, 0), (9, 0), (12, 0)], ids=["sm_80", "sm_90", "sm_120"]
)
@pytest.mark.parametrize("name", FAMILIES)
def test_assembles_with_wide_accesses_and_without_spills_or_float64(device, name, architecture):
    launches = launches_of(name, device)
    for program in {launch.program for launch in launches}:
        ptx = ptx_of(program, architecture)
        cubin, log = _compiler.assemble(ptx, architecture)
        assert cubin.startswith(b"\x7fELF")
        assert re.findall(r"(\d+) bytes (?:stack frame|spill)", log) == ["0"] * 3
        assert ".f64" not in ptx

    main = max(launches, key=lambda launch: launch.traffic.read + launch.traffic.written)
    ptx, family = ptx_of(main.program, architecture), FAMILIES[name]
    # With more, fewer than half of a multiprocessor's 2,048 threads would be resident.
    assert int(re.search(r"Used (\d+) reg", _compiler.assemble(ptx, architecture)[1])[1]) <= 64
    if family.read >= 2:
        assert re.search("ld" + _WIDE, ptx)
    if family.written >= 2 or name in ("unpack", "embedding bag"):
        assert re.search("st" + _WIDE, ptx)


@pytest.mark.filterwarnings("ignore:.* has no matrix products")
def test_the_kernels_of_calibration_assemble_without_spills(device, driver):
    """Their scratch memory is a stack frame, and their sums are float64."""
    w, x = (device.put(normal(shape)) for shape in ((2, 32), (40, 32)))
    with driver.recording() as (_, launches):
        stats = nq.InputObserver(hessian=True).update(x)
        nq.quantize_dynamic(w, nq.Scheme("int4", block=16), hessian=stats)
        nq.encode(w, "q4_1", hessian=stats)
    for program in {launch.program for launch in launches}:
        for architecture in (8, 0), (9, 0), (12, 0):
            cubin, log = _compiler.assemble(ptx_of(program, architecture), architecture)
            assert cubin.startswith(b"\x7fELF")
            assert re.findall(r"(\d+) bytes spill", log) == ["0"] * 2


@pytest.mark.parametrize("generation", [9, 12])
def test_a_clamp_to_zero_gives_positive_zero(device, monkeypatch, generation):
    """Each generation has its own compiler, and the newer one likes to turn clamps into `min`."""
    monkeypatch.setattr(_driver.gpu(0), "_architecture", (generation, 0))
    monkeypatch.setattr(_driver.gpu(0), "_functions", {})
    ROUTINES.clear()
    y = nq.fake_quantize(device.put(np.float32([-0.2, -0.0, 3] * 3)), nq.QParams("int1", 1))
    ROUTINES.clear()
    assert device.get(y).tobytes() == bytes(36)


def test_float64_input_shows_as_float64(device, driver):
    with driver.recording() as (_, launches):
        nq.quantize(device.put(np.ones(9)), nq.QParams("int8", 0.1))
    assert "div.rn.f64" in launches[0].ptx


@pytest.mark.parametrize("setting", ["NUMBA_CUDA_DEBUGINFO=1", "NUMBA_OPT=0"])
@pytest.mark.filterwarnings("ignore:.*debug=True")
def test_a_debugging_run_leaves_no_slow_code_behind(monkeypatch, tmp_path, setting):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    expected = _compiler.assemble(_compiler.compile_ptx(_COPY, (9, 0)), (9, 0))[0]
    with monkeypatch.context() as patch:
        patch.setenv(*setting.split("="))
        slow = _compiler.machine_code(_COPY, (9, 0))
    assert len(_compiler.machine_code(_COPY, (9, 0))) == len(expected) != len(slow)


@pytest.mark.parametrize("library", ["nvvm", "nvJitLink"])
def test_another_build_of_a_compiler_has_its_own_entries(monkeypatch, tmp_path, library):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_compiler, "_toolchain", _compiler._toolchain.__wrapped__)
    assert [_compiler.cached("", _COPY, lambda code=code: code) for code in (b"1", b"2")] == [
        b"1"
    ] * 2
    load, other = _compiler.load_nvidia_dynamic_lib, types.SimpleNamespace(abs_path=__file__)
    monkeypatch.setattr(
        _compiler, "load_nvidia_dynamic_lib", lambda name: other if name == library else load(name)
    )
    assert _compiler.cached("", _COPY, lambda: b"3") == b"3"


def test_a_gpu_too_old_for_the_compiler_is_told_the_way_out():
    with pytest.raises(RuntimeError, match=r"capability 7\.0.* needs 7\.5 .*'nbquant\[cuda12\]'"):
        _compiler.machine_code(_COPY, (7, 0))
    assert _compiler.machine_code(_COPY, (7, 5)).startswith(b"\x7fELF")


def test_machine_code_comes_from_the_disk_cache(device, monkeypatch, tmp_path):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    program = launches_of("quantize", device)[0].program
    codes = [_compiler.machine_code(program, architecture) for architecture in ((8, 0), (9, 0))]
    assert codes[0] != codes[1]
    monkeypatch.setattr(_compiler, "compile_ptx", None)
    assert _compiler.machine_code(program, (8, 0)) == codes[0]
