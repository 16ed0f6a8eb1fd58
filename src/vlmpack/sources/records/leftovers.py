"""The fields that no reader took. One that may bear on training is asked about."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from vlmpack.questions import Question, Remedy
from vlmpack.sample import AUDIO, VIDEO, MediaRef
from vlmpack.sources.media.image_refs import is_location, looks_like_image
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.account import PASSED_OVER, Account, Fields
from vlmpack.sources.records.audios import OTHER_NAMES, TRANSCRIPTS, looks_like_audio
from vlmpack.sources.records.fields import FIELD_NAMES, base_name, kind_of_name, tidy
from vlmpack.sources.records.markers import unmarked_texts
from vlmpack.sources.records.metadata import is_metadata, words_of
from vlmpack.sources.records.topics import any_word, topics_of
from vlmpack.sources.records.turns import DraftTurn
from vlmpack.sources.records.values import as_list, brief, is_empty, texts_in
from vlmpack.sources.storage.files import is_url

_TIMED = {VIDEO: {"stretch", "frames"}, AUDIO: {"stretch"}}  # the topics that may choose from one
_OF_A_SIDE = re.compile(any_word("score rating reward rank model id source length logp"))
_OF_THE_FILE = re.compile(
    any_word("origin original source total count id name score rate created updated upload answer")
)
_A_TIME = re.compile(r"(_(start|begin|from|end|stop|time|timestamp|s|sec(ond)?s?|clip|segment))+")
_NUMBERED_IMAGE = re.compile(r"(image|img)_?[0-9]+")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}|[0-9]{9}")
_TURN_TYPES = ("type", "message_type", "content_type", "turn_type", "channel")
_KIND_OF_TURN = re.compile(r"think|thought|reason|analysis|tool|function")
_POINTS_AT_TEXT = re.compile(
    r"(?i)\b(translat|summari[sz]|paraphras|rewrit|simplif)|\bthe source\b"
)
_LONG_METADATA = re.compile(r"exif|licen[cs]e|meta|error|copyright|credit|attribution|info")
_MAX_LABEL_CHARACTERS = 200
_NEEDED = "the answer may depend on it"
NO_MEDIA = Remedy("train on the text alone", text_only=True)
_BY_FUNCTION = Remedy("use it, pass a layout function")

_Doubt = tuple[str, Sequence[Remedy]]  # what a field seems to be, and how to have it read


@lru_cache(maxsize=4096)
def _only_labels(key: object, has_media: bool, has_spaces: bool) -> bool:
    """Whether a number or a few words under this name are metadata, whatever else is there."""
    harmless = {"aside", "media id", "text"} if has_media else {"aside"}
    harmless |= set() if has_spaces else {"text"}
    return is_metadata(key) and topics_of(key) <= harmless and tidy(key) not in _TURN_TYPES


def _is_label(value: object) -> bool:
    if type(value) is str:
        return 0 < len(value) < 40 and "." not in value and value.isascii()
    return type(value) is int


class Leftovers:
    """Judges the leftover fields of a record whose `drafts` have these `media`."""

    def __init__(
        self,
        options: ReadOptions,
        drafts: Sequence[DraftTurn],
        media: Sequence[MediaRef],
        shape: str,
    ) -> None:
        self._options, self._drafts, self._media, self._shape = options, drafts, media, shape
        self._kinds = {part.kind for part in media}

    def account_for(self, account: Account) -> None:
        """Give every field that is left a use, and a question or a notice if it is passed over."""
        ignored = self._options.ignore_fields
        for fields in account.opened:
            for key, value in fields.rest.items():
                path = f"{fields.prefix}{key}"
                if ignored and tidy(key) in ignored:
                    account.uses.setdefault(path, "ignored")
                elif _is_label(value) and _only_labels(key, bool(self._media), " " in str(value)):
                    account.uses.setdefault(path, "metadata")
                elif is_empty(value):
                    account.uses.setdefault(path, "empty")
                elif doubt := self._doubt(fields, key, value):
                    account.uses[path] = PASSED_OVER
                    message = f"The field {path!r} is not read, and {doubt[0]}."
                    account.ask(Question(str(key), message, brief(value), answers=(*doubt[1],)))
                elif is_metadata(key) or self._says_where(key):
                    account.uses.setdefault(path, "metadata")
                else:
                    account.uses[path] = PASSED_OVER
                    account.notice(str(key), f"The field {path!r} is not trained on.")

    def _doubt(self, fields: Fields, key: Any, value: object) -> _Doubt | None:
        if isinstance(value, Mapping) and "bytes" not in value:
            for name, item in value.items():
                is_open = not is_empty(item) and tidy(name) not in self._options.ignore_fields
                if is_open and (inner := self._doubt_of_value(fields, name, item, is_inner=True)):
                    about = "may be needed for the answer" if inner[0] == _NEEDED else inner[0]
                    return f"its {name!r} {about}", [_BY_FUNCTION]
        return self._doubt_of_value(fields, key, value, is_inner=False)

    def _doubt_of_value(
        self, fields: Fields, key: Any, value: object, *, is_inner: bool
    ) -> _Doubt | None:
        topics, media = topics_of(key), self._media
        if not topics and isinstance(value, int | float):
            return None
        if looks_like_audio(value):
            if not self._only_names_audio(key, value, is_inner=is_inner):
                is_free = fields.kind == "record" and AUDIO not in self._kinds
                read = Remedy("read it", columns={"audio": key})
                listed = Remedy("read it, list it in 'audios' in a layout function")
                return "seems to hold audio", [read if is_free else listed]
        elif looks_like_image(value):
            is_harmless = _names_images(key, value, media) or (
                is_inner and isinstance(value, str) and _names_images("file", value, media)
            )
            if not (is_harmless or (isinstance(value, Mapping) and "bytes" not in value)):
                return "seems to hold an image", self._image_answers(fields, key)
        elif isinstance(value, str) and value.split() == [value]:  # a name, with no known extension
            is_new = not media or FIELD_NAMES.get(tidy(key)) != "images"
            if "picture" in topics and is_new and not (is_inner or is_metadata(key)):
                return "may name an image", self._image_answers(fields, key)
            has_another = VIDEO in self._kinds and "video" in tidy(key)
            if (
                has_another
                and kind_of_name(value) == VIDEO
                and not _names_images(key, value, media)
            ):
                return "seems to name another video", [Remedy("read both, list them in 'videos'")]
        is_true = "held out" in topics and str(value).lower() in ("true", "1", "1.0")
        if is_true and fields.kind == "record":
            advice = Remedy("leave such records out, return None from a layout function")
            return "may mark records that are held out for evaluation", [advice]
        if "side" in topics and not ("chosen" in fields and _OF_A_SIDE.search(words_of(key))):
            advice = Remedy("train on pairs, give the sides as 'chosen' and 'rejected'")
            return "seems to belong to a preference pair", [advice]
        if "loss" in topics and _is_numeric(value):
            return "may switch or weigh the loss", _loss_answers(fields, key, value)
        if "right choice" in topics and not is_inner and _picks_an_answer(fields, value):
            columns = {"choices": [fields.key("answer")], "answer": key}
            return "may say which of the answers is right", [
                Remedy("list the answers as choices, and train on that one", columns=columns)
            ]
        if fields.kind == "message" and _marks_special_turn(key, value):
            return "marks a turn that may be no ordinary answer", [_BY_FUNCTION]
        if fields.kind == "image" and tidy(key) in ("crop", "rotate", "rotation"):
            return "may change what the image shows", [_BY_FUNCTION]
        timed = [kind for kind, own in _TIMED.items() if kind in self._kinds and topics & own]
        if timed:
            is_date = isinstance(value, str | int | float) and _DATE.match(str(value))
            if not (is_date or _OF_THE_FILE.search(words_of(key))):
                doubt = f"may say which part of the {timed[0]} to use, or when it was taken"
                return doubt, [_stretch_answer(fields, key, value, timed[0])]
        if not (media or self._options.only_columns):
            if isinstance(value, str) and kind_of_name(value) == VIDEO and fields.kind == "record":
                return "seems to name a video", [
                    Remedy("read it", columns={"video": key}),
                    NO_MEDIA,
                ]
            is_id = "media id" in topics and self._shape != "document"
            if is_id and not looks_like_image(fields.rest):  # which has a question of its own
                advice = Remedy("read it, make its path in a layout function")
                return "refers to an image or a video that the record lacks", [advice, NO_MEDIA]
        if self._may_be_needed(fields, key, value, is_inner=is_inner) and not self._is_said(value):
            return _NEEDED, self._text_answers(fields, key)
        return None

    def _says_where(self, key: Any) -> bool:
        """Whether a field that is left over has a name for a media file's path."""
        is_of_audio = AUDIO in self._kinds and tidy(key) in OTHER_NAMES
        return is_of_audio or FIELD_NAMES.get(tidy(key)) == "images"

    def _only_names_audio(self, key: Any, value: object, *, is_inner: bool) -> bool:
        """Whether a field only says where the record's media came from, or what it is called."""
        if not self._media or not all(map(is_location, as_list(value) or [value])):
            return False
        own = [part for part in self._media if part.kind == AUDIO]
        name = "id" if self._says_where(key) else key
        return is_inner or is_metadata(key) or _names_images(name, value, own)

    def _may_be_needed(self, fields: Fields, key: Any, value: object, *, is_inner: bool) -> bool:
        """Whether a field may hold a part of the prompt, going by its name and by what it holds."""
        options, topics = self._options, topics_of(key)
        is_chosen = callable(options.layout) or options.only_columns  # by the user, field by field
        if is_chosen or self._shape in ("document", "caption") or fields.kind == "answer":
            return False
        if all(
            name in fields and fields.key(name) in fields.rest for name in ("question", "answer")
        ):
            return False  # the record has a second layout, of which this is a part
        if "choices" in topics:
            return options.join_choices is not False and "aside" not in topics
        if not any(texts_in(value)) or "aside" in topics:
            return False
        if FIELD_NAMES.get(tidy(key)) in ("question", "input", "history"):
            return not (is_inner or FIELD_NAMES[tidy(key)] in options.named_columns)
        if AUDIO in self._kinds and tidy(key) in TRANSCRIPTS:
            return False  # the model hears it
        if "evidence" in topics and not is_metadata(key):
            return True
        is_prose = any(map(_is_prose, texts_in(value)))
        if "order" in topics and self._shape == "question" and not is_inner:
            return is_prose or str(value).count(" ") > 2
        if self._media or is_inner or fields.kind != "record":
            return False
        if "text" in topics and self._lacks_its_text():
            return is_prose or not is_metadata(key) or " " in str(value) or not str(value).isascii()
        if self._shape != "question" or _LONG_METADATA.search(tidy(key)):
            return False
        return is_prose or ("text" in topics and not is_metadata(key))

    def _lacks_its_text(self) -> bool:
        """Whether the prompt is a bare order, such as "Translate into French."."""
        prompts = [part for draft in self._drafts if draft.role == "user" for part in draft.parts]
        asked = " ".join(part for part in prompts if isinstance(part, str)).strip(" \n:")
        is_bare = asked.count(" ") < 10 and not re.search(r"""[:"'\n]""", asked)
        return is_bare and bool(_POINTS_AT_TEXT.search(asked))

    @cached_property
    def _said(self) -> list[str]:
        return [part.strip() for d in self._drafts for part in d.parts if isinstance(part, str)]

    def _is_said(self, value: object) -> bool:
        """Whether the conversation has a field's texts already, or the field quotes all of it."""
        texts, whole = unmarked_texts(value), "\n".join(self._said)
        if texts and all(text in whole for text in texts):
            return True
        return len(texts) == 1 and all(line in texts[0] for line in whole.splitlines())

    def _text_answers(self, fields: Fields, key: Any) -> list[Remedy]:
        if fields.kind != "record":
            return [_BY_FUNCTION]
        if self._shape != "question" or not isinstance(fields.get("question") or "", str):
            is_free = isinstance(fields.values[key], str) and "system" not in fields
            as_system = Remedy("make it the system prompt", columns={"system": key})
            return [as_system, _BY_FUNCTION] if is_free else [_BY_FUNCTION]
        if "choices" in topics_of(key):
            keys = [other for other in fields.rest if "choices" in topics_of(other)]
            return [Remedy("list them under the question", columns={"choices": keys})]
        read = [other for other in fields.keys.get("input", ()) if other not in fields.rest]
        answers = [Remedy("add it to the question", columns={"input": [*read, key]})]
        if FIELD_NAMES.get(tidy(key)) == "question":
            instead = Remedy(
                f"ask it in place of {fields.key('question')!r}", columns={"question": key}
            )
            quotes = str(fields.get("question")).strip() in str(fields.values[key])
            answers.insert(0 if quotes else 1, instead)
        return answers

    def _image_answers(self, fields: Fields, key: Any) -> list[Remedy]:
        if fields.kind != "record":
            return [Remedy("read it, move it to 'images' in a layout function")]
        # Naming only the new field would leave out the ones that are read now.
        read = {other for other in fields.keys.get("images", ()) if other not in fields.rest}
        keys = [
            other
            for other, value in fields.values.items()
            if other in read
            or other == key
            or _NUMBERED_IMAGE.fullmatch(tidy(other))
            or (
                other in fields.rest
                and tidy(other) not in self._options.ignore_fields
                and not isinstance(value, Mapping | list)
                and looks_like_image(value)
                and not _names_images(other, value, self._media)
            )
        ]
        present = set(map(tidy, keys))
        keys += [
            name for name in self._options.named_columns.get("images", ()) if name not in present
        ]
        answers = [Remedy("read them all" if keys[1:] else "read it", columns={"image": keys})]
        if len(read) == 1 and "decoded" in tidy(key):  # MathVista's copy of the file that it names
            unread = [str(other) for other in read]
            answers.insert(
                0, Remedy("read it alone", columns={"image": [key]}, ignore_fields=unread)
            )
        return answers


