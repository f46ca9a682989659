"""Puts the disk cache in the place of Numba's own, with a key for all that shapes CPU code."""

import hashlib
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numba
from numba import config

from nbquant._backend import disk_cache
from nbquant._lanes.numba_internals import (
    NullCache,
    dump_compiled,
    load_compiled,
    machine,
    use_cache,
)
from nbquant.cpu._target import TARGET

#: The names in `numba.config` that change the machine code. The others choose messages, dumps,
#: threads or folders, or belong to CUDA.
_CODE_SETTINGS = (
    "BOUNDSCHECK",
    "CPU_FEATURES",
    "CPU_NAME",
    "DEBUGINFO_DEFAULT",
    "DEBUG_ARRAY_OPT",
    "DEBUG_ARRAY_OPT_RUNTIME",
    "DEBUG_JIT",
    "DEBUG_NRT",
    "DEBUG_NRT_STACK_LIMIT",
    "ENABLE_AVX",
    "ENABLE_PROFILING",
    "EXTEND_VARIABLE_LIFETIMES",
    "FULL_TRACEBACKS",
    "LLVM_REFPRUNE_FLAGS",
    "LLVM_REFPRUNE_PASS",
    "LOOP_VECTORIZE",
    "OPT",
    "PARFOR_MAX_TUPLE_SIZE",
    "SLP_VECTORIZE",
    "USING_SVML",
)
_SETTINGS_SEEN: set[str] = set()


class DiskCache(NullCache):
    """Numba's cache interface, for one function with one signature.

    `name` tells the function from all others of the package. Unless the disk cache covers the
    functions and operands in `ingredients`, the disk is left alone.
    """

    def __init__(self, name: str, ingredients: tuple[Any, ...]) -> None:
        self._key = f"{name} {_settings()} {TARGET.features} {machine()}"
        self._is_covered = disk_cache.covers(ingredients)
        self._is_settled = False
        identity = self._key.encode() if self._is_covered else uuid.uuid4().bytes
        #: A name for the function. Numba's own can clash between code from different processes.
        self.symbol = f"kernel_{hashlib.sha256(identity).hexdigest()[:24]}"

    @contextmanager
    def serving(self, compiled: Any) -> Iterator[None]:
        """Inside, a dispatcher or a `CFunc` must be compiled, and does so through this cache."""
        use_cache(compiled, self)
        yield
        # The attribute is private. Were it renamed, every process would compile everything again.
        if not self._is_settled:
            raise RuntimeError(
                f"nbquant does not support Numba {numba.__version__}, which bypassed its cache"
            )

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        payload = disk_cache.read(self._key) if self._is_covered else None
        if payload is None:
            return None
        self._is_settled = True
        return load_compiled(target_context, payload)

    def save_overload(self, signature: Any, result: Any) -> None:
        self._is_settled = True
        # Numba reads the environment again as it starts to compile, and links in helpers that it
        # compiled earlier. So once the settings have changed, no key describes the result.
        if self._is_covered and {_settings()} == _SETTINGS_SEEN:
            disk_cache.write(self._key, dump_compiled(result))


def _settings() -> str:
    settings = repr([getattr(config, name) for name in _CODE_SETTINGS])
    _SETTINGS_SEEN.add(settings)
    return settings
