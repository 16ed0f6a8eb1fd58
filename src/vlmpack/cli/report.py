from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vlmpack.cli.dry_run import (
    DryRunFlags,
    PlanFlags,
    SuggestFlag,
    asked_preview,
    schedule_options,
    split_options,
)
from vlmpack.cli.flags import picked
from vlmpack.cli.output import console, print_json, say, writable
from vlmpack.cli.shared import DEFAULT_PROCESSOR, DataFlags, JsonFlag, OptionalData, load_options
from vlmpack.errors import SettingsError, printable

if TYPE_CHECKING:
    from vlmpack.data.preview import Preview
    from vlmpack.report.snippet import LoadArguments
    from vlmpack.sizing.costs import ModelCosts


def report(
    planning: PlanFlags,
    dry_run: DryRunFlags,
    flags: DataFlags,
    source: OptionalData = None,
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("report.html"),
    suggest: SuggestFlag = True,
    model: Annotated[
        str | None, typer.Option(help="The model to forecast for. Default: the processor's.")
    ] = None,
    current_batch_size: Annotated[
        int, typer.Option(min=1, help="The samples in a batch as you train now.")
    ] = 4,
    num_train_epochs: Annotated[int, typer.Option(min=1, help="The epochs to forecast for.")] = 1,
    lora_rank: Annotated[
        int | None, typer.Option(min=1, help="Forecast for a LoRA, with all else frozen.")
    ] = None,
    freeze_vision_tower: Annotated[bool, typer.Option(help="Forecast for a frozen tower.")] = False,
    gradient_checkpointing: Annotated[bool, typer.Option(help="Count recomputation.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """The gain over how you train now, the strategies, samples and code, as one HTML page.

    Example: vlmpack report train.parquet --max-tokens 4096 --max-images 32 --world-size 8
    """
    from vlmpack.report.contents import gather
    from vlmpack.report.page import render
    from vlmpack.report.plan_text import print_summary
    from vlmpack.sizing.forecast import forecast_of

    out = writable(out, ".html", ".htm")
    flags = {"processor": model, **flags} if source and model else flags
    preview = asked_preview(source, flags, planning, dry_run)
    how = {
        "freeze_vision_tower": freeze_vision_tower,
        "gradient_checkpointing": gradient_checkpointing,
    }
    costs = _costs(preview, model, flags, lora_rank=lora_rank, **how)
    forecast = forecast_of(preview, costs, current_batch_size, num_train_epochs)
    training = {"lora_r": lora_rank} if lora_rank else {}
    training |= {"num_train_epochs": num_train_epochs} if num_train_epochs > 1 else {}
    origin = replace(_origin(source, flags, planning, dry_run), model=model, training=training)
    contents = gather(preview, origin, suggest=suggest, forecast=forecast)
    out.write_bytes(render(contents))
    if as_json:
        print_json(contents.to_dict() | {"page": str(out)})
    else:
        print_summary(contents.summary, console(), forecast.lines())
    say(f"Saved {out}")
    if contents.command and not as_json:
        print(printable(f"To train a LoRA on this plan, run:\n{contents.command}"))


def _costs(preview: "Preview", model: str | None, flags: DataFlags, **how: Any) -> "ModelCosts":
    from vlmpack.sizing.costs import ModelCosts, costs_of

    if preview.data is None:
        if model:
            raise SettingsError("--model needs DATA, whose images show the vision tower's work.")
        return ModelCosts()
    from vlmpack.models.pretrained import find_config

    config = find_config(model or preview.data.family.made_from, {})
    if config is None and model:
        raise SettingsError(f"Cannot load the configuration of {model!r}. Give a name or a folder.")
    is_fixed = picked(flags, "image_size", "image_tokens")
    if config is None or (is_fixed and not model):
        return ModelCosts()
    return costs_of(config, preview.data, **how)


def _origin(
    source: str | None, flags: DataFlags, planning: PlanFlags, dry_run: DryRunFlags
) -> "LoadArguments":
    from vlmpack.report.snippet import LoadArguments

    epoch = dry_run.get("epoch", 0)
    if source is None:
        return LoadArguments(source=dry_run["sizes"], epoch=epoch)
    return LoadArguments(
        source=source,
        processor=flags.get("processor", DEFAULT_PROCESSOR),
        fixed_images=picked(flags, "image_size", "image_tokens"),
        options=load_options(flags, planning),
        split=split_options(dry_run, planning.get("seed", 0)),
        loading=schedule_options(dry_run),
        epoch=epoch,
    )
