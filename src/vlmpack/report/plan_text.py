"""A plan's summary, for the terminal."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from vlmpack.audit.findings import counted
from vlmpack.errors import printable
from vlmpack.planning import PlanSummary

_SOURCES_SHOWN = 8


def print_summary(summary: PlanSummary, console: Console, forecast: Sequence[str] = ()) -> None:
    """Print steps, padding, idle time, and what is left out and why."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column()
    for label, text in [*_lines(summary), *[("forecast", "\n".join(forecast))] * bool(forecast)]:
        table.add_row(label, Text(printable(text), style="yellow" if label == "left out" else ""))
    console.print(table)


def _lines(summary: PlanSummary) -> list[tuple[str, str]]:
    rows = f"{summary.rows:,}"
    if added := summary.rows - summary.packed_rows:
        empty = f", {summary.filler_rows:,} of them empty" if summary.filler_rows else ""
        rows += f" ({summary.packed_rows:,} packed, and {added:,} to fill the last step{empty})"
    gap = f"gap {summary.gap:.2%}" if summary.gap else "reached: no packing has fewer"
    budgets = (
        f"{name}={getattr(summary, name)} is {used:.1%} used"
        + (" and binds" if name == summary.binding_budget else "")
        for name, used in summary.budget_use.items()
    )
    idle = {
        "tokens": summary.idle_tokens,
        "images": summary.idle_images,
        "image tokens": summary.idle_image_tokens,
    }
    if summary.idle_image_tokens is not None and summary.max_images is None:
        del idle["images"]  # Image tokens measure the work, and their count is not balanced.
    idles = ", ".join(f"{part:.2%} in {name}" for name, part in idle.items() if part is not None)
    lines = [
        ("strategy", summary.strategy),
        ("samples", f"{summary.samples:,}, of {counted(summary.tokens, 'token')}"),
        ("rows", rows),
        ("steps", f"{summary.steps:,}, of {counted(summary.rows_per_step, 'row')} each"),
        ("a step", f"{summary.step_text}, with grad_accum={summary.grad_accum}"),
        ("batches", f"{summary.batches:,} a rank"),
        ("padding", f"{summary.padding:.2%}"),
        ("idle", f"{idles}, on {counted(summary.world_size, 'rank')}"),
        ("lower bound", f"{counted(summary.lower_bound, 'row')} ({gap})"),
        ("budgets", "\n".join(budgets)),
    ]
    if summary.sharing is not None:
        lines.append(("sharing", str(summary.sharing)))
    if len(summary.source_shares) > 1:
        largest = sorted(summary.source_shares.items(), key=lambda item: -item[1])
        shown = [f"{name} {share:.1%}" for name, share in largest[:_SOURCES_SHOWN]]
        if hidden := len(largest) - len(shown):
            shown.append(f"and {hidden:,} more")
        mix = (
            f"a step is {summary.mix_distance:.1%} from the whole set's "
            f"(a plain shuffle of rows: {summary.shuffled_mix_distance:.1%})"
        )
        lines += [("sources", ", ".join(shown)), ("source mix", mix)]
    causes = (
        f"{counted(count, 'sample')}: {cause}" for cause, count in summary.left_out_by_cause.items()
    )
    lines.append(("left out", "\n".join(causes)) if summary.left_out else ("kept", "every sample"))
    if "over max_tokens" in summary.left_out_by_cause:
        lines.append(("too long", 'training stops at these, unless overlong="skip" is given'))
    lines += [
        ("suggested", f"{hint.setting}={hint.value}: {hint.why}") for hint in summary.suggestions
    ]
    return lines
