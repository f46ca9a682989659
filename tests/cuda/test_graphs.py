"""A captured call replays to the CPU's bits on new values, or is refused and harms nothing."""

import copy
import functools
import inspect
import pickle

import numpy as np
import pytest

import nbquant as nq
from nbquant.compat import caffe2, deepspeed, pytorch
from tests.cuda.families import FAMILIES
from tests.support import assert_same, normal

X = normal((8, 64))
ROWS = nq.Scheme("int8", axis=0)
QP, ONE = nq.choose_qparams(X, ROWS), nq.QParams("int8", 0.02, 3)
NOISY = ROWS.replace(rounding="stochastic")
CODES, TABLE = nq.quantize(X, QP), nq.encode(X, "rowwise8")
REFUSAL = "a CUDA graph cannot capture"
only_torch = pytest.mark.parametrize("library", ["torch"], indirect=True)


def arrays_of(result):
    """Every array that can be read from a result without waiting."""
    if isinstance(result, tuple):
        return [array for item in result for array in arrays_of(item)]
    if isinstance(result, nq.QParams):
        # CuPy has no float8, and would get such scales on the host.
        stored = None if result.scale_format == "float8_e4m3fn" else result.stored_scale
        fields = result.scale, result.zero_point, stored, result.tensor_scale
        return [field for field in fields if field is not None]
    return [result]


def assert_as_on_the_cpu(library, results, expected):
    for result, reference in zip(results, arrays_of(expected), strict=True):
        result = result if isinstance(result, np.ndarray) else library.get(result)
        # A library that lacks a float8 dtype holds its bits.
        assert_same(result.view(reference.dtype) if result.itemsize == 1 else result, reference)


def reuse_freed_memory(library):
    hosts = [np.full(size, 7, np.float32) for size in (1, 8, 8, 16, 64, 512) * 2]
    return hosts, [library.put(host) for host in hosts]


def changed(host, turn):
    """Other values, that are valid wherever the first are."""
    rolled = np.roll(host, turn, axis=0)
    return rolled * host.dtype.type(1 + turn) if host.dtype.kind == "f" else rolled


def check_replays(library, prepare, turns=(1, 2), compare=assert_as_on_the_cpu):
    """`prepare` is as in `Family`. Nothing is called before the capture."""
    inputs = []

    def put(host):
        inputs.append((library.put(host), host))
        return inputs[-1][0]

    call = prepare(put)
    replay, results = library.capture(lambda: arrays_of(call()))
    call = None
    _ = reuse_freed_memory(library)
    for turn in turns:
        for array, host in inputs:
            library.assign(array, changed(host, turn))
        replay()
        compare(library, results, prepare(lambda host, turn=turn: changed(host, turn))())


def check_refused(library, call, reason):
    """The capture goes on after the refusal, and its graph works."""
    x = library.put(X)

    def work():
        with pytest.raises(RuntimeError, match=f"{REFUSAL} .*{reason}"):
            call()
        return nq.quantize(x, ONE)

    replay, codes = library.capture(work)
    library.assign(x, -X)
    replay()
    assert_same(library.get(codes), nq.quantize(-X, ONE))


def on(function, *arguments, inputs=(X,), **options):
    def prepare(put):
        arrays, own = [put(host.copy()) for host in inputs], copy.deepcopy(arguments)
        return lambda: function(*arrays, *own, **options)

    return prepare


def assert_close(library, results, expected):
    """For sums, which a GPU takes in another order."""
    for result, reference in zip(results, expected, strict=True):
        np.testing.assert_allclose(library.get(result), reference, 1e-4, 1e-3)


def round_trip(x, scheme):
    return nq.dequantize(*nq.quantize_dynamic(x, scheme))


