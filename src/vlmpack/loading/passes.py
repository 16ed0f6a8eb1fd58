"""A loader's open passes, and which of them its saved position follows."""

import warnings
from collections.abc import Generator
from dataclasses import dataclass, field
from threading import Event
from typing import Any, Generic
from weakref import WeakSet

from vlmpack.distributed.rendezvous import Rendezvous
from vlmpack.errors import VlmpackWarning
from vlmpack.loading.state import P
from vlmpack.loading.stats import Meter

_REMEDY = "If the earlier pass is over, call loader.close() or set_epoch before iterating again."


@dataclass(frozen=True, eq=False, kw_only=True)
class Pass(Generic[P]):
    """One iteration over a loader. Setting `stop` ends its threads."""

    start: P
    stop: Event
    rendezvous: Rendezvous | None
    meter: Meter = field(default_factory=Meter)


class OpenPasses(Generic[P]):
    """The saved position is that of the open pass that is furthest on.

    If you peek at one batch and then start a loop, `state_dict()` follows the loop. The peek could
    also be a training loop at its first batch, hence `warn_if_unclear`.
    """

    def __init__(self) -> None:
        self.generators: WeakSet[Generator[Any, None, None]] = WeakSet()
        self._reached: dict[Pass[P], P] = {}  # in the order of their first batches
        self._gave_way: set[Pass[P]] = set()
        self._finished: set[Pass[P]] = set()

    @property
    def under_way(self) -> bool:
        return bool(self._reached)

    def advance(self, running: Pass[P], position: P, is_last: bool) -> P:
        """Note a batch that is handed out, and return the position to save."""
        if position.batches == running.start.batches + 1:
            self._begin_beside_others(position)
        self._gave_way.discard(running)
        self._reached[running] = position
        if is_last:
            self._finished.add(running)
        return self._furthest() or position

    def leave(self, running: Pass[P]) -> P | None:
        """Close a pass, and return the position of an earlier one that is still open, if any."""
        self._gave_way.discard(running)
        self._finished.discard(running)
        while running in self._reached:  # later passes count again from their next batch
            self._reached.popitem()
        return self._furthest()

    def drop_finished(self) -> None:
        """Passes that have given their last batch are over, even if they are still held."""
        while self._finished:
            self._reached.pop(self._finished.pop(), None)

    def forget(self) -> None:
        """Count no open pass until it gives another batch."""
        self._reached.clear()
        self._gave_way.clear()

    def warn_if_unclear(self) -> None:
        if self._gave_way and not self._reached:
            message = "This is the state of a second pass, while the first is open after one batch."
            warnings.warn(f"{message} {_REMEDY}", VlmpackWarning, 3)

    def _begin_beside_others(self, first: P) -> None:
        for other, position in list(self._reached.items()):
            if position.batches <= first.batches:
                self._reached.pop(other, None)
                self._gave_way.add(other)
        if furthest := self._furthest():
            warnings.warn(
                f"A second pass began while another is open at batch {furthest.batches}, and "
                f"state_dict() follows whichever is further on. {_REMEDY}",
                VlmpackWarning,
                5,
            )

    def _furthest(self) -> P | None:
        # A copy, as the garbage collector may close a pass at any time.
        return max(list(self._reached.values()), key=lambda at: at.batches, default=None)
