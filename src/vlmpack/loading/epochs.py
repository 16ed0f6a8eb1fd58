"""`loader.epochs(n)`: the passes of a whole run, as one loop."""

from collections.abc import Iterable, Iterator

from vlmpack.batch import Batch


class Epochs(Iterator[Batch]):
    """The batches of several passes, one after another."""

    def __init__(self, passes: Iterator[Iterable[Batch]]) -> None:
        self.passes = passes  # `Recorder.watch` takes them one by one, to log where each begins
        self._batches = (batch for each in passes for batch in each)

    def __next__(self) -> Batch:
        return next(self._batches)
