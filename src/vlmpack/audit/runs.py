"""Sort a track's passes into runs: the launches of a job, each with one log a rank."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from vlmpack.audit.findings import Findings, counted, listed
from vlmpack.audit.passes import Log, LoggedPass


@dataclass(frozen=True, kw_only=True)
class Run:
    """`number` counts from 1. Where processes share a rank, `ranks` has the fullest log's."""

    number: int
    world_size: int
    ranks: dict[int, list[LoggedPass]]

    @property
    def absent(self) -> list[int]:
        return [rank for rank in range(self.world_size) if rank not in self.ranks]


def group_runs(passes: list[LoggedPass], title: str, findings: Findings) -> list[Run]:
    """`passes` are in the order in which their logs were started."""
    strands: defaultdict[tuple[Log, int, int], list[LoggedPass]] = defaultdict(list)
    for one in passes:
        strands[one.log, one.rank, one.world_size].append(one)
    runs = []
    for number, group in enumerate(_launches(list(strands.values())), 1):
        by_rank = defaultdict(list)
        for strand in group:
            by_rank[strand[0].rank].append(strand)
        place = f"{title}, run {number}"
        ranks = {rank: _fullest(by_rank[rank], place, findings) for rank in sorted(by_rank)}
        if len(group) > len(ranks):
            findings.note(
                "shared rank",
                f"{place}: {len(group):,} logs share {counted(len(ranks), 'data-parallel rank')}, "
                "as under tensor or pipeline parallelism, and count once a rank. If every process "
                "should have data of its own, the loader's world_size is wrong.",
            )
        runs.append(Run(number=number, world_size=group[0][0].world_size, ranks=ranks))
    return runs


def _launches(strands: list[list[LoggedPass]]) -> list[list[list[LoggedPass]]]:
    """A launch ends where the world size changes, or a process comes that has stopped before."""
    launches: list[list[list[LoggedPass]]] = []
    stopped: dict[tuple[int, int], float] = {}
    for strand in strands:
        first, log = strand[0], strand[0].log
        earlier = stopped.get((log.process, first.rank))
        if not launches or launches[-1][0][0].world_size != first.world_size:
            launches.append([])
            stopped = {}
        elif earlier is not None and earlier < log.started:
            # A rank with no log in the last launch may have opened this one.
            last = launches[-1]
            early = [
                s for s in last if earlier < s[0].log.started and log.started < s[0].log.stopped
            ]
            launches[-1:] = [[s for s in last if s not in early], early]
            stopped = {(s[0].log.process, s[0].rank): s[0].log.stopped for s in early}
        launches[-1].append(strand)
        stopped[log.process, first.rank] = log.stopped
    return launches


def _fullest(strands: list[list[LoggedPass]], place: str, findings: Findings) -> list[LoggedPass]:
    fullest = max(strands, key=lambda strand: sum(map(len, strand)))
    others = [s[0].log.name for s in strands if s is not fullest and not _agree(s, fullest)]
    if others:
        findings.fault(
            "ranks disagree",
            f"{place}: {fullest[0].log.name} and {listed(others, 2)} are all of rank "
            f"{fullest[0].rank} but hold different batches. Give each Recorder its data-parallel "
            "rank, give processes that share one the same data, and give each job its own folder.",
        )
    return fullest


def _agree(strand: list[LoggedPass], other: list[LoggedPass]) -> bool:
    """Whether the batches are the same for as long as both go on."""
    for one, two in zip(strand, other, strict=False):
        shared = min(len(one), len(two))
        if one.epoch != two.epoch or not np.array_equal(one.ids(0, shared), two.ids(0, shared)):
            return False
    return True
