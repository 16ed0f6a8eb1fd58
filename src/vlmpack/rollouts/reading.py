"""From rollouts to items, in memory. Each distinct image is decoded once."""

import os
from collections import Counter
from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from PIL import ExifTags, Image
from xxhash import xxh3_64_intdigest

from vlmpack.data.reading import decode_part
from vlmpack.errors import BadRecordError, DataError
from vlmpack.models import Family, Picture, family_for
from vlmpack.models.encoding.encoded import Item
from vlmpack.models.encoding.samples import DecodedPart
from vlmpack.rollouts.processed import BY_TOKEN, Part, split_processed
from vlmpack.rollouts.rollout import SAMPLED, Media, Rollout
from vlmpack.rollouts.sampled import media_places
from vlmpack.sample import Tokens
from vlmpack.sources import ReadOptions
from vlmpack.sources.media.kinds import KINDS
from vlmpack.sources.records.reader import RecordReader

_PARTS = ("image_processor", "video_processor", "feature_extractor")
_families: WeakKeyDictionary[Any, tuple[str, Family]] = WeakKeyDictionary()


def kept_family(processor: Any) -> Family:
    """A processor's family, which is made again only if its settings have changed."""
    if isinstance(processor, Family):
        return processor
    if isinstance(processor, str | os.PathLike) or not hasattr(processor, "__weakref__"):
        raise DataError(
            f"Rollouts need the processor or tokenizer itself, not a {type(processor).__name__}. "
            "Load it once, with AutoProcessor.from_pretrained."
        )
    own = [value for value in vars(processor).values() if isinstance(value, str | int | float)]
    settings = repr([own, *(getattr(processor, name, None) for name in _PARTS)])
    if _families.get(processor, ("",))[0] != settings:
        _families[processor] = settings, family_for(processor)
    return _families[processor][1]


class _InMemory(ReadOptions):
    keeps_scans = False


class _KnownPart(NamedTuple):
    how: Any  # the family and the options that it was read with
    part: DecodedPart
    made: dict[Hashable, Any]


