"""Turn the rows of a plan into a Batch: fetch, transform, collate."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlmpack.batch import Batch
from vlmpack.data.reading import Decoded
from vlmpack.errors import BadRecordError, SettingsError, VlmpackWarning
from vlmpack.loading.helper.wire import at_home
from vlmpack.loading.options import LoadOptions, Transform
from vlmpack.loading.state import P
from vlmpack.loading.stats import Meter
from vlmpack.loading.step_totals import POWERS, StepTotals
from vlmpack.models import CollateOptions, Family
from vlmpack.models.collator import Collator
from vlmpack.models.encoding.encoded import Item
from vlmpack.models.towers.collation import MediaLookup, PartsCollator, Wanted
from vlmpack.planning import PlanSettings
from vlmpack.planning.settings import BY_LENGTH
from vlmpack.sample import IMAGE, VIDEO
from vlmpack.skipped import Skipped

Fetch = Callable[[int, Decoded], Callable[[], Item]]  # reads a sample, and returns what decodes it


@dataclass(frozen=True, kw_only=True)
class BatchJob(Generic[P]):
    """One batch to make: `rows` of groups of ids, and the `position` once it is handed out."""

    rows: Sequence[Sequence[Sequence[int]]]
    fetch: Fetch
    source_of: Callable[[int], str]
    record_of: Callable[[int], Mapping[str, Any]]
    step: int
    ends_step: bool
    totals: StepTotals
    position: P
    is_last: bool
    with_media: int  # how many of the samples have something to decode
    towers: Mapping[str, Wanted] = field(default_factory=dict)  # by kind of media


def collate_options(
    family: Family, settings: PlanSettings, options: LoadOptions
) -> tuple[CollateOptions, int | None]:
    """How to collate the rows of such a plan, and any fixed length to pad them to."""
    multiple = options.pad_to_multiple_of or 1
    if over := settings.max_tokens % multiple:
        raise SettingsError(
            f"Padding to a multiple of {multiple} could take a row over max_tokens="
            f"{settings.max_tokens}. Set max_tokens to a multiple too, such as "
            f"{settings.max_tokens - over + multiple}."
        )
    if settings.strategy == BY_LENGTH and (
        multiple > 1 or options.padding not in (None, "longest")
    ):
        raise SettingsError(
            "The strategy 'by-length' pads a batch to its longest sample, and max_tokens "
            "counts on that. Leave out padding and pad_to_multiple_of."
        )
    if is_packed := options.packs(settings):
        family.needs.check_packing()
    if settings.share_prefix:
        family.check_sharing()
    padding = options.padding or ("max_tokens" if settings.strategy == "pad-max" else "longest")
    length = settings.max_tokens if padding == "max_tokens" else None
    # FlashAttention reads boundaries from positions only where a batch has a single row.
    shares_rows = settings.batch_size > 1 and settings.is_packed
    collate = CollateOptions(
        pixels=options.pixels,
        uint8=bool(options.uint8),
        pin_memory=options.pin_memory is not False,  # where there is a GPU
        padding_free=padding == "none",
        varlen=shares_rows if options.varlen is None else options.varlen,
        dummy_image=settings.dummy_tokens > 0,
        dummy_kinds=settings.dummy_kinds,
        logits=options.logits,
        pad_to_multiple_of=multiple,
        unpacked=not is_packed,
    )
    return collate, length


class Assembler:
    """Makes batches. Safe to call from several threads."""

    def __init__(self, family: Family, settings: PlanSettings, options: LoadOptions) -> None:
        collate, self._length = collate_options(family, settings, options)
        self._by_length = settings.strategy == BY_LENGTH
        self._encoder = family.encoder
        self._options = options
        self._seed = settings.seed % 2**64
        self._collator = PartsCollator(family, collate)
        self.finish = self._collator.finish  # for a batch whose job has `towers`
        self._world_size = settings.world_size
        # Compile or load the pixel kernels now, so that the first batch doesn't wait for them.
        warm_up = CollateOptions(pixels=options.pixels, uint8=collate.uint8, dummy_image=True)
        Collator(family, warm_up).collate([[]])

    def batch(self, job: BatchJob[P], meter: Meter, *, transforms: bool = True) -> Batch:
        """Memory is pinned for this thread's current GPU."""
        epoch = job.position.epoch
        skipped: list[Skipped] = []
        lookup = MediaLookup(self._collator, job.towers)
        with meter.stage("read and decode"):
            loaded = [self._fetch_row(row, job.fetch, lookup, skipped) for row in job.rows]
        if transforms and (transform := self._options.transform) is not None:
            with meter.stage("transform"):
                loaded = [
                    [
                        (ids, at_home(self._transformed, item, transform, epoch, min(ids)))
                        for ids, item in row
                    ]
                    for row in loaded
                ]
        if self._by_length:
            loaded = [[sample] for row in loaded for sample in row] or [[]]
        with meter.stage("resize and collate"):
            batch = self._collator.batch(
                loaded,
                lookup=lookup,
                length=self._length,
                world_size=self._world_size,
                skipped=tuple(skipped),
                epoch=epoch,
                step=job.step,
                index=job.position.batches - 1,
                ends_step=job.ends_step,
                ends_epoch=job.is_last,
                num_label_tokens=job.totals.label_tokens,
                num_samples=job.totals.samples,
                total_weight=job.totals.weight if job.totals.weighted_samples else None,
            )
        sources = [list(map(job.source_of, row)) for row in batch.sample_ids]
        return replace(batch, sources=sources, columns=self._columns(batch, job))

    def _columns(self, batch: Batch, job: BatchJob[P]) -> dict[str, list[list[Any]]]:
        if not (names := self._options.keep_columns):
            return {}
        rows = [list(map(job.record_of, row)) for row in batch.sample_ids]
        for name in names:
            if any(rows) and not any(name in record for row in rows for record in row):
                message = f"No record of a batch has the column {name!r}, so its values are None."
                warnings.warn(message, VlmpackWarning, stacklevel=1)
        return {name: [[record.get(name) for record in row] for row in rows] for name in names}

    def _fetch_row(
        self,
        row: Sequence[Sequence[int]],
        fetch: Fetch,
        lookup: MediaLookup,
        skipped: list[Skipped],
    ) -> list[tuple[list[int], Item]]:
        """Reading many records in a run is quicker than decoding after each.

        A run has one sample of each group, as the next ones reuse the images that it decoded.
        """
        loaded: list[list[tuple[int, Item]]] = [[] for _ in row]
        decoded = [Decoded(lookup if lookup.wanted else None) for _ in row]
        for run in zip_longest(*row):
            read = {}
            for group, sample_id in enumerate(run):
                try:
                    if sample_id is not None:
                        read[group] = fetch(sample_id, decoded[group])
                except BadRecordError as error:
                    skipped.append(self._options.policy.skip(sample_id, error))
            for group, decode in read.items():
                try:
                    loaded[group].append((run[group], self._reduced(decode())))
                except BadRecordError as error:
                    skipped.append(self._options.policy.skip(run[group], error))
        return [tree for group in loaded for tree in self._encoder.join(group)]

    def _reduced(self, item: Item) -> Item:
        if not (power := POWERS[self._options.loss_reduction]):
            return item
        weights = item.encoded.weights / np.float32(item.encoded.label_tokens**power)
        return replace(item, encoded=replace(item.encoded, weights=weights))

    def _transformed(self, item: Item, transform: Transform, epoch: int, sample_id: int) -> Item:
        generator = np.random.default_rng([self._seed, epoch, sample_id])

        def changed_image(pixels: NDArray[np.uint8], draw: Any) -> NDArray[np.uint8]:
            after = transform(Image.fromarray(pixels), draw)
            if not isinstance(after, Image.Image):
                raise SettingsError(
                    f"transform returned {type(after).__name__} for an image in sample "
                    f"{sample_id}. Return a PIL image."
                )
            return np.array(after.convert("RGB"))

        def changed_clip(frames: NDArray[np.uint8]) -> NDArray[np.uint8]:
            seed = generator.integers(2**63)  # every frame gets the same draws
            found = [changed_image(frame, np.random.default_rng(seed)) for frame in frames]
            if any(frame.shape != frames.shape[1:] for frame in found):
                raise SettingsError(
                    f"transform changed the size of a video's frames in sample {sample_id}. They "
                    "are at the model's size already: return them at that size."
                )
            return np.stack(found)

        changes: dict[str, Any] = {
            IMAGE: partial(changed_image, draw=generator),
            VIDEO: changed_clip,
        }
        images = [changes.get(part.layout.kind, np.asarray)(part.pixels) for part in item.media]
        if (changed := self._encoder.with_pixels(item, images)) is None:
            stills = [each for each in images if each.ndim == 3]
            was, now = ([each.shape[1::-1] for each in own] for own in (item.images, stills))
            raise SettingsError(
                f"transform returned the sizes {now} for {was} in sample {sample_id}, which take "
                "other tokens or tiles. The plan depends on those: return images of the same size, "
                "or of one that the processor resizes alike."
            )
        return changed
