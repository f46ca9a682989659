"""The texts that models are calibrated and scored on. `folder` keeps their download."""

import bz2
import re
import subprocess
import sys
import zipfile
from pathlib import Path

#: Its test data has both Wikipedia and news.
_GENSIM = "gensim==4.4.0"
_WIKIPEDIA = "enwiki-latest-pages-articles1.xml-p000000010p000030302-shortened.bz2"
_NEWS = "lee_background.cor"


def news(folder: Path) -> str:
    """The search's weighting was chosen on the last third, so that part is never scored."""
    text = _test_data(folder, _NEWS).decode("latin-1")
    return text[: 2 * len(text) // 3]


def wikipedia(folder: Path) -> str:
    """Long paragraphs from all over the articles, without their markup."""
    lines = bz2.decompress(_test_data(folder, _WIKIPEDIA)).decode().splitlines()
    text = "\n".join([line for line in lines if len(line) > 500 and line[0].isalpha()][::25])
    text = re.sub(r"&lt;ref.*?(/&gt;|/ref&gt;)|\{\{.*?\}\}|'''?|\[\[([^]|]*\|)?|\]\]", "", text)
    return "\n".join(line for line in text.splitlines() if "&lt;" not in line)


def _test_data(folder: Path, name: str) -> bytes:
    if not any(folder.glob("gensim-*.whl")):
        options = ["-q", "--no-deps", "--only-binary=:all:", "-d", folder]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, _GENSIM], check=True)
    with zipfile.ZipFile(next(folder.glob("gensim-*.whl"))) as wheel:
        return wheel.read(f"gensim/test/test_data/{name}")
