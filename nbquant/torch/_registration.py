"""Makes a kernel an operator that has derivatives in both modes.

`torch.library.custom_op` is not enough. It has no forward mode, where it gives a derivative of
zero without a word, and `torch.func` refuses its reverse mode. A `torch.autograd.Function` around
the operator would be lost from every traced or exported graph, so the rules sit in the dispatcher,
like those of torch's own operators.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from nbquant._base.eager import eager
from nbquant._interop.frameworks import torch_library

_Result = TypeVar("_Result")
_Rule = TypeVar("_Rule", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("nbquant", "FRAGMENT")
_KERNELS: dict[Any, Callable[..., Any]] = {}
_is_watched = torch_library().is_watched


def operator(kernel: Callable[..., _Result], *tags: torch.Tag) -> Callable[..., _Result]:
    """Defines `torch.ops.nbquant.<name>` from the kernel's annotations, and returns it."""
    name = kernel.__name__
    schema = torch.library.infer_schema(kernel, mutates_args=())
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _LIBRARY.impl(name, torch.compiler.disable(kernel), "CompositeExplicitAutograd")
    op = getattr(torch.ops.nbquant, name).default
    _KERNELS[op] = kernel
    return op


def shapes_of(op: Any) -> Callable[[_Rule], _Rule]:
    """Registers the function that gives an operator's results without their values."""

    def register(rule: _Rule) -> _Rule:
        def checked(first: Any, *others: Any) -> Any:
            # One meta tensor brings a call here, and a real result would be uninitialized.
            if not first.is_meta and any(getattr(other, "is_meta", False) for other in others):
                raise ValueError(f"qparams and masks must not be on meta for x on {first.device}")
            return rule(first, *others)

        torch.library.register_fake(op, checked, lib=_LIBRARY)
        return rule

    return register


def batching_of(op: Any) -> Callable[[_Rule], _Rule]:
    """Registers `rule(op, batch_size, in_dims, *arguments)`, whose results are batched first."""

    def register(rule: _Rule) -> _Rule:
        @torch.compiler.disable
        def batched(info: Any, in_dims: tuple[int | None, ...], *arguments: Any) -> tuple[Any, Any]:
            results = rule(op, info.batch_size, in_dims, *arguments)
            return results, (0,) * len(results) if isinstance(results, tuple) else 0

        torch.library.register_vmap(op, batched, lib=_LIBRARY)
        return rule

    return register


def derivatives_of(op: Any) -> Callable[[type], type]:
    """Registers a class with the `setup_context`, `backward` and `jvp` of an autograd function.

    A gradient or a tangent that is known to be zero is None.
    """

    def register(rules: type) -> type:
        @eager
        def differentiated(*arguments: Any) -> Any:
            if not torch._C._are_functorch_transforms_active():
                if not torch.is_grad_enabled() and forward_ad._current_level < 0:
                    return _without_derivatives(op, arguments)
                return _function_of(op, rules, None).apply(*arguments)
            # The dispatcher takes the transforms one by one, and calls this for each.
            modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
            with enable_single_level_autograd_function():
                return _function_of(op, rules, modes).apply(*arguments)

        # Even if no input requires gradients: only `apply` knows whether one has a tangent.
        _LIBRARY.impl(op, differentiated, "Autograd")
        return rules

    return register


def _without_derivatives(op: Any, arguments: tuple[Any, ...]) -> Any:
    """Compiled inference comes this way, where the dispatcher would take longer than a kernel."""
    is_plain = not (_is_watched(arguments[0]) or torch._is_functional_tensor(arguments[0]))
    for each in arguments:
        if isinstance(each, torch.Tensor) and (type(each) is not torch.Tensor or each.is_meta):
            is_plain = False
    if is_plain:
        return _KERNELS[op](*arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


@functools.cache
def _function_of(op: Any, rules: Any, modes: tuple[bool, bool] | None) -> Any:
    """`apply` turns both modes off. `modes` turn them on again, for the transforms further out."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            if modes is None:
                results = op(*arguments)
            else:
                with torch.set_grad_enabled(modes[0]), forward_ad._set_fwd_grad_enabled(modes[1]):
                    results = op(*arguments)
        ctx.set_materialize_grads(False)
        rules.setup_context(ctx, arguments, results)
        return results

    functions = {"forward": forward, "backward": rules.backward, "jvp": rules.jvp}
    methods = {name: staticmethod(function) for name, function in functions.items()}
    return type(rules.__name__.lstrip("_"), (_SingleLevelFunction,), methods)
