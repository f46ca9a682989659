"""What to tell a user whose options will not do what they may expect."""

from nbquant.checkpoint import _gpt_oss
from nbquant.checkpoint._experts import find_stacks
from nbquant.checkpoint._modules import (
    kind_by_name,
    module_of,
)
from nbquant.checkpoint._request import Request
from nbquant.checkpoint._selection import STACKED, Selection
from nbquant.checkpoint._storage import Storage
from nbquant.checkpoint._summary import ruin_advice
from nbquant.checkpoint._tensor import Tensor


def advice_on_ruin(selection: Selection) -> str | None:
    """For a checkpoint that had no calibration, if a quarter of its layers' values are at risk."""
    coarse = {t: s for t, s in selection.layers.items() if _is_coarse(s, t.shape[1])}
    if 4 * sum(t.size for t in coarse) <= sum(t.size for t in selection.layers):
        return None
    worst = min(coarse.values(), key=lambda storage: storage.scheme.format.bits)
    name = worst.name + " with so few scales" * (worst.name == "int4")
    return ruin_advice(
        name, "--calibration TEXT and --asymmetric, or use int4 in groups of 128 or less"
    )


def _is_coarse(storage: Storage, columns: int) -> bool:
    bits, block = storage.scheme.format.bits, storage.scheme.block
    return bits < 4 or (bits == 4 and (block if isinstance(block, int) else columns) > 256)


def advice_on_stacks(selection: Selection, request: Request) -> list[str]:
    """Stacks that stay floats are most of a model, so the user should not have to notice."""
    architecture = selection.architecture
    stacks = [tensor for tensor, reason in selection.kept.items() if reason == STACKED]
    if all(any(architecture.is_matched(t.name, p) for p in request.ignore) for t in stacks):
        return []
    share = sum(tensor.size for tensor in stacks) / sum(t.size for t in selection.tensors)
    text = f"the experts, {share:.0%} of the model, stay floats, since transformers needs them so"
    if _gpt_oss.stacks_in(stacks, architecture.config):
        return [f"{text}. To compress them instead, use --scheme mxfp4 and no other option"]
    can_split = architecture.vllm.is_checked and "split stacks" not in architecture.vllm.cannot
    if can_split and find_stacks(stacks, architecture.family):
        return [text + advice_for_vllm(Storage.of(selection.scheme), request)]
    return [text]


def advice_for_vllm(storage: Storage, request: Request) -> str:
    """How to insist on experts in `storage`. vLLM has fp8 only with activations, and no groups."""
    is_fp8 = storage.name == "fp8"
    if is_fp8 and isinstance(storage.scheme.block, int):
        return ""
    activations = " --activations" * (is_fp8 and not request.activations)
    return f". For vLLM alone, add --layer experts={storage.name}{activations}"


def overruled_patterns(selection: Selection, request: Request) -> list[str]:
    """Those of `--ignore` that name a head whose weight is the compressed embedding's."""
    architecture = selection.architecture
    heads = [*architecture.tied_modules, *map(module_of, selection.layers_of("tied"))]
    heads = [f"{head}.weight" for head in heads if kind_by_name(head) != "tokens"]
    return [
        f"the pattern {pattern!r} cannot spare the head: it is tied to the embedding, which "
        "--embeddings compresses"
        for pattern in (request.ignore if selection.embeddings else ())
        if any(architecture.is_matched(head, pattern) for head in heads)
    ]


def unused_options(
    names: dict[Tensor, str],
    chosen_by: dict[Tensor, str],
    kinds: dict[Tensor, str | None],
    request: Request,
) -> list[str]:
    if request.embeddings and not any(kinds[layer] == "tokens" for layer in names):
        raise ValueError("the model has no token embedding for --embeddings, or it is ignored")
    used = set(chosen_by.values())
    return [
        f"the pattern {pattern!r} chooses the scheme of no layer. For a token embedding, and a "
        "head that is tied to it, use --embeddings"
        for pattern, _ in request.layers
        if pattern not in used
    ]
