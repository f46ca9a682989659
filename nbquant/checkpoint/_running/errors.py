"""Keeps transformers' many kinds of errors, and its log, from reaching the user as they are."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

import torch

from nbquant._base.printable import one_line

CANNOT_RUN = "the model cannot be run"


@contextlib.contextmanager
def running() -> Iterator[None]:
    """For the model's own code. Its results are checked afterwards, so observers need not warn."""
    with as_refusal(CANNOT_RUN), quietly(), torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "InputObserver skipped")
        yield


@contextlib.contextmanager
def as_refusal(what: str) -> Iterator[None]:
    try:
        with enough_memory():
            yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{what}: {one_line(str(error) or type(error).__name__, 300)}") from error


@contextlib.contextmanager
def enough_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
            raise
        raise MemoryError(
            "a block of the model and its samples do not fit in memory: give fewer --samples"
            + ", or hide the GPU with CUDA_VISIBLE_DEVICES=" * torch.cuda.is_available()
        ) from error


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Also silences the libraries that transformers imports on its way."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(level)