REPLAYED = {
    "quantize": on(nq.quantize, QP),
    "quantize, one scale": on(nq.quantize, ONE),
    "quantize, with a seed": on(nq.quantize, nq.choose_qparams(X, NOISY), seed=5),
    "quantize, new qparams": on(lambda x: nq.quantize(x, nq.QParams("int8", QP.scale, axis=0))),
    "quantize, a stored tensor scale": on(nq.quantize, nq.choose_qparams(X, nq.NVFP4)),
    "dequantize": on(nq.dequantize, QP, inputs=(CODES,)),
    "dequantize, a codebook": on(round_trip, nq.Scheme(nq.Codebook([-1, -0.3, 0, 1]), block=32)),
    "fake_quantize": on(nq.fake_quantize, QP, return_mask=True),
    "fake_quantize, in place": on(lambda x: nq.fake_quantize(x, ONE, out=x)),
    "gradient_mask": on(nq.gradient_mask, QP),
    "apply_mask": on(nq.apply_mask, inputs=(X, X > 0)),
    "fake_quantize_backward": on(nq.fake_quantize_backward, QP, inputs=(-X, X)),
    "learnable_backward": on(nq.learnable_backward, QP, inputs=(-X, X)),
    "minmax": on(nq.minmax, 0),
    "minmax, in pieces": on(nq.minmax, inputs=(normal(70_000),)),
    "choose_qparams": on(nq.choose_qparams, ROWS),
    "choose_qparams, with a search": on(nq.choose_qparams, ROWS.replace(clip_search=2)),
    "choose_qparams, with importance": on(nq.choose_qparams, ROWS, importance=abs(X[0])),
    "quantize_dynamic, MXINT8": on(nq.quantize_dynamic, nq.MXINT8),
    "quantize_dynamic, NVFP4": on(nq.quantize_dynamic, nq.NVFP4),
    "fake_quantize_dynamic, a fixed tensor scale": on(
        nq.fake_quantize_dynamic, nq.NVFP4.replace(tensor_scale=0.01)
    ),
    "hadamard": on(nq.hadamard, 8, seed=5),
    "pack, whole bytes": on(nq.pack, 8, inputs=(CODES,)),
    "unpack": on(nq.unpack, 4, 144, inputs=(TABLE,)),
    "decode": on(nq.decode, "rowwise8", inputs=(TABLE,)),
    "ds_quantize": on(deepspeed.ds_quantize, 8, 4, stochastic=True, seed=1),
    "fused_8bit_rowwise_quantized_to_float": on(
        caffe2.fused_8bit_rowwise_quantized_to_float, inputs=(TABLE,)
    ),
    "quantize_per_tensor": on(pytorch.quantize_per_tensor, 0.02, 3, "qint8"),
    "quantize_per_channel": on(pytorch.quantize_per_channel, QP.scale, QP.zero_point, 0, "qint8"),
    "fake_quantize_per_tensor_affine": on(pytorch.fake_quantize_per_tensor_affine, 0.1, 3, 0, 255),
    "fake_quantize_per_channel_affine": on(
        pytorch.fake_quantize_per_channel_affine, QP.scale, QP.zero_point, 0, -128, 127
    ),
    "fake_quantize_per_tensor_affine_forward": on(
        pytorch.fake_quantize_per_tensor_affine_forward, 0.1, 3
    ),
    "fake_quantize_per_tensor_affine_backward": on(
        pytorch.fake_quantize_per_tensor_affine_backward, 0.1, 3, inputs=(X, -X)
    ),
}


def of_result(make, use):
    """`use` is captured, on what `make` gave beforehand."""

    def prepare(put):
        made = make(put(X))
        return lambda: use(made)

    return prepare


def chosen(x):
    return nq.choose_qparams(x, ROWS)


def histogram(x):
    return nq.HistogramObserver(ROWS, 16).update(x)


WAITS, SEED, FIRST = "waits for the GPU", "without a seed", "an observer's first work"
REFUSED = {
    "pack": (on(nq.pack, 4, inputs=(CODES >> 4,)), WAITS),
    "encode": (on(nq.encode, "rowwise8"), WAITS),
    "embedding_bag": (on(nq.embedding_bag, "rowwise8", [1, 2], [0], inputs=(TABLE,)), WAITS),
    "float_to_fused_8bit_rowwise_quantized": (
        on(caffe2.float_to_fused_8bit_rowwise_quantized),
        WAITS,
    ),
    "QParams": (on(lambda scale: nq.QParams("int8", scale, axis=0), inputs=(QP.scale,)), WAITS),
    "from_stored": (
        on(lambda scale: nq.QParams.from_stored("int8", scale, axis=0), inputs=(QP.scale,)),
        WAITS,
    ),
    "qparams, printed": (of_result(chosen, repr), WAITS),
    "qparams, hashed": (of_result(chosen, hash), WAITS),
    "qparams, pickled": (of_result(chosen, pickle.dumps), WAITS),
    "qparams, on the CPU": (of_result(chosen, lambda qp: nq.quantize(X, qp)), WAITS),
    "save": (of_result(chosen, lambda qp: nq.save("never written", {"qp": qp})), WAITS),
    "quantize, no seed": (on(nq.quantize, nq.choose_qparams(X, NOISY)), SEED),
    "quantize_dynamic, no seed": (on(nq.quantize_dynamic, NOISY), SEED),
    "ds_quantize, no seed": (on(deepspeed.ds_quantize, 8, 4, stochastic=True), SEED),
    "InputObserver": (on(lambda x: nq.InputObserver(hessian=True).update(x)), WAITS),
    "choose_qparams, importance on the GPU": (
        on(lambda x, v: nq.choose_qparams(x, ROWS, importance=v), inputs=(X, abs(X[0]))),
        WAITS,
    ),
    "quantize, with a Hessian": (
        on(lambda x, h: nq.quantize(x, QP, hessian=h), inputs=(X, X.T @ X)),
        WAITS,
    ),
    "observer, new": (on(histogram), FIRST),
    "observer, from the CPU": (on(lambda x, seen: seen.update(x), histogram(X)), FIRST),
    "observer, state_dict": (of_result(histogram, lambda seen: seen.state_dict()), WAITS),
    "observer, nonfinite": (of_result(histogram, lambda seen: seen.nonfinite), WAITS),
    "observer, histogram": (of_result(histogram, lambda seen: seen.histogram), WAITS),
    "observer, searched qparams": (of_result(histogram, lambda seen: seen.qparams()), WAITS),
}
REFUSED_FAMILIES = {
    "quantize stochastically": SEED,
    "histogram, after its min-max": FIRST,
    "pack, after its check": WAITS,
    "encode rowwise8, in two passes": WAITS,
    "encode q5_1, in two passes": WAITS,
    "embedding bag": WAITS,
}


