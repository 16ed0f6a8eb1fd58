"""Generate data, compare the strategies on it, and train a tiny model."""

from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from pyarrow import parquet
from rich.console import Console
from rich.table import Table

from vlmpack.data.dataset import Dataset
from vlmpack.data.load import load
from vlmpack.data.preview import preview_data
from vlmpack.demo.data import demo_records
from vlmpack.integrations.loss import eval_loss
from vlmpack.loading.indexed.loader import Loader
from vlmpack.models.attention.packed import use_packed_attention
from vlmpack.models.tiny import tiny_idefics3
from vlmpack.planning import STRATEGIES, PlanSettings
from vlmpack.report.rows_plot import plot_rows
from vlmpack.report.sample_view import draw_sample

SETTINGS = PlanSettings(max_tokens=768, max_images=24, batch_size=4)


def run_demo(folder: Path, samples: int, steps: int, console: Console) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    console.print(f"1. Generating {samples} questions about charts and shapes", style="bold")
    records = demo_records(samples)
    parquet.write_table(pa.Table.from_pylist(records), folder / "train.parquet")
    texts = (text for record in records for turn in record["texts"] for text in turn.values())
    processor, model = tiny_idefics3(texts)
    model = use_packed_attention(model)
    processor.save_pretrained(folder / "model")

    console.print("\n2. Measuring them, from the text and the images' sizes", style="bold")
    data = load(folder / "train.parquet", processor, overlong="skip")
    train, val = data.split(eval_size=samples // 10)
    console.print(f"{train}\n{len(val)} more samples are held out.", soft_wrap=True)
    illustrated = next(i for i in train.ids if train.index.images[i])
    draw_sample(train, illustrated, folder / "sample.png")

    console.print("\n3. Planning with each strategy", style="bold")
    strategies = _compare_strategies(train, folder / "strategies.png", console)

    console.print("\n4. Sharing a picture among the questions about it", style="bold")
    sharing = _share(records, processor, model, console)

    console.print(f"\n5. Training a tiny Idefics3 for {steps} steps", style="bold")
    before = eval_loss(model, _loader(val))
    _train(model, train, steps, console)
    after = eval_loss(model, _loader(val))
    model.save_pretrained(folder / "model")
    console.print(f"The held-out loss went from {before:.2f} to {after:.2f}.")
    console.print(
        f"\nLook at {folder / 'sample.png'} and {folder / 'strategies.png'}. Then try:\n"
        f"  vlmpack plan {folder / 'train.parquet'} --processor {folder / 'model'} "
        "--max-tokens 1024 --world-size 8",
        soft_wrap=True,
    )
    losses = {"eval_loss_before": before, "eval_loss_after": after}
    return {"strategies": strategies, "sharing": sharing, **losses}


def _compare_strategies(data: Dataset, picture: Path, console: Console) -> list[dict[str, Any]]:
    previews = {name: preview_data(data, replace(SETTINGS, strategy=name)) for name in STRATEGIES}
    plot_rows({name: (p.planner.sizes, p.plan) for name, p in previews.items()}, picture)
    summaries = [preview.summary() for preview in previews.values()]
    table = Table("strategy")
    for heading in ("packed rows", "rows", "steps", "padding", "left out"):
        table.add_column(heading, justify="right")
    for s in summaries:
        figures = (s.packed_rows, s.rows, s.steps, f"{s.padding:.1%}", s.left_out)
        table.add_row(s.strategy, *map(str, figures))
    console.print(table)
    console.print(
        f"A row holds {SETTINGS.max_tokens} tokens and {SETTINGS.max_images} tiles, and a step "
        f"{SETTINGS.batch_size} rows. No packing has fewer than {summaries[-1].lower_bound} rows. "
        '"rows", here and in the picture, includes those added to fill the last step.'
    )
    return [summary.to_dict() for summary in summaries]


@torch.no_grad()
def _share(records: list[Any], processor: Any, model: Any, console: Console) -> dict[str, Any]:
    """One record's questions as separate samples, as most question-answering sets have them."""
    record = max(records, key=lambda each: (len(each["images"]) == 1, len(each["texts"])))
    data = load([record | {"texts": [each]} for each in record["texts"][:5]], processor)
    found = {}
    for name, is_on in (("packed", False), ("share_prefix", True)):
        (batch,) = Loader(data, int(data.index.tokens.sum()), share_prefix=is_on)
        tokens, loss = batch["input_ids"].numel(), model(**batch).loss.item()
        console.print(f"{name:>12}: {len(data)} questions take {tokens} tokens, loss {loss:.4f}")
        found[name] = {"tokens": tokens, "loss": loss}
    return found


def _loader(data: Dataset) -> Loader:
    return Loader(
        data, SETTINGS.max_tokens, max_images=SETTINGS.max_images, batch_size=SETTINGS.batch_size
    )


def _train(model: Any, data: Dataset, steps: int, console: Console) -> None:
    loader = _loader(data)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    model.train()
    for step, batch in enumerate(islice(loader.epochs(steps), steps), 1):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0 or step in (1, steps):
            held = sum(map(len, batch.sample_ids))
            console.print(f"step {step:>3}: loss {loss.item():.2f} on {held} samples")
    console.print(str(loader.stats()), soft_wrap=True)
