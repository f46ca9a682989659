"""Runs a causal language model on text, a block at a time. Imported only when that is asked for."""

try:
    import torch  # noqa: F401
    import transformers  # noqa: F401
except ImportError:
    raise ImportError(
        "running a model needs the calibration extra: pip install 'nbquant[calibration]'"
    ) from None
