"""A part's record: one JSON object a line, added as the part runs, so that a crash loses nothing.

The first line has the `part` and the `machine`, and the last its `status`. Each line between has a
`test` or a benchmark `case`, and its `outcome`.
"""

import collections
import json
from pathlib import Path
from typing import Any, NamedTuple


def append(path: Path, **fields: Any) -> None:
    with path.open("a") as file:
        file.write(json.dumps(fields) + "\n")


def end(path: Path, **fields: Any) -> None:
    """Adds the last line, in place of any that a killed process left half written."""
    text = path.read_text()
    if not text.endswith("\n"):
        path.write_text(text[: text.rindex("\n") + 1])
    append(path, **fields)


class Record(NamedTuple):
    part: str
    #: Its `gpu` is None in a rehearsal.
    machine: dict[str, Any]
    #: The text that the names of the tests or cases had to contain.
    match: str
    entries: list[dict[str, Any]]
    status: str

    @classmethod
    def read(cls, path: Path) -> "Record":
        whole_lines = path.read_text().split("\n")[:-1]
        first, *rest = map(json.loads, whole_lines)
        status = rest.pop()["status"] if rest and "status" in rest[-1] else "interrupted"
        return cls(first["part"], first["machine"], first["match"], rest, status)

    def counts(self) -> str:
        """Such as "1 failed, 12 passed"."""
        outcomes = collections.Counter(entry["outcome"] for entry in self.entries)
        return ", ".join(f"{outcomes[name]} {name}" for name in sorted(outcomes)) or "nothing ran"
