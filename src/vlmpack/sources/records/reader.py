"""One record, in whatever layout, to one Sample."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from vlmpack.errors import BadRecordError, VlmpackError
from vlmpack.notices import Notice
from vlmpack.sample import MediaRef, Sample, Turn
from vlmpack.sources.media.image_refs import ImageFinder, looks_like_image
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records import fields, webdataset
from vlmpack.sources.records.fields import tidy
from vlmpack.sources.records.layouts import Shapes
from vlmpack.sources.records.messages import MessageReader
from vlmpack.sources.records.turns import DraftTurn, check_turns, place_images
from vlmpack.sources.records.values import (
    UnspelledNumberError,
    as_text,
    brief,
    is_blank,
    respell,
    wrong_type,
)
from vlmpack.sources.storage.files import is_url

_MAX_KEY_SETS = 1024
# Each shape, and the fields that a record needs for it.
_NEEDS = {
    "messages": ({"messages"},),
    "texts": ({"texts"},),
    "question": ({"question", "answer"}, {"input", "answer"}),
    "caption": ({"caption"},),
}
_KTO_FIELDS = frozenset(("completion", "messages"))  # beside these, 'label' is KTO's verdict
_INLINE_PATH = re.compile(r"<img>([^<>\n]{1,1000})</img>")
_NUMBERED_IMAGE = re.compile(r"(image|img)_?[0-9]+")


class _FieldRoles(NamedTuple):
    keys: tuple[Any, ...]
    read: list[tuple[Any, str]]  # each key with its standard name, the preferred ones first
    unread: list[Any]
    numbered: list[Any]  # unread keys such as "image_2"
    shapes: list[str]  # those allowed, in the order to try them
    rated: bool


class RecordReader:
    """Reads records, detecting each one's layout. Relative image paths start from `folder`."""

    def __init__(self, options: ReadOptions, folder: str) -> None:
        self._options = options
        self._finder = ImageFinder(options, folder)
        self._messages = MessageReader(options, self._finder)
        self._shapes = Shapes(options, self._messages)
        layout = options.layout
        self._allowed = fields.LAYOUT_NAMES[layout] if isinstance(layout, str) else tuple(_NEEDS)
        self._named = {
            theirs: fields.FIELD_NAMES[ours]
            for ours, theirs in (options.columns or {}).items()
            if ours in fields.FIELD_NAMES
        }
        self._roles_by_keys: dict[tuple[Any, ...], _FieldRoles] = {}
        self.warn = self._shapes.warn

    def field_of(self, name: object) -> str | None:
        """The standard name of a header or key, if it is one that is read."""
        return self._named.get(tidy(name)) or fields.FIELD_NAMES.get(tidy(name))

    def sample(
        self, record: object, raw_json: str | bytes | None = None, notices: Sequence[Notice] = ()
    ) -> Sample:
        """`notices` are the container's about this record, such as a guessed encoding."""
        sample = self._sample(record, raw_json)
        return replace(sample, notices=(*notices, *sample.notices)) if notices else sample

    def _sample(self, record: object, raw_json: str | bytes | None) -> Sample:
        if isinstance(record, Sample):
            return self._checked(record, record.record)
        if not isinstance(record, Mapping):
            raise BadRecordError("not a record", f"expected an object, found {brief(record)}.")
        shaped: Any = record
        if callable(self._options.layout):
            shaped, raw_json = self._call_layout(record), None
            if isinstance(shaped, Sample):
                return self._checked(shaped, shaped.record or record)
        try:
            try:
                turns = self._turns(shaped)
            except UnspelledNumberError:
                turns = self._turns(respell(shaped, raw_json))
        except RecursionError:
            raise BadRecordError("nested too deeply", "it is nested without end.") from None
        check_turns(turns)
        return Sample(turns=turns, record=record)

    def _call_layout(self, record: Mapping[str, Any]) -> Sample | Mapping[str, Any]:
        function: Any = self._options.layout
        try:
            result = function(dict(record))
        except (VlmpackError, MemoryError):
            raise
        except Exception as error:
            detail = f"{type(error).__name__}: {error}"
            raise BadRecordError("layout function failed", detail) from error
        if result is None:
            raise BadRecordError(fields.LEFT_OUT_BY_FUNCTION, "it returned None.")
        if not isinstance(result, Sample | Mapping):
            raise wrong_type("the layout function's result", "a Sample or a dict", result)
        return result

    def _checked(self, sample: Sample, record: Mapping[str, Any]) -> Sample:
        """Validate a Sample that the user built, by the same rules as any other record."""
        turns = []
        for turn in sample.turns:
            if turn.role not in ("system", "user", "assistant"):
                raise BadRecordError(
                    "unknown role", f"{turn.role!r}: use system, user or assistant."
                )
            given = (turn.parts,) if isinstance(turn.parts, str) else turn.parts
            parts: tuple[str | MediaRef, ...] = tuple(
                as_text(part, "a turn") if isinstance(part, str) else self._finder.one(part)
                for part in given
            )
            turns.append(replace(turn, parts=parts))
        check_turns(tuple(turns))
        return Sample(turns=tuple(turns), record=record)

    def _turns(self, record: Mapping[str, Any]) -> tuple[Turn, ...]:
        if webdataset.KEY in record:
            record = webdataset.flatten(record, tuple(self._options.ignore_fields))
        keys = tuple(record)
        roles = self._roles_by_keys.get(keys) or self._field_roles(keys)
        values: dict[str, Any] = {}
        for key, name in roles.read:
            if name not in values and not is_blank(value := record[key]):
                values[name] = value
        watched = not self._messages.watched.isdisjoint(values)
        if watched and not self._messages.loss_weight(values):
            raise BadRecordError("nothing to train on", "the record switches its loss off.")
        shape = self._shape(values, roles)
        if "label" in values:
            _check_label(values["label"], shape)
        if self._options.min_rating and not (shape == "texts" and roles.rated):
            self.warn(
                "min_rating filters 'texts' by its *_ratings fields. Some records have neither, "
                "or only one of the two, and are kept whole."
            )
        drafts: list[DraftTurn] = getattr(self._shapes, shape)(values)
        if "system" in values and not (drafts and drafts[0].role == "system"):
            drafts.insert(
                0, DraftTurn("system", self._messages.parts(values["system"], "'system'"))
            )
        images = self._finder.all(values.get("images"))
        text_only = not images and not any(
            isinstance(part, MediaRef) for draft in drafts for part in draft.parts
        )
        if text_only:
            _check_no_inline_path(drafts)
        for key in roles.unread if text_only else roles.numbered:
            if looks_like_image(record[key]):
                raise BadRecordError(
                    "image not read",
                    f"{key!r} seems to hold an image, and would be left out. Pass "
                    f"columns={{'image': {key!r}}} or a layout function to read it, or "
                    f"ignore_fields=[{key!r}].",
                )
        return place_images(drafts, images)

    def _field_roles(self, keys: tuple[Any, ...]) -> _FieldRoles:
        """How to read each key. Cached per set of keys, as most records of a file share theirs."""
        names = {key: tidy(key) for key in keys}
        taken = {self._named[name] for name in names.values() if name in self._named}
        ranked, unread = [], []
        for key, name in names.items():
            field = fields.FIELD_NAMES.get(name)
            if name in self._named:
                ranked.append((0, key, self._named[name]))
            elif name in self._options.ignore_fields or field in taken:
                continue
            elif field:
                self._warn_of_fallback(key, field)
                ranked.append((fields.ALIASES[field].index(name), key, field))
            elif (
                name in self._messages.watched
                or name in fields.CHOICE_FIELDS
                or name.endswith("_ratings")
                or (name == "label" and not _KTO_FIELDS.isdisjoint(names.values()))
            ):
                ranked.append((0, key, name))
            else:
                unread.append(key)
        if len(self._roles_by_keys) >= _MAX_KEY_SETS:
            self._roles_by_keys.clear()
        roles = self._roles_by_keys[keys] = _FieldRoles(
            keys=keys,
            read=[(key, name) for _, key, name in sorted(ranked, key=lambda entry: entry[0])],
            unread=unread,
            numbered=[key for key in unread if _NUMBERED_IMAGE.fullmatch(names[key])],
            shapes=self._shapes_for(taken),
            rated=any(name.endswith("_ratings") for _, _, name in ranked),
        )
        return roles

    def _warn_of_fallback(self, key: object, field: str) -> None:
        for theirs, ours in self._named.items():
            if ours == field:
                self.warn(
                    f"columns names the field {theirs!r}, which some records lack. Their "
                    f"{key!r} is read in its place. Check the spelling."
                )

    def _shapes_for(self, named: set[str]) -> list[str]:
        """The shapes to try. If a record fits several, the fields named in `columns` decide."""
        if "answer" in named and "question" not in named:  # it may end a list of messages too
            return list(self._allowed)
        chosen = [shape for shape in self._allowed if any(named & need for need in _NEEDS[shape])]
        return chosen or list(self._allowed)

    def _shape(self, values: Mapping[str, Any], roles: _FieldRoles) -> str:
        for shape in roles.shapes:
            # Beside a question or an answer, a "text" could be either the other half or a caption.
            unclear = shape == "caption" and ("question" in values or "answer" in values)
            for needed in _NEEDS[shape]:
                if needed <= values.keys() and (not unclear or len(roles.shapes) == 1):
                    return shape
        present = {name for _, name in roles.read}
        asked = "question" in roles.shapes and "question" in present
        if asked and "answer" in values and "images" in values:
            return "question"  # the image is the whole question
        for shape in roles.shapes:
            if any(needed <= present and not needed <= values.keys() for needed in _NEEDS[shape]):
                empty = ", ".join(repr(key) for key, name in roles.read if name not in values)
                raise BadRecordError("nothing to train on", f"these fields are empty: {empty}.")
        wanted = (" and ".join(sorted(_NEEDS[shape][0], reverse=True)) for shape in roles.shapes)
        raise BadRecordError(
            "unknown layout",
            f"its fields are {', '.join(map(brief, roles.keys[:20])) or 'none'}, and it needs "
            f"either {', or '.join(wanted)}. Say which is which, as in columns={{'question': 'q', "
            "'answer': 'a'}, or pass a layout name or function.",
        )


