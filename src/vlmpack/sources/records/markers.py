"""Text that stands for an image: vlmpack's markers, and those that the options add."""

import re
from collections.abc import Iterator

from vlmpack.sample import MediaRef
from vlmpack.sources.media.image_refs import ImageFinder
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.account import Account
from vlmpack.sources.records.fields import PATH_IN_MARKER
from vlmpack.sources.records.turns import DraftPart, DraftTurn, Slot
from vlmpack.sources.records.values import texts_in

MARKER = "<image>"
MARKDOWN = f"![]({PATH_IN_MARKER})"
HTML = f'<img src="{PATH_IN_MARKER}">'
QWEN = f"<|vision_start|>{PATH_IN_MARKER}<|vision_end|>"
# With any other word in it, as in <image_caption>, a tag is text.
TAG_ENDING = r"(?:[_-]?(?:here|context|content|pad|placeholder|soft|token|patch|slot))*"

_NUMBER = r"(?:image|img|picture|pic|图片|图像)[ _:#-]{0,2}([0-9]{1,4})"
NUMBERED = re.compile(rf"(?i:<\|?{_NUMBER}\|?>|\[{_NUMBER}\]|\{{\{{?{_NUMBER}\}}\}}?)")
# These match with any description, title or other attributes.
_PATTERNS = {
    MARKDOWN: r"""!\[[^\]\n]{0,200}\]\(([^<>\n"()]{1,1000}?)(?: "[^"\n]{0,200}")?\)""",
    HTML: r"""<img [^<>]{0,200}?src=["']([^<>\n"']+)["'][^<>]{0,200}>""",
}
_NEXT = Slot(in_text=True)


def pattern_of(marker: str) -> str:
    """A regular expression for a marker, with a group for its path if it has one."""
    return _PATTERNS.get(marker) or r"([^<>\n]+?)".join(
        map(re.escape, marker.split(PATH_IN_MARKER))
    )


def unmarked_texts(value: object) -> list[str]:
    """A field's texts without `<image>`, to compare them with what a conversation says."""
    return [text.replace(MARKER, "").strip() for text in texts_in(value)]


class Markers:
    def __init__(self, options: ReadOptions, finder: ImageFinder) -> None:
        self._finder = finder
        self._ignored = options.ignore_fields
        self.chosen = bool(options.markers or options.numbered_markers)
        texts = sorted({MARKER, QWEN, *options.markers}, key=lambda text: (-len(text), text))
        patterns = list(map(pattern_of, texts))
        self._path_groups = sum(PATH_IN_MARKER in text for text in texts)
        if options.numbered_markers:
            patterns.append(NUMBERED.pattern)
        self._bare = re.compile("|".join(patterns))
        # A line break beside a marker is removed with it, as the chat template adds its own.
        self._pattern = re.compile(rf"(?:\r?\n)?(?:{self._bare.pattern})(?:\r?\n)?")

    def split(self, parts: list[DraftPart], account: Account) -> list[DraftPart]:
        """The parts with a slot, or an image, in place of each marker."""
        result: list[DraftPart] = []
        for part in parts:
            if not isinstance(part, str) or not (self.chosen or "<" in part):
                result.append(part)
                continue
            start = 0
            for match in self._pattern.finditer(part):
                result += (part[start : match.start()], self._meaning(match, account))
                start = match.end()
            result.append(part[start:])
        return result

    def removed(self, text: str) -> str:
        return self._bare.sub("", text)

    def _meaning(self, match: re.Match[str], account: Account) -> Slot | MediaRef:
        if match.lastindex is None:
            return _NEXT
        if match.lastindex <= self._path_groups:
            return self._finder.one(match[match.lastindex], account, "")
        return Slot(int(match[match.lastindex]), in_text=True)

    def in_answers(self, drafts: list[DraftTurn]) -> Iterator[re.Match[str]]:
        if MARKER in self._ignored:
            return
        for draft in drafts:
            for part in draft.parts if draft.role == "assistant" else ():
                if isinstance(part, str) and (self.chosen or "<" in part):
                    yield from self._pattern.finditer(part)
