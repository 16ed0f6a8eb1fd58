"""One record, in whatever layout, to one Sample."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from vlmpack.errors import BadRecordError, VlmpackError
from vlmpack.notices import Notice
from vlmpack.questions import Question
from vlmpack.sample import DOCUMENT, ROLES, ClipRef, MediaRef, Sample, Turn, check_weight
from vlmpack.sources.media.image_refs import ImageFinder
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records import (
    audios,
    fields,
    media_settings,
    objects,
    pairs,
    tools,
    unanswered,
    webdataset,
)
from vlmpack.sources.records.account import Account, Fields, Names
from vlmpack.sources.records.answers import as_before_pandas
from vlmpack.sources.records.cells import with_cells_parsed
from vlmpack.sources.records.clips import CLIPS
from vlmpack.sources.records.detection import Detector
from vlmpack.sources.records.fields import tidy
from vlmpack.sources.records.layouts import Shapes
from vlmpack.sources.records.markers import Markers
from vlmpack.sources.records.media import MediaPlacer
from vlmpack.sources.records.media_settings import take_settings, turns_with_settings, with_settings
from vlmpack.sources.records.messages import MessageReader, take_reasoning
from vlmpack.sources.records.named_columns import NamedColumns
from vlmpack.sources.records.ratings import rating_names
from vlmpack.sources.records.split_column import check_split
from vlmpack.sources.records.tool_messages import with_results_in_order
from vlmpack.sources.records.training_fields import (
    TEMPLATE_COLUMNS,
    check_label,
    loss_weight,
    take_switch,
    with_template_columns,
)
from vlmpack.sources.records.turns import DraftTurn, check_turns
from vlmpack.sources.records.values import (
    UnspelledNumberError,
    as_list,
    as_text,
    brief,
    check_nesting,
    load_spelled,
    respell,
    wrong_type,
)

_EXTRA_FIELDS = frozenset(
    (
        "tools",
        "functions",
        "chat_template_kwargs",
        fields.WITH_TRACKS,
        *media_settings.RECORD_FIELDS,
        *fields.REASONING_FIELDS,
    )
)
_MAY_BE_AUDIO = frozenset(("audios", "images", *audios.OTHER_NAMES))
_OWN_SYSTEM = "Some records keep a system prompt of their own, in place of the one in `system`."


class RecordReader:
    """Reads records, detecting each one's layout. Relative image paths start from `folder`."""

    def __init__(self, options: ReadOptions, folder: str) -> None:
        self._options, self.max_depth = options, options.max_depth
        self._finder = ImageFinder(options, folder)
        self._markers = Markers(options, self._finder)
        self._messages = MessageReader(options, self._finder)
        self._shapes = Shapes(options, self._messages, self._markers)
        aliases = {**fields.ALIASES, **fields.CHOICE_FIELDS}
        known = (*aliases, *fields.TRAINING_COLUMNS)
        self._named = {k: theirs for k, theirs in options.named_columns.items() if k in known}
        usual = (*fields.FIELD_NAMES, *fields.TRAINING_COLUMNS)
        unread = (*options.ignore_fields, *(usual if options.only_columns else ()))
        self._names = Names(aliases, unread, self._named)
        self._detector = Detector(options, self._named)
        self._columns = NamedColumns(options)
        self._media = MediaPlacer(options, self._finder, self._markers, self._named)

    def field_of(self, name: object) -> str | None:
        """The standard name of a header or key, if it is one that is read."""
        field = self._names.of(name)
        return field if field in fields.ALIASES else None

    def sample(self, value: object, raw_json: str | bytes | None = None) -> Sample:
        """`raw_json` is the text that `value` was parsed from, which has its numbers as typed."""
        if isinstance(value, Sample):
            return self._checked(value, value.record)
        record = _as_record(value)
        shaped: Any = record
        # A tar's members are JSON files. `datasets` makes a table of them, and adds __url__.
        is_member = webdataset.KEY in record and "__url__" not in record
        account = Account(is_from_json=raw_json is not None or is_member)
        if callable(self._options.layout):
            shaped, raw_json = self._call_layout(record), None
            if isinstance(shaped, Sample):
                uses = tuple((str(key), "given to the layout function") for key in record)
                return self._checked(replace(shaped, uses=uses), shaped.record or record)
        try:
            try:
                sample = self._read(shaped, account)
            except UnspelledNumberError:
                account = Account(is_from_json=account.is_from_json)
                spelled = respell(shaped) if raw_json is None else load_spelled(raw_json)
                sample = self._read(_as_record(spelled), account)
        except RecursionError:
            raise BadRecordError("nested too deeply", "it is nested without end.") from None
        except BadRecordError as error:  # an answer to one of these may mend the record
            asked = (each for each in self._notices(account) if isinstance(each, Question))
            error.notices = (*error.notices, *asked, *account.clues)
            raise
        sample = self._with_options(sample, account)
        # The sample is new and still the reader's alone, and a copy would take a tenth of its time.
        put = object.__setattr__
        put(sample, "record", record)
        if account.is_kept:
            put(sample, "uses", tuple(account.uses.items()))
            put(sample, "notices", self._notices(account))
            put(sample, "clues", tuple(account.clues))
        return sample

    def _notices(self, account: Account) -> tuple[Notice, ...]:
        notices = tuple(account.notices.values())
        if notices and (ignored := self._options.ignore_fields):
            return tuple(n for n in notices if not (n.name and tidy(n.name) in ignored))
        return notices

    def _with_options(self, sample: Sample, account: Account) -> Sample:
        """Apply what the user has set for the whole source."""
        options = self._options
        if not (options.system or options.media_settings or options.loss_weight != 1):
            return sample

        def changed(turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
            if options.system and turns and not sample.is_document:
                if turns[0].role != "system":
                    turns = (Turn(role="system", parts=(options.system,)), *turns)
                elif turns[0].text != options.system:
                    account.notice("", _OWN_SYSTEM, brief(turns[0].text))
            return turns_with_settings(turns, tuple(options.media_settings.items()))

        weight = sample.weight * options.loss_weight
        return replace(
            sample, turns=changed(sample.turns), rejected=changed(sample.rejected), weight=weight
        )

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
        account = Account()
        check_weight(sample.weight)
        turns = self._checked_turns(sample.turns, account)
        rejected = sample.rejected and self._checked_turns(sample.rejected, account)
        sample = replace(sample, turns=turns, record=record)
        if rejected:
            sample = pairs.paired(sample, Sample(turns=rejected))
        return self._with_options(with_results_in_order(sample), account)

    def _checked_turns(self, given: Sequence[Turn], account: Account) -> tuple[Turn, ...]:
        turns = []
        for turn in given:
            if turn.role not in ROLES:
                raise BadRecordError("unknown role", f"{turn.role!r}: use {', '.join(ROLES)}.")
            parts: tuple[str | MediaRef, ...] = tuple(
                as_text(part, "a turn")
                if isinstance(part, str)
                else self._checked_media(part, account)
                for part in ((turn.parts,) if isinstance(turn.parts, str) else turn.parts)
            )
            turns.append(replace(turn, parts=parts))
        check_turns(tuple(turns))
        return self._with_tracks(tuple(turns), None)

    def _checked_media(self, part: object, account: Account) -> MediaRef:
        if isinstance(part, ClipRef):
            clip = CLIPS[part.kind].one(part, self._finder, account, "")
            return with_settings(replace(clip, settings=()), clip.settings)
        return self._finder.one(part, account, "")

    def _with_tracks(self, turns: tuple[Turn, ...], own: bool | None) -> tuple[Turn, ...]:
        """A record's `own` use_audio_in_video overrides the option."""
        if not (self._options.use_audio_in_video if own is None else own):
            return turns
        return tuple(audios.with_tracks(turn, self._options) for turn in turns)

    def _read(self, values: Mapping[str, Any], account: Account) -> Sample:
        if webdataset.KEY in values:
            values = webdataset.flatten(values, tuple(self._options.ignore_fields))
        values = with_cells_parsed(self._columns.with_nested(values), self._names, self._options)
        values = media_settings.with_settings_on_top(values)
        record = account.open(pairs.with_input_opened(values), self._names, "record")
        keys = record.keys
        try:
            check_split(record, self._options)
            if "answer" in keys and "question" in keys and "chosen" not in keys:
                self._restore_answer(record)
            objects.check_placeholders(record)
            found = objects.take_objects(record)
            sample = self._read_pair(record) if pairs.is_pair(record) else self._read_fields(record)
            if found is not None:
                sample = objects.with_objects(sample, found)
            return with_results_in_order(sample)
        finally:
            if account.is_kept:
                record.keys = keys  # which reading a pair changes
                self._columns.check(record)
            account.opened.clear()  # a cycle, which would keep the record until a collection

    def _restore_answer(self, record: Fields) -> None:
        if record.account.is_kept or self._options.from_pandas:
            value = record.get("answer")
            if (restored := as_before_pandas(value, record.account, self._options)) is not value:
                record.values = {**record.values, record.key("answer"): restored}

    def _read_pair(self, record: Fields) -> Sample:
        account, rest = record.account, dict(record.rest)
        pairs.choose_side(record, self._messages, rejected=False)
        chosen, uses = self._read_fields(record), dict(account.uses)
        account.opened.clear()
        record = account.open(record.values, self._names, "record")
        record.rest = rest
        pairs.choose_side(record, self._messages, rejected=True)
        rejected = self._read_fields(record)
        account.uses |= uses
        return pairs.paired(chosen.with_answer(0), rejected)

    def _read_fields(self, record: Fields) -> Sample:
        is_plain = _EXTRA_FIELDS.isdisjoint(record.keys)
        schemas = () if is_plain else tools.take_tools(record)
        template_kwargs = "" if is_plain else tools.take_template_kwargs(record)
        if not record.keys.keys().isdisjoint(TEMPLATE_COLUMNS):
            template_kwargs = with_template_columns(record, template_kwargs)
        settings = () if is_plain else take_settings(record)
        tracks = None if is_plain else take_switch(record, fields.WITH_TRACKS, "video setting")
        thoughts = [] if is_plain else take_reasoning(record, fields.REASONING_FIELDS[:2])
        if (weight := loss_weight(record)) == 0:
            raise BadRecordError("nothing to train on", "the record switches its loss off.")
        if "messages" in record.keys and tidy(record.key("messages")) == "contents":
            self._keep_only_gemini_contents(record)
        if "file_path" in record.values and "images" not in self._named:
            _take_crawl_file(record)
        if not (self._options.only_columns or _MAY_BE_AUDIO.isdisjoint(record.keys)):
            audios.name_fields(record)
        if self._options.prompts_only:
            unanswered.add_answer(record)
        shape = self._detector.shape(record)
        if "label" in record.keys:
            check_label(record, shape)
        if self._options.min_rating and not (shape == "texts" and rating_names(record)):
            record.account.notice("", "Some records have no ratings for min_rating, and are kept.")
        drafts: list[DraftTurn] = getattr(self._shapes, shape)(record)
        if pairs.OTHER_ANSWER in record:
            drafts = pairs.with_other_answer(drafts, record, self._shapes.completion)
        if self._options.prompts_only:
            unanswered.fill_last_turn(drafts)
        if thoughts and drafts:
            drafts[-1].parts[:0] = thoughts
        if "system" in record:
            self._shapes.add_system(record, drafts)
        if len(drafts) == 1 and self._is_pretraining_text(drafts[0], record):
            drafts[0].role = DOCUMENT
        turns = turns_with_settings(self._media.turns(record, drafts, shape), settings)
        turns = self._with_tracks(turns, tracks)
        check_turns(turns)
        if schemas:
            turns, schemas = tools.with_tools_written_once(turns, schemas, record.account)
        for turn in turns:
            for call in turn.tool_calls:
                check_nesting(call.arguments, self._options.max_depth)
        prompts = self._options.caption_prompt
        return Sample(
            turns=turns,
            tools=schemas,
            weight=weight or 1.0,
            template_kwargs=template_kwargs,
            prompts=prompts if shape == "caption" and isinstance(prompts, tuple) else (),
            other_answers=drafts[-1].other_answers if drafts else (),
        )

    def _keep_only_gemini_contents(self, record: Fields) -> None:
        """Other data has a passage under "contents"."""
        if "messages" in self._named or self._messages.holds_messages(record.get("messages")):
            return
        record.keys = {name: keys for name, keys in record.keys.items() if name != "messages"}

    def _is_pretraining_text(self, draft: DraftTurn, record: Fields) -> bool:
        """ms-swift writes one as a lone answer. Beside an image with no marker, it is a caption."""
        texts = [part for part in draft.parts if isinstance(part, str)]
        if draft.role != "assistant" or draft.tool_calls or len(texts) < len(draft.parts):
            return False
        has_media = fields.has_media(record)
        is_marked = any(f"<{kind}>" in text for text in texts for kind in fields.MEDIA_FIELDS)
        return (is_marked or not has_media) and "no_question" not in self._options.ignore_fields


def _take_crawl_file(record: Fields) -> None:
    """FineWeb and its like name the archive that a text is from, under a name for images."""
    path = record.values["file_path"]
    is_archive = isinstance(path, str) and path.endswith((".warc.gz", ".wet.gz", ".warc"))
    if is_archive and record.keys.get("images") == ["file_path"]:
        record.take_key("file_path", "metadata")
        record.keys = {name: keys for name, keys in record.keys.items() if name != "images"}


def _as_record(value: object) -> Mapping[str, Any]:
    """A bare list of objects is a conversation."""
    if isinstance(value, Mapping):
        return value
    items = as_list(value)
    if items and isinstance(items[0], Mapping):
        return {"messages": items}
    raise BadRecordError("not a record", f"expected an object, found {brief(value)}.")
