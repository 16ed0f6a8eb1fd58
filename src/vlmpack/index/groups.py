"""How many records are measured together, so that the memory they take is bounded."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TypeVar

from vlmpack.sample import Sample

Held = TypeVar("Held")

GROUP_RECORDS = 64  # few, because each may hold megabytes of embedded images
_GROUP_CHARACTERS = 1 << 19


def text_bytes(sample: Sample) -> int:
    """The size of a sample's text in UTF-8."""
    size = 0
    for text in (*sample.texts, *sample.refs):
        size += len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
    return size


def take_group(records: Iterator[Held], most: int = GROUP_RECORDS) -> list[Held]:
    """The next records to measure together, which are fewer where their texts are long."""
    group, length = [], 0
    for record in islice(records, most):
        group.append(record)
        length += _characters(record)
        if length > _GROUP_CHARACTERS:
            break
    return group


def is_long(group: Sequence[object]) -> bool:
    """Whether a group ended because of its text."""
    return _characters(group) > _GROUP_CHARACTERS


def _characters(value: object, depth: int = 6) -> int:
    """Roughly how much text a record holds, whether or not it has been read into a sample."""
    if isinstance(value, str):
        return len(value)
    if type(value) is tuple and value and isinstance(value[-1], Sample):  # after its locator
        value = value[-1]
    if isinstance(value, Sample):
        return text_bytes(value)
    values = list(value.values()) if isinstance(value, dict) else value
    if not (depth and isinstance(values, list | tuple)):
        return 0
    return sum(_characters(each, depth - 1) for each in values)
