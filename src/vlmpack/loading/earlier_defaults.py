"""How a run that began under earlier defaults resumes.

A state records the edition of the defaults with which its run began. A loader that restores it
takes over the plan settings that the user left to vlmpack. How the data was read or split cannot
be taken over, since the user holds that data already, and perhaps its other side. There the error
names the options that give the earlier result.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

# Raise this in a release that changes a default. The states of 0.1.0 have none, and count as 1.
EDITION = 2


class EarlierDefault(NamedTuple):
    """A default that ended with edition `last`. `facts` are those of a state that it can change."""

    last: int
    where: str
    remedy: str
    facts: tuple[str, ...]


EARLIER_DEFAULTS: tuple[EarlierDefault, ...] = ()


def edition_of(state: Mapping[str, Any]) -> int:
    edition = state.get("defaults", 1)
    return edition if isinstance(edition, int) else EDITION


def remedies(state: Mapping[str, Any], changed: Collection[str]) -> str:
    """Lines that name each earlier default by which the `changed` facts may differ."""
    lines = [
        f"\n  {each.where}: {each.remedy}"
        for each in EARLIER_DEFAULTS
        if edition_of(state) <= each.last and any(fact in changed for fact in each.facts)
    ]
    if not lines:
        return ""
    return "\nThe run began under earlier defaults. These give what it had:" + "".join(lines)
