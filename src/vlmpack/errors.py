"""The errors and the warning that a user's data or settings can cause."""

from collections.abc import Mapping
from typing import Any

_DIGESTS = ("data", "split", "sizes", "mixture", "plan")  # whose values would tell a user nothing


class VlmpackError(Exception):
    """Base of every error that names a place, a cause and a remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())


class SettingsError(VlmpackError, ValueError):
    """An argument, or a combination of them, that cannot work."""


class DataError(VlmpackError, ValueError):
    """A source that cannot be used as a whole."""


class BadRecordError(DataError):
    """One record that cannot be trained on.

    Args:
        cause: A short fixed phrase to count by, such as "missing image".
        detail: The value found, and the remedy.
        place: The file and position, where they are known.
    """

    notices: tuple[Any, ...] = ()

    def __init__(self, cause: str, detail: str, place: str = "") -> None:
        super().__init__(cause, detail, place)
        self.cause = cause
        self.detail = detail
        self.place = place

    def at(self, place: str) -> "BadRecordError":
        """The same fault, with its place filled in."""
        placed = BadRecordError(self.cause, self.detail, place)
        placed.notices = self.notices
        return placed

    def __str__(self) -> str:
        return one_line(": ".join(part for part in (self.place, self.cause, self.detail) if part))


class UnsupportedModelError(VlmpackError, ValueError):
    """A model or processor that packing would train wrongly."""


class RankMismatchError(VlmpackError, RuntimeError):
    """The ranks of one job do not have the same data, settings or plan."""


class ResumeError(VlmpackError, ValueError):
    """A saved state that does not belong to this loader."""


class VlmpackWarning(UserWarning):
    """Something was left out, or needs the user's attention."""

    def __str__(self) -> str:
        return printable(super().__str__())


class Stopped(Exception):
    """Unwinds a producer thread whose consumer has left. It never reaches the user."""


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that a terminal does not act on them."""
    if text.isprintable():
        return text
    return "".join(
        c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text
    )


def one_line(text: str) -> str:
    """`printable`, and with no line break, by which a file's name could forge a line of output."""
    return printable(text).replace("\n", "\\n")


def differences(one: Mapping[str, Any], other: Mapping[str, Any]) -> str:
    """The facts that differ, in words, or "" if none does."""
    names = [name for name in {**one, **other} if one.get(name) != other.get(name)]
    if {"data", "split"} <= set(names):
        names.remove("split")
    if set(names) - {"sizes", "plan"}:
        names = [name for name in names if name not in ("sizes", "plan")]  # mere consequences
    return ", ".join(
        name if name in _DIGESTS else f"{name} ({one.get(name)} against {other.get(name)})"
        for name in names
    )
