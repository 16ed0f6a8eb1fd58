"""Which of the five shapes a record has."""

from collections.abc import Mapping, Sequence

from vlmpack.errors import BadRecordError
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.account import Fields
from vlmpack.sources.records.fields import ALIASES, ALL_SHAPES, LAYOUT_NAMES, has_media, tidy
from vlmpack.sources.records.values import as_list, brief

# Each shape, and the fields that a record needs for it.
_NEEDS = {
    "messages": ({"messages"},),
    "texts": ({"texts"},),
    "question": ({"question", "answer"}, {"input", "answer"}),
    "caption": ({"caption"},),
    "document": ({"caption"}, {"texts"}),
}


class Detector:
    """`named` is the user's own keys for some standard names."""

    def __init__(self, options: ReadOptions, named: Mapping[str, Sequence[str]]) -> None:
        layout = options.layout
        self._allowed = LAYOUT_NAMES[layout] if isinstance(layout, str) else ALL_SHAPES
        self._named = named
        self._wants_captions = bool(options.caption_prompt or {"caption", "images"} & set(named))

    def shape(self, record: Fields) -> str:
        shapes = self._shapes_for(record)
        for shape in shapes:
            # Beside a question or an answer, a "text" could be either the other half or a caption.
            unclear = shape == "caption" and ("question" in record or "answer" in record)
            for needed in _NEEDS[shape]:
                if all(map(record.__contains__, needed)) and (not unclear or len(shapes) == 1):
                    return "document" if self._is_document(record, shape) else shape
        asked = "question" in shapes and "question" in record.keys
        if asked and "answer" in record and has_media(record):
            return "question"  # the image is the whole question
        if "answer" in record and list(map(tidy, record.values)) == ["response"]:
            return "document"  # as ms-swift writes one
        raise _no_shape(record, shapes)

    def _is_document(self, record: Fields, shape: str) -> bool:
        """A caption whose image is missing is not, so a "text" must have no image field at all."""
        if self._allowed is not ALL_SHAPES:
            return False
        if shape == "texts":
            return all(isinstance(t, str | None) for t in as_list(record.get("texts")) or [{}])
        is_text = shape == "caption" and tidy(record.key("caption")) == "text"
        return is_text and not has_media(record.keys) and not self._wants_captions

    def _shapes_for(self, record: Fields) -> Sequence[str]:
        """The shapes to try. If a record fits several, the fields named in `columns` decide."""
        if not self._named:
            return self._allowed
        named = {
            name
            for name, theirs in self._named.items()
            if name in record.keys and tidy(record.keys[name][0]) in theirs
        }
        if "answer" in named and "question" not in named:  # it may end a list of messages too
            return self._allowed
        chosen = [shape for shape in self._allowed if any(named & need for need in _NEEDS[shape])]
        return chosen or self._allowed


def _no_shape(record: Fields, shapes: Sequence[str]) -> BadRecordError:
    blank = {name for name in record.keys if name in ALIASES and name not in record}
    for shape in shapes:
        if any(needed <= record.keys.keys() and needed & blank for needed in _NEEDS[shape]):
            keys = (key for name in record.keys if name in blank for key in record.keys[name])
            empty = ", ".join(map(repr, keys))
            return BadRecordError("nothing to train on", f"these fields are empty: {empty}.")
    wanted = (" and ".join(sorted(_NEEDS[shape][0], reverse=True)) for shape in shapes)
    return BadRecordError(
        "unknown layout",
        f"its fields are {', '.join(map(brief, list(record.values)[:20])) or 'none'}, and it needs "
        f"either {', or '.join(wanted)}. Say which is which, as in columns={{'question': 'q', "
        "'answer': 'a'}, or pass a layout name or function.",
    )
