"""`quantize_model`."""

import copy
import tracemalloc
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import nbquant as nq
import nbquant.torch as nt
from tests.nn.packed import check_product, rounded_to_int8
from tests.torch_models.models import (
    INT4,
    Tied,
    assert_equal,
    assert_near,
    rounded,
    tokens,
    with_rounded_weights,
)

pytestmark = pytest.mark.filterwarnings("error:quantize_model", "error:the pattern")
INT8 = nq.Scheme("int8", "symmetric", axis=0)


@pytest.mark.parametrize(
    "scheme", [INT8, INT4, nq.NF4, nq.MXFP4, nq.Scheme("uint4", "float", axis=0)], ids=str
)
def test_a_model_computes_what_its_rounded_weights_do(scheme):
    model = Tied()
    before = copy.deepcopy(model.state_dict())
    small = nt.quantize_model(model, scheme, activations=None)
    assert_near(small(tokens()), with_rounded_weights(model, scheme)(tokens()))
    assert type(small) is Tied
    assert [name for name, _ in small.named_parameters()] == ["norm.weight", "norm.bias"]
    small.norm.weight.data += 1
    small.hidden.bias += 1
    assert_equal(model.state_dict(), before)


@pytest.mark.parametrize("scheme", [INT8, INT4], ids=str)
@torch.no_grad()
def test_dynamic_inputs_are_rounded_as_the_manual_says(scheme):
    layer, x = nn.Linear(600, 70), torch.randn(5, 600)
    small, weight = (
        nt.quantize_model(layer, scheme),
        nq.quantize_dynamic(layer.weight.numpy(), scheme),
    )
    check_product(small(x).numpy(), x.numpy(), weight, layer.bias.numpy(), "int8", scheme == INT8)
    assert_equal(small(x.T.contiguous().T), small(x))
    assert_equal(small(torch._neg_view(-x)), small(x))
    assert_equal(small(x[0]), small(x)[0])
    assert small(x[:0]).shape == (0, 70)
    assert (small.packed().unpack().codes == weight.codes).all()
    assert small.packed().qparams == weight.qparams


def test_an_outlier_spoils_few_inputs_of_a_head():
    head, x = nn.Linear(64, 513, bias=False), torch.randn(5, 64)
    x[:, 0] = 300
    values = torch.from_numpy(rounded_to_int8(x.numpy(), 32, limits_pairs=True)).float()
    assert_near(nt.quantize_model(head)(x), values @ rounded(head.weight, INT8).T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    model = Tied().to(dtype)
    small = nt.quantize_model(model)
    expected = nt.quantize_model(copy.deepcopy(model).float())
    assert_near(small(tokens()), expected(tokens()).to(dtype), 0.03)
    assert_equal(expected.type(dtype)(tokens()), small(tokens()))
    assert small.head.weight.dtype == expected.head.weight.dtype == dtype


def test_tied_weights_stay_tied_and_are_stored_once():
    small = nt.quantize_model(Tied(), {"head": INT4, "*": INT8})
    for each in small, copy.deepcopy(small), copy.deepcopy(small).to("meta").to_empty(device="cpu"):
        assert each.head.packed_weight is each.table.packed_weight
    assert (small.table.packed().qparams.format, small.bag.packed().qparams.format) == (
        nq.int4,
        nq.int8,
    )
    assert "head.packed_weight" not in small.state_dict()
    assert "packed_weight" in small.head.state_dict()


def test_a_layer_in_two_places_stays_one():
    layer = nn.Linear(8, 8)
    small = nt.quantize_model(nn.Sequential(layer, nn.ReLU(), layer))
    assert small[0] is small[2]
    assert isinstance(small[0], nt.QuantizedLinear)


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({"ignore": "hidden"}, ["table", "bag", "head"]),
        ({"ignore": ["re:(table|head)$", "b*"]}, ["hidden"]),
        ({"weights": {"hidden": INT4}}, ["hidden"]),
        ({"weights": {"hidden.weight": None, "*": INT4}}, ["table", "bag", "head"]),
    ],
)
def test_patterns(options, changed):
    small = nt.quantize_model(Tied(), **options)
    assert [name for name, m in small.named_children() if hasattr(m, "packed")] == changed


@pytest.mark.parametrize("options", [{"ignore": "hiden"}, {"weights": {"hiden": INT4}}])
def test_a_pattern_that_matches_nothing_is_named(options):
    with pytest.warns(UserWarning, match="the pattern 'hiden' matches no module") as caught:
        nt.quantize_model(Tied(), **options)
    assert caught[0].filename == __file__


