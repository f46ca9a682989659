"""Each kind of model is saved, copied, compiled, transformed and exported like any other."""

import contextlib
import copy
import io
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import func

import nbquant as nq
import nbquant.torch as nt
from tests.data.make_torch_models import inputs_of, saved_models
from tests.test_public_names import round_trip
from tests.torch_models.models import (
    INT4,
    Residual,
    Tied,
    assert_equal,
    assert_near,
    calibrated,
    images,
    tokens,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

#: What makes a new model with new weights, and what makes its input.
KINDS = {
    "dynamic": (
        lambda: nt.quantize_model(Tied().eval(), {"hidden": nq.Scheme("int8"), "*": INT4}),
        tokens,
    ),
    "prepared": (lambda: calibrated(Residual(), torch.randn(4, 3, 12, 12)), images),
    "converted": (lambda: nt.convert(calibrated(Residual(), torch.randn(4, 3, 12, 12))), images),
}
EACH_KIND = pytest.mark.parametrize(("make", "batch"), KINDS.values(), ids=KINDS)


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


@EACH_KIND
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("through", [through_torch, through_safetensors])
def test_a_state_loads_into_a_fresh_model(through, assign, mode, make, batch):
    with mode():
        model, fresh = make(), copy.deepcopy(make())
        assert not torch.equal(fresh(batch()), model(batch()))
        fresh.load_state_dict(through(model.state_dict()), assign=assign)
        assert_equal(fresh(batch()), model(batch()))


def test_a_state_of_another_format_is_refused():
    state = nt.quantize_model(Tied(), nq.Scheme("uint4", block=32)).state_dict()
    with pytest.raises(RuntimeError, match=r'hidden holds .*"min":-8.* has .*"min":0'):
        nt.quantize_model(Tied(), INT4).load_state_dict(state)
    state = nt.convert(
        calibrated(Residual(), images(), activations=nq.Scheme("uint4"))
    ).state_dict()
    with pytest.raises(RuntimeError, match=r"from 0 to 255, but the state has .* from 0 to 15"):
        KINDS["converted"][0]().load_state_dict(state)


def test_a_tied_weight_is_missing_only_if_no_key_has_it():
    model = KINDS["dynamic"][0]()
    state = model.state_dict()
    model.load_state_dict(state)
    del state["table.packed_weight"]
    assert model.load_state_dict(state, strict=False).missing_keys == [
        "table.packed_weight",
        "head.packed_weight",
    ]


@pytest.mark.parametrize("name", saved_models())
def test_what_the_first_release_of_these_modules_stored_still_loads(name):
    saved = torch.load(Path(__file__).parents[1] / "data" / "torch_models.pt", weights_only=False)
    (model, state, expected), fresh = saved[name], saved_models()[name]
    fresh.load_state_dict(state)
    for each in model, fresh:
        assert_near(each(inputs_of(name)), expected)


@EACH_KIND
def test_copies(make, batch):
    model = make()
    expected = model(batch())
    for twin in (
        copy.deepcopy(model),
        round_trip(model),
        pickle.loads(pickle.dumps(model)).share_memory(),
    ):
        assert_equal(twin(batch()), expected)
        for buffer in twin.buffers():
            buffer.zero_()
    assert_equal(model(batch()), expected)


@EACH_KIND
def test_one_compiled_graph_for_any_batch(make, batch):
    model = make()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for size in 2, 3, 5:
        assert_near(compiled(batch(size, size)), model(batch(size, size)))


@pytest.mark.parametrize("kind", ["dynamic", "converted"])
@torch.no_grad()
def test_inductor_is_told_the_real_strides(kind):
    make, batch = KINDS[kind]
    model = make()
    assert_near(torch.compile(model, fullgraph=True)(batch()), model(batch()), 0.01)


def test_a_first_training_step_compiles_whole():
    eager = nt.prepare(Residual(), activations=nq.MovingAverageObserver(nq.Scheme("uint8"), 0.3))
    twin = copy.deepcopy(eager)
    compiled = torch.compile(twin, backend="aot_eager", fullgraph=True)
    for seed in range(3):
        for each in eager, compiled:
            each(images(seed)).square().sum().backward()
    torch.testing.assert_close(twin.state_dict(), eager.state_dict())
    assert_near(twin.stem.weight.grad, eager.stem.weight.grad, 1e-4)
    assert_near(nt.convert(twin)(images()), nt.convert(eager)(images()), 0.01)


@EACH_KIND
@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, make, batch):
    model, sizes = make(), ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(model, (batch(),), dynamic_shapes=sizes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    for each in program, torch.export.load(io.BytesIO(file.getvalue())):
        assert_equal(each.module()(batch(1, 5)), model(batch(1, 5)))


@EACH_KIND
def test_vmap(make, batch):
    model, examples = make(), [batch(seed) for seed in range(3)]
    assert_near(
        torch.vmap(model, in_dims=1)(torch.stack(examples, 1)),
        torch.stack([model(x) for x in examples]),
        1e-3,
    )


def test_func_grad_by_the_input_of_a_converted_model():
    prepared = calibrated(Residual(), images())
    pair = nt.convert(prepared), prepared
    assert_near(*(func.grad(lambda x, m=m: m(x).square().sum())(images()) for m in pair), 0.01)
    assert_near(*(func.jvp(m, (images(),), (images(1),))[1] for m in pair), 0.01)


def test_gradients_for_each_example_while_it_observes():
    prepared = nt.prepare(Residual().eval())
    parameters, x = dict(prepared.named_parameters()), images()

    def loss(parameters, example):
        return func.functional_call(prepared, parameters, example[None]).square().sum()

    each = torch.vmap(func.grad(loss), (None, 0))(parameters, x)
    assert prepared.stem.input_quantizer.observer.max == x.max()
    nt.freeze(prepared)(x).square().sum().backward()
    assert_near(each["left.weight"].sum(0), prepared.left.weight.grad, 1e-4)
