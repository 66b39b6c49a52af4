"""The `jitcount` command. Only `run` and `demo` import torch."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence

from jitcount.cli.commands import ERROR
from jitcount.cli.parser import build_parser
from jitcount.display.text import printable
from jitcount.errors import JitcountError

__all__ = ["main"]

_INTERRUPTED = 130  # the shell's code for Ctrl-C


def _say(kind: str, message: object) -> None:
    """One line on stderr."""
    print(f"jitcount: {kind}: {printable(' '.join(str(message).split()))}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit code."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    options = build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *rest, **more: _say("warning", message)
            code: int = options.command(options)
        sys.stdout.flush()
        return code
    except JitcountError as error:
        if getattr(options, "traceback", False):
            raise
        _say("error", error)
        return ERROR
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # as in `jitcount show ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
