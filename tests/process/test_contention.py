"""When a call gives up its threads, on a made-up clock."""

import itertools
import types

import pytest

from nbquant.cpu import _contention


@pytest.fixture
def threaded_share(monkeypatch):
    """The share of 1,000 equal jobs that use the threads, given how long each way takes."""
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(_contention, "time", clock)

    def run(work, serial, parallel, preempted=True):
        monkeypatch.setattr(_contention, "_preemptions", itertools.count(1, preempted).__next__)
        contention, threaded = _contention.Contention(), 0
        for _ in range(1000):
            if contention.favors_serial(work):
                clock.now += serial
                contention.record_serial("job", serial)
            else:
                clock.now += parallel
                contention.record_parallel("job", work, parallel)
                threaded += 1
        return threaded / 1000

    return run


def test_stalled_threads_are_given_up_and_tried_again(threaded_share):
    assert 0.003 < threaded_share(4 << 20, serial=1e-3, parallel=8e-3) < 0.02


def test_slow_threads_are_kept_if_one_is_slower_still(threaded_share):
    assert threaded_share(13 << 20, serial=22e-3, parallel=12e-3) > 0.98


def test_slow_threads_are_kept_if_nothing_preempts_them(threaded_share):
    assert threaded_share(4 << 20, serial=1e-3, parallel=8e-3, preempted=False) == 1
