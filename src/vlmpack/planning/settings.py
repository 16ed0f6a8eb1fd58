"""The settings of a plan, and their validation."""

import math
import numbers
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from vlmpack.errors import SettingsError
from vlmpack.planning.sizes import LARGEST

STRATEGIES = ("pad", "pad-max", "greedy", "ffd", "balanced", "optimal")
UNPACKED = ("pad", "pad-max")
# Its "row" is a batch of samples of like length, which the loader pads to the longest of them.
BY_LENGTH = "by-length"

_LEAST = {
    "max_tokens": 1,
    "batch_size": 1,
    "grad_accum": 1,
    "world_size": 1,
    "dummy_tokens": 0,
}
_LEAST_IF_SET = {
    "max_images": 0,
    "max_image_tokens": 0,
    "max_sample_tokens": 1,
    "max_sample_images": 0,
    "reserved_tokens": 0,
}


@dataclass(frozen=True, kw_only=True)
class CostWeights:
    """The shares of an average row's compute time, for balancing ranks. Only ratios matter.

    `attention` scales with the sum of squared sample lengths. `images` scales with image tokens
    where they are known, else with the number of images.
    """

    tokens: float = 1.0
    attention: float = 0.25
    images: float = 1.0

    def __post_init__(self) -> None:
        for name, weight in vars(self).items():
            if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
                raise SettingsError(f"the cost weight {name} must be 0 or more, not {weight!r}")
        if not any(vars(self).values()):
            raise SettingsError("every cost weight is 0: raise one, or pass balance=False")


class Dummies(NamedTuple):
    """A family's values for `dummy_tokens`, `dummy_video` and `reserved_tokens`."""

    tokens: int = 0
    video: bool | None = None
    reserved: int | None = None

    @property
    def room(self) -> int:
        """The most tokens that dummies add to a row."""
        return self.tokens + (self.reserved or 0)


@dataclass(frozen=True, kw_only=True)
class PlanSettings:
    """Budgets, the shape of a step, and how rows are made and ordered.

    A row with no image may fill only `max_tokens - dummy_tokens`, which leaves room for the
    dummy image that the loader adds to it. `share_prefix` is True, or the most samples in a group.

    With `dummy_video`, the dummy is a video. If every row also keeps `reserved_tokens` free, there
    is one of each, for models that run their vision tower once for images and once for videos.
    """

    max_tokens: int
    max_images: int | None = None
    max_image_tokens: int | None = None
    max_sample_tokens: int | None = None
    max_sample_images: int | None = None
    batch_size: int = 1
    grad_accum: int = 1
    world_size: int = 1
    strategy: str = "optimal"
    seed: int = 0
    balance: bool = True
    shuffle: bool = True
    cost_weights: CostWeights = field(default_factory=CostWeights)
    dummy_tokens: int = 0
    share_prefix: bool | int | None = None
    dummy_video: bool | None = None
    reserved_tokens: int | None = None

    def __post_init__(self) -> None:
        for name, least in (_LEAST | _LEAST_IF_SET).items():
            if name in _LEAST or getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        object.__setattr__(self, "seed", whole_number("seed", self.seed))
        if self.strategy not in (known := (*STRATEGIES, BY_LENGTH)):
            raise SettingsError(
                f"there is no strategy {self.strategy!r}: choose from {', '.join(known)}"
            )
        if self.strategy == BY_LENGTH and self.batch_size > 1:
            raise SettingsError(
                "the strategy 'by-length' puts as many samples in a batch as max_tokens allows: "
                "set the batch size to 1, and raise max_tokens for larger batches"
            )
        self._check_sharing()
        if not isinstance(self.cost_weights, CostWeights):
            raise SettingsError(
                "cost_weights must be CostWeights(tokens=..., attention=..., images=...), "
                f"not {self.cost_weights!r}"
            )
        if self.rows_per_step > LARGEST:
            raise SettingsError(
                f"a step of {self.rows_per_step:,} rows is too large: "
                "lower world_size, grad_accum or batch_size"
            )

    def _check_sharing(self) -> None:
        most = self.share_prefix
        if most is not None and most is not True:
            most = 1 if most is False else whole_number("share_prefix", most, 1)
            object.__setattr__(self, "share_prefix", most if most > 1 else None)
        if self.share_prefix and not self.is_packed:
            raise SettingsError(
                f"share_prefix puts several samples in a row, and the strategy {self.strategy!r} "
                "allows only one: leave out one of the two"
            )

    def with_dummies(self, dummies: Dummies) -> "PlanSettings":
        tokens, video, reserved = dummies
        return replace(self, dummy_tokens=tokens, dummy_video=video, reserved_tokens=reserved)

    @property
    def row_tokens(self) -> int:
        """The tokens of a row that samples may fill."""
        return self.max_tokens - (self.reserved_tokens or 0)

    def for_groups(self) -> "PlanSettings":
        """The settings for packing the groups that were made of samples within all limits."""
        if not self.share_prefix:
            return self
        return replace(self, share_prefix=None, max_sample_tokens=None, max_sample_images=None)

    @property
    def is_packed(self) -> bool:
        """Whether the model gets several samples in one sequence."""
        return self.strategy not in (*UNPACKED, BY_LENGTH)

    @property
    def rows_per_rank(self) -> int:
        """Rows that one rank gets in a step."""
        return self.grad_accum * self.batch_size

    @property
    def rows_per_step(self) -> int:
        """Rows in a step, over all ranks."""
        return self.world_size * self.rows_per_rank


def whole_number(name: str, value: object, least: int | None = None) -> int:
    """`value` as a plain int; with `least`, a count that fits 32 bits."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise SettingsError(f"{name} must be a whole number, not {value!r}")
    if least is not None and not least <= int(value) <= LARGEST:
        raise SettingsError(f"{name} must be from {least} to {LARGEST:,}, not {value}")
    return int(value)
