"""The CPU benchmarks: a wrong peer is refused, and the pages say what a run found."""

import json
import re
import shutil
from functools import partial

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import avx2, chart, checks, ggml, harness, machine, publish
from benchmarks.compiled import compiled
from benchmarks.harness import Case, Contest, MismatchError, Peer
from benchmarks.suites import PEER_SUITES

MACHINE = {
    "cpu": "Made-up CPU",
    "instruction_set": "AVX2",
    "is_held_to_avx2": False,
    "threads": 2,
    "system": "Linux",
    "versions": {"torch": "2.11"},
}
HELD = MACHINE | {"is_held_to_avx2": True}
ZEROS = np.zeros(2**17, np.uint8)


def changed(count, by):
    return np.concatenate([ZEROS[:count] + by, ZEROS[count:]])


@pytest.mark.parametrize(
    ("check", "right", "wrong"),
    [
        (checks.same, [ZEROS], changed(1, 1)),
        (checks.same, ZEROS, ZEROS.astype(np.int8)),
        (checks.same, ZEROS, ZEROS[0]),
        (checks.same, ZEROS, (ZEROS, ZEROS)),
        (checks.but_for_ties(), changed(2, 1), changed(3, 1)),
        (checks.but_for_ties(), changed(1, 1), changed(1, 2)),
        (checks.close(noise=1), ZEROS + 1, changed(1, 2)),
    ],
)
def test_a_check_can_fail(check, right, wrong):
    check(ZEROS, right)
    with pytest.raises(MismatchError):
        check(ZEROS, wrong)


def test_nan_is_not_close():
    with pytest.raises(MismatchError):
        checks.close(step=1, share=1)(0.0, np.nan)


@pytest.mark.parametrize(
    ("peer", "reason"),
    [(Peer(lambda: 2, checks.same), "torch: 1 of 1 values differ"), (lambda: 1, "has no check")],
)
def test_a_wrong_or_unchecked_peer_is_not_timed(peer, reason):
    case = Case("case", 1, lambda: Contest(lambda: 1, {"torch": peer}))
    with pytest.raises(MismatchError, match=reason):
        harness.measure(case, 1, needs_checks=True)


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when a call appends its duration."""
    durations = []
    monkeypatch.setattr(harness.time, "perf_counter", lambda: sum(durations))
    monkeypatch.setattr(harness, "_wait_for_quiet", lambda: None)
    monkeypatch.setattr(harness, "_stolen_seconds", lambda: 0)
    return durations


@pytest.mark.parametrize(("seconds", "batch", "calls"), [(2**-10, 100, 101), (2, 1, 1)])
def test_a_turn_gives_the_time_of_one_call(seconds, batch, calls, clock):
    assert harness._turn(lambda: clock.append(seconds), batch) == seconds
    assert len(clock) == calls


def test_the_ratio_is_beside_the_fastest_peer(clock):
    ours, slow, fast = (partial(clock.append, n / 1024) for n in (2, 16, 3))
    case = Case("case", 1, lambda: Contest(ours, {"slow": slow, "fast": fast}), {"slow": 10})
    result = harness.measure(case, 3)
    assert (result.fastest_peer, result.ratio, result.ratios["slow"]) == ("fast", 1.5, 8)
    assert not result.is_checked
    assert command._figures("affine", result).endswith("BELOW 10x BESIDE slow (8.00x)")


def test_avx2_is_refused_once_it_is_too_late():
    with pytest.raises(RuntimeError, match=r"numpy.* chose instructions already"):
        avx2.hold()


def test_a_peer_that_would_run_eagerly_is_refused():
    torch = pytest.importorskip("torch")
    inductor_config = pytest.importorskip("torch._inductor.config")
    # Inductor would first try out each instruction set with the C++ compiler.
    with inductor_config.patch({"cpp.vec_isa_ok": False}):
        with pytest.raises(MismatchError, match=r"aten\.histc"):
            compiled(lambda x: x.histc(4), torch.ones(8))
        with pytest.raises(MismatchError, match="no kernel"):
            compiled(lambda x: x.view(2, 4), torch.ones(8))


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_ggml_is_given_each_row_once(threads, monkeypatch):
    monkeypatch.setattr(ggml, "_THREADS", threads)
    shares = []
    ggml._share_rows(lambda first, count: shares.append(range(first, first + count)), 7)
    assert len(shares) == min(threads, 7)
    assert sorted(row for share in shares for row in share) == list(range(7))


def test_a_run_skips_ggml_where_it_is_missing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ggml, "PREFIX", tmp_path)
    # Another test may have loaded the real one.
    ggml._library.cache_clear()
    ggml._type.cache_clear()
    monkeypatch.setattr(machine, "match_torch_threads", lambda: None)
    monkeypatch.setattr("sys.argv", ["benchmarks", "q4_0 decode", "--peers"])
    command.main()
    heading, line = capsys.readouterr().out.splitlines()
    assert "llama.cpp" not in heading
    assert f"skipped: no ggml in {tmp_path}" in line


def test_ggml_is_named_by_its_build(tmp_path, monkeypatch):
    (tmp_path / "conda-meta").mkdir()
    (tmp_path / "conda-meta" / "llama.cpp-12-cpu_h34_0.json").touch()
    monkeypatch.setattr(ggml, "PREFIX", tmp_path)
    assert machine.details(machine.describe(False)).endswith("llama.cpp 12 cpu_h34_0")


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Publishes runs to copies of the pages, and gives the lines that are new."""
    pages = [tmp_path / name for name in (publish.FRONT, publish.MANUAL, publish.README)]
    for page in pages:
        page.parent.mkdir(exist_ok=True)
        shutil.copy(publish.ROOT / page.relative_to(tmp_path), page)
    monkeypatch.setattr(publish, "ROOT", tmp_path)
    monkeypatch.setattr(chart, "draw", lambda results, path: None)

    def lines():
        return [line for page in pages for line in page.read_text().splitlines()]

    def new_lines(suites, machine=MACHINE, *, then=(), not_run=()):
        """`then` has the machine and the suites of each further file."""
        names = {suite: [row["name"] for row in rows] for suite, rows in suites.items()}
        monkeypatch.setattr(publish, "_case_names", lambda suite: [*names[suite], *not_run])
        before, paths = lines(), []
        for i, run in enumerate([(machine, suites), *then]):
            paths.append(tmp_path / f"{i}.json")
            paths[-1].write_text(json.dumps({"machine": run[0], "suites": run[1]}))
        publish.main(list(map(str, paths)))
        return [line for line in lines() if line not in before]

    return new_lines