class RolloutReader:
    """Reads one step's rollouts. `options` are those of `MediaOptions`."""

    def __init__(self, family: Family, **options: Any) -> None:
        self._family, self._how = family, (family.encoder, options)
        self._options = _InMemory(**options)
        self._records = RecordReader(self._options, os.getcwd())
        self._known: dict[Hashable, Any] = {}  # by an object's id, and by content

    def items(self, rollouts: Sequence[Rollout]) -> list[Item]:
        """An item's tokens count as scored from the end of its prompt on."""
        found = []
        for at, rollout in enumerate(rollouts):
            if not isinstance(rollout, Rollout):
                raise DataError(
                    f"Rollout {at} is a {type(rollout).__name__}, not a vlmpack.Rollout."
                )
            try:
                found.append(self._item(rollout))
            except BadRecordError as error:
                raise error.at(f"rollout {at}") from error
        return found

    def _item(self, rollout: Rollout) -> Item:
        family, rollout = self._family, copy(rollout)
        ids, tracks = family.separated(rollout.token_ids)
        rollout.token_ids = ids
        parts = self._processed(rollout) if rollout.processed else self._raw(rollout)
        places = np.flatnonzero(np.isin(ids, list(family.token_ids.values())))
        own = media_places(rollout, places, sum(sum(part.layout.runs) for part in parts))
        if len(own) < len(places):
            ids = ids.copy()
            ids[np.setdiff1d(places, own)] += SAMPLED
        parts = self._in_order(parts, ids, own)
        if tracks:
            starts = own[np.cumsum([0, *(sum(part.layout.runs) for part in parts[:-1])])]
            parts = [
                replace(part, layout=replace(part.layout, is_track=True)) if at in tracks else part  # type: ignore[call-arg]
                for part, at in zip(parts, starts, strict=True)
            ]
        tokens = Tokens(ids, np.logical_or.accumulate(rollout.scored))
        layouts = [part.layout for part in parts]
        encoded = family.encoder.given(tokens, layouts, has_text=not rollout.processed)
        return Item(encoded=encoded, media=parts)

    def _processed(self, rollout: Rollout) -> list[Part]:
        assert rollout.processed is not None
        values = {name: each for name, each in rollout.processed.items() if name not in BY_TOKEN}
        if (key := tuple(map(id, values.values()))) not in self._known:
            self._known[key] = split_processed(self._family, values, rollout), values
        return list(self._known[key][0])

    def _raw(self, rollout: Rollout) -> list[Part]:
        decoded = list(map(self._decoded, rollout.media))
        kinds = Counter(each.part.kind for each in decoded)
        return [
            Part(
                pixels=pixels,
                layout=family.cached_layout(kind, tuple(size), kinds[kind] == 1),
                family=family,
                key=key,
                stored_size=size,
                made=made,
            )
            for _, (kind, pixels, size, family, key), made in decoded
        ]

    def _decoded(self, media: Media) -> _KnownPart:
        if media.decoded is None or media.decoded.how != self._how:
            if (key := (media.kind, id(media.value))) not in self._known:
                self._known[key] = self._read(media)
            media.decoded = self._known[key]
        found: _KnownPart = media.decoded
        return found

    def _read(self, media: Media) -> _KnownPart:
        if isinstance(own := media.value, Picture):
            part = DecodedPart(media.kind, own.pixels, own.stored_size, own.family, own.key)
            return _KnownPart(self._how, part._replace(family=own.family or self._family), {})
        kind, value = media.kind, self._as_the_processor_sees(media.value)
        has_settings = isinstance(value, dict) and kind in value
        content = [{"type": kind, **(value if has_settings else {kind: value})}]
        turns = [{"role": "user", "content": content}, {"role": "assistant", "content": "."}]
        ref, *tracks = self._records.sample({"messages": turns}).media
        if tracks:
            raise BadRecordError(
                "sound among the videos",
                "leave out use_audio_in_video, and list the file in audios.",
            )
        self._family.encoder.check_media(kind)
        (size, content_hash), _ = KINDS[kind].probe(ref, self._options)
        family = self._family.with_settings(ref.settings)
        if (known := (ref.pixels_hash(content_hash, size), ref.settings)) not in self._known:
            pixels = np.ascontiguousarray(decode_part(ref, size, None, family, self._options))
            key = xxh3_64_intdigest(pixels.data) ^ xxh3_64_intdigest(b"%a" % [size, ref.settings])
            new = _KnownPart(self._how, DecodedPart(kind, pixels, size, family, key), {})
            self._known[known] = self._known.setdefault(key, new)  # a file equals its pixels
        found: _KnownPart = self._known[known]
        return found

    def _as_the_processor_sees(self, image: Any) -> Any:
        """It turns no PIL image upright, and has its own way with transparency."""
        is_odd = isinstance(image, Image.Image) and (
            image.mode != "RGB" or ExifTags.Base.Orientation in image.getexif()
        )
        images = getattr(self._family.made_from, "image_processor", None)
        if images is None or not (is_odd or (torch.is_tensor(image) and image.ndim == 3)):
            return image
        planes = torch.as_tensor(images.process_image(image, do_convert_rgb=True))
        return planes[:3].permute(1, 2, 0).contiguous().cpu().numpy()

    def _in_order(self, parts: list[Part], ids: np.ndarray, places: np.ndarray) -> list[Part]:
        """Media of several kinds, in the order of their tokens."""
        if len({part.layout.kind for part in parts}) < 2:
            return parts
        found, waiting = [], list(parts)
        while waiting:
            firsts = {part.layout.kind: at for at, part in reversed(list(enumerate(waiting)))}
            best = max(firsts.values(), key=lambda at: self._fit(waiting[at], ids, places[0]))
            found.append(waiting.pop(best))
            places = places[sum(found[-1].layout.runs) :]
        return found

    def _fit(self, part: Part, ids: np.ndarray, place: int) -> float:
        """Where frames fill the images' token, only the text around them tells the two apart."""
        token = self._family.token_ids[part.layout.kind]
        if ids[place] != token or part.given:
            return 0 if ids[place] == token else -np.inf
        own = self._family.encoder.alone(part.layout).expanded().ids
        places = place + np.arange(np.size(own)) - np.argmax(own == token)
        is_same = ids.take(places, mode="clip") == own
        return int(is_same.sum() - 2 * (~is_same).sum())
