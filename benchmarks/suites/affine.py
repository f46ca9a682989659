"""Integer quantization beside torch, `torch.compile` and onnxruntime."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import ml_dtypes
import numba
import numpy as np

import nbquant as nq
from benchmarks.checks import but_for_ties, close, each, same
from benchmarks.compiled import compiled
from benchmarks.data import SHAPE, as_torch, normal
from benchmarks.harness import Call, Case, Check, Contest, Peer

#: These clip a hundredth of the values, so that a wrong mask would show.
_SCALE, _ZERO = 0.02, 128


def cases() -> Iterator[Case]:
    yield Case("quantize per tensor", 1.1, partial(quantize, None))
    for axis, name in enumerate(("first", "last")):
        operators = {"torch": 2.5, "onnxruntime": 2.5}
        yield Case(f"quantize per channel, {name} axis", 1, partial(quantize, axis), operators)
    yield Case("dequantize", 1.2, dequantize)
    for dtype, target in ("float32", 1.3), ("float16", 1), ("bfloat16", 1):
        yield Case(f"fake-quantize per channel, {dtype}", target, partial(fake_quantize, dtype))
    yield Case("fake-quantize with mask", 1, fake_quantize_with_mask, {"torch": 15})
    yield Case("learnable backward", 1, learnable_backward, {"torch": 10})
    yield Case("min-max", 1.5, minmax)
    yield Case("histogram observer update", 5, histogram)
    yield Case("dynamic int4 fake-quantize, groups of 128", 2, dynamic_groups)


def _qparams(axis: int | None) -> nq.QParams:
    return nq.choose_qparams(normal(), nq.Scheme("uint8", axis=axis))


def _onnxruntime(operator: str, x: np.ndarray, qp: nq.QParams) -> Call:
    import onnxruntime
    from onnx import helper, numpy_helper

    dtypes = (x.dtype, np.dtype(np.float32 if x.dtype == np.uint8 else np.uint8))
    source, result = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), SHAPE)
        for name, dtype in zip("xy", dtypes, strict=True)
    )
    constants = [
        numpy_helper.from_array(qp.scale, "scale"),
        numpy_helper.from_array(qp.zero_point.astype(np.uint8), "zero"),
    ]
    node = helper.make_node(operator, ["x", "scale", "zero"], ["y"], axis=qp.axis or 0)
    graph = helper.make_graph([node], operator, [source], [result], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = numba.config.NUMBA_NUM_THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return partial(session.run, None, {"x": x})


def _torch_quantize(qp: nq.QParams) -> Call:
    import torch

    x = as_torch(normal())
    if qp.axis is None:
        scale, zero = float(qp.scale), int(qp.zero_point)
        return partial(torch.quantize_per_tensor, x, scale, zero, torch.quint8)
    scale, zero = as_torch(qp.scale).double(), as_torch(qp.zero_point).long()
    return partial(torch.quantize_per_channel, x, scale, zero, qp.axis, torch.quint8)


def _unclamped_codes(x: Any, scale: Any, zero: Any) -> Any:
    """As in torch's operators, the faster reciprocal takes the place of a division."""
    return (x * (1 / scale)).round() + zero


def _one_step(scale: Any, x: np.ndarray) -> Any:
    """The most between neighbouring values, once both are rounded to the dtype of `x`."""
    return scale + float(ml_dtypes.finfo(x.dtype).eps) * float(np.abs(x).max())


def quantize(axis: int | None) -> Contest:
    def formula(x: Any, scale: Any, zero: Any) -> Any:
        return _unclamped_codes(x, scale, zero).clamp(0, 255).byte()

    x, qp = normal(), _qparams(axis)
    shape = (-1, 1) if axis == 0 else (-1,)
    scale, zero = (as_torch(p).float().view(shape) for p in (qp.scale, qp.zero_point))
    peers = {
        "torch": Peer(_torch_quantize(qp), but_for_ties()),
        "onnxruntime": Peer(_onnxruntime("QuantizeLinear", x, qp), same),
        "torch.compile": Peer(compiled(formula, as_torch(x), scale, zero), but_for_ties()),
    }
    return Contest(partial(nq.quantize, x, qp), peers)


def dequantize() -> Contest:
    def formula(codes: Any) -> Any:
        return (codes.float() - zero) * scale

    qp = _qparams(None)
    scale, zero = float(qp.scale), int(qp.zero_point)
    quantized = _torch_quantize(qp)()
    q = quantized.int_repr().numpy()
    peers = {
        "torch": Peer(quantized.dequantize, same),
        "onnxruntime": Peer(_onnxruntime("DequantizeLinear", q, qp), same),
        "torch.compile": Peer(compiled(formula, as_torch(q)), same),
    }
    return Contest(partial(nq.dequantize, q, qp), peers)


