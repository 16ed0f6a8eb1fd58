"""What was in the data and is not trained on as the user may expect, though its record is kept."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from vlmpack.errors import VlmpackWarning

# Data whose keys are ids has a new field in every record.
MAX_KINDS = 200
_SHOWN = 12


@dataclass(frozen=True)
class Notice:
    """One thing that was passed over or guessed, in so many `records`.

    `name` is the field, marker or token, and listing it in `ignore_fields` silences the notice. It
    is empty where only another option can. `message` says what happens and which option settles
    it, in the same words for every record. `example` and `place` are from the first record.
    """

    name: str
    message: str
    example: str = ""
    records: int = 1
    place: str = ""

    @property
    def kind(self) -> tuple[str, str]:
        return self.name, self.message

    def __str__(self) -> str:
        if not self.records:  # it is about whole files
            return f"{self.message} ({self.example})" if self.example else self.message
        count = f"{self.records:,} record{'s' * (self.records != 1)}"
        example = ": ".join(filter(None, (self.place, self.example))).replace("\n", "\\n")
        return f"{self.message} ({count}{example and '; first at '}{example})"


_OTHERS = Notice("", f"Over {MAX_KINDS} other things are passed over too.")


def merged(notices: Iterable[Notice]) -> list[Notice]:
    """One notice of each kind, with the records added up, in order of appearance."""
    first: dict[tuple[str, str], Notice] = {}
    counts: dict[tuple[str, str], int] = {}
    for notice in notices:
        # Questions have room of their own, so that no number of notices can hide them.
        room = MAX_KINDS if type(notice) is Notice else 2 * MAX_KINDS
        if notice.kind not in first and len(first) >= room:
            notice = replace(_OTHERS, records=notice.records)
        first.setdefault(notice.kind, notice)
        counts[notice.kind] = counts.get(notice.kind, 0) + notice.records
    return [replace(notice, records=counts[kind]) for kind, notice in first.items()]


def warn_of(notices: Sequence[Notice], listed_in: str) -> None:
    if not (notices := [notice for notice in notices if type(notice) is Notice]):
        return
    lines = ["Some of the data is not trained on as you may expect:"]
    lines += [f"- {notice}" for notice in notices[:_SHOWN]]
    if len(notices) > _SHOWN:
        lines.append(f"- and {len(notices) - _SHOWN} more, listed in {listed_in}.")
    if name := next((notice.name for notice in notices if notice.name), None):
        lines.append(f"To accept one as it is, name it, as in ignore_fields=[{name!r}].")
    warnings.warn("\n".join(lines), VlmpackWarning, 3)
