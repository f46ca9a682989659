"""Programs for a process of their own. `run` starts one, and a failed assertion fails the test.

Each imports what it needs itself, because the order of imports is often the point.
"""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
#: Large enough for threads.
X = np.linspace(-200, 200, 300_000, dtype=np.float32)


def start(scenario, package=ROOT, **environment):
    """`package` is the folder to import nbquant from. A variable that is None is removed."""
    defaults = {"NUMBA_NUM_THREADS": 3, "OMP_WAIT_POLICY": "passive", "PYTHONPATH": package}
    variables = os.environ | defaults | environment
    return subprocess.Popen(
        [sys.executable, __file__, scenario.__name__],
        env={name: str(value) for name, value in variables.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def run(scenario, **options):
    return finish(start(scenario, **options))


def check_quantize(scale=1, size=X.size):
    import nbquant as nq

    codes = nq.quantize(X[:size], nq.QParams("int8", scale))
    assert (codes == np.rint(X[:size] / np.float32(scale)).clip(-128, 127)).all()
    return scale


def use_threads():
    """Runs on the layer that the test asked for, and keeps to it even on a busy machine."""
    import numba

    from nbquant.cpu._contention import Contention

    Contention.favors_serial = lambda self, work: False
    check_quantize()
    assert numba.threading_layer() == os.environ["NUMBA_THREADING_LAYER"]


def in_forked_child(function):
    child = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    child.start()
    child.join(100)
    child.kill()
    assert child.exitcode == 0


def threads_and_forks():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check_quantize, [1, 2, 3, 4]))
        use_threads()
        busy = pool.map(check_quantize, range(1, 200))
        for _ in range(3):
            in_forked_child(check_quantize)
        list(busy)


def fork_while_compiling():
    from numba.core.compiler_lock import global_compiler_lock

    import nbquant  # noqa: F401

    holding = threading.Event()

    def compile_slowly():
        with global_compiler_lock:
            holding.set()
            threading.Event().wait(0.5)

    threading.Thread(target=compile_slowly).start()
    holding.wait()
    in_forked_child(check_quantize)


def data_loader():
    import torch

    def load():
        loader = torch.utils.data.DataLoader(
            [1, 2, 3],
            batch_size=None,
            collate_fn=check_quantize,
            num_workers=2,
            multiprocessing_context="fork",
            timeout=100,
        )
        assert list(loader) == [1, 2, 3]

    torch.set_num_threads(2)
    torch.ones(1 << 22).sum()
    # Only torch has used threads, and the workers import nbquant for the first time.
    load()
    use_threads()
    assert torch.get_num_threads() == 2
    load()


def flushing_caller():
    import torch

    x = np.tile(np.float32([3, -4, 0.5, 6]) * np.float32(2.0**-127), 1 << 16)
    assert torch.set_flush_denormal(True)
    import nbquant as nq

    y = nq.fake_quantize_dynamic(x, nq.MXFP4)
    assert y.tobytes() == x.tobytes()
    assert not (x[2:3] * 1).view(np.uint32).any(), "the caller's mode was not restored"


def native_signal_handler():
    import faulthandler
    import signal

    with open(os.devnull, "w") as dumps:
        faulthandler.register(signal.SIGINT, dumps)
        check_quantize(size=100)
        # Python's own handler would raise KeyboardInterrupt.
        signal.raise_signal(signal.SIGINT)
    print("handled")


def submodules_on_demand():
    import nbquant as nq

    assert not {"nbquant.nn", "nbquant.compat"} & sys.modules.keys()
    assert nq.nn is sys.modules["nbquant.nn"]
    assert nq.compat.caffe2 is sys.modules["nbquant.compat.caffe2"]
    assert not hasattr(nq, "tensorflow")


def digest_of_results():
    import hashlib

    import nbquant as nq

    x = np.random.default_rng(0).standard_normal((300, 1001), np.float32)
    results = [nq.HistogramObserver(nq.Scheme("int8")).update(x).histogram]
    for axis in None, 0, 1:
        qp = nq.choose_qparams(x / 2, nq.Scheme("int8", axis=axis))
        results += nq.learnable_backward(x[::-1], x, qp)
    results.append(nq.quantize(x, nq.QParams("int8", 1, rounding="stochastic"), seed=5))
    print(hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest())


