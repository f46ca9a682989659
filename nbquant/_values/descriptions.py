"""Formats, rules and granularities as plain data, for files and for compiled graphs."""

import dataclasses
import functools
import json
from typing import Any

from nbquant._base import checks
from nbquant._base.blocks import Granularity
from nbquant._base.formats import Codebook, Float, Format, Int
from nbquant._base.limits import JsonLimits
from nbquant._values.rule import Rule, checked_rule

#: The longest settings have a codebook of 256 values and a block of 64 axes.
_SETTINGS_LIMITS = JsonLimits(size=64_000, values=1000)


def format_fields(format: Format) -> dict[str, Any]:
    return {"type": type(format).__name__, **dataclasses.asdict(format)}


def format_from(type: str, **fields: Any) -> Format:
    if checks.choice("a format's type", type, ("Int", "Float", "Codebook")) == "Int":
        return Int.between(fields["min"], fields["max"])
    return Float(**fields) if type == "Float" else Codebook(**fields)


@functools.lru_cache(maxsize=1024)
def settings_text(rule: Rule, granularity: Granularity) -> str:
    """All of `QParams` but its arrays. Exported graphs hold this text, so its keys must stay."""
    fields = {"format": format_fields(rule.format), **rule.options, **granularity._asdict()}
    return json.dumps(fields)


def fields_of(text: str) -> dict[str, Any]:
    _SETTINGS_LIMITS.check("the text of the settings", text.encode())
    return json.loads(text)


@functools.lru_cache(maxsize=1024)
def settings_from(text: str) -> tuple[Rule, Granularity]:
    fields = fields_of(text)
    granularity = Granularity.checked(fields.pop("axis"), fields.pop("block"))
    return checked_rule(format_from(**fields.pop("format")), **fields), granularity
