"""Spells a choice of schemes as few options of `compress`."""

import re
from collections.abc import Iterable, Mapping

_NUMBERED = re.compile(r"(.*?\.)([0-9]+)(\..*)")


def layer_patterns(schemes: Mapping[str, str]) -> list[tuple[str, str]]:
    """From each module's scheme. A pattern matches just the modules that it is meant for."""
    numbers: dict[tuple[str, str, str], list[str]] = {}
    patterns = []
    for module, scheme in schemes.items():
        if match := _NUMBERED.fullmatch(module):
            numbers.setdefault((scheme, match[1], match[3][1:]), []).append(match[2])
        else:
            patterns.append((f"re:{re.escape(module)}$", scheme))
    roles: dict[tuple[str, str, str], list[str]] = {}
    for (scheme, prefix, role), found in numbers.items():
        roles.setdefault((scheme, prefix, _any_of(found)), []).append(role)
    for (scheme, prefix, blocks), found in sorted(roles.items()):
        patterns.append((rf"re:{re.escape(prefix)}{blocks}\.{_any_of(found)}$", scheme))
    return patterns


def as_arguments(
    scheme: str,
    embeddings: str | None,
    layers: Iterable[tuple[str, str]],
    ignore: Iterable[str],
) -> tuple[str, ...]:
    pairs = [("--scheme", scheme), *[("--embeddings", embeddings or "")] * bool(embeddings)]
    pairs += [("--layer", f"{pattern}={name}") for pattern, name in layers]
    pairs += [("--ignore", pattern) for pattern in ignore]
    return tuple(text for pair in pairs for text in pair)


def _any_of(texts: list[str]) -> str:
    """What they all begin with, up to a dot, is said once."""
    if len(texts) == 1:
        return re.escape(texts[0])
    parent = texts[0][: texts[0].rfind(".") + 1]
    parent = parent if all(text.startswith(parent) for text in texts) else ""
    return f"{re.escape(parent)}({'|'.join(re.escape(text[len(parent) :]) for text in texts)})"
