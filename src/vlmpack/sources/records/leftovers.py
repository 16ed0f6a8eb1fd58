"""The fields that no reader took. Each is empty, ignored or metadata, or else it is named."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from vlmpack.errors import BadRecordError
from vlmpack.sample import VIDEO, MediaRef
from vlmpack.sources.media.image_refs import is_location, looks_like_image
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.account import PASSED_OVER, Account, Fields
from vlmpack.sources.records.fields import FIELD_NAMES, is_video_name, tidy
from vlmpack.sources.records.metadata import is_metadata
from vlmpack.sources.records.values import as_list, brief, is_empty
from vlmpack.sources.storage.files import is_url

_NUMBERED_IMAGE = re.compile(r"(image|img)_?[0-9]+")
_IMAGE_ID = re.compile(
    r"(image|img|photo|picture|coco|video|vid)_?(id|ids|idx|index|name)|(image_)?url"
)
_STRETCH = re.compile(r"(start|end)(_time|_sec)?|timestamps?")
_MAX_LABEL_CHARACTERS = 200
_LONG_METADATA = re.compile(r"exif|licen[cs]e|meta|error|copyright|credit|attribution")
_INSTRUCTIONS = ("task", "detail", "format")  # labels in some sets, and orders in others
_CHANGES_TRAINING = re.compile(
    r"^(train|training|trainable|hint|choices|options)$|mask|loss|reason"
)
_KIND_OF_TURN = re.compile(r"think|thought|reason|analysis|tool|function")
_CHOICE = re.compile(r"(option|choice|candidate)(s|_?[0-9]+|_[a-z])")
# Added to the question, these would give the answer away, or are not text for a model.
_NOT_FOR_QUESTION = re.compile(
    r"answer|label|target|truth|correct|solution|explanation|rationale|reason|thought|weight|loss"
    r"|mask|score|reward|video|audio|chosen|rejected|(^|_)(gt|gold|cot)($|_)"
)
_BY_FUNCTION = "A layout function can add it to the conversation."


def name_leftovers(
    account: Account, options: ReadOptions, images: Sequence[MediaRef], shape: str
) -> None:
    """Give every field that is left a use, and a notice if it is passed over."""
    for fields in account.opened:
        for key, value in fields.rest.items():
            path = f"{fields.prefix}{key}"
            use = _harmless_use(key, value, options, images)
            if use and not (use == "metadata" and _marks_special_turn(fields, key)):
                account.uses.setdefault(path, use)
                continue
            if not looks_like_image(value):
                advice = _advice(fields, key, options, images, shape)
                message = f"The field {path!r} is not trained on. {advice}"
            else:
                advice = _image_advice(fields, options, images)
                message = f"The field {path!r} seems to hold an image, which is not read. {advice}"
                if fields.kind == "record" and (not images or _NUMBERED_IMAGE.fullmatch(tidy(key))):
                    raise BadRecordError(
                        "image not read",
                        f"{key!r} seems to hold an image, and would be left out. {advice} If the "
                        f"text does not depend on it, pass ignore_fields=[{key!r}].",
                    )
            account.uses[path] = PASSED_OVER
            account.notice(str(key), message, brief(value))


def _harmless_use(
    key: Any, value: object, options: ReadOptions, images: Sequence[MediaRef]
) -> str | None:
    if options.ignore_fields and tidy(key) in options.ignore_fields:
        return "ignored"
    if is_empty(value):
        return "empty"
    return "metadata" if _describes(key, value, images) else None


def _marks_special_turn(fields: Fields, key: Any) -> bool:
    """A message of the type "thinking" or "tool_call" is not an ordinary answer."""
    is_type = fields.kind == "message" and tidy(key).endswith("type")
    return is_type and bool(_KIND_OF_TURN.search(tidy(fields.values[key])))


def _describes(key: Any, value: object, images: Sequence[MediaRef]) -> bool:
    """Whether a field is mere metadata, going by its name and by what it holds."""
    known = is_metadata(key)
    if looks_like_image(value):
        return _names_images(key, value, images)
    if isinstance(value, Mapping):
        # Inside "metadata", only what would have been read outside it is out of place.
        return all(
            is_empty(item)
            or _describes(name, item, images)
            or (known and not _would_be_read(name) and not looks_like_image(item))
            for name, item in value.items()
        )
    if not known:
        # COCO's "filepath" is a folder, and a URL need not end in an extension.
        return FIELD_NAMES.get(tidy(key)) == "images" and _names_images(key, value, images)
    if (not images and _names_video(value)) or (as_list(value) and _may_be_stretch(key, images)):
        return False
    if not images and _IMAGE_ID.fullmatch(tidy(key)):
        return tidy(key) == "url"
    return not _is_prose(key, value) or bool(_LONG_METADATA.search(tidy(key)))


def _names_video(value: object) -> bool:
    return isinstance(value, str) and is_video_name(value)


def _may_be_stretch(key: Any, media: Sequence[MediaRef]) -> bool:
    return any(each.kind == VIDEO for each in media) and bool(_STRETCH.fullmatch(tidy(key)))


def _would_be_read(key: Any) -> bool:
    return tidy(key) in FIELD_NAMES or bool(_CHANGES_TRAINING.search(tidy(key)))


def _is_prose(key: Any, value: object) -> bool:
    """A sentence or a passage is not a label, whatever its field is called."""
    if not isinstance(value, str):
        return any(_is_prose(key, item) for item in as_list(value) or ())
    if value.count(" ") < 3:  # Chinese and Japanese have no spaces
        return value.endswith(("\u3002", "\uff1f", "\uff01"))
    is_long = len(value) > _MAX_LABEL_CHARACTERS
    return is_long or value.rstrip().endswith((".", "?", "!")) or tidy(key) in _INSTRUCTIONS


def _names_images(key: Any, value: object, images: Sequence[MediaRef]) -> bool:
    """Whether a field only says what the record's images are called, or where they came from."""
    places = as_list(value) or [value]
    if not images or len(places) > len(images) or not all(map(is_location, places)):
        return False
    if {_stem(place) for place in places} <= {_stem(image.name) for image in images}:
        return is_metadata(key) or FIELD_NAMES.get(tidy(key)) == "images" or tidy(key) == "file"
    name = tidy(key)
    if is_metadata(key):
        is_id = name.endswith(("id", "key")) or all(map(is_url, places))
        return is_id or all(image.path is None for image in images)
    says_where = FIELD_NAMES.get(name) == "images" and name not in ("images", "image", "img")
    is_folder = not looks_like_image(value) and not is_url(places[0])
    return says_where and (is_folder or all(image.path is None for image in images))


