"""Which samples an epoch of a mixture holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from vlmpack.errors import SettingsError
from vlmpack.planning.shuffle import permutation

_ROTATION = 0x726F74  # keeps this use of the seed apart from the others
_MOST_DRAWS = 500_000_000  # their ids alone take 4 GB
_MOST_DRAWS_FROM_FEW = 10_000_000  # or a hundred passes, if that is more


@dataclass(frozen=True, kw_only=True)
class Proportions:
    """How much of each source an epoch holds.

    By "samples" or "tokens", `amounts` are shares of an epoch as large as all sources together. By
    "repeats" they are the passes over each source, and may be fractions.
    """

    names: tuple[str, ...]
    amounts: tuple[float, ...]
    by: Literal["samples", "tokens", "repeats"]

    def __post_init__(self) -> None:
        if self.by not in ("samples", "tokens", "repeats"):
            raise SettingsError(f'by must be "samples" or "tokens", not {self.by!r}.')
        what = "repeat count" if self.by == "repeats" else "weight"
        if len(self.amounts) != len(self.names):
            raise SettingsError(
                f"Give one {what} for each of the {len(self.names)} sources, "
                f"not {len(self.amounts)}."
            )
        for name, amount in zip(self.names, self.amounts, strict=True):
            if not isinstance(amount, int | float) or not 0 < amount < math.inf:
                raise SettingsError(
                    f"The {what} of source {name!r} must be a number above 0, not {amount!r}. "
                    "To leave a source out, remove it."
                )

    def quotas(self, samples: Sequence[int], tokens: Sequence[int]) -> list[int]:
        """The samples to take from each source in an epoch, given what each one has."""
        amounts = [Fraction(amount) for amount in self.amounts]
        if self.by != "repeats":
            for name, count in zip(self.names, samples, strict=True):
                if not count:
                    raise SettingsError(
                        f"Source {name!r} has a weight but no usable sample within the budgets. "
                        "Raise the budgets, or remove the source."
                    )
            have = samples if self.by == "samples" else tokens
            scale = sum(have) / sum(amounts, Fraction())
            amounts = [amount * scale / own for amount, own in zip(amounts, have, strict=True)]
        quotas = [max(round(a * n), min(n, 1)) for a, n in zip(amounts, samples, strict=True)]
        total = sum(samples)
        most = min(max(_MOST_DRAWS, 10 * total), max(_MOST_DRAWS_FROM_FEW, 100 * total))
        if sum(quotas) > most:
            at = quotas.index(max(quotas))
            raise SettingsError(
                f"Source {self.names[at]!r} would give an epoch over {most:,} samples from "
                f"its {samples[at]:,}, which is too many to plan. Lower its repeat count or "
                "weight, and train for more epochs."
            )
        return quotas


def draw(count: int, quota: int, *, seed: int, source: int, epoch: int) -> NDArray[np.int64]:
    """`quota` positions below `count`: whole passes, then the next slice of one fixed shuffle.

    With a quota of half the count, epoch 0 uses one half of the source and epoch 1 the other. So
    the numbers of times that two samples have been drawn never differ by more than one.
    """
    if not count:
        return np.empty(0, np.int64)
    passes, extra = divmod(quota, count)
    chosen = (epoch * extra % count + np.arange(extra)) % count
    rotating = np.sort(permutation(count, seed, _ROTATION, source)[chosen])
    return np.concatenate([np.tile(np.arange(count), passes), rotating])