def _check_label(label: object, shape: str) -> None:
    # Beside messages, a label of 0 may be a class id, so only false marks a bad answer.
    if label is False or label in ("false", "False") or (shape != "messages" and label == 0):
        raise BadRecordError(
            "unsupported field",
            "'label' marks the answer as a bad one. To train on it all the same, pass "
            "ignore_fields=['label'].",
        )


def _check_no_inline_path(drafts: list[DraftTurn]) -> None:
    """Refuse the original Qwen-VL format, which puts image paths in the text as <img>path</img>."""
    for draft in drafts:
        for part in draft.parts if draft.role == "user" else ():
            found = isinstance(part, str) and "</img>" in part and _INLINE_PATH.search(part)
            if found and (looks_like_image(found[1]) or is_url(found[1])):
                raise BadRecordError(
                    "image not read",
                    f"{brief(found[0])} names an image inside the text. With a layout function, "
                    "move its path to 'images' and put <image> in its place.",
                )


_last_reader: tuple[ReadOptions, str, RecordReader] | None = None


def read_record(record: object, options: ReadOptions) -> Sample:
    """One record from any iterable. Image paths start from image_root or the working folder."""
    global _last_reader
    last, folder = _last_reader, os.getcwd()
    if last is None or last[0] is not options or last[1] != folder:
        last = _last_reader = options, folder, RecordReader(options, folder)
    return last[2].sample(record)
