"""The options of `compress` that say what to quantize and how, checked before any file is read."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbquant._base import checks
from nbquant._base.patterns import matches
from nbquant.checkpoint._schemes import PRESETS, TILES, Options

SCHEMES = (*(f"int{bits}" for bits in range(2, 9)), "fp8", "mxfp8", "mxfp4", "nvfp4")
#: A name that has its own options, such as `int4-g64-asym`.
_QUALIFIED = re.compile(r"(int[2-8])(?:-g([1-9][0-9]{0,8})|-(channel))?(-asym)?")


@dataclass(frozen=True)
class Request:
    scheme: str
    options: Options
    ignore: list[str]
    #: Patterns and their schemes. The last that matches a layer counts.
    layers: list[tuple[str, str]]
    embeddings: str | None
    activations: bool
    #: Whether `--size` will choose the schemes.
    is_sized: bool = False

    @classmethod
    def checked(
        cls,
        scheme: Any,
        options: Options,
        ignore: Any,
        layer: Any,
        embeddings: Any,
        activations: Any,
    ) -> "Request":
        name = scheme_name("the scheme", scheme)
        _check_options(name, options)
        if not (embeddings is None or isinstance(embeddings, str)):
            raise TypeError(f"embeddings must be the name of a scheme or None, not {embeddings!r}")
        request = cls(
            name,
            options,
            strings("ignore", ignore),
            layer_schemes(layer),
            None if embeddings is None else scheme_name("the embeddings' scheme", embeddings),
            checks.flag("activations", activations),
        )
        for pattern in request.patterns:
            matches("", pattern)
        return request

    @property
    def patterns(self) -> list[str]:
        return [*self.ignore, *(pattern for pattern, _ in self.layers)]

    @property
    def names_experts(self) -> bool:
        return any(is_for_experts(pattern) for pattern, _ in self.layers)

    def options_of(self, name: str) -> Options:
        """The group size and the zero points are the main scheme's, wherever it is named."""
        if "-" in name and (own := _QUALIFIED.fullmatch(name)):
            size = int(own[2]) if own[2] else "channel" if own[3] else None
            return Options(size, bool(own[4]), self.options.clip_search)  # type: ignore[arg-type]
        return (
            self.options if name == self.scheme else Options(clip_search=self.options.clip_search)
        )


def is_for_experts(pattern: str) -> bool:
    """Such a pattern of `--layer` is obeyed even if only vLLM then loads the checkpoint."""
    return "experts" in pattern.replace("shared_experts", "")


def scheme_name(what: str, scheme: Any, known: Sequence[str] = SCHEMES) -> str:
    name = str(scheme).lower()
    if name not in known and not (known is SCHEMES and _QUALIFIED.fullmatch(name)):
        form = ". Integers take options as in int4-g64-asym or int8-channel" * name.startswith(
            "int"
        )
        raise ValueError(
            f"{what} must be one of {', '.join(known)}, not {name!r}{form * ('int4' in known)}"
        )
    return name


def _check_options(scheme: str, options: Options) -> None:
    if "-" in scheme and (options.asymmetric or options.group_size):
        raise ValueError(f"{scheme} has its own options: leave out --group-size and --asymmetric")
    if options.asymmetric and not scheme.startswith("int"):
        raise ValueError(f"only integer schemes can be asymmetric, not {scheme}")
    if scheme in PRESETS and options.group_size not in (None, size := PRESETS[scheme].block):
        raise ValueError(f"the group size of {scheme} is always {size}, not {options.group_size}")
    if options.group_size == TILES and scheme != "fp8":
        raise ValueError(f"only fp8 comes in tiles of {TILES}, not {scheme}")


def strings(name: str, value: Any) -> list[str]:
    is_many = isinstance(value, Iterable) and not isinstance(value, str)
    found = list(value) if is_many else [value]
    if not all(isinstance(string, str) for string in found):
        raise TypeError(f"{name} must be a string or an iterable of strings, not {value!r}")
    return found


def layer_schemes(
    layer: Any, known: Sequence[str] = SCHEMES, example: str = "lm_head=int8"
) -> list[tuple[str, str]]:
    if isinstance(layer, Mapping):
        layer = [f"{pattern}={layer[pattern]}" for pattern in strings("layer", layer.keys())]
    pairs = []
    for text in strings("layer", layer):
        pattern, _, scheme = text.rpartition("=")
        if not pattern:
            raise ValueError(f"a layer is given as PATTERN=SCHEME, as in {example}, not {text!r}")
        pairs.append((pattern, scheme_name(f"the scheme of {pattern!r}", scheme, known)))
    return pairs