def _loss_answers(fields: Fields, key: Any, value: object) -> list[Remedy]:
    if as_list(value) is not None or fields.kind not in ("record", "message"):
        return [_BY_FUNCTION]
    hides = bool(re.search("mask|ignore|skip", tidy(key)))
    if fields.kind == "record":
        weigh = Remedy("weigh the record's loss by it", columns={"loss_weight": key})
        return [_BY_FUNCTION if hides else weigh]
    answers = [
        Remedy("train on the turns where it is true", columns={"training": key}),
        Remedy("train on the turns where it is false", columns={"masked": key}),
    ]
    return answers[::-1] if hides else answers


def _stretch_answer(fields: Fields, key: Any, value: object, kind: str) -> Remedy:
    words = set(words_of(key).split("_"))
    if (
        fields.kind == "record"
        and as_list(value) is None
        and _A_TIME.fullmatch(f"_{words_of(key)}")
    ):
        if words & {"start", "begin", "from"}:
            return Remedy(f"start the {kind} at that second", columns={f"{kind}_start": key})
        if words & {"end", "stop"}:
            return Remedy(f"end the {kind} at that second", columns={f"{kind}_end": key})
    return Remedy(f"use a stretch, give it as {kind}_start and {kind}_end, in seconds")


def _is_numeric(value: object) -> bool:
    if isinstance(value, str):  # as a table holds it
        return value.lower() in ("true", "false") or value.replace(".", "", 1).isdecimal()
    return isinstance(value, int | float) or any(map(_is_numeric, (as_list(value) or ())[:1]))


