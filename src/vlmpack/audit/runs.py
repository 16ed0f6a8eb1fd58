"""Group a track's passes into runs. A run is one launch of the job, with a log for each rank."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from vlmpack.audit.findings import Findings, counted, listed
from vlmpack.audit.passes import Log, LoggedPass


@dataclass(frozen=True, kw_only=True)
class Run:
    """`number` counts from 1. Where processes share a rank, `ranks` uses the longest log."""

    number: int
    world_size: int
    ranks: dict[int, list[LoggedPass]]

    @property
    def absent(self) -> list[int]:
        return [rank for rank in range(self.world_size) if rank not in self.ranks]


def group_runs(passes: list[LoggedPass], title: str, findings: Findings) -> list[Run]:
    """`passes` are in the order in which their logs were started."""
    per_log: defaultdict[tuple[Log, int, int], list[LoggedPass]] = defaultdict(list)
    for pass_ in passes:
        per_log[pass_.log, pass_.rank, pass_.world_size].append(pass_)
    runs = []
    for number, group in enumerate(_launches(list(per_log.values())), 1):
        by_rank = defaultdict(list)
        for log_passes in group:
            by_rank[log_passes[0].rank].append(log_passes)
        place = f"{title}, run {number}"
        ranks = {rank: _longest(by_rank[rank], place, findings) for rank in sorted(by_rank)}
        if len(group) > len(ranks):
            findings.note(
                "shared rank",
                f"{place}: {len(group):,} logs share {counted(len(ranks), 'data-parallel rank')}, "
                "as under tensor or pipeline parallelism, and count once a rank. If every process "
                "should have data of its own, the loader's world_size is wrong.",
            )
        runs.append(Run(number=number, world_size=group[0][0].world_size, ranks=ranks))
    return runs


def _launches(per_log: list[list[LoggedPass]]) -> list[list[list[LoggedPass]]]:
    """Group logs by launch. A new one begins when the world size changes or a process restarts."""
    launches: list[list[list[LoggedPass]]] = []
    stopped: dict[tuple[int, int], float] = {}
    for log_passes in per_log:
        first, log = log_passes[0], log_passes[0].log
        earlier = stopped.get((log.process, first.rank))
        if not launches or launches[-1][0][0].world_size != first.world_size:
            launches.append([])
            stopped = {}
        elif earlier is not None and earlier < log.started:
            # A log that began after this process stopped, and overlaps its new log, belongs to
            # the new launch.
            last = launches[-1]
            early = [
                s for s in last if earlier < s[0].log.started and log.started < s[0].log.stopped
            ]
            launches[-1:] = [[s for s in last if s not in early], early]
            stopped = {(s[0].log.process, s[0].rank): s[0].log.stopped for s in early}
        launches[-1].append(log_passes)
        stopped[log.process, first.rank] = log.stopped
    return launches


def _longest(per_log: list[list[LoggedPass]], place: str, findings: Findings) -> list[LoggedPass]:
    longest = max(per_log, key=lambda log_passes: sum(map(len, log_passes)))
    others = [s[0].log.name for s in per_log if s is not longest and not _agree(s, longest)]
    if others:
        findings.fault(
            "ranks disagree",
            f"{place}: {longest[0].log.name} and {listed(others, 2)} are all of rank "
            f"{longest[0].rank} but hold different batches. Give each Recorder its data-parallel "
            "rank, give processes that share one the same data, and give each job its own folder.",
        )
    return longest


def _agree(log_passes: list[LoggedPass], other: list[LoggedPass]) -> bool:
    """Whether two logs hold the same batches, up to the end of the shorter."""
    for one, two in zip(log_passes, other, strict=False):
        shared = min(len(one), len(two))
        if one.epoch != two.epoch or not np.array_equal(one.ids(0, shared), two.ids(0, shared)):
            return False
    return True
