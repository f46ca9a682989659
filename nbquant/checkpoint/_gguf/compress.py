"""From a float model to a GGUF file, a tensor at a time."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import gguf

from nbquant.checkpoint._floats import already_quantized
from nbquant.checkpoint._gguf import mixes, tensor_types
from nbquant.checkpoint._gguf.conversion.model import ConvertedModel, converted
from nbquant.checkpoint._gguf.encoding import Encoding
from nbquant.checkpoint._gguf.importance import Importance
from nbquant.checkpoint._gguf.metadata import Metadata, Scalar, Value
from nbquant.checkpoint._gguf.plan import Choice, choose_types
from nbquant.checkpoint._gguf.reader import GgufModel, open_gguf
from nbquant.checkpoint._gguf.sizing import GgufSizer
from nbquant.checkpoint._gguf.weighting import Weighting
from nbquant.checkpoint._gguf.writer import OutputFile
from nbquant.checkpoint._gguf_request import GgufRequest, is_gguf_file
from nbquant.checkpoint._job import InputsOf, Job, Work
from nbquant.checkpoint._source import check_has_no_revision
from nbquant.checkpoint._summary import Parts, Summary, count_in, ruin_advice
from nbquant.checkpoint._tensor import Tensor


def compress_to_gguf(job: Job, request: GgufRequest) -> Summary:
    importance = None if request.imatrix is None else Importance.read(request.imatrix)
    output = OutputFile(job.out, job.force)
    output.check([Path(job.source)] if os.path.isfile(job.source) else [])  # Before a download.
    model = _float_model(job.source, job.revision)
    start = time.perf_counter()
    output.check(model.weight_files + ([importance.path] if importance else []))
    choices, mix = choose_types(model.tensors, model.metadata, request), request.mix
    if importance:
        quantized = [c.tensor for c in choices if c.type not in tensor_types.DTYPES]
        importance.check_made_for(model.tensors, quantized)
    origins, fit = {}, None
    if job.text and isinstance(model, ConvertedModel):
        metadata, origins = _new_metadata(model.metadata, mix, None), model.origins
        sizer = job.size and GgufSizer(model, metadata, request, job.size)
        work = Work(job, model.tensors, model.folder, list(origins.values()))
        if sizer and work.calibration:
            choices, mix, fit = sizer.choose(
                work.calibration.sensitivities(sizer.wanted, work.meter)
            )
    else:
        work = Work(job, model.tensors)
    choices.sort(key=lambda choice: work.turn_of(origins.get(choice.tensor.name)))
    metadata = _new_metadata(model.metadata, mix, importance)
    weighting = Weighting(model.tensors, mix, importance)
    snr_db: dict[str, float] = {}
    calibrated = _calibrated(choices, origins)

    def contents(inputs_of: InputsOf) -> Iterator[Encoding]:
        for choice in choices:
            inputs = inputs_of(calibrated[choice].name) if choice in calibrated else None
            yield (encoding := Encoding(choice, weighting, inputs))
            if not choice.kept:
                snr_db[_module(choice)] = encoding.lost.snr_db
            work.meter.advance(choice.tensor.size)

    with work.quantizing(calibrated.values()) as inputs_of:
        output.write(metadata, [(c.tensor, c.type) for c in choices], contents(inputs_of))
    largest_first = sorted(choices, key=lambda choice: -choice.tensor.size)
    is_known = metadata.text("general.architecture") in gguf.MODEL_ARCH_NAMES.values()
    return Summary(
        mix,
        sum(path.stat().st_size for path in model.weight_files),
        output.path.stat().st_size,
        time.perf_counter() - start,
        snr_db,
        {choice.tensor.name: choice.kept for choice in largest_first if choice.kept},
        {_module(choice): choice.type for choice in choices if not choice.kept},
        _parts(choices),
        loads_in=("llama.cpp",) if is_known else (),
        calibration=work.samples,
        **(fit._asdict() if fit else {}),
        advice=(fit and fit.advice) if request.has_importance else _advice_on_ruin(choices),
    )


def _calibrated(choices: Sequence[Choice], origins: Mapping[str, Tensor]) -> dict[Choice, Tensor]:
    """The origins of the matrices that multiply something. llama.cpp prefers a stored head."""
    heads = mixes.heads_of([choice.tensor for choice in choices])
    return {
        choice: origins[name]
        for choice in choices
        if (name := choice.tensor.name) in origins
        and choice.type not in tensor_types.DTYPES
        and (name in heads or name not in mixes.EMBEDDINGS)
    }


def _advice_on_ruin(choices: Sequence[Choice]) -> str | None:
    layers = [c for c in choices if not c.kept and c.tensor.name not in mixes.EMBEDDINGS]
    narrow = [choice.tensor.size for choice in layers if choice.type == "q2_k"]
    if 4 * sum(narrow) <= sum(choice.tensor.size for choice in layers):
        return None
    return ruin_advice("q2_k", "--calibration TEXT or --imatrix FILE, or use q4_k_m")


def _float_model(source: str | os.PathLike[str], revision: str | None) -> GgufModel:
    if not is_gguf_file(source):
        return converted(source, revision)
    check_has_no_revision(source, revision)
    model = open_gguf(source)
    if quantized := model.quantized:
        raise already_quantized(quantized[0])
    if not model.metadata.text("general.architecture"):
        raise ValueError(f"{source} is not a model: it has no general.architecture")
    return model


def _new_metadata(old: Metadata, mix: str, importance: Importance | None) -> Metadata:
    file_type = gguf.LlamaFileType["ALL_F32" if mix == "f32" else f"MOSTLY_{mix.upper()}"]
    facts: dict[str, Scalar] = {
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        "general.file_type": int(file_type),
        **(importance.metadata if importance else {}),
    }
    return Metadata(old | {key: Value.of(value) for key, value in facts.items()})


def _module(choice: Choice) -> str:
    return choice.tensor.name.removesuffix(".weight")


def _parts(choices: Sequence[Choice]) -> Parts:
    parts: Parts = {}
    for choice in choices:
        part = choice.kept or choice.type + " as a fallback" * choice.is_fallback
        size = tensor_types.byte_count(choice.type, choice.tensor.shape)
        count_in(parts, part, choice.tensor, size)
    return parts
