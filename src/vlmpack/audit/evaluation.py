"""Judge the passes of an evaluation track, each by itself, as there may be any number."""

from itertools import zip_longest

from vlmpack.audit.epochs import EpochComparison, Tally, expected_samples, left_normally, skipped_in
from vlmpack.audit.findings import EvaluationSummary, Findings, counted, listed
from vlmpack.audit.passes import LoggedPass, Logs
from vlmpack.audit.runs import Run

_REPEATS = "That skews the metric. Look for a sampler that pads, or ranks that split differently."
_LOSS = "Look for drop_last, a second sharding, or a rank that does not evaluate."


def judge_evaluation(
    runs: list[Run], logs: Logs, title: str, findings: Findings
) -> tuple[EvaluationSummary, Tally]:
    """A summary, and the samples that were evaluated."""
    number = unfinished = 0
    for run in runs:
        _check_ranks(run, logs, title, findings)
        for side_by_side in zip_longest(*run.ranks.values()):
            number += 1
            passes = [pass_ for pass_ in side_by_side if pass_ is not None]
            unfinished += not _judge_pass(passes, logs, f"{title}, pass {number}", findings)
    if unfinished:
        message = f"{title}: {unfinished:,} of {counted(number, 'pass')} covered only part of it."
        findings.note("unfinished", message)
    seen = Tally.of(
        pass_.ids() for run in runs for passes in run.ranks.values() for pass_ in passes
    )
    summary = EvaluationSummary(split=title, passes=number, seen=seen.total, distinct=len(seen))
    return summary, seen


def _check_ranks(run: Run, logs: Logs, title: str, findings: Findings) -> None:
    """A rank may leave evaluation to the others, but it must have a log."""
    logged = {log.rank for log in logs.logs} | {o.rank for log in logs.logs for o in log.passes}
    absent = [rank for rank in run.absent if rank not in logged]
    if absent and not any(fault.kind == "missing rank" for fault in findings.faults):
        findings.fault(
            "missing rank",
            f"{title}, run {run.number}: there is no log of rank {listed(absent)} of "
            f"{run.world_size}. Gather all nodes' logs, or pass world_size=1 to a lone Recorder.",
        )


def _judge_pass(passes: list[LoggedPass], logs: Logs, place: str, findings: Findings) -> bool:
    """Report the pass's faults, and return whether it ran from start to end."""
    seen = Tally.of(pass_.ids() for pass_ in passes)
    expected = expected_samples(passes, logs, place, findings)
    if passes[0].is_watched:
        is_whole = all(pass_.is_done and pass_.start[1:] == (0, 0) for pass_ in passes)
    else:
        is_whole = all(map(left_normally, passes))
        if len(seen.histogram()) == 1 and (expected is None or expected.total == len(expected)):
            # Equal counts mean several passes logged as one, or that every rank evaluates all.
            seen = seen.once_each()
    if len(passes) < passes[0].world_size:
        is_whole = is_whole and all(pass_.log.ending == "closed" for pass_ in passes)
    skipped = skipped_in([(pass_, len(pass_)) for pass_ in passes])
    found = EpochComparison.of(seen, seen.once_each() if expected is None else expected, skipped)
    found.report_excess(place, _REPEATS, findings)
    if is_whole:
        found.report_lost(place, _LOSS, findings)
    if len(skipped):
        message = f"{place}: {counted(len(skipped), 'sample')} skipped while loading."
        findings.note("skipped", message, skipped.ids)
    return is_whole
