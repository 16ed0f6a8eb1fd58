"""The kinds of media that last, video and audio: how a record lists them, and where they go."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vlmpack.errors import BadRecordError
from vlmpack.sample import AUDIO, VIDEO, ClipRef, ImageRef, MediaRef
from vlmpack.sources.media.image_refs import ImageFinder
from vlmpack.sources.records import audios, videos
from vlmpack.sources.records.account import Account, Fields
from vlmpack.sources.records.fields import ALIASES, EXTENSIONS, MEDIA_FIELDS, PART_TYPES, tidy
from vlmpack.sources.records.markers import MARKER, TAG_ENDING
from vlmpack.sources.records.media_settings import with_settings
from vlmpack.sources.records.turns import DraftPart, DraftTurn, Slot
from vlmpack.sources.records.values import as_list, is_empty


class ClipForms(NamedTuple):
    """How records give one kind of clip. Its names and extensions are in `fields`.

    Attributes:
        one: from a value, the finder, the account and the value's path, the clip.
        is_one_clip: whether a list is one clip, and not several.
        of_file: the clip for a file that was listed among the images.
        with_own_fields: clips with the stretch and the settings that a part or a record gives.
        foreign: other trainers' markers, and ours.
        tagged: a marker that holds the clip's path, as its one group.
        origins: fields that, beside an image, only say which clip the image is from.
        may_be_marked_as_image: whether <image> stands for it where there is no image.
        may_be_an_answer: whether data sets have it in answers, for models that make it.
    """

    kind: str
    one: Callable[[Any, ImageFinder, Account, str], ClipRef]
    is_one_clip: Callable[[Any], bool]
    of_file: Callable[[ImageRef], ClipRef]
    with_own_fields: Callable[[list[Any], Fields], list[Any]]
    foreign: re.Pattern[str]
    tagged: re.Pattern[str] | None = None
    origins: tuple[str, ...] = ()
    may_be_marked_as_image: bool = False
    may_be_an_answer: bool = False

    @property
    def marker(self) -> str:
        return f"<{self.kind}>"

    @property
    def names(self) -> tuple[str, ...]:
        return (*ALIASES[MEDIA_FIELDS[self.kind]], *PART_TYPES[self.kind])

    def take(self, record: Fields, finder: ImageFinder, *, has_images: bool) -> list[ClipRef]:
        """The clips in the record's own field."""
        name = MEDIA_FIELDS[self.kind]
        if name not in record or is_empty(record.get(name)):
            return []
        if has_images and tidy(record.key(name)) in self.origins:
            return []
        path, value = record.path(name), record.take(name, self.kind)
        if (items := as_list(value)) is None or self.is_one_clip(items):
            return [self.one(value, finder, record.account, path)]
        return [self.one(item, finder, record.account, f"{path}[]") for item in items]

    def split(self, part: DraftPart, marker: str = "") -> list[DraftPart]:
        """A text with slots for its markers. A line break beside a marker goes with it."""
        if not isinstance(part, str) or "<" not in part:
            return [part]
        first, *others = re.split(rf"(?:\r?\n)?{marker or self.marker}(?:\r?\n)?", part)
        return [first, *(piece for text in others for piece in (Slot(kind=self.kind), text))]

    def with_tagged(
        self, parts: list[DraftPart], finder: ImageFinder, account: Account
    ) -> list[DraftPart]:
        """The parts, with the clips whose paths their texts hold in their places."""
        found: list[DraftPart] = []
        for part in parts:
            if self.tagged and type(part) is str and "</" in part:
                pieces = enumerate(self.tagged.split(part))
                found += (self.one(p, finder, account, "") if at % 2 else p for at, p in pieces)
            else:
                found.append(part)
        return found

    def place(
        self, drafts: list[DraftTurn], clips: list[ClipRef], record: Fields, *, has_images: bool
    ) -> None:
        """Put the clips at their markers, or else first in the first question."""
        prompts = [draft for draft in drafts if draft.role != "assistant"]
        clips = self._with_our_markers(prompts, clips)
        parts = [part for draft in prompts for part in draft.parts]
        inline = self._among(parts)
        text = "".join(part for part in parts if isinstance(part, str))
        has_own = has_images or inline or self.marker in text or not self.may_be_marked_as_image
        marker = self.marker if has_own else MARKER
        for draft in prompts:
            draft.parts = [piece for part in draft.parts for piece in self.split(part, marker)]
        slots = sum(self._is_slot(part) for draft in prompts for part in draft.parts)
        if not slots and list(map(_file_of, clips)) == list(map(_file_of, inline)):
            clips = []  # named twice, in the message and in a column
        if slots > len(clips):
            kind = self.kind
            raise BadRecordError(
                "marker mismatch",
                f"it has {slots} {marker} marker(s) or {kind} slot(s), and {len(clips)} {kind}(s) "
                f"to fill them. Add what is missing, or name its field with columns={{{kind!r}: "
                "...}.",
            )
        waiting = iter(clips)
        for draft in prompts:
            for at, part in enumerate(draft.parts):
                if isinstance(part, Slot) and self._is_slot(part):
                    draft.parts[at] = with_settings(next(waiting), part.settings)
        if rest := list(waiting):
            self._check_answers(drafts)
            if (first := next((each for each in prompts if each.role != "system"), None)) is None:
                drafts.insert(len(prompts), first := DraftTurn("user", []))
            first.parts[:0] = rest
        placed = self._among([part for draft in drafts for part in draft.parts])
        changed = dict(zip(map(id, placed), self.with_own_fields(placed, record), strict=True))
        for draft in drafts:
            draft.parts = [changed.get(id(part), part) for part in draft.parts]

    def _check_answers(self, drafts: list[DraftTurn]) -> None:
        """A clip with no place in a question must not go there if an answer has its marker."""
        parts = (part for draft in drafts if draft.role == "assistant" for part in draft.parts)
        if self.may_be_an_answer and any(
            self.foreign.search(part) if isinstance(part, str) else self._is_slot(part)
            for part in parts
        ):
            raise BadRecordError(
                f"{self.kind} in an answer",
                f"an answer has a marker for its {self.kind}, and only text can be trained on. If "
                f"that belongs to a question, move the {self.marker} there.",
            )

    def _with_our_markers(self, prompts: list[DraftTurn], listed: list[ClipRef]) -> list[ClipRef]:
        """Write ours for markers such as XTuner's <VIDEO_CONTEXT>, if there is one for each clip.

        Returns the clips for the markers, which are taken out of the turns if they were there.
        """
        parts = [part for draft in prompts for part in draft.parts]
        if not (clips := listed or self._among(parts)):
            return listed
        found = [
            tag for text in parts if isinstance(text, str) for tag in self.foreign.findall(text)
        ]
        if len(found) != len(clips) or (listed and self.marker in found):
            return listed
        for draft in prompts:
            draft.parts = [
                self.foreign.sub(self.marker, part) if isinstance(part, str) else part
                for part in draft.parts
                if listed or not self._among([part])
            ]
        return clips

    def _among(self, parts: Sequence[DraftPart]) -> list[ClipRef]:
        return [part for part in parts if isinstance(part, ClipRef) and part.kind == self.kind]

    def _is_slot(self, part: DraftPart) -> bool:
        return isinstance(part, Slot) and part.kind == self.kind