def fake_quantize(dtype: str) -> Contest:
    import torch

    def formula(x: Any, scale: Any, zero: Any) -> Any:
        codes = _unclamped_codes(x.float(), scale, zero).clamp(0, 255)
        return ((codes - zero) * scale).to(x.dtype)

    x, qp = normal(SHAPE, dtype), _qparams(0)
    tensor, scale, zero = map(as_torch, (x, qp.scale, qp.zero_point))
    operator = partial(torch.fake_quantize_per_channel_affine, tensor, scale, zero, 0, 0, 255)
    check = but_for_ties(_one_step(qp.scale[:, None], x))
    peers = {
        "torch": Peer(operator, check),
        "torch.compile": Peer(compiled(formula, tensor, scale[:, None], zero[:, None]), check),
    }
    return Contest(partial(nq.fake_quantize, x, qp), peers)


def fake_quantize_with_mask() -> Contest:
    import torch

    def formula(x: Any) -> Any:
        unclamped = _unclamped_codes(x, _SCALE, _ZERO)
        codes = unclamped.clamp(0, 255)
        # Inductor stores bytes ten times as fast as bools.
        return (codes - _ZERO) * _SCALE, torch.where(codes == unclamped, 1.0, 0.0).byte()

    def check_bytes(ours: Any, theirs: Any) -> None:
        check(ours, (theirs[0], theirs[1].view(torch.bool)))

    x, qp = normal(), nq.QParams("uint8", _SCALE, _ZERO)
    operator = torch.ops.aten.fake_quantize_per_tensor_affine_cachemask
    check = each(but_for_ties(_one_step(_SCALE, x)), but_for_ties())
    peers = {
        "torch": Peer(partial(operator, as_torch(x), _SCALE, _ZERO, 0, 255), check),
        "torch.compile": Peer(compiled(formula, as_torch(x)), check_bytes),
    }
    return Contest(partial(nq.fake_quantize, x, qp, return_mask=True), peers)


def learnable_backward() -> Contest:
    import torch

    def formula(dy: Any, x: Any, scale: Any, zero: Any) -> Any:
        unclamped = _unclamped_codes(x, scale, zero)
        codes = unclamped.clamp(0, 255)
        mask = codes == unclamped
        dscale = dy * (codes - zero - torch.where(mask, x * (1 / scale), 0))
        return torch.where(mask, dy, 0), dscale.sum(), torch.where(mask, 0, dy).sum() * -scale

    def ours(arithmetic: str = "divide") -> Call:
        qp = nq.QParams("uint8", _SCALE, _ZERO, arithmetic=arithmetic)
        return partial(nq.learnable_backward, dy, x, qp)

    def check_with(arithmetic: str) -> Check:
        """A moved tie changes a sum by a whole term, so the peer's own `arithmetic` is used.

        That leaves the order in which 4M float32 terms are added.
        """
        expected = ours(arithmetic)()
        check = each(same, *(close(noise=1e-5 * abs(total)) for total in expected[1:]))
        return lambda _, theirs: check(expected, theirs)

    x, dy = normal(), normal(seed=1)
    tensors = as_torch(dy), as_torch(x), torch.tensor([_SCALE]), torch.tensor([float(_ZERO)])
    operator = torch.ops.aten._fake_quantize_learnable_per_tensor_affine_backward
    peers = {
        "torch": Peer(partial(operator, *tensors, 0, 255, 1.0), check_with("reciprocal_fma")),
        "torch.compile": Peer(compiled(formula, *tensors), check_with("reciprocal")),
    }
    return Contest(ours(), peers)


def minmax() -> Contest:
    def formula(x: Any) -> Any:
        return x.amin(), x.amax()

    x = as_torch(normal())
    peers = {"torch": Peer(x.aminmax, same), "torch.compile": Peer(compiled(formula, x), same)}
    return Contest(partial(nq.minmax, normal()), peers)


def histogram() -> Contest:
    """There is no compiled peer: the work is in `histc`, for which Inductor has no kernel."""
    from torch.ao.quantization import HistogramObserver

    def check(*_: object) -> None:
        same((ours.min, ours.max), (theirs.min_val, theirs.max_val))
        same(ours.histogram, theirs.histogram.numpy().astype(ours.histogram.dtype))

    ours, theirs = nq.HistogramObserver(nq.Scheme("uint8")), HistogramObserver()
    peer = Peer(partial(theirs, as_torch(normal())), check)
    return Contest(partial(ours.update, normal()), {"torch": peer})


def dynamic_groups() -> Contest:
    import torch

    def formula(x: Any) -> Any:
        groups = x.view(-1, 128)
        scale = (groups.abs().amax(1, keepdim=True) / 7.5).clamp(min=2**-23)
        return (torch.round(groups / scale).clamp(-8, 7) * scale).view(x.shape)

    x, scheme = normal(), nq.Scheme("int4", "symmetric", block=128)
    peers = {
        "torch": Peer(partial(formula, as_torch(x)), same),
        "torch.compile": Peer(compiled(formula, as_torch(x)), same),
    }
    return Contest(partial(nq.fake_quantize_dynamic, x, scheme), peers)
