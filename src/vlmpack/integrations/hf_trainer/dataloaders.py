"""Batches in the shape that Trainer expects of a DataLoader, out of accelerate's reach."""

from collections.abc import Callable, Iterator

from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState

from vlmpack.batch import Batch
from vlmpack.integrations.hf_trainer.loaders import Batches


class TrainerDataLoader:
    """`on_start` is called when a pass has begun, before its first batch."""

    def __init__(self, loader: Batches, on_start: Callable[[Batches], None]) -> None:
        self.loader = loader
        self._on_start = on_start
        # Trainer counts samples here. It takes a TypeError from either `len` for a stream.
        self.dataset = loader.epoch_samples().get("expected")

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Batch]:
        batches = self.loader._trainers_pass()
        self._on_start(self.loader)
        return batches


class TrainDataLoader(TrainerDataLoader):
    """Trainer stops at an empty epoch, which a stream that resumes at an epoch's end begins with.

    `if_empty` is then called, and says whether it has moved the loader on to the next epoch.
    """

    def __init__(
        self, loader: Batches, on_start: Callable[[Batches], None], if_empty: Callable[[], bool]
    ) -> None:
        super().__init__(loader, on_start)
        self._if_empty = if_empty

    def __iter__(self) -> Iterator[Batch]:
        is_empty = True
        for batch in super().__iter__():
            is_empty = False
            yield batch
        if is_empty and self._if_empty():
            yield from super().__iter__()


class EvalDataLoader(TrainerDataLoader, DataLoaderStateMixin):  # type: ignore[misc]
    """Tells accelerate which batch is the last, as `batch_eval_metrics` needs to know."""

    _drop_last = True  # no sample is repeated to fill the last batch, so none may be trimmed

    def __iter__(self) -> Iterator[Batch]:
        batches = super().__iter__()
        self.gradient_state = GradientState()
        self.begin()
        try:
            following = next(batches, None)
            while (batch := following) is not None:
                following = next(batches, None)
                self.end_of_dataloader = following is None
                yield batch
        finally:
            self.end()
