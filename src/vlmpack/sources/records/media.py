"""From a record's fields and its draft turns to turns with all their media in place."""

from collections.abc import Mapping, Sequence

from vlmpack.sample import IMAGE, ClipRef, ImageRef, MediaRef, Turn
from vlmpack.sources.media.image_refs import ImageFinder
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records import objects, pairs, placing
from vlmpack.sources.records.account import Fields
from vlmpack.sources.records.cells import ask_if_text_is_json
from vlmpack.sources.records.clips import CLIPS
from vlmpack.sources.records.fields import MEDIA_FIELDS, kind_of_name, tidy
from vlmpack.sources.records.leftovers import Leftovers
from vlmpack.sources.records.markers import Markers
from vlmpack.sources.records.other_markers import MarkerFinder, ask_of_answer
from vlmpack.sources.records.turns import DraftTurn, Slot
from vlmpack.sources.records.values import as_list, entries, is_empty

_CLIP_FIELDS = frozenset(MEDIA_FIELDS[kind] for kind in CLIPS)


class MediaPlacer:
    """`named` is the user's own keys for some standard names."""

    def __init__(
        self,
        options: ReadOptions,
        finder: ImageFinder,
        markers: Markers,
        named: Mapping[str, Sequence[str]],
    ) -> None:
        self._options, self._finder, self._markers, self._named = options, finder, markers, named
        self._other_markers = MarkerFinder(options, finder)
        # Where the user has left a kind out, its markers are text.
        ignored = set(options.ignore_fields)
        self._tagged = [
            forms
            for forms in CLIPS.values()
            if forms.tagged and ignored.isdisjoint((forms.marker, *forms.names))
        ]

    def turns(self, record: Fields, drafts: list[DraftTurn], shape: str) -> tuple[Turn, ...]:
        """Put the media in place, and account for all that is left over."""
        account, markers = record.account, self._markers
        images = self._images(record, shape)
        kinds = self._place_clips(record, drafts, images)
        if account.is_kept:
            self._other_markers.look(drafts, len(images), account, kinds)
            for draft in drafts:
                if (
                    draft.role == "user"
                    and draft.parts
                    and isinstance(last := draft.parts[-1], str)
                ):
                    ask_if_text_is_json(last, account)
        for draft in drafts:
            if draft.role != "assistant":
                draft.parts = markers.split(draft.parts, account)
        if account.is_kept and any(each.rest for each in account.opened):
            inline = [part for d in drafts for part in d.parts if isinstance(part, MediaRef)]
            Leftovers(self._options, drafts, [*images, *inline], shape).account_for(account)
        if markers.chosen and not images:
            images = placing.take_marked_images(drafts)
        numbered = bool(self._options.numbered_markers)
        turns, unplaced = placing.place_images(drafts, images, account, numbered=numbered)
        if unplaced:
            listed = len(images) > 1 or as_list(record.get("images")) is not None
            is_side = "rejected" in record or pairs.OTHER_ANSWER in record
            placing.check_answer_markers(
                drafts, unplaced, markers, account, listed=listed, is_side=is_side
            )
        for turn in turns if account.is_kept else ():
            if turn.role == "assistant":
                if "<" in (text := turn.text):
                    ask_of_answer(text, account)
                    objects.ask_if_unfilled(text, account)
                ask_if_text_is_json(text, account)
        return turns

    def _images(self, record: Fields, shape: str) -> list[ImageRef]:
        if "images" not in record:
            return []
        if "images" not in self._named or tidy(record.key("images")) not in self._named["images"]:
            value = record.take("images", "image")
            if shape == "document" and "texts" in record:  # with nulls where the texts are
                value = [image for image in entries(value, "'images'") if not is_empty(image)]
            return self._finder.all(value, record.account, record.path("images"))
        return [
            image
            for key in record.keys["images"]
            for image in self._finder.all(record.take_key(key, "image"), record.account, str(key))
        ]

    def _place_clips(
        self, record: Fields, drafts: list[DraftTurn], images: list[ImageRef]
    ) -> set[str]:
        """Returns their kinds. Clips that the record lists among its `images` are taken out."""
        for forms in self._tagged:
            for draft in drafts:
                if draft.role != "assistant":
                    draft.parts = forms.with_tagged(draft.parts, self._finder, record.account)
        parts = [part for draft in drafts for part in draft.parts if type(part) is not str]
        listed = [kind_of_name(image.name) for image in images]
        if not parts and _CLIP_FIELDS.isdisjoint(record.keys) and CLIPS.keys().isdisjoint(listed):
            return set()
        clips: dict[str, list[ClipRef]] = {}
        for kind, forms in CLIPS.items():
            clips[kind] = forms.take(record, self._finder, has_images=bool(images))
            clips[kind] += [forms.of_file(images[at]) for at, k in enumerate(listed) if k == kind]
        images[:] = [image for image, kind in zip(images, listed, strict=True) if kind not in CLIPS]
        held = {part.kind for part in parts if isinstance(part, MediaRef)}
        held |= {kind for kind, own in clips.items() if own}
        wanted = held | {part.kind for part in parts if isinstance(part, Slot)}
        has_images = bool(images) or IMAGE in held
        for kind in reversed(CLIPS):  # of those with no marker, the last to be placed comes first
            if kind in wanted:
                CLIPS[kind].place(drafts, clips[kind], record, has_images=has_images)
        return held - {IMAGE}
