"""`compress`: from a float checkpoint to a compressed-tensors one, a tensor at a time."""

import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import nbquant as nq
from nbquant._base import checks
from nbquant._base.printable import one_line_errors
from nbquant.checkpoint import _gguf_request, _gpt_oss, _output, _plan, _selection, _storage
from nbquant.checkpoint._config import quantization_config
from nbquant.checkpoint._files import CONFIG_LIMITS, check_readable, read_json
from nbquant.checkpoint._floats import float_model
from nbquant.checkpoint._modules import Architecture, module_of
from nbquant.checkpoint._request import Request
from nbquant.checkpoint._schemes import GroupSize, Options
from nbquant.checkpoint._selecting import select
from nbquant.checkpoint._source import CONFIG, open_source, side_files
from nbquant.checkpoint._summary import Parts, Summary, count_in
from nbquant.checkpoint._tensor import Tensor

SHARD_SIZE = 500_000_000


@one_line_errors()
def compress(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    scheme: str | None = None,
    *,
    group_size: GroupSize = None,
    asymmetric: bool = False,
    clip_search: bool = False,
    ignore: str | Iterable[str] = (),
    layer: Mapping[str, str] | str | Iterable[str] = (),
    embeddings: str | None = None,
    activations: bool = False,
    imatrix: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    shard_size: int = SHARD_SIZE,
    force: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Summary:
    """Writes the model `source`, a folder or a Hugging Face name, compressed, to the folder `out`.

    If `out` ends in `.gguf` it is a file for llama.cpp, and `source` may be one too. The default
    `scheme` is then `"q4_k_m"`, and otherwise `"int4"`.

    The arguments are those of `nbquant compress`; `shard_size` is in bytes, and `layer` is a
    dict from patterns to schemes, or strings such as `"lm_head=int8"`. `progress(done, total)` is
    told how many values have been handled. Bad input raises `ValueError`, `TypeError` or `OSError`,
    and any failure leaves `out` as it was.

    >>> nq.checkpoint.compress("model", "model-int8", "int8").scheme
    Scheme(int8, 'symmetric', axis=0)
    """
    options = Options(group_size, asymmetric, clip_search)
    force = checks.flag("force", force)
    if not (progress is None or callable(progress)):
        raise TypeError(f"progress must be a function or None, not {progress!r}")
    if isinstance(shard_size, bool) or not (isinstance(shard_size, int) and shard_size > 0):
        raise ValueError(f"the shard size must be a positive number of bytes, not {shard_size!r}")
    if not (revision is None or isinstance(revision, str)):
        raise TypeError(f"revision must be a branch, a tag, a commit or None, not {revision!r}")
    if revision == "":
        raise ValueError("the revision is empty: give a branch, a tag or a commit")
    if _gguf_request.has_gguf_suffix(out):
        _gguf_request.refuse_options(
            group_size=group_size is not None,
            asymmetric=asymmetric,
            clip_search=clip_search,
            activations=checks.flag("activations", activations),
            shard_size=shard_size != SHARD_SIZE,
        )
        wanted = _gguf_request.GgufRequest.checked(scheme, ignore, layer, embeddings, imatrix)
        from nbquant.checkpoint._gguf.compress import compress_to_gguf

        return compress_to_gguf(source, out, wanted, revision, force, progress)
    _gguf_request.check_folder_is_meant(source, out, scheme, imatrix)
    scheme = "int4" if scheme is None else scheme
    request = Request.checked(scheme, options, ignore, layer, embeddings, activations)
    model = open_source(source, revision=revision)
    start = time.perf_counter()
    if model.folder is None:
        raise ValueError(f"{source} is a single file: give the folder with the model's {CONFIG}")
    path = model.folder / CONFIG
    tensors, config = float_model(model, read_json(path, CONFIG_LIMITS), path)
    selection = select(tensors, Architecture(config), request)
    plan = _plan.plan(selection, request, (model.folder / "modules.json").exists())
    companions = side_files(model.folder)
    for path in companions:
        check_readable(path)
    copies = {path.relative_to(model.folder): path for path in companions}
    target = Path(os.path.realpath(os.path.expanduser(out)))
    destination = _output.Destination(target, force, copies.keys())
    inputs = [model.folder / CONFIG, *model.weight_files, *companions]
    destination.check_apart_from(model.folder, inputs)
    destination.check_replaceable()

    config = _new_config(config, plan)
    for message in selection.warnings:
        warnings.warn(message, stacklevel=3)
    converter = _Converter(plan)
    with _output.staged(destination) as folder:
        queue = _with_progress(plan.tensors, progress) if progress else plan.tensors
        _output.write_weights(folder, map(converter.convert, queue), shard_size)
        bytes_after = _total_size(folder.glob("*.safetensors"))
        for copy, path in copies.items():
            _output.copy_side_file(path, folder / copy)
        # Last, so that what a killed process leaves behind cannot be loaded.
        _output.write_json(folder / CONFIG, config)
    return Summary(
        selection.scheme,
        _total_size(model.weight_files),
        bytes_after,
        time.perf_counter() - start,
        converter.snr_db,
        {t.name: plan.kept[t] for t in sorted(plan.kept, key=lambda tensor: -tensor.size)},
        {module_of(layer): storage.scheme for layer, storage in selection.layers.items()},
        converter.parts,
        plan.loads_in,
        plan.unchecked_in,
        plan.caveats,
    )


def _new_config(config: dict[str, Any], plan: _plan.Plan) -> dict[str, Any]:
    selection = plan.selection
    config = config | {"quantization_config": quantization_config(plan)}
    config.pop("transformers_weights", None)
    if selection.dtype != selection.source_dtype:
        config.update(dtype=selection.dtype, torch_dtype=selection.dtype)
        selection.warnings.append(
            f"transformers expands MX and NVFP4 only to {selection.dtype}, so the new config asks "
            f"for that instead of {selection.source_dtype}"
        )
    return config


class _Converter:
    """Makes what is stored for each tensor, and keeps the accounts."""

    def __init__(self, plan: _plan.Plan) -> None:
        self.snr_db: dict[str, float] = {}
        self.parts: Parts = {}
        self._plan, self._layers = plan, plan.selection.layers
        self._magnitudes = _SharedMagnitudes(plan.selection)

    def convert(self, tensor: Tensor) -> dict[str, np.ndarray]:
        if tensor in self._layers:
            part, arrays = str(self._layers[tensor]), self._compressed(tensor)
        else:
            part, arrays = self._plan.kept[tensor], {tensor.name: _without_nan(tensor)}
        count_in(self.parts, part, tensor, sum(array.nbytes for array in arrays.values()))
        return arrays

    def _compressed(self, layer: Tensor) -> dict[str, np.ndarray]:
        storage, module = self._layers[layer], module_of(layer)
        if storage.format == _gpt_oss.FORMAT:
            prefix, (stored, lost) = module, _gpt_oss.store_stack(layer.read(), storage.scheme)
        else:
            largest = self._magnitudes.of(layer) if storage.scheme.tensor_scale else None
            prefix, (stored, lost) = f"{module}.", _storage.store(layer.read(), storage, largest)
        if not math.isfinite(lost.signal):
            raise _bad_value(layer, ~np.isfinite(layer.read()))
        self.snr_db[module] = lost.snr_db
        arrays = {prefix + name: array for name, array in stored.items()}
        # Tying shares only the codes.
        borrowers = self._plan.borrowers.get(layer, ())
        return arrays | {f"{name}.weight_scale": stored["weight_scale"] for name in borrowers}


class _SharedMagnitudes:
    """The largest magnitude in each set of fused layers, read when it is first needed."""

    def __init__(self, selection: _selection.Selection) -> None:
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
