from dataclasses import replace
from typing import Annotated, Any

import typer

from vlmpack.cli.flags import FlagsOf, Given
from vlmpack.cli.output import FAULT_FOUND, print_json, say
from vlmpack.cli.shared import (
    BudgetFlags,
    DataFlags,
    DeviceFlag,
    DtypeFlag,
    JsonFlag,
    ModelFlag,
    OptionalData,
    load_data,
)
from vlmpack.errors import printable
from vlmpack.loading.options import LoadOptions
from vlmpack.planning.settings import PlanOptions

_CHANGE_A_BATCH = ("varlen", "padding", "pad_to_multiple_of", "logits")


def verify(
    model: ModelFlag,
    flags: DataFlags,
    budgets: BudgetFlags,
    loading: Annotated[Given, FlagsOf(LoadOptions, only=_CHANGE_A_BATCH)],
    source: OptionalData = None,
    attn_implementation: Annotated[
        str | None, typer.Option(help="sdpa, eager, flash_attention_2, or packed for vlmpack's.")
    ] = None,
    dtype: DtypeFlag = "auto",
    device: DeviceFlag = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Rows in a forward pass.")] = 1,
    batches: Annotated[int, typer.Option(min=1, help="Batches to compare.")] = 1,
    tolerance: Annotated[float | None, typer.Option(help="Default: from rounding noise.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check that packed samples give what they give alone, on your model. Exits with 1 if not.

    It prepares the model and shares prefixes as training does, but keeps no tower's output.
    With --attn-implementation it tests plain packing under that attention instead.

    Without DATA, a few samples are generated. Without --max-tokens, the shortest ones are used.
    The processor is the model's own unless --processor is given.

    Example: vlmpack verify --model HuggingFaceTB/SmolVLM-256M-Instruct --dtype float32
    """
    from vlmpack import verification
    from vlmpack.cli.model import load_model
    from vlmpack.loading.indexed.loader import Loader
    from vlmpack.loading.preparing import prepare_model
    from vlmpack.verification.trial_data import generated_records, short_selection

    shares = bool(budgets.get("share_prefix", attn_implementation is None))
    loaded = load_model(model, attention=attn_implementation, dtype=dtype, device=device)
    rows = batch_size * batches
    config = loaded.config
    only_audio = hasattr(config, "audio_config") and not hasattr(config, "vision_config")
    has_images = config.get_text_config() is not config and not only_audio
    turns = 1 if config.model_type == "paligemma" else 2  # it takes no conversation
    records: Any = source or generated_records(
        images=has_images, audio=only_audio, rows=rows, share_prefix=shares, turns=turns
    )
    data = load_data(records, flags, budgets, model)
    if attn_implementation is None:
        given = {"strategy": PlanOptions.strategy} | budgets | loading  # which insists on packing
        prepared = prepare_model(loaded, data.family, given, data, proves=False)
        data, budgets = replace(data, family=prepared.family), {**prepared.chosen, **budgets}
        shares = bool(budgets.get("share_prefix"))
    if "max_tokens" not in budgets:
        data, length = short_selection(data, rows, share_prefix=shares)
        budgets["max_tokens"] = length + -length % (LoadOptions(**loading).pad_to_multiple_of or 1)
    loader = Loader(data, batch_size=batch_size, rank=0, world_size=1, **budgets, **loading)
    shape = f"{batch_size} x {budgets['max_tokens']}"
    say(f"Comparing packed with alone, in batches of {shape} tokens.")
    if loaded.device.type == "cpu" and loaded.dtype.itemsize < 4:
        say("16-bit arithmetic is several times slower on many CPUs. If so, give --dtype float32.")
    result = verification.verify(loaded, loader, batches=batches, tolerance=tolerance)
    if as_json:
        print_json(result.to_dict())
    else:
        print(printable(str(result)))
    if not result:
        raise typer.Exit(FAULT_FOUND)
