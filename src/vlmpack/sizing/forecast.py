"""How much less compute a plan takes than the batches that the user runs now."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmpack.data.preview import Preview
from vlmpack.planning import Sizes
from vlmpack.planning.settings import whole_number
from vlmpack.planning.stats.summary import row_widths
from vlmpack.sizing.costs import ModelCosts

Floats = NDArray[np.float64]

CURRENT_BATCH_SIZE = 4

_DRAWN = 200_000
_SORTED_TOGETHER = 50  # batches, as in transformers' sampler
_NO_GAIN = 1.03  # below this, a gain is within the estimate's error


@dataclass(frozen=True, kw_only=True)
class Compute:
    """One way to run an epoch. Its parts are shares of the total for padded batches."""

    way: str
    tower: float
    language_model: float
    attention: float
    output_layer: float
    waiting: float

    @property
    def total(self) -> float:
        return self.tower + self.language_model + self.attention + self.output_layer + self.waiting


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """`now` has three ways to batch without vlmpack. Each of `then` adds to the one before."""

    model: str
    batch_size: int
    now: list[Compute]
    then: list[Compute]

    @property
    def gains(self) -> dict[str, float]:
        """What each of vlmpack's ways gains by itself. Packing is set against padded batches."""
        before = [self.now[0], *self.then]
        return {b.way: a.total / b.total for a, b in zip(before, self.then, strict=False)}

    @property
    def overall(self) -> dict[str, float]:
        """The gain of all together, over each way of `now`."""
        return {each.way: each.total / self.then[-1].total for each in self.now}

    def lines(self) -> list[str]:
        packed, *others = self.then
        against = (
            f"{gain_text(each.total / packed.total)} against {each.way}" for each in self.now
        )
        lines = [f"{packed.way}: {', '.join(against)}"]
        lines += [f"{each.way}: {gain_text(self.gains[each.way])}" for each in others]
        if others:
            overall = (f"{gain_text(gain)} against {way}" for way, gain in self.overall.items())
            lines.append(f"together: {', '.join(overall)}")
        basis = (
            f"estimated compute of {self.model}" if self.model else "tokens, as no model is known"
        )
        return [*lines, f"counted in {basis}, for batches of {self.batch_size} now"]

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"gains": self.gains, "overall": self.overall}


def gain_text(gain: float) -> str:
    if 1 / _NO_GAIN < gain < _NO_GAIN:
        return "no gain"
    return f"{gain:.2f}x" if gain > 1 else f"slower ({gain:.2f}x)"


def forecast_of(preview: Preview, costs: ModelCosts, batch_size: int) -> Forecast:
    """The batches of now are simulated on the same ranks, on a random draw of large data."""
    batch_size, settings = whole_number("the current batch size", batch_size, 1), preview.settings
    samples = preview.sizes.take(preview.sample_rows.members)
    # As many samples in a step as the plan has, since accumulation evens out the ranks.
    grad_accum = max(round(len(samples) / preview.plan.steps / settings.world_size / batch_size), 1)
    drawn = samples.take(np.random.default_rng(0).permutation(len(samples))[:_DRAWN])
    now = {
        way: _batched(drawn, costs, way, (batch_size, grad_accum, settings.world_size))
        for way in ("padded batches", "length-grouped batches", "padding-free batches")
    }
    then = (
        _packed_ways(preview, costs, samples)
        if settings.is_packed
        else _unpacked_way(preview, costs)
    )
    whole = now["padded batches"].sum()
    names = ("tower", "language_model", "attention", "output_layer", "waiting")

    def shares(ways: dict[str, Floats]) -> list[Compute]:
        parts = {way: (each / whole).tolist() for way, each in ways.items()}
        return [Compute(way=way, **dict(zip(names, parts[way], strict=True))) for way in ways]

    return Forecast(model=costs.name, batch_size=batch_size, now=shares(now), then=shares(then))


