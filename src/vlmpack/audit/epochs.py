"""Count the samples that the ranks saw in one epoch, and compare with those expected."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from vlmpack.audit.findings import Findings, counted, listed
from vlmpack.audit.log_format import Ints
from vlmpack.audit.passes import LoggedPass, Logs


@dataclass(frozen=True, eq=False)
class Tally:
    """Distinct ids in ascending order, and how often each came."""

    ids: Ints
    counts: Ints

    @classmethod
    def of(cls, parts: Iterable[Ints]) -> Self:
        ids = np.concatenate([np.empty(0, np.int64), *parts])
        if (ids[:-1] > ids[1:]).any():
            ids.sort()
        is_first = np.ones(len(ids) + 1, np.bool_)
        np.not_equal(ids[1:], ids[:-1], out=is_first[1:-1])
        if is_first.all():
            return cls(ids, np.broadcast_to(np.int64(1), len(ids)))
        return cls(ids[is_first[:-1]], np.diff(np.flatnonzero(is_first)))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    def count(self, ids: Ints) -> Ints:
        """How often each of `ids` came. Fastest when they are sorted."""
        if np.array_equal(ids, self.ids):
            return self.counts
        if not len(self):
            return np.zeros(len(ids), np.int64)
        places = np.searchsorted(self.ids[:-1], ids)
        return np.where(self.ids[places] == ids, self.counts[places], 0)

    def holds(self, ids: Ints) -> NDArray[np.bool_]:
        return self.count(ids) > 0

    def once_each(self) -> "Tally":
        return Tally(self.ids, np.broadcast_to(np.int64(1), len(self)))

    def histogram(self) -> dict[int, int]:
        """For each number of times, how many ids came that often."""
        samples = np.bincount(self.counts)
        return {int(times): int(samples[times]) for times in np.flatnonzero(samples)}


@dataclass(frozen=True, eq=False, kw_only=True)
class EpochComparison:
    """`repeated` came too often, `missing` too seldom, and `unexpected` should not have come."""

    seen: Tally
    repeated: Ints
    unexpected: Ints
    missing: Ints

    @classmethod
    def of(cls, seen: Tally, expected: Tally, skipped: Tally) -> "EpochComparison":
        due = expected.count(seen.ids)
        met = seen.count(expected.ids)
        if len(skipped):
            met = met + skipped.count(expected.ids)
        return cls(
            seen=seen,
            repeated=seen.ids[(seen.counts > due) & (due > 0)],
            unexpected=seen.ids[due == 0],
            missing=expected.ids[met < expected.counts],
        )

    def report_excess(self, place: str, remedy: str, findings: Findings) -> None:
        if len(self.repeated):
            most = int(self.seen.count(self.repeated).max())
            message = f"{counted(len(self.repeated), 'sample')} came too often, up to {most} times"
            findings.fault("repeated", f"{place}: {message}. {remedy}", self.repeated)
        if len(self.unexpected):
            findings.fault(
                "unexpected",
                f"{place}: {counted(len(self.unexpected), 'sample')} came that it should not hold. "
                "Check that all ranks have the same data and split.",
                self.unexpected,
            )

    def report_lost(self, place: str, remedy: str, findings: Findings) -> None:
        if len(self.missing):
            message = f"{counted(len(self.missing), 'sample')} that it should hold never came"
            findings.fault("lost", f"{place}: {message}. {remedy}", self.missing)


def expected_samples(
    passes: Sequence[LoggedPass], logs: Logs, place: str, findings: Findings
) -> Tally | None:
    """The samples that these passes should hold together, or None if the logs do not say."""
    names = {name: pass_ for pass_ in reversed(passes) if (name := pass_.expected) is not None}
    if len(names) > 1:
        findings.fault(
            "ranks disagree",
            f"{place}: {listed((pass_.log.name for pass_ in names.values()), 3)} expect different "
            "samples. Split and filter alike on every rank and in every run, with a fixed seed.",
        )
    known = [logs.sets[name] for pass_ in passes if (name := pass_.expected or "") in logs.sets]
    if names and not known:
        findings.note(
            "no expectation", f"{place}: the list of its samples is missing with rank 0's log."
        )
    return Tally.of(known[:1]) if known else None


def skipped_in(passes: Sequence[tuple[LoggedPass, int]]) -> Tally:
    """The samples skipped while loading, given each pass and how many of its batches count."""
    ids = [code for pass_, kept in passes for batch, code, _ in pass_.skipped if batch < kept]
    return Tally.of([np.array(ids, np.int64)])


def check_steps(passes: Sequence[LoggedPass], place: str, findings: Findings) -> None:
    """Report a fault if a rank plans fewer batches than another, or ends normally with fewer."""
    if len({pass_.planned for pass_ in passes if pass_.planned is not None}) > 1:
        batches = {pass_.rank: pass_.planned or 0 for pass_ in passes}
    else:
        batches = {pass_.rank: len(pass_) for pass_ in passes}
        most = max(batches.values())
        if not any(len(pass_) < most and left_normally(pass_) for pass_ in passes):
            return
    report_unequal(batches, place, findings)


def report_unequal(batches: dict[int, int], place: str, findings: Findings) -> None:
    groups = (
        f"{count:,} on rank {listed(rank for rank in sorted(batches) if batches[rank] == count)}"
        for count in sorted(set(batches.values()))[:4]
    )
    findings.fault(
        "unequal steps",
        f"{place}: the ranks have different numbers of batches: {'; '.join(groups)}. That hangs a "
        "job at its next collective. Filter before sharding, and give the ranks equal shares.",
    )


def left_normally(pass_: LoggedPass) -> bool:
    """Whether the rank left the pass normally, and not because of a kill or an error."""
    if pass_.is_done or pass_.log.ending == "closed":
        return True
    last = next(other for other in reversed(pass_.log.passes) if other.track == pass_.track)
    return last is not pass_
