"""Measured data: which samples are usable, what each one holds, and how they split."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from operator import itemgetter
from textwrap import shorten
from typing import Any, NoReturn

import numpy as np
import xxhash
from numpy.typing import NDArray

from vlmpack.batch import Batch
from vlmpack.cache import digest
from vlmpack.data.curating import SampleView, first_of_each
from vlmpack.data.ids import Ids
from vlmpack.data.overlap import Likeness, overlap
from vlmpack.data.reading import read_item, read_sample
from vlmpack.data.saved_processor import (
    image_sources,
    processor_changes,
    video_changes,
    video_sources,
)
from vlmpack.data.splitting import eval_mask
from vlmpack.errors import BadRecordError, SettingsError, printable
from vlmpack.index import Index
from vlmpack.models import Family
from vlmpack.models.collator import Collator
from vlmpack.models.fingerprint import family_fingerprint
from vlmpack.models.pretrained import own_processor
from vlmpack.notices import Notice
from vlmpack.planning import Sizes
from vlmpack.planning.epoch.mixture import Proportions
from vlmpack.sample import Sample
from vlmpack.skipped import Skipped


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dataset:
    """Measured samples, as `vlmpack.load` and `vlmpack.mix` return them.

    A sample's id is its position in the source, from 0, counting bad records but not blank lines.
    Samples keep their ids in every subset. `len()` counts the usable ones.

    Attributes:
        ids: The usable samples' ids.
        family: The `Family` of the processor.
        sources: Each source's name and first id.
        proportions: Set where an epoch holds something other than each sample once.
        role: Which side of a split this is: "train" or "eval".
    """

    index: Index
    family: Family
    ids: Ids
    sources: tuple[tuple[str, int], ...]
    proportions: Proportions | None = None
    role: str = "train"
    skips_overlong: bool = False  # its loaders then leave out what is over their max_tokens
    split_seeds: tuple[int, ...] = ()  # of the splits that these samples have been through
    held_out: tuple[tuple[Ids, Likeness], ...] = ()  # the eval sides that `split` took from them

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(
            "A vlmpack Dataset is not read by index, which would train on it unpacked and shard it "
            "twice. Give it to vlmpack.Loader or vlmpack.Trainer, or look at one .sample(id)."
        )

    @property
    def processor(self) -> Any:
        """A copy of the processor, with the settings given to `load`. Save it with a model."""
        changes = processor_changes(self.family, image_sources(self.index))
        changes |= video_changes(self.family, video_sources(self.index))
        return own_processor(self.family.made_from, changes)

    @property
    def skipped(self) -> list[Skipped]:
        """The source's bad records. Both sides of a split list them all."""
        return [note for note in self._notes if not self.index.tokens[note.id]]

    @property
    def shortened(self) -> list[Skipped]:
        """The samples that were cut, divided or given fewer frames on request."""
        return [note for note in self._notes if self.index.tokens[note.id]]

    @property
    def notices(self) -> list[Notice]:
        """What the source holds that is not trained on. Both sides of a split list all."""
        return self.index.notices()

    @property
    def reading(self) -> list[str]:
        """What was decided from the records about how to read them, with the options for it."""
        readings = (segment.part.measurer.reading for segment in self.index.segments)
        return list(dict.fromkeys(effect for reading in readings for effect in reading.effects))

    @cached_property
    def _notes(self) -> list[Skipped]:
        return [
            Skipped(note.id, f"{note.place}: {note.cause}: {note.detail}", note.cause)
            for note in self.index.notes()
        ]

    def sample(self, sample_id: int) -> Batch:
        """Load one sample by itself.

        Args:
            sample_id: One of `ids`.

        Returns:
            The model's arguments for it, as a batch of one unpadded row.
        """
        item = read_item(self.index, self._usable(sample_id))
        return Collator(self.family).batch(
            [[([sample_id], item)]],
            num_label_tokens=item.encoded.label_tokens,
            num_samples=1,
            total_weight=item.encoded.label_weight or None,
            sources=[[self.source_of(sample_id)]],
        )

    def conversation(self, sample_id: int) -> Sample:
        """Read a sample's record again.

        Args:
            sample_id: One of `ids`.

        Returns:
            Its turns, as vlmpack understood them.
        """
        return read_sample(self.index, self._usable(sample_id), with_uses=True)

    def place(self, sample_id: int) -> str:
        """Find where a sample came from.

        Args:
            sample_id: One of `ids`.

        Returns:
            The file and the position of its record.
        """
        return self.index.place(self._known(sample_id))

    def split(
        self,
        eval_fraction: float | None = None,
        *,
        eval_size: int | None = None,
        seed: int = 0,
        group_by: str | None = None,
        near_images: bool = False,
        group_copies: bool = True,
    ) -> tuple[Dataset, Dataset]:
        """Train and eval sets that depend on the content and the seed alone.

        Samples stay on one side if they share an image or a copy of it, a prompt or a beginning.
        A prompt that much of a source has is a fixed instruction, and does not count. Each image
        is decoded once for this, and the result is cached.

        Args:
            eval_fraction: about what share of the samples is held out.
            eval_size: how many are held out at most. Give this or `eval_fraction`.
            seed: chooses the samples.
            group_by: a column whose equal values stay on one side too, such as "patient".
            near_images: whether a resized copy, or any image that looks the same, is a copy.
            group_copies: False decodes nothing, and keeps together only identical records and
                identical image files.

        Returns:
            The train side, which keeps a mixture's weights and repeats, and the eval side.

        Raises:
            SettingsError: if the size or the seed cannot be used.
            DataError: if nothing is left to train on, or many images cannot be read.
        """
        likeness = Likeness(bool(group_copies), bool(group_copies), bool(near_images))
        ids = self.ids.array
        is_eval = eval_mask(
            self.index,
            [start for _, start in self.sources],
            ids,
            eval_fraction=eval_fraction,
            eval_size=eval_size,
            seed=seed,
            group_by=group_by,
            earlier_seeds=self.split_seeds,
            likeness=likeness,
        )
        seeds = (*self.split_seeds, int(seed))
        side, val = replace(self, split_seeds=seeds), Ids(ids[is_eval])
        train = replace(side, ids=Ids(ids[~is_eval]), held_out=(*self.held_out, (val, likeness)))
        return train, replace(side, ids=val, proportions=None, role="eval")

    def without(self, other: Dataset) -> Dataset:
        """Leave out the samples that would leak an evaluation set.

            train = vlmpack.load("train.jsonl", processor).without(val)

        Args:
            other: The evaluation set.

        Returns:
            The samples that have no twin in it. Twins are what `split` keeps on one side. An image
            that much of this data holds is taken for a placeholder, and makes no twins.
        """
        if not isinstance(other, Dataset):
            raise SettingsError(
                f"without needs what vlmpack.load returns, not a {type(other).__name__}."
            )
        # Copies can add up to a placeholder, and all that the trainers would refuse must go.
        twins = np.union1d(*(overlap(self, other, Likeness(copies=c))[0] for c in (False, True)))
        return replace(self, ids=Ids(np.setdiff1d(self.ids.array, twins)))

    def select(self, ids: Iterable[int] | Iterable[bool]) -> Dataset:
        """Take a subset by its ids.

        Args:
            ids: Distinct ids, or a mask of booleans or of 0 and 1. A mask has a value for each of
                `self.ids`, or for each record of the source.

        Returns:
            Those samples.

        Raises:
            SettingsError: An id is unknown or repeated, or a mask has another length.
        """
        given = np.asarray(ids if hasattr(ids, "__array__") else list(ids))
        if given.ndim != 1 or (given.size and given.dtype.kind not in "biuf"):
            raise SettingsError(f"select needs a flat list of ids or booleans, not {given!r:.80}.")
        chosen = np.unique(given)
        repeats = len(chosen) < len(given)
        # Ids do not repeat, so only [0, 1] and [1, 0] could be both, and those are ids.
        if given.dtype.kind == "b" or (repeats and np.isin(chosen, (0, 1)).all()):
            return replace(self, ids=Ids(self._masked(given.astype(np.bool_))))
        if (given != np.floor(given)).any():
            raise SettingsError(f"Sample ids are whole numbers, unlike some of {given!r:.80}.")
        if repeats:
            raise SettingsError(
                f"select got {len(given):,} ids, of which only {len(chosen):,} differ. Give each "
                "once, as in select(set(ids)). To repeat samples, use vlmpack.mix with repeats."
            )
        chosen = chosen.astype(np.int64)
        for absent in np.setdiff1d(chosen, self.ids.array, assume_unique=True)[:1]:
            self._usable(int(absent))
        return replace(self, ids=Ids(chosen))

    def filter(self, function: Callable[[SampleView], object]) -> Dataset:
        """Take a subset by a test.

            short = data.filter(lambda sample: sample.tokens < 900 and sample["level"] != "hard")

        Args:
            function: Gets each sample. What was measured costs nothing to ask for: `id`, `source`,
                `tokens`, `label_tokens`, `images`, `image_tokens`, `image_sizes`, `video_sizes`,
                `audio_sizes` and `is_pair`. The record is read for `sample["name"]`,
                `sample.get("name")` and `sample.conversation`.

        Returns:
            The samples for which it is true.
        """
        views = (SampleView(self.index, i, self.source_of(i)) for i in self.ids.array.tolist())
        kept = np.fromiter((bool(function(view)) for view in views), np.bool_, len(self))
        return replace(self, ids=Ids(self.ids.array[kept]))

    def deduplicate(self, *, near_images: bool = False) -> Dataset:
        """Leave out repeats.

        Args:
            near_images: Count a resized or recompressed copy as the same image. Two images are near
                if their 256-bit perceptual hashes differ in at most 15 bits. Crops and mirror
                images are not found, and two diagrams that differ only in a small label may count
                as one.

        Returns:
            The first of each set of samples with the same text and media.
        """
        ids = first_of_each(self.index, self.ids.array, near_images=near_images)
        return replace(self, ids=Ids(ids))

    def source_of(self, sample_id: int) -> str:
        """Find which source of a mixture a sample came from.

        Args:
            sample_id: One of `ids`.

        Returns:
            The source's name.
        """
        return self.sources[bisect_right(self.sources, sample_id, key=itemgetter(1)) - 1][0]

    def _masked(self, mask: NDArray[np.bool_]) -> NDArray[np.int64]:
        ids = self.ids.array
        if len(mask) not in (len(ids), len(self.index)):
            raise SettingsError(
                f"The mask has {len(mask):,} values. Give one for each of the {len(ids):,} "
                f"samples, or for each of the source's {len(self.index):,} ids."
            )
        return ids[mask if len(mask) == len(ids) else mask[ids]]

    def sizes(self, ids: NDArray[np.integer[Any]] | None = None) -> Sizes:
        """What planning needs to know of these ids, or of all usable ones."""
        index = self.index
        names, starts = zip(*self.sources, strict=True)
        source = None
        if len(names) > 1:
            source = np.repeat(
                np.arange(len(names), dtype=np.int32), np.diff([*starts, len(index)])
            )
        sizes = Sizes(
            tokens=index.tokens,
            images=index.images,
            image_tokens=index.image_tokens,
            overrun=index.overrun,
            source=source,
            source_names=names if source is not None else (),
        )
        if ids is None and len(self) == len(index):
            return sizes  # still mapped from the cache, and so shared between ranks
        return sizes.take(self.ids.array if ids is None else ids)

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        """Digests that are equal wherever the same data was loaded with the same processor."""
        ids, index = self.ids.array, self.index
        found = {
            "data": _digest_of(index.hash, index.tokens > 0),
            "split": _digest_of(ids.astype(np.int64, copy=False)),
            "sizes": _digest_of(index.tokens, index.images, index.label_tokens),
            "mixture": digest(self.proportions and asdict(self.proportions)),
        }
        if index.label_weight.any():
            found["loss weights"] = _digest_of(index.label_weight)
        return found | family_fingerprint(self.family)

    def _known(self, sample_id: int) -> int:
        if not 0 <= sample_id < len(self.index):
            raise SettingsError(
                f"There is no sample {sample_id}: ids run from 0 to {len(self.index) - 1}."
            )
        return int(sample_id)

    def _usable(self, sample_id: int) -> int:
        if self._known(sample_id) in self.ids:
            return int(sample_id)
        for note in self.index.notes():
            if note.id == sample_id and not self.index.tokens[sample_id]:
                raise BadRecordError(note.cause, note.detail, note.place)
        raise SettingsError(
            f"Sample {sample_id} is not in this split or selection. Choose one from its .ids."
        )

    def __repr__(self) -> str:
        ids, index = self.ids.array, self.index
        tokens, labels, images = (
            int(column[ids].sum(dtype=np.int64))
            for column in (index.tokens, index.label_tokens, index.images)
        )
        names = shorten(printable(", ".join(name for name, _ in self.sources)), 200)
        return (
            f"Dataset({names}: {len(self):,} samples, "
            f"{tokens:,} tokens of which {labels:,} trained on, {images:,} images or tiles, "
            f"{int((index.tokens == 0).sum()):,} bad records, {self.family.name})"
        )


def _digest_of(*arrays: NDArray[Any]) -> str:
    state = xxhash.xxh3_128()
    for array in arrays:
        state.update(np.ascontiguousarray(array).data)
    return state.hexdigest()
