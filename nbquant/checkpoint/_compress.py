"""`compress`: from a float checkpoint to a compressed-tensors one, a tensor at a time."""

import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import nbquant as nq
from nbquant._base import checks
from nbquant._base.printable import one_line_errors
from nbquant.checkpoint import _output, _selection, _storage
from nbquant.checkpoint._files import CONFIG_LIMITS, check_readable, read_json
from nbquant.checkpoint._modules import MODELS_THAT_LOAD_PACKED, fused_name, ignore_list, module_of
from nbquant.checkpoint._schemes import PRESETS, GroupSize, Options
from nbquant.checkpoint._source import CONFIG, open_source, side_files
from nbquant.checkpoint._tensor import Tensor

SHARD_SIZE = 500_000_000


@dataclass(frozen=True)
class Summary:
    """What `compress` did.

    - `scheme`: what each layer was quantized with.
    - `bytes_before`, `bytes_after`: the sizes of the weight files.
    - `seconds`: the time taken, without any download.
    - `snr_db`: the signal-to-noise ratio of each compressed module, in decibels.
    - `kept`: the name of each tensor that was left as it is, and why.

    >>> summary = nq.checkpoint.compress("model", "model-int8", "int8")
    >>> summary.bytes_after < summary.bytes_before
    True
    """

    scheme: nq.Scheme
    bytes_before: int
    bytes_after: int
    seconds: float
    snr_db: dict[str, float]
    kept: dict[str, str]


@one_line_errors()
def compress(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    scheme: str = "int4",
    *,
    group_size: GroupSize = None,
    asymmetric: bool = False,
    clip_search: bool = False,
    ignore: str | Iterable[str] = (),
    shard_size: int = SHARD_SIZE,
    force: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Summary:
    """Writes the model `source`, a folder or a Hugging Face name, compressed, to the folder `out`.

    The arguments are those of `nbquant compress`; `shard_size` is in bytes. `progress(done, total)`
    is told how many values have been handled. Bad input raises `ValueError`, `TypeError` or
    `OSError`, and any failure leaves `out` as it was.

    >>> nq.checkpoint.compress("model", "model-int8", "int8").scheme
    Scheme(int8, 'symmetric', axis=0)
    """
    name, options = str(scheme).lower(), Options(group_size, asymmetric, clip_search)
    _selection.check_choices(name, options)
    force, patterns = checks.flag("force", force), _patterns(ignore)
    if not (progress is None or callable(progress)):
        raise TypeError(f"progress must be a function or None, not {progress!r}")
    if isinstance(shard_size, bool) or not (isinstance(shard_size, int) and shard_size > 0):
        raise ValueError(f"the shard size must be a positive number of bytes, not {shard_size!r}")
    model = open_source(source)
    start = time.perf_counter()
    if model.folder is None:
        raise ValueError(f"{source} is a single file: give the folder with the model's {CONFIG}")
    config = read_json(model.folder / CONFIG, CONFIG_LIMITS)
    _selection.check_unquantized(model.tensors, config, model.folder / CONFIG)
    selection = _selection.select(model.tensors, config, name, options, patterns)
    companions = side_files(model.folder)
    for path in companions:
        check_readable(path)
    copies = {path.relative_to(model.folder): path for path in companions}
    target = Path(os.path.realpath(os.path.expanduser(out)))
    destination = _output.Destination(target, force, copies.keys())
    inputs = [model.folder / CONFIG, *model.weight_files, *companions]
    destination.check_apart_from(model.folder, inputs)
    destination.check_replaceable()

    snr_db: dict[str, float] = {}
    config = _new_config(config, selection, name)
    with _output.staged(destination) as folder:
        tensors = _with_progress(model.tensors, progress) if progress else model.tensors
        _output.write_weights(folder, _converted(tensors, selection, snr_db), shard_size)
        bytes_after = _total_size(folder.glob("*.safetensors"))
        for copy, path in copies.items():
            _output.copy_side_file(path, folder / copy)
        # Last, so that what a killed process leaves behind cannot be loaded.
        _output.write_json(folder / CONFIG, config)
    kept = {tensor.name: reason for tensor, reason in selection.kept.items()}
    seconds = time.perf_counter() - start
    return Summary(
        selection.scheme, _total_size(model.weight_files), bytes_after, seconds, snr_db, kept
    )


def _patterns(ignore: Any) -> list[str]:
    is_many = isinstance(ignore, Iterable) and not isinstance(ignore, str)
    patterns = list(ignore) if is_many else [ignore]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"ignore must be a string or an iterable of strings, not {ignore!r}")
    return patterns


