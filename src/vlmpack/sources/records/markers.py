"""Text that stands for an image: the markers that are read, and those that are only named."""

import re
from collections.abc import Iterator

from vlmpack.errors import BadRecordError
from vlmpack.sample import MediaRef
from vlmpack.sources.media.image_refs import ImageFinder, looks_like_image
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.account import Account
from vlmpack.sources.records.fields import IMAGE_EXTENSIONS, PATH_IN_MARKER, tidy
from vlmpack.sources.records.turns import DraftPart, DraftTurn, Slot
from vlmpack.sources.records.values import brief
from vlmpack.sources.storage.files import is_url

MARKER = "<image>"

_BUILT_IN = (MARKER, f"<|vision_start|>{PATH_IN_MARKER}<|vision_end|>")
_NUMBER = r"(?:image|img|picture|pic|图片|图像)[ _:#-]{0,2}([0-9]{1,4})"
_NUMBERED = re.compile(rf"(?i:<\|?{_NUMBER}\|?>|\[{_NUMBER}\]|\{{\{{?{_NUMBER}\}}\}}?)")
_MEDIA_WORD = r"(?:image|img|vision|picture|pic\b|photo|media|video|audio|im_patch|图片|图像)"
_TAG = rf"< ?[|/_]{{0,2}}(?:[a-z]{{1,12}}[_-]|endof){{0,3}}{_MEDIA_WORD}[\w-]{{0,20}} ?[|/]?>"
# Tags that open and close an image. With those between them, they make one marker.
_OPENING = rf"<img>|<\|img\|>|<im_start>|(?=<[|\w]{{0,20}}(?:start|begin|bos)){_TAG}"
_CLOSING = rf"</img>|<im_end>|(?=<[|\w]{{0,20}}(?:end|eos)){_TAG}"
_FOREIGN = re.compile(
    r"(?=[<(\[{&])(?:"  # which passes over other text quickly
    rf"(?:{_OPENING})(?:image)?(?:{_TAG}){{1,4096}}?(?:{_CLOSING})"
    rf"|\(<image>\./</image>\)|<image></image>|&lt;image&gt;"
    rf"|<{_TAG}>|{_TAG}|\[(?:image|img)\]|\{{\{{?image\}}\}}?)",
    re.IGNORECASE,
)
# An answer may be a web page, a drawing or a document's markup, which has tags of these names.
_MARKUP = re.compile(r"</?[a-z]+ ?/?>|[\[{&].*")
_TAGGED_PATH = re.compile(
    r"""(<\|?\w{1,20}\|?>|!\[[^\]\n]{0,80}\]\(|<img src=["'])([^<>\n"')]{1,1000})"""
    r"""(<[|/]\w{1,20}\|?>|\)|["'] ?/?>)"""
)
_EXTENSION = re.compile(rf"\.(?:{'|'.join(IMAGE_EXTENSIONS)})\b", re.IGNORECASE)
_NEXT = Slot(in_text=True)


class Markers:
    def __init__(self, options: ReadOptions, finder: ImageFinder) -> None:
        self._finder = finder
        self._ignored = options.ignore_fields
        self.chosen = bool(options.markers or options.numbered_markers)
        texts = sorted({*_BUILT_IN, *options.markers}, key=lambda text: (-len(text), text))
        patterns = [r"([^<>\n]+?)".join(map(re.escape, t.split(PATH_IN_MARKER))) for t in texts]
        self._path_groups = sum(PATH_IN_MARKER in text for text in texts)
        if options.numbered_markers:
            patterns.append(_NUMBERED.pattern)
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
                if isinstance(part, str):
                    yield from self._pattern.finditer(part)

    def name_others(self, text: str, account: Account, *, has_images: bool) -> None:
        """Name what stays in a prompt as text, though it seems to stand for an image."""
        if not has_images:
            _name_bare_path(text, account)
        has_brackets = "[" in text or "{" in text or "&lt;" in text
        if text.count("<") == text.count(MARKER) and not has_brackets:
            return
        text = self._bare.sub(lambda match: MARKER * (match[0] == MARKER), text)
        for match in _TAGGED_PATH.finditer(text):
            if looks_like_image(match[2]) or (match[1] == "<img>" and is_url(match[2])):
                self._name_path(match, account, has_images=has_images)
                text = text.replace(match[0], "")
        for match in _NUMBERED.finditer(text):
            first = re.sub("[0-9]+", "1", match[0])
            account.notice(
                first,
                f"Numbered markers such as {first!r} stay in the prompt as text. If each stands "
                "for an image, and is not a label inside one, pass numbered_markers=True.",
                brief(text),
            )
        for match in _FOREIGN.finditer(_NUMBERED.sub("", text)):
            if match[0] != MARKER:
                account.notice(match[0], _foreign_message(match[0]), brief(text))

    def name_in_answer(self, text: str, account: Account, *, unplaced: bool) -> None:
        """Name an image's path in an answer, and a marker there if some image has no place."""
        names = [
            (f"{match[1]}{PATH_IN_MARKER}{match[3]}", match[0])
            for match in _TAGGED_PATH.finditer(text)
            if _FOREIGN.fullmatch(match[1]) and looks_like_image(match[2])
        ]
        if unplaced and not names:
            found = (*_NUMBERED.finditer(text), *_FOREIGN.finditer(text))
            tags = (match[0] for match in found if not _MARKUP.fullmatch(match[0]))
            names = [(re.sub("[0-9]+", "1", tag), text) for tag in tags]
        for name, example in names:
            account.notice(
                name,
                f"An answer has {name!r}, which is trained on as text. If it stands for an image, "
                "leave the record out: a model cannot be trained to write one.",
                brief(example),
            )

    def _name_path(self, match: re.Match[str], account: Account, *, has_images: bool) -> None:
        marker = f"{match[1]}{PATH_IN_MARKER}{match[3]}"
        advice = f"To read it, pass markers=[{marker!r}]."
        if match[1] in ("<img>", MARKER) and not has_images and tidy(marker) not in self._ignored:
            raise BadRecordError(
                "image not read", f"{brief(match[0])} names an image inside the text. {advice}"
            )
        message = f"The prompt names an image that stays in it as text. {advice}"
        account.notice(marker, message, brief(match[0]))


def _foreign_message(marker: str) -> str:
    start = f"{marker!r} looks like another trainer's marker, and stays in the prompt as text."
    is_half = marker.count("<") == 1 and re.search("(?i)start|end|begin|[be]os|^</", marker)
    if marker == "<video>":
        return f"{start} The record has no video: name its field with columns={{'video': ...}}."
    if is_half or re.search("(?i)video|audio", marker):
        return f"{start} A layout function can remove it."
    return f"{start} If it stands for an image, pass markers=[{marker!r}]."


def _name_bare_path(text: str, account: Account) -> None:
    """A file name in a sentence is ordinary text. One with a folder, or alone on a line, is not."""
    match = _EXTENSION.search(text)
    if match is None:
        return
    line = text[text.rfind("\n", 0, match.start()) + 1 : match.end()]
    word = line.rpartition(" ")[2]
    if ("/" in word or word == line) and not re.search(r"""[<>("']""", word):
        account.notice(
            PATH_IN_MARKER,
            "The prompt names an image file, and the record has no image. A layout function can "
            "move the path to 'images', with an <image> marker in its place.",
            brief(word),
        )
