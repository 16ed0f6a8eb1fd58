"""TRL's metrics, as means over all ranks' tokens or pairs since the last log."""

from typing import Any

from torch import Tensor

from vlmpack.batch import Batch
from vlmpack.integrations.evaluation.losses import from_all_ranks


class RunningMeans:
    """Each rank adds up its own. Nothing waits for the device or for other ranks until a log."""

    def __init__(self) -> None:
        self._sums: dict[str, dict[str, tuple[Any, float]]] = {"train": {}, "eval": {}}
        self._tokens_trained = 0

    def add(self, split: str, name: str, total: Tensor | float, count: float) -> None:
        earlier, counted = self._sums[split].get(name, (0.0, 0))
        self._sums[split][name] = earlier + total, counted + count

    def count_tokens(self, batch: Batch, split: str) -> None:
        self._tokens_trained += sum(map(sum, batch.sample_lengths)) * (split == "train")

    def write(self, trainer: Any, split: str) -> None:
        """Into TRL's lists, whose plain means it logs. Every rank must call it."""
        sums, self._sums[split] = self._sums[split], {}
        own = {name: (float(total), count) for name, (total, count) in sums.items()}
        everyones = from_all_ranks([(own, self._tokens_trained)], trainer._ranks)
        for name in own:
            totals, counts = zip(*(each[name] for each, _ in everyones), strict=True)
            trainer._metrics[split][name] = [sum(totals) / (sum(counts) or 1)]
        trainer._metrics[split]["num_tokens"] = [sum(tokens for _, tokens in everyones)]
