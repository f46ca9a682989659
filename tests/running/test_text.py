"""Texts as people save them become the tokens that the tokenizers library gives."""

import json
import os
import tracemalloc

import pytest
import tokenizers

from nbquant.checkpoint._running.samples import samples_of
from nbquant.checkpoint._text import Text
from tests.running.models import CONTEXT, TEXT, load, save_model, write_tokenizer

FIRST, SECOND = "Naïve café\ncrème 🦙, " * 4, "日本語 and\u2028more text. " * 4
CHAT = [{"role": "user", "content": FIRST}, {"role": "assistant", "content": SECOND}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture
def read(folder, tmp_path):
    model = load(folder)

    def read(content, name="text.txt", samples=None, length=2, tokenizer=folder, most=10_000):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        text = Text.checked("text", tmp_path / name, samples, length)
        return samples_of(text, tokenizer, model, most).tolist()

    return read


@pytest.fixture
def cut(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))

    def cut(text, length=2):
        ids = tokenizer.encode(text).ids
        return [ids[i : i + length] for i in range(0, len(ids) - length + 1, length)]

    return cut


def lines(*values, **options):
    return "".join(json.dumps(value, **options) + "\n" for value in values)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_marks_and_line_endings(mark, ending, read, cut):
    assert read(mark + FIRST.replace("\n", ending)) == cut(FIRST)
    documents = mark + lines(FIRST, SECOND).replace("\n", ending * 2)
    assert read(documents, "a.jsonl") == cut(f"{FIRST}</s>{SECOND}")


@pytest.mark.parametrize("ascii", [True, False])
def test_each_form_of_json_lines(ascii, read, cut):
    texts = lines({"id": 1, "text": FIRST}, " ", SECOND, ensure_ascii=ascii).rstrip()
    assert read(texts, "a.JSONL") == cut(f"{FIRST}</s>{SECOND}")
    chats = lines({"messages": CHAT}, CHAT, ensure_ascii=ascii)
    assert read(chats, "a.jsonl") == cut(f"<s>user: {FIRST}</s><s>assistant: {SECOND}</s>" * 2)


def test_defaults_follow_the_model_and_the_text(read, cut):
    assert read(TEXT, length=None, most=3) == cut(TEXT, CONTEXT)[:3]
    assert read(TEXT[:1000], length=None, most=16) == cut(TEXT[:1000], CONTEXT)


def test_every_sample_begins_as_the_tokenizer_does(read, cut, tmp_path):
    bos = write_tokenizer(tmp_path, adds_bos=True).token_to_id("<s>")
    expected = [[bos, *sample[1:]] for sample in cut(f"<s>{FIRST}", 8)]
    assert read(FIRST, length=8, tokenizer=tmp_path) == expected


@pytest.mark.parametrize("name", ["text.txt", "text.jsonl"])
def test_only_the_start_of_a_huge_file_is_read(name, read, cut, tmp_path):
    (tmp_path / name).write_text(TEXT * 4 if name == "text.txt" else lines(TEXT) * 4, "utf-8")
    os.truncate(tmp_path / name, 1 << 30)  # Its zeros would be refused.
    tracemalloc.start()
    try:
        assert read(None, name, samples=4, length=64) == cut(TEXT, 64)[:4]
        assert tracemalloc.get_traced_memory()[1] < 1 << 26
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        *((FIRST.encode(e), "a.txt", "must be UTF-8") for e in ("utf-16", "utf-32")),
        ("café au lait".encode("cp1252"), "a.txt", "must be UTF-8"),
        ("plain".encode("utf-16-le"), "a.txt", "must be UTF-8"),
        *((lines("a").encode(e), "a.jsonl", "must be UTF-8") for e in ("utf-16", "utf-16-le")),
        *((blank, name, "has no text") for blank in ("", "\ufeff \n") for name in ("a", "a.jsonl")),
        ("a", "a.txt", "too short: it has 1 tokens"),
        (lines("a", {"prompt": "b"}), "a.jsonl", r"line 2 of .* has the keys \['prompt'\]"),
        (lines("a") + "b\n", "a.jsonl", "line 2 of .* must be JSON Lines"),
        (lines({"text": "a"}, indent=1), "a.json", "line 1 of .* must be JSON Lines"),
        (lines([{"content": "a"}]), "a.jsonl", "needs a role"),
        (lines([{"role": "user", "text": "a"}]), "a.jsonl", "needs a role and a content"),
        (lines([{"role": "user", "content": None}]), "a.jsonl", "needs a role and a content"),
        *((lines([item] * 2), "a.json", "one JSON array") for item in ("a", {"text": "a"})),
        (lines(7), "a.jsonl", "it is 7"),
        ('"\\ud83e"\n', "a.jsonl", "line 1 of .*surrogates"),
    ],
)
def test_files_that_are_refused(content, name, message, read):
    with pytest.raises(ValueError, match=message):
        read(content, name)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"samples": 100}, ValueError, "too short.*100 x 2 are needed.*fewer --samples"),
        ({"samples": 0}, ValueError, "samples"),
        ({"samples": 1.5}, TypeError, "samples"),
        ({"length": 1}, ValueError, "sample length"),
        ({"length": CONTEXT + 1}, ValueError, f"context of {CONTEXT}"),
    ],
)
def test_counts_that_are_refused(options, error, message, read):
    with pytest.raises(error, match=message):
        read(FIRST, **options)


def test_what_the_tokenizer_lacks(read, folder, tmp_path):
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    with pytest.raises(ValueError, match="tokenizer"):
        read(FIRST, tokenizer=tmp_path)
    write_tokenizer(tmp_path, chat_template=None)
    with pytest.raises(ValueError, match="has chat messages, but the model has no chat template"):
        read(lines(CHAT), "a.jsonl", tokenizer=tmp_path)
