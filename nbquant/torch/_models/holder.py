"""The base of the modules that hold a packed weight, alone or tied."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn

from nbquant._base.checks import is_instance
from nbquant._interop.frameworks import torch_library
from nbquant._ops.choose import quantize_dynamic
from nbquant._ops.quantized import Packed, Quantized
from nbquant._values.qparams import scaling_of
from nbquant._values.scheme import Scheme
from nbquant.nn._operands import host_array
from nbquant.torch import _onnx
from nbquant.torch._functional import seed_tensor
from nbquant.torch._models import packed_ops
from nbquant.torch._models.described import Described
from nbquant.torch._models.lazy_weight import weight_from
from nbquant.torch._models.selection import copy_attributes

_DATA = "packed_weight"


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's linear layers have their weight so."""
    return is_instance(layer, "transformers.pytorch_utils", "Conv1D")


class Holder(Described):
    """The buffer `packed_weight` has the codes, scales and zero points, as kernels read them."""

    packed_weight: Tensor
    #: What tied modules share: `is_tied`; the buffer as `data`, which stays real while an exporter
    #: traces them; and as `loaded_by`, what stands for the call of `load_state_dict` that set it.
    _shared: SimpleNamespace

    def __init__(self, layer: nn.Module, weights: "Scheme | Holder", panel: int) -> None:
        """If `weights` is a module, the two share a weight."""
        super().__init__()
        copy_attributes(layer, self)
        weight: Any = layer.weight
        self._is_transposed = is_transposed(layer)
        matrix = weight.detach().T if self._is_transposed else weight.detach()
        self._shape = tuple(matrix.shape)
        if isinstance(weights, Holder):
            self._describe(weights._description, weight.dtype)
            self._shared = weights._shared
            self._shared.is_tied = True
        else:
            self._describe(packed_ops.description_of(self._shape, weights, panel), weight.dtype)
            data = _arranged(matrix, weights, self._description)
            self._shared = SimpleNamespace(data=data, is_tied=False, loaded_by=None)
        self.register_buffer(_DATA, self._shared.data)

    @property
    def weight(self) -> Tensor:
        """The values that the codes stand for. They are decoded on each use, and are read-only."""
        shape = self._shape[::-1] if self._is_transposed else self._shape
        return weight_from(self.packed_weight, self._weight_values, shape, self._dtype)

    def packed(self) -> Packed:
        """A copy of the codes and their qparams in NumPy, with a row for each output or index."""
        return self._restored(self.packed_weight)

    def _restored(self, data: Tensor) -> Packed:
        arrangement = packed_ops.arrangement_for(self._description)
        return arrangement.restored(packed_ops.data_of(data, arrangement))

    def _weight_values(self) -> Tensor:
        matrix = self._matrix()
        return matrix.T.contiguous() if self._is_transposed else matrix

    def _matrix(self) -> Tensor:
        if not _onnx.is_exporting():
            return packed_ops.values(
                self.packed_weight, self._description, self._shape[0], self._dtype
            )
        with torch_library().unobserved():
            packed = self._restored(self._shared.data)
        scaling = scaling_of(packed.qparams)
        arrays = _onnx.whole_arrays(scaling) if _onnx.has_codes_of(scaling.rule.format) else None
        if arrays is None:
            return torch.from_numpy(packed.dequantize()).to(self._dtype)
        codes = _onnx.constant_codes(packed.unpack().codes)
        return _onnx.dequantized(codes, *arrays, scaling.granularity).to(self._dtype)

    def extra_repr(self) -> str:
        form = packed_ops.arrangement_for(self._description).form
        (axis, block), format = form.granularity, form.rule.format
        return f"{format}, " + (f"axis={axis}" if block is None else f"block={block}")

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, tensor, persistent)
        if name == _DATA and type(tensor) is Tensor:
            self._shared.data = tensor

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        was_moved = self._shared.is_tied and self.packed_weight is not self._shared.data
        super()._apply(fn, recurse)
        self.packed_weight = self._shared.data if was_moved else self.packed_weight
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """A tied weight is stored once, as safetensors demands."""
        data = self.packed_weight
        others = (v for k, v in destination.items() if k.endswith(_DATA) and type(v) is Tensor)
        is_stored = self._shared.is_tied and not data.is_meta and any(map(data.is_set_to, others))
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if is_stored and not keep_vars:
            del destination[prefix + _DATA]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        *errors: list[str],
    ) -> None:
        """A tied weight is not missing if this call, known by its list, has loaded it."""
        key, shared = prefix + _DATA, self._shared
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, *errors
        )
        if key in state_dict and shared.is_tied:
            shared.loaded_by = missing_keys
        elif shared.loaded_by is missing_keys:
            self.packed_weight = shared.data
            missing_keys[:] = [missing for missing in missing_keys if missing != key]


def _arranged(matrix: Tensor, scheme: Scheme, description: str) -> Tensor:
    arrangement = packed_ops.arrangement_for(description)
    data = torch.zeros(arrangement.nbytes, dtype=torch.uint8, device=matrix.device)
    if not matrix.is_meta:
        seed = seed_tensor(scheme.rounding)
        codes, qp = quantize_dynamic(matrix, scheme, seed=None if seed is None else int(seed))
        packed = Quantized(host_array("codes", codes)[1], qp).pack()
        arrangement.write(packed_ops.data_of(data, arrangement), packed)
    return data
