"""Which layers of a model get which scheme, and why the others stay as they are."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from nbquant._base import checks
from nbquant._base.blocks import Shape
from nbquant._base.patterns import matches
from nbquant._base.printable import printable
from nbquant._values.scheme import Scheme, recipe_of

Model = TypeVar("Model", bound=nn.Module)
Weights: TypeAlias = Scheme | Mapping[str, Scheme | None]
Patterns: TypeAlias = str | Iterable[str]

INT8_PER_CHANNEL = Scheme("int8", "symmetric", axis=0)
_MOST_NAMES = 6
#: The share of a model's weights that may stay without a word, as no layer holds them.
_MUCH = 0.2
#: What a subclass may define, and still do just what its base does.
_HARMLESS = ("reset_parameters", "extra_repr")


class Selection:
    """`layers` has the modules of some kinds. One that is in several places has several names."""

    def __init__(
        self, model: nn.Module, kinds: tuple[type, ...], weights: Weights, ignore: Patterns
    ) -> None:
        self._kinds, self._schemes = kinds, _checked_schemes(weights)
        self._ignore = checked_patterns(ignore)
        self.names = names_in(checks.instance("model", model, nn.Module))
        self.layers = [module for module in self.names if isinstance(module, kinds)]
        self._left: dict[str, list[str]] = defaultdict(list)
        given = (*self._ignore, *(() if isinstance(weights, Scheme) else self._schemes))
        warn_of_idle_patterns(given, self.names)

    def scheme_for(self, *layers: nn.Module) -> Scheme | None:
        """That of the first pattern that names any of them."""
        names = [name for layer in layers for name in self.names[layer]]
        return next((s for key, s in self._schemes.items() if is_named(names, [key])), None)

    def is_ignored(self, module: nn.Module) -> bool:
        return is_named(self.names[module], self._ignore)

    def obstacle(self, layer: Any) -> str | None:
        """Why another module could not do all that this one does."""
        return own_behaviour(layer, self._kinds) or (
            "has not seen an input yet" if nn.parameter.is_lazy(layer.weight) else None
        )

    def check_fits(
        self, layer: nn.Module, scheme: Scheme, shape: Shape, most_bits: int = 32
    ) -> None:
        try:
            checks.integer("the bits of its format", scheme.format.bits, 1, most_bits)
            recipe_of(scheme).granularity.lengths(shape)
        except ValueError as error:
            raise ValueError(
                f"{scheme} does not fit {listed(self.names[layer][:1])}: {error}"
            ) from None

    def leave(self, layer: nn.Module, reason: str) -> None:
        self._left[reason].append(self.names[layer][0])

    def leave_other_weights(self, reason: str, usual: tuple[type, ...] = ()) -> None:
        """Names the modules of other kinds that have matrices, if those are much of the model."""
        others = [
            m for m in self.names if not isinstance(m, (*self._kinds, *usual, ParametrizationList))
        ]
        sizes = {
            m: _matrix_size(m) for m in others if not self.is_ignored(m) and self.scheme_for(m)
        }
        if sum(sizes.values()) > _MUCH * sum(map(_matrix_size, self.names)):
            for module in filter(sizes.get, sizes):
                self.leave(module, reason)

    def warn(self, function: str, finished: tuple[type, ...]) -> None:
        """Modules of the `finished` kinds have a scheme already, which no later call changes."""
        wanted = (m for m in self.names if self.scheme_for(m) and not self.is_ignored(m))
        if names := [self.names[m][0] for m in wanted if isinstance(m, finished)]:
            message = f"{function} did not change {listed(names)}: it takes float layers, and no"
            warnings.warn(f"{message} prepared or quantized ones", stacklevel=3)
        for reason, names in self._left.items():
            subject = "it" if len(names) == 1 else "each"
            message = f"{function} left {listed(names)} in floating point, as {subject} {reason}"
            warnings.warn(message, stacklevel=3)


def _matrix_size(module: nn.Module) -> int:
    own = module.parameters(recurse=False)
    return sum(p.numel() for p in own if not nn.parameter.is_lazy(p) and p.ndim > 1)


def names_in(model: nn.Module) -> dict[nn.Module, list[str]]:
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    return dict(names)


def is_named(names: Iterable[str], patterns: Iterable[str]) -> bool:
    return any(matches(f"{name}.weight", pattern) for name in names for pattern in patterns)


def warn_of_idle_patterns(patterns: Iterable[str], names: dict[nn.Module, list[str]]) -> None:
    for pattern in patterns:
        if not any(is_named(own, [pattern]) for own in names.values()):
            warnings.warn(f"the pattern {pattern!r} matches no module", stacklevel=4)


def listed(names: list[str], most: int = _MOST_NAMES) -> str:
    shown = ", ".join(printable(name) or "the model" for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def has_hooks(module: nn.Module) -> bool:
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(getattr(module, kind) for kind in kinds) or "forward" in vars(module)


def own_behaviour(module: nn.Module, kinds: tuple[type, ...]) -> str | None:
    """What sets it apart from a plain instance of one of `kinds`, if anything."""
    if nn.utils.parametrize.is_parametrized(module):
        return "has a parametrization"
    for kind in type(module).__mro__:
        if kind in kinds:
            break
        methods = (name for name, value in vars(kind).items() if hasattr(value, "__get__"))
        if any(
            name == "__call__" or (name[:2] != "__" and name not in _HARMLESS) for name in methods
        ):
            return f"has code of its own, from {kind.__name__}"
    if has_hooks(module):
        return "has hooks"
    if any(_extras(module)):
        return "has further parameters, buffers or modules"
    return None


def _extras(module: nn.Module) -> Iterator[str]:
    usual = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
    members = *module.named_parameters(), *module.named_buffers(), *module.named_children()
    return (name for name, _ in members if name not in usual)


def copy_attributes(source: nn.Module, target: nn.Module) -> None:
    """Parents read options such as `in_features` or `stride`, and set attributes of their own."""
    options = {key: value for key, value in vars(source).items() if not key.startswith("_")}
    vars(target).update(options)


def with_replacements(
    model: Model, replacements: dict[nn.Module, nn.Module], copies: dict[int, Any] | None = None
) -> Model:
    """A deep copy, which never copies the modules that it replaces. `copies` is an earlier memo."""
    memo = (copies or {}) | {id(old): new for old, new in replacements.items()}
    return without_fused_layers(deep_copy(model, memo))


def deep_copy(model: Model, memo: dict[int, Any]) -> Model:
    """Pruning leaves a module with a weight that was computed, which torch refuses to copy."""
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo)


def without_fused_layers(model: Model) -> Model:
    """torch's encoders would otherwise multiply by their children's weights, and not call them."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return model


def checked_patterns(ignore: Any) -> tuple[str, ...]:
    if not isinstance(ignore, Iterable):
        raise TypeError(f"ignore must be a pattern or several, not {type(ignore).__name__}")
    patterns = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    return tuple(checks.instance("each pattern in ignore", each, str) for each in patterns)


def _checked_schemes(weights: Any) -> dict[str, Scheme | None]:
    if isinstance(weights, Scheme):
        return {"*": weights}
    if not isinstance(weights, Mapping):
        raise TypeError(
            "weights must be a Scheme, or a dict from patterns to schemes, "
            f"not {type(weights).__name__}"
        )
    for pattern, scheme in weights.items():
        checks.instance("each key of weights", pattern, str)
        if scheme is not None:
            checks.instance(f"weights[{pattern!r}]", scheme, Scheme)
    return dict(weights)
