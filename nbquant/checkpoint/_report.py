"""Measures what each scheme costs and loses on each tensor."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import ml_dtypes
import numpy as np

import nbquant as nq
from nbquant._base.typing import LayoutName
from nbquant.checkpoint._distortion import Distortion, distortion
from nbquant.checkpoint._schemes import PRESETS, Options, named_scheme, with_scales_as
from nbquant.checkpoint._tensor import Tensor

#: A layout that shares its name with a preset is told apart by a prefix.
_LAYOUTS = {f"gguf_{name}" if name in PRESETS else name: name for name in nq.LAYOUTS}
KNOWN_NAMES = (
    "a format (int1 to int32, uint1 to uint32, fp8, fp4, or a float such as float8_e5m2), "
    f"a preset ({', '.join(PRESETS)}) or a layout ({', '.join(_LAYOUTS)})"
)
MOST_WORST = 10


@dataclass(frozen=True)
class Measurement:
    """Those of tensors add up to that of a model."""

    values: int = 0
    #: Scales and zero points included.
    bits: int = 0
    #: To choose the scales and compute the codes.
    seconds: float = 0.0
    distortion: Distortion = field(default_factory=Distortion)
    tensors: int = 0

    def __add__(self, other: Measurement) -> Measurement:
        return Measurement(
            self.values + other.values,
            self.bits + other.bits,
            self.seconds + other.seconds,
            self.distortion + other.distortion,
            self.tensors + other.tensors,
        )

    @property
    def bits_per_value(self) -> float:
        return self.bits / self.values

    @property
    def values_per_second(self) -> float:
        return self.values / self.seconds


@dataclass(frozen=True)
class Row:
    tensor: Tensor
    #: By scheme: its measurement, or why there is none.
    outcomes: dict[str, Measurement | str]

    def snr_db(self, scheme: str) -> float:
        """NaN if the scheme skipped the tensor."""
        outcome = self.outcomes[scheme]
        return math.nan if isinstance(outcome, str) else outcome.distortion.snr_db


def measure(tensors: Sequence[Tensor], names: Sequence[str], options: Options) -> Iterator[Row]:
    """Yields a row for each tensor, with only one tensor in memory at a time."""
    codecs = {name: _codec(name, options, tensors) for name in names}
    warmed_up = set()
    for tensor in tensors:
        x = np.ascontiguousarray(tensor.read()).reshape(tensor.matrix_shape)
        if not (x.size and np.isfinite(x).all()):
            reason = "it holds NaN or an infinity" if x.size else "it is empty"
            yield Row(tensor, dict.fromkeys(names, reason))
            continue
        # A new shape may compile a kernel, which is no part of its speed.
        runs = 1 if (x.dtype, x.shape) in warmed_up else 3
        yield Row(tensor, {name: _outcome(codec, x, runs) for name, codec in codecs.items()})
        warmed_up.add((x.dtype, x.shape))


def totals(rows: Sequence[Row]) -> dict[str, Measurement]:
    """For each scheme, the sum over the tensors that it could hold."""
    sums: dict[str, Measurement] = {}
    for row in rows:
        for name, outcome in row.outcomes.items():
            if isinstance(outcome, Measurement):
                sums[name] = sums.get(name, Measurement()) + outcome
    return {name: sums[name] for name in rows[0].outcomes if name in sums}


def coverage(total: Measurement, rows: Sequence[Row]) -> str:
    """Says how many tensors a total is over, if it is not over all."""
    return f"{total.tensors} of {len(rows)} tensors" if total.tensors < len(rows) else ""


def layers_among(rows: Sequence[Row]) -> list[Row]:
    """Biases and norms are never quantized in practice, and would hide the layers."""
    return [row for row in rows if len(row.tensor.shape) > 1] or list(rows)


def median_snr_db(layers: Sequence[Row], scheme: str) -> float:
    """Over the layers that lose something. NaN if none does."""
    lossy = [snr for row in layers if math.isfinite(snr := row.snr_db(scheme))]
    return statistics.median(lossy) if lossy else math.nan


def worst_layers(layers: Sequence[Row]) -> list[tuple[Row, str]]:
    """Those that fall furthest below a scheme's median SNR, worst first, each with that scheme.

    By SNR alone, the coarsest scheme would choose them all. A layer that loses nothing is left out.
    """
    medians = {scheme: median_snr_db(layers, scheme) for scheme in layers[0].outcomes}
    gaps = [
        (snr - median, index, scheme)
        for index, row in enumerate(layers)
        for scheme, median in medians.items()
        if math.isfinite(snr := row.snr_db(scheme))
    ]
    worst: dict[int, str] = {}
    for _, index, scheme in sorted(gaps):
        worst.setdefault(index, scheme)
    return [(layers[index], scheme) for index, scheme in worst.items()][:MOST_WORST]


def why_unmeasured(tensor: Tensor) -> str:
    return f"it is not a float tensor ({tensor.dtype})"


def sample_tensors() -> list[Tensor]:
    """Seeded stand-ins for what networks hold."""
    rng, shape = np.random.default_rng(0), (1024, 2048)
    outlier_channels = np.where(rng.random(shape[1]) < 0.005, 0.3, 0.01)
    arrays = {
        "normal weights": 0.02 * rng.standard_normal(shape),
        "heavy-tailed weights": 0.02 * rng.standard_t(4, shape),
        "activations with outlier channels": rng.standard_normal(shape) * outlier_channels,
    }
    return [Tensor(name, "float32", shape, x.astype("f4").copy) for name, x in arrays.items()]


class _Codec(Protocol):
    def encode(self, x: np.ndarray) -> Any: ...

    def decode(self, encoded: Any, x: np.ndarray) -> np.ndarray: ...

    def bits(self, encoded: Any) -> int: ...


class _SchemeCodec:
    def __init__(self, scheme: nq.Scheme, dtypes: set[str]) -> None:
        self._scheme = scheme
        self._by_dtype = {np.dtype(dtype): with_scales_as(dtype, scheme) for dtype in dtypes}

    def encode(self, x: np.ndarray) -> nq.Quantized:
        return nq.quantize_dynamic(x, self._by_dtype[x.dtype])

    def decode(self, encoded: nq.Quantized, x: np.ndarray) -> np.ndarray:
        return nq.dequantize(*encoded, "float64" if x.dtype == np.float64 else "float32")

    def bits(self, encoded: nq.Quantized) -> int:
        (codes, qp), scheme = encoded, self._scheme
        per_block = ml_dtypes.finfo(np.dtype(qp.scale_format)).bits
        per_block += scheme.format.bits * (scheme.mapping == "affine")
        per_tensor = 32 * (scheme.tensor_scale is True)
        return codes.size * scheme.format.bits + math.prod(qp.scale.shape) * per_block + per_tensor


@dataclass(frozen=True)
class _LayoutCodec:
    layout: LayoutName

    def encode(self, x: np.ndarray) -> np.ndarray:
        return nq.encode(x, self.layout)

    def decode(self, encoded: np.ndarray, x: np.ndarray) -> np.ndarray:
        return nq.decode(encoded, self.layout, x.shape[1])

    def bits(self, encoded: np.ndarray) -> int:
        return 8 * encoded.size


def _codec(name: str, options: Options, tensors: Sequence[Tensor]) -> _Codec:
    if name in _LAYOUTS:
        return _LayoutCodec(_LAYOUTS[name])
    scheme = named_scheme(name, options, tensors)
    if scheme is None:
        raise ValueError(f"a scheme must be {KNOWN_NAMES}, not {name!r}")
    return _SchemeCodec(scheme, {tensor.dtype for tensor in tensors})


def _outcome(codec: _Codec, x: np.ndarray, runs: int) -> Measurement | str:
    seconds = math.inf
    for _ in range(runs):
        start = time.perf_counter()
        try:
            encoded = codec.encode(x)
        except ValueError as refusal:
            return str(refusal)
        seconds = min(seconds, time.perf_counter() - start)
    lost = distortion(x, codec.decode(encoded, x))
    return Measurement(x.size, codec.bits(encoded), seconds, lost, tensors=1)
