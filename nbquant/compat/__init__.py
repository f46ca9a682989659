"""Other libraries' operators, with their arguments and bits. Import the submodule you need."""
