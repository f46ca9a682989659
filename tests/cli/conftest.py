import os

import pytest

from nbquant._cli import main
from tests.cli.models import llama_tensors, write_model


class Command:
    """Runs `nbquant` in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments):
        """Returns standard output, and keeps standard error in `stderr`."""
        status = main([str(argument) for argument in arguments])
        stdout, self.stderr = self._capsys.readouterr()
        assert status == 0, self.stderr
        return stdout

    def fails(self, *arguments):
        """Returns the error, which must be one line and all that is printed."""
        status = main([str(argument) for argument in arguments])
        stdout, stderr = self._capsys.readouterr()
        assert status != 0
        assert stdout == ""
        assert stderr.startswith("nbquant: error: ")
        assert stderr.count("\n") == 1
        return stderr


@pytest.fixture
def cli(capsys):
    return Command(capsys)


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model", llama_tensors())


@pytest.fixture
def sharded(tmp_path):
    return write_model(tmp_path / "sharded", llama_tensors(), shards=2)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def child_environment(pytestconfig):
    """Lets a child process import this checkout from any directory."""
    return os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
