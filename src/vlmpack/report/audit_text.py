"""An audit, for the terminal."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from vlmpack.audit.findings import Finding, TrainingSummary, counted, listed
from vlmpack.audit.lookup import LoggedBatch
from vlmpack.audit.verdict import Audit

_ROWS_SHOWN = 16
_FINDINGS_OF_A_KIND = 3
_BAR = 30


def audit_lines(audit: Audit) -> Iterator[str]:
    for training in audit.training:
        yield from _training_lines(training)
    for split in audit.evaluation:
        passes = counted(split.passes, "pass")
        yield f"{split.split}: {counted(split.distinct, 'sample')} in {passes}"
        yield ""
    yield from _finding_lines("note", audit.notes)
    yield from _finding_lines("FAULT", audit.faults)
    yield verdict(audit)


def verdict(audit: Audit) -> str:
    kinds = listed(dict.fromkeys(fault.kind for fault in audit.faults))
    return "No fault found." if audit.ok else f"{counted(len(audit.faults), 'fault')}: {kinds}."


def batch_line(batch: LoggedBatch, *, with_ids: bool) -> str:
    total = "" if batch.global_step is None else f" (global step {batch.global_step})"
    return (
        f"{batch.split}, run {batch.run}, epoch {batch.epoch}, step {batch.step}{total}, "
        f"rank {batch.rank}{', rolled back' * batch.rolled_back}{f': {batch.ids}' * with_ids}"
    )


def _training_lines(training: TrainingSummary) -> Iterator[str]:
    rolled_back = training.rolled_back_steps
    yield (
        f"{training.split}: {counted(training.distinct, 'sample')} in "
        f"{counted(len(training.epochs), 'epoch')} and {counted(training.steps, 'step')}"
        f"{f' ({rolled_back:,} more rolled back)' * bool(rolled_back)}, "
        f"world size {' then '.join(map(str, training.world_sizes))}"
    )
    tallest = max(training.times_seen.values(), default=1)
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in training.never_seen.items())
    yield from _table(
        ("times seen", "samples", ""),
        (
            (times, count, "#" * -(-_BAR * count // tallest) + f" {reasons}" * (times == 0))
            for times, count in training.times_seen.items()
        ),
    )
    yield from _table(
        ("epoch", "steps", "seen", "expected", "repeated", "missing", "skipped", ""),
        (
            (e.epoch, e.steps, e.seen, e.expected, e.repeated, e.missing, e.skipped, e.state)
            for e in training.epochs
        ),
    )
    yield from _table(
        ("rank", "batches", "seen", "distinct", "coverage", "also evaluated", ""),
        (
            (r.rank, r.batches, r.seen, r.distinct, f"{r.coverage:.1%}", r.also_evaluated, "")
            for r in training.ranks
        ),
    )
    yield ""


def _table(heads: Sequence[str], rows: Iterable[Sequence[int | str | None]]) -> Iterator[str]:
    """Columns of figures, then one of free text. The middle of a long table is left out."""
    cells = [[f"{v:,}" if isinstance(v, int) else "-" if v is None else v for v in r] for r in rows]
    if (hidden := len(cells) - _ROWS_SHOWN) > 1:
        gap = ["...", *[""] * (len(heads) - 2), f"{hidden:,} more, which --json lists"]
        cells[_ROWS_SHOWN // 2 : -_ROWS_SHOWN // 2] = [gap]
    widths = [max(map(len, column)) for column in zip(heads, *cells, strict=True)]
    yield ""
    for *figures, text in (heads, *cells):
        yield "  ".join(["", *map(str.rjust, figures, widths), text]).rstrip()


def _finding_lines(label: str, findings: list[Finding]) -> Iterator[str]:
    totals, shown = Counter(finding.kind for finding in findings), Counter[str]()
    for finding in findings:
        shown[finding.kind] += 1
        if shown[finding.kind] <= _FINDINGS_OF_A_KIND:
            ids = ", ".join(map(repr, finding.examples[:5])) + ", ..." * (finding.count > 5)
            yield f"{label} [{finding.kind}] {finding.message}{ids and ' Ids: '}{ids}"
    for kind, total in totals.items():
        if total > _FINDINGS_OF_A_KIND:
            yield f"{label} [{kind}] {total - _FINDINGS_OF_A_KIND:,} more, which --json lists."
