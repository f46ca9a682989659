import warnings

import pytest


@pytest.fixture(autouse=True)
def _products_on_the_host():
    """The `device` fixture has Numba's arrays, which say so each time."""
    warnings.filterwarnings("ignore", ".* has no matrix products")
