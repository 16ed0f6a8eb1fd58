"""A plan under which each node reads only its own shards, a few at a time.

The shards are shuffled and concatenated. That sequence is cut into one range per node, so that the
ranges pack into nearly equal numbers of rows. Each range is packed one window of shards at a time.
Two nodes need the same shard only if a cut falls inside it.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from vlmpack.planning.epoch.plan import Plan
from vlmpack.planning.epoch.planner import Planner
from vlmpack.planning.epoch.rank_balance import row_costs
from vlmpack.planning.epoch.shard_order import shard_places
from vlmpack.planning.jit import Ints, offsets_of
from vlmpack.planning.packing.optimal import Store
from vlmpack.planning.packing.window import WindowPacker
from vlmpack.planning.rows import Rows, join_rows
from vlmpack.planning.settings import PlanSettings, whole_number
from vlmpack.planning.shuffle import derive_seed, group_by, permutation, shuffle_groups
from vlmpack.planning.sizes import Sizes

_ROUNDS = 4
_EVEN_ENOUGH = 1000  # nodes' row counts may differ by 0.1%
_BLOCK_STEPS = 32
_MAX_LP_WINDOWS = 32  # an LP takes about a second, so more windows get the integer search alone
_FULL_EFFORT_SAMPLES = 1_000_000  # effort is capped here, as every rank packs all windows
_MOST_HASTE = 32


class LocalPlan(Plan):
    """`shard[position]` numbers each sample's shard. Every sample must fit the budgets."""

    def __init__(
        self,
        sizes: Sizes,
        shard: Ints,
        settings: PlanSettings,
        *,
        shard_window: int,
        ranks_per_node: int,
        epoch: int,
        store: Store | None = None,
    ) -> None:
        key = derive_seed(settings.seed, whole_number("epoch", epoch, 0))
        node = replace(settings, world_size=ranks_per_node)
        nodes = settings.world_size // ranks_per_node
        windows = _Windows(sizes, shard, settings, shard_window, nodes, key, store)
        packed = windows.for_nodes()
        self.packed_rows = sum(map(len, packed))
        steps = -(-max(map(len, packed)) // node.rows_per_step)
        share = steps * node.rows_per_step
        rows = join_rows([_split_rows(own, share, derive_seed(key, 1)) for own in packed])

        table: Ints = np.arange(len(rows), dtype=np.int32).reshape(len(packed), share)
        # A block that reached over several windows would need all their shards at once.
        block = min(_BLOCK_STEPS, steps // (4 * windows.most_on_a_node))
        if settings.balances_steps and block > 1:
            cost = row_costs(rows, sizes, settings)
            table = _balance_across_nodes(table, cost, steps, block, derive_seed(key, 2))
        by_step = table.reshape(len(packed), steps, -1).transpose(1, 0, 2)
        super().__init__(rows, by_step.reshape(-1, node.rows_per_step), sizes, node)
        self.settings, self.steps, self.batches = settings, steps, steps * settings.grad_accum
        self.table = self.table.reshape(steps, settings.world_size, -1)


class _Windows:
    """The samples in shard order, with a cache of the packings of ranges of them."""

    def __init__(
        self,
        sizes: Sizes,
        shard: Ints,
        settings: PlanSettings,
        window: int,
        nodes: int,
        key: int,
        store: Store | None,
    ) -> None:
        shard = shard_places(sizes, shard, window, key, settings.shuffle)
        shards = int(shard.max()) + 1
        self._sequence, starts = group_by(shard, shards)
        if settings.shuffle:
            shuffle_groups(self._sequence, starts, derive_seed(key, 3))
        self._sizes, self._nodes, self._key, self._store = sizes, nodes, key, store
        self._one_rank = replace(settings, world_size=1, batch_size=1, grad_accum=1)
        haste = min(max(len(sizes) // _FULL_EFFORT_SAMPLES, 1), _MOST_HASTE)
        self._packer = WindowPacker(self._one_rank, haste=haste)
        self._packed: dict[tuple[int, int], Rows] = {}
        self.most_on_a_node = -(-shards // (nodes * window))
        count = nodes * self.most_on_a_node
        self._boundaries = starts[np.arange(count + 1) * shards // count]
        self._uses_lp = settings.strategy == "optimal" and count <= _MAX_LP_WINDOWS

    def for_nodes(self) -> list[Rows]:
        """Each node's rows. Packs, moves the cuts to even out the row counts, and tries again."""
        nodes, boundaries = self._nodes, self._boundaries
        tokens = offsets_of(np.maximum(self._sizes.tokens[self._sequence], 1))
        cuts: Ints = np.searchsorted(
            tokens, [n * int(tokens[-1]) // nodes for n in range(nodes + 1)]
        )
        best: list[list[Rows]] = []
        for _ in range(_ROUNDS):
            spans = [_spans(start, end, boundaries) for start, end in pairwise(cuts.tolist())]
            found = [[self._pack(*span) for span in own] for own in spans]
            if not best or _most_rows(found) < _most_rows(best):
                best = found
            rows = [len(packing) for own in found for packing in own]
            even = sum(rows) // nodes
            if _most_rows(best) <= even + 1 + even // _EVEN_ENOUGH:
                break
            cuts = _even_cuts([span for own in spans for span in own], rows, tokens, nodes)
        return [join_rows(own) for own in best]

    def _pack(self, start: int, end: int) -> Rows:
        if (start, end) not in self._packed:
            positions = self._sequence[start:end]
            sizes, seed = self._sizes.take(positions), derive_seed(self._key, start) % 2**31
            if self._uses_lp and len(positions):
                plan = Planner(sizes, replace(self._one_rank, seed=seed), self._store).plan()
                rows = plan.rows.take(plan.table.ravel())
            else:
                rows = self._packer.pack(sizes, seed=seed, final=True).rows
            self._packed[start, end] = Rows(positions[rows.members], rows.offsets)
        return self._packed[start, end]


def _spans(start: int, end: int, boundaries: Ints) -> list[tuple[int, int]]:
    """Cut a range into windows. A short one at either end packs badly, so joins its neighbour."""
    margin = int(boundaries[-1]) // (len(boundaries) - 1) // 2
    inner = np.unique(boundaries[(boundaries > start + margin) & (boundaries < end - margin)])
    return list(pairwise([start, *inner.tolist(), end]))


def _even_cuts(spans: list[tuple[int, int]], rows: list[int], tokens: Ints, nodes: int) -> Ints:
    """Cuts that give nodes equal rows, assuming that a window's rows are even over its tokens."""
    before = offsets_of(np.array(rows)) * nodes
    cuts = [0]
    for node in range(1, nodes):
        wanted = node * sum(rows)
        window = int(np.searchsorted(before, wanted, "right")) - 1
        low, high = (int(tokens[edge]) for edge in spans[window])
        part = (high - low) * (wanted - int(before[window])) // (rows[window] * nodes)
        cuts.append(int(np.searchsorted(tokens, low + part)))
    return np.array([*cuts, len(tokens) - 1])


def _most_rows(packings: list[list[Rows]]) -> int:
    return max(sum(map(len, own)) for own in packings)


def _split_rows(rows: Rows, total: int, key: int) -> Rows:
    """Halve rows until there are `total`, then add fillers.

    A half with no image has room for the dummy one, which is no larger than the image it lost.
    """
    while len(rows) < total and len(splittable := np.flatnonzero(rows.counts() > 1)):
        chosen = splittable[permutation(len(splittable), key)[: total - len(rows)]]
        middles = (rows.offsets[chosen] + rows.offsets[chosen + 1]) // 2
        rows = Rows(rows.members, np.sort(np.concatenate([rows.offsets, middles])))
    return rows.with_fillers(total)


def _balance_across_nodes(table: Ints, cost: Ints, steps: int, block: int, key: int) -> Ints:
    """Sort each node's rows by cost within blocks of steps, then shuffle all nodes' steps alike."""
    block_of_step = np.arange(steps) // block
    order = np.lexsort((permutation(steps, key), block_of_step))
    block_of_row = np.repeat(block_of_step, table.shape[1] // steps)
    sorted_rows = [own[np.lexsort((cost[own], block_of_row))] for own in table]
    return np.stack(sorted_rows).reshape(len(table), steps, -1)[:, order].reshape(table.shape)
