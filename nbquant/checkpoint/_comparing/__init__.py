"""Runs quantized models beside their source. Imported only when that is asked for."""

import nbquant.checkpoint._running  # noqa: F401  It names the extra that is missing.
