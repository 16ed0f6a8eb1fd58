from dataclasses import asdict
from typing import Annotated, Any

import typer

from vlmpack.cli.flags import FlagsOf, Given
from vlmpack.cli.output import print_json, say
from vlmpack.cli.shared import (
    DataArgument,
    DataFlags,
    DeviceFlag,
    GroupSize,
    JsonFlag,
    ModelFlag,
    OverlongFlags,
    load_data,
    only_for_overlong,
)
from vlmpack.extras import require
from vlmpack.integrations.finetune.options import LoraOptions
from vlmpack.planning.settings import PlanOptions

_LOADING = FlagsOf(
    PlanOptions, GroupSize, only=["share_prefix", "max_group_size", "samples_per_step"]
)


def fit(
    source: DataArgument,
    model: ModelFlag,
    flags: DataFlags,
    limits: OverlongFlags,
    loading: Annotated[Given, _LOADING],
    memory_gb: Annotated[float | None, typer.Option(help="Default: all that is free.")] = None,
    margin: Annotated[float, typer.Option(help="The share of that to leave unused.")] = 0.1,
    device: DeviceFlag = None,
    dtype: Annotated[
        str, typer.Option(help="The weights': float32, bfloat16 or auto.")
    ] = "float32",
    bf16: Annotated[bool, typer.Option("--bf16", help="Compute in bfloat16, by autocast.")] = False,
    lora_rank: Annotated[
        int | None, typer.Option(min=1, help="Train a LoRA on the language model's layers.")
    ] = None,
    gradient_checkpointing: Annotated[bool, typer.Option(help="Recompute activations.")] = False,
    logits: Annotated[str, typer.Option(help="all or labels.")] = "labels",
    world_size: Annotated[int, typer.Option(min=1, help="The ranks that share an epoch.")] = 1,
    most_tokens: Annotated[int, typer.Option(min=1, help="The longest rows to try.")] = 32768,
    as_json: JsonFlag = False,
) -> None:
    """Find the largest budgets that a device holds, and the time for an epoch, by real steps.

    Example: vlmpack fit train.parquet --model HuggingFaceTB/SmolVLM-256M-Instruct --lora-rank 16
    """
    import torch

    from vlmpack.cli.model import load_model
    from vlmpack.sizing.fit import fit as search

    if lora_rank:
        require("peft", extra="lora", needed_by="--lora-rank")
    data = load_data(source, flags, only_for_overlong(limits, flags), model)
    loaded = load_model(model, attention=None, dtype=dtype, device=device)
    is_packed = not data.family.needs.refusal
    if gradient_checkpointing:
        loaded.gradient_checkpointing_enable({"use_reentrant": False})
    found = search(
        _with_lora(loaded, lora_rank) if lora_rank else loaded,
        data,
        memory_gb=memory_gb,
        margin=margin,
        most_tokens=most_tokens,
        autocast=torch.bfloat16 if bf16 else None,
        world_size=world_size,
        on_trial=say,
        logits=logits,
        strategy="optimal" if is_packed else "by-length",
        **loading,
    )
    if as_json:
        print_json(asdict(found))
    else:
        print(found)


def _with_lora(model: Any, rank: int) -> Any:
    """The one that `vlmpack train` would make."""
    import peft

    from vlmpack.integrations.finetune.model import lora_config

    return peft.get_peft_model(model, lora_config(model, LoraOptions(lora_r=rank)))