def test_every_public_function_has_a_case():
    functions = {
        name
        for module in (nq, caffe2, deepspeed, pytorch)
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    }
    assert functions - {name.split(",")[0] for name in REPLAYED | REFUSED} == {
        "load",
        "scalar_functions",
    }


@pytest.mark.parametrize("name", REPLAYED)
def test_replays(library, name):
    compare = assert_close if name == "learnable_backward" else assert_as_on_the_cpu
    check_replays(library, REPLAYED[name], compare=compare)


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused(library, name):
    prepare, reason = REFUSED[name]
    check_refused(library, prepare(library.put), reason)


@only_torch
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_of_kernels(library, name):
    prepare = FAMILIES[name].prepare
    if name in REFUSED_FAMILIES:
        check_refused(library, prepare(library.put), REFUSED_FAMILIES[name])
    else:
        compare = assert_close if name == "learnable backward" else assert_as_on_the_cpu
        check_replays(library, prepare, (1,), compare)


@pytest.mark.parametrize("chosen_on", ["cpu", "gpu"])
def test_a_graph_outlives_the_qparams_that_it_reads(library, chosen_on):
    x = library.put(X)
    held = [chosen(X if chosen_on == "cpu" else x)]
    nq.quantize(x, held[0])
    replay, codes = library.capture(lambda: nq.quantize(x, held.pop()))
    _ = reuse_freed_memory(library)
    library.assign(x, -X)
    replay()
    assert_same(library.get(codes), nq.quantize(-X, QP))


def test_qparams_first_used_in_a_capture_work_before_any_replay(library):
    x, qp = library.put(X), chosen(X)
    library.capture(lambda: nq.quantize(x, qp))
    assert_same(library.get(nq.quantize(x, qp)), CODES)


def test_qparams_that_a_graph_chooses_follow_its_replays_to_the_cpu(library):
    x = library.put(X)
    replay, qp = library.capture(lambda: chosen(x))
    for host in (X, 3 * X):
        library.assign(x, host)
        replay()
        assert_same(nq.quantize(host, qp), nq.quantize_dynamic(host, ROWS).codes)


OBSERVERS = {
    "min-max": lambda: nq.MinMaxObserver(ROWS),
    "moving average": lambda: nq.MovingAverageObserver(ROWS, 0.25),
    "histogram": lambda: nq.HistogramObserver(ROWS, 16),
}


def assert_same_state(observer, expected):
    np.testing.assert_equal(observer.state_dict(), expected.state_dict())


@pytest.mark.parametrize("kind", OBSERVERS)
def test_replays_and_calls_update_one_observer(library, kind):
    x = library.put(X)
    observer, expected = OBSERVERS[kind]().update(x), OBSERVERS[kind]().update(X)
    earlier = copy.copy(observer)
    replay, _ = library.capture(lambda: observer.update(x))

    def feed(step, factor):
        library.assign(x, factor * X)
        step()
        assert_same_state(observer, expected.update(factor * X))

    feed(replay, 100)
    feed(replay, 5)
    feed(lambda: observer.update(x), -200)
    snapshot, state = copy.copy(observer), observer.state_dict()
    feed(replay, 300)
    np.testing.assert_equal(snapshot.state_dict(), state)
    for each in (observer, expected):
        each.reset()
    feed(replay, 2)
    for each in (observer, expected):
        each.load_state_dict(state)
    feed(replay, 3)
    assert_same_state(earlier, OBSERVERS[kind]().update(X))


