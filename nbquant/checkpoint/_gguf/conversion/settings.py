"""The values of a JSON file, each checked as it is taken."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nbquant.checkpoint._files import CONFIG_LIMITS, read_json

CONVERT_FIRST = (
    ": convert the model first, with llama.cpp's convert_hf_to_gguf.py, and compress the .gguf file"
)


def cannot_convert(why: str) -> ValueError:
    return ValueError(why + CONVERT_FIRST)


def steps_of(stage: Any, key: str) -> list[Any]:
    """A stage of a tokenizer is absent, one step, or a sequence that has its steps under `key`."""
    if isinstance(stage, dict) and isinstance(stage.get(key), list):
        return [step for part in stage[key] for step in steps_of(part, key)]
    return [] if stage is None else [stage]


@dataclass(frozen=True)
class Settings:
    values: Mapping[str, Any]
    path: Path

    @classmethod
    def read(cls, path: Path) -> "Settings":
        """Empty if there is no such file."""
        return cls(read_json(path, CONFIG_LIMITS) if path.exists() else {}, path)

    def get(self, key: str, default: Any = None) -> Any:
        """`null` counts as absent."""
        value = self.values.get(key)
        return default if value is None else value

    def part(self, key: str) -> "Settings":
        if not isinstance(values := self.get(key, {}), dict):
            raise self._error(key, "an object")
        return Settings(values, self.path)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value < 2**31:
            raise self._error(key, "a positive integer")
        return value

    def real(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < float(np.finfo(np.float32).max):
            raise self._error(key, "a positive number")
        return float(value)

    def require(self, usual: Mapping[str, tuple[Any, ...]]) -> None:
        """Refuses the settings that a GGUF file has no way to express."""
        for key, allowed in usual.items():
            if self.get(key) is not None and self.get(key) not in allowed:
                raise cannot_convert(f"{self.path} has the unsupported {key} {self.get(key)!r}")

    def _error(self, key: str, kind: str) -> ValueError:
        return ValueError(f"{key} in {self.path} must be {kind}, not {self.get(key)!r}")