class Scaled(nn.Embedding):
    def forward(self, input):
        return super().forward(input) * 2


def hooked():
    layer = nn.Linear(4, 4)
    layer.register_forward_hook(lambda *_: None)
    return layer


def with_nan():
    layer = nn.Linear(4, 4)
    layer.weight.data[1, 2] = torch.nan
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Scaled(4, 4), "has code of its own, from Scaled"),
        (lambda: nn.Embedding(4, 4, max_norm=1), "has max_norm"),
        (lambda: nn.Linear(4, 4).double(), "has a weight of torch.float64"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), "has a parametrization"),
        (lambda: nn.Embedding(0, 4), "has an empty weight"),
        (hooked, "has hooks"),
        (lambda: prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5), "has hooks"),
        (with_nan, "has a weight that is not finite"),
    ],
)
def test_a_layer_that_cannot_be_held_stays_and_says_why(make, reason):
    model = nn.ModuleDict({"odd": make(), "plain": nn.Linear(4, 4)})
    with pytest.warns(UserWarning, match=f"left odd in floating point, as it {reason}"):
        small = nt.quantize_model(model)
    assert (type(small.odd), type(small.plain)) == (type(model.odd), nt.QuantizedLinear)
    nt.quantize_model(model, ignore="odd")


def test_a_weight_that_a_float_module_shares_stays_float():
    with pytest.warns(UserWarning, match="left table .* shares its weight with head"):
        small = nt.quantize_model(Tied(), ignore="head")
    assert small.table.weight is small.head.weight


@pytest.mark.parametrize("with_gradients", [False, True])
def test_torchs_transformer_runs_the_new_layers(with_gradients, monkeypatch):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 32)
    mask = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    with pytest.warns(UserWarning, match=r"left layers\.0\.self_attn, .* weights of its own"):
        small, reference = nt.quantize_model(model, INT4, activations=None), copy.deepcopy(model)
    for linear in reference.modules():
        if isinstance(linear, nn.Linear):
            linear.weight.data = rounded(linear.weight, INT4)
    calls, forward = [], nt.QuantizedLinear.forward
    monkeypatch.setattr(nt.QuantizedLinear, "forward", lambda *a: calls.append(1) or forward(*a))
    with torch.set_grad_enabled(with_gradients):
        results = [each(x, src_key_padding_mask=mask)[~mask] for each in (small, reference)]
    assert_near(*results)
    assert len(calls) == 4


def test_the_weight_is_decoded_only_when_its_values_are_used():
    layer = nn.Linear(1024, 1024)
    small, expected = nt.quantize_model(layer, INT4), rounded(layer.weight, INT4)
    tracemalloc.start()
    weight = small.weight
    assert (weight.shape, weight.dtype, weight.device.type) == ((1024, 1024), torch.float32, "cpu")
    assert tracemalloc.get_traced_memory()[1] < 100_000
    tracemalloc.stop()
    for values in (
        weight,
        weight.data,
        weight.detach(),
        weight.T.T,
        torch.from_numpy(weight.numpy()),
    ):
        assert torch.equal(values, expected)
    assert_equal(
        nq.fake_quantize_dynamic(weight.clone(), INT4), nq.fake_quantize_dynamic(expected, INT4)
    )
    for change in (
        torch.Tensor.zero_,
        lambda w: w.data.mul_(2),
        lambda w: w.__setitem__(0, 1),
        lambda w: w[0].zero_(),
        lambda w: w.chunk(2)[1].zero_(),
        lambda w: setattr(w, "data", expected),
        nn.init.normal_,
    ):
        with pytest.raises(RuntimeError, match="cannot be changed in place"):
            change(small.weight)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_parent_may_do_anything_with_the_values_of_a_weight(mode):
    layer = nn.Linear(32, 6)
    small, expected = nt.quantize_model(layer, INT4), rounded(layer.weight, INT4)
    uses = [
        lambda w: w.to("cpu").detach().cpu(),
        lambda w: w.to(torch.float64).T.reshape(-1),
        lambda w: torch.stack([*w, *w.chunk(2)[1]]),
        torch.from_dlpack,
    ]
    earlier = small.weight
    with mode():
        for weight in earlier, small.weight:
            assert all(torch.equal(use(weight), use(expected)) for use in uses)
            assert f"{weight[1, 2]:.3f}" == f"{expected[1, 2]:.3f}"


