"""One line in `NAMED` names a format."""

import shutil
import subprocess
import sys
from pathlib import Path

import nbquant as nq

ENTRIES = """
    "float8_e2m5": Float(2, 5),
    "float5": Float(2, 2, specials="none"),
    "signs": Codebook([-1, 1]),
    "ternary": Int.between(-1, 1),
    "e5m2": float8_e5m2,
"""
CHECKS = """
import numpy as np, nbquant as nq
from nbquant._ops import bytes
from nbquant._values import qparams

for name in "float8_e2m5", "float5", "signs", "ternary":
    assert repr(nq.Scheme(name).format) == name
assert repr(nq.Scheme("e5m2").format) == "float8_e5m2"
assert nq.Float(2, 5).dtype == np.uint8
assert np.dtype("uint8") not in (*qparams.SCALE_FORMATS, *bytes._CODE_BITS)
"""


def test_a_name_needs_no_dtype(tmp_path):
    package = shutil.copytree(Path(nq.__file__).parent, tmp_path / "nbquant")
    source, last = package / "_base" / "formats.py", '    "nf4": nf4,'
    source.write_text(source.read_text().replace(last, last + ENTRIES))
    subprocess.run([sys.executable, "-c", CHECKS], cwd=tmp_path, check=True)
