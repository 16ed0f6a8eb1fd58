"""`vlmpack.Recorder`: log the sample ids that one rank sees."""

import os
import secrets
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import orjson
import xxhash
from numpy.typing import NDArray

from vlmpack.audit.arguments import label, plain_ids, whole_number
from vlmpack.audit.log_format import FORMAT, VERSION, is_training, pack_ids
from vlmpack.distributed.ranks import find_ranks, launched_as
from vlmpack.errors import SettingsError
from vlmpack.skipped import Skipped

AnyBatch = TypeVar("AnyBatch")


class Recorder:
    """Logs which samples each rank trains on, for `vlmpack audit` to judge.

    Make one on every rank. Give each job one folder, and keep it across resumes. It imports no
    torch, and works with any training loop.

        with vlmpack.Recorder("logs") as recorder:
            for batch in recorder.watch(loader.epochs(3)):
                ...

    Args:
        folder: Where it opens a new file.
        rank: The data-parallel rank. By default it comes from the loader that is watched, else from
            torch.distributed or torchrun's variables.
        world_size: The number of data-parallel ranks, found likewise.

    Raises:
        SettingsError: The rank does not lie within the world size.
    """

    def __init__(
        self, folder: str | os.PathLike[str], rank: int | None = None, world_size: int | None = None
    ) -> None:
        ranks = find_ranks(
            None if rank is None else whole_number("rank", rank),
            None if world_size is None else whole_number("world_size", world_size),
        )
        self.rank, self.world_size, process = ranks.rank, ranks.world_size, launched_as()[0]
        self._rank_was_given = rank is not None or world_size is not None
        self._sources: dict[str, str] = {}  # of the latest pass in each split
        self._turns: dict[tuple[str, str], int] = {}  # of the next batch within its step
        self._written_sets: set[str] = set()
        if "://" in os.fspath(folder):
            raise SettingsError(f"{folder}: logs are appended to, so give a folder, not a URL.")
        moment = time.strftime("%Y%m%dT%H%M%S", time.gmtime())
        name = f"{moment}-rank{self.rank}-{secrets.token_hex(4)}.jsonl"
        self.path = Path(folder).expanduser() / name
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("xb")
        except OSError as error:
            raise SettingsError(
                f"Cannot write logs in {folder} ({error}). Give a folder that can be written to."
            ) from error
        self._write(
            format=FORMAT,
            version=VERSION,
            rank=self.rank,
            world_size=self.world_size,
            process=process,
        )

    def record(
        self,
        ids_or_batch: Any,
        *,
        epoch: int | None = None,
        step: int | None = None,
        split: str = "train",
        source: str | None = None,
    ) -> None:
        """Log one batch, in a loop that `watch` does not serve.

        Args:
            ids_or_batch: A `Batch`, or ints or strings in any list, array or tensor.
            epoch: By default the Batch's, else 0.
            step: The optimizer step, counted by epoch or over the job. By default the Batch's; else
                each call is a step.
            split: A name that starts with "train" is trained on, and any other is evaluation. Give
                a second training loader a name of its own, such as "train-stage2".
            source: Names the data that the ids count through. Give it where evaluation ids come
                from another data set, as equal ids otherwise count as overlap.

        Raises:
            SettingsError: An id is neither an int nor a string.
        """
        split = label("split", split)
        source = self._sources.get(split, "") if source is None else label("source", source)
        line: dict[str, Any] = {"split": split} | ({"source": source} if source else {})
        ids = ids_or_batch
        if hasattr(ids_or_batch, "sample_ids"):
            batch = ids_or_batch
            if hasattr(batch, "references") and is_training(split):
                raise SettingsError(
                    f"A PromptLoader's batches are not trained on, but their split is {split!r}. "
                    'Pass split="generation", and source= if their data is not the training set\'s.'
                )
            ids = batch.sample_ids
            epoch = batch.epoch if epoch is None else epoch
            if step is None:
                step = batch.step
                line["turn"] = turn = self._turns.get((split, source), 0)
                self._turns[split, source] = 0 if batch.ends_step else turn + 1
            if batch.skipped:
                line["skipped"] = _pairs(batch.skipped)
        line["epoch"] = whole_number("epoch", 0 if epoch is None else epoch)
        if step is not None:
            line["step"] = whole_number("step", step)
        self._write(**line, ids=plain_ids(ids))

    def watch(
        self, loader: Iterable[AnyBatch], *, split: str | None = None, source: str | None = None
    ) -> Iterator[AnyBatch]:
        """Iterate over a loader, logging each batch and what each epoch should hold.

        Args:
            loader: A `Loader` or a `Stream`, or its `epochs(n)`.
            split: As in `record`. By default the loader's side of `Dataset.split`, else "train". A
                `PromptLoader` needs a name that is not trained on, such as "generation".
            source: By default a digest of the data. Name it where two streams read different Python
                iterables, which have no digest.

        Returns:
            The loader's batches.
        """
        if isinstance(passes := getattr(loader, "passes", None), Iterator):
            for each in passes:
                yield from self.watch(each, split=split, source=source)
            return
        watched: Any = loader if _is_loader(loader) else None
        if split is None:
            split = "train" if watched is None else watched.role
        split, batches = label("split", split), iter(loader)
        if watched is not None:
            source = self.begin(watched, split=split, source=source)
        source = source or ""
        for batch in batches:
            if not hasattr(batch, "sample_ids"):
                raise SettingsError(
                    f"watch needs vlmpack's batches, but got a {type(batch).__name__}. In any "
                    "other loop, call recorder.record(ids, epoch=epoch, step=step)."
                )
            self.record(batch, split=split, source=source)
            yield batch
        # Where `begin` could log no sets, what was left out is known only now.
        left_out = () if watched is None or watched.epoch_samples() else watched.skipped
        self._write(event="end", split=split, source=source, skipped=_pairs(left_out))

    def begin(self, loader: Any, *, split: str | None = None, source: str | None = None) -> str:
        """Log the start of a pass as `watch` does, for a trainer that iterates by itself.

        Call it after `iter(loader)` and before the first batch is taken. Then `record` each batch.

        Args:
            loader: A `Loader` or a `Stream`.
            split: As in `watch`.
            source: As in `watch`.

        Returns:
            The source's name, to give to `record`.
        """
        if not _is_loader(loader):
            raise SettingsError(
                f"begin needs a Loader or a stream, not a {type(loader).__name__}. For any other "
                "loop, say what an epoch holds with recorder.expect(ids)."
            )
        start = loader.next_pass()
        split = label("split", loader.role if split is None else split)
        source = label("source", start.source if source is None else source)
        sets = {
            what: self._write_set(ids, keep=loader.rank == 0)  # other ranks log the names alone
            for what, ids in loader.epoch_samples().items()
        }
        known = {"batches": start.batches, "samples": start.samples, "sets": sets} if sets else {}
        # An evaluation loader may be sharded in its own way, or not at all.
        ranks = self if self._rank_was_given and is_training(split) else loader
        self._write(
            event="pass",
            split=split,
            rank=int(ranks.rank),
            world_size=int(ranks.world_size),
            source=source,
            epoch=loader.epoch,
            restored=loader.resumed,
            start=[start.step, start.turn],
            **known,
        )
        self._sources[split], self._turns[split, source] = source, start.first_turn
        return source

    def expect(
        self, ids: Any, *, epoch: int | None = None, split: str = "train", source: str = ""
    ) -> None:
        """Say what all ranks together should see in an epoch of your own loop.

        Without this or a `Loader`, a sample that is missing from every epoch goes unnoticed.

        Args:
            ids: List an id twice if it should come twice. A number n stands for `range(n)`.
            epoch: By default, every epoch.
            split: As in `record`.
            source: As in `record`.
        """
        if isinstance(ids, int | np.integer):
            ids = np.arange(whole_number("The number of samples", ids))
        elif isinstance(ids, range):
            ids = np.arange(ids.start, ids.stop, ids.step)
        if not (isinstance(ids, np.ndarray) and ids.dtype.kind == "i" and (ids >= 0).all()):
            ids = plain_ids(ids)
            if all(type(sample) is int and 0 <= sample < 2**63 for sample in ids):
                ids = np.array(ids, np.int64)
        self._write(
            event="expect",
            split=label("split", split),
            source=label("source", source),
            epoch=None if epoch is None else whole_number("epoch", epoch),
            set=self._write_set(ids, keep=self.rank == 0),
        )

    def resume(self, steps: int) -> None:
        """Tell the audit that a checkpoint was loaded, so that it takes back all later steps.

        This also catches a loader's state that is behind or ahead of the model.

        Args:
            steps: The optimizer steps that the loaded model has behind it.
        """
        self._write(event="resume", steps=whole_number("steps", steps))

    def _write_set(self, ids: NDArray[np.integer[Any]] | list[Any], *, keep: bool) -> str:
        if isinstance(ids, list):
            ids = sorted(ids, key=repr)
            name = xxhash.xxh3_64_hexdigest(orjson.dumps(ids))
        else:
            ids = np.ascontiguousarray(ids.ravel(), "<i8")
            ids = ids if (ids[:-1] <= ids[1:]).all() else np.sort(ids)
            name = xxhash.xxh3_64_hexdigest(ids.data)
        if keep and name not in self._written_sets:
            content = {"members": ids} if isinstance(ids, list) else {"chunks": pack_ids(ids)}
            self._write(event="set", name=name, **content)
            self._written_sets.add(name)
        return name

    def _write(self, **line: Any) -> None:
        if self._file.closed:
            raise SettingsError(f"The Recorder of {self.path} is closed. Make a new one.")
        try:
            text = orjson.dumps(line | {"time": time.time()}, option=orjson.OPT_APPEND_NEWLINE)
        except orjson.JSONEncodeError as error:
            raise SettingsError(f"Cannot log these ids ({error}). Use ints or text.") from error
        self._file.write(text)
        self._file.flush()  # so that a kill loses nothing

    def close(self, error: BaseException | None = None) -> None:
        """End the log. Leaving a `with` block does so too.

        Args:
            error: What stopped the job, if it did not finish.
        """
        if not self._file.closed:
            with self._file:
                self._write(event="close", error=None if error is None else type(error).__name__)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)


def _is_loader(batches: object) -> bool:
    """Judged without importing the loaders, which need torch."""
    return hasattr(batches, "next_pass")


def _pairs(skipped: Iterable[Skipped]) -> list[tuple[int, str]]:
    return [(int(entry.id), entry.cause) for entry in skipped]
