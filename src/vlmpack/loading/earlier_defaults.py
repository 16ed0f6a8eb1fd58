"""How a run that began under earlier defaults resumes.

A state records the edition of the defaults with which its run began. A loader that restores it
takes over the plan settings that the user left to vlmpack. How the data was read or split cannot
be taken over, since the user holds that data already, and perhaps its other side. There the error
names the options that give the earlier result.

To change a default: keep an option that gives the earlier samples and digests, add a line to
`_EARLIER`, and add a case to tests/package/test_stored_defaults.py.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from vlmpack.errors import ResumeError
from vlmpack.options import as_keywords

# Raise this in a release that changes a default. The states of 0.1.0 have none, and count as 1.
EDITION = 3
# The fact by which a stream's records differ. It shows only when they are read.
RECORDS = "records"

_READ, _TOKENS = ("data", RECORDS), ("data", "sizes", "labels", RECORDS)


class ChangedStateError(ResumeError):
    """A state and a loader differ in the `facts` with these names."""

    def __init__(self, message: str, facts: Collection[str] = ()) -> None:
        super().__init__(message)
        self.facts = facts


class _Earlier(NamedTuple):
    """`options` give what was the default for `case`, where it can change one of `facts`.

    `trait` is what a loader must have for it to matter, and `call` takes the options.
    """

    case: str
    options: Mapping[str, Any]
    facts: tuple[str, ...] = _READ
    trait: str = ""
    call: str = ""


def _ignoring(*names: str) -> dict[str, list[str]]:
    return {"ignore_fields": list(names)}


# By the last edition in which they were the default.
_FOLLOWED: dict[int, dict[str, Any]] = {1: {"own_rows": False}}
_EARLIER = {
    1: (
        _Earlier("copies, or one prompt", {"group_copies": False}, ("split",), "split", "split"),
        _Earlier("a split source", {"keep_held_out": True}, ("split",), "mixture", "mix"),
        _Earlier("files of several splits", {"split": "all"}),
        _Earlier("a column of splits", _ignoring("split")),
        _Earlier("choices", {"join_choices": False}),
        _Earlier("choices that were joined", {"answer_index": 0}),
        _Earlier("a context or passage", _ignoring("context", "passage")),
        _Earlier("several captions or answers", {"answers": "majority"}),
        _Earlier("answers that are lists or JSON text", {"answers": "json"}),
        _Earlier("parts of a turn as JSON text", _ignoring("parts_as_text")),
        _Earlier("answers such as 3.0", {"from_pandas": False}),
        _Earlier("turns with a mask", {"columns": {"masked": "mask"}}, _TOKENS),
        _Earlier("records that repeat earlier steps", _ignoring("repeated_steps"), _TOKENS),
        _Earlier("a missing or empty question", _ignoring("no_question", "empty_question")),
        _Earlier("reasoning in answers", {"keep_reasoning": False}, _TOKENS),
        _Earlier("another trainer's marker, such as", _ignoring("<ImageHere>"), trait="media"),
        _Earlier("markers such as <image 2>", {"numbered_markers": False}, trait="media"),
        _Earlier("files outside image_root", {"allow_outside_root": True}, trait="media"),
        _Earlier("TIFF files of several pages", _ignoring("first_frame"), trait="media"),
        _Earlier("video", {"num_frames": 8192}, _TOKENS, "video"),
        _Earlier(
            "damaged video",
            _ignoring("cut_short", "damaged_start", "repeated_times", "damaged_frames"),
            trait="video",
        ),
        _Earlier("video", {"dummy_video": False}, ("dummy_tokens", "dummy_video"), "stream"),
        _Earlier("text that was cut or divided", {"dummy_room": False}, _TOKENS, "shortened"),
    ),
    2: (_Earlier("recordings beside images or video", _ignoring("wav", "mp3"), trait="media"),),
}


def edition_of(state: Mapping[str, Any]) -> int:
    edition = state.get("defaults", 1)
    return edition if isinstance(edition, int) else EDITION


def earlier_settings(edition: int) -> dict[str, Any]:
    """The plan settings whose defaults were different in that edition, with their values then."""
    later = sorted((last for last in _FOLLOWED if last >= edition), reverse=True)
    return {name: value for last in later for name, value in _FOLLOWED[last].items()}


def earlier_options(state: Mapping[str, Any]) -> set[str]:
    """The options that may have to be added to a program, for a state that 0.1.0 itself saved."""
    if "defaults" in state:
        return set()
    return {"encoding", "image_bits", "fps"}.union(*(each.options for each in _EARLIER[1]))


@contextmanager
def naming_options(edition: int, traits: Collection[str]) -> Iterator[None]:
    """Add to a refusal the options by which a loader with these traits may get its earlier data."""
    try:
        yield
    except ChangedStateError as error:
        lines = [
            f"  {each.case}: {each.call}(..., {as_keywords(each.options)})"
            if each.call
            else f"  {each.case}: {as_keywords(each.options)}"
            for last, table in _EARLIER.items()
            for each in table
            if edition <= last and each.trait in {"", *traits} and {*each.facts} & {*error.facts}
        ]
        if not lines:
            raise
        heading = (
            "The run began before some defaults changed. If the data is as it was, load it with "
            "the options for what it has. CHANGELOG.md lists the few changes that none undoes."
        )
        raise ResumeError("\n".join([str(error), heading, *lines])) from None
