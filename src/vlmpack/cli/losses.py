from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from vlmpack.cli.output import picture_path, print_json, say
from vlmpack.cli.shared import (
    BudgetFlags,
    DataArgument,
    DataFlags,
    DeviceFlag,
    DtypeFlag,
    JsonFlag,
    ModelFlag,
    load_data,
)
from vlmpack.errors import printable


def losses(
    source: DataArgument,
    model: ModelFlag,
    flags: DataFlags,
    budgets: BudgetFlags,
    top: Annotated[int, typer.Option(min=1, help="How many samples to list.")] = 10,
    out: Annotated[Path | None, typer.Option(help="A folder for their pictures.")] = None,
    dtype: DtypeFlag = "auto",
    device: DeviceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Give each source's loss, and list the samples with the highest, which are often wrong.

    Example: vlmpack losses val.jsonl --model out/final --top 20 --out worst
    """
    from vlmpack.cli.model import load_model
    from vlmpack.integrations.evaluation.losses import eval_losses
    from vlmpack.loading.indexed.loader import Loader
    from vlmpack.report.sample_view import draw_sample, spans

    if out:
        picture_path(out / "sample.png")  # a mistake shows before the model runs
    data = load_data(source, flags, budgets, model)
    data, is_packed = replace(data, proportions=None), not data.family.needs.refusal
    loaded = load_model(
        model, attention="packed" if is_packed else None, dtype=dtype, device=device
    )
    given = {"max_tokens": int(data.index.tokens.max()), **budgets}
    alone: dict[str, Any] = {"rank": 0, "world_size": 1, "dummy_image": False, "logits": "labels"}
    loader = Loader(data, strategy="optimal" if is_packed else "by-length", **alone | given)
    found = eval_losses(loaded, loader)
    highest: list[dict[str, Any]] = []
    for each in found.highest(top):
        texts = (s.text for s in spans(data, each.id) if s.trained and not s.is_rejected)
        highest.append(each._asdict() | {"place": data.place(each.id), "trained": " ".join(texts)})
        if out:
            draw_sample(data, each.id, picture_path(out / f"sample-{each.id}.png"))
    if out:
        say(f"Saved {len(highest)} pictures in {out}")
    if as_json:
        print_json({"by_source": found.by_source(), "highest": highest})
        return
    for name, loss in found.by_source().items():
        print(printable(f"{name}: {loss:.4f}"))
    for entry in highest:
        print(printable("{loss:7.3f}  sample {id} ({place}): {trained!r:.160}".format(**entry)))