def row(name, ratio, target=1, peer="torch"):
    seconds = {"nbquant": 0.002, peer: 0.004}
    fields = {"name": name, "target": target, "ratio": ratio, "seconds": seconds}
    return fields | {"fastest_peer": peer, "is_checked": not peer.startswith("nq.")}


def table_rows(lines):
    return [line for line in lines if line.startswith("|")]


def test_a_suite_replaces_the_table_below_its_mark(published, tmp_path):
    lines = published({"conditions": [row("case", 3)]})
    assert table_rows(lines) == ["| case | 2 | torch | 4 | 3.0x | 1x |"]
    assert "| two processes |" not in (tmp_path / publish.README).read_text()


@pytest.mark.parametrize("suite", ["affine", "formats", "layers", "frameworks", "startup"])
def test_the_manual_marks_losses_and_the_other_page_missed_targets(suite, published):
    assert table_rows(published({suite: [row("loss", 0.8, 0.5), row("miss", 2, 3)]})) == [
        "| loss | 2 | torch | 4 | **0.80x** |",
        "| miss | 2 | torch | 4 | 2.00x |",
        "| 0.5x | loss |",
        "| 3x | **miss** |",
    ]


def test_small_calls_are_in_microseconds(published):
    lines = published({"small": [row("own", 0.5, 1 / 3, "nq.quantize")]})
    assert {"| own | 2000 | nq.quantize | 4000 | 0.50x |", "| 0.333x | own |"} <= set(lines)


def test_a_target_can_name_a_slower_peer(published):
    slower = {"ratios": {"eager": 9}, "peer_targets": {"eager": 10}}
    lines = published({"affine": [row("case", 2) | slower]})
    assert {"| 1x | case |", "| 10x | **case, beside eager** |"} <= set(lines)


def test_a_case_is_taken_from_the_last_file(published):
    again = MACHINE, {"conditions": [row("first", 5)]}
    assert table_rows(published({"conditions": [row("first", 3), row("b", 4)]}, then=[again])) == [
        "| first | 2 | torch | 4 | 5.0x | 1x |",
        "| b | 2 | torch | 4 | 4.0x | 1x |",
    ]


def test_part_of_a_suite_is_not_published(published, capsys):
    assert not published({"affine": [row("best", 9)]}, not_run=["worst"])
    assert "affine is left out: no result for 'worst'" in capsys.readouterr().out


def test_each_suite_keeps_the_machine_that_ran_it(published):
    published({"affine": [], "layers": []})
    assert published({"layers": []}, MACHINE | {"threads": 1}) == [
        "- `affine`: 2 threads of Made-up CPU, AVX2, on Linux with torch 2.11.",
        "- `layers`: 1 thread of Made-up CPU, AVX2, on Linux with torch 2.11.",
    ]


def test_two_machines_are_not_mixed(published, capsys):
    with pytest.raises(SystemExit):
        published({"affine": []}, then=[(MACHINE | {"threads": 4}, {})])
    assert "from one machine" in capsys.readouterr().err


def test_avx2_has_tables_of_its_own(published, tmp_path):
    native, held = (
        {suite: [row(suite, n, 1, "onnxruntime")] for suite in PEER_SUITES} for n in (5, 7)
    )
    published(native, then=[(HELD, held)])
    before, _, after = (tmp_path / publish.MANUAL).read_text().partition("## Held to AVX2")
    for suite in set(PEER_SUITES) - {"small"}:
        assert f"| {suite} | 2 | onnxruntime | 4 | 5.0x |" in before
        assert f"| {suite} | 2 | onnxruntime, not held | 4 | 7.0x |" in after
    summaries = r"CPU, AVX2: .*?is \*\*5.0x.*CPU, held to AVX2: .*?is \*\*7.0x"
    assert re.search(summaries, (tmp_path / publish.FRONT).read_text(), re.DOTALL)


def test_the_summary_is_of_all_the_rows_beside_a_library_or_is_not_written(published):
    suites = {suite: [row("case", 2)] for suite in PEER_SUITES}
    suites["small"] += [row("worst", 0.25), row("best", 16), row("own", 0.1, peer="nq.quantize")]
    incomplete = {suite: suites[suite] for suite in PEER_SUITES[1:]}
    assert "geometric mean" not in " ".join(published(incomplete))
    text = " ".join(published(suites))
    assert f"each of {len(PEER_SUITES) + 2} cases" in text
    assert "geometric mean is **2.00x**, and nbquant is slower in 1." in text
    assert "**0.25x** (a small call, worst, beside torch)" in text
