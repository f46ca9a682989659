"""The immutable values of the API, `QParams` and `Scheme`, and the records inside them."""
