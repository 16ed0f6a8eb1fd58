"""Each sample's loss over many batches and ranks, read by source or from the highest down."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from vlmpack.batch import Batch
from vlmpack.distributed.ranks import Ranks, is_distributed
from vlmpack.errors import SettingsError
from vlmpack.integrations.token_losses import SampleLosses, sample_losses
from vlmpack.loading.base import BaseLoader
from vlmpack.models.calling import Forward, caller
from vlmpack.models.modes import in_mode

T = TypeVar("T")


class SampleLoss(NamedTuple):
    """`loss` is the mean over the sample's label tokens."""

    id: int
    source: str
    loss: float
    label_tokens: int


class Losses(list[SampleLoss]):
    def by_source(self) -> dict[str, float]:
        """Each source's mean over its label tokens."""
        sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for _, source, loss, tokens in self:
            sums[source][0] += loss * tokens
            sums[source][1] += tokens
        return {source: loss / tokens for source, (loss, tokens) in sorted(sums.items())}

    def highest(self, count: int = 10) -> list[SampleLoss]:
        """Any that are not a number come first."""
        return sorted(self, key=lambda each: (each.loss == each.loss, -each.loss, each.id))[:count]

    def __repr__(self) -> str:
        means = ", ".join(f"{source} {loss:.4f}" for source, loss in self.by_source().items())
        return f"Losses({len(self):,} samples; {means})"


class LossLog:
    """Notes losses in one's own loop. Nothing waits for the device until `collect`.

    log.add(outputs, batch)
    print(log.collect(loader.ranks).by_source())
    """

    def __init__(self) -> None:
        self._noted: list[tuple[list[int], list[str], SampleLosses]] = []

    @torch.no_grad()
    def add(self, outputs: Any, batch: Batch) -> None:
        ids = [each for row in batch.sample_ids for each in row]
        sources = [each for row in batch.sources for each in row]
        self._noted.append((ids, sources, sample_losses(outputs, batch)))

    def collect(self, ranks: Ranks | None = None) -> Losses:
        """All since the last call. With `ranks`, every rank must call, and gets those of all."""
        noted, self._noted = self._noted, []
        own = [
            SampleLoss(sample_id, source, loss / tokens, tokens)
            for ids, sources, found in noted
            for sample_id, source, loss, tokens in zip(
                ids, sources, found.loss.tolist(), found.label_tokens.tolist(), strict=True
            )
        ]
        return Losses(sorted(own if ranks is None else from_all_ranks(own, ranks)))


def from_all_ranks(own: list[T], ranks: Ranks) -> list[T]:
    if ranks.world_size == 1:
        return own
    if not is_distributed():
        raise SettingsError(
            f"The loader has {ranks.world_size} ranks, whose results cannot be added up here. Call "
            "init_process_group first, or pass world_size=1."
        )
    found: list[Any] = [None] * dist.get_world_size(ranks.group)
    dist.all_gather_object(found, (ranks.rank, own), group=ranks.group)
    # Tensor-parallel processes have one data rank, and the same results.
    return [each for _, results in sorted(dict(found).items()) for each in results]


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """With no dropout and no gradients. Each module's mode is put back afterwards."""
    with in_mode(model, training=False), torch.no_grad():
        yield


def eval_losses(
    model: torch.nn.Module,
    loader: BaseLoader[Any],
    *,
    device: torch.device | str | None = None,
    forward: Forward | None = None,
) -> Losses:
    """The loss of each sample of one pass, over all ranks. Every rank must call it."""
    log, call = LossLog(), caller(forward)
    with evaluating(model), loader.keeping_epoch():
        for batch in loader:
            log.add(call(model, batch.to(device or next(model.parameters()).device)), batch)
    return log.collect(loader.ranks)
