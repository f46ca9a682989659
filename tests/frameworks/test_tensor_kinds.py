"""Every kind of torch tensor, whole and sliced, is read rightly or refused by name."""

import functools

import numpy as np
import pytest

import nbquant as nq
from nbquant import nn
from nbquant._interop.arrays import take
from nbquant.compat import deepspeed, onnx, pytorch

torch = pytest.importorskip("torch")
nqt = pytest.importorskip("nbquant.torch")

from torch._subclasses import FakeTensorMode  # noqa: E402
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.distributed._functional_collectives import AsyncCollectiveTensor  # noqa: E402
from torch.testing._internal.two_tensor import TwoTensor  # noqa: E402

from nbquant.torch._functional import operands_of  # noqa: E402

# torch calls several of these kinds prototypes, and others deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

QP = nq.QParams("int8", 0.25)
SCHEME = nq.Scheme("int8")
X = np.arange(1, 129, dtype=np.float32).reshape(4, 32) / 8
CODES = np.ones((4, 32), np.int8)


def sample():
    return torch.tensor(X)


def rounded(x):
    return np.rint(x * 4) / 4


#: Each way in which a tensor reaches a kernel.
ROLES = {
    "input": lambda t: nq.quantize(t, QP),
    "dynamic": lambda t: nq.quantize_dynamic(t, SCHEME),
    "bytes": lambda t: nq.encode(t, "q8_0"),
    "companion": lambda t: nq.fake_quantize_backward(t, X, QP),
    "out": lambda t: nq.fake_quantize(X, QP, out=t),
    "out that decides the dtype": lambda t: nq.dequantize(CODES, QP, out=t),
    "item of a list": lambda t: nq.quantize([[t]], QP),
    "scale": lambda t: nq.QParams("int8", t, block=1),
    "zero point": lambda t: nq.QParams("int8", X, t, block=1),
    "observer": lambda t: nq.MinMaxObserver(SCHEME).update(t),
    "observer's state": lambda t: nq.MinMaxObserver(SCHEME).load_state_dict({"min": t}),
    "layer's weight": lambda t: nn.QLinear(nq.Quantized(t, QP)),
    "layer's bias": lambda t: nn.QLinear(nq.Quantized(CODES, QP), t),
    "images": nn.to_nhwc,
    "ONNX's scale": lambda t: onnx.dequantize_linear(CODES, t),
    "ONNX's zero point": lambda t: onnx.quantize_linear(X, 1.0, t),
    "PyTorch's scale": lambda t: pytorch.fake_quantize_per_tensor_affine(X, t, 0, 0, 255),
    "in place": lambda t: deepspeed.ds_quantize(t, 1, 8),
}


def assert_refused(tensor, message):
    for call in ROLES.values():
        with pytest.raises(TypeError, match=message):
            call(tensor)


@pytest.fixture(scope="module")
def mesh():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield init_device_mesh("cpu", (2,))
    torch.distributed.destroy_process_group()


def test_dtensor(mesh):
    from torch.distributed.tensor import DTensor, Replicate

    whole = DTensor.from_local(sample(), mesh, [Replicate()])
    for tensor in whole, whole[1:], torch.nn.Parameter(whole[1:]), whole.bfloat16()[1:]:
        assert_refused(tensor, "DTensor.*to_local")
        with pytest.raises(TypeError, match=r"DTensor.*to_local"):
            nqt.fake_quantize(tensor, QP)
    np.testing.assert_array_equal(nq.fake_quantize(whole[1:].to_local(), QP), rounded(X[1:]))


class Doubled(torch.Tensor):
    """It has real storage, which holds half of each value."""

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError(f"{function} was called")


def of_torchao(x):
    quantization = pytest.importorskip("torchao.quantization")
    return quantization.Int8Tensor.from_hp(x, quantization.PerRow())


def functional(x):
    with FunctionalTensorMode():
        return FunctionalTensor.to_functional(x)


def with_storage_of(size, x):
    x.untyped_storage().resize_(size)
    return x


#: What the refusal says, and how to make such a tensor from a plain one, which may be a slice.
REFUSED = {
    "TwoTensor": lambda x: TwoTensor(x, x),
    "AsyncCollectiveTensor.*wait": AsyncCollectiveTensor,
    "MaskedTensor": lambda x: torch.masked.masked_tensor(x, x > 1),
    "Int8Tensor": of_torchao,
    "Doubled": lambda x: torch.Tensor._make_subclass(Doubled, x),
    "FakeTensor": lambda x: FakeTensorMode().from_tensor(x),
    "FunctionalTensor": functional,
    "functional one": torch._to_functional_tensor,
    "nested tensor": lambda x: torch.nested.nested_tensor([x, x[1:]]),
    "NestedTensor": lambda x: torch.nested.nested_tensor([x, x[1:]], layout=torch.jagged),
    "sparse_coo": torch.Tensor.to_sparse,
    "sparse_csr": torch.Tensor.to_sparse_csr,
    "mkldnn": torch.Tensor.to_mkldnn,
    "torch.quint8": lambda x: torch.quantize_per_tensor(x, 0.25, 0, torch.quint8),
    "ZeroTensor": lambda x: torch._efficientzerotensor(4, 32)[4 - len(x) :],
    "storage was freed": functools.partial(with_storage_of, 0),
    "beyond its storage of 508 bytes": functools.partial(with_storage_of, X.nbytes - 4),
    "UninitializedParameter": lambda x: torch.nn.UninitializedParameter(),
    "UninitializedBuffer": lambda x: torch.nn.UninitializedBuffer(),
}
PARTS = {"whole": lambda x: x, "sliced": lambda x: x[1:], "with gaps": lambda x: x[1:, 1::2]}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_plain_memory_is_refused(message):
    for part in PARTS.values():
        assert_refused(REFUSED[message](part(sample())), message)


