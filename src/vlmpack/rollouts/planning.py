"""From a step's items to rows of trees, by the planner that plans a step of any other samples."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vlmpack.models import Family
from vlmpack.models.encoding.encoded import Item
from vlmpack.planning import PlanSettings, Sizes
from vlmpack.planning.epoch.sized_plan import SizedPlan
from vlmpack.planning.prefix_groups import find_groups

Tree = tuple[list[int], Item]  # with the numbers of its rollouts
Pass = list[list[Tree]]  # the rows of one batch


def sizes_of(items: Sequence[Item]) -> Sizes:
    names = ("tokens", "images", "image_tokens")
    columns = {name: [getattr(item.encoded, name) for item in items] for name in names}
    return Sizes(**{name: np.array(values, np.int32) for name, values in columns.items()})  # type: ignore[arg-type]


def find_trees(items: Sequence[Item], family: Family, settings: PlanSettings) -> list[Tree]:
    """Each within the budgets: a group that is too large is divided where the least is lost."""
    if not (settings.share_prefix and items):
        return [([at], item) for at, item in enumerate(items)]
    prefixes = family.encoder.beginnings(items)
    groups = find_groups(prefixes, np.arange(len(items)), sizes_of(items), settings).members
    return [tree for group in groups for tree in _joined(group, items, family)]


def with_at_least(
    count: int, trees: list[Tree], items: Sequence[Item], family: Family
) -> list[Tree]:
    """Large trees are halved, so that a rank with little work has some in each of its passes."""
    trees = list(trees)
    while len(trees) < min(count, len(items)):
        largest = max(range(len(trees)), key=lambda at: len(trees[at][0]))
        ids, _ = trees.pop(largest)
        for half in (ids[: len(ids) // 2], ids[len(ids) // 2 :]):
            trees += _joined(half, items, family)
    return trees


def plan_passes(trees: Sequence[Tree], settings: PlanSettings) -> list[Pass]:
    """As few as hold the trees, but at least `grad_accum`."""
    if not trees:
        return [[[]] for _ in range(settings.grad_accum)]
    sizes, alone = sizes_of([item for _, item in trees]), replace(settings, share_prefix=None)
    plan = SizedPlan(sizes, np.zeros(len(trees), np.int64), alone)
    return [
        [[trees[at] for at in row] for row in plan.batch(0, index) if len(row)] or [[]]
        for index in range(plan.batches)
    ]


def _joined(ids: Sequence[int], items: Sequence[Item], family: Family) -> list[Tree]:
    return family.encoder.join([(at, items[at]) for at in ids], shares_scored=True)
