"""Decides, from a checkpoint's config and headers alone, what happens to each tensor."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import nbquant as nq
from nbquant.checkpoint import _gpt_oss
from nbquant.checkpoint._advice import (
    advice_for_vllm,
    advice_on_stacks,
    overruled_patterns,
    unused_options,
)
from nbquant.checkpoint._experts import Stack, find_stacks, is_expert, is_stack, replaced
from nbquant.checkpoint._families import named_dtype
from nbquant.checkpoint._modules import (
    REASONS,
    Architecture,
    module_of,
    reason_of_shape,
)
from nbquant.checkpoint._patterns import Patterns, idle_patterns
from nbquant.checkpoint._request import Request, is_for_experts
from nbquant.checkpoint._schemes import (
    PRESETS,
    TILE,
    TILES,
    Options,
    fitting_group_size,
    named_scheme,
    with_scales_as,
)
from nbquant.checkpoint._selection import STACKED, Selection
from nbquant.checkpoint._storage import Storage
from nbquant.checkpoint._tensor import Tensor

#: These suit one runtime only, so they are compressed if `--layer` names them.
_ON_REQUEST = ("conv1d", "vllm floats")


def select(source: Sequence[Tensor], architecture: Architecture, request: Request) -> Selection:
    if selection := _select_for_gpt_oss(source, architecture, request):
        return selection
    family = architecture.family
    stacks = find_stacks(source, family)
    if not (family.stacks or family.unstacks or request.names_experts):
        stacks = []
    tensors = replaced(source, [stack for stack in stacks if stack.is_stored], split=True)
    kinds = {tensor: architecture.kind_of(tensor) for tensor in tensors}
    patterns = Patterns(architecture, stacks)
    cautions = idle_patterns(tensors, request.patterns, patterns.matches)

    names, chosen_by, kept = _scheme_names(kinds, request, patterns)
    cautions += _unify_fused(names, chosen_by, architecture)
    cautions += unused_options(names, chosen_by, kinds, request)
    source_dtype = _model_dtype(architecture.config, list(names) or tensors)
    # transformers expands MX and NVFP4 to no other type, and a matrix product needs one for all.
    dtype = "bfloat16" if PRESETS.keys() & names.values() else source_dtype
    schemes = {}
    for name in dict.fromkeys([request.scheme, *names.values()]):
        layers = [layer for layer in names if names[layer] == name]
        schemes[name] = _scheme(name, _options(name, layers, request), layers, dtype)
        kept |= _misfits(layers, schemes[name], stacks, request.activations)
    storages = {name: Storage.of(scheme, request.activations) for name, scheme in schemes.items()}
    selection = Selection(
        architecture,
        schemes[request.scheme],
        tensors,
        kinds,
        stacks,
        {layer: storages[name] for layer, name in names.items() if layer not in kept},
        kept,
        source_dtype,
        dtype,
        cautions,
    )
    for layer in selection.embeddings:
        selection.layers[layer] = Storage.of(selection.layers[layer].scheme)
    _check_effect(selection, request)
    _substitute_for_experts(selection, request, chosen_by)
    selection.warnings += advice_on_stacks(selection, request)
    selection.warnings += overruled_patterns(selection, request)
    return selection


def _select_for_gpt_oss(
    source: Sequence[Tensor], architecture: Architecture, request: Request
) -> Selection | None:
    """None unless the model's own format can do what is asked."""
    stacks = _gpt_oss.stacks_in(source, architecture.config)
    is_ignored = any(architecture.is_matched(t.name, p) for t in stacks for p in request.ignore)
    has_options = request.layers or request.embeddings or request.activations
    if not stacks or request.scheme != "mxfp4" or is_ignored or has_options:
        return None
    dtypes = _model_dtype(architecture.config, stacks), "bfloat16"
    scheme = _scheme("mxfp4", request.options, stacks, "bfloat16")
    layers = dict.fromkeys(stacks, Storage(scheme, _gpt_oss.FORMAT))
    kinds = {tensor: architecture.kind_of(tensor) for tensor in source}
    kept = {
        tensor: reason_of_shape(tensor) or REASONS[kind or "other"] or "layer besides the experts"
        for tensor, kind in kinds.items()
        if tensor not in layers
    }
    cautions = idle_patterns(source, request.patterns, Patterns(architecture, []).matches)
    return Selection(architecture, scheme, list(source), kinds, [], layers, kept, *dtypes, cautions)


