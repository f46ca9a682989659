"""`save` and `load`, and their file."""
