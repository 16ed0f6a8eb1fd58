"""Collate only the media that a tower must run on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vlmpack.batch import Batch
from vlmpack.cache import digest
from vlmpack.memo import Memo
from vlmpack.models import fingerprint
from vlmpack.models.collator import Collator, Row
from vlmpack.models.encoding.image_layout import NO_PIXELS, Picture, Pixels, grey
from vlmpack.models.family import Family
from vlmpack.models.options import CollateOptions
from vlmpack.models.pixels.threads import single_threaded
from vlmpack.models.seams import Features
from vlmpack.models.towers import shelves
from vlmpack.models.towers.parts import Arguments, Keeps, MediaParts, Samples, places_in

MEDIA_PARTS = "media_parts"  # stands for the media's arguments until `finish`

Decoders = dict[int | None, Callable[[], Pixels]]  # by the parts' content keys


class Wanted(NamedTuple):
    """What a model wants for one kind of media. `shelf` is where its features probably are."""

    keeps: Keeps = False
    shelf: Path | None = None


class MediaLookup:
    """One batch's media while it is read. `wanted` has the kinds that the model has a seam for.

    `pixels` and `decoders` are by content key. `doubted` pixels are not what their key says.
    """

    def __init__(self, collator: "PartsCollator", wanted: Mapping[str, Wanted]) -> None:
        self._collator, self.wanted = collator, wanted
        self.found: dict[str, Features | None] = {}
        self.pixels: dict[int, Pixels] = {}
        self.decoders: Decoders = {}
        self.doubted: list[Pixels] = []
        self.has_shelf = any(each.shelf for each in wanted.values())

    def is_kept(self, part: Picture) -> bool:
        shelf = self.wanted.get(self._collator.tower_of(part), Wanted()).shelf
        if shelf is None or (key := self._collator.key_of(part)) is None:
            return False
        if shelves.has_inputs(shelf) and not hasattr(part.stored_size, "width"):
            return False  # nothing blank can take its place
        if key not in self.found:
            self.found[key] = shelves.read(shelf, key)
        return self.found[key] is not None


class PartsCollator(Collator):
    """Its batches hold each distinct part once, and none whose features are kept.

    They can be sent to another process. `finish` makes one ready for a model.
    """

    def __init__(
        self, family: Family, options: CollateOptions | None = None, keeps: Keeps = False
    ) -> None:
        super().__init__(family, options)
        self._kinds = tower_kinds(family)
        self._wanted = dict.fromkeys(self._kinds.values(), Wanted(keeps))
        self._settings: Memo[Family, str] = Memo()
        self._fillers: Memo[str, Arguments] = Memo()

    def tower_of(self, part: Picture) -> str:
        """The kind of media whose seam takes the part. Frames may go among the images."""
        return self._kinds.get(self._token_of(part), "")

    def key_of(self, part: Picture) -> str | None:
        """A digest of all that the part's arguments depend on."""
        if part.key is None and not part.is_dummy:
            return None
        owners = self._family, part.family or self._family
        settings = [self._settings.get(own, partial(_settings_of, own)) for own in owners]
        how = self._options.pixels, self._options.uint8
        return digest([str(part.key), repr(part.layout), settings, how])

    def media_arguments(self, samples: Sequence[Sequence[Picture]]) -> Arguments:
        return {MEDIA_PARTS: samples}

    def batch(
        self, rows: Sequence[Row], *, lookup: MediaLookup | None = None, **more: Any
    ) -> Batch:
        batch = super().batch(rows, **more)
        batch.arguments.update(self._described(batch.arguments.pop(MEDIA_PARTS), lookup))
        return batch

    def finish(self, batch: Batch) -> Batch:
        """The batch with the model's usual arguments, of which some may be stand-ins."""
        return replace(batch, arguments=self._finished(batch.arguments))

    def stand_ins(self, samples: Sequence[Sequence[Picture]]) -> Arguments:
        """The media's arguments as a finished batch of these samples would have them."""
        return self._finished(self._described(samples, None))

    def _described(
        self, samples: Sequence[Sequence[Picture]], lookup: MediaLookup | None
    ) -> Arguments:
        arguments: Arguments = {}
        wanted = self._wanted if lookup is None else lookup.wanted
        for kind in dict.fromkeys(self.tower_of(part) for each in samples for part in each):
            own = [[part for part in each if self.tower_of(part) == kind] for each in samples]
            own = list(filter(None, own))
            if kind in wanted and (parts := self._parts(kind, own, wanted[kind], lookup)):
                arguments.setdefault(MEDIA_PARTS, []).append(parts)
            else:
                arguments |= self._made(own)
        return arguments

    def _parts(
        self, kind: str, samples: list[list[Picture]], wanted: Wanted, lookup: MediaLookup | None
    ) -> tuple[MediaParts, list[Picture], Decoders] | None:
        """None where nothing is repeated and nothing can be kept."""
        pictures, places = [part for sample in samples for part in sample], count()
        doubted = {id(each) for each in lookup.doubted} if lookup else set()
        pictures = [replace(p, key=None) if id(p.pixels) in doubted else p for p in pictures]
        keys = list(map(self.key_of, pictures))
        if not wanted.keeps and len({key or at for at, key in enumerate(keys)}) == len(keys):
            return None
        if not ((filler := self._filler(kind)) and all(map(torch.is_tensor, filler.values()))):
            return None
        parts = MediaParts(
            kind=kind,
            keys=keys,
            layouts=[part.layout for part in pictures],
            samples=tuple(tuple(next(places) for _ in sample) for sample in samples),
            seam=self._adapters[kind].seam,
            keeps=wanted.keeps,
            shelf=wanted.shelf,
        )
        if lookup is None:
            return parts, pictures, {}
        kept, missing = list[int](), list[int]()
        for place in dict.fromkeys(parts.firsts):
            (kept if lookup.is_kept(pictures[place]) else missing).append(place)
        for key in (str(keys[place]) for place in kept):
            parts.kept[key] = self._tensors(lookup.found[key] or {})
        if run := parts.samples_of(missing):
            parts.ready[run] = self._made([[pictures[at] for at in each] for each in run])
        if shelves.has_inputs(wanted.shelf) and (run := parts.samples_of(kept)):
            blanks = [[self._blank(pictures[at]) for at in each] for each in run]
            parts.blank[run] = self._made(blanks)
        # A part's decoder is smaller to send and to hold than its pixels.
        light = [replace(p, pixels=NO_PIXELS) if p.key in lookup.decoders else p for p in pictures]
        return parts, light, lookup.decoders

    def _filler(self, kind: str) -> Arguments:
        return self._fillers.get(kind, lambda: self._made([[self._adapters[kind].dummy()]]))

    def _blank(self, part: Picture) -> Picture:
        take, size = self._adapters[part.layout.kind].take, part.stored_size
        pixels = take(lambda frames: (grey(size) for _ in frames), lambda: part.layout)
        return replace(part, pixels=pixels)

    def _finished(self, arguments: Arguments) -> Arguments:
        arguments = dict(arguments)
        for parts, pictures, decoders in arguments.pop(MEDIA_PARTS, ()):
            parts.make = partial(self._made_later, pictures, decoders)
            parts.normalize, parts.filler = self.normalize, self._filler(parts.kind)
            arguments |= parts.stand_ins()
        return arguments

    def _made_later(
        self, pictures: list[Picture], decoders: Decoders, samples: Samples
    ) -> Arguments:
        own = {at: pictures[at] for at in places_in(samples)}
        found = {key: decoders[key]() for key in {p.key for p in own.values() if not p.pixels.size}}
        own = {at: replace(p, pixels=found.get(p.key, p.pixels)) for at, p in own.items()}
        return self._made([[own[at] for at in each] for each in samples])

    def _made(self, samples: Sequence[Sequence[Picture]]) -> Arguments:
        with single_threaded():
            return self._tensors(Collator.media_arguments(self, samples))

    def _tensors(self, arguments: Mapping[str, Any]) -> Arguments:
        return {name: self._tensor(value) for name, value in arguments.items()}


def tower_kinds(family: Family) -> dict[str, str]:
    """For each token that a seam fills, the kind of media that the seam is named for.

    Empty where the user's own code makes the arguments, as it may be random, or edited later.
    """
    packages = {type(each).__module__.partition(".")[0] for each in (family, *_processors(family))}
    if family.sees_all_images or packages - {"vlmpack", "transformers"}:
        return {}
    adapters = reversed(family.media_adapters().items())
    return {adapter.token: kind for kind, adapter in adapters if adapter.token}


def _processors(family: Family) -> list[Any]:
    """Its processors for images, video and audio."""
    return [each for each in vars(family.made_from).values() if hasattr(each, "to_dict")]


def _settings_of(family: Family) -> str:
    saved = [[type(each).__name__, each.to_dict()] for each in _processors(family)]
    return fingerprint.digest([family.name, family.image_settings(), saved])
