"""Where the cache lies, whom it trusts, and what it removes."""

import os
import pwd
import time
from pathlib import Path

import pytest

from nbquant._backend.disk_cache import build, files, pruning, read, write

DAY = 24 * 3600
ENTRY = "e" * 32


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "root"))
    return tmp_path / "root"


@pytest.fixture
def entry(root):
    write("key", b"code")
    assert read("key") == b"code"
    (path,) = root.glob("*/*/*")
    return path


@pytest.fixture
def upgrade(monkeypatch):
    """Makes this process a new one of the build with that number."""

    def become(number):
        monkeypatch.setattr(build, "digest", lambda: f"{number:016x}")
        pruning._remove_old_builds.cache_clear()

    return become


@pytest.fixture
def give_away(monkeypatch):
    """Only root may change an owner, so this changes what `stat` says of a file."""

    def give(path):
        inode = path.lstat().st_ino

        def with_other_owner(function):
            def stat(*arguments, **options):
                status = function(*arguments, **options)
                changed = os.stat_result((*status[:4], status.st_uid + 1, *status[5:]))
                return changed if status.st_ino == inode else status

            return stat

        for name in ("stat", "lstat", "fstat"):
            monkeypatch.setattr(os, name, with_other_owner(getattr(os, name)))

    return give


def plant(path, days_old):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    os.utime(path, (time.time() - days_old * DAY,) * 2)
    return path


def let_a_day_pass(root):
    for path in root.rglob("*"):
        os.utime(path, (path.stat().st_mtime - DAY,) * 2)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"HOME": "{}/home"}, ["home/.cache"]),
        ({"HOME": "{}/home", "XDG_CACHE_HOME": "{}/xdg"}, ["xdg"]),
        ({"HOME": "{}/home", "XDG_CACHE_HOME": "relative"}, ["home/.cache"]),
        ({"HOME": "relative"}, []),
        ({}, []),
    ],
)
def test_the_place_for_a_user_without_a_passwd_entry(variables, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(tmp_path))
    write("key", b"code")
    assert [str(folder.parent) for folder in Path().rglob("nbquant-*")] == expected
    assert read("key") == (b"code" if expected else None)


@pytest.mark.parametrize("level", [0, 1, 2], ids=["entry", "build", "user"])
@pytest.mark.parametrize("flaw", ["owner", "group writes", "all write", "link"])
def test_what_another_user_could_have_written_is_ignored(entry, level, flaw, give_away, tmp_path):
    path = [entry, *entry.parents][level]
    if flaw == "owner":
        give_away(path)
    elif flaw == "link":
        path.symlink_to(path.rename(tmp_path / "elsewhere"))
    else:
        path.chmod(0o720 if flaw == "group writes" else 0o702)
    assert read("key") is None
    write("key", b"new code")
    # A file is replaced. Nothing is put in such a folder.
    assert entry.read_bytes().endswith(b"new code") == (path == entry)


def test_a_pipe_is_not_waited_for(entry):
    entry.unlink()
    os.mkfifo(entry, 0o600)
    assert read("key") is None


@pytest.mark.parametrize("umask", [0o002, 0o000])
def test_a_generous_umask_and_a_shared_root_leave_a_working_cache(root, umask, give_away):
    before = os.umask(umask)
    try:
        root.mkdir()
        give_away(root)
        write("key", b"code")
    finally:
        os.umask(before)
    assert read("key") == b"code"


def test_the_folder_of_one_user_does_not_block_another(entry, give_away, monkeypatch):
    other = files.user() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    others_build = entry.parents[2] / f"nbquant-{other}" / entry.parent.name
    for folder in others_build.parent, others_build:
        folder.mkdir(0o700)
        give_away(folder)
    assert read("key") is None
    write("key", b"other code")
    assert (others_build / entry.name).read_bytes().endswith(b"other code")
    assert not entry.read_bytes().endswith(b"other code")


def test_many_upgrades_leave_a_few_builds_and_spare_one_that_is_in_use(root, upgrade):
    upgrade(0)
    write("key", b"stable")
    for number in range(1, 40):
        let_a_day_pass(root)
        upgrade(number)
        write("key", b"code")
        upgrade(0)
        assert read("key") == b"stable"
    assert sorted(int(folder.name, 16) for folder in root.glob("*/*")) == [0, *range(33, 40)]


def test_idle_builds_and_abandoned_writes_go_in_either_layout(root, entry, upgrade):
    ours, former = entry.parents[1], root / "nbquant"
    going = [plant(folder / ("a" * 16) / ENTRY, 31) for folder in (ours, former)]
    staying = [plant(folder / ("b" * 16) / ENTRY, 29) for folder in (ours, former)]
    going += [plant(path.with_suffix("." + "0" * 32), 1) for path in staying]
    staying.append(plant(entry.with_suffix("." + "1" * 32), 0))
    # Version 0.1.0 only reads an entry that it uses.
    staying.append(plant(former / ("c" * 16) / ENTRY, 100))
    os.utime(staying[-1], (time.time(), staying[-1].stat().st_mtime))
    upgrade(1)
    write("key", b"code")
    assert [path for path in going + staying if path.exists()] == staying
    assert not going[0].parent.exists()


def test_a_full_build_loses_what_was_used_longest_ago(root, monkeypatch):
    monkeypatch.setattr(pruning, "MOST_BYTES_PER_BUILD", 3500)
    for key in "abcdef":
        write(key, bytes(1000))
        let_a_day_pass(root)
        assert read("a")
    assert [key for key in "abcdef" if read(key)] == ["a", "e", "f"]


def test_nothing_else_is_ever_removed(root, entry, upgrade, give_away, tmp_path):
    ours, outside = entry.parents[1], plant(tmp_path / "outside" / ("a" * 16) / ENTRY, 99)
    idle = plant(ours / ("b" * 16) / ENTRY, 99)
    foreign = plant(idle.with_name("f" * 32), 99)
    in_foreign_folder = plant(ours / ("c" * 16) / ENTRY, 99)
    give_away(foreign)
    give_away(in_foreign_folder.parent)
    links = {
        root / "nbquant": outside.parents[1],
        ours / ("d" * 16): outside.parent,
        idle.with_name("d" * 32): outside,
    }
    for link, target in links.items():
        link.symlink_to(target)
    others = [
        plant(idle.with_name("notes.txt"), 99),
        plant(idle.with_name("0" * 32) / ENTRY, 99),
        plant(ours / "work" / ENTRY, 99),
        plant(root / "another tool" / ("a" * 16) / ENTRY, 99),
    ]
    upgrade(1)
    write("key", b"code")
    assert not idle.exists()
    kept = [outside, foreign, in_foreign_folder, *links, *others]
    assert [path for path in kept if not path.exists()] == []