def test_a_graph_that_only_reads_observers_sees_their_later_updates(library):
    def read(first, second):
        return first.qparams(), first.min, first.max, first.merge(second).max

    observers = [nq.MinMaxObserver(ROWS).update(library.put(x)) for x in (X, 2 * X)]
    replay, results = library.capture(lambda: arrays_of(read(*observers)))
    expected = [nq.MinMaxObserver(ROWS).update(x) for x in (X, 2 * X)]
    for observer, twin, x in zip(observers, expected, (3 * X, -5 * X), strict=True):
        observer.update(library.put(x))
        twin.update(x)
    replay()
    assert_as_on_the_cpu(library, results, read(*expected))


def test_a_captured_reset_is_replayed(library):
    x = library.put(100 * X)
    observer = nq.MinMaxObserver(ROWS).update(x)
    replay, highest = library.capture(lambda: observer.reset().update(x).max)
    for host in (9 * X, X):
        library.assign(x, host)
        replay()
        assert_same(library.get(highest), host.max(axis=1))


def test_a_captured_observer_keeps_its_dtype_and_shape(library):
    x = library.put(X)
    observer = nq.MinMaxObserver(ROWS).update(x)
    replay, _ = library.capture(lambda: observer.update(x))
    with pytest.raises(ValueError, match=r"must stay float32 of shape \(8,\).*not become float64"):
        observer.update(library.put(X.astype(np.float64)))
    with pytest.raises(ValueError, match=r"not become float32 of shape \(3,\)"):
        observer.load_state_dict(nq.MinMaxObserver(ROWS).update(X[:3]).state_dict())
    replay()
    assert_same(library.get(observer.max), X.max(axis=1))


@only_torch
def test_modules_refuse_what_the_host_decides(library):
    from nbquant import torch as nt

    x = library.put(X)
    delayed, noisy = nt.FakeQuantize(nq.MinMaxObserver(ROWS), 3), nt.LearnableFakeQuantize(NOISY)
    delayed(x), noisy(x)
    compiled = library.torch.compile(noisy, backend="eager", fullgraph=True)
    compiled(x)
    for call, reason in [
        (lambda: nt.fake_quantize(x, nq.choose_qparams(x, NOISY)), SEED),
        (lambda: noisy(x), SEED),
        (lambda: compiled(x), SEED),
        (noisy.qparams, "check of learned qparams"),
        (lambda: nt.LearnableFakeQuantize(ROWS)(x), "start of learned qparams"),
        (lambda: nt.FakeQuantize(nq.MinMaxObserver(ROWS))(x), FIRST),
        (lambda: delayed(x), "quant_delay"),
    ]:
        check_refused(library, call, reason)


@only_torch
def test_a_modules_qparams_follow_replays_and_calls(library):
    from nbquant.torch import FakeQuantize

    x, module = library.put(X), FakeQuantize(nq.MinMaxObserver(ROWS))
    module(x)
    replay, _ = library.capture(lambda: module(x))
    assert_same(library.get(module.scale), QP.scale)
    for step, factor in (replay, 2), (lambda: module(x), 3), (replay, 4):
        library.assign(x, factor * X)
        step()
        expected = nq.MinMaxObserver(ROWS).update(X).update(factor * X).qparams()
        assert_same(library.get(module.scale), expected.scale)


@only_torch
def test_a_graph_keeps_the_qparams_that_a_module_gave(library):
    from nbquant.torch import LearnableFakeQuantize

    x, module = library.put(X), LearnableFakeQuantize(ROWS)
    module(x)
    held = [module.qparams()]
    replay, codes = library.capture(lambda: nq.quantize(x, held.pop()))
    _ = reuse_freed_memory(library)
    replay()
    assert_same(library.get(codes), CODES)


def trained(kind, x):
    from nbquant import torch as nt

    if kind == "function":
        return functools.partial(nt.fake_quantize, qp=chosen(x))
    observed = nt.FakeQuantize(OBSERVERS["moving average"]())
    return observed if kind == "observed" else nt.LearnableFakeQuantize(ROWS)


@only_torch
@pytest.mark.parametrize("kind", ["function", "observed", "learned"])
def test_a_training_step(library, kind):
    def step(module, x):
        y = module(x := x.detach().requires_grad_())
        return y.detach(), library.torch.autograd.grad(y, x, x.detach())[0]

    x = library.put(X)
    module = trained(kind, x)
    step(module, x)
    replay, results = library.capture(lambda: step(module, x))
    if kind != "learned":
        module = None
    _, seen = reuse_freed_memory(library), []
    for factor in (3, 0.5):
        library.assign(x, factor * X)
        replay()
        seen.append([library.get(result) for result in results])

    observer = OBSERVERS["moving average"]().update(X)
    for factor, (y, dx) in zip((3, 0.5), seen, strict=True):
        host = factor * X
        qp = observer.update(host).qparams() if kind == "observed" else QP
        assert_same(y, nq.fake_quantize(host, qp))
        assert_same(dx, nq.fake_quantize_backward(host, host, qp))
