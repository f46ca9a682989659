"""Makes the tensors of a compressed-tensors checkpoint from those of its source."""

import math

import numpy as np

import nbquant as nq
from nbquant.checkpoint import _gpt_oss, _storage
from nbquant.checkpoint._bad_values import bad_value, without_nan
from nbquant.checkpoint._job import InputsOf
from nbquant.checkpoint._measured import matrix_names
from nbquant.checkpoint._modules import module_of
from nbquant.checkpoint._plan import Plan
from nbquant.checkpoint._selection import Selection
from nbquant.checkpoint._summary import Parts, count_in
from nbquant.checkpoint._tensor import Tensor


class Converter:
    """Makes what is stored for each tensor, and keeps the accounts."""

    def __init__(self, plan: Plan, inputs_of: InputsOf) -> None:
        self.snr_db: dict[str, float] = {}
        self.parts: Parts = {}
        self._plan, self._layers, self._inputs_of = plan, plan.selection.layers, inputs_of
        self._magnitudes = _SharedMagnitudes(plan.selection)

    def convert(self, tensor: Tensor) -> dict[str, np.ndarray]:
        if tensor in self._layers:
            part, arrays = str(self._layers[tensor]), self._compressed(tensor)
        else:
            part, arrays = self._plan.kept[tensor], {tensor.name: without_nan(tensor)}
        count_in(self.parts, part, tensor, sum(array.nbytes for array in arrays.values()))
        return arrays

    def _compressed(self, layer: Tensor) -> dict[str, np.ndarray]:
        storage, module = self._layers[layer], module_of(layer)
        inputs = [self._inputs_of(name) for name in matrix_names(layer)]
        if storage.format == _gpt_oss.FORMAT:
            stored, lost = _gpt_oss.store_stack(layer.read(), storage.scheme, inputs)
            prefix = module
        else:
            largest = self._magnitudes.of(layer) if storage.scheme.tensor_scale else None
            stored, lost = _storage.store(layer.read(), storage, largest, *inputs)
            prefix = f"{module}."
        if not math.isfinite(lost.signal):
            raise bad_value(layer, ~np.isfinite(layer.read()))
        self.snr_db[module] = lost.snr_db
        arrays = {prefix + name: array for name, array in stored.items()}
        # Tying shares only the codes.
        borrowers = self._plan.borrowers.get(layer, ())
        return arrays | {f"{name}.weight_scale": stored["weight_scale"] for name in borrowers}


class _SharedMagnitudes:
    """The largest magnitude in each set of fused layers, read when it is first needed."""

    def __init__(self, selection: Selection) -> None:
        self._fused_name = selection.architecture.fused_name
        self._known: dict[str, float] = {}
        self._fused: dict[str, list[Tensor]] = {}
        for layer, storage in selection.layers.items():
            if storage.scheme.tensor_scale:
                self._fused.setdefault(self._fused_name(layer), []).append(layer)

    def of(self, layer: Tensor) -> float:
        name = self._fused_name(layer)
        if name not in self._known:
            ranges = (nq.minmax(sibling.read()) for sibling in self._fused[name])
            self._known[name] = max(float(max(-lo, hi)) for lo, hi in ranges)
        return self._known[name]
