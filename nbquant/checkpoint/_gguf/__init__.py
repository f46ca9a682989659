"""Reads and writes the files of llama.cpp. Imported only when one is asked for."""

try:
    import gguf  # noqa: F401
except ImportError:
    raise ImportError("GGUF files need the gguf extra: pip install 'nbquant[gguf]'") from None
