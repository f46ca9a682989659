"""Learns from transformers' own classes what each stored tensor of a model type is."""

import contextlib
import re
from collections import defaultdict
from itertools import combinations

import transformers
from torch import nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from nbquant.checkpoint._families import Family, endings, numberless, task_of
from nbquant.checkpoint._modules import kind_by_name
from tests.families import tiny

_ROUTER_CLASS = re.compile("Router|Gating|(?i:moe|topk)Gate(?!d)")
#: If classes disagree about a name, the later kind counts.
_BY_CAUTION = ("linear", "head", "tokens", "embedding")


def facts_of(model_type, config, spares_shared=False):
    """The fields of the type's `Family` that differ from their defaults, but for `cannot`.

    `spares_shared` keeps the Linear layers that are tied to each other as floats.
    """
    tied_config = tiny.with_tying(config, True)
    survey = _Survey()
    for class_name in tiny.classes_by_type()[model_type]:
        # A head for some task can need more settings than the default config has.
        with contextlib.suppress(*[Exception] * bool(survey.kinds)):
            survey.add(tiny.skeleton(class_name, tied_config))
    shared = survey.shared if spares_shared else set()
    names = survey.loaded_names
    kinds = survey.kinds | {stored: "shared" for stored in names if names[stored] in shared}
    facts = {
        "kinds": _corrections(kinds),
        "renamed": _renamings(names, survey.renumbered),
        "stacks": survey.stacks,
        "unstacks": survey.unstacks,
        "derived": shortest_endings(survey.derived | shared, set(names.values()) - shared),
        "tied": survey.tied,
        "ties_by_default": tiny.is_tied(config),
        "always_ties": tiny.always_ties(config),
    }
    return {k: value for k, value in facts.items() if bool(value) != bool(getattr(Family(), k))}


class _Survey:
    """What the classes of one model type store. Names are numberless."""

    def __init__(self):
        self.kinds, self.loaded_names, self.stacks, self.tied = {}, {}, {}, {}
        self.derived, self.shared, self.unstacks = set(), set(), False
        #: With their numbers, the modules for which the loader changes, adds or drops one.
        self.renumbered = {}

    def add(self, model):
        modules = dict(model.named_modules(remove_duplicate=False))
        state, transforms = model.state_dict(), get_model_conversion_mapping(model)
        renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
        converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
        converter_of = {pattern: c for c in converters for pattern in c.source_patterns}
        tokens, heads = self._add_ties(model, modules)
        self.unstacks |= any(map(_is_unstacked, modules.values()))
        for converter in converters:
            for name, roles in _stack_made_by(converter).items():
                self.stacks.setdefault(name, roles)
        linear_layers = {name for name, module in modules.items() if isinstance(module, nn.Linear)}

        def rename(key):
            return loading.rename_source_key(key, renamings, converters)[0]

        for stored, tensor in loading.revert_weight_conversion(model, dict(state)).items():
            loaded, pattern = loading.rename_source_key(
                stored, renamings, converters, model.base_model_prefix, state
            )
            if loaded not in state and stored in state:
                loaded, pattern = stored, None
            module, name = stored.removesuffix(".weight"), loaded.removesuffix(".weight")
            if module == stored or (tensor.ndim != 2 and not pattern):
                continue
            if pattern:
                kind = _kind_of_converted(converter_of[pattern], self.stacks)
            # The loader would not find the scales: it misses their names, or splits them too early.
            elif (
                rename(f"{stored}_scale") != f"{rename(stored)}_scale" or "weight." in module + "."
            ):
                kind = "converted"
            elif name in modules:
                kind = _kind_of(name, modules, tokens, heads)
                # A class for text alone may keep a name that the whole model's class changes.
                if name != module or numberless(module) not in self.loaded_names:
                    self.loaded_names[numberless(module)] = numberless(name)
                if _numbers(module) != _numbers(name):
                    self.renumbered[module] = name
                linear_layers.discard(name)
            else:
                kind = "other"
            known = self.kinds.get(numberless(module), kind)
            self.kinds[numberless(module)] = max(known, kind, key=_caution)
        self.derived.update(map(numberless, linear_layers))

    def _add_ties(self, model, modules):
        """Returns the names of the token embeddings and of the heads."""
        inputs, outputs = [], []
        for part in modules.values():
            if isinstance(part, transformers.PreTrainedModel):
                with contextlib.suppress(NotImplementedError, AttributeError):
                    outputs.append(part.get_output_embeddings())
                    inputs.append(part.get_input_embeddings())
        tokens = {name for name, module in modules.items() if any(module is m for m in inputs)}
        heads = {name for name, module in modules.items() if any(module is m for m in outputs)}
        tied = []
        for pair in model.all_tied_weights_keys.items():
            names = [name.removesuffix(".weight") for name in pair]
            if any(isinstance(modules.get(name), nn.Embedding) for name in names):
                tied += [name for name in names if isinstance(modules.get(name), nn.Linear)]
                tied += [name for name in names[:1] if kind_by_name(name) == "tokens"]
            elif all(isinstance(modules.get(name), nn.Linear) for name in names):
                self.shared.update(map(numberless, names))
        task = task_of(type(model).__name__)
        if sorted(tied) != ["lm_head"] * (task == "ForCausalLM"):
            self.tied[task] = sorted(tied)
        return tokens, heads | set(tied)


def _caution(kind):
    return _BY_CAUTION.index(kind) if kind in _BY_CAUTION else len(_BY_CAUTION)