def _packed_ways(preview: Preview, costs: ModelCosts, samples: Sizes) -> dict[str, Floats]:
    waits, padding = _overheads(preview, costs)

    def packed(sizes: Sizes, labels: float | None = None) -> Floats:
        parts = _parts(sizes, costs).sum(axis=1) * [1, padding, 1, padding]
        parts[3] = parts[3] if labels is None else labels * costs.output
        return np.append(parts / len(samples), parts.sum() * waits / len(samples))

    ways, shared = {"packing": packed(samples)}, preview.shared_sizes
    if shared is not None and preview.data is not None:
        ways["share_prefix"] = packed(shared)
        if costs.output:
            labels = preview.data.index.label_tokens[preview.ids].sum(dtype=np.int64)
            # Each row of a batch gets logits wherever any of them has a label.
            kept = min(labels * preview.settings.batch_size, shared.tokens.sum(dtype=np.int64))
            ways['logits="labels"'] = packed(shared, float(kept))
    return ways


def _unpacked_way(preview: Preview, costs: ModelCosts) -> dict[str, Floats]:
    """A plan of padded batches, as it is: its model may allow neither packing nor sharing."""
    plan, sizes, settings = preview.plan, preview.planner.sizes, preview.settings
    rows, widths = plan.rows, np.zeros(len(plan.rows), np.int64)
    widths[plan.table.ravel()] = row_widths(sizes, plan)
    lengths = (widths // np.maximum(rows.counts(), 1))[rows.owners()]
    if settings.strategy != "pad" or settings.batch_size > 1:
        costs = _under_mask(costs)
    parts = _parts(replace(sizes.take(rows.members), tokens=lengths), costs)
    work = np.bincount(rows.owners(), parts.sum(axis=0), len(rows))
    total = np.append(parts.sum(axis=1), _waiting(plan.by_step(work)))
    return {f'strategy="{settings.strategy}"': total / len(lengths)}


def _under_mask(costs: ModelCosts) -> ModelCosts:
    """With a padding mask, attention cannot skip the half that is masked as the future."""
    return replace(costs, pair=2 * costs.pair)


def _parts(sizes: Sizes, costs: ModelCosts) -> Floats:
    """The tower, language model, attention and output layer, for each sample or group."""
    tokens = np.maximum(sizes.tokens, 1.0)  # a table of sizes may hold nothing but zeros
    attended = tokens if sizes.attention_tokens is None else sizes.attention_tokens * 1.0
    seen = np.zeros(len(sizes)) if sizes.image_tokens is None else sizes.image_tokens * 1.0
    in_image = seen if sizes.images is None else seen / np.maximum(sizes.images, 1)
    tower = seen * (costs.image_token + costs.tower_pair * in_image)
    causal = attended**2 / 2 * costs.pair
    return np.stack([tower, tokens * costs.token, causal, tokens * costs.output])


def _batched(sizes: Sizes, costs: ModelCosts, way: str, shape: tuple[int, int, int]) -> Floats:
    """The four parts and the waiting, for each sample on average."""
    batch_size, grad_accum, ranks = shape
    order = np.arange(len(sizes))
    if way.startswith("length"):
        order = np.lexsort(
            (-sizes.tokens.astype(np.int64), order // (_SORTED_TOGETHER * batch_size))
        )
    sizes, starts = sizes.take(order), np.arange(0, len(sizes), batch_size)
    if not way.startswith("padding-free") and batch_size > 1:
        longest = np.maximum.reduceat(sizes.tokens, starts).repeat(batch_size)[: len(sizes)]
        sizes, costs = replace(sizes, tokens=longest), _under_mask(costs)
    batches = np.add.reduceat(_parts(sizes, costs), starts, axis=1)
    loads = np.pad(batches.sum(axis=0), (0, -len(starts) % (grad_accum * ranks)))
    waiting = _waiting(loads.reshape(-1, grad_accum, ranks).sum(axis=1))
    return np.append(batches.sum(axis=1) / len(sizes), waiting / len(sizes))


def _waiting(loads: Floats) -> float:
    """From each step's load on each rank."""
    return float((loads.max(axis=1, keepdims=True) - loads).sum())


def _overheads(preview: Preview, costs: ModelCosts) -> tuple[float, float]:
    """The plan's waiting as a share of its work, and its positions for each token."""
    plan, sizes = preview.plan, preview.planner.sizes
    rows = plan.rows
    work = np.bincount(rows.owners(), _parts(sizes, costs).sum(axis=0)[rows.members], len(rows))
    tokens = rows.totals(sizes.tokens)[plan.table].reshape(-1, preview.settings.batch_size)
    tokens = np.maximum(tokens, 1.0)
    padding = tokens.max(axis=1).sum() * tokens.shape[1] / tokens.sum()
    return _waiting(plan.by_step(work)) / work.sum(), float(padding)