def test_a_model_on_the_meta_device_gives_shapes_and_takes_a_state():
    saved = nt.quantize_model(Tied(), INT4)
    with torch.device("meta"):
        fresh = nt.quantize_model(Tied(), INT4)
    assert fresh(tokens().to("meta")).shape == (3, 9, 70)
    fresh.load_state_dict(saved.state_dict(), assign=True)
    assert_equal(fresh(tokens()), saved(tokens()))


def test_gradients_are_those_of_the_float_product():
    layer, x = nn.Linear(96, 70), torch.randn(2, 3, 96, requires_grad=True)
    small, reference = nt.quantize_model(layer, INT4), with_rounded_weights(layer, INT4)
    dy = torch.randn(2, 3, 70)
    assert_near(*(torch.autograd.grad(each(x), x, dy)[0] for each in (small, reference)))
    assert_near(*(torch.func.jvp(each, (x,), (x.flip(0),))[1] for each in (small, reference)))
    small.bias.requires_grad_()
    assert_near(torch.autograd.grad(small(x.detach()), small.bias, dy)[0], dy.sum((0, 1)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nt.quantize_model(None), TypeError, "model must be a Module"),
        (lambda: nt.quantize_model(Tied(), "int4"), TypeError, "weights must be a Scheme"),
        (lambda: nt.quantize_model(Tied(), {"bag": "int4"}), TypeError, r"weights\['bag'\]"),
        (lambda: nt.quantize_model(Tied(), ignore=[nn.Linear]), TypeError, "each pattern"),
        (lambda: nt.quantize_model(Tied(), ignore="re:("), ValueError, "not a valid regex"),
        (lambda: nt.quantize_model(Tied(), activations=INT8), ValueError, "use prepare"),
        (lambda: nt.quantize_model(Tied(), nq.Scheme("int16")), ValueError, "does not fit table"),
        (lambda: nt.quantize_model(Tied(), INT8.replace(axis=2)), ValueError, "axis 2"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def freed(x):
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (lambda: torch.ones(2, 7), ValueError, "must have 8 features"),
        (lambda: torch.ones(()), ValueError, "must have 8 features"),
        (lambda: torch.ones(2, 8).double(), TypeError, "not torch.float64"),
        (lambda: torch.ones(2, 8).to_sparse(), TypeError, "to_dense"),
        (lambda: freed(torch.ones(2, 8)), TypeError, "storage was freed"),
    ],
)
def test_bad_inputs(x, error, message):
    with pytest.raises(error, match=message):
        nt.quantize_model(nn.Linear(8, 4))(x())


@pytest.mark.parametrize("name", ["packed_weight", "bias"])
def test_a_buffer_of_another_size_is_never_read(name):
    small = nt.quantize_model(nn.Linear(8, 4))
    small(torch.ones(8))
    setattr(small, name, getattr(small, name)[:-1])
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        small(torch.ones(8))


SIZES = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
FAMILIES = {
    "llama": ("AutoModelForCausalLM", {"intermediate_size": 64, "tie_word_embeddings": True}),
    "gpt2": ("AutoModelForCausalLM", {"bos_token_id": 0, "eos_token_id": 0}),
    "bert": ("AutoModelForMaskedLM", {"intermediate_size": 64}),
    "t5": (
        "AutoModelForSeq2SeqLM",
        {"d_ff": 64, "d_kv": 16, "num_decoder_layers": 1, "decoder_start_token_id": 0},
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_models(family):
    transformers, (kind, options) = pytest.importorskip("transformers"), FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **SIZES, **options)
    model, scheme = getattr(transformers, kind).from_config(config).eval(), nq.Scheme("int8")
    small, reference = (
        nt.quantize_model(model, scheme, activations=None),
        with_rounded_weights(model, scheme),
    )
    inputs = {"input_ids": tokens()} | ({"decoder_input_ids": tokens(1)} if family == "t5" else {})
    assert_near(small(**inputs).logits, reference(**inputs).logits)
    assert all(parameter.ndim == 1 for parameter in small.parameters())
    if family != "bert":
        with warnings.catch_warnings(action="ignore"):
            assert_equal(
                *(each.generate(tokens(), max_new_tokens=3) for each in (small, reference))
            )


@pytest.mark.parametrize("second", [nt.quantize_model, nt.prepare])
@pytest.mark.parametrize("first", [nt.quantize_model, nt.prepare])
def test_a_second_scheme_is_not_dropped_without_a_word(first, second):
    once = first(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)))
    with pytest.warns(UserWarning, match="did not change 1: it takes float layers") as caught:
        second(once, INT4, ignore="0")
    assert len(caught) == 1
