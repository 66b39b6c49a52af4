"""Keeps the user's code, which may be a script that thinks it owns the process, apart from the command."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import NoReturn

from jitcount.capture.base.patching import patched
from jitcount.errors import JitcountError

_STDOUT, _STDERR = 1, 2
_left_behind: list[
    object
] = []  # a script's own wrappers of our streams, which close them when they are freed


@contextmanager
def isolated(target: str) -> Iterator[None]:
    """Within the block there are no flags, all output goes to stderr, and an exit is an error.

    Afterwards we are in the folder where we began.
    """
    with ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        stack.enter_context(patched(sys, argv=[target]))
        stack.enter_context(_output_to_stderr())
        stack.enter_context(_no_hard_exit())
        try:
            yield
        except SystemExit as exit:
            raise JitcountError(f"{target} tried to end the process, with exit({exit.code!r})") from exit


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """At the file descriptor too, for child processes and compiled code."""
    ours = sys.stdout
    ours.flush()
    saved = os.dup(_STDOUT)
    try:
        os.dup2(_STDERR, _STDOUT)
        with redirect_stdout(sys.stderr), redirect_stderr(sys.stderr):
            try:
                yield
            finally:
                _left_behind.extend((sys.stdout, sys.stderr))
                ours.flush()
    finally:
        os.dup2(saved, _STDOUT)
        os.close(saved)
        # The user's exit handlers run after this one, and C flushes its buffers later still.
        atexit.unregister(_give_up_stdout)
        atexit.register(_give_up_stdout)


def _give_up_stdout() -> None:
    sys.stdout.flush()
    os.dup2(_STDERR, _STDOUT)


@contextmanager
def _no_hard_exit() -> Iterator[None]:
    process, hard_exit = os.getpid(), os._exit

    def soft_exit(status: int) -> NoReturn:
        if os.getpid() != process:  # a forked worker ends this way
            hard_exit(status)
        raise SystemExit(status)

    with patched(os, _exit=soft_exit):
        yield
