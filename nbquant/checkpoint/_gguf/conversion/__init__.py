"""Shows a model of transformers as the float GGUF model that llama.cpp expects."""
