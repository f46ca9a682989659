"""The options of `compress` that both kinds of output have, and the work that they call for."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from nbquant._base import checks
from nbquant.checkpoint._measured import LayerInputs, matrix_names
from nbquant.checkpoint._meter import Meter, Progress, checked_progress
from nbquant.checkpoint._source import check_revision
from nbquant.checkpoint._tensor import Tensor
from nbquant.checkpoint._text import Text

if TYPE_CHECKING:
    from nbquant.checkpoint._running.calibration import Calibration

#: From the name of one of the source's matrices. None without calibration.
InputsOf: TypeAlias = Callable[[str], LayerInputs | None]


@dataclass(frozen=True)
class Job:
    source: str | os.PathLike[str]
    #: Resolved.
    out: Path
    revision: str | None
    force: bool
    progress: Progress
    text: Text | None
    size: int | None

    @classmethod
    def checked(
        cls,
        source: Any,
        out: Any,
        revision: Any,
        force: Any,
        progress: Any,
        calibration: tuple[Any, Any, Any],
        size: Any,
    ) -> Job:
        """`calibration` is the text, the number of samples and their length."""
        force, progress = checks.flag("force", force), checked_progress(progress)
        check_revision(revision)
        size = None if size is None else checks.integer("size", size, 1)
        text = None
        if calibration[0] is None:
            needy = {"--size": size, "--samples": calibration[1], "--sample-length": calibration[2]}
            for option in (option for option, value in needy.items() if value is not None):
                raise ValueError(f"{option} needs a text to run the model on: give --calibration")
        else:
            text = Text.checked("calibration", *calibration)
            import nbquant.checkpoint._running  # noqa: F401  Before a long download.
        out = Path(os.path.realpath(os.path.expanduser(out)))
        return cls(source, out, revision, force, progress, text, size)


class Work:
    """Any calibration of a job, and its progress. It refuses a model or text that will not do."""

    def __init__(
        self,
        job: Job,
        written: Sequence[Tensor],
        folder: Path | None = None,
        floats: Sequence[Tensor] = (),
    ) -> None:
        """Calibration needs the source's `folder`, and its tensors as `floats`."""
        self.calibration: Calibration | None = None
        total = sum(tensor.size for tensor in written)
        if job.text and folder:
            from nbquant.checkpoint._running import calibration

            self.calibration = calibration.Calibration(folder, floats, job.text)
            total += self.calibration.work(with_sensitivities=job.size is not None)
        self.meter = Meter(job.progress, total)

    @property
    def samples(self) -> tuple[int, int] | None:
        if self.calibration is None:
            return None
        count, length = self.calibration.samples.shape
        return count, length

    def turn_of(self, tensor: Tensor | None) -> int:
        """The source's tensors must be quantized in the order of this."""
        return self.calibration.turn_of(tensor.name) if self.calibration and tensor else -1

    @contextlib.contextmanager
    def quantizing(self, tensors: Iterable[Tensor]) -> Iterator[InputsOf]:
        if self.calibration is None:
            yield lambda name: None
            return
        names = [name for tensor in tensors for name in matrix_names(tensor)]
        with self.calibration.running(names, self.meter):
            yield self.calibration.inputs_of
