from importlib.util import find_spec

import pytest

from tests.cli.conftest import cli  # noqa: F401

collect_ignore_glob = [] if find_spec("torch") and find_spec("transformers") else ["test_*"]


@pytest.fixture(autouse=True, scope="module")
def _one_quiet_thread():
    """Tiny models gain nothing from threads, and standard error is checked."""
    import torch
    import transformers

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    yield
    transformers.logging.enable_progress_bar()
    torch.set_num_threads(threads)
