"""The one command for a GPU, and the tables that are made from its records."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass

import pytest

from benchmarks import publish
from benchmarks.cuda import check, parts, records
from benchmarks.cuda.records import Record

MACHINE = {"gpu": "Made-up GPU", "driver": "CUDA 13.0", "packages": {"torch": "2.11"}}


@dataclass
class Script:
    """A part that runs Python, in which `done()` records a test."""

    code: str
    purpose = "a stand-in"

    def command(self, record, match, rehearse):
        line = '{"test": "t", "outcome": "passed"}'
        prelude = f"import os, sys, time\nfile = open({str(record)!r}, 'a', buffering=1)\n"
        prelude += f"done = lambda: print({line!r}, file=file)\n"
        return [sys.executable, "-S", "-c", prelude + self.code]


def rehearse(folder, *arguments):
    status = check.main(["--rehearse", f"--out={folder}", *arguments])
    return status, {path.stem: Record.read(path) for path in folder.glob("*.jsonl")}


@pytest.fixture
def pages(tmp_path, monkeypatch):
    """Reads copies of the pages that the publisher changes."""
    names = publish.FRONT, publish.MANUAL, publish.README
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(publish.ROOT / name, tmp_path / name)
    monkeypatch.setattr(publish, "ROOT", tmp_path)
    return lambda: "".join((tmp_path / name).read_text() for name in names)


def test_a_rehearsal_records_tests_and_timings_but_cannot_be_published(tmp_path, pages, capsys):
    assert rehearse(tmp_path, "libraries", "--match=public_function")[0] == 0
    status, found = rehearse(tmp_path, "bandwidth", "--match=gradient mask")
    assert status == 0
    (test,), (case,) = found["libraries"].entries, found["bandwidth"].entries
    assert test["test"].endswith("::test_every_public_function_has_a_case")
    assert (test["outcome"], case["case"]) == ("passed", "gradient mask")
    assert case["result"]["seconds"].keys() == {"nbquant", "copy"}
    before = pages()
    with pytest.raises(SystemExit):
        publish.main([str(tmp_path / "bandwidth.jsonl")])
    assert "is from a rehearsal" in capsys.readouterr().err
    assert pages() == before


def test_no_part_stops_the_next_or_loses_what_it_had_done(tmp_path, monkeypatch):
    stand_ins = {
        "crash": Script(
            "done(); file.write('{\"te'); file.flush(); print('last words'); os._exit(3)"
        ),
        "sanitizer": parts.PARTS["memcheck"],
        "fine": Script("done(); done()"),
    }
    monkeypatch.setattr(check, "PARTS", stand_ins)
    for name in ("PATH", "CUDA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    status, found = rehearse(tmp_path)
    assert status == 1
    assert {name: (record.status, record.counts()) for name, record in found.items()} == {
        "crash": ("failed", "1 passed"),
        "sanitizer": ("not run", "nothing ran"),
        "fine": ("passed", "2 passed"),
    }
    assert "last words" in (tmp_path / "crash.jsonl").read_text()
    assert "compute-sanitizer is neither" in (tmp_path / "sanitizer.jsonl").read_text()


def test_a_part_and_its_children_are_stopped_at_the_limit(tmp_path, monkeypatch):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    code = f"held = open({str(pipe)!r}, 'w'); done(); os.fork(); time.sleep(60)"
    monkeypatch.setattr(check, "PARTS", {"hang": Script(code)})
    status, found = rehearse(tmp_path, "--limit=2")
    assert (status, found["hang"].status, found["hang"].counts()) == (1, "out of time", "1 passed")
    # This would raise while a process had the pipe open.
    assert os.read(reader, 1) == b""
    os.close(reader)


def test_a_finding_of_the_sanitizer_fails_its_part(tmp_path, monkeypatch):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\necho "$@"\n[ "$3" = --error-exitcode ] && exit "$4"\nexit 0\n')
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert rehearse(tmp_path, "racecheck")[1]["racecheck"].status == "failed"
    assert re.search(
        "--tool racecheck .*test_traversals", (tmp_path / "racecheck.jsonl").read_text()
    )


def test_the_parts_name_files_that_exist_and_every_suite():
    tests = [part for part in parts.PARTS.values() if isinstance(part, parts.Tests)]
    paths = [path.removeprefix("--ignore=") for part in tests for path in part.paths]
    assert [path for path in paths if not (check.ROOT / path).exists()] == []
    timed = {part.suite for part in parts.PARTS.values() if isinstance(part, parts.Timings)}
    assert timed == {path.stem for path in check.ROOT.glob("benchmarks/cuda/suites/gpu_*.py")}


def test_without_a_gpu_it_stops_with_one_line(tmp_path):
    command = [sys.executable, "-m", "benchmarks.cuda.check", f"--out={tmp_path / 'out'}"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=check.ROOT, env=hidden, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "This check needs an NVIDIA GPU and its driver, and found none.\n"
    assert list(tmp_path.iterdir()) == []


def timed(folder, part, ratio, machine=MACHINE, match=""):
    """A record of one case, from a run that was then interrupted."""
    path, seconds = folder / f"{part}.jsonl", {"nbquant": 0.002, "torch": 0.002 * ratio}
    result = {
        "name": part,
        "target": 1,
        "ratio": ratio,
        "fastest_peer": "torch",
        "seconds": seconds,
    }
    records.append(path, part=part, machine=machine, match=match)
    records.append(path, suite=parts.PARTS[part].suite, outcome="timed", result=result)
    return str(path)


def section(text, name):
    return text.split(f"<!-- {name} -->\n")[1].split(f"<!-- /{name} -->")[0]


def test_records_replace_their_own_tables_only(tmp_path, pages):
    before = pages()
    publish.main([timed(tmp_path, "peers-1M", 0.5), timed(tmp_path, "peers-256M", 2)])
    after = pages()
    assert section(after, "gpu_peers").splitlines() == [
        "On one Made-up GPU (a driver for CUDA 13.0, torch 2.11).",
        "",
        "| Case | ms | Beside | Its ms | Ratio |",
        "|---|--:|---|--:|--:|",
        "| peers-256M | 2 | torch | 4 | 2.00x |",
        "| peers-1M | 2 | torch | 1 | **0.50x** |",
        "",
    ]
    assert "| `peers-1M` | interrupted | 1 timed |" in section(after, "gpu_parts")
    assert "| `memcheck` | not run |" in section(after, "gpu_parts")
    for name in ("gpu_peers", "gpu_parts"):
        after = after.replace(section(after, name), section(before, name))
    assert after == before


def test_every_table_has_its_marks(tmp_path, pages):
    names = [name for name, part in parts.PARTS.items() if isinstance(part, parts.Timings)]
    publish.main([timed(tmp_path, name, 3) for name in names])
    assert pages().count("| 2 | torch | 6 | 3.0x |") == len(names)


def test_what_would_mislead_is_not_published(tmp_path, pages, capsys):
    before, plain = pages(), tmp_path / "run.json"
    plain.write_text(json.dumps({"machine": {}, "suites": {"gpu_peers": []}}))
    other = timed(tmp_path, "peers-16M", 1, MACHINE | {"gpu": "Another GPU"})
    for paths, reason in [
        ([timed(tmp_path, "peers-1M", 1), other], "must be from one machine"),
        ([timed(tmp_path, "bandwidth", 1, match="pack")], "not a whole part"),
        ([str(plain)], "does not say which GPU"),
    ]:
        with pytest.raises(SystemExit):
            publish.main(paths)
        assert reason in capsys.readouterr().err
    assert pages() == before