def _kind_of(name, modules, tokens, heads):
    module, guess = modules[name], kind_by_name(name)
    if isinstance(module, nn.Embedding):
        return "tokens" if name in tokens or guess == "tokens" else "embedding"
    if isinstance(module, Conv1D):
        return "conv1d"
    owners = (module, modules[name.rpartition(".")[0]])
    is_routing = guess == "router" or any(_ROUTER_CLASS.search(type(m).__name__) for m in owners)
    if not isinstance(module, nn.Linear):
        return "router" if is_routing else "norm" if "Norm" in type(module).__name__ else "other"
    if is_routing and module.out_features < module.in_features:
        return "router"
    return "head" if name in heads or guess == "head" else "linear"


def _kind_of_converted(converter, stacks):
    """A family has one set of stacks. A tower's experts may form another, and then stay floats."""
    if any(stacks[name] == roles for name, roles in _stack_made_by(converter).items()):
        return "linear"
    sources = converter._original_source_patterns
    return "fragile" if all(source.endswith(".weight") for source in sources) else "converted"


def _stack_made_by(converter):
    """`{stack: roles}` if the converter only stacks the layers of experts, and otherwise empty."""
    operations = [(type(op).__name__, getattr(op, "dim", None)) for op in converter.operations]
    sources, targets = converter._original_source_patterns, converter._original_target_patterns
    layers = [re.search(r"\bexperts\.\*\.(\w+)\.weight$", source) for source in sources]
    stacking = [("MergeModulelist", 0), ("Concatenate", 1)][: len(sources)]
    if operations != stacking or not all(layers) or len(targets) > 1:
        return {}
    return {targets[0].rpartition(".")[2]: [layer[1] for layer in layers]}


def _is_unstacked(module):
    patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
    return bool(patch) and "compressed-tensors" in patch["quantization_methods"]


def _corrections(kinds):
    """For each kind, the shortest endings of the names that would be taken for another."""
    wrong = defaultdict(set)
    for name, kind in kinds.items():
        if kind != kind_by_name(name.replace("#", "0")):
            wrong[kind].add(name)
    corrections = {
        kind: shortest_endings(names, {name for name in kinds if kinds[name] != kind})
        for kind, names in wrong.items()
    }
    # A whole name can be the ending of another, which then needs an entry of its own.
    family = Family(kinds=corrections)
    for name in [name for name, kind in kinds.items() if family.kind_of(name) not in (None, kind)]:
        corrections.setdefault(kinds[name], []).append(name)
    return dict(sorted(corrections.items()))


def shortest_endings(names, others):
    taken = {ending for other in others for ending in endings(other)}

    def shortest(name):
        own = [end for end in endings(name) if end not in taken and not end.startswith("#")]
        return own[-1] if own else name

    return sorted(set(map(shortest, names)))


def _renamings(loaded_names, renumbered):
    """Few replacements of dotted parts that give each module's loaded name."""
    special = set(map(numberless, renumbered))
    usual = {stored: loaded for stored, loaded in loaded_names.items() if stored not in special}
    renamed = {}
    for stored in sorted(wrong := _misnamed(usual, renamed)):
        for old, new in _candidates(stored, usual[stored]) if stored in wrong else ():
            if (still_wrong := _misnamed(usual, renamed | {old: new})) <= wrong - {stored}:
                renamed[old], wrong = new, still_wrong
                break
    names = usual | renumbered
    for stored in sorted(renumbered):
        if stored not in (wrong := _misnamed(names, renamed)):
            continue
        rules = [r for pair in _templates(stored, names[stored]) for r in _candidates(*pair)]
        left = {rule: _misnamed(names, renamed | dict([rule])) for rule in rules}
        # The rule that serves most modules has `#` for the number of the block.
        useful = [rule for rule in left if left[rule] <= wrong - {stored}]
        renamed.update(sorted(useful, key=lambda rule: len(left[rule]))[:1])
    return dict(sorted(renamed.items()))


def _misnamed(loaded_names, rules):
    family = Family(renamed=dict(sorted(rules.items())))
    return {
        stored
        for stored, loaded in loaded_names.items()
        if _bare(family.loaded_name(stored.replace("#", "0"))) != _bare(loaded.replace("#", "0"))
    }


def _candidates(stored, loaded):
    return [*_replacements(_bare(stored), _bare(loaded)), *_replacements(stored, loaded)]


def _templates(stored, loaded):
    """The two names with `#` for each choice of numbers that they have in common."""

    def choices(name):
        parts = name.split(".")
        places = [i for i, part in enumerate(parts) if part.isdigit()]
        for count in range(len(places), -1, -1):
            for chosen in combinations(places, count):
                template = ".".join("#" if i in chosen else part for i, part in enumerate(parts))
                yield [parts[i] for i in chosen], template

    return [(old, new) for a, old in choices(stored) for b, new in choices(loaded) if a == b]


def _numbers(name):
    return [part for part in name.split(".") if part.isdigit()]


def _bare(name):
    return name.removeprefix("model.")


def _replacements(stored, loaded):
    """The parts that differ, with more and more of what surrounds them."""
    old, new = stored.split("."), loaded.split(".")
    shortest = min(len(old), len(new))
    start = next((i for i in range(shortest) if old[i] != new[i]), shortest)
    end = next((i for i in range(shortest) if old[~i] != new[~i]), shortest)
    spans = [(i, j) for i in range(start + 1) for j in range(end + 1) if i + j < shortest]
    for i, j in sorted(spans, key=sum, reverse=True):
        before, after = (".".join(parts[i : len(parts) - j]) for parts in (old, new))
        if before.count("#") >= after.count("#") and re.search("[^#.0-9]", before):
            yield before, after
