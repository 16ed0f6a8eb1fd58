from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vlmpack.cli.dry_run import DryRunFlags
from vlmpack.cli.flags import DEFAULT_PROCESSOR, DataFlags, JsonFlag, OptionalData, PlanFlags
from vlmpack.cli.output import console, print_json, say, writable

if TYPE_CHECKING:
    from vlmpack.report.snippet import LoadArguments


def report(
    planning: PlanFlags,
    dry_run: DryRunFlags,
    flags: DataFlags,
    source: OptionalData = None,
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("report.html"),
    suggest: Annotated[bool, typer.Option(help="Suggest budgets, by packing a few times.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """All strategies side by side, with samples and the code to paste, as one HTML page.

    Example: vlmpack report train.parquet --max-tokens 4096 --max-images 32 --world-size 8
    """
    from vlmpack.report.contents import gather
    from vlmpack.report.page import render
    from vlmpack.report.plan_text import print_summary

    out = writable(out, ".html", ".htm")
    preview = dry_run.preview(source, flags, planning)
    contents = gather(preview, _origin(source, flags, planning, dry_run), suggest=suggest)
    out.write_bytes(render(contents))
    if as_json:
        print_json(contents.to_dict() | {"page": str(out)})
    else:
        print_summary(contents.summary, console())
    say(f"Saved {out}")


def _origin(
    source: str | None, flags: DataFlags, planning: PlanFlags, dry_run: DryRunFlags
) -> "LoadArguments":
    from vlmpack.report.snippet import LoadArguments

    if source is None:
        return LoadArguments(source=str(dry_run.sizes), epoch=dry_run.epoch)
    options = {
        name: value for name, value in flags.options().items() if name != "allow_urls" or value
    }
    if flags.overlong:
        options |= _given(planning, "max_tokens", "max_images")
    split = _given(dry_run, "eval_fraction", "eval_size", "group_by")
    loading = _given(dry_run, "shard_window", "ranks_per_node")
    return LoadArguments(
        source=source,
        processor=flags.processor or DEFAULT_PROCESSOR,
        fixed_images=_given(flags, "image_size", "image_tokens"),
        options=options,
        split=split and split | {"seed": planning.seed},
        loading=loading if dry_run.dummy_image else loading | {"dummy_image": False},
        epoch=dry_run.epoch,
    )


def _given(group: object, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(group, name)) is not None}
