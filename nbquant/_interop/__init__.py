"""The arrays of other libraries: viewing them, and giving results their type."""