def side_effects():
    import numba
    from numba.core import event

    def settings():
        start_method = multiprocessing.get_start_method(allow_none=True)
        config = {name: value for name, value in vars(numba.config).items() if name.isupper()}
        # Flushing subnormals to zero is a mode of the whole thread.
        subnormal = float(np.float32(1e-40) * np.float32(1))
        return (
            dict(os.environ),
            config,
            np.geterr(),
            list(warnings.filters),
            start_method,
            subnormal,
        )

    before, threads = settings(), threading.active_count()
    with event.install_recorder("numba:compile") as compilations:
        import nbquant.compat.deepspeed
        import nbquant.compat.pytorch  # noqa: F401
    assert not compilations.buffer
    assert not os.listdir(os.environ["NUMBA_CACHE_DIR"])
    heavy = {"torch", "jax", "cupy", "dask", "numba.cuda", "numba_cuda", "cuda.bindings", "rich"}
    assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
    assert (settings(), threading.active_count()) == (before, threads)
    use_threads()
    assert settings() == before


def count_compilations():
    from numba.core import event

    with event.install_recorder("numba:run_pass") as passes:
        check_quantize(size=100)
    print("compiled" if passes.buffer else "loaded")


def print_a_code():
    import nbquant as nq

    print(nq.quantize(np.float32([2.75]), nq.QParams("int8", 1, rounding="ceil"))[0])


def floor_for_ceil(package):
    """Edits a copy of the package, so that `print_a_code` prints 2 and not 3."""
    with Path(package, "_arithmetic", "rounding.py").open("a") as source:
        source.write('\nROUNDINGS["ceil"] = ROUNDINGS["floor"]\n')


def edit_between_import_and_call():
    import nbquant as nq

    floor_for_ceil(nq.__path__[0])
    print_a_code()


def print_an_entry():
    """Stands in for a kernel at no cost: what it makes depends on the code that is running."""
    from nbquant._arithmetic.rounding import ROUNDINGS
    from nbquant._backend import disk_cache

    if entry := disk_cache.read("key"):
        print("loaded", entry.decode())
    else:
        made = "floor" if ROUNDINGS["ceil"] is ROUNDINGS["floor"] else "ceil"
        disk_cache.write("key", made.encode())
        print("made", made)


def remove_bytecode_after_import():
    import nbquant as nq

    shutil.rmtree(Path(nq.__path__[0], "_arithmetic", "__pycache__"))
    print_an_entry()


def import_a_newer_submodule():
    """The edit is undone, as by switching branches and back, and leaves only its trace in time."""
    import nbquant as nq

    # Modules are listed as they finish loading. These were read before any file was watched.
    names = list(sys.modules)
    early = [
        name for name in names[: names.index("nbquant._backend.disk_cache")] if "nbquant" in name
    ]
    others = [name for name in early if not name.startswith("nbquant._backend.disk_cache.")]
    assert others == ["nbquant._backend"], early

    print_an_entry()
    source = Path(nq.__path__[0], "nn", "__init__.py")
    text, times = source.read_text(), source.stat()
    source.write_text(text + "\nNEWER = True\n")
    assert nq.nn.NEWER
    source.write_text(text)
    os.utime(source, ns=(times.st_atime_ns, times.st_mtime_ns))
    print_an_entry()


def interrupt_each_step():
    """Ctrl-C arrives in each of the steps that Numba takes once, then the same call is repeated."""
    import numba
    import pytest
    from numba.core.runtime import nrtdynmod
    from numba.core.typing.context import BaseContext

    def interrupt_in(owner, name):
        step = getattr(owner, name)

        def interrupted(*arguments):
            setattr(owner, name, step)
            signal.raise_signal(signal.SIGINT)
            return step(*arguments)

        setattr(owner, name, interrupted)

    # A process that was started in the background ignores Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    import nbquant  # noqa: F401

    interrupt_in(nrtdynmod, "compile_nrt_functions")
    interrupt_in(BaseContext, "insert_function")
    with pytest.raises(KeyboardInterrupt):
        check_quantize(size=100)
    check_quantize(size=100)
    assert numba.njit(lambda x: abs(x) + 1)(-2) == 3

    # This is while the caller waits for the threads to start.
    interrupt_in(threading.Thread, "join")
    with pytest.raises(KeyboardInterrupt):
        use_threads()
    use_threads()
    assert multiprocessing.get_start_method(allow_none=True) is None
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def write_beyond_an_output():
    import pytest

    from nbquant._arithmetic.histogram import Add
    from nbquant._backend.job import Job
    from nbquant.cpu._device import HOST

    # The output is a view, so nothing is harmed if the check is missing.
    x, room = np.ones(40, np.int64), np.zeros(40, np.int64)
    with pytest.raises(RuntimeError, match="kernel failed"):
        HOST.map(Job(Add(), (x, x), (room[:39],)))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