@pytest.mark.parametrize("kind", ["nested tensor", "NestedTensor"])
def test_the_operator_names_a_nested_tensor(kind):
    with pytest.raises(TypeError, match="nested tensor"):
        nqt.fake_quantize(REFUSED[kind](sample()), QP)


def test_the_operator_serves_subclasses_that_pass_it_on():
    x = sample()[1:]
    pair = nqt.fake_quantize(TwoTensor(x, (-sample())[1:]), QP)
    for y in pair.a, -pair.b, nqt.fake_quantize(AsyncCollectiveTensor(x), QP):
        np.testing.assert_array_equal(y, rounded(X[1:]))


@pytest.mark.parametrize("size", [0, 4])
def test_nothing_copies_from_freed_memory(size):
    views = sample()[1:, ::2], sample()._neg_view()[1:], sample().bfloat16()[1:], sample()[0, 1:2]
    strided, *_ = views = [with_storage_of(size, view) for view in views]
    for view in views:
        assert_refused(view, "storage")
    with pytest.raises(TypeError, match="storage"):
        nqt.fake_quantize(strided, QP)


def test_storage_that_is_just_enough():
    x = with_storage_of(4 * (2 * 32 + 31), sample()[1:3, ::2])
    np.testing.assert_array_equal(nq.fake_quantize(x, QP), rounded(X[1:3, ::2]))
    assert nq.fake_quantize(with_storage_of(0, sample()[4:]), QP).shape == (0, 32)


def test_meta_tensors_have_shapes_but_no_values():
    x = torch.ones(4, 32, device="meta")[1:]
    with pytest.raises(ValueError, match="not on meta"):
        nq.quantize(x, QP)
    assert nqt.fake_quantize(x, QP).shape == (3, 32)


def test_meta_qparams_give_no_result_for_real_values():
    settings = operands_of(QP)[-1]
    with pytest.raises(ValueError, match="must not be on meta for x on cpu"):
        torch.ops.nbquant.fake_quantize(
            sample(), torch.ones((), device="meta"), None, None, settings, None
        )


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_what_a_transform_wraps_is_refused_and_the_rest_is_read(transform):
    constant = sample().bfloat16()

    def function(x):
        for tensor in x, x[1:]:
            assert_refused(tensor, "torch.func transform.*nbquant.torch.fake_quantize")
        assert nq.QParams("int8", constant, block=1) == nq.QParams("int8", X, block=1)
        return x.sum()

    transform(function)(sample())


class Tagged(torch.Tensor):
    pass


class Guarded(torch.Tensor):
    """Like a packed weight, it answers for its memory with a shape of its own."""

    @property
    def shape(self):
        return torch.Size([1 << 40])


ACCEPTED = {
    "parameter": torch.nn.Parameter,
    "subclass": lambda x: x.as_subclass(Tagged),
    "subclass with overrides": lambda x: x.as_subclass(Guarded),
    "inference": torch.inference_mode()(torch.clone),
    "copy on write": torch._lazy_clone,
    "part of a nested tensor": lambda x: torch.nested.nested_tensor([x[:1], x]).unbind()[1],
}


@pytest.mark.parametrize("kind", ACCEPTED)
@pytest.mark.parametrize("part", PARTS)
def test_what_is_plain_memory_is_read_and_written(kind, part):
    original = sample()
    x, values = ACCEPTED[kind](PARTS[part](original)), PARTS[part](X)
    np.testing.assert_array_equal(nq.fake_quantize(x, QP), rounded(values))
    np.testing.assert_array_equal(nq.fake_quantize([x, x], QP), rounded(np.stack([values] * 2)))
    np.testing.assert_array_equal(nq.QParams("int8", x, block=1).scale, values)
    with torch.no_grad():
        assert nq.fake_quantize(-values, QP, out=x) is x
    assert x.tolist() == rounded(-values).tolist()
    if kind == "copy on write":
        np.testing.assert_array_equal(original, X)


def test_lazy_conjugates_and_negations_are_resolved():
    z = torch.complex(sample(), sample()).conj()
    np.testing.assert_array_equal(nq.fake_quantize(z.imag[1:], QP), rounded(-X[1:]))
    np.testing.assert_array_equal(take("z", z)[1], X - 1j * X)
    with pytest.raises(TypeError, match="not complex64"):
        nq.quantize(z, QP)


def test_a_dual_tensor_is_read_as_data_and_not_written():
    with forward_ad.dual_level():
        x = forward_ad.make_dual(sample(), sample())
        np.testing.assert_array_equal(nq.fake_quantize(x[1:], QP), rounded(X[1:]))
        with pytest.raises(ValueError, match="out must not be a dual tensor"):
            nq.fake_quantize(X, QP, out=x)
