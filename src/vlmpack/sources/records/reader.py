"""One record, in whatever layout, to one Sample."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from vlmpack.errors import BadRecordError, VlmpackError
from vlmpack.notices import MAX_KINDS, Notice, warn_of
from vlmpack.sample import ImageRef, MediaRef, Sample, Turn
from vlmpack.sources.media.image_refs import ImageFinder
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records import fields, placing, webdataset
from vlmpack.sources.records.account import Account, Fields, Names
from vlmpack.sources.records.detection import Detector
from vlmpack.sources.records.fields import tidy
from vlmpack.sources.records.layouts import Shapes
from vlmpack.sources.records.leftovers import name_leftovers
from vlmpack.sources.records.markers import Markers
from vlmpack.sources.records.messages import MessageReader
from vlmpack.sources.records.ratings import rating_names
from vlmpack.sources.records.training_fields import check_label, check_placeholders, loss_switch
from vlmpack.sources.records.turns import DraftTurn, check_turns
from vlmpack.sources.records.values import (
    UnspelledNumberError,
    as_list,
    as_text,
    brief,
    respell,
    wrong_type,
)


class RecordReader:
    """Reads records, detecting each one's layout. Relative image paths start from `folder`."""

    def __init__(self, options: ReadOptions, folder: str) -> None:
        self._options = options
        self._finder = ImageFinder(options, folder)
        self._markers = Markers(options, self._finder)
        self._messages = MessageReader(options, self._finder)
        self._shapes = Shapes(options, self._messages, self._markers)
        aliases = {**fields.ALIASES, **fields.CHOICE_FIELDS}
        self._named = {k: theirs for k, theirs in options.named_columns.items() if k in aliases}
        unread = (*options.ignore_fields, *(fields.FIELD_NAMES if options.only_columns else ()))
        self._names = Names(aliases, unread, self._named)
        self._detector = Detector(options, self._named)

    def field_of(self, name: object) -> str | None:
        """The standard name of a header or key, if it is one that is read."""
        field = self._names.of(name)
        return field if field in fields.ALIASES else None

    def sample(
        self, record: object, raw_json: str | bytes | None = None, notices: Sequence[Notice] = ()
    ) -> Sample:
        """`notices` are the container's about this record, such as a guessed encoding."""
        sample = self._sample(record, raw_json)
        return replace(sample, notices=(*notices, *sample.notices)) if notices else sample

    def _sample(self, value: object, raw_json: str | bytes | None) -> Sample:
        if isinstance(value, Sample):
            return self._checked(value, value.record)
        record = _as_record(value)
        shaped: Any = record
        if callable(self._options.layout):
            shaped, raw_json = self._call_layout(record), None
            if isinstance(shaped, Sample):
                uses = tuple((str(key), "given to the layout function") for key in record)
                return self._checked(replace(shaped, uses=uses), shaped.record or record)
        try:
            try:
                turns, account = self._read(shaped)
            except UnspelledNumberError:
                turns, account = self._read(_as_record(respell(shaped, raw_json)))
        except RecursionError:
            raise BadRecordError("nested too deeply", "it is nested without end.") from None
        check_turns(turns)
        notices = tuple(account.notices.values())
        if notices and (ignored := self._options.ignore_fields):
            notices = tuple(n for n in notices if not (n.name and tidy(n.name) in ignored))
        return Sample(turns=turns, record=record, uses=tuple(account.uses.items()), notices=notices)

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
        turns, account = [], Account()
        for turn in sample.turns:
            if turn.role not in ("system", "user", "assistant"):
                raise BadRecordError(
                    "unknown role", f"{turn.role!r}: use system, user or assistant."
                )
            given = (turn.parts,) if isinstance(turn.parts, str) else turn.parts
            parts: tuple[str | MediaRef, ...] = tuple(
                as_text(part, "a turn")
                if isinstance(part, str)
                else self._finder.one(part, account, "")
                for part in given
            )
            turns.append(replace(turn, parts=parts))
        check_turns(tuple(turns))
        return Sample(turns=tuple(turns), record=record, uses=sample.uses, notices=sample.notices)

    def _read(self, values: Mapping[str, Any]) -> tuple[tuple[Turn, ...], Account]:
        if webdataset.KEY in values:
            values = webdataset.flatten(values, tuple(self._options.ignore_fields))
        account = Account()
        try:
            return self._read_fields(account.open(values, self._names, "record")), account
        finally:
            account.opened.clear()  # a cycle, which would keep the record until a collection

    def _read_fields(self, record: Fields) -> tuple[Turn, ...]:
        check_placeholders(record.values)
        if loss_switch(record) is False:
            raise BadRecordError("nothing to train on", "the record switches its loss off.")
        if "messages" in record.keys and tidy(record.key("messages")) == "contents":
            self._keep_only_gemini_contents(record)
        shape = self._detector.shape(record)
        if "label" in record.keys:
            check_label(record, shape)
        if self._options.min_rating and not (shape == "texts" and rating_names(record)):
            record.account.notice(
                "",
                "min_rating filters 'texts' by its *_ratings fields. Some records have neither, "
                "or only one of the two, and are kept whole.",
            )
        drafts: list[DraftTurn] = getattr(self._shapes, shape)(record)
        if "system" in record:
            self._shapes.add_system(record, drafts)
        if self._named:
            self._name_fallbacks(record)
        return self._turns(record, drafts, shape)

    def _keep_only_gemini_contents(self, record: Fields) -> None:
        """Other data has a passage under "contents"."""
        if "messages" in self._named or self._messages.holds_messages(record.get("messages")):
            return
        record.keys = {name: keys for name, keys in record.keys.items() if name != "messages"}

    def _name_fallbacks(self, record: Fields) -> None:
        for name, theirs in self._named.items():
            key = record.key(name)
            if key is not None and tidy(key) not in theirs:
                record.account.notice(
                    "",
                    f"columns names the field {' and '.join(map(repr, theirs))}, which some "
                    f"records lack. Their {key!r} is read in its place. Check the spelling.",
                )

    def _images(self, record: Fields) -> list[ImageRef]:
        if "images" not in record:
            return []
        if "images" not in self._named or tidy(record.key("images")) not in self._named["images"]:
            value = record.take("images", "image")
            return self._finder.all(value, record.account, record.path("images"))
        return [
            image
            for key in record.keys["images"]
            for image in self._finder.all(record.take_key(key, "image"), record.account, str(key))
        ]

    def _turns(self, record: Fields, drafts: list[DraftTurn], shape: str) -> tuple[Turn, ...]:
        """Put the images in place, and account for all that is left over."""
        account, markers = record.account, self._markers
        images = self._images(record)
        prompts, media = [], list[MediaRef](images)
        for draft in drafts:
            if draft.role != "assistant":
                prompts += [part for part in draft.parts if isinstance(part, str)]
                draft.parts = markers.split(draft.parts, account)
                media += [part for part in draft.parts if isinstance(part, MediaRef)]
        for text in prompts:
            markers.name_others(text, account, has_images=bool(media))
        name_leftovers(account, self._options, media, shape)
        if markers.chosen and not images:
            images = placing.take_marked_images(drafts)
        numbered = self._options.numbered_markers
        turns, unplaced = placing.place_images(drafts, images, account, numbered=numbered)
        if unplaced:
            listed = len(images) > 1 or as_list(record.get("images")) is not None
            placing.check_answer_markers(drafts, unplaced, markers, account, listed=listed)
        for turn in turns:
            if turn.role == "assistant":
                markers.name_in_answer(turn.text, account, unplaced=bool(unplaced))
        return turns


