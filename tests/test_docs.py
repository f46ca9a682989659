"""Runs the examples of the manual, and checks its links."""

import re
from pathlib import Path

import pytest

import nbquant as nq

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PEERS = ("torch", "jax", "dask", "onnx", "onnxruntime", "sklearn", "transformers")


def page_name(page):
    return page.name


@pytest.mark.parametrize("page", [p for p in PAGES if EXAMPLE.search(p.read_text())], ids=page_name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "example"}
    for example in EXAMPLE.finditer(text):
        for peer in PEERS:
            if re.search(rf"^(import|from) (nbquant\.)?{peer}\b", example[1], re.MULTILINE):
                pytest.importorskip(peer)
        lines_before = "\n" * text.count("\n", 0, example.start(1))
        exec(compile(lines_before + example[1], page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_manual_names_everything_public():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in nq.__all__ if not re.search(rf"\b{name}\b", manual)] == []
