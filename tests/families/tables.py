"""Writes a table of families beside the code that reads it."""

import json
from importlib import metadata
from pathlib import Path

from nbquant.checkpoint import _families


def versions(*packages):
    return {package: metadata.version(package) for package in packages}


def write_table(runtime, facts_by_name):
    """One line for each set of facts, with the names that have it."""
    names = {}
    for name, facts in sorted(facts_by_name.items()):
        names.setdefault(json.dumps(facts, separators=(",", ":")), []).append(name)
    entries = ",\n".join(f'"{" ".join(these)}":{facts}' for facts, these in names.items())
    text = f'{{"learned from":{json.dumps(versions(runtime))},"entries":{{\n{entries}\n}}}}\n'
    Path(_families.__file__).with_name(f"{runtime}.json").write_text(text)
    _families.table.cache_clear()


def outdated(runtime, facts_by_name):
    """The names for which the table has other facts."""
    table = _families.table(runtime)
    return [name for name, facts in facts_by_name.items() if table.get(name) != facts]
