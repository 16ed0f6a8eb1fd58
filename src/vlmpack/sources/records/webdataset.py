"""A WebDataset sample, whose fields are file extensions, as a record in an ordinary layout."""

from collections.abc import Mapping
from typing import Any

from vlmpack.errors import BadRecordError
from vlmpack.sample import ImageRef
from vlmpack.sources.records.fields import (
    FIELD_NAMES,
    KIND_OF_EXTENSION,
    MEDIA_FIELDS,
    base_name,
    natural,
    tidy,
)
from vlmpack.sources.records.values import as_list

KEY = "__key__"

_OTHER_IMAGE_KEYS = ("url", "path", "rejected_images")


def flatten(members: Mapping[str, Any], ignored: tuple[str, ...]) -> dict[str, Any]:
    """Members such as "jpg", "img1.jpg", "json" and "question.txt" become fields."""
    key = str(members[KEY])
    record: dict[str, Any] = {}
    media: dict[str, dict[str, Any]] = {name: {} for name in MEDIA_FIELDS.values()}
    for suffix in sorted(members, key=natural):
        value = members[suffix]
        stem, _, extension = suffix.lower().rpartition(".")
        if value is None or suffix.lower() in ignored:
            continue
        if kind := KIND_OF_EXTENSION.get(extension):
            media[MEDIA_FIELDS[kind]][suffix] = (
                ImageRef(name=f"{key}.{suffix}", data=value) if isinstance(value, bytes) else value
            )
        elif extension == "json" and isinstance(value, Mapping):
            for name, item in value.items():
                _put(record, name, item)
        elif extension == "json":
            _put(record, stem or "messages", value)
        elif extension in ("txt", "text") and isinstance(value, str):
            _put(record, stem or "txt", value.rstrip("\r\n"))
        else:
            _put(record, suffix, value)
    if any(media.values()) and record.keys() <= {KEY, "__url__"}:
        raise BadRecordError(
            "nothing to train on",
            f"{key} has no .json or .txt file next to its media. The files of a sample must "
            "follow one another in the archive, as `tar --sort=name` puts them.",
        )
    for field, files in media.items():
        if files:
            record = _with_media(record, key, field, files)
    return record


def _with_media(
    record: dict[str, Any], key: str, field: str, images: Mapping[str, Any]
) -> dict[str, Any]:
    """`field` is one of `MEDIA_FIELDS`."""
    by_name = {
        name: image
        for suffix, image in images.items()
        for name in (suffix, f"{key}.{suffix}", f"{key.rpartition('/')[2]}.{suffix}")
    }
    used: list[str] = []
    record = {name: _attach(name, value, by_name, used) for name, value in record.items()}
    if not used:  # any path in the record is where the images were before they were archived
        named = [record.pop(k) for k in list(record) if FIELD_NAMES.get(tidy(k)) == field]
        paths = next(filter(None, map(as_list, named)), [])
        if len(paths) > len(images):
            raise BadRecordError(
                f"missing {field[:-1]}",
                f"{key} lists {len(paths)} {field}, and the archive holds {len(images)} for it.",
            )
        names = [base_name(str(path)) for path in paths]
        record[field] = [images[n] for n in (names if set(names) == set(images) else images)]
    else:  # an image that the record does not name is left to be reported
        attached = {id(by_name[name]) for name in used}
        record |= {suffix: image for suffix, image in images.items() if id(image) not in attached}
    return record


def _put(record: dict[str, Any], name: str, value: Any) -> None:
    """Of two members with the same field, the later is read and the earlier is reported."""
    if name in record and str(record[name]).strip() != str(value).strip():
        _put(record, f"earlier_{name}", record[name])
    record[name] = value


def _attach(field: str, value: Any, images: Mapping[str, Any], used: list[str]) -> Any:
    """Put each image where the record names its member."""
    if isinstance(value, dict):
        return {name: _attach(name, item, images, used) for name, item in value.items()}
    if isinstance(value, list):
        return [_attach(field, item, images, used) for item in value]
    names_image = (
        FIELD_NAMES.get(tidy(field)) in MEDIA_FIELDS.values() or field in _OTHER_IMAGE_KEYS
    )
    if names_image and isinstance(value, str) and value in images:
        used.append(value)
        return images[value]
    return value
