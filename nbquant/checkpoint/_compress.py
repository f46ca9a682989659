"""`compress`: checks its options, and hands them to the writer of a folder or of a GGUF file."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from nbquant._base import checks
from nbquant._base.printable import one_line_errors
from nbquant.checkpoint import _gguf_request
from nbquant.checkpoint._job import Job
from nbquant.checkpoint._request import Request
from nbquant.checkpoint._schemes import GroupSize, Options
from nbquant.checkpoint._summary import Summary
from nbquant.checkpoint._to_folder import compress_to_folder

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
    calibration: str | os.PathLike[str] | None = None,
    samples: int | None = None,
    sample_length: int | None = None,
    size: int | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    shard_size: int = SHARD_SIZE,
    force: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Summary:
    """Writes the model `source`, a folder or a Hugging Face name, compressed, to the folder `out`.

    If `out` ends in `.gguf` it is a file for llama.cpp, and `source` may be one too. The default
    `scheme` is then `"q4_k_m"`, and otherwise `"int4"`.

    `calibration` is a text file to run a causal language model on, so that each layer is quantized
    for its inputs. It needs the `calibration` extra. `size` then chooses the schemes.

    The arguments are those of `nbquant compress`; `size` and `shard_size` are in bytes, and `layer`
    is a dict from patterns to schemes, or strings such as `"lm_head=int8"`. `progress(done, total)`
    is told how many values have been handled, with any calibration counted as more of them. Bad
    input raises `ValueError`, `TypeError` or `OSError`, and any failure leaves `out` as it was.

    >>> nq.checkpoint.compress("model", "model-int8", "int8").scheme
    Scheme(int8, 'symmetric', axis=0)
    """
    options = Options(group_size, asymmetric, clip_search)
    if isinstance(shard_size, bool) or not (isinstance(shard_size, int) and shard_size > 0):
        raise ValueError(f"the shard size must be a positive number of bytes, not {shard_size!r}")
    if size is not None and scheme is not None:
        raise ValueError("--size chooses the schemes: leave out --scheme, or fix some with --layer")
    text = calibration, samples, sample_length
    job = Job.checked(source, out, revision, force, progress, text, size)
    if not _gguf_request.has_gguf_suffix(out):
        _gguf_request.check_folder_is_meant(source, out, scheme, imatrix)
        scheme = "int4" if scheme is None else scheme
        request = Request.checked(scheme, options, ignore, layer, embeddings, activations)
        if size is not None and request.activations:
            raise ValueError("--size weighs only the errors of weights: leave out --activations")
        return compress_to_folder(job, replace(request, is_sized=size is not None), shard_size)
    _gguf_request.refuse_options(
        group_size=group_size is not None,
        asymmetric=asymmetric,
        clip_search=clip_search,
        activations=checks.flag("activations", activations),
        shard_size=shard_size != SHARD_SIZE,
    )
    if job.text:
        _gguf_request.check_can_be_calibrated(source, imatrix)
    wanted = _gguf_request.GgufRequest.checked(
        scheme, ignore, layer, embeddings, imatrix, is_calibrated=job.text is not None
    )
    from nbquant.checkpoint._gguf.compress import compress_to_gguf

    return compress_to_gguf(job, wanted)
