"""What `torch.fx` can tell of the way from one layer to the next.

Its graphs are only read. The model keeps its own code, so it keeps its class and its methods, and
a part that cannot be traced only loses what a graph would have told.
"""

import copy
import inspect
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import fx, nn

from nbquant.torch._models.selection import has_hooks, own_behaviour

_NORMS = nn.BatchNorm1d, nn.BatchNorm2d
#: The methods whose results, or whose success, depend on a tensor's strides.
_STRIDED = ("view", "view_as", "as_strided", "stride", "numpy", "data_ptr", "is_contiguous")
#: Those that pass no strides on.
_UNSTRIDED = ("contiguous", "size", "dim")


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
        #: The norms whose parents could not be traced.
        self.unseen_norms: list[nn.Module] = []
        self._explore(model)

    def norm_after(self, layer: nn.Module) -> nn.Module | None:
        """The batch norm that alone takes this layer's results, and takes nothing else."""
        users = [list(call.users) for call in self._calls[layer]]
        norms = {self._modules.get(own[0]) if len(own) == 1 else None for own in users}
        norm: Any = norms.pop() if len(norms) == 1 else None
        kind = nn.BatchNorm2d if isinstance(layer, nn.Conv2d) else nn.BatchNorm1d
        if not isinstance(norm, kind) or own_behaviour(norm, _NORMS) or norm.running_var is None:
            return None
        is_private = all(len(self._names[m]) == 1 and m not in self._read for m in (layer, norm))
        fits = norm.num_features == layer.weight.shape[0]  # type: ignore[index]
        return norm if is_private and fits and len(self._calls[norm]) == len(users) else None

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

    def _explore(self, module: nn.Module) -> None:
        if not any(isinstance(m, (*_NORMS, nn.Conv1d, nn.Conv2d)) for m in module.modules()):
            return
        if isinstance(module, _NORMS):
            return self.unseen_norms.append(module)
        try:
            graphs = [] if module in self._layers else list(_graphs_of(module))
        # A forward method can fail in any way on what stands for its input.
        except Exception:
            for child in module.children():
                self._explore(child)
            return
        for node in (node for graph in graphs for node in graph.nodes):
            if node.op == "call_module":
                called = self._modules[node] = module.get_submodule(node.target)
                self._calls[called].append(node)
            elif node.op == "get_attr":
                self._read.add(module.get_submodule(node.target.rpartition(".")[0]))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        is_ours = type(module).__module__.startswith("nbquant.")
        is_layer = isinstance(module, (nn.Linear, nn.Conv1d, nn.Conv2d, *_NORMS))
        return is_ours or is_layer or super().is_leaf_module(module, name)


def _graphs_of(module: nn.Module) -> Iterator[fx.Graph]:
    """One for each mode, with and without the optional arguments."""
    parameters = inspect.signature(module.forward).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    for is_training in True, False:
        for fixed in (None, defaults) if defaults else (None,):
            # Tracing runs the user's code, which may keep what it is given.
            double = copy.deepcopy(module, {id(p): p for p in module.parameters()})
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
                yield _Tracer().trace(double.train(is_training), fixed)
