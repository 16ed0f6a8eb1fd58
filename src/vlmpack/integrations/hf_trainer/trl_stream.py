"""A `datasets.IterableDataset` in TRL's steps: each holds the next examples, in their order.

`vlmpack.stream` fills rows, and cannot promise a number of samples. Here every rank reads a whole
step, as in TRL, and a Loader of that one step packs it and gives each rank its rows.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import count, islice, pairwise
from typing import Any, NamedTuple

from vlmpack.batch import Batch
from vlmpack.data.dataset import Dataset
from vlmpack.errors import DataError, RankMismatchError
from vlmpack.loading.base import BaseLoader
from vlmpack.loading.indexed.loader import Loader
from vlmpack.loading.passes import Pass
from vlmpack.loading.prefetch import Background
from vlmpack.loading.state import DIGEST_CHARACTERS, STATE_VERSION, NextPass, check_state
from vlmpack.planning import PlanSettings
from vlmpack.sources import ReadOptions

_KIND = "IterableDataset"


@dataclass(frozen=True)
class StepPosition:
    epoch: int
    steps: int = 0
    batches: int = 0


class _Made(NamedTuple):
    position: StepPosition
    is_last: bool
    sizes: list[Any] | None  # of a step, on its first batch


@dataclass(frozen=True)
class Streamed:
    """`read(step, first)` measures some `examples`, of which the first has the number `first`."""

    examples: Any
    read: Callable[[list[Any], int], Dataset]


class ExampleSteps(BaseLoader[StepPosition]):
    """`packed(data, **options)` is the Loader of one step."""

    def __init__(self, streamed: Streamed, per_step: int, packed: Callable[..., Loader]) -> None:
        def loader_for(step: list[Any], first: int) -> Loader:
            return packed(streamed.read(step, first), shuffle=False, check_ranks=False)

        examples = streamed.examples
        if not (first := list(islice(examples, per_step))):
            raise DataError("The IterableDataset holds no examples.")
        self.first_step = step = loader_for(first, 0)
        super().__init__(step.family, step.role, step.options, (step.rank, step.world_size, None))
        self._fed = step._fed
        self._examples, self._per_step, self._loader_for = examples, per_step, loader_for
        sizes = step.data.fingerprint["sizes"][:DIGEST_CHARACTERS]
        self._identity = {"data": sizes, "samples_per_step": per_step}

    @property
    def settings(self) -> PlanSettings:
        return self.first_step.settings

    def next_pass(self) -> NextPass:
        step = self._next_start.steps
        return NextPass(source=str(self._identity["data"]), step=step, turn=0, first_turn=0)

    def _start_of(self, epoch: int) -> StepPosition:
        return StepPosition(epoch)

    def _save(self, position: StepPosition) -> dict[str, Any]:
        head = {"version": STATE_VERSION, "kind": _KIND, "identity": self._identity}
        return head | asdict(position)

    def _restore(self, state: Mapping[str, Any]) -> StepPosition:
        check_state(state, _KIND, self._identity)
        return StepPosition(state["epoch"], state["steps"], state["batches"])

    def _facts(self, start: StepPosition) -> dict[str, Any]:
        return self._identity | asdict(start)

    def _image_sources(self) -> list[ReadOptions]:
        return []

    def _has_video(self) -> bool:
        return False

    def _traits(self) -> set[str]:
        return set()

    def _batches(self, running: Pass[StepPosition]) -> Generator[tuple[Any, Batch], None, None]:
        ahead = 2 * len(self.first_step) + 2  # Trainer takes a whole step at once
        with closing(Background(self._made(running), ahead=ahead, stop=running.stop)) as made:
            for job, batch in made:
                ranks = running.rendezvous
                if ranks and job.sizes and not ranks.gather(job.sizes, _are_equal):
                    raise RankMismatchError(
                        f"The ranks read different examples for step {batch.step}. Give every rank "
                        "the whole IterableDataset, shuffled with one seed."
                    )
                yield job, batch
        if running.rendezvous is not None:
            running.rendezvous.finish()

    def _made(self, running: Pass[StepPosition]) -> Generator[tuple[_Made, Batch], None, None]:
        start, numbers = running.start, count(running.start.batches)
        for step, (examples, following) in enumerate(pairwise(self._steps(start)), start.steps):
            first = step * self._per_step
            loader = self._loader_for(examples, first)
            loader._outer_keeping = running.keeping
            sizes = [loader.data.fingerprint["sizes"], len(loader)]
            for turn, batch in enumerate(loader, 1):
                is_whole, index = turn == len(loader), next(numbers)
                position = StepPosition(start.epoch, step + is_whole, index + 1)
                ids = [[first + each for each in row] for row in batch.sample_ids]
                yield (
                    _Made(position, is_whole and not following, sizes if turn == 1 else None),
                    replace(batch, sample_ids=ids, epoch=start.epoch, step=step, index=index),
                )

    def _steps(self, start: StepPosition) -> Iterator[list[Any]]:
        """Each step's examples, and then an empty list."""
        if self.role == "train":
            self._examples.set_epoch(start.epoch)
        examples = islice(self._examples, start.steps * self._per_step, None)
        while step := list(islice(examples, self._per_step)):
            yield step
        yield []


def _are_equal(values: list[Any]) -> bool:
    return all(each == values[0] for each in values)
