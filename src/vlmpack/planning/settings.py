"""The options of a plan, and the settings that a planner works with."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from vlmpack.errors import SettingsError
from vlmpack.options import REQUIRED, Options, option, sort_options
from vlmpack.sample import IMAGE

LARGEST = 2**31 - 1
_LARGEST_STEP = 1 << 16  # packing a step takes time in the square of its samples
_FEWEST_TILES = 4  # that a short row may hold by default
MOST_IN_GROUP = 16  # by default, so that a step is not all about one image
STRATEGIES = ("pad", "pad-max", "greedy", "ffd", "balanced", "optimal")
UNPACKED = ("pad", "pad-max")
# Its "row" is a batch of samples of like length, which the loader pads to the longest of them.
BY_LENGTH = "by-length"

# Planners count in 32 bits.
Size = Annotated[int, Field(ge=1, le=LARGEST)]
SizeOrZero = Annotated[int, Field(ge=0, le=LARGEST)]
_Weight = Annotated[int, Field(ge=0)] | Annotated[float, Field(ge=0, allow_inf_nan=False)]


class CostWeights(Options):
    """The shares of an average row's compute time, for balancing ranks. Only ratios matter.

    Attributes:
        tokens: The share that grows with the row's tokens.
        attention: The share that grows with the sum of its samples' squared lengths.
        images: The share that grows with its media.
    """

    tokens: _Weight = option(1.0, "The share that grows with a row's tokens.")
    attention: _Weight = option(0.25, "The share that grows with its squared sample lengths.")
    images: _Weight = option(1.0, "The share that grows with its image tokens, or else its images.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not any(vars(self).values()):
            raise SettingsError("every cost weight is 0: raise one, or pass balance=False")


class Dummies(NamedTuple):
    """A family's values for `dummy_tokens`, `dummy_kinds` and `reserved_tokens`."""

    tokens: int = 0
    kinds: tuple[str, ...] = (IMAGE,)
    reserved: int | None = None

    @property
    def room(self) -> int:
        """The most tokens that dummies add to a row."""
        return self.tokens + (self.reserved or 0)


def _strategy(name: str) -> str:
    if name not in (known := (*STRATEGIES, BY_LENGTH)):
        raise SettingsError(f"there is no strategy {name!r}: choose from {', '.join(known)}")
    return name


def _weights(given: object) -> object:
    if isinstance(given, Mapping):
        return CostWeights(**sort_options(given, CostWeights)[0])
    return given


