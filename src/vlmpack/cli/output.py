"""How commands print: results on standard output, everything else on standard error."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlmpack.errors import SettingsError, printable

if TYPE_CHECKING:
    from rich.console import Console

FAULT_FOUND = 1
USER_ERROR = 2
UNEXPECTED_ERROR = 3
PIPE_CLOSED = 141  # as shells report a program that SIGPIPE ended


def console() -> "Console":
    """A console that reads no markup in users' text, and wraps lines only on a terminal."""
    from rich.console import Console

    class Terminal(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError  # Rich would exit with 1, which here means a fault was found

    width = None if sys.stdout.isatty() else 10_000
    return Terminal(markup=False, highlight=False, emoji=False, width=width)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def field_lines(uses: Iterable[tuple[str, str]], reading: Iterable[str]) -> list[str]:
    """What became of each field of the records, and what they settled, one a line."""
    lines = [f"  {field} -> {use}" for field, use in uses]
    decided = [f"Decided from the records: {effect}." for effect in reading]
    return ["Fields:", *lines, *decided] if lines else decided


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2))


def writable(path: Path, *suffixes: str, source: str | Path | None = None) -> Path:
    """Check that `path` has one of `suffixes`, if given, and is not `source`. Create its folder."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise SettingsError(f"{path}: give a file name that ends in {' or '.join(suffixes)}.")
    if source is not None and os.path.realpath(os.path.expanduser(source)) == str(path.resolve()):
        raise SettingsError(f"{path} is the input, and would be overwritten: give another name.")
    if path.is_dir():
        raise SettingsError(f"{path} is a folder: give the name of a file to write.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise SettingsError(f"Cannot write {path}: {path.parent} is not a folder.") from None
    return path


def picture_path(path: Path) -> Path:
    return writable(path, ".png", ".svg", ".pdf", ".jpg")