def _picks_an_answer(fields: Fields, value: object) -> bool:
    """Whether the answer is a list of different texts, and `value` is one of them or its index."""
    answers = as_list(fields.get("answer")) if fields.kind == "record" else None
    if not answers or not all(isinstance(answer, str) for answer in answers):
        return False
    picks = {*answers, *map(str, range(len(answers) + 1))}
    return len(set(answers)) == len(answers) > 1 and str(value) in picks


def _marks_special_turn(key: Any, value: object) -> bool:
    """A message of the type "thinking" or "tool_call" is not an ordinary answer."""
    return tidy(key) in _TURN_TYPES and bool(_KIND_OF_TURN.search(tidy(value)))


def _is_prose(text: str) -> bool:
    """A sentence or a passage is not a label, whatever its field is called."""
    if text.count(" ") < 3:  # Chinese and Japanese have no spaces
        return text.endswith(("\u3002", "\uff1f", "\uff01"))
    return len(text) > _MAX_LABEL_CHARACTERS or text.rstrip().endswith((".", "?", "!"))


def _names_images(key: Any, value: object, images: Sequence[MediaRef]) -> bool:
    """Whether a field only says what the record's images are called, or where they came from."""
    places = as_list(value) or [value]
    if not images or len(places) > len(images) or not all(map(is_location, places)):
        return False
    name = tidy(key)
    if {base_name(place) for place in places} <= {base_name(image.name) for image in images}:
        # before/1.png and after/1.png are two images.
        is_same = all(any(image.name.endswith(place) for image in images) for place in places)
        return is_same or is_metadata(key) or FIELD_NAMES.get(name) == "images" or name == "file"
    is_embedded = all(image.path is None for image in images)
    if is_metadata(key):
        return is_embedded or name.endswith(("id", "key")) or all(map(is_url, places))
    says_where = FIELD_NAMES.get(name) == "images" and name not in ("images", "image", "img")
    return says_where and (is_embedded or all(map(is_url, places)))
