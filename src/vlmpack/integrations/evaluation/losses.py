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
    """A list with each sample's `id`, `source`, mean `loss` and `label_tokens`."""

    def by_source(self) -> dict[str, float]:
        """Each source's mean over its label tokens."""
        sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for _, source, loss, tokens in self:
            sums[source][0] += loss * tokens
            sums[source][1] += tokens
        return {source: loss / tokens for source, (loss, tokens) in sorted(sums.items())}

    def highest(self, count: int = 10) -> list[SampleLoss]:
        """Find the samples that the model does worst on, which often have wrong answers.

        Args:
            count: How many.

        Returns:
            The highest first, after any that are not a number.
        """
        return sorted(self, key=lambda each: (each.loss == each.loss, -each.loss, each.id))[:count]

    def __repr__(self) -> str:
        means = ", ".join(f"{source} {loss:.4f}" for source, loss in self.by_source().items())
        return f"Losses({len(self):,} samples; {means})"


class LossLog:
    """Notes each sample's loss in your own loop, without waiting for the device.

    log.add(outputs, batch)
    print(log.collect(loader.ranks).by_source())
    """

    def __init__(self) -> None:
        self._noted: list[tuple[list[int], list[str], SampleLosses]] = []

    @torch.no_grad()
    def add(self, outputs: Any, batch: Batch) -> None:
        """Note a batch's losses.

        Args:
            outputs: The model's output.
            batch: The batch that it was given.
        """
        ids = [each for row in batch.sample_ids for each in row]
        sources = [each for row in batch.sources for each in row]
        self._noted.append((ids, sources, sample_losses(outputs, batch)))

    def collect(self, ranks: Ranks | None = None) -> Losses:
        """Take all that was noted since the last call.

        Args:
            ranks: A loader's `ranks`. Every rank must then call, and gets the losses of all.

        Returns:
            Each sample's loss.
        """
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
    """Run each sample once over all ranks, for its own loss. Every rank must call it.

    Args:
        model: It runs in eval mode, and is left in the mode that it had.
        loader: A `Loader` or a `Stream`.
        device: Where batches go. By default, the model's device.
        forward: `forward(model, batch)` calls a model that has arguments of its own, and returns
            its logits.

    Returns:
        The losses of all ranks, with `by_source()` and `highest()`.
    """
    log, call = LossLog(), caller(forward)
    with evaluating(model), loader.keeping_epoch():
        for batch in loader:
            log.add(call(model, batch.to(device or next(model.parameters()).device)), batch)
    return log.collect(loader.ranks)
