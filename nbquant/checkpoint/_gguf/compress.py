"""From a float model to a GGUF file, a tensor at a time."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import gguf

from nbquant.checkpoint._floats import already_quantized
from nbquant.checkpoint._gguf import tensor_types
from nbquant.checkpoint._gguf.conversion.model import converted
from nbquant.checkpoint._gguf.encoding import Encoding
from nbquant.checkpoint._gguf.importance import Importance
from nbquant.checkpoint._gguf.metadata import Metadata, Scalar, Value
from nbquant.checkpoint._gguf.plan import Choice, choose_types
from nbquant.checkpoint._gguf.reader import GgufModel, open_gguf
from nbquant.checkpoint._gguf.weighting import Weighting
from nbquant.checkpoint._gguf.writer import OutputFile
from nbquant.checkpoint._gguf_request import GgufRequest, is_gguf_file
from nbquant.checkpoint._source import check_has_no_revision
from nbquant.checkpoint._summary import Parts, Summary, count_in


def compress_to_gguf(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    request: GgufRequest,
    revision: str | None,
    force: bool,
    progress: Callable[[int, int], None] | None,
) -> Summary:
    importance = None if request.imatrix is None else Importance.read(request.imatrix)
    output = OutputFile(Path(os.path.realpath(os.path.expanduser(out))), force)
    output.check([Path(source)] if os.path.isfile(source) else [])  # Before a long download.
    model = _float_model(source, revision)
    start = time.perf_counter()
    output.check(model.weight_files + ([importance.path] if importance else []))
    choices = choose_types(model.tensors, model.metadata, request)
    if importance:
        quantized = [c.tensor for c in choices if c.type not in tensor_types.DTYPES]
        importance.check_made_for(model.tensors, quantized)
    weighting = Weighting(model.tensors, request.mix, importance)
    snr_db: dict[str, float] = {}

    def contents() -> Iterator[Encoding]:
        done, total = 0, sum(tensor.size for tensor in model.tensors)
        show = progress or (lambda done, total: None)
        show(done, total)
        for choice in choices:
            yield (encoding := Encoding(choice, weighting))
            if not choice.kept:
                snr_db[_module(choice)] = encoding.lost.snr_db
            show(done := done + choice.tensor.size, total)

    metadata = _new_metadata(model.metadata, request.mix, importance)
    output.write(metadata, [(choice.tensor, choice.type) for choice in choices], contents())
    largest_first = sorted(choices, key=lambda choice: -choice.tensor.size)
    is_known = metadata.text("general.architecture") in gguf.MODEL_ARCH_NAMES.values()
    return Summary(
        request.mix,
        sum(path.stat().st_size for path in model.weight_files),
        output.path.stat().st_size,
        time.perf_counter() - start,
        snr_db,
        {choice.tensor.name: choice.kept for choice in largest_first if choice.kept},
        {_module(choice): choice.type for choice in choices if not choice.kept},
        _parts(choices),
        loads_in=("llama.cpp",) if is_known else (),
    )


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