def _file_of(clip: MediaRef) -> object:
    return clip.path, clip.data, getattr(clip, "frames", ())


_VIDEO = ClipForms(
    VIDEO,
    videos.one_video,
    videos.is_one_clip,
    videos.as_video,
    videos.with_own_fields,
    re.compile(rf"(?i)<\|vision_start\|><\|video_pad\|><\|vision_end\|>|<\|?video{TAG_ENDING}\|?>"),
    origins=("video_path", "video_file"),
    may_be_marked_as_image=True,  # by LLaVA-Video
)
_AUDIO = ClipForms(
    AUDIO,
    audios.one_audio,
    audios.is_one_clip,
    audios.as_audio,
    audios.with_own_fields,
    re.compile(
        r"(?i)<\|audio_(?:bos|start)\|><\|audio(?:_pad)?\|><\|audio_(?:eos|end)\|>"
        rf"|<\|?(?:audio|speech|sound){TAG_ENDING}(?:_[0-9]{{1,2}})?\|?>"
    ),
    tagged=re.compile(
        rf"<audio>([^<>\n]{{1,1000}}\.(?i:{'|'.join(EXTENSIONS[AUDIO])}))</audio>\n?"
    ),
    may_be_an_answer=True,
)
CLIPS = {forms.kind: forms for forms in (_VIDEO, _AUDIO)}
