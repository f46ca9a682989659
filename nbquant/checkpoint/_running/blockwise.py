"""A model of transformers whose weights are in memory only while their block runs.

The model's own code runs everything before and after its blocks, while stand-ins take their place.
These note what each block is called with, so that the calls can be made later, block by block.
"""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from nbquant.checkpoint._bad_values import without_nan
from nbquant.checkpoint._families import family_of
from nbquant.checkpoint._modules import tower_of
from nbquant.checkpoint._running.errors import CANNOT_RUN, as_refusal, quietly
from nbquant.checkpoint._running.parameters import Filling, fillings
from nbquant.checkpoint._tensor import Tensor

#: The stage that is not a block: the embeddings, the last norm and the head.
ENDS = -1
#: Two samples that differ only in their second half.
_PROBE = [[3, 4, 5, 6], [3, 4, 7, 8]]
#: Stands for what only a real block could compute, such as its attention weights.
_UNKNOWN = object()


@dataclass(frozen=True)
class Batch:
    """Samples on their way through the model."""

    tokens: torch.Tensor
    hidden: torch.Tensor
    #: For each block, its arguments after the hidden state.
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]]

    def holding(self, hidden: torch.Tensor) -> "Batch":
        return Batch(self.tokens, hidden, self.calls)


class Blockwise:
    """Computes in float32, on a GPU if torch has one. Call its methods under `torch.no_grad`.

    `folder` has the config, and `tensors` are floats. Raises `ValueError` unless transformers has
    the model as a causal language model, and its blocks can be run one at a time.
    """

    def __init__(self, folder: Path, tensors: Sequence[Tensor]) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        with as_refusal(f"{CANNOT_RUN} as a causal language model of transformers"), quietly():
            self.model = _skeleton(folder, self.device)
        prefix, self.blocks = _blocks_of(self.model)
        self.stages: dict[int, list[Filling]] = {i: [] for i in range(ENDS, len(self.blocks))}
        family = family_of(self.model.config.to_dict())
        #: `unused` are the tensors for which the model has no place.
        found, self.unused = fillings(self.model, tensors, family)
        for filling, names in found.items():
            stage, *others = {_stage_of(name, prefix) for name in names}
            if others:
                raise ValueError(f"{CANNOT_RUN}: its blocks share {filling.tensor.name}")
            self.stages[stage].append(filling)
        #: What stands for the rest of a block's result. None if that is only the hidden state.
        self._others: list[object] | None = None
        #: Whether `logits` computes only the positions that are asked for.
        self.selects_positions = False
        with as_refusal(CANNOT_RUN), quietly(), torch.no_grad():
            self._probe()

    @contextlib.contextmanager
    def loaded(self, stage: int) -> Iterator[dict[Filling, torch.Tensor]]:
        """Has the weights of a block, or of the `ENDS`, in memory, and gives them."""
        try:
            yield {filling: filling.fill(self.device) for filling in self.stages[stage]}
        finally:
            for filling in self.stages[stage]:
                filling.empty()
            _return_freed_memory()

    def begin(self, tokens: torch.Tensor) -> Batch:
        """What the first block gets. The `ENDS` must be loaded."""
        calls: list[Any] = []
        states: list[torch.Tensor] = []

        def note(index: int, hidden: torch.Tensor, *others: Any, **options: Any) -> torch.Tensor:
            is_fed = any(value is _UNKNOWN for value in (*others, *options.values()))
            if is_fed or index != len(calls) or (states and hidden is not states[-1]):
                raise ValueError("its blocks do not simply follow each other")
            calls.append((others, options))
            states.append(hidden)
            if len(calls) == len(self.blocks):
                raise _Done
            states.append(hidden.view_as(hidden))
            return states[-1]

        tokens = tokens.to(self.device)
        with contextlib.suppress(_Done):
            self._call(tokens, note)
            raise ValueError("it passes over some of its blocks")
        return Batch(tokens, states[0], calls)

    def through(self, block: int, batch: Batch) -> Batch:
        """The batch after a block, which must be loaded."""
        others, options = batch.calls[block]
        # Some blocks add to their input in place.
        result = self.blocks[block](batch.hidden.clone(), *others, **options)
        return batch.holding(result if self._others is None else result[0])

    def logits(self, batch: Batch, positions: torch.Tensor | None = None) -> torch.Tensor:
        """For a batch that has been through all blocks. The `ENDS` must be loaded."""
        is_selected = positions is not None and self.selects_positions
        options = {"logits_to_keep": positions} if is_selected else {}
        logits = self._call(batch.tokens, lambda *_, **__: batch.hidden, **options)
        return logits if positions is None or is_selected else logits[:, positions]

    def check_finite(self, result: torch.Tensor, stage: int) -> None:
        """Names the weight that is to blame, if one is."""
        if result.sum().isfinite() or result.isfinite().all():
            return
        for filling in (*self.stages[ENDS], *self.stages[stage]):
            without_nan(filling.tensor)
        part = "its head" if stage == ENDS else f"its block {stage}"
        raise ValueError(f"{CANNOT_RUN}: the outputs of {part} are not finite")

    def _call(
        self, tokens: torch.Tensor, stand_in: Callable[..., torch.Tensor], **inputs: Any
    ) -> torch.Tensor:
        def forward_of(index: int) -> Callable[..., Any]:
            def forward(*arguments: Any, **options: Any) -> Any:
                first = arguments[:1] or [options.pop("hidden_states")]
                hidden = stand_in(index, *first, *arguments[1:], **options)
                return hidden if self._others is None else (hidden, *self._others)

            return forward

        for index, block in enumerate(self.blocks):
            block.forward = forward_of(index)
        try:
            return self.model(input_ids=tokens, use_cache=False, **inputs).logits
        finally:
            for block in self.blocks:
                del block.forward

    def _probe(self) -> None:
        """Learns what a block returns, and tries all else on a few tokens."""
        tokens = torch.tensor(_PROBE, device=self.device)

        def stop(block: Any, arguments: Any, result: Any) -> None:
            if not torch.is_tensor(result):
                self._others = [None if other is None else _UNKNOWN for other in result[1:]]
            raise _Done

        with self.loaded(ENDS), self.loaded(0):
            with self.blocks[0].register_forward_hook(stop), contextlib.suppress(_Done):
                self.model(input_ids=tokens, use_cache=False)
            batch = self.through(0, self.begin(tokens))
            logits = self.logits(batch)
            first, second = logits[:, :2].nan_to_num(0, 0, 0).clamp(-1e4, 1e4)
            if (first - second).abs().max() > 1e-3 * first.std():
                raise ValueError("it is not causal: its predictions depend on later tokens")
            self.selects_positions = True
            try:
                some = self.logits(batch, torch.arange(2, device=self.device))
                self.selects_positions = some.shape == logits[:, :2].shape
            except Exception:  # Some models take only a count of the last positions.
                self.selects_positions = False


