"""Other trainers' markers. Each record gives a clue to whether they stand for its images."""

import os
import re
from collections.abc import Collection, Sequence

from vlmpack.errors import BadRecordError
from vlmpack.questions import Clue, Question, Remedy
from vlmpack.sample import DOCUMENT, IMAGE, ImageRef
from vlmpack.sources.media.image_refs import ImageFinder, looks_like_image
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.account import Account
from vlmpack.sources.records.clips import CLIPS
from vlmpack.sources.records.fields import IMAGE_EXTENSIONS, PATH_IN_MARKER, tidy
from vlmpack.sources.records.leftovers import NO_MEDIA
from vlmpack.sources.records.markers import (
    HTML,
    MARKDOWN,
    MARKER,
    NUMBERED,
    QWEN,
    TAG_ENDING,
    pattern_of,
)
from vlmpack.sources.records.turns import DraftTurn, Slot
from vlmpack.sources.records.values import brief
from vlmpack.sources.storage.files import is_url

_IMAGE = r"(?:image|img|vision|picture|pic|photo|media|im_patch|图片|图像)"
_TAG = rf"< ?[|_]{{0,2}}{_IMAGE}{TAG_ENDING}_{{0,2}} ?[|/]?>"
_OPENING = rf"<img>|<\|img\|>|<\|?(?:(?:im|{_IMAGE})_(?:start|bos)|(?:start|begin)_of_{_IMAGE})\|?>"
_CLOSING = rf"</img>|<\|?(?:(?:im|{_IMAGE})_(?:end|eos)|end_?of_?{_IMAGE})\|?>"
_FOREIGN = re.compile(
    r"(?=[<(\[{&])(?:"  # which passes over other text quickly
    rf"(?:{_OPENING})(?:image)?(?:{_TAG}){{1,4096}}?(?:{_CLOSING})"
    r"|\(<image>\./</image>\)|<image></image>|&lt;image&gt;|<start_of_image>"
    rf"|<{_TAG}>|{_TAG}|\[(?:image|img)\]|\{{\{{?image\}}\}}?)",
    re.IGNORECASE,
)
# Someone may ask about a tag of HTML or a model's own token, so within a sentence these are text.
_QUOTABLE = re.compile(r"<(?:img|picture|media) ?/?>|<\|\w+\|>|<\w+_(?:token|image)>|[\[{].*")
_TAGGED_PATH = re.compile(
    rf"(?i)(<\|?{_IMAGE}\w{{0,8}}\|?>)([^<>\n]{{1,1000}})(<[|/]\w{{1,20}}\|?>)"
)
_LINKS = {marker: re.compile(pattern_of(marker)) for marker in (MARKDOWN, HTML)}
_BARE_PATH = re.compile(rf"(?i)(?<!\S)[^\s<>(\"']{{1,500}}\.(?:{'|'.join(IMAGE_EXTENSIONS)})\b")
_EXTENSION = re.compile(rf"\.(?i:{'|'.join(IMAGE_EXTENSIONS)})\b")
# Every marker has one of these, so a text with none needs no closer look.
_STEMS = re.compile(r"im[ag_]|pic|vision|video|audio|speech|sound|photo|media|图|!\[")
_NUMBERING = (
    Remedy("put each image at the marker with its number", numbered_markers=True),
    Remedy("keep them as text, such as labels within a picture", numbered_markers=False),
)
# Which of a clue's two answers fit a record, the likelier first: read the marker, or keep its text.
_READ, _KEEP, _EITHER, _RATHER_KEEP = (0,), (1,), (0, 1), (1, 0)


