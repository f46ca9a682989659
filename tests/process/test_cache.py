"""Whatever is in the compile cache, a process gets the right answer."""

import shutil

import pytest

from tests.process.scenarios import ROOT, count_compilations, finish, print_a_code, run, start


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def filled_by_a_race(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    racers = [start(count_compilations, NUMBA_CACHE_DIR=folder) for _ in range(2)]
    assert "compiled" in [finish(racer) for racer in racers]
    return folder


@pytest.fixture
def cache(filled_by_a_race, tmp_path):
    return shutil.copytree(filled_by_a_race, tmp_path / "cache")


@pytest.fixture
def package(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(ROOT / "nbquant", tmp_path / "site" / "nbquant", ignore=ignore)


def test_a_later_process_compiles_nothing(cache):
    assert run(count_compilations, NUMBA_CACHE_DIR=cache) == "loaded"


@pytest.mark.parametrize("damage", ["cut short", "swapped"])
def test_damaged_entries_are_compiled_again_and_mended(cache, damage):
    entries = files(cache)
    contents = [entry.read_bytes() for entry in entries]
    assert len(entries) >= 2
    for number, entry in enumerate(entries):
        cut_short = contents[number][: 3000 * number]
        entry.write_bytes(contents[number - 1] if damage == "swapped" else cut_short)
    assert run(count_compilations, NUMBA_CACHE_DIR=cache) == "compiled"
    assert run(count_compilations, NUMBA_CACHE_DIR=cache) == "loaded"


def test_an_edit_to_any_source_file_takes_effect(cache, package):
    options = {"package": package.parent, "NUMBA_CACHE_DIR": cache}
    assert run(print_a_code, **options) == "3"
    with (package / "_arithmetic" / "rounding.py").open("a") as source:
        source.write('\nROUNDINGS["ceil"] = ROUNDINGS["floor"]\n')
    assert run(print_a_code, **options) == "2"


def test_nowhere_to_write(package, tmp_path):
    # Permissions do not stop root, but nobody can make a folder inside a file.
    blocked, before = tmp_path / "file", files(package)
    blocked.touch()
    homes = {"NUMBA_CACHE_DIR": None, "XDG_CACHE_HOME": None, "HOME": blocked}
    assert run(print_a_code, package=package.parent, PYTHONDONTWRITEBYTECODE=1, **homes) == "3"
    assert files(package) == before
