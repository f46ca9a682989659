"""What `torch.fx` can tell of the way from one layer to the next.

Its graphs are only read. The model keeps its own code, so it keeps its class and its methods, and
a part that cannot be traced only loses what a graph would have told.
"""

import inspect
import itertools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx, nn

from nbquant.torch._models import bytecode
from nbquant.torch._models.selection import deep_copy, has_hooks, own_behaviour

_NORMS = nn.BatchNorm1d, nn.BatchNorm2d
#: The methods whose results, or whose success, depend on a tensor's strides.
_STRIDED = ("view", "view_as", "as_strided", "stride", "numpy", "data_ptr", "is_contiguous")
#: Those that pass no strides on.
_UNSTRIDED = ("contiguous", "size", "dim")
_RELUS = (nn.functional.relu, torch.relu, "relu")


class Flow:
    """`layers` and the results are modules of `model`, which is not changed."""

    def __init__(
        self, model: nn.Module, names: dict[nn.Module, list[str]], layers: Collection[nn.Module]
    ) -> None:
        self._names, self._layers = names, layers
        self._calls: dict[nn.Module, list[fx.Node]] = defaultdict(list)
        self._modules: dict[fx.Node, nn.Module] = {}
        #: The modules whose parameters or buffers some other code reads.
        self._read: set[nn.Module] = set()
        #: The nodes whose results the model keeps, as in `self.features = y`.
        self._kept: set[fx.Node] = set()
        #: The norms that may follow a layer and cannot be folded, each with the reason.
        self.missed_norms: dict[nn.Module, str] = {}
        self._model = model
        self._is_whole = self._explore(model)

    def followers(
        self, layer: Any, is_ignored: Callable[[nn.Module], bool]
    ) -> tuple[nn.Module | None, nn.Module | None]:
        """The batch norm and the max pool that the layer can take over."""
        calls, is_image = self._calls[layer], isinstance(layer, nn.Conv2d)
        norm = self._sole_user(layer, calls, nn.BatchNorm2d if is_image else nn.BatchNorm1d)
        fits = norm and norm.running_var is not None and norm.num_features == len(layer.weight)
        norm = norm if fits and not is_ignored(norm) else None
        if not (is_image and self._is_whole and self.hides_strides(layer)):
            return norm, None
        calls = [self._past_relu(call) for call in (self._calls[norm] if norm else calls)]
        pool = self._sole_user(layer, calls, nn.MaxPool2d)
        fits = pool and not (pool.ceil_mode or pool.return_indices or is_ignored(pool))
        return norm, pool if fits and all(map(self._has_one_use, (layer, pool))) else None

    def _has_one_use(self, module: nn.Module) -> bool:
        """The results before a pool are what people slice a `Sequential` or write a method for."""
        path, _, name = self._names[module][0].rpartition(".")
        return bytecode.methods_that_use(self._model.get_submodule(path), name) == 1

    def _is_only_called(self, module: nn.Module, *entries: str) -> bool:
        """By the methods of all the modules that it is within."""
        *path, name = self._names[module][0].split(".")
        owners = (self._model.get_submodule(".".join(path[:n])) for n in range(len(path) + 1))
        return all(bytecode.only_calls(owner, name, *entries) for owner in owners)

    def _sole_user(self, layer: nn.Module, calls: list[fx.Node], kind: type[nn.Module]) -> Any:
        """A plain module of that kind, which alone takes these results, and takes nothing else."""
        users = {self._modules.get(self._only_user(call)) for call in calls}
        user = users.pop() if len(users) == 1 else None
        if user is None or not isinstance(user, kind):
            return None
        # An `Identity` is to take its place, which can only be called.
        is_used = not self._is_only_called(user, "forward", "train")
        if reason := own_behaviour(user, (kind,)) or ("is used in other ways" if is_used else None):
            self.missed_norms |= {user: reason} if isinstance(user, _NORMS) else {}
            return None
        is_private = all(len(self._names[m]) == 1 and m not in self._read for m in (layer, user))
        return user if is_private and len(self._calls[user]) == len(calls) else None

    def _only_user(self, node: fx.Node) -> Any:
        return next(iter(node.users)) if len(node.users) == 1 and node not in self._kept else None

    def _past_relu(self, call: fx.Node) -> fx.Node:
        """A ReLU keeps the order of values, so it can as well come after a max pool."""
        user = self._only_user(call)
        module: Any = self._modules.get(user)
        is_module = type(module) in (nn.ReLU, nn.ReLU6) and not has_hooks(module)
        return user if is_module or (user is not None and user.target in _RELUS) else call

    def hides_strides(self, layer: nn.Module) -> bool:
        """Whether nothing can tell in which order this layer's results lie in memory."""
        waiting = [user for call in self._calls[layer] for user in call.users]
        seen = set(waiting)
        for node in waiting:
            if self._shows_strides(node):
                return False
            if self._modules.get(node) not in self._layers and node.target not in _UNSTRIDED:
                waiting += [user for user in node.users if user not in seen]
                seen.update(node.users)
        return bool(seen) and len(self._names[layer]) == 1

    def _shows_strides(self, node: fx.Node) -> bool:
        if node.op == "call_module":
            return has_hooks(self._modules[node])
        if node.op == "call_function":
            home = (getattr(node.target, "__module__", None) or "").partition(".")[0]
            is_known = home in ("torch", "_operator", "builtins")
            return not is_known or getattr(node.target, "__name__", "") in _STRIDED
        return node.op == "output" or node.target in _STRIDED

    def _explore(self, module: nn.Module, is_called_whole: bool = True) -> bool:
        """Traces it, or else its children. True if it was traced."""
        if not any(isinstance(m, (*_NORMS, nn.Conv1d, nn.Conv2d)) for m in module.modules()):
            return False
        if isinstance(module, _NORMS):
            self.missed_norms[module] = "has a parent that torch.fx cannot follow"
            return False
        tracers = _traces_of(module) if is_called_whole and module not in self._layers else []
        for tracer in tracers:
            self._kept.update(proxy.node for proxy in tracer.kept)
            for node in tracer.graph.nodes:
                self._note(module, node)
        for child in () if tracers else module.children():
            self._explore(child, self._is_only_called(child))
        return bool(tracers)

    def _note(self, root: nn.Module, node: Any) -> None:
        if node.op == "call_module":
            called = self._modules[node] = root.get_submodule(node.target)
            self._calls[called].append(node)
        elif node.op == "get_attr":
            self._read.add(root.get_submodule(node.target.rpartition(".")[0]))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, module: nn.Module, is_training: bool, fixed: dict[str, Any] | None) -> None:
        """Tracing runs the user's code, which may change anything, so that gets a double."""
        super().__init__()
        self._proxies: weakref.WeakValueDictionary[fx.Node, fx.Proxy] = (
            weakref.WeakValueDictionary()
        )
        shapes = {id(p): nn.Parameter(p.detach().to("meta"), False) for p in module.parameters()}
        double = deep_copy(module, shapes).train(is_training)
        self.trace(double, fixed)
        self.kept = list(self._proxies.values())

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return self._proxies.setdefault(node, super().proxy(node))

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        is_ours = type(module).__module__.startswith("nbquant.")
        is_layer = isinstance(module, (nn.Linear, nn.Conv1d, nn.Conv2d, *_NORMS))
        is_leaf = is_ours or is_layer or super().is_leaf_module(module, name)
        if not is_leaf and (has_hooks(module) or bytecode.hides_branches(module)):
            raise fx.proxy.TraceError(f"{name} has hooks, or may branch on an argument")
        return is_leaf


def _traces_of(module: nn.Module) -> list[_Tracer]:
    """One for each mode, with and without the optional arguments. None if any fails."""
    if bytecode.hides_branches(module):
        return []
    try:
        parameters = inspect.signature(module.forward).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        cases = itertools.product((True, False), (None, defaults) if defaults else (None,))
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
            return [_Tracer(module, *case) for case in cases]
    # A forward method can fail in any way on what stands for its input.
    except Exception:
        return []
