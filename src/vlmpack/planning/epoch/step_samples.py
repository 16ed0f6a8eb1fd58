"""Choose the samples of each step, for `samples_per_step`. Packing comes afterwards."""

from typing import NamedTuple

import numpy as np

from vlmpack.planning.epoch.shard_order import shard_places
from vlmpack.planning.jit import Ints, compiled, offsets_of
from vlmpack.planning.rows import Rows
from vlmpack.planning.settings import PlanSettings, whole_number
from vlmpack.planning.shuffle import derive_seed, permutation, shuffle_groups
from vlmpack.planning.sizes import Sizes

_LOOK_AHEAD = 32  # groups that are tried for the end of a step, before one is divided


class Shards(NamedTuple):
    """For a local plan: each sample's shard, and how many shards a node reads at a time."""

    of_sample: Ints
    window: int
    nodes: int


def choose_steps(
    sizes: Sizes,
    settings: PlanSettings,
    epoch: int,
    subjects: Rows | None = None,
    shards: Shards | None = None,
    cap: int = 1,
) -> Ints:
    """Each sample's step or, with `shards`, its `step * nodes + node`.

    Every step but the last has `settings.samples_per_step` samples. Each of `subjects` is divided
    into groups of at most `cap`, and a group stays in one step where it fits.
    Without `shards`, the world size plays no part.
    """
    key, count = derive_seed(settings.seed, whole_number("epoch", epoch, 0)), len(sizes)
    groups = Rows.one_each(np.arange(count))
    if subjects is not None and settings.shuffle and cap > 1:
        groups = _divided(subjects, cap, derive_seed(key, 8))
    if settings.shuffle:
        groups = groups.take(permutation(len(groups), key, 7))
    samples, group = groups.members, groups.owners()

    nodes = shards.nodes if shards else 1
    in_step = np.diff(np.arange(0, count, settings.samples_per_step), append=count)
    # The nodes take turns at the samples that do not divide among them.
    turns = (np.arange(nodes)[:, None] + np.arange(len(in_step))) % nodes
    quotas = (in_step + turns) // nodes
    queues: list[Ints] = [np.arange(count)]
    if shards:
        places = shard_places(sizes, shards.of_sample, shards.window, key, settings.shuffle)
        queues = _local_queues(places[samples], quotas.sum(axis=1), shards.window)

    chosen = np.empty(count, np.int64)
    for node, queue in enumerate(queues):
        starts = np.flatnonzero(np.diff(group[queue], prepend=-1))
        steps = np.empty(len(queue), np.int64)
        _deal(starts, np.diff(starts, append=len(queue)), quotas[node], steps)
        chosen[samples[queue]] = steps * nodes + node
    return chosen


def _divided(subjects: Rows, cap: int, key: int) -> Rows:
    """Even groups, drawn at random: neighbours by digest ask alike, and would teach less."""
    members, counts = subjects.members.copy(), subjects.counts()
    shuffle_groups(members, subjects.offsets, key)
    parts = -(-counts // cap)
    subject = np.arange(len(parts)).repeat(parts)
    part = np.arange(len(subject)) - offsets_of(parts)[subject]
    starts = subjects.offsets[subject] + part * counts[subject] // parts[subject]
    return Rows(members, np.append(starts, len(members)))


def _local_queues(shard: Ints, totals: Ints, window: int) -> list[Ints]:
    """Give each node a run of shards, and keep the given order within each window of them."""
    queues: list[Ints] = []
    for own in np.split(np.argsort(shard, kind="stable"), offsets_of(totals)[1:-1]):
        place = shard[own].astype(np.int64) - shard[own[:1]]
        count = int(place.max(initial=0)) + 1
        queues.append(own[np.lexsort((own, place * -(-count // window) // count))])
    return queues


@compiled
def _deal(starts: Ints, counts: Ints, quotas: Ints, steps: Ints) -> None:
    """Fill each step from a queue of groups, which `starts` and `counts` place in `steps`."""
    head = 0
    for step in range(len(quotas)):
        room = quotas[step]
        while room:
            for found in range(head, min(head + _LOOK_AHEAD, len(counts))):
                if counts[found] <= room:
                    for at in range(found, head, -1):
                        starts[at], starts[at - 1] = starts[at - 1], starts[at]
                        counts[at], counts[at - 1] = counts[at - 1], counts[at]
                    break
            taken = min(counts[head], room)
            for at in range(starts[head], starts[head] + taken):
                steps[at] = step
            starts[head] += taken
            counts[head] -= taken
            room -= taken
            head += counts[head] == 0
