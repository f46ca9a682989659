"""Turns a tensor into the bytes of its new type."""

from collections.abc import Iterator
from typing import cast

import numpy as np

import nbquant as nq
from nbquant._base.typing import LayoutName
from nbquant.checkpoint._distortion import Distortion, distortion
from nbquant.checkpoint._gguf.plan import Choice
from nbquant.checkpoint._gguf.tensor_types import DTYPES
from nbquant.checkpoint._gguf.weighting import Weighting
from nbquant.checkpoint._measured import LayerInputs

#: Floats are converted in slabs of this many values, so temporaries stay small.
_SLAB = 1 << 20
#: The error of a matrix is measured on about this many values. All would take as long as encoding.
_SAMPLE = 1 << 16


class Encoding:
    """Iterates over the pieces to write. After that, `lost` has the error of a sample."""

    def __init__(self, choice: Choice, weighting: Weighting, inputs: LayerInputs | None) -> None:
        self._choice, self._weighting, self._inputs = choice, weighting, inputs
        self._tensor, self._type = choice.tensor, choice.type
        self.lost = Distortion()

    def __iter__(self) -> Iterator[np.ndarray]:
        values = self._tensor.read()
        return self._converted(values) if self._type in DTYPES else self._encoded(values)

    def _converted(self, values: np.ndarray) -> Iterator[np.ndarray]:
        flat = values.reshape(-1)
        for start in range(0, flat.size, _SLAB):
            slab = flat[start : start + _SLAB]
            with np.errstate(all="ignore"):
                new = slab.astype(DTYPES[self._type], copy=False)
                is_finite = np.isfinite(new)
            if not is_finite.all():
                at = start + int(is_finite.argmin())
                index = tuple(map(int, np.unravel_index(at, values.shape)))
                raise ValueError(
                    f"{self._tensor.name} holds {float(flat[at])} at index {index}, "
                    f"which is not finite in {self._type}"
                )
            if new is not slab:
                count = max(1, _SAMPLE * slab.size // flat.size)
                self.lost += distortion(slab[:count], new[:count].astype(np.float32))
            yield new

    def _encoded(self, values: np.ndarray) -> Iterator[np.ndarray]:
        layout = cast(LayoutName, self._type)
        experts = values.reshape(-1, *values.shape[-2:])
        for number, matrix in enumerate(experts):
            try:
                if self._inputs:
                    data = self._inputs.encode(matrix, layout)
                else:
                    importance = self._weighting.importance(self._choice, number, matrix)
                    data = nq.encode(matrix, layout, importance=importance)
            except ValueError as error:
                name = f"expert {number} of " * (len(experts) > 1) + self._tensor.name
                raise ValueError(f"cannot quantize {name}: {error}") from None
            step = max(1, matrix.size // _SAMPLE)
            self.lost += distortion(matrix[::step], nq.decode(data[::step].copy(), layout))
            yield data