def _new_config(
    config: dict[str, Any], selection: _selection.Selection, name: str
) -> dict[str, Any]:
    ignored = ignore_list(list(selection.kept), selection.layers)
    loads_packed = config.get("model_type") in MODELS_THAT_LOAD_PACKED
    quantization = _storage.quantization_config(selection.scheme, ignored, loads_packed)
    config = config | {"quantization_config": quantization}
    if name in PRESETS and selection.dtype != "bfloat16":
        # In any other type, the model's first matrix product would fail.
        config.update(dtype="bfloat16", torch_dtype="bfloat16")
        warnings.warn(
            f"transformers expands {name} only to bfloat16, so the new config asks for that "
            f"instead of {selection.dtype}",
            stacklevel=4,
        )
    return config


def _converted(
    tensors: Iterable[Tensor], selection: _selection.Selection, snr_db: dict[str, float]
) -> Iterator[dict[str, np.ndarray]]:
    """Yields what is stored for each tensor, and records each layer's error in `snr_db`."""
    magnitudes = _SharedMagnitudes(selection.layers) if selection.scheme.tensor_scale else None
    for tensor in tensors:
        if tensor in selection.kept:
            yield {tensor.name: _without_nan(tensor)}
            continue
        largest = magnitudes.of(tensor) if magnitudes else None
        stored, lost = _storage.store(tensor.read(), selection.scheme, largest)
        if not math.isfinite(lost.signal):
            raise _bad_value(tensor, ~np.isfinite(tensor.read()))
        snr_db[module_of(tensor)] = lost.snr_db
        yield {f"{module_of(tensor)}.{name}": stored.pop(name) for name in list(stored)}


class _SharedMagnitudes:
    """The largest magnitude in each set of fused layers, read when it is first needed."""

    def __init__(self, layers: Iterable[Tensor]) -> None:
        self._known: dict[str, float] = {}
        self._fused: dict[str, list[Tensor]] = {}
        for layer in layers:
            self._fused.setdefault(fused_name(layer), []).append(layer)

    def of(self, layer: Tensor) -> float:
        name = fused_name(layer)
        if name not in self._known:
            ranges = (nq.minmax(sibling.read()) for sibling in self._fused[name])
            self._known[name] = max(float(max(-lo, hi)) for lo, hi in ranges)
        return self._known[name]


def _without_nan(tensor: Tensor) -> np.ndarray:
    """Infinities pass, since attention masks hold them."""
    array = tensor.read()
    if tensor.is_float and array.size:
        # A NaN's bits exceed those of the infinity of its sign. This needs no temporary array.
        for kind, infinity in (("i", math.inf), ("u", -math.inf)):
            bits = f"{kind}{array.itemsize}"
            if array.view(bits).max() > np.array(infinity, array.dtype).view(bits):
                raise _bad_value(tensor, np.isnan(array))
    return array


def _bad_value(tensor: Tensor, is_bad: np.ndarray) -> ValueError:
    index = tuple(map(int, np.unravel_index(is_bad.argmax(), tensor.shape)))
    value = "NaN" if np.isnan(tensor.read()[index]) else "an infinity"
    return ValueError(f"{tensor.name} holds {value} at index {index}")


def _with_progress(tensors: list[Tensor], show: Callable[[int, int], None]) -> Iterator[Tensor]:
    done, total = 0, sum(tensor.size for tensor in tensors)
    show(done, total)
    for tensor in tensors:
        yield tensor
        show(done := done + tensor.size, total)


def _total_size(files: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in files)