def _as_record(value: object) -> Mapping[str, Any]:
    """A bare list of objects is a conversation."""
    if isinstance(value, Mapping):
        return value
    items = as_list(value)
    if items and isinstance(items[0], Mapping):
        return {"messages": items}
    raise BadRecordError("not a record", f"expected an object, found {brief(value)}.")


_last_reader: tuple[ReadOptions, str, RecordReader, set[tuple[str, str]]] | None = None


def _reader_for(options: ReadOptions) -> tuple[RecordReader, set[tuple[str, str]]]:
    """The last call's reader if it fits, and the kinds of notice that it has warned of."""
    global _last_reader
    last, folder = _last_reader, os.getcwd()
    if last is None or last[0] is not options or last[1] != folder:
        last = _last_reader = options, folder, RecordReader(options, folder), set()
    return last[2:]


def read_quietly(record: object, options: ReadOptions) -> Sample:
    """`read_record` for callers that count the sample's notices themselves."""
    return _reader_for(options)[0].sample(record)


def read_record(record: object, options: ReadOptions) -> Sample:
    """One record from any iterable. Image paths start from image_root or the working folder.

    Each kind of notice gives one warning, for as long as the same `options` are passed.
    """
    reader, warned = _reader_for(options)
    sample = reader.sample(record)
    new = [notice for notice in sample.notices if notice.kind not in warned]
    if new and len(warned) < MAX_KINDS:
        warned.update(notice.kind for notice in new)
        warn_of(new, "the sample's .notices")
    return sample
