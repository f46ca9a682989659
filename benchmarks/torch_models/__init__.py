"""Whole torch models beside torch.ao: `python -m benchmarks.torch_models`."""
