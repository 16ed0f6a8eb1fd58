"""The options that say what a source's records mean."""

import codecs
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field

from vlmpack.errors import SettingsError
from vlmpack.options import Number, Options, Positive, Texts, option
from vlmpack.sources.records.fields import (
    CHOICE_FIELDS,
    FIELD_NAMES,
    LAYOUT_NAMES,
    MESSAGE_FIELDS,
    PATH_IN_MARKER,
    ROLES,
    SEVERAL_COLUMNS,
    SWITCH_FIELDS,
    TOOL_ROLES,
    TRAINING_COLUMNS,
    tidy,
)

if TYPE_CHECKING:
    from vlmpack.sample import Sample

    LayoutFunction = Callable[[dict[str, Any]], Sample | Mapping[str, Any] | None]
else:
    LayoutFunction = Callable

Columns = Mapping[str, str | Sequence[str]]


def _layout(name: str) -> str:
    if tidy(name) not in LAYOUT_NAMES:
        raise ValueError(f"one of {', '.join(sorted(LAYOUT_NAMES))}")
    return tidy(name)


def _columns(columns: Columns) -> Columns | None:
    pairs = {tidy(k): tidy(v) for k, v in sorted(columns.items()) if isinstance(v, str)}
    lists = {
        tidy(k): tuple(map(tidy, v)) for k, v in sorted(columns.items()) if not isinstance(v, str)
    }
    known = {*FIELD_NAMES, *CHOICE_FIELDS, *MESSAGE_FIELDS, *SWITCH_FIELDS, *TRAINING_COLUMNS}
    if not known.issuperset(pairs) and known.issuperset(pairs.values()):
        pairs = {ours: theirs for theirs, ours in pairs.items()}  # only one way round makes sense
    if not known.issuperset(pairs):
        raise ValueError(f"a mapping whose keys are among {', '.join(sorted(known))}")
    if not all(v and FIELD_NAMES.get(k, k) in SEVERAL_COLUMNS for k, v in lists.items()):
        raise ValueError(f"one name for each key, or a list for {', '.join(SEVERAL_COLUMNS)}")
    return {**pairs, **lists} or None


def _roles(roles: Mapping[str, str]) -> Mapping[str, str] | None:
    pairs = {tidy(theirs): tidy(ours) for theirs, ours in sorted(roles.items())}
    known = {*ROLES.values(), *TOOL_ROLES.values()}
    if not known.issuperset(pairs.values()):
        raise ValueError(f"a mapping whose values are among {', '.join(sorted(known))}")
    return pairs or None


def _encoding(name: str) -> str:
    try:
        "a".encode(name)  # unlike a look-up, this refuses codecs such as "zlib"
    except LookupError:
        raise ValueError("a Python codec name, such as 'utf-8', 'cp1252' or 'gb18030'") from None
    return codecs.lookup(name).name


def _delimiter(text: str) -> str:
    if text in ("\\t", "tab"):
        return "\t"
    if len(text) != 1 or text in '"\r\n':
        raise ValueError("one character, such as ';' or 'tab'")
    return text


def _prompts(prompts: Sequence[str]) -> str | Sequence[str]:
    if not prompts:
        raise ValueError("a list of at least one text")
    return prompts if len(prompts) > 1 else prompts[0]


def _markers(markers: Sequence[str]) -> Sequence[str]:
    for sides in (marker.split(PATH_IN_MARKER) for marker in markers):
        if len(sides) > 2 or not all(side.strip() for side in sides):
            raise ValueError(f"a list of texts, with text on both sides of any {PATH_IN_MARKER}")
    return tuple(sorted(set(markers)))


def _ratings(floors: Mapping[str, float]) -> Mapping[str, float]:
    return {f"{tidy(k).removesuffix('_ratings')}_ratings": v for k, v in floors.items()}


def _field_names(names: str | Sequence[str]) -> Sequence[str]:
    return tuple(sorted(set(map(tidy, names.split(",") if isinstance(names, str) else names))))


class RecordOptions(Options):
    """Records"""

    layout: Annotated[str, AfterValidator(_layout)] | LayoutFunction | None = option(
        None, "The name of the records' layout, or in Python a function.", unset="detected"
    )
    columns: Annotated[Columns, AfterValidator(_columns)] | None = option(
        None, "Your names for the fields, such as `question` to `my_column`."
    )
    only_columns: bool = option(False, "Read no field but those that `columns` names.")
    roles: Annotated[Mapping[str, str], AfterValidator(_roles)] | None = option(
        None, "What your roles mean, such as `customer` to `user`."
    )
    encoding: Annotated[str, AfterValidator(_encoding)] | None = option(
        None, "The encoding of text files. A byte-order mark overrides it.", unset="detected"
    )
    delimiter: Annotated[str, AfterValidator(_delimiter)] | None = option(
        None, "The character between a CSV file's cells.", unset="detected"
    )
    caption_prompt: Annotated[Texts, AfterValidator(_prompts)] = option(
        "", "The user's text in a caption record, or a list to draw from."
    )
    system: str | None = option(None, "The system prompt of conversations that have none.")
    loss_weight: Positive = option(1.0, "Multiplies the weight of every label.")
    answers: Literal["majority", "first", "each", "all", "json"] | None = option(
        None, "What to train on where a record has a list of answers.", unset="detected"
    )
    from_pandas: bool | None = option(
        None, "Read the answer 3.0 as 3, and Python's spelling as JSON.", unset="detected"
    )
    join_choices: bool | None = option(
        None, "Add the hint and the choices to the question.", unset="unless it has them"
    )
    answer_index: Annotated[int, Field(ge=0, le=1)] | None = option(
        None, "The number of the first choice, where answers are numbers: 0 or 1.", unset="detected"
    )
    answer_is_text: bool | None = option(
        None, "An answer that is a number is never the index of a choice.", unset="detected"
    )
    markers: Annotated[Texts, AfterValidator(_markers)] = option(
        (), "More texts that stand for an image, such as `<ImageHere>` or `<img>{path}</img>`."
    )
    numbered_markers: bool | None = option(
        None, "Put the second image at `<image2>`, and so on.", unset="detected"
    )
    min_rating: Number | Annotated[Mapping[str, Number], AfterValidator(_ratings)] | None = option(
        None, "Keep turns rated at least this: one number, or one for each rating."
    )
    ignore_fields: Annotated[str | Texts, AfterValidator(_field_names)] = option(
        (), "Fields to read as if they were absent."
    )
    prompts_only: bool = option(
        False, "Take records with no answer, for generation. `load` does if no record has one."
    )
    text_only: bool = option(
        False, "The data is meant to have no media, whatever it refers to.", in_key=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.answer_index is not None and (self.join_choices is False or self.answer_is_text):
            raise SettingsError(
                "answer_index goes with neither join_choices=False nor answer_is_text."
            )

    @cached_property
    def named_columns(self) -> dict[str, tuple[str, ...]]:
        """`columns` by standard names, each with the user's one or more fields."""
        named: dict[str, tuple[str, ...]] = {}
        for ours, theirs in (self.columns or {}).items():
            name = FIELD_NAMES.get(ours, ours)
            named[name] = (*named.get(name, ()), *([theirs] if isinstance(theirs, str) else theirs))
        return named