def _stem(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def _image_advice(fields: Fields, options: ReadOptions, images: Sequence[MediaRef]) -> str:
    if fields.kind != "record":
        return "A layout function can move it to 'images', with an <image> marker in its place."
    # Naming only the new field would leave out the ones that are read now.
    read = [key for key in fields.keys.get("images", ()) if key not in fields.rest]
    keys = [
        key
        for key, value in fields.values.items()
        if key in read
        or (
            key in fields.rest
            and looks_like_image(value)
            and not _harmless_use(key, value, options, images)
        )
    ]
    present = set(map(tidy, keys))
    keys += [key for key in options.named_columns.get("images", ()) if key not in present]
    named = keys if len(keys) > 1 else keys[0]
    return f"To read {'them all' if keys[1:] else 'it'}, pass columns={{'image': {named!r}}}."


def _advice(
    fields: Fields, key: Any, options: ReadOptions, images: Sequence[MediaRef], shape: str
) -> str:
    value = fields.values[key]
    if fields.kind == "answer":
        return "To train on each answer whole, as JSON, pass answers='json'."
    if fields.kind == "message" and (isinstance(value, int | float) or value in ("true", "false")):
        return (
            f"If it switches the turn's loss, pass columns={{'training': {key!r}}} where true "
            f"means train, or columns={{'masked': {key!r}}} where true means do not."
        )
    if fields.kind != "record":
        return _BY_FUNCTION
    if _may_be_stretch(key, images):
        return (
            "The whole video is used. If only this stretch is meant, a layout function can give "
            "it as video_start and video_end."
        )
    if not images and _names_video(value):
        return f"If it is the record's video, pass columns={{'video': {key!r}}}."
    if not images and _IMAGE_ID.fullmatch(tidy(key)):
        if tidy(key).startswith("vid"):
            return "The record has no video. A layout function can make a video's path from it."
        return "The record has no image. A layout function can make an image's path from it."
    if not images and isinstance(value, str) and is_url(value):
        return f"If it is the record's image, pass columns={{'image': {key!r}}}."
    name = FIELD_NAMES.get(tidy(key))
    if name in ("answer", "caption", "messages") and name in fields:
        is_side = any(fields.keys[name] == fields.keys.get(side) for side in ("chosen", "rejected"))
        if is_side or name in options.named_columns or fields.key(name) in fields.rest:
            return _BY_FUNCTION
        return f"To read it in place of {fields.key(name)!r}, pass columns={{{name!r}: {key!r}}}."
    one_question = isinstance(fields.get("question") or "", str)
    if _NOT_FOR_QUESTION.search(tidy(key)):
        return "A layout function can use it."
    if shape == "question" and one_question and _CHOICE.fullmatch(tidy(key)):
        keys = [other for other in fields.values if _CHOICE.fullmatch(tidy(other))]
        return f"To add the choices to the question, pass columns={{'choices': {keys!r}}}."
    if shape == "question" and one_question and name != "answer":
        read = [other for other in fields.keys.get("input", ()) if other not in fields.rest]
        named = [*read, key] if read else key
        return f"If the question needs it, add it with columns={{'input': {named!r}}}."
    if (
        name in (None, "question")
        and isinstance(value, str)
        and " " in value
        and "system" not in fields
    ):
        return f"If it is a system prompt, pass columns={{'system': {key!r}}}. {_BY_FUNCTION}"
    return _BY_FUNCTION