class MarkerFinder:
    def __init__(self, options: ReadOptions, finder: ImageFinder) -> None:
        self._options, self._finder = options, finder

    def look(
        self, drafts: Sequence[DraftTurn], listed: int, account: Account, kinds: Collection[str]
    ) -> None:
        """Give the clues in a record that has `listed` images besides those in its turns.

        `kinds` are those of its clips.
        """
        parts = [part for draft in drafts if draft.role != "assistant" for part in draft.parts]
        text = "\n".join([part for part in parts if type(part) is str])
        images = listed + sum([isinstance(part, ImageRef) for part in parts])
        is_chat = bool(drafts) and drafts[0].role != DOCUMENT
        lacks_media = is_chat and not (images or kinds)
        has_signs = (
            text.count("<") > text.count(MARKER) or "[" in text or "{" in text or "&" in text
        )
        if has_signs and _STEMS.search(text.lower()):
            text = self._without_paths(text, account, is_chat=is_chat)
            slots = sum(isinstance(part, Slot) and part.kind == IMAGE for part in parts)
            found = [match for match in _FOREIGN.finditer(text) if match[0] != MARKER]
            free = max(images - slots - _FOREIGN.sub(_only_ours, text).count(MARKER), 0)
            self._foreign(found, free, account, has_media=not lacks_media)
            self._numbered(text, images, free, account, lacks_media=lacks_media)
            if lacks_media:
                self._lone_markers(text, account)
        if lacks_media and _EXTENSION.search(text):
            self._bare_paths(text, account)

    def _lone_markers(self, text: str, account: Account) -> None:
        for kind, forms in CLIPS.items():
            is_left_out = not {*self._options.ignore_fields}.isdisjoint(forms.names)
            if (match := forms.foreign.search(text)) and _stands_alone(match) and not is_left_out:
                message = f"A prompt has {match[0]!r}, and its record has no {kind}."
                advice = Remedy(f"read the {kind}, name its field with columns={{{kind!r}: ...}}")
                account.ask(Question(match[0], message, brief(text), answers=(advice, NO_MEDIA)))

    def _without_paths(self, text: str, account: Account, *, is_chat: bool) -> str:
        for match in _TAGGED_PATH.finditer(text):
            marker = f"{match[1]}{PATH_IN_MARKER}{match[3]}"
            if marker != QWEN and (looks_like_image(match[2]) or is_url(match[2])):
                self._clue(marker, _READ, match[0], account)
        for marker, pattern in _LINKS.items():
            for match in pattern.finditer(text):
                if self._is_there(match[1]):
                    self._clue(marker, _READ, match[0], account)
                elif marker == MARKDOWN and is_chat and "`" not in text:  # else it is code
                    self._clue(marker, _EITHER, match[0], account)
        return _TAGGED_PATH.sub(lambda match: "" if looks_like_image(match[2]) else match[0], text)

    def _foreign(
        self, found: list[re.Match[str]], free: int, account: Account, *, has_media: bool
    ) -> None:
        """`free` images have no place yet."""
        fits: tuple[int, ...]
        for match in {match[0]: match for match in found}.values():
            is_quotable = bool(_QUOTABLE.fullmatch(match[0]))
            if not has_media:
                fits = _EITHER if _stands_alone(match) and not is_quotable else ()
            elif len(found) == free:
                fits = () if is_quotable and free == 1 and not _is_at_edge(match) else _READ
            else:
                fits = _EITHER if free and not is_quotable else _KEEP
            if fits:
                self._clue(match[0], fits, match.string, account)

    def _numbered(
        self, text: str, images: int, free: int, account: Account, *, lacks_media: bool
    ) -> None:
        found = list(NUMBERED.finditer(text))
        if not found or tidy(re.sub("[0-9]+", "1", found[0][0])) in self._options.ignore_fields:
            return
        numbers = {int(match[match.lastindex or 0]) for match in found}
        highest = max(numbers) + (0 in numbers)
        if not images:
            if not (lacks_media and found[0][0].startswith("<")):
                return
            fits: tuple[int, ...] = _EITHER
        elif not free or (images == 1 and highest > 1):
            fits = _KEEP
        elif len(numbers) == images == highest:
            fits = _READ if images > 1 else _EITHER
        else:
            fits = _RATHER_KEEP
        message = "Prompts have numbered markers, which do not always match their images."
        account.ask(
            Clue(
                "",
                message,
                f"{images} image(s) for {brief([match[0] for match in found])}",
                answers=_NUMBERING,
                fits=fits,
                has_default=images == 1 or highest <= images,
                unset=1,
            )
        )

    def _clue(self, marker: str, fits: tuple[int, ...], text: str, account: Account) -> None:
        if tidy(marker) in self._options.ignore_fields:
            return
        answers = (
            Remedy(f"read {marker} as an image", markers=[marker]),
            Remedy(f"keep {marker} as text", ignore_fields=[marker]),
        )
        message = f"Prompts have {marker!r}, and the images that it may stand for are not there."
        account.ask(Clue("", message, brief(text), answers=answers, fits=fits, unset=1))

    def _bare_paths(self, text: str, account: Account) -> None:
        for match in _BARE_PATH.finditer(text):
            if self._is_there(match[0]) and not _TAGGED_PATH.search(text):
                message = "A prompt names an image file that is there, and its record has no image."
                advice = Remedy("read it, move the path to 'images' in a layout function")
                account.ask(
                    Question(PATH_IN_MARKER, message, brief(match[0]), answers=(advice, NO_MEDIA))
                )
                return

    def _is_there(self, name: str) -> bool:
        try:
            image = self._finder.one(name, Account(), "")
        except BadRecordError:
            return False
        return image.path is None or os.path.isfile(image.path)


def ask_of_answer(text: str, account: Account) -> None:
    """An answer that shows an image would teach the model to make up a path."""
    for match in _TAGGED_PATH.finditer(text):
        if looks_like_image(match[2]):
            marker = f"{match[1]}{PATH_IN_MARKER}{match[3]}"
            message = f"An answer has {marker!r}, and a model cannot be trained to write an image."
            advice = Remedy("leave such records out, return None from a layout function")
            account.ask(Question(marker, message, brief(match[0]), answers=(advice,)))


def _only_ours(match: re.Match[str]) -> str:
    return MARKER if match[0] == MARKER else ""


def _sides(match: re.Match[str]) -> tuple[str, str]:
    """The text before and after a match, on its line."""
    before, after = match.string[: match.start()], match.string[match.end() :]
    return before.rpartition("\n")[2].strip(), after.partition("\n")[0].strip()


def _is_at_edge(match: re.Match[str]) -> bool:
    return not all(_sides(match))


def _stands_alone(match: re.Match[str]) -> bool:
    """Whether it opens or closes the prompt, as a marker does and a tag in a web page does not."""
    is_closed = "</" in match.string
    return not is_closed and (not match.start() or not any(_sides(match)))
