"""The options of `vlmpack.load` itself: bad records, long samples, and who measures."""

from typing import Literal

from vlmpack.errors import SettingsError
from vlmpack.options import Count, CountOrZero, Options, Share, option

OnError = Literal["skip", "raise"]
MAX_BAD_FRACTION = 0.01
MAX_SKIPPED_FRACTION = 0.5  # for a user who asks that bad records be skipped


class BadRecordOptions(Options):
    """Bad records"""

    on_error: OnError = option("skip", "Leave out a bad record and list it, or stop at the first.")
    max_bad_fraction: Share = option(
        MAX_BAD_FRACTION,
        "Stop if more than this share of a source is bad. What you filter out does not count.",
        unset="0.01, or 0.5 if you pass `on_error`",
    )


class OverlongOptions(Options):
    """Long samples"""

    overlong: Literal["cut", "divide", "fewer_frames", "skip"] | None = option(
        None,
        "Shorten what is over `max_tokens` or `max_images`: keep its start, keep all of its "
        "pieces, or take fewer frames of its videos. `skip` has the loader leave it out.",
        unset="stop",
    )


class MeasureOptions(OverlongOptions, BadRecordOptions):
    """Measuring"""

    max_tokens: Count | None = option(None, "The length that `overlong` shortens to.")
    max_images: CountOrZero | None = option(None, "The images that `overlong` shortens to.")
    dummy_room: bool = option(
        True, "Have the pieces that `overlong` makes of text leave room for the dummy image."
    )
    num_workers: CountOrZero | None = option(
        None, "The processes that share the measuring.", unset="by the data's size, up to 16"
    )
    ray_address: str | None = option(None, "Measure on the Ray cluster at this address.")
    check_images: bool = option(
        True, "Look whether images, or what a layout function gives, differ from the cache."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.overlong is None and (self.max_tokens, self.max_images) != (None, None):
            raise SettingsError(
                'load uses max_tokens and max_images only with overlong="cut", "divide" or '
                '"fewer_frames". The budgets of a row belong to the Loader.'
            )
