from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vlmpack.cli.dry_run import DryRunFlags, PlanFlags, SuggestFlag, asked_preview
from vlmpack.cli.output import console, picture_path, print_json, say, writable
from vlmpack.cli.shared import DataFlags, JsonFlag, OptionalData
from vlmpack.errors import printable

if TYPE_CHECKING:
    from vlmpack.data.preview import Preview

_LEFT_OUT_SHOWN = 10


def plan(
    planning: PlanFlags,
    dry_run: DryRunFlags,
    flags: DataFlags,
    source: OptionalData = None,
    out: Annotated[
        Path | None, typer.Option(help="Write each sample's step, rank and row as Parquet or CSV.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the rows into this picture.")] = None,
    step: Annotated[int | None, typer.Option(help="List the samples of this step.")] = None,
    sample: Annotated[int | None, typer.Option(help="Say where this sample is trained on.")] = None,
    suggest: SuggestFlag = True,
    as_json: JsonFlag = False,
) -> None:
    """A dry run: steps, padding, idle time, and what is left out and why.

    Example: vlmpack plan train.parquet --max-tokens 4096 --max-images 32 --world-size 8
    """
    from vlmpack.report.plan_text import print_summary

    out = out and writable(out, ".parquet", ".csv", source=source or dry_run.get("sizes"))
    plot = plot and picture_path(plot)
    preview = asked_preview(source, flags, planning, dry_run)
    answers: dict[str, Any] = {}
    if step is not None:
        answers["step_samples"] = sorted(preview.epoch_plan.step_ids(step).tolist())
    if sample is not None:
        answers["sample_places"] = [asdict(place) for place in preview.epoch_plan.locate(sample)]
    summary = preview.summary(suggest=suggest)
    if out is not None:
        _write_assignments(preview, out)
    if plot is not None:
        from vlmpack.report.rows_plot import plot_rows

        plot_rows({preview.settings.strategy: (preview.planner.sizes, preview.plan)}, plot)
        say(f"Saved {plot}")
    if as_json:
        skipped = [asdict(entry) for entry in preview.left_out()]
        extras = {"fingerprint": preview.epoch_plan.fingerprint, "skipped": skipped}
        print_json(summary.to_dict() | extras | answers)
        return

    print_summary(summary, console())
    for entry in islice(preview.left_out(), _LEFT_OUT_SHOWN):
        print(printable(f"left out: sample {entry.id}: {entry.reason}"))
    if summary.left_out > _LEFT_OUT_SHOWN:
        print(f"... and {summary.left_out - _LEFT_OUT_SHOWN:,} more, which --json lists.")
    if step is not None:
        print(f"Step {step} holds the samples {answers['step_samples']}")
    for place in answers.get("sample_places", ()):
        print("Sample {} is in step {step}, on rank {rank}, in row {row}.".format(sample, **place))
    if answers.get("sample_places") == []:
        print(f"Sample {sample} is not trained on in epoch {dry_run.get('epoch', 0)}.")


def _write_assignments(preview: "Preview", path: Path) -> None:
    import pyarrow as pa
    from pyarrow import csv, parquet

    columns = preview.epoch_plan.assignments()
    columns["sample"] = preview.ids[columns["sample"]].astype("int64")
    table = pa.table(
        {name: columns[name] for name in ("sample", "step", "rank", "row")},
        metadata={"vlmpack.plan": "1"},
    )
    (csv.write_csv if path.suffix.lower() == ".csv" else parquet.write_table)(table, path)
    say(f"Saved {path}")
