import signal

import pytest

from nbquant._backend.compiling import undisturbed
from tests.process import scenarios
from tests.process.scenarios import run


@pytest.fixture(params=["omp", "workqueue"])
def layer(request):
    if request.param == "omp":
        pytest.importorskip("numba.np.ufunc.omppool", exc_type=ImportError)
    return request.param


def test_many_threads_and_forks_from_among_them(layer):
    run(scenarios.threads_and_forks, NUMBA_THREADING_LAYER=layer)


def test_a_fork_while_another_thread_compiles():
    run(scenarios.fork_while_compiling)


def test_data_loader_workers(layer):
    pytest.importorskip("torch")
    run(scenarios.data_loader, NUMBA_THREADING_LAYER=layer)


def test_subnormals_survive_a_caller_that_flushes_them(tmp_path):
    pytest.importorskip("torch")
    run(scenarios.flushing_caller, NUMBA_CACHE_DIR=tmp_path)


def test_results_and_sums_are_the_same_on_any_number_of_threads():
    digests = {run(scenarios.digest_of_results, NUMBA_NUM_THREADS=n) for n in (1, 2, 5)}
    assert [len(digest) for digest in digests] == [64]


def test_importing_and_calling_change_nothing_in_the_process(tmp_path):
    run(scenarios.side_effects, NUMBA_CACHE_DIR=tmp_path, NUMBA_THREADING_LAYER="workqueue")


def test_ctrl_c_in_a_first_compile_arrives_and_breaks_nothing(tmp_path):
    run(scenarios.interrupt_each_step, NUMBA_CACHE_DIR=tmp_path, NUMBA_THREADING_LAYER="workqueue")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGALRM])
def test_a_signal_waits_for_the_outermost_step_even_if_that_fails(number):
    events = []

    def handler(*_):
        events.append("handled")

    def step():
        with undisturbed():
            signal.raise_signal(number)
        events.append("finished")
        raise LookupError

    before = signal.signal(number, handler)
    try:
        with pytest.raises(LookupError), undisturbed():
            step()
    finally:
        after = signal.signal(number, before)
    assert (events, after) == (["finished", "handled"], handler)


def test_submodules_are_imported_when_first_named():
    run(scenarios.submodules_on_demand)


def test_a_compile_leaves_a_native_signal_handler_in_place():
    assert run(scenarios.native_signal_handler) == "handled"
