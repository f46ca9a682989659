"""Checks, dtypes, formats and blocks: what everything else is built on. None of it needs Numba."""
