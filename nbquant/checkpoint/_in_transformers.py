"""What transformers needs of a checkpoint.

It has two ways to load. With `dequantize` in the config it expands each tensor as it is read, which
suits nearly every model, but knows only one scheme, and one more for stacked experts. Without that
key it builds compressed modules, which not every model's code can bear.

A family's `cannot` lists what fails for it: "expanded" for the first way, and for the second
"packed layers", "packed towers", "plain layers" and "plain embeddings".
"""

from collections.abc import Iterator
from dataclasses import replace

from nbquant.checkpoint._experts import Stack
from nbquant.checkpoint._families import settings
from nbquant.checkpoint._modules import tower_of
from nbquant.checkpoint._selection import Selection
from nbquant.checkpoint._tensor import Tensor


def should_expand(selection: Selection, has_sentence_modules: bool) -> bool:
    architecture = selection.architecture
    storages = {selection.layers[layer] for layer in _dense_layers(selection)}
    if len(storages) > 1 or "expanded" in architecture.family.cannot:
        return False
    if not any(storage.activations for storage in storages):
        return True
    # Only compressed modules quantize their inputs. They are expanded by a call of the whole
    # model, which those who call its parts never make.
    has_parts = len(list(settings(architecture.config, "model_type"))) > 1
    is_called_whole = not (has_parts or architecture.config.get("is_encoder_decoder"))
    is_possible = architecture.family.is_known and not (
        any(_failing_ways(selection)) or selection.layers_of("conv1d")
    )
    return has_sentence_modules or not (is_called_whole and is_possible)


def unpack_int8(selection: Selection) -> None:
    """transformers sets up embeddings, and some models' layers, through their `weight`."""
    needs_weights = "packed layers" in selection.architecture.family.cannot
    layers = _dense_layers(selection) if needs_weights else selection.embeddings
    storages = {layer: selection.layers[layer] for layer in layers}
    others = [storages[layer] for layer in storages.keys() - selection.embeddings]
    # It cannot load the model anyway, and vLLM needs int8 packed.
    if any(storage.is_packed and not storage.can_be_plain for storage in others):
        return
    for layer, storage in storages.items():
        if storage.can_be_plain:
            selection.layers[layer] = replace(storage, format="int-quantized")


def spare_towers(selection: Selection) -> None:
    """Leaves floats where packed modules would not load, unless a pattern asked for them."""
    if "packed towers" not in selection.architecture.family.cannot:
        return
    packed = [
        t for t, storage in selection.layers.items() if storage.is_packed and tower_of(t.name)
    ]
    if all(selection.layers[layer].scheme == selection.scheme for layer in packed):
        for layer in packed:
            del selection.layers[layer]
            selection.kept[layer] = "tower that loads packed only if all has one scheme"


def stacks_to_keep_whole(selection: Selection, has_packed_stacks: bool) -> list[Stack]:
    if selection.architecture.family.unstacks:
        return []
    return [
        stack
        for stack in selection.stacks
        if (stack.is_stored or has_packed_stacks) and selection.kept.keys() >= set(stack.layers)
    ]


def obstacles(selection: Selection, expands: bool) -> Iterator[str]:
    """Each reason why it would not load the checkpoint, with what to use instead."""
    yield from _obstacles_of_stacks(selection)
    if expands:
        return
    cannot, ways = selection.architecture.family.cannot, set(_failing_ways(selection))
    if "expanded" in cannot and ways:
        if "plain layers" in cannot:
            yield "it cannot load this architecture compressed in any scheme: use the float model"
        yield "it loads this architecture only with unpacked weights: use --scheme int8 or fp8"
    if ways == {"packed towers"}:
        towers = dict.fromkeys(filter(None, (tower_of(layer.name) for layer in selection.layers)))
        yield f"with several schemes, a tower cannot be packed: add --ignore {' '.join(towers)}"
    if ways == {"packed embeddings"} and "plain embeddings" not in cannot:
        yield (
            "this embedding can differ from the layers only as symmetric int8 or as fp8: use "
            "--embeddings int8, or one scheme for all"
        )
    if ways or selection.layers_of("conv1d"):
        yield "this architecture takes only one scheme: give all layers and embeddings the same"
    yield from _obstacles_of_ties(selection)


def remarks(selection: Selection, expands: bool) -> Iterator[str]:
    architecture = selection.architecture
    if expands:
        if any(storage.activations for storage in selection.layers.values()):
            yield "activations stay floats"
    # Detectors are encoder-decoders too, but generate nothing, and are not expanded in any scheme.
    elif (
        architecture.config.get("is_encoder_decoder")
        and "expanded" not in architecture.family.cannot
    ):
        yield (
            "generate() fails until you have called the whole model once, which expands the "
            "weights. One scheme for all layers and embeddings needs no such call"
        )
    else:
        yield "call the whole model before any of its parts, to expand the weights"


def _obstacles_of_ties(selection: Selection) -> Iterator[str]:
    """It compares the codes of a head and an embedding, to learn that they are not to be tied."""
    if not selection.architecture.family.always_ties or not selection.tensors_of("head"):
        return
    storages = [selection.layers.get(t) for t in selection.tensors_of("head", "tokens")]
    formats = {storage and storage.format for storage in storages}
    if not (formats <= {None, "int-quantized"} or formats == {"float-quantized"}):
        yield "with several schemes, the head and the embedding must both be fp8, or int8 or floats"


def _obstacles_of_stacks(selection: Selection) -> Iterator[str]:
    if not (layers := selection.stacked_layers):
        return
    storages = list(dict.fromkeys(selection.layers[layer] for layer in layers))
    if not selection.architecture.family.stacks:
        yield "this architecture's experts can only be floats: name no experts in --layer"
    for stack in selection.stacks:
        if len({layer in selection.layers for layer in stack.layers}) > 1:
            yield f"{stack.whole.name} is one tensor: ignore all of its layers, or none"
    if len(storages) > 1:
        yield "all experts share one scheme: choose it with --layer experts=SCHEME"
    if not storages[0].can_be_stacked:
        yield f"experts cannot be in {storages[0]}: use symmetric integers, fp8 or mxfp4"
    fragile = selection.tensors_of("fragile")
    if storages[0].is_packed and fragile:
        yield (
            f"{fragile[0].name} is lost if the experts are packed: use --layer experts=fp8, or for "
            f"vLLM alone --layer experts={storages[0].name}"
        )


def _failing_ways(selection: Selection) -> Iterator[str]:
    """Of the ways to load compressed modules, those that this selection needs in vain."""
    cannot, embeddings = selection.architecture.family.cannot, selection.embeddings
    for layer in _dense_layers(selection):
        storage = "packed" if selection.layers[layer].is_packed else "plain"
        way = f"{storage} {'embeddings' if layer in embeddings else 'layers'}"
        if way == "packed layers" and "packed towers" in cannot and tower_of(layer.name):
            yield "packed towers"
        if way in cannot or way == "packed embeddings":
            yield way


def _dense_layers(selection: Selection) -> list[Tensor]:
    stacked = set(selection.stacked_layers)
    return [layer for layer in selection.layers if layer not in stacked]
