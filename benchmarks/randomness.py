"""Measures of how random an epoch still is after packing and balancing."""

import numpy as np

from vlmpack.planning.epoch.plan import Plan
from vlmpack.planning.epoch.steps import centred_ranks
from vlmpack.planning.rows import equal_pairs
from vlmpack.planning.sizes import Sizes


def mates_meeting_again(one: Plan, other: Plan) -> float:
    """Of the pairs of samples that share a row in `one`, the share that do in `other`."""
    first, second = (plan.rows.owners()[np.argsort(plan.rows.members)] for plan in (one, other))
    return equal_pairs(first, second) / max(equal_pairs(first, first), 1)


def length_trend(sizes: Sizes, plan: Plan) -> float:
    """The rank correlation between a step's number and its samples' mean length."""
    tokens = plan.rows.totals(sizes.tokens)[plan.table].sum(axis=(1, 2))
    ranks = centred_ranks(tokens / np.maximum(plan.rows.counts()[plan.table].sum(axis=(1, 2)), 1))
    return float(np.corrcoef(ranks, np.arange(plan.steps))[0, 1]) if ranks.any() else 0.0
