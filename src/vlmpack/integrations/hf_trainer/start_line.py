"""The one line that a trainer prints as it starts: its step, what is on, and the gain to expect."""

from typing import Any

from vlmpack.loading.indexed.loader import Loader
from vlmpack.models.attention.packed import find_decoder
from vlmpack.models.towers.setup import towers_of
from vlmpack.sizing.costs import ModelCosts
from vlmpack.sizing.forecast import forecast_of
from vlmpack.sizing.ways import QuickPreview


def start_line(trainer: Any, *, label_logits: bool) -> str:
    loader, pairs = trainer.train_loader, trainer._loaders.pairs
    settings, options = loader.settings, loader.options
    decoder = find_decoder(trainer.model)
    attention = "" if decoder is None else str(decoder.config._attn_implementation)
    features = {
        "packing": options.packs(settings),
        "shared prefixes": settings.share_prefix or pairs,
        "shared images": settings.share_media,
        "vision cache": _uses_vision_cache(trainer.model, loader),
        "logits at the labels": label_logits,
        "uint8 pixels": options.uint8,
        "per-sample attention": attention.startswith("vlmpack"),
        "FlashAttention": "flash" in attention,
    }
    on = ", ".join(name for name, is_on in features.items() if is_on) or "nothing"
    shape = "rows" if features["packing"] else "unpacked batches"
    rest = f"in {shape} of up to {settings.max_tokens:,} tokens. On: {on}."
    unit = "pairs" if pairs else "samples"
    loader = getattr(loader, "first_step", loader)  # which stands for an IterableDataset
    if not isinstance(loader, Loader):
        return f"vlmpack: a stream's {settings.rows_per_step:,} rows a step, {rest}"
    plan = loader.schedule.plan(loader.epoch)
    if not settings.samples_per_step:
        mean = len(plan.ids) / plan.steps
        return (
            f"vlmpack: about {mean:,.0f} {unit} a step, {rest} With max_tokens, the batch size "
            "counts rows: leave it out, or set samples_per_step, to count samples."
        )
    line = f"vlmpack: {settings.samples_per_step:,} {unit} a step, {rest}"
    if plan.plan is None or not features["packing"]:
        return f"{line} {trainer._loaders.why_unpacked or ''}".strip()
    later = ", and more on images that it has seen" * features["vision cache"]
    return f"{line} {_gain(trainer, QuickPreview(loader.schedule, plan))}{later}."


def _gain(trainer: Any, preview: QuickPreview) -> str:
    """The forecast for each part by itself. Weighing them needs `costs_of`, which takes time."""
    size = trainer.args.per_device_train_batch_size
    forecast = forecast_of(preview, ModelCosts(encoder=1), size)
    padded, _, padding_free = forecast.now
    theirs = padding_free if getattr(trainer, "padding_free", False) else padded
    ours = forecast.then[-1]
    text = (
        f"Expect about {theirs.language_model / ours.language_model:.1f} times the speed of "
        f"{theirs.way} of {size} in the language model's layers"
    )
    return f"{text}, {theirs.tower / ours.tower:.1f} times in the tower" if ours.tower else text


def _uses_vision_cache(model: Any, loader: Any) -> bool:
    asked = loader._vision_cache
    towers = () if asked is False else towers_of(model)
    return any(each.kept_part() and (asked or each.pays()) for each in towers)
