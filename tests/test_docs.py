"""Runs the examples of the manual, and checks its links, paths, names and signatures."""

import ast
import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest

import nbquant as nq

ROOT = Path(__file__).parent.parent
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "benchmarks" / "README.md"]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
CALL = re.compile(r"`([A-Za-z_][\w.]*)\(([^`]*)\)`")
#: A table whose first column has another library's names.
FOREIGN_TABLE = re.compile(r"\s*\| (PyTorch|Caffe2) \|")
PEERS = ("torch", "jax", "dask", "onnx", "onnxruntime", "sklearn", "transformers")
COMPAT = ("compat.caffe2", "compat.deepspeed", "compat.onnx", "compat.pytorch")
SUBMODULES = ("checkpoint", "nn", *COMPAT, "torch", "jax")


def page_name(page):
    return page.relative_to(ROOT).as_posix()


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """The names that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def missing_files(page):
    """A page may name a source file by any end of its path, such as `cpu/_sweep.py`."""
    folders = [ROOT / name for name in ("benchmarks", "examples", "nbquant", "tests")]
    paths = [path.as_posix() for folder in folders for path in folder.rglob("*")]
    for name in re.findall(r"`([\w/]+(?:\.py|/))`", prose(page)):
        if not any(path.endswith("/" + name.removesuffix("/")) for path in paths):
            yield name


def is_ours(value):
    """Not so a method that is inherited from `tuple` or `torch.nn.Module`."""
    return str(getattr(value, "__module__", "")).startswith("nbquant")


@functools.cache
def public_callables():
    """Each public function, class and method by its full name, and the pages' `f` and `layer`."""
    found = {}
    for suffix in ("", *(f".{name}" for name in SUBMODULES)):
        module = importlib.import_module(f"nbquant{suffix}")
        found |= {f"nbquant{suffix}.{name}": getattr(module, name) for name in module.__all__}
    for name, owner in list(found.items()):
        if inspect.isclass(owner) or isinstance(owner, nq.Scheme):
            found |= {f"{name}.{member}": value for member, value in inspect.getmembers(owner)}
    found |= {f"f.{name}": f for name, f in nq.scalar_functions("int8")._asdict().items()}
    found["layer"] = nq.nn.QLinear.__call__
    found["layer.accumulate"] = nq.nn.QLinear.accumulate
    return {name: value for name, value in found.items() if callable(value) and is_ours(value)}


def real_signatures(name):
    """Those of all that `name` could mean, without annotations or `self`."""
    name = re.sub(r"^nq\.", "nbquant.", name)
    ending = f".nbquant.{name}" if name in nq.__all__ else f".{name}"
    for full_name, value in public_callables().items():
        if f".{full_name}".endswith(ending):
            parameters = inspect.signature(value).parameters.values()
            plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
            yield inspect.Signature(plain)


def printed_signature(parameters):
    try:
        return inspect.signature(eval(f"lambda {parameters}: None", {}))
    except (SyntaxError, NameError):
        return None


def accepts(signature, arguments):
    call = ast.parse(f"f({arguments})", mode="eval").body
    try:
        signature.bind_partial(*call.args, **{keyword.arg: None for keyword in call.keywords})
    except TypeError:
        return False
    return True


def calls(page):
    """Each `name(...)`, and whether it is a signature or only a use.

    A signature begins a paragraph or a heading, is in a table's first column, or has a bare `*`.
    """
    for paragraph in prose(page).split("\n\n"):
        for call in CALL.finditer(paragraph):
            before = paragraph[: call.start()]
            in_first_column = re.fullmatch(r"\|[^|]*", before.rpartition("\n")[2])
            if call[2] != "..." and not (in_first_column and FOREIGN_TABLE.match(paragraph)):
                leads = in_first_column or not before.strip("#\n ")
                yield call[1], " ".join(call[2].split()), bool(leads or "*," in call[2])


def wrong_calls(page):
    """A signature must be the whole of the real one, and a use must fit it."""
    for name, inside, is_signature in calls(page):
        real = list(real_signatures(name))
        is_chain = ")." in inside
        if is_signature and not is_chain:
            printed = printed_signature(inside)
            is_right = any(str(printed) == str(signature) for signature in real)
        elif real and not is_chain:
            is_right = any(accepts(signature, inside) for signature in real)
        else:
            is_right = bool(real) or not name.startswith(("nq.", "nbquant."))
        if not is_right:
            yield f"{name}({inside}) is really {' or '.join(sorted(set(map(str, real)))) or 'gone'}"


def unmentioned(names):
    """Only code counts, so that `load` is not found in a sentence."""
    code = [re.findall(r"`([^`]+)`", prose(page)) for page in MANUAL]
    words = set(re.findall(r"\w+", " ".join(span for spans in code for span in spans)))
    return [name for name in names if name not in words]


@pytest.fixture
def _frameworks():
    for name in ("torch", "jax"):
        pytest.importorskip(name)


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
    assert list(broken_links(page)) == []


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_named_files_exist(page):
    assert list(missing_files(page)) == []


@pytest.mark.usefixtures("_frameworks")
@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_signatures_are_the_real_ones(page):
    assert list(wrong_calls(page)) == []


def test_the_manual_names_everything_public():
    assert unmentioned([*nq.__all__, "made_up"]) == ["made_up"]


@pytest.mark.usefixtures("_frameworks")
@pytest.mark.parametrize(
    ("check", "right", "wrong"),
    [
        (broken_links, "[a](page.md)", "[a](other.md)"),
        (broken_links, "[a](page.md#a-heading)", "[a](page.md#heading)"),
        (broken_links, "[a](#a-heading)", "```sh\n# comment\n```\n[a](#comment)"),
        (missing_files, "`cpu/_sweep.py`", "`nn/_sweep.py`"),
        (wrong_calls, "`nq.save(path, values)`", "`nq.save(file, values)`"),
        (wrong_calls, "| `load(path)` | a |", "| `lode(path)` | a |"),
        (wrong_calls, "### `save(path, values)`", "### `save(values, path)`"),
        (wrong_calls, "`pack(q, bits, *, out=None)`", "`pack(q, bits, out=None)`"),
        (wrong_calls, "`pack(q, bits, *, out=None)`", "`pack(q, bits)`"),
        (wrong_calls, "A `pack(q, bits, *, out=None)`", "A `pack(q, bits, *, out=0)`"),
        (wrong_calls, "Use `Int(8, narrow=True)`", "Use `Int(8, thin=True)`"),
        (wrong_calls, "Use `nq.load(file)`", "Use `nq.lode(file)`"),
    ],
)
def test_a_planted_mistake_is_found(check, right, wrong, tmp_path):
    page = tmp_path / "page.md"
    for text, mistakes in (right, 0), (wrong, 1):
        page.write_text(f"# A `heading`\n\n{text}\n")
        assert len(list(check(page))) == mistakes
