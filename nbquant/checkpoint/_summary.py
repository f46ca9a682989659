"""The result of `compress`."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

import nbquant as nq
from nbquant.checkpoint._tensor import Tensor

Parts: TypeAlias = dict[str, tuple[int, int, int]]


@dataclass(frozen=True)
class Summary:
    """What `compress` did.

    - `scheme`: the main scheme. `schemes` has that of each compressed module. For a GGUF file,
      they are the names of the mix and of each module's type.
    - `bytes_before`, `bytes_after`: the sizes of the weight files.
    - `seconds`: the time taken, without any download.
    - `snr_db`: the signal-to-noise ratio of each compressed module, in decibels.
    - `kept`: the name of each tensor that was left as it is, and why, the largest first.
    - `parts`: where the bytes went. For each storage, and each reason in `kept`, the number of
      tensors, of their values and of the bytes that they now take.
    - `loads_in`: the runtimes that are known to load the checkpoint.
    - `unchecked_in`: those that may, but with which its architecture was never tried.
    - `caveats`: for a runtime, why it does not load it, or what to mind when it does.
    - `calibration`: the number of samples and the tokens in each, or None without it.
    - `options`: what `size` chose, as the arguments of `nbquant compress` that choose the same.
    - `expected_kl`: the KL divergence that `size` foresaw on the calibration text, or None.
    - `advice`: what to try instead, if the scheme is likely to have ruined the model, or None.

    >>> summary = nq.checkpoint.compress("model", "model-int8", "int8")
    >>> summary.bytes_after < summary.bytes_before
    True
    """

    # With `str` for `Any`, type checkers would refuse `summary.scheme.format` for a folder too.
    scheme: nq.Scheme | Any
    bytes_before: int
    bytes_after: int
    seconds: float
    snr_db: dict[str, float]
    kept: dict[str, str]
    schemes: dict[str, nq.Scheme | Any] = field(default_factory=dict)
    parts: Parts = field(default_factory=dict)
    loads_in: tuple[str, ...] = ()
    unchecked_in: tuple[str, ...] = ()
    caveats: dict[str, str] = field(default_factory=dict)
    calibration: tuple[int, int] | None = None
    options: tuple[str, ...] = ()
    expected_kl: float | None = None
    advice: str | None = None

    @property
    def bits_per_weight(self) -> float:
        """The size of the new weight files over all values of the model, compressed or not."""
        return 8 * self.bytes_after / sum(values for _, values, _ in self.parts.values())


def count_in(parts: Parts, part: str, tensor: Tensor, stored_bytes: int) -> None:
    tensors, values, size = parts.get(part, (0, 0, 0))
    parts[part] = tensors + 1, values + tensor.size, size + stored_bytes


def ruin_advice(scheme: str, remedy: str) -> str:
    return f"Without calibration, {scheme} is likely to ruin a model: add {remedy}"
