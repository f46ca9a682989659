"""The `nbquant` command."""

import argparse
import atexit
import contextlib
import gc
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import NoReturn

import nbquant as nq
from nbquant._base.printable import one_line
from nbquant._cli import compress, evaluate, report

_COMMANDS = {"report": report, "compress": compress, "evaluate": evaluate}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status. Whatever a user can cause ends in one line on standard error."""
    arguments = _parser().parse_args(argv)
    # Python's last search for garbage, among Numba's objects, takes a tenth of a short command.
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _termination_as_interrupt(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            for warning in getattr(arguments, "overruled", ()):
                _say("warning", warning)
            _COMMANDS[arguments.command].run(arguments)
            sys.stdout.flush()
    except KeyboardInterrupt:
        _say("error", "interrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has seen enough. Python flushes again at exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError, ImportError, MemoryError) as error:
        _say("error", str(error) or type(error).__name__)
        return 1
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """It can quote arguments, which a shell's `*` takes from file names."""
        super().error(one_line(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="nbquant", description=nq.__doc__)
    parser.add_argument("--version", action="version", version=f"nbquant {nq.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    return parser


def _say(kind: str, message: object) -> None:
    print(f"nbquant: {kind}: {one_line(str(message))}", file=sys.stderr)


@contextlib.contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """Lets `kill` and a closed terminal clean up as Ctrl-C does. `nohup` is respected."""
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
                if signal.getsignal(number) == signal.SIG_DFL:
                    restore.callback(signal.signal, number, signal.SIG_DFL)
                    signal.signal(number, signal.default_int_handler)
        yield