class _Done(BaseException):
    """Leaves the model's own code, whatever that catches."""


def _skeleton(folder: Path, device: torch.device) -> Any:
    """Its parameters take no memory. Its buffers, such as rotary frequencies, are real."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    names = config.architectures or []
    if config.is_encoder_decoder or any(map(_is_for_another_task, names)):
        raise ValueError(f"it is a {names[0] if names else config.model_type}")
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"there is no such class for the model type {config.model_type!r}")

    def without_memory(module: Any, name: str, parameter: Any) -> Any:
        is_real = parameter is not None and not parameter.is_meta
        return torch.nn.Parameter(parameter.to("meta"), False) if is_real else None

    with torch.nn.modules.module.register_module_parameter_registration_hook(without_memory):
        model = transformers.AutoModelForCausalLM.from_config(
            config,
            dtype=torch.float32,
            trust_remote_code=False,
            # Only this one multiplies expert by expert, where calibration can see it.
            experts_implementation="eager",
        )
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))
    return model.eval()


def _return_freed_memory() -> None:
    """glibc keeps the gaps between small objects that live on, so each block would add some."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def _stage_of(name: str, prefix: str) -> int:
    is_in_block = name.startswith(f"{prefix}.")
    return int(name.removeprefix(f"{prefix}.").partition(".")[0]) if is_in_block else ENDS


def _is_for_another_task(architecture: str) -> bool:
    """transformers would put a causal head on a BERT, and give nonsense."""
    return "For" in architecture and not architecture.endswith(("CausalLM", "Generation"))


def _blocks_of(model: Any) -> tuple[str, torch.nn.ModuleList]:
    """The list of modules, outside any tower, that holds the most weights, and its name."""
    lists = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and module and not tower_of(name)
    ]
    if not lists:
        raise ValueError(f"{CANNOT_RUN}: it has no list of blocks")
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    return max(
        lists,
        key=lambda item: (len(item[1]) == depth, sum(p.numel() for p in item[1].parameters())),
    )
