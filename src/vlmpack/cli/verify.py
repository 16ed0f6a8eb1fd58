from dataclasses import replace
from typing import Annotated, Any

import typer

from vlmpack.cli.flags import BudgetFlags, DataFlags, JsonFlag, OptionalData
from vlmpack.cli.output import FAULT_FOUND, print_json, say
from vlmpack.errors import printable


def verify(
    model: Annotated[str, typer.Option(help="A model's name on the hub, or its folder.")],
    flags: DataFlags,
    budgets: BudgetFlags,
    source: OptionalData = None,
    attn_implementation: Annotated[
        str | None, typer.Option(help="sdpa, eager, flash_attention_2, or packed for vlmpack's.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="float32, bfloat16, float16 or auto.")] = "auto",
    device: Annotated[str | None, typer.Option(help="Default: cuda if there is one.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Rows in a forward pass.")] = 1,
    varlen: Annotated[
        bool | None, typer.Option(help="Add FlashAttention's cu_seq_lens to batches.")
    ] = None,
    padding: Annotated[str | None, typer.Option(help="max_tokens, longest or none.")] = None,
    pad_to_multiple_of: Annotated[
        int | None, typer.Option(min=1, help="Pad rows to a multiple of this.")
    ] = None,
    logits: Annotated[str | None, typer.Option(help="all or labels.")] = None,
    batches: Annotated[int, typer.Option(min=1, help="Batches to compare.")] = 1,
    tolerance: Annotated[float | None, typer.Option(help="Default: from rounding noise.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check that packed samples give what they give alone, on your model. Exits with 1 if not.

    Without DATA, a few samples are generated. Without --max-tokens, the shortest ones are used.
    The processor is the model's own unless --processor is given.

    Example: vlmpack verify --model HuggingFaceTB/SmolVLM-256M-Instruct --dtype float32
    """
    from vlmpack import verification
    from vlmpack.loading.indexed.loader import Loader
    from vlmpack.models.attention.packed import use_packed_attention
    from vlmpack.report.trees import count_trees
    from vlmpack.verification.setup import generated_records, load_model, short_selection

    shares = bool(budgets.setting_values()["share_prefix"])
    loaded = load_model(model, attention=attn_implementation, dtype=dtype, device=device)
    flags, rows = replace(flags, processor=flags.processor or model), batch_size * batches
    has_images = loaded.config.get_text_config() is not loaded.config
    records: Any = source or generated_records(images=has_images, rows=rows, share_prefix=shares)
    data = flags.load(records, budgets)
    needs_own = shares or data.family.needs.packed_attention or count_trees(data).trees
    if needs_own and attn_implementation is None:
        loaded = use_packed_attention(loaded)
    if budgets.max_tokens is None:
        data, length = short_selection(data, rows)
        budgets = replace(budgets, max_tokens=length + -length % (pad_to_multiple_of or 1))
    given = {**budgets.setting_values(), "varlen": varlen, "padding": padding, "logits": logits}
    given["pad_to_multiple_of"] = pad_to_multiple_of
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    loader = Loader(data, batch_size=batch_size, rank=0, world_size=1, **options)
    say(f"Comparing packed with alone, in batches of {batch_size} x {budgets.max_tokens} tokens.")
    if loaded.device.type == "cpu" and loaded.dtype.itemsize < 4:
        say("16-bit arithmetic is several times slower on many CPUs. If so, give --dtype float32.")
    result = verification.verify(loaded, loader, batches=batches, tolerance=tolerance)
    if as_json:
        print_json(result.to_dict())
    else:
        print(printable(str(result)))
    if not result:
        raise typer.Exit(FAULT_FOUND)
