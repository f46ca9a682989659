"""`evaluate`: how far quantized models are from their source, on a text."""

import math
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from nbquant._base.printable import one_line, one_line_errors
from nbquant.checkpoint._scores import Evaluation, Score
from nbquant.checkpoint._source import check_revision
from nbquant.checkpoint._text import Text

SAMPLES = 16


@one_line_errors()
def evaluate(
    source: str | os.PathLike[str],
    *quantized: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    text: str | os.PathLike[str],
    samples: int | None = None,
    sample_length: int | None = None,
    revision: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Scores quantized models against `source`, a folder or a Hugging Face name, on a text file.

    Each of `quantized` is a checkpoint's folder or name, a `.gguf` file, or a list of these. Its
    weights are decoded and run in float32, a block at a time. Needs the `calibration` extra.

    The options are those of `nbquant evaluate`: by default up to 16 samples of 512 tokens, and
    `revision` is the source's. `progress(done, total)` is told how many steps have been made. Bad
    input, such as another model's file, raises `ValueError`, `TypeError` or `OSError`.

    >>> _ = nq.checkpoint.compress("model", "int8", "int8"), nq.checkpoint.compress("model", "int4")
    >>> int8, int4 = nq.checkpoint.evaluate("model", "int8", "int4", text="text.txt").quantized
    >>> int8.kl < int4.kl and int8.bytes > int4.bytes
    True
    """
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a path or a Hugging Face name, not {source!r}")
    paths = _paths(quantized)
    check_revision(revision)
    if not (progress is None or callable(progress)):
        raise TypeError(f"progress must be a function or None, not {progress!r}")
    wanted = Text.checked("text", text, samples, sample_length)
    from nbquant.checkpoint._comparing.comparison import Comparison

    comparison = Comparison(source, paths, revision, wanted, SAMPLES)
    for model in comparison.models:
        if model.not_simulated:
            warnings.warn(
                f"{one_line(model.name)} is scored on its weights alone: a runtime also quantizes "
                f"its {' and '.join(model.not_simulated)}, and loses more",
                stacklevel=3,
            )
    scores = [
        Score(
            model.name,
            model.bytes,
            8 * model.bytes / comparison.values,
            not_simulated=model.not_simulated,
            **tokens.figures(),
        )
        for model, tokens in comparison.run(progress or (lambda done, total: None))
    ]
    for score in scores:
        if math.isnan(score.kl):
            warnings.warn(f"the outputs of {one_line(score.name)} are not finite", stacklevel=3)
    return Evaluation(scores[0], tuple(scores[1:]), *comparison.samples.shape)


def _paths(arguments: Iterable[Any]) -> list[str | os.PathLike[str]]:
    paths: list[Any] = []
    for argument in arguments:
        is_list = isinstance(argument, Iterable) and not isinstance(argument, str | bytes)
        paths += argument if is_list else [argument]
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"a quantized model must be a path or a name, not {path!r}")
    if not paths:
        raise ValueError("give at least one quantized model after the source")
    return paths
