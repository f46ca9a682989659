"""Benchmarks on a GPU. Run them with `python -m benchmarks.cuda`."""
