"""Keeps the pickles of version 0.1.0 loading, which name the private modules of that release."""

import sys
from types import ModuleType
from typing import Any

from nbquant._observers.observer import rebuild_observer
from nbquant._values.qparams import rebuild_qparams

#: Each held public functions or classes. Those that have a name here also held a `_rebuild`.
_MODULES = {
    **dict.fromkeys(["_apply", "_bytes", "_choose", "_formats", "_scheme", "_saving"]),
    "_histogram_observer": None,
    "_observers": rebuild_observer,
    "_qparams": rebuild_qparams,
}


def install(public: dict[str, Any]) -> None:
    """`public` has the package's exports, by name."""
    for name, rebuild in _MODULES.items():
        # Two of the names are now those of folders.
        module = sys.modules.setdefault(f"nbquant.{name}", ModuleType(f"nbquant.{name}"))
        vars(module).update(public if rebuild is None else public | {"_rebuild": rebuild})
