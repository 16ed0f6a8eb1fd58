"""The samples that no row can hold, and why."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from vlmpack.errors import SettingsError
from vlmpack.planning.jit import Flags, Ints
from vlmpack.planning.settings import PlanSettings
from vlmpack.planning.sizes import Sizes

_NO_ROOM_FOR_DUMMY = "no room for the dummy image"
_TOO_LONG = "audio longer than the model takes"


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
        # A row of its own may be longer than the budget by its dummies.
        needs_room = not settings.own_rows or settings.row_tokens <= settings.dummy_tokens
        self._dummy_if_kept = settings.dummy_tokens * needs_room
        self._reserved = (settings.reserved_tokens or 0) * needs_room
        self._text_only = ~sizes.has_image() if settings.dummy_tokens else None
        self._limits = _limits(sizes, settings)
        self.counts: dict[str, int] = {}
        self._out = np.zeros(len(sizes), bool)
        self._overrun = np.broadcast_to(0, len(sizes)) if sizes.overrun is None else sizes.overrun
        self._add(_TOO_LONG, self._overrun > 0)
        for limit in self._limits:
            self._add(f"over {limit.setting}", limit.column > limit.value)
        if self._reserved:
            self._add(_NO_ROOM_FOR_DUMMY, sizes.tokens > settings.row_tokens)
        self.dummy_tokens = 0
        if self._text_only is not None and (self._text_only & ~self._out).any():
            self.dummy_tokens = settings.dummy_tokens
            too_long = sizes.tokens > settings.max_tokens - self._reserved - self._dummy_if_kept
            self._add(_NO_ROOM_FOR_DUMMY, self._text_only & too_long)
        self.positions: Ints = np.flatnonzero(self._out)

    def _add(self, cause: str, over: Flags) -> None:
        if count := int(np.count_nonzero(over & ~self._out)):
            self.counts[cause] = count
            self._out |= over

    def _room(self, positions: Ints | int) -> Ints | int:
        """The tokens that dummies take in a row that holds each of these samples alone."""
        text_only = 0 if self._text_only is None else self._text_only[positions]
        return self._reserved + self._dummy_if_kept * text_only

    def __len__(self) -> int:
        return len(self.positions)

    def kept(self) -> Ints:
        """The positions of all other samples."""
        return np.flatnonzero(~self._out).astype(np.int32)

    def reason(self, position: int) -> str:
        """Every limit that the sample is over, and what to raise it to."""
        if not self._out[position]:
            raise SettingsError(f"sample {position} is not left out")
        tokens, room = int(self._sizes.tokens[position]), int(self._room(position))
        reasons = [
            f"its {size} {limit.unit} are over {limit.setting}={limit.value}: "
            f"raise {limit.setting} to {size + room * (limit.setting == 'max_tokens')}"
            for limit in self._limits
            if (size := int(limit.column[position])) > limit.value
        ]
        if overrun := int(self._overrun[position]):
            reasons.append(
                f"one of its clips is {overrun / 1000:g} s longer than the model takes, and would "
                "be cut: split the recording, and its text with it"
            )
        if tokens <= self._max_tokens < tokens + room:
            dummy = "a dummy image or video" if self._reserved else "the dummy image"
            reasons.append(
                f"its {tokens} tokens leave no room for the {room} of {dummy} that its row gets, "
                f"within max_tokens={self._max_tokens}: raise max_tokens to {tokens + room}, or "
                "pass dummy_image=False"
            )
        return "; ".join(reasons)

    def to_keep_all(self, positions: Ints | None = None) -> Iterator[tuple[str, int, int]]:
        """For each exceeded limit: its name, the value that admits all, and the samples over it."""
        positions = self.positions if positions is None else positions
        for limit in self._limits:
            needs = limit.column[positions].astype(np.int64)
            if limit.setting == "max_tokens":
                needs += self._room(positions)
            if over := int(np.count_nonzero(needs > limit.value)):
                yield limit.setting, int(needs.max()), over

    def refuse_any(self) -> None:
        """Raise if a sample is left out, for callers that have no way to list it."""
        if len(self):
            first = int(self.positions[0])
            others = f" ({len(self):,} samples do not fit)" if len(self) > 1 else ""
            raise SettingsError(f"sample {first} fits in no row: {self.reason(first)}{others}")

    def refuse_unasked(self, place: Callable[[int], str], among: str, shorten: str) -> None:
        """Raise if a sample is left out that no `max_sample_*` filter was asked to leave out.

        `place` names a position, `among` says what all the samples are, and `shorten` is the
        sentence on how to shorten them.
        """
        unasked = self.positions
        for limit in self._limits:
            if limit.setting.startswith("max_sample_"):
                unasked = unasked[limit.column[unasked] <= limit.value]
        if not len(unasked):
            return
        longest = int(unasked[np.argmax(self._sizes.tokens[unasked])])
        enough = ", ".join(
            f"{setting}={value}"
            for setting, value, _ in self.to_keep_all(unasked)
            if not setting.startswith("max_sample_")
        )
        if len(clips := unasked[self._overrun[unasked] > 0]):
            longest = int(clips[np.argmax(self._overrun[clips])])
        keep = f"To keep {'the others' if len(clips) else 'them all'}, pass {enough}. "
        raise SettingsError(
            f"{len(unasked):,} of the {len(self._sizes):,} {among} fit in no row. The longest is "
            f"{place(longest)}: {self.reason(longest)}. {keep * bool(enough)}{shorten}"
        )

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
            if settings.own_rows and value and setting in ("max_images", "max_image_tokens"):
                continue
            unit = name.replace("_", " ")
            limits.append(_Limit(setting=setting, value=value, unit=unit, column=column))
        elif sizes.has_image().any():
            raise SettingsError(
                f"{setting} is set, but the samples' {name} are not known: "
                f"give {name} with the sizes, or leave {setting} out"
            )
    return limits
