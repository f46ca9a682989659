"""What vLLM needs of a checkpoint.

An architecture's `cannot` lists what fails for it: "layers", "embeddings", "tiles", "float stacks"
and "split stacks".
"""

from collections.abc import Iterator

import nbquant as nq
from nbquant.checkpoint._experts import Stack, is_expert
from nbquant.checkpoint._modules import module_of
from nbquant.checkpoint._schemes import TILE
from nbquant.checkpoint._selection import Selection
from nbquant.checkpoint._tensor import Tensor

#: Marlin is its only kernel for packed experts with a scale per channel.
_MARLIN_WIDTHS = (4, 8)


def obstacles(selection: Selection, whole: list[Stack]) -> Iterator[str]:
    """Each reason why it would not load the checkpoint, in which `whole` are stored as stacks."""
    architecture, layers = selection.architecture, selection.layers
    if "layers" in architecture.vllm.cannot:
        yield "it cannot load this architecture compressed"
    for layer in selection.layers_of("conv1d", "vllm floats"):
        yield f"it reads {module_of(layer)} only as floats"
    for layer, storage in layers.items():
        if storage.scheme.mapping == "affine" and layer.shape[0] * storage.scheme.format.bits % 32:
            yield f"it misreads zero points that do not fill their words: ignore {module_of(layer)}"
        is_odd = storage.scheme.format.bits not in _MARLIN_WIDTHS
        if is_odd and is_expert(layer) and storage.scheme.block is None:
            yield f"it reads experts in {storage.name} only in groups: leave out --group-size"
        is_head = selection.kinds[layer] == "head"
        if storage.is_tiled and (is_head or "tiles" in architecture.vllm.cannot):
            yield f"it cannot read {module_of(layer) if is_head else 'this architecture'} in tiles"
    yield from _obstacles_of_embeddings(selection)
    yield from _obstacles_of_fusion(selection)
    yield from _obstacles_of_names(selection)
    if any(s.format == "int-quantized" and not s.activations for s in layers.values()):
        yield "it reads unpacked int8 only with --activations"
    for layer, storage in layers.items():
        if storage.format != "float-quantized":
            continue
        if isinstance(storage.scheme.block, int):
            yield "it has no fp8 in groups: use a scale per channel, or tiles"
        if is_expert(layer) and not storage.activations:
            yield "it reads experts in fp8 only with --activations"
        if storage.is_tiled and any(length % TILE for length in layer.shape[1:]):
            yield f"the columns of {module_of(layer)} do not divide into tiles: ignore it"
    if "float stacks" in architecture.vllm.cannot and any(not stack.is_stored for stack in whole):
        yield "it needs all of this architecture's experts compressed, or none"
    is_split = any(stack.is_stored and stack not in whole for stack in selection.stacks)
    if "split stacks" in architecture.vllm.cannot and is_split:
        yield "it reads this architecture's experts only as floats: ignore them"


def remarks(selection: Selection) -> Iterator[str]:
    """What its kernels need of the GPU."""
    integers = {t: s for t, s in selection.layers.items() if s.format == "pack-quantized"}
    if any(storage.scheme.format.bits not in (4, 8) for storage in integers.values()):
        yield "integers of other widths than 4 and 8 need an NVIDIA GPU"
    if any(is_expert(t) and storage.scheme.block is None for t, storage in integers.items()):
        yield "experts with a scale per channel need its Marlin kernel, and groups do not"


def _obstacles_of_embeddings(selection: Selection) -> Iterator[str]:
    for layer in selection.embeddings:
        storage = selection.layers[layer]
        if selection.architecture.tied_modules or selection.layers_of("tied"):
            yield "it cannot tie a head to a compressed embedding"
        if "embeddings" in selection.architecture.vllm.cannot:
            yield "it reads this architecture's embedding only as floats"
        if storage.format == "int-quantized":
            yield "it needs the embedding packed, so in the same scheme as the layers"
        is_int = isinstance(storage.scheme.format, nq.Int) and storage.scheme.mapping == "symmetric"
        if not (is_int and storage.scheme.format.bits in (2, 4, 8)):
            yield "it reads an embedding only as symmetric int2, int4 or int8"


def _obstacles_of_names(selection: Selection) -> Iterator[str]:
    unnamed, layers = selection.unnamed_in_vllm, selection.layers
    for tensor in unnamed:
        if tensor not in layers:
            yield f"it may not find {module_of(tensor)} by name, so that cannot stay a float"
        elif layers[tensor] != layers.get(unnamed[0]):
            names = f"{module_of(unnamed[0])} and {module_of(tensor)}"
            yield f"it may not find {names} by name: give them the same scheme"


def _obstacles_of_fusion(selection: Selection) -> Iterator[str]:
    architecture = selection.architecture
    fused: dict[str, Tensor] = {}
    for tensor, kind in selection.kinds.items():
        if kind not in ("linear", "converted", "fragile") or len(tensor.shape) != 2:
            continue
        name = architecture.uniform_name(tensor)
        first, storage = fused.setdefault(name, tensor), selection.layers.get(tensor)
        if selection.layers.get(first) != storage:
            yield f"it fuses {module_of(first)} with {module_of(tensor)}: treat them alike"
        # The parts of a fused matrix share its tiles, so only the last may end within one.
        for part in (first, tensor) if first is not tensor and storage and storage.is_tiled else ():
            if part.shape[0] % TILE and architecture.is_fused_before_another(part):
                yield f"the rows of {module_of(part)} end within a tile: ignore it and its siblings"
