"""Benchmarks of nbquant beside its peers. Run them with `python -m benchmarks`."""
