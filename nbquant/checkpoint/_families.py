"""What transformers and vLLM make of each family of models, as learned from their own classes.

`python -m tests.families RUNTIME --learn` writes the two tables beside this file. They hold only
what the names of tensors do not tell. In a name there, `#` stands for any number.
"""

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from typing import Any


@dataclass(frozen=True)
class Family:
    """A model type of transformers. The defaults stand for one that the table lacks."""

    is_known: bool = False
    #: For each kind of module, the endings of the names that would be taken for another kind.
    kinds: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: Parts of stored names, and what the loader makes of them.
    renamed: Mapping[str, str] = field(default_factory=dict)
    #: Each 3-D parameter that the loader stacks, and the layers of an expert that go into it.
    stacks: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: Once a model is quantized, the loader has a Linear layer for each matrix of each expert.
    unstacks: bool = False
    #: The endings of the Linear layers that the loader fills from tensors of other names.
    derived: Sequence[str] = ()
    #: The modules that share the token embedding's weight, by the `task_of` a class.
    tied: Mapping[str, Sequence[str]] = field(default_factory=dict)
    ties_by_default: bool = True
    #: Whatever the config says, the loader ties the head unless it is stored with other values.
    always_ties: bool = False
    #: The ways of loading that fail. `_in_transformers` names them.
    cannot: Sequence[str] = ()

    def kind_of(self, module: str) -> str | None:
        return next(filter(None, map(self._kinds.get, endings(numberless(module)))), None)

    def loaded_name(self, module: str) -> str:
        """The module's name in transformers, give or take a prefix such as `model`."""
        for old, new in self._renamings:
            if match := old.search(module):
                middle = new.format(*match.groups())
                return f"{module[: match.start()]}{middle}{module[match.end() :]}"
        return module

    @functools.cached_property
    def _kinds(self) -> dict[str, str]:
        return {name: kind for kind, names in self.kinds.items() for name in names}

    @functools.cached_property
    def _renamings(self) -> list[tuple[re.Pattern[str], str]]:
        def whole_parts(name: str) -> re.Pattern[str]:
            return re.compile(rf"(?<![^.]){re.escape(name)}(?![^.])".replace(r"\#", "([0-9]+)"))

        longest_first = sorted(self.renamed.items(), key=lambda names: -len(names[0]))
        return [(whole_parts(old), new.replace("#", "{}")) for old, new in longest_first]


@dataclass(frozen=True)
class VllmFamily:
    """An architecture of vLLM. The defaults stand for one that it lacks."""

    is_known: bool = False
    #: Whether its loader has been run. If not, only `fused` is known.
    is_checked: bool = False
    #: The sets of siblings that become one matrix, besides the usual ones.
    fused: Sequence[Sequence[str]] = ()
    #: The endings of the Linear layers that it reads only as floats.
    floats: Sequence[str] = ()
    #: The endings of those that it calls otherwise, so that only the target "Linear" is sure.
    unnamed: Sequence[str] = ()
    #: What fails. `_in_vllm` names them.
    cannot: Sequence[str] = ()

    def needs_floats(self, module: str) -> bool:
        return any(ending in self.floats for ending in endings(numberless(module)))

    def is_unnamed(self, module: str) -> bool:
        return bool(self.unnamed) and any(e in self.unnamed for e in endings(numberless(module)))


def family_of(config: Mapping[str, Any]) -> Family:
    """Takes in the model's parts too, since a LLaVA, say, can hold any language model."""
    known = table("transformers")
    types = [name for name in settings(config, "model_type") if isinstance(name, str)]
    is_known = bool(types) and types[0] == config.get("model_type") and types[0] in known
    family = Family(is_known=True, **known[types.pop(0)]) if is_known else Family()
    for part in (Family(**known[name]) for name in types if name in known):
        family = _with_doubts_of(part, family)
        # Unknown code need not load its parts as transformers does.
        if is_known:
            family = replace(
                family,
                renamed={**part.renamed, **family.renamed},
                derived=[*family.derived, *part.derived],
                stacks=family.stacks or part.stacks,
                unstacks=family.unstacks or part.unstacks,
            )
    return family


def _with_doubts_of(part: Family, whole: Family) -> Family:
    """What one part calls Linear, another may not. So only the other kinds are taken over."""
    kinds = dict(whole.kinds)
    for kind, names in part.kinds.items():
        if kind not in ("linear", "tokens"):
            kinds[kind] = [*(n for n in names if not whole.kind_of(n)), *kinds.get(kind, ())]
    return replace(whole, kinds=kinds)


def vllm_family_of(config: Mapping[str, Any]) -> VllmFamily:
    facts = table("vllm").get(architecture_of(config))
    return VllmFamily() if facts is None else VllmFamily(is_known=True, **facts)


@functools.cache
def table(runtime: str) -> dict[str, dict[str, Any]]:
    """The facts by name. In the file, the names that have the same facts share an entry."""
    entries = json.loads((resources.files(__package__) / f"{runtime}.json").read_bytes())["entries"]
    return {name: facts for names, facts in entries.items() for name in names.split()}


def architecture_of(config: Mapping[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def named_dtype(config: Mapping[str, Any]) -> str | None:
    """The float type that a config asks to be loaded in, if any."""
    named = config.get("dtype") or config.get("torch_dtype")
    return named if named in ("float16", "bfloat16", "float32") else None


def task_of(architecture: str) -> str:
    """`ForCausalLM`, for `LlamaForCausalLM`."""
    return re.sub(r"^.*?(?=For[A-Z]|(LM|Double)Head|(Encoder)?Model$)", "", architecture, count=1)


def settings(config: Mapping[str, Any], key: str) -> Iterator[Any]:
    """The values of `key` in a config and in those of the model's parts."""
    if key in config:
        yield config[key]
    for value in config.values():
        if isinstance(value, dict):
            yield from settings(value, key)


def numberless(name: str, mark: str = "#") -> str:
    return re.sub(r"(?<![^.])[0-9]+(?![^.])", mark, name)


def endings(name: str) -> list[str]:
    """`a.b.c`, `b.c` and `c`."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]
