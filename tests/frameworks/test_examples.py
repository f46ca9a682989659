import re
import runpy
from pathlib import Path

import pytest

import nbquant as nq

pytest.importorskip("sklearn")

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def percentages_printed_by(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return [float(number) for number in re.findall(r"([\d.]+)%", capsys.readouterr().out)]

    return run


def test_training_recovers_accuracy_that_two_bits_lose(percentages_printed_by):
    pytest.importorskip("torch")
    full, post_training, aware = percentages_printed_by("train_digits.py", "--bits", "2")
    assert full > 95
    assert aware > max(90, post_training)


def test_packed_embeddings_keep_their_neighbours(percentages_printed_by, tmp_path):
    int8, int4 = percentages_printed_by("quantize_embeddings.py", str(tmp_path / "indexes"))
    assert int8 > 95
    assert int4 > 80
    assert nq.load(tmp_path / "indexes")["int4"].shape == (100_000, 256)


def test_training_in_low_precision_keeps_the_accuracy(percentages_printed_by):
    pytest.importorskip("torch")
    full, mxfp8, nvfp4 = percentages_printed_by("train_low_precision.py")
    assert min(mxfp8, nvfp4) > full - 2 > 93
