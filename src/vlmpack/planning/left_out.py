"""The samples that no row can hold, and why."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from vlmpack.errors import SettingsError
from vlmpack.planning.jit import Flags, Ints
from vlmpack.planning.settings import PlanSettings
from vlmpack.planning.sizes import Sizes

_NO_ROOM_FOR_DUMMY = "no room for the dummy image"


@dataclass(frozen=True, kw_only=True)
class _Limit:
    setting: str
    value: int
    unit: str
    column: Ints


class LeftOut:
    """The samples over a limit, in ascending `positions`.

    `counts` is by cause, with each sample under the first limit that it exceeds. `dummy_tokens` is
    the room that text-only rows reserve for the dummy image: 0 if no text-only sample is within the
    limits.
    """

    def __init__(self, sizes: Sizes, settings: PlanSettings) -> None:
        self._sizes = sizes
        self._max_tokens = settings.max_tokens
        self._dummy_if_kept, self._reserved = settings.dummy_tokens, settings.reserved_tokens or 0
        self._limits = _limits(sizes, settings)
        self.counts: dict[str, int] = {}
        self._out = np.zeros(len(sizes), bool)
        for limit in self._limits:
            self._add(f"over {limit.setting}", limit.column > limit.value)
        if self._reserved:
            self._add(_NO_ROOM_FOR_DUMMY, sizes.tokens > settings.row_tokens)
        self.dummy_tokens = 0
        if settings.dummy_tokens:
            text_only = ~sizes.has_image()
            if (text_only & ~self._out).any():
                self.dummy_tokens = settings.dummy_tokens
                too_long = sizes.tokens > settings.row_tokens - self.dummy_tokens
                self._add(_NO_ROOM_FOR_DUMMY, text_only & too_long)
        self.positions: Ints = np.flatnonzero(self._out)

    def _add(self, cause: str, over: Flags) -> None:
        if count := int(np.count_nonzero(over & ~self._out)):
            self.counts[cause] = count
            self._out |= over

    def __len__(self) -> int:
        return len(self.positions)

    def kept(self) -> Ints:
        """The positions of all other samples."""
        return np.flatnonzero(~self._out).astype(np.int32)

    def reason(self, position: int) -> str:
        """Every limit that the sample is over, and what to raise it to."""
        if not self._out[position]:
            raise SettingsError(f"sample {position} is not left out")
        reasons = [
            f"its {size} {limit.unit} are over {limit.setting}={limit.value}: "
            f"raise {limit.setting} to {size}"
            for limit in self._limits
            if (size := int(limit.column[position])) > limit.value
        ]
        tokens = int(self._sizes.tokens[position])
        if self._reserved and not reasons:
            more = self._reserved + self._dummy_if_kept * (not self._sizes.has_image()[position])
            return (
                f"its {tokens} tokens leave no room for {more} of a dummy image or video within "
                f"max_tokens={self._max_tokens}: raise max_tokens to {tokens + more}, or pass "
                "dummy_image=False"
            )
        return "; ".join(reasons) or (
            f"its {tokens} tokens of text leave {_NO_ROOM_FOR_DUMMY} of {self.dummy_tokens} "
            f"tokens that a row with no image gets, within max_tokens={self._max_tokens}: "
            f"raise max_tokens to {tokens + self.dummy_tokens}, or pass dummy_image=False"
        )

    def to_keep_all(self) -> Iterator[tuple[str, int, int]]:
        """For each exceeded limit: its name, the value that admits all, and the samples over it."""
        for limit in self._limits:
            needs = limit.column[self.positions].astype(np.int64)
            if limit.setting == "max_tokens":
                needs += self._reserved
                needs[~self._sizes.take(self.positions).has_image()] += self._dummy_if_kept
            if over := int(np.count_nonzero(needs > limit.value)):
                yield limit.setting, int(needs.max()), over

    def refuse_any(self) -> None:
        """Raise if a sample is left out, for callers that have no way to list it."""
        if len(self):
            first = int(self.positions[0])
            others = f" ({len(self):,} samples do not fit)" if len(self) > 1 else ""
            raise SettingsError(f"sample {first} fits in no row: {self.reason(first)}{others}")

    def refuse_all(self) -> None:
        """Raise if nothing is left to plan."""
        if len(self._sizes) == 0:
            raise SettingsError("there are no samples to plan: check the source and the split")
        if len(self) == len(self._sizes):
            shortest = int(np.argmin(self._sizes.tokens))
            raise SettingsError(
                f"none of the {len(self):,} samples fits. The shortest is sample {shortest}, "
                f"and {self.reason(shortest)}"
            )


def _limits(sizes: Sizes, settings: PlanSettings) -> list[_Limit]:
    limits = []
    for setting, name in (
        ("max_sample_tokens", "tokens"),
        ("max_sample_images", "images"),
        ("max_tokens", "tokens"),
        ("max_images", "images"),
        ("max_image_tokens", "image_tokens"),
    ):
        value, column = getattr(settings, setting), getattr(sizes, name)
        if value is None:
            continue
        if column is not None:
            unit = name.replace("_", " ")
            limits.append(_Limit(setting=setting, value=value, unit=unit, column=column))
        elif sizes.has_image().any():
            raise SettingsError(
                f"{setting} is set, but the samples' {name} are not known: "
                f"give {name} with the sizes, or leave {setting} out"
            )
    return limits
