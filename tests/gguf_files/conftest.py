import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.gguf_files.synthetic import model_tensors, write_model


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "model.gguf", model_tensors())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"