class Budgets(Options):
    """Budgets"""

    max_tokens: Size = option(REQUIRED, "The tokens in a row.", saved_as="max_tokens")
    max_images: SizeOrZero | None = option(
        None, "The images in a row, or tiles where the model tiles.", saved_as="max_images"
    )
    max_image_tokens: SizeOrZero | None = option(
        None, "The image tokens in a row.", saved_as="max_image_tokens"
    )
    own_rows: bool = option(
        True,
        "Give a row of its own to a sample that is over a budget of images, or leaves no room for "
        "a dummy image. Otherwise it is like one over `max_tokens`.",
    )
    max_sample_tokens: Size | None = option(
        None, "Leave out longer samples.", saved_as="max_sample_tokens"
    )
    max_sample_images: SizeOrZero | None = option(
        None, "Leave out samples with more images.", saved_as="max_sample_images"
    )
    share_prefix: bool | Size | None = option(
        None,
        "Compute what samples begin with, such as an image, once for a group of them. A number is "
        "the most samples in a group.",
        unset="off",
        saved_as="share_prefix",
    )
    share_media: bool | None = option(
        None,
        "Put samples that show the same image in one row, even if the text before it differs. The "
        "tower then runs once for it, if the loader has the model.",
        unset="off",
        saved_as="share_media",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.share_prefix is not True and self.share_prefix in (False, 1):
            self._set("share_prefix", None)
        self._set("share_media", self.share_media or None)


class StepOptions(Options):
    """Steps and order"""

    batch_size: Size = option(1, "The rows in a forward pass on one rank.")
    grad_accum: Size = option(
        1, "The forward passes in an optimizer step. With `samples_per_step`, the fewest."
    )
    samples_per_step: Annotated[int, Field(ge=1, le=_LARGEST_STEP)] | None = option(
        None,
        "The samples in an optimizer step, over all ranks. A step takes the passes that it needs.",
        unset="as many as its rows hold",
    )
    max_group_share: Annotated[float, Field(gt=0, le=1)] = option(
        0.25, "The share of `samples_per_step` that may be chosen together for a common prefix."
    )
    strategy: Annotated[str, AfterValidator(_strategy)] = option(
        "optimal",
        f"How rows are filled: {', '.join(STRATEGIES)} or {BY_LENGTH}.",
        saved_as="strategy",
    )
    seed: int = option(0, "The order follows from this and the epoch.", saved_as="seed")
    balance: bool = option(True, "Give the ranks of a step equal work.", saved_as="balance")
    shuffle: bool = option(True, "Shuffle the samples.", saved_as="shuffle")
    cost_weights: Annotated[CostWeights, BeforeValidator(_weights)] = option(
        CostWeights(),
        "The weights of `tokens`, `attention` and `images` in a row's cost, for `balance`.",
        unset="1, 0.25 and 1",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.strategy == BY_LENGTH and self.batch_size > 1:
            raise SettingsError(
                "the strategy 'by-length' puts as many samples in a batch as max_tokens allows: "
                "set the batch size to 1, and raise max_tokens for larger batches"
            )


class PlanOptions(StepOptions, Budgets):
    """What the user chooses of a plan."""


class PlanSettings(PlanOptions):
    """The options of a plan, and beside them what a loader derives from its job and its model.

    The loader gives a batch a dummy for each of the `dummy_kinds` of media that it lacks. A row
    with no media keeps `dummy_tokens` free for the smallest of them, and every row keeps
    `reserved_tokens` free for the others.
    """

    world_size: Size = option(1, "The data-parallel ranks.")
    dummy_tokens: SizeOrZero = option(0, "The dummy's tokens.", saved_as="dummy_tokens")
    dummy_kinds: tuple[str, ...] = option((IMAGE,), "The kinds of media that have a dummy.")
    reserved_tokens: SizeOrZero | None = option(
        None, "The tokens of all other dummies.", saved_as="reserved_tokens"
    )
    pads_tiles: bool = option(False, "The encoder spends as much on any tile, whatever its tokens.")
    fixed_rope_length: Size | None = option(
        None, "A longer sample changes its whole batch's rotary frequencies, so it gets its own."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.grouped_by and not self.is_packed:
            raise SettingsError(
                f"{self.grouped_by} puts several samples in a row, and the strategy "
                f"{self.strategy!r} allows only one: leave out one of the two"
            )
        if self.rows_per_step > LARGEST:
            raise SettingsError(
                f"a step of {self.rows_per_step:,} rows is too large: "
                "lower world_size, grad_accum or batch_size"
            )

    def with_dummies(self, dummies: Dummies) -> "PlanSettings":
        tokens, kinds, reserved = dummies
        return replace(self, dummy_tokens=tokens, dummy_kinds=kinds, reserved_tokens=reserved)

    def with_padded_tiles(self, tokens: int | None) -> "PlanSettings":
        """For an encoder that pads its tiles: unless told, a row has one for every `tokens`."""
        if not tokens:
            return self
        if (most := self.max_images) is None:
            most = max(self.max_tokens // tokens, _FEWEST_TILES)
        return replace(self, max_images=most, pads_tiles=True)

    def with_fixed_rope(self, limit: int | None, longest: int) -> "PlanSettings":
        """Where a sample may be over `limit`, every batch is one row, and a step keeps its rows."""
        if limit is None or longest <= limit:
            return replace(self, fixed_rope_length=None)
        passes = self.grad_accum if self.samples_per_step else self.rows_per_rank
        return replace(self, fixed_rope_length=limit, batch_size=1, grad_accum=passes)

    @property
    def grouped_by(self) -> str | None:
        """The option by which samples are packed in groups, if any."""
        return "share_prefix" if self.share_prefix else "share_media" if self.share_media else None

    @property
    def most_in_group(self) -> int:
        return LARGEST if self.share_prefix is True else self.share_prefix or MOST_IN_GROUP

    @property
    def group_cap(self) -> int:
        """The most samples that are chosen for a step together, or 0 if that does not apply."""
        if not (self.samples_per_step and self.grouped_by):
            return 0
        cap = max(int(round(self.samples_per_step * self.max_group_share, 6)), 1)
        return min(cap, self.most_in_group)

    @property
    def row_tokens(self) -> int:
        """The tokens of a row that samples may fill."""
        return self.max_tokens - (self.reserved_tokens or 0)

    def for_groups(self) -> "PlanSettings":
        """The settings for packing the groups that were made of samples within all limits."""
        if not self.grouped_by:
            return self
        alone = replace(self, share_prefix=None, share_media=None)
        return replace(alone, max_sample_tokens=None, max_sample_images=None)

    @property
    def is_packed(self) -> bool:
        """Whether the model gets several samples in one sequence."""
        return self.strategy not in (*UNPACKED, BY_LENGTH)

    @property
    def balances_steps(self) -> bool:
        """Whether rows of like cost are brought into one step."""
        return self.shuffle and self.balance and self.strategy not in UNPACKED

    @property
    def rows_per_rank(self) -> int:
        """Rows that one rank gets in a step."""
        return self.grad_accum * self.batch_size

    @property
    def rows_per_step(self) -> int:
        """Rows in a step, over all ranks."""
        return self.world_size * self.rows_per_rank


def whole_number(name: str, value: object, least: int) -> int:
    """`value` as a plain int, which is `least` or more and fits 32 bits."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise SettingsError(f"{name} must be a whole number, not {value!r}")
    if not least <= int(value) <= LARGEST:
        raise SettingsError(f"{name} must be from {least} to {LARGEST:,}, not {value}")
    return int(value)