def _scheme_names(
    kinds: dict[Tensor, str | None], request: Request, patterns: Patterns
) -> tuple[dict[Tensor, str], dict[Tensor, str], dict[Tensor, str]]:
    """Each layer's scheme, the pattern that chose it if any did, and why the rest has none."""
    names, kept = {}, {}
    chosen_by: dict[Tensor, str] = {}
    for tensor, kind in kinds.items():
        choices = [choice for choice in request.layers if patterns.matches(tensor, choice[0])]
        pattern, name = choices[-1] if choices else ("", request.scheme)
        reason = REASONS[kind or "other"]
        if kind in ("tokens", "tied") and request.embeddings:
            pattern, name, reason = "", request.embeddings, None
        elif kind in _ON_REQUEST and pattern:
            reason = None
        elif kind == "head" and request.options_of(name).group_size == TILES and not pattern:
            reason = "head, which vLLM cannot read in tiles"
        reason = STACKED if is_stack(tensor) else reason_of_shape(tensor) or reason
        ignored = (f"ignored by {p!r}" for p in request.ignore if patterns.matches(tensor, p))
        # A head shares its weight with the embedding, and so its fate.
        if reason := reason or (None if kind == "tied" else next(ignored, None)):
            kept[tensor] = reason
        else:
            names[tensor] = name
            chosen_by |= {tensor: pattern} if pattern else {}
    if any(kinds[tensor] == "tokens" for tensor in kept):
        for head in [layer for layer in names if kinds[layer] == "tied"]:
            del names[head]
            kept[head] = str(REASONS["tied"])
    return names, chosen_by, kept


def _unify_fused(
    names: dict[Tensor, str], chosen_by: dict[Tensor, str], architecture: Architecture
) -> list[str]:
    """Gives the scheme that a pattern chose for a layer to those that it is fused with."""
    leaders: dict[str, Tensor] = {}
    for layer in chosen_by:
        leader = leaders.setdefault(architecture.uniform_name(layer), layer)
        if names[leader] != names[layer]:
            raise ValueError(
                f"{module_of(leader)} and {module_of(layer)} are fused into one matrix, so they "
                f"cannot be {names[leader]} and {names[layer]}: give them the same scheme"
            )
    followers: dict[str, dict[str, None]] = {}
    for layer in names if leaders else ():
        leader = leaders.get(architecture.uniform_name(layer), layer)
        if names[layer] != names[leader]:
            names[layer], chosen_by[layer] = names[leader], chosen_by[leader]
            followers.setdefault(chosen_by[layer], {})[module_of(layer).rpartition(".")[2]] = None
    return [
        f"the pattern {pattern!r} also covers {' and '.join(roles)}: fused layers share a scheme"
        for pattern, roles in followers.items()
    ]


def _options(name: str, layers: Sequence[Tensor], request: Request) -> Options:
    """Most of vLLM's kernels for packed experts need groups."""
    options = request.options_of(name)
    is_open = name.startswith("int8") and options.group_size is None and not request.activations
    if is_open and any(map(is_expert, layers)):
        return replace(options, group_size=fitting_group_size(layers))
    return options


def _scheme(name: str, options: Options, layers: Sequence[Tensor], dtype: str) -> nq.Scheme:
    scheme = named_scheme(name.partition("-")[0], options, layers)
    assert scheme is not None
    return with_scales_as(dtype, scheme)


