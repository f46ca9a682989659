"""Patterns that name the tensors or modules of a model."""

import re
from fnmatch import fnmatchcase


def matches(name: str, pattern: str) -> bool:
    """Whether a glob covers whole parts of a dotted name, or `re:REGEX` matches from its start."""
    if not pattern.startswith("re:"):
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")
    try:
        return any(re.match(pattern[3:], text) for text in (name, name.removesuffix(".weight")))
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"the pattern {pattern!r} is not a valid regex: {error}") from None
