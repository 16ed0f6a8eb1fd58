"""Turn whatever stops a command into a message and an exit status."""

import os
import select
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import typer

from vlmpack.cli.output import PIPE_CLOSED, UNEXPECTED_ERROR, USER_ERROR, say
from vlmpack.errors import VlmpackError


def without_tracebacks(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def guarded(**values: Any) -> None:
        try:
            try:
                command(**values)
            finally:
                sys.stdout.flush()  # a closed pipe or a full disk shows here, not at shutdown
        except (typer.Exit, typer.Abort, typer.BadParameter):
            raise
        except Exception as error:
            if os.environ.get("VLMPACK_TRACEBACK"):
                raise
            raise typer.Exit(_explain(error)) from error

    return guarded


def _explain(error: Exception) -> int:
    if isinstance(error, BrokenPipeError) and _stdout_is_closed():
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more
        return PIPE_CLOSED
    if isinstance(error, VlmpackError | OSError):
        names_file = isinstance(error, OSError) and error.filename and error.strerror
        say("error: " + ("{0.filename}: {0.strerror}" if names_file else "{0}").format(error))
        return USER_ERROR
    say(
        f"error: {type(error).__name__}: {error}\n"
        "Check the values and files that you gave. If they are sound, this is a bug in vlmpack: "
        "run again with VLMPACK_TRACEBACK=1 to see where it arose."
    )
    return UNEXPECTED_ERROR


def _stdout_is_closed() -> bool:
    """Whether the broken pipe is standard output, and not a worker's or a server's."""
    if not hasattr(select, "poll"):
        return True
    watch = select.poll()
    watch.register(sys.stdout, 0)  # errors and hang-ups are reported whatever the mask
    return bool(watch.poll(0))