def _misfits(
    layers: Sequence[Tensor], scheme: nq.Scheme, stacks: Sequence[Stack], activations: bool
) -> dict[Tensor, str]:
    """The layers that no usual group size can hold. One that the default could hold is an error."""
    size, default = scheme.block, fitting_group_size(layers)
    if isinstance(size, tuple) and activations:
        # The last tile of a row may be short, but the last group of an input may not.
        size = default = TILE
    if not isinstance(size, int):
        return {}
    misfits = {}
    for layer in (layer for layer in layers if layer.shape[1] % size):
        if layer.shape[1] % default == 0:
            raise ValueError(
                f"the group size {size} does not divide the {layer.shape[1]} columns of "
                f"{layer.name}: use {default}, or ignore such layers"
            )
        misfits[layer] = f"{layer.shape[1]} columns do not divide into groups of {size}"
    # vLLM has one scheme for all the matrices of a block's experts.
    blocks = {s.module: misfits[s.layers[0]] for s in stacks if s.layers[0] in misfits}
    others = {layer: blocks[s.module] for s in stacks if s.module in blocks for layer in s.layers}
    return {layer: others[layer] for layer in layers if layer in others} | misfits


def _check_effect(selection: Selection, request: Request) -> None:
    if not selection.layers:
        found = "; ".join(dict.fromkeys(selection.kept.values())) or "nothing"
        is_possible = any(REASONS[kind] in selection.kept.values() for kind in _ON_REQUEST)
        chooser = "--size" if request.is_sized else request.scheme
        advice = f". For transformers alone, add --layer '*={request.scheme}'"
        advice += " in place of --size, or write a .gguf file" * request.is_sized
        raise ValueError(
            f"the model has no layer that {chooser} can compress. It has: {found}"
            + advice * is_possible
        )
    if request.embeddings and not selection.embeddings:
        (reason, *_) = (why for t, why in selection.kept.items() if selection.kinds[t] == "tokens")
        raise ValueError(f"the embedding cannot be {request.embeddings}: {reason}. Use int8")
    if request.activations and not any(s.activations for s in selection.layers.values()):
        raise ValueError(
            "--activations needs layers in symmetric int8 per channel, or in fp8 per channel or in "
            "tiles: use --scheme int8 or --scheme fp8"
        )


def _substitute_for_experts(
    selection: Selection, request: Request, chosen_by: dict[Tensor, str]
) -> None:
    """Gives experts the nearest scheme that transformers reads, unless a pattern names them."""
    is_fragile = "fragile" in selection.kinds.values()

    def is_unreadable(storage: Storage) -> bool:
        return not storage.can_be_stacked or (is_fragile and storage.is_packed)

    layers = [
        layer
        for layer in selection.stacked_layers
        if is_unreadable(selection.layers[layer]) and not is_for_experts(chosen_by.get(layer, ""))
    ]
    for storage in dict.fromkeys(selection.layers[layer] for layer in layers):
        these = [layer for layer in layers if selection.layers[layer] == storage]
        scheme = storage.scheme
        if storage.format == "float-quantized" or is_fragile:
            name, size = "fp8", None
        elif isinstance(scheme.format, nq.Int):
            name, size = storage.name, scheme.block
        else:
            name = f"int{scheme.format.bits}"
            size = 32 if all(layer.shape[1] % 32 == 0 for layer in these) else 16
        assert not isinstance(size, tuple)
        options = Options(size or "channel", clip_search=request.options.clip_search)
        other = Storage.of(_scheme(name, options, these, selection.dtype), request.activations)
        selection.layers.update(dict.fromkeys(these, other))
        selection.warnings.append(
            f"transformers cannot read these experts in {storage}, so they are in {other}"
            + advice_for_vllm(storage, request)
        )


def _model_dtype(config: Any, tensors: Sequence[Tensor]) -> str:
    stored = next((tensor.dtype for tensor in tensors if tensor.is_float), "float32")
    return named_dtype(config) or stored
