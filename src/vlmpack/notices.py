"""What is passed over in a record and does not bear on training. `vlmpack check` lists it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from vlmpack.errors import one_line

# Data whose keys are ids has a new field in every record.
MAX_KINDS = 200


@dataclass(frozen=True)
class Notice:
    """Something that was passed over in records that are kept.

    Attributes:
        name: The field, marker or token. Listing it in `ignore_fields` silences the notice. It is
            empty where only another option can.
        message: What happens, in the same words for every record.
        example: The value in the first such record.
        records: How many records have it.
        place: The file and position of the first.
    """

    name: str
    message: str
    example: str = ""
    records: int = 1
    place: str = ""

    @property
    def kind(self) -> tuple[Any, ...]:
        return self.name, self.message

    def __str__(self) -> str:
        if not self.records:  # it is about whole files
            return f"{self.message} ({one_line(self.example)})" if self.example else self.message
        count = f"{self.records:,} record{'s' * (self.records != 1)}"
        example = one_line(": ".join(filter(None, (self.place, self.example))))
        where = "; first at " if self.place else "; for example "
        return f"{self.message} ({count}{example and where}{example})"


_OTHERS = Notice("", f"Over {MAX_KINDS} other things are passed over too.")


def merged(notices: Iterable[Notice]) -> list[Notice]:
    """One notice of each kind, with the records added up, in order of appearance."""
    first: dict[tuple[Any, ...], Notice] = {}
    counts: dict[tuple[Any, ...], int] = {}
    for notice in notices:
        # Questions have room of their own, so that no number of notices can hide them.
        room = MAX_KINDS if type(notice) is Notice else 2 * MAX_KINDS
        if notice.kind not in first and len(first) >= room:
            notice = replace(_OTHERS, records=notice.records)
        first.setdefault(notice.kind, notice)
        counts[notice.kind] = counts.get(notice.kind, 0) + notice.records
    return [replace(notice, records=counts[kind]) for kind, notice in first.items()]
