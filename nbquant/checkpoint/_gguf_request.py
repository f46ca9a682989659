"""The options of `compress` for a GGUF file. They are checked without the gguf extra."""

import os
from dataclasses import dataclass
from typing import Any

from nbquant._base.patterns import matches
from nbquant.checkpoint._request import layer_schemes, scheme_name, strings

_UNMIXED = (
    "q6_k",
    "iq4_nl",
    "iq4_xs",
    "q4_0",
    "q4_1",
    "q5_0",
    "q5_1",
    "q8_0",
    "f16",
    "bf16",
    "f32",
)
MIXES = (
    *("q2_k", "q2_k_s", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m"),
    *_UNMIXED,
)
_TYPES = ("q2_k", "q3_k", "q4_k", "q5_k", *_UNMIXED)
_ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
DEFAULT_MIX = "q4_k_m"


@dataclass(frozen=True)
class GgufRequest:
    mix: str
    ignore: list[str]
    #: Patterns and their types. The last that matches a tensor counts.
    layers: list[tuple[str, str]]
    embeddings: str | None
    imatrix: str | os.PathLike[str] | None
    #: Whether each column's importance is measured, by calibration or in the file `imatrix`.
    has_importance: bool

    @classmethod
    def checked(
        cls,
        scheme: Any,
        ignore: Any,
        layer: Any,
        embeddings: Any,
        imatrix: Any,
        *,
        is_calibrated: bool = False,
    ) -> "GgufRequest":
        name = DEFAULT_MIX if scheme is None else str(scheme).lower()
        mix = scheme_name("the scheme of a GGUF file", _ALIASES.get(name, name), MIXES)
        if not (imatrix is None or isinstance(imatrix, str | os.PathLike)):
            raise TypeError(f"imatrix must be a path or None, not {imatrix!r}")
        has_importance = is_calibrated or imatrix is not None
        if mix == "q2_k_s" and not has_importance:
            raise ValueError(
                "q2_k_s loses too much without an importance file: give --imatrix or --calibration"
            )
        if embeddings is not None:
            embeddings = scheme_name("the embeddings' scheme", embeddings, _TYPES)
        layers = layer_schemes(layer, _TYPES, "ffn_down=q6_k")
        request = cls(mix, strings("ignore", ignore), layers, embeddings, imatrix, has_importance)
        for pattern in request.patterns:
            matches("", pattern)
        return request

    @property
    def patterns(self) -> list[str]:
        return self.ignore + [pattern for pattern, _ in self.layers]


def has_gguf_suffix(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(".gguf")


def is_gguf_file(source: str | os.PathLike[str]) -> bool:
    """By its name, so that a mistyped path does not turn into a request to a server."""
    return has_gguf_suffix(source) and not os.path.isdir(os.path.expanduser(source))


def refuse_options(**is_given: bool) -> None:
    """For the options that only a compressed-tensors checkpoint has."""
    for name in filter(is_given.get, is_given):
        raise ValueError(f"--{name.replace('_', '-')} does not apply to a GGUF file")


def check_can_be_calibrated(source: str | os.PathLike[str], imatrix: Any) -> None:
    if imatrix is not None:
        raise ValueError("--calibration measures the importance itself: leave out --imatrix")
    if is_gguf_file(source):
        raise ValueError(
            "--calibration runs the model in transformers, and so needs its folder or its Hugging "
            "Face name. For a GGUF source, give --imatrix"
        )


def check_folder_is_meant(
    source: str | os.PathLike[str], out: str | os.PathLike[str], scheme: Any, imatrix: Any
) -> None:
    name = str(scheme).lower()
    for cause, is_given in (
        (f"the scheme {name}", name in MIXES or name in _ALIASES),
        ("--imatrix", imatrix is not None),
        ("a GGUF source", is_gguf_file(source)),
    ):
        if is_given:
            raise ValueError(f"{cause} needs an output whose name ends in .gguf, not '{out}'")
