"""Decide, for one pass, which towers' outputs are kept on disk, and tell the workers."""

from collections.abc import Sequence

from torch import nn

from vlmpack.distributed.rendezvous import Rendezvous
from vlmpack.models.towers import shelves
from vlmpack.models.towers.collation import Wanted
from vlmpack.models.towers.setup import read_weights, towers_of
from vlmpack.models.towers.tower import Tower
from vlmpack.models.towers.weights import OUTPUT, steady_part


class Keeping:
    """`vision_cache` for the models that a loader feeds. All ranks make one as a pass begins.

    A wrong decision here costs only time, since each tower is checked again when it runs.
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        vision_cache: bool | None,
        rendezvous: Rendezvous | None,
        *,
        has_reference: bool,
    ) -> None:
        """With `has_reference`, a model may also be run with its adapters off."""
        self._towers: dict[str, list[Tower]] = {}
        for tower in (tower for model in models for tower in towers_of(model)):
            self._towers.setdefault(tower.kind, []).append(tower)
        self._kept, self._skipped = set[str](), set[str]()  # by any model, and by all
        if vision_cache is False:
            return
        for tower in (tower for model in models for tower in read_weights(model)):
            weights = tower.weights
            digests = rendezvous and rendezvous.gather(weights and weights.digest, list)
            if weights and digests:
                weights.share(digests)
        for kind, towers in self._towers.items():
            names = [each.weights and each.weights.shared_digest for each in towers]
            is_worth = [bool(vision_cache or each.pays()) for each in towers]
            keeps = [bool(name) and worth for name, worth in zip(names, is_worth, strict=True)]
            is_adapted = (
                steady_part(towers[0].members(adapters=False)) == OUTPUT != towers[0].kept_part()
            )
            if any(keeps) or (has_reference and is_adapted):
                self._kept.add(kind)
            if all(keeps):
                self._skipped.add(kind)
                towers[0].shelf = shelves.likely_shelf(str(names[0]), towers[0].shelf)

    def wanted(self) -> dict[str, Wanted]:
        """For the next batch to be made. Safe to call from any thread."""
        return {
            kind: Wanted(
                "disk" if kind in self._kept else False,
                towers[0].shelf if kind in self._skipped else None,
            )
            for kind, towers in self._towers.items()
        }
