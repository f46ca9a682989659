"""From a float checkpoint to a compressed-tensors one, a tensor at a time."""

import functools
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nbquant.checkpoint import _output
from nbquant.checkpoint._advice import advice_on_ruin
from nbquant.checkpoint._config import quantization_config
from nbquant.checkpoint._converter import Converter
from nbquant.checkpoint._files import CONFIG_LIMITS, check_readable, read_json
from nbquant.checkpoint._floats import float_model
from nbquant.checkpoint._job import Job, Work
from nbquant.checkpoint._modules import Architecture, module_of
from nbquant.checkpoint._plan import Plan, plan
from nbquant.checkpoint._request import Request
from nbquant.checkpoint._selecting import select
from nbquant.checkpoint._sizing.folder import FolderSizer
from nbquant.checkpoint._source import CONFIG, Model, open_source, side_files
from nbquant.checkpoint._summary import Summary
from nbquant.checkpoint._tensor import Tensor


def compress_to_folder(job: Job, request: Request, shard_size: int) -> Summary:
    model = open_source(job.source, revision=job.revision)
    start = time.perf_counter()
    if model.folder is None:
        raise ValueError(
            f"{job.source} is a single file: give the folder with the model's {CONFIG}"
        )
    path = model.folder / CONFIG
    tensors, config = float_model(model, read_json(path, CONFIG_LIMITS), path)
    has_sentence_modules = (model.folder / "modules.json").exists()
    plan_for = functools.partial(_plan_for, tensors, Architecture(config), has_sentence_modules)
    chosen = plan_for(request)
    sizer = job.size and FolderSizer(plan_for, request, job.size, shard_size)
    copies, destination = _checked_destination(job, model, model.folder)
    work = Work(job, tensors, model.folder, tensors)
    fit = None
    if sizer and work.calibration:
        chosen, fit = sizer.choose(work.calibration.sensitivities(sizer.wanted, work.meter))

    selection, config = chosen.selection, _new_config(config, chosen)
    for message in selection.warnings:
        warnings.warn(message, stacklevel=4)
    with _output.staged(destination) as folder, work.quantizing(selection.layers) as inputs_of:
        converter = Converter(chosen, inputs_of)

        def modules() -> Iterator[dict[str, np.ndarray]]:
            for tensor in sorted(chosen.tensors, key=work.turn_of):
                yield converter.convert(tensor)
                work.meter.advance(tensor.size)

        _output.write_weights(folder, modules(), shard_size)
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
        {t.name: chosen.kept[t] for t in sorted(chosen.kept, key=lambda tensor: -tensor.size)},
        {module_of(layer): storage.scheme for layer, storage in selection.layers.items()},
        converter.parts,
        chosen.loads_in,
        chosen.unchecked_in,
        chosen.caveats,
        work.samples,
        **(fit._asdict() if fit else {}),
        advice=(fit and fit.advice) if work.calibration else advice_on_ruin(selection),
    )


def _plan_for(
    tensors: list[Tensor], architecture: Architecture, has_sentence_modules: bool, request: Request
) -> Plan:
    return plan(select(tensors, architecture, request), request, has_sentence_modules)


def _checked_destination(
    job: Job, model: Model, folder: Path
) -> tuple[dict[Path, Path], _output.Destination]:
    """Also the side files, by their places in the new checkpoint."""
    companions = side_files(folder)
    for path in companions:
        check_readable(path)
    copies = {path.relative_to(folder): path for path in companions}
    destination = _output.Destination(job.out, job.force, copies.keys())
    destination.check_apart_from(folder, [folder / CONFIG, *model.weight_files, *companions])
    if job.text and job.text.path.resolve().is_relative_to(job.out):
        raise ValueError(f"the output {job.out} holds the calibration text: choose another folder")
    destination.check_replaceable()
    return copies, destination


def _new_config(config: dict[str, Any], chosen: Plan) -> dict[str, Any]:
    selection = chosen.selection
    config = config | {"quantization_config": quantization_config(chosen)}
    config.pop("transformers_weights", None)
    if selection.dtype != selection.source_dtype:
        config.update(dtype=selection.dtype, torch_dtype=selection.dtype)
        selection.warnings.append(
            f"transformers expands MX and NVFP4 only to {selection.dtype}, so the new config asks "
            f"for that instead of {selection.source_dtype}"
        )
    return config


def _total_size(files: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in files)
