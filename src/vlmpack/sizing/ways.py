"""The work for each sample, on average, in each way to run an epoch.

A way's parts are the encoder, the projector, the language model, attention, the output layer, and
the time that ranks wait for each other.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vlmpack.data.preview import Preview
from vlmpack.planning import Sizes
from vlmpack.planning.stats.summary import row_widths
from vlmpack.sizing.costs import ModelCosts

if TYPE_CHECKING:
    from vlmpack.data.epoch_plan import EpochPlan
    from vlmpack.data.schedule import Schedule
    from vlmpack.models.encoding.encoded import Encoded

Floats = NDArray[np.float64]

_TOWER, _LANGUAGE = slice(2), 2
_DRAWN = 200_000
_TREES_DRAWN = 2000  # whose tokens have to be read
_SORTED_TOGETHER = 50  # batches, as in transformers' sampler


class QuickPreview:
    """Stands for a Preview, which takes time as it also plans the epoch with other settings."""

    def __init__(self, schedule: "Schedule", planned: "EpochPlan") -> None:
        assert planned.plan is not None
        self.settings, self.data = schedule.settings, schedule.data
        self.ids, self.plan = planned.ids, planned.plan
        self.sizes, self.shared_sizes = schedule.sizes(self.ids), self.plan.sizes
        self.sample_rows = self.plan.rows.expanded(planned.groups)


AnyPreview: TypeAlias = Preview | QuickPreview


class Draw(NamedTuple):
    """Random samples as other trainers run them, where each answer of a pair is a sequence.

    `owners` gives each sequence's sample, and `scored` is a sample's mean number of scored tokens.
    """

    sequences: Sizes
    owners: NDArray[np.int64]
    scored: float


def draw(preview: AnyPreview) -> Draw:
    members, data = preview.sample_rows.members, preview.data
    drawn = members[np.random.default_rng(0).permutation(len(members))[:_DRAWN]]
    if data is None:
        return Draw(preview.sizes.take(drawn), np.arange(len(drawn)), 0.0)
    from vlmpack.data.trees import count_trees

    if not count_trees(data).trees:
        scored = float(data.index.label_tokens[preview.ids[members]].mean())
        return Draw(preview.sizes.take(drawn), np.arange(len(drawn)), scored)
    drawn = drawn[:_TREES_DRAWN]
    places = map(data.index.find, preview.ids[drawn].tolist())
    trees = [shard.lines.encoded(line) for shard, line in places]
    lengths = list(map(_branch_lengths, trees))
    owners = np.arange(len(trees)).repeat(list(map(len, lengths)))
    sizes = preview.sizes.take(drawn[owners])
    sizes = replace(sizes, tokens=np.concatenate(lengths), attention_tokens=None)
    return Draw(sizes, owners, float(np.mean([each.repeats[each.scored].sum() for each in trees])))


def _branch_lengths(tree: "Encoded") -> list[int]:
    starts, parents = zip((0, -1), *tree.forks, strict=True)
    ends: list[int] = []
    for length, parent in zip(np.diff([*starts, tree.tokens]).tolist(), parents, strict=True):
        ends.append(length + (ends[parent] if parent >= 0 else 0))
    return [end for at, end in enumerate(ends) if at not in parents]


def batched(drawn: Draw, costs: ModelCosts, way: str, shape: tuple[int, int, int]) -> Floats:
    """Without vlmpack. `shape` is the batch size, the batches in a step, and the ranks."""
    (sizes, owners, scored), (batch_size, grad_accum, ranks) = drawn, shape
    count = int(owners[-1]) + 1
    places = np.arange(count)
    if way.startswith("length"):
        longest = np.maximum.reduceat(sizes.tokens, np.searchsorted(owners, places))
        order = np.lexsort((-longest.astype(np.int64), places // (_SORTED_TOGETHER * batch_size)))
        places = np.argsort(order)
    batches = places[owners] // batch_size
    if not way.startswith("padding-free") and (batch_size > 1 or count < len(owners)):
        widths = np.zeros(count, np.int64)
        np.maximum.at(widths, batches, sizes.tokens)
        sizes, costs = replace(sizes, tokens=widths[batches]), _under_mask(costs)
    parts = _parts(sizes, costs)
    loads = np.bincount(batches, parts.sum(axis=0))
    loads = np.pad(loads, (0, -len(loads) % (grad_accum * ranks)))
    waiting = _waiting(loads.reshape(-1, grad_accum, ranks).sum(axis=1))
    return np.append(parts.sum(axis=1) / count, [scored * costs.output, waiting / count])


def planned(preview: AnyPreview, costs: ModelCosts, drawn: Draw) -> dict[str, Floats]:
    """vlmpack's savings within an epoch. Each adds to the one before."""
    settings, samples = preview.settings, preview.sizes.take(preview.sample_rows.members)
    if not settings.is_packed:
        return {f'strategy="{settings.strategy}"': _unpacked(preview, costs, drawn.scored)}
    waits, padding = _overheads(preview, costs)
    alone = drawn.sequences.tokens.sum(dtype=np.float64) / (drawn.owners[-1] + 1)

    def packed(sizes: Sizes, *, tower: float = np.inf, is_cut: bool = False) -> Floats:
        tokens = sizes.tokens.sum(dtype=np.float64) / len(samples)
        parts = _parts(sizes, costs).sum(axis=1) / len(samples) * [1, 1, padding, 1]
        parts[_TOWER] *= min(tower / (parts[_TOWER].sum() or 1), 1)
        # Each row of a batch gets logits wherever any of them has a label.
        read = min(drawn.scored * settings.batch_size, tokens * padding)
        parts[_LANGUAGE] += costs.repeated * max(alone - tokens, 0)
        parts[_LANGUAGE] -= costs.key_sharing * (tokens * padding - read) * is_cut
        work = np.append(parts, read * costs.output)
        return np.append(work, work.sum() * waits)

    ways, shared = {"packing": packed(samples)}, preview.shared_sizes
    if shared is None or preview.data is None:
        return ways
    ways["share_prefix"] = packed(shared)
    tower = ways["packing"][_TOWER].sum()
    if tower:
        rows = preview.sample_rows
        batches = np.empty(len(rows), np.int64)
        batches[preview.plan.table.ravel()] = np.arange(len(rows)) // settings.batch_size
        tower *= _distinct_share(preview, batches[rows.owners()])
        ways["each image once a pass"] = packed(shared, tower=tower)
    if costs.key_sharing:
        ways["key-sharing layers at the labels"] = packed(shared, tower=tower, is_cut=True)
    return ways


