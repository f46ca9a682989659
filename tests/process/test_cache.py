"""Whatever is in the compile cache, a process gets the right answer."""

import compileall
import os
import shutil

import pytest

from tests.process import scenarios
from tests.process.scenarios import (
    ROOT,
    count_compilations,
    finish,
    floor_for_ceil,
    print_a_code,
    print_an_entry,
    run,
    start,
)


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


def test_an_edit_takes_effect_even_if_it_came_between_import_and_first_call(cache, package):
    options = {"package": package.parent, "NUMBA_CACHE_DIR": cache}
    assert run(scenarios.edit_between_import_and_call, **options) == "3"
    assert run(print_a_code, **options) == "2"


def test_a_process_whose_submodule_is_newer_than_its_core_leaves_the_cache(package, tmp_path):
    options = {"package": package.parent, "NUMBA_CACHE_DIR": tmp_path}
    output = run(scenarios.import_a_newer_submodule, **options)
    assert output.splitlines() == ["made ceil", "made ceil"]


def test_an_edit_to_a_submodule_that_is_not_imported_makes_a_new_build(package, tmp_path):
    options = {"package": package.parent, "NUMBA_CACHE_DIR": tmp_path}
    assert run(print_an_entry, **options) == "made ceil"
    with (package / "cuda" / "_sweep.py").open("a") as source:
        source.write("\nNEWER = True\n")
    assert run(print_an_entry, **options) == "made ceil"


def as_zip(package, destination):
    return shutil.make_archive(destination, "zip", package.parent)


def as_bytecode(package, destination):
    shutil.copytree(package.parent, destination)
    assert compileall.compile_dir(destination, quiet=1, legacy=True)
    for source in destination.rglob("*.py"):
        source.unlink()
    return destination


@pytest.mark.parametrize("install", [as_zip, as_bytecode])
def test_each_release_has_its_own_entries_wherever_it_is(install, package, tmp_path):
    old, old_again = (install(package, tmp_path / name) for name in ("old", "old again"))
    floor_for_ceil(package)
    new = install(package, tmp_path / "new")
    outputs = [
        run(print_an_entry, package=release, NUMBA_CACHE_DIR=tmp_path)
        for release in (old, new, old_again)
    ]
    assert outputs == ["made ceil", "made floor", "loaded ceil"]


def test_stale_bytecode_shares_nothing_with_its_source(package, tmp_path):
    options = {"package": package.parent, "NUMBA_CACHE_DIR": tmp_path}
    options |= {"PYTHONDONTWRITEBYTECODE": None, "PYTHONPYCACHEPREFIX": None}
    source = package / "_arithmetic" / "rounding.py"
    original = source.read_bytes()
    floor_for_ceil(package)
    edited = source.read_bytes()

    def replace_unnoticed(text):
        """Python compares only the size and the time."""
        source.write_bytes(text.ljust(len(edited), b"\n"))
        os.utime(source, (1e9, 1e9))

    replace_unnoticed(original)
    assert compileall.compile_file(source, quiet=1)
    replace_unnoticed(edited)
    assert run(print_an_entry, **options) == "made ceil"
    assert run(scenarios.remove_bytecode_after_import, **options) == "made ceil"
    assert run(print_an_entry, **options) == "made floor"
    assert run(print_an_entry, **options) == "loaded floor"


def test_nowhere_to_write(package, tmp_path):
    # Permissions do not stop root, but nobody can make a folder inside a file.
    blocked, before = tmp_path / "file", files(package)
    blocked.touch()
    homes = {"NUMBA_CACHE_DIR": None, "XDG_CACHE_HOME": None, "HOME": blocked}
    assert run(print_a_code, package=package.parent, PYTHONDONTWRITEBYTECODE=1, **homes) == "3"
    assert files(package) == before
