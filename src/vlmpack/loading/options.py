"""The options of `Loader` and `stream` that are not those of a plan."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from vlmpack.data.options import MAX_SKIPPED_FRACTION, OnError, OverlongOptions
from vlmpack.errors import SettingsError
from vlmpack.models.options import Logits, PixelMode
from vlmpack.options import Count, CountOrZero, Options, Share, Texts, option
from vlmpack.planning.settings import PlanSettings, Size, SizeOrZero
from vlmpack.sample import AUDIO, IMAGE, VIDEO

if TYPE_CHECKING:
    import numpy as np
    from PIL import Image

    from vlmpack.data.bad_records import BadRecordPolicy

    Transform = Callable[[Image.Image, np.random.Generator], Image.Image]
else:
    Transform = Callable

LossReduction = Literal["token", "sample", "square"]


class LoadOptions(Options):
    """Batches

    How rows become tensors. None of this changes which samples a batch holds.
    """

    num_workers: CountOrZero = option(2, "The threads that decode. 0 decodes in the loop.")
    prefetch: Count | None = option(None, "The batches held ahead.", unset="twice the workers")
    on_error: OnError = option(
        "raise", "For an image that proves unreadable: stop with its name, or skip its sample."
    )
    max_bad_fraction: Share = option(
        MAX_SKIPPED_FRACTION,
        "Stop if more than this share is skipped as unreadable.",
        unset="0.5, or 0.01 in a stream that is given no `on_error`",
    )
    padding: Literal["max_tokens", "longest", "none"] | None = option(
        None,
        "Pad to the batch's longest row, or to `max_tokens` for one fixed shape, as "
        "`torch.compile` prefers. `none` joins the rows into one.",
        unset="`longest`, or `max_tokens` for `pad-max`",
    )
    varlen: bool | None = option(
        None, "Add FlashAttention's boundaries.", unset="on for several packed rows"
    )
    pixels: PixelMode = option("fast", "`exact` calls the processor's own image code.")
    uint8: bool | None = option(
        None,
        "Keep pixels as bytes, a quarter of the size. `batch.to(device)` normalises them.",
        unset="on with a model or in a trainer",
    )
    pin_memory: bool | None = option(
        None, "Let `batch.to(device)` overlap the previous step.", unset="on with CUDA"
    )
    transform: Transform | None = option(
        None,
        "`transform(image, generator)` returns a PIL image that takes the same tokens. The NumPy "
        "generator is seeded by the seed, epoch and sample.",
    )
    check_ranks: bool = option(True, "Stop if the ranks differ in their data or settings.")
    logits: Logits = option("all", "`labels` runs the output layer only where there is loss.")
    pad_to_multiple_of: Count | None = option(
        None,
        "Round a batch's length up, so that a GPU meets few shapes. `max_tokens` must be a "
        "multiple of it.",
    )
    loss_reduction: LossReduction = option(
        "token",
        "In a sample of n labels, each weighs 1 (`token`), 1/n (`sample`) or 1/sqrt(n) (`square`).",
    )
    vision_cache: bool | None = option(
        None,
        "Keep a frozen tower's output on disk, so that each image is decoded and run only once. It "
        "is never used while that output could change, and needs the model.",
        unset="on where it pays, but not in a stream",
    )
    keep_columns: Texts = option((), "The records' columns to put in `batch.columns`.")

    def packs(self, settings: PlanSettings) -> bool:
        return settings.is_packed or self.padding == "none"

    @property
    def policy(self) -> "BadRecordPolicy":
        from vlmpack.data.bad_records import BadRecordPolicy

        return BadRecordPolicy(on_error=self.on_error, max_bad_fraction=self.max_bad_fraction)

    @property
    def depth(self) -> int:
        return self.prefetch or 2 * self.num_workers


class DummyOptions(Options):
    """Ranks"""

    dummy_image: bool = option(
        True, "Add a loss-free image, video or clip to a batch with none, so that no rank hangs."
    )
    dummy_video: bool | None = option(
        None, "Whether a stream adds a dummy video too.", unset="if its first records have video"
    )
    dummy_audio: bool | None = option(
        None, "Whether a stream adds a dummy clip too.", unset="if its first records have audio"
    )

    @property
    def dummy_choices(self) -> dict[str, bool | None]:
        """By the kind of media. A stream cannot rule images out, so it always has their dummy."""
        return {IMAGE: True, VIDEO: self.dummy_video, AUDIO: self.dummy_audio}


class ScheduleOptions(DummyOptions):
    """Planning an epoch"""

    overlong: Literal["skip"] | None = option(
        None,
        "Leave out samples over `max_tokens`, and list them. `load` can shorten them instead.",
        unset="stop",
    )
    shard_window: SizeOrZero | None = option(
        None,
        "Plan this many shards at a time, for remote or very large data. 0 plans all at once.",
        unset="by the data's size and place",
    )
    ranks_per_node: Size | None = option(
        None, "The data-parallel ranks that share a disk.", unset="from torchrun, else 1"
    )


class StreamOptions(OverlongOptions, DummyOptions):
    """Streaming"""

    window: Size = option(2048, "The samples that one rank packs at a time.")
    check_order: bool = option(
        True, "Compare a few records between ranks, to catch sources in different orders."
    )


class SplitOptions(Options):
    """A stream's split"""

    eval_fraction: float | None = option(None, "The share that is held out.", unset="no split")
    side: Literal["train", "eval"] = option("train", "The side of the split to give.")
    split_seed: int = option(0, "The split follows from this, and not from `seed`.")
    split_by: Literal["prompt", "record"] | None = option(
        None,
        "What decides the side of a record with no image.",
        unset="the record, but stop if one prompt is seen on both sides",
    )
    unique_images: bool = option(
        False, "No image is in two records, so a record's images may take one side together."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eval_fraction is None and self.side == "eval":
            raise SettingsError('side="eval" needs eval_fraction, as given to the train side.')
