"""Text that comes from outside, such as a tensor's or a file's name, made safe to show."""

import contextlib
from collections.abc import Iterator

_LONGEST_MESSAGE = 2000


def printable(text: str) -> str:
    r"""Spells as `\x1b`, `\n` or `\u202e` whatever a terminal or an SVG would not show as text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def one_line(text: str, longest: int = _LONGEST_MESSAGE) -> str:
    """`printable`, and without its middle if it is too long: the ends say what and why."""
    # Cutting first spares escaping megabytes, and cutting again bounds what the escapes add.
    return _shortened(printable(_shortened(text, longest)), longest)


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Makes one printable line of each error about bad input, and of the errors that caused it.

    For a public function that reads files: its caller's traceback goes to a terminal too.
    """
    try:
        yield
    except (ValueError, OSError) as raised:
        error: BaseException | None = raised
        while error is not None:
            if len(error.args) == 1 and isinstance(error.args[0], str):
                error.args = (one_line(error.args[0]),)
            error = error.__cause__
        raise


def _shortened(text: str, longest: int) -> str:
    kept = (longest - len("...")) // 2
    return text if len(text) <= longest else f"{text[:kept]}...{text[-kept:]}"
