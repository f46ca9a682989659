"""What the operators do under autograd, forward mode and `torch.vmap`."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from nbquant._values.scheme import scheme_from
from nbquant.torch import _ops
from nbquant.torch._registration import batching_of, derivatives_of

Gradients = tuple[Tensor | None, ...]


def masked(values: Tensor | None, mask: Tensor) -> Tensor | None:
    return None if values is None else _ops.apply_mask(values, mask)


def _mask_of(x: Tensor, *operands: Any) -> Tensor:
    constants = (a.detach() if isinstance(a, Tensor) else a for a in (x, *operands))
    return _ops.fake_quantize_with_mask(*constants)[1]


def only_first(ctx: Any, gradient: Tensor | None) -> Gradients:
    return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"a learned scale or zero point has no {what}: it has one gradient, in reverse mode. "
        "To differentiate by the input alone, call requires_grad_(False) on the module"
    )


@derivatives_of(_ops.apply_mask)
class _ApplyMask:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Gradients:
        return masked(dy, *ctx.saved_tensors), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor | None, _: None) -> Tensor | None:
        return masked(tangent, *ctx.saved_tensors)


@derivatives_of(_ops.fake_quantize_with_mask)
@derivatives_of(_ops.fake_quantize_dynamic_with_mask)
class ThroughMask:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(output[1])
        ctx.save_for_forward(output[1])

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, _: None) -> Gradients:
        return only_first(ctx, masked(dy, *ctx.saved_tensors))

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor | None, *_: Any) -> Gradients:
        return masked(tangent, *ctx.saved_tensors), None


@derivatives_of(_ops.fake_quantize_unclipped)
@derivatives_of(_ops.fake_quantize_dynamic)
class _StraightThrough:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Gradients:
        return only_first(ctx, dy)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor | None, *_: Any) -> Tensor | None:
        return None if tangent is None else tangent.clone()


@derivatives_of(_ops.quantize_gradient)
class _QuantizeGradient(_StraightThrough):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.scheme, seed = inputs
        ctx.save_for_backward(seed)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Gradients:
        if dy is not None:
            dy = _ops.fake_quantize_dynamic(dy, ctx.scheme, *ctx.saved_tensors)
        return only_first(ctx, dy)


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...]) -> None:
    *tensors, ctx.settings, seed = inputs
    ctx.save_for_backward(*tensors, seed)
    ctx.save_for_forward(*tensors, seed)


def _kept_inputs(ctx: Any) -> tuple[Any, ...]:
    *tensors, seed = ctx.saved_tensors
    return *tensors, ctx.settings, seed


@derivatives_of(_ops.fake_quantize)
class _FakeQuantize:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _keep_inputs(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Gradients:
        if dy is None:
            return only_first(ctx, None)
        _, scale, _, tensor_scale, *_ = inputs = _kept_inputs(ctx)
        if not any(ctx.needs_input_grad[1:3]):
            return only_first(ctx, masked(dy, _mask_of(*inputs)))
        dx, dscale, dzero = _ops.learnable_backward(dy, *inputs)
        if tensor_scale is not None:
            dscale = dscale * tensor_scale
        wanted_dzero = dzero.to(scale.device) if ctx.needs_input_grad[2] else None
        return dx, dscale.to(scale.device), wanted_dzero, None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor | None, *others: Tensor | None) -> Tensor | None:
        if any(other is not None for other in others):
            _refuse("derivative in forward mode")
        return masked(tangent, _mask_of(*_kept_inputs(ctx)))


@derivatives_of(_ops.learnable_backward)
class _LearnableBackward:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _keep_inputs(ctx, inputs[1:])

    @staticmethod
    def backward(ctx: Any, ddx: Tensor | None, *others: Tensor | None) -> Gradients:
        if any(other is not None for other in others):
            _refuse("second derivative")
        return only_first(ctx, masked(ddx, _mask_of(*_kept_inputs(ctx))))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> NoReturn:
        _refuse("second derivative")


@batching_of(_ops.apply_mask)
def _whole_batch(op: Any, size: int, in_dims: tuple[int | None, ...], *tensors: Tensor) -> Tensor:
    pairs = zip(tensors, in_dims, strict=True)
    return op(*(t.expand(size, *t.shape) if dim is None else t.movedim(dim, 0) for t, dim in pairs))


@batching_of(_ops.learnable_backward)
@batching_of(_ops.quantize_gradient)
def one_by_one(op: Any, size: int, in_dims: tuple[int | None, ...], *arguments: Any) -> Any:
    pairs = list(zip(arguments, in_dims, strict=True))
    results = [
        op(*(a if dim is None else a.select(dim, i) for a, dim in pairs)) for i in range(size)
    ]
    if not results:
        raise ValueError("vmap must have at least one example for these qparams")
    if isinstance(results[0], Tensor):
        return torch.stack(results)
    return tuple(torch.stack(parts) for parts in zip(*results, strict=True))


@batching_of(_ops.fake_quantize_dynamic)
@batching_of(_ops.fake_quantize_dynamic_with_mask)
def _own_scales(
    op: Any, size: int, in_dims: tuple[int | None, ...], x: Tensor, text: str, seed: Tensor | None
) -> Any:
    """Each example gets its own scales. Groups counted from the last axis do so by themselves."""
    scheme = scheme_from(text)
    axis = -1 if scheme.axis is None else scheme.axis
    in_groups = isinstance(scheme.block, int) and -x.ndim < axis < 0
    if in_groups and scheme.tensor_scale is not True and seed is None:
        return op(x.movedim(in_dims[0], 0), text, seed)  # type: ignore[arg-type]
    return one_by_one(op, size, in_dims, x, text, seed)


@batching_of(_ops.fake_quantize)
@batching_of(_ops.fake_quantize_unclipped)
@batching_of(_ops.fake_quantize_with_mask)
def _per_example(
    op: Any, size: int, in_dims: tuple[int | None, ...], x: Tensor, *operands: Any
) -> Any:
    """The axes of qparams, and the positions that noise depends on, are those of one example."""
    (x_dim, *other_dims), (scale, *_, seed) = in_dims, operands
    if x_dim is None or scale.ndim or seed is not None or other_dims != [None] * len(other_dims):
        return one_by_one(op, size, in_dims, x, *operands)
    return op(x.movedim(x_dim, 0), *operands)
