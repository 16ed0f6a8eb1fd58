"""An audit's results: faults, notes that need no action, and summary figures.

In the summaries, `seen` counts every occurrence of a sample, and `distinct` counts it once.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from vlmpack.audit.log_format import Ints, SampleId
from vlmpack.audit.passes import Codes

EXAMPLES = 20
_NONE: Ints = np.empty(0, np.int64)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """`count` is the number of samples concerned, if any, and `examples` are the first of them."""

    kind: str
    message: str
    count: int = 0
    examples: tuple[SampleId, ...] = ()


class Findings:
    def __init__(self, codes: Codes) -> None:
        self.faults: list[Finding] = []
        self.notes: list[Finding] = []
        self._codes = codes

    def fault(self, kind: str, message: str, samples: Ints = _NONE) -> None:
        self.faults.append(self._finding(kind, message, samples))

    def note(self, kind: str, message: str, samples: Ints = _NONE) -> None:
        self.notes.append(self._finding(kind, message, samples))

    def _finding(self, kind: str, message: str, samples: Ints) -> Finding:
        examples = tuple(self._codes.decode(samples[:EXAMPLES]))
        return Finding(kind=kind, message=message, count=len(samples), examples=examples)


def counted(number: int, noun: str) -> str:
    plural = "es" if noun.endswith(("ch", "s")) else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def listed(things: Iterable[object], limit: int = 8) -> str:
    words = [str(thing) for thing in things]
    more = f" and {len(words) - limit:,} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + more


@dataclass(frozen=True, kw_only=True)
class EpochSummary:
    """`state` is "finished", "unfinished" or "entered late". `missing` is lost only if finished."""

    epoch: int
    state: str
    steps: int
    seen: int
    distinct: int
    expected: int | None
    repeated: int
    unexpected: int
    missing: int
    skipped: int


@dataclass(frozen=True, kw_only=True)
class RankSummary:
    """`coverage` is the part of all samples trained on that this rank saw at some time."""

    rank: int
    batches: int
    seen: int
    distinct: int
    coverage: float
    also_evaluated: int


@dataclass(frozen=True, kw_only=True)
class TrainingSummary:
    """`times_seen` maps a number of times to a number of samples, and `never_seen` explains its 0.

    `world_sizes` has an entry for each run.
    """

    split: str
    world_sizes: list[int]
    steps: int
    rolled_back_steps: int
    seen: int
    distinct: int
    times_seen: dict[int, int]
    never_seen: dict[str, int]
    also_evaluated: int
    epochs: list[EpochSummary]
    ranks: list[RankSummary]


@dataclass(frozen=True, kw_only=True)
class EvaluationSummary:
    split: str
    passes: int
    seen: int
    distinct: int
