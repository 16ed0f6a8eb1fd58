import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from vlmpack.cli.output import FAULT_FOUND, picture_path, print_json, say, writable
from vlmpack.cli.shared import JsonFileFlag, JsonFlag
from vlmpack.errors import SettingsError, printable

_STEP_HELP = "List this step's samples. Counts from 1 over the whole job, as trainers do."
_FINISHED_HELP = "Whether the last epoch ran to its end. Default: as the logs suggest."


def audit(
    logs: Annotated[
        list[Path], typer.Argument(metavar="LOGS", help="Folders or files that Recorder wrote.")
    ],
    step: Annotated[int | None, typer.Option(help=_STEP_HELP)] = None,
    epoch: Annotated[
        int | None, typer.Option(help="Count --step within this epoch, as logged.")
    ] = None,
    split: Annotated[
        str | None, typer.Option(help="The split of --step, if several are trained on.")
    ] = None,
    sample: Annotated[str | None, typer.Option(help="Say when this sample was seen.")] = None,
    finished: Annotated[
        bool | None, typer.Option("--finished/--unfinished", help=_FINISHED_HELP)
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the audit into this picture.")] = None,
    out: JsonFileFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Who saw which sample how often. Exits with 1 if any was lost, repeated or leaked.

    Example: vlmpack audit logs --plot audit.png
    """
    from vlmpack.audit.verdict import audit_logs
    from vlmpack.report.audit_text import audit_lines, batch_line, verdict

    if step is None and (epoch, split) != (None, None):
        raise SettingsError("--epoch and --split say which step is meant, so give --step too.")
    out, plot = out and writable(out, ".json"), plot and picture_path(plot)
    found = audit_logs(logs, finished=finished)
    result, lines = found.to_dict(), []
    if step is not None:
        batches = found.batches_in_step(step, epoch, split=split)
        result["step_samples"] = found.samples_in_step(step, epoch, split=split)
        result["step_batches"] = [asdict(batch) for batch in batches]
        lines += [batch_line(batch, with_ids=True) for batch in batches]
    if sample is not None:
        batches = found.locate(sample)
        if re.fullmatch(r"-?[0-9]{1,20}", sample):
            batches += found.locate(int(sample))
        result["sample_batches"] = [asdict(batch) for batch in batches]
        places = [f"Sample {sample}: {batch_line(batch, with_ids=False)}" for batch in batches]
        lines += places or [f"Sample {sample} is in no logged batch."]
    if out is not None:
        out.write_text(json.dumps(result, indent=2))
    if as_json:
        print_json(result)
    else:
        print(printable("\n".join([*lines, verdict(found)] if lines else audit_lines(found))))
    if plot is not None:
        from vlmpack.report.audit_plot import plot_audit

        plot_audit(found, plot)
        say(f"Saved {plot}")
    if not found.ok:
        raise typer.Exit(FAULT_FOUND)