def kept(preview: AnyPreview, costs: ModelCosts, before: Floats) -> tuple[Floats, Floats]:
    """The first epoch and a later one, where a frozen tower runs once for each distinct image."""
    members, part = preview.sample_rows.members, slice(2 if costs.kept == "output" else 1)
    once = _parts(preview.sizes.take(members), costs).mean(axis=1)[part] / costs.passes
    first, later = before.copy(), before.copy()
    first[part] = np.minimum(once * _distinct_share(preview, np.zeros_like(members)), before[part])
    later[part] = 0
    for each in (first, later):
        each[-1] *= each[:-1].sum() / before[:-1].sum()
    return first, later


def _distinct_share(preview: AnyPreview, groups: NDArray[np.integer]) -> float:
    """Of the planned samples' image tokens, if each group runs each distinct image once."""
    assert preview.data is not None
    index, ids = preview.data.index, preview.ids[preview.sample_rows.members]
    owners, hashes = index.media_hashes()
    counts = np.bincount(owners, minlength=len(index))
    starts, counts = (counts.cumsum() - counts)[ids], counts[ids]
    places = np.arange(counts.sum()) + (starts - counts.cumsum() + counts).repeat(counts)
    # A sample's image tokens are taken to be divided evenly between its images.
    tokens = (index.image_tokens[ids] / np.maximum(counts, 1)).repeat(counts)
    keys = hashes[places] + groups.astype(np.uint64).repeat(counts)
    return float(tokens[np.unique(keys, return_index=True)[1]].sum() / (tokens.sum() or 1))


def _unpacked(preview: AnyPreview, costs: ModelCosts, scored: float) -> Floats:
    """A plan of padded batches, as it is: its model may allow neither packing nor sharing."""
    plan, sizes, settings = preview.plan, preview.plan.sizes, preview.settings
    rows, widths = plan.rows, np.zeros(len(plan.rows), np.int64)
    widths[plan.table.ravel()] = row_widths(sizes, plan)
    lengths = (widths // np.maximum(rows.counts(), 1))[rows.owners()]
    if settings.strategy != "pad" or settings.batch_size > 1:
        costs = _under_mask(costs)
    parts = _parts(replace(sizes.take(rows.members), tokens=lengths), costs)
    waiting = _waiting(plan.by_step(np.bincount(rows.owners(), parts.sum(axis=0), len(rows))))
    return np.append(parts.mean(axis=1), [scored * costs.output, waiting / len(lengths)])


def _under_mask(costs: ModelCosts) -> ModelCosts:
    """With a padding mask, attention cannot skip the half that is masked as the future."""
    return replace(costs, pair=2 * costs.pair)


def _parts(sizes: Sizes, costs: ModelCosts) -> Floats:
    """The encoder, projector, language model and attention, for each sample or group."""
    tokens = np.maximum(sizes.tokens, 1.0)  # a table of sizes may hold nothing but zeros
    attended = tokens if sizes.attention_tokens is None else sizes.attention_tokens * 1.0
    seen = np.zeros(len(sizes)) if sizes.image_tokens is None else sizes.image_tokens * 1.0
    in_image = seen if sizes.images is None else seen / np.maximum(sizes.images, 1)
    encoder = seen * (costs.encoder + costs.encoder_pair * in_image)
    encoder += 0 if sizes.images is None else sizes.images * costs.window
    causal = attended**2 / 2 * costs.pair
    return np.stack([encoder, seen * costs.projector, tokens * costs.token, causal])


def _waiting(loads: Floats) -> float:
    """From each step's load on each rank."""
    return float((loads.max(axis=1, keepdims=True) - loads).sum())


def _overheads(preview: AnyPreview, costs: ModelCosts) -> tuple[float, float]:
    """The plan's waiting as a share of its work, and its positions for each token."""
    plan, sizes = preview.plan, preview.plan.sizes
    rows = plan.rows
    work = np.bincount(rows.owners(), _parts(sizes, costs).sum(axis=0)[rows.members], len(rows))
    tokens = rows.totals(sizes.tokens)[plan.table].reshape(-1, preview.settings.batch_size)
    tokens = np.maximum(tokens, 1.0)
    padding = tokens.max(axis=1).sum() * tokens.shape[1] / tokens.sum()
    return _waiting(plan.by_step(work)) / work.sum(), float(padding)
