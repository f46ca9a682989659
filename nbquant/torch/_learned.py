"""`LearnableFakeQuantize`: qparams that are trained by gradient descent."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.modules.lazy import LazyModuleMixin

from nbquant._arithmetic.scales import middle, zero_point_dtype
from nbquant._backend.device import not_capturable
from nbquant._base import checks
from nbquant._base.dtypes import E8M0, FLOAT32
from nbquant._base.eager import eager
from nbquant._ops.choose import choose_qparams, minmax
from nbquant._values.descriptions import settings_text
from nbquant._values.qparams import QParams, qparams_from, scaling_of
from nbquant._values.scaling import Scales
from nbquant._values.scheme import Scheme, recipe_of
from nbquant.torch import _onnx, _ops
from nbquant.torch._functional import (
    check_input,
    device_of,
    fake_quantize,
    operands_of,
    seed_tensor,
    without_cast,
)


class LearnableFakeQuantize(LazyModuleMixin, nn.Module):
    """Learned step size quantization (LSQ; Esser et al., 2020).

    The parameters `scale` and, unless the mapping is symmetric, `zero_point` start from what
    `scheme` chooses for the first input that has a finite value other than zero. Inputs before it
    pass unchanged. The parameters stay float32, and are applied as the nearest values that the
    scheme allows, which `qparams` returns. Their gradients are multiplied by `grad_factor`: by
    default `1 / sqrt(values per scale * largest code)`.

    Raises `TypeError` unless `scheme` is a `Scheme`, and `ValueError` unless the factor is finite.

    >>> import torch
    >>> module = nq.torch.LearnableFakeQuantize(nq.Scheme("int8"))
    >>> module(torch.tensor([0.0, 1.2, 127.5])).tolist()
    [0.0, 1.0, 127.5]
    >>> [name for name, _ in module.named_parameters()]
    ['scale', 'zero_point']
    """

    tensor_scale: Tensor | None

    def __init__(self, scheme: Scheme, *, grad_factor: float | None = None) -> None:
        super().__init__()
        self._scheme, recipe = scheme, recipe_of(scheme)
        self.grad_factor = (
            None if grad_factor is None else checks.finite("grad_factor", grad_factor)
        )
        self.scale = _unset_parameter()
        symmetric, two_level = scheme.mapping == "symmetric", scheme.tensor_scale is not False
        self.zero_point = None if symmetric else _unset_parameter()
        self.register_buffer(
            "tensor_scale", torch.ones((), dtype=torch.float32) if two_level else None
        )
        # Plain values, which `torch.compile` can read.
        self._settings = settings_text(recipe.rule, recipe.granularity)
        format = recipe.rule.format
        self._codes = format.min, format.max
        self._middle = middle(format)
        whole = not (symmetric and self._middle % 1)
        self._zero_dtype = getattr(torch, zero_point_dtype(format).name if whole else "float32")
        self._scale_limits = recipe.smallest_scale, recipe.largest_scale
        self._powers_of_two = recipe.scale_format == E8M0
        exact = self._powers_of_two or recipe.scale_format == FLOAT32
        self._to_scale_format = None if exact else QParams(scheme.scale_format, 1.0)

    @property
    def scheme(self) -> Scheme:
        return self._scheme

    def initialize_parameters(self, x: Tensor) -> None:
        """Called by torch before each `forward`, until the parameters have started."""
        check_input(x)
        # `torch.compile` tries a tensor without values first.
        has_values = x.numel() and not (isinstance(x, FakeTensor) or x.is_meta)
        if not (self.has_uninitialized_params() and has_values):
            return
        if device_of(x).graph():
            raise not_capturable("the start of learned qparams", "call the module once beforehand")
        scheme, x = self._scheme, x.detach()
        lo, hi = minmax(x, scheme.axis, scheme.block)
        has_range = (lo < 0) | (hi > 0)
        if not has_range.any():
            return
        if self._powers_of_two and scheme.mapping == "symmetric":
            # An MX block with such a value would get a NaN scale, which no gradient mends.
            x = x.nan_to_num(0, 0, 0)
        scale, zero_point, tensor_scale, _ = operands_of(choose_qparams(x, scheme))
        # A block without a range starts like the widest one, with zero still on a code.
        widest = scale.where(has_range, 0).argmax()
        scale = scale.where(has_range, scale.take(widest))
        if zero_point is not None:
            zero_point = zero_point.where(has_range, zero_point.take(widest).round())
        # Parameters that were made in inference mode could never be trained.
        with torch.inference_mode(False), torch.no_grad():
            for parameter, start in (self.scale, scale), (self.zero_point, zero_point):
                if parameter is not None:
                    parameter.materialize(scale.shape, x.device)
                    parameter.copy_(start)
            if tensor_scale is not None:
                self.tensor_scale = tensor_scale.clone()

    @torch.compiler.disable
    def _infer_parameters(self, module: Any, args: Any, kwargs: Any = None) -> None:
        # Unlike torch's hook, this one stays until an input has started the parameters.
        module.initialize_parameters(*args, **(kwargs or {}))
        if not module.has_uninitialized_params():
            super()._infer_parameters(module, args, kwargs)

    def forward(self, x: Tensor) -> Tensor:
        check_input(x)
        if isinstance(self.scale, nn.UninitializedParameter):
            return x
        if _onnx.is_exporting():
            return self._for_onnx(x)
        factor = self.grad_factor
        if factor is None:
            terms = x.numel() / max(self.scale.numel(), 1) * self._codes[1]
            factor = max(terms, 1.0) ** -0.5
        scale, zero_point = self._usable_scale(), self._usable_zero_point()
        scale = _straight_through(self.scale, scale, factor)
        if self.zero_point is not None:
            zero_point = _straight_through(self.zero_point, zero_point, factor)
        seed = seed_tensor(self._scheme.rounding)
        return _ops.fake_quantize(x, scale, zero_point, self.tensor_scale, self._settings, seed)

    @eager
    @torch.compiler.disable
    def qparams(self) -> QParams:
        """The qparams that `forward` applies now. Further training does not change them."""
        if self.has_uninitialized_params():
            raise ValueError(
                "the module must see data first: its qparams start from the first input "
                "with a finite value other than zero"
            )
        if device_of(self.scale).graph():
            raise not_capturable("the check of learned qparams", "get them outside the capture")
        for name, parameter in self.named_parameters():
            if not parameter.isfinite().all():
                raise ValueError(f"{name} must be finite: training has diverged")
        zero_point = self._usable_zero_point()
        if zero_point is not None and self._scheme.mapping != "float":
            zero_point = zero_point.to(self._zero_dtype)
        arrays = self._usable_scale(), zero_point, self.tensor_scale
        shared = scaling_of(_ops.as_qparams(*arrays, self._settings))
        # A CUDA graph can only keep alive the memory that nbquant allocated.
        scales = Scales(*(a if a is None else shared.home.clone(a) for a in shared.scales))
        return qparams_from(recipe_of(self._scheme).scaling(shared.home, scales))

    def extra_repr(self) -> str:
        return repr(self._scheme)

    def _for_onnx(self, x: Tensor) -> Tensor:
        recipe, scale = recipe_of(self._scheme), self._usable_scale()
        if self._scheme.mapping == "float" or self._zero_dtype.is_floating_point:
            _onnx.refuse_float_zeros()
        scale = scale if self.tensor_scale is None else scale * self.tensor_scale
        return _onnx.round_trip(
            x, scale, self._usable_zero_point(), recipe.rule, recipe.granularity
        )

    def _usable_scale(self) -> Tensor:
        scale = self.scale.detach().clamp(*self._scale_limits)
        if self._powers_of_two:
            return ((scale.view(torch.int32) + (1 << 22)) & -(1 << 23)).view(torch.float32)
        return (
            scale if self._to_scale_format is None else fake_quantize(scale, self._to_scale_format)
        )

    def _usable_zero_point(self) -> Any:
        if self.zero_point is None:
            if self._middle == 0:
                return None
            return torch.full_like(self.scale, self._middle, dtype=self._zero_dtype)
        zero_point = self.zero_point.detach()
        return (
            zero_point.clone()
            if self._scheme.mapping == "float"
            else zero_point.round().clamp(*self._codes)
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(without_cast(fn), recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # Neither `torch.load` nor safetensors takes an uninitialized parameter.
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.has_uninitialized_params():
            destination.update(
                {prefix + name: torch.empty(0) for name, _ in self.named_parameters()}
            )

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        *errors: list[str],
    ) -> None:
        keys = {prefix + name for name, _ in self.named_parameters()}
        empty = {key for key in keys & state_dict.keys() if not state_dict[key].numel()}
        skipped = empty if self.has_uninitialized_params() else set()
        rest = {key: value for key, value in state_dict.items() if key not in skipped}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, *errors)
        missing_keys[:] = [key for key in missing_keys if key not in skipped]


def _unset_parameter() -> nn.UninitializedParameter:
    return nn.UninitializedParameter(dtype=torch.float32)  # type: ignore[call-arg]


def _straight_through(parameter: Tensor, value: Tensor, factor: float) -> Tensor:
    """Exactly `value`, whose gradient goes to `parameter`, times `factor`."""
    return value + (parameter - parameter.detach()) * factor
