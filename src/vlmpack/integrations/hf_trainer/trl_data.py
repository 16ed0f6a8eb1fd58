"""Measure the `datasets` sets that a TRL trainer has been given and has prepared."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

import datasets
import numpy as np

from vlmpack.data.dataset import Dataset
from vlmpack.data.ids import Ids
from vlmpack.data.load import measurer_for
from vlmpack.errors import (
    BadRecordError,
    DataError,
    SettingsError,
    UnsupportedModelError,
    VlmpackWarning,
)
from vlmpack.index import Index, Indexer, Measurer
from vlmpack.index.indexed_shard import IndexedShard
from vlmpack.integrations.hf_trainer.trl_examples import ExampleReader
from vlmpack.integrations.hf_trainer.trl_stream import ExampleSteps, Streamed
from vlmpack.loading.base import BaseLoader
from vlmpack.loading.indexed.loader import Loader
from vlmpack.sample import IMAGE
from vlmpack.sources import probe_image
from vlmpack.sources.containers.memory import DatasetShard, ListShard

_TRIAL_EXAMPLES = 3
_EVALUATED_AT_ONCE = 128  # of an iterable's examples
# TRL has rendered a text's chats, so vlmpack need not be able to follow the tokenizer's template.
_ANY_TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"


def is_trl_data(data: object) -> bool:
    return isinstance(data, datasets.Dataset | datasets.IterableDataset)


def step_index(measurer: Measurer, step: list[Any], first: int) -> tuple[Index, str]:
    """The index of one step of an IterableDataset, and its name."""
    shard = ListShard(step, measurer.options, f"the examples from number {first} on")
    part = IndexedShard(shard, measurer, measurer.table(shard.scan()))
    return Index.of_source([part]), shard.name


class TrlData:
    """One trainer's sets as vlmpack Datasets. A sample's id is its example's number."""

    kept_columns: tuple[str, ...] = ()

    def __init__(self, trainer: Any) -> None:
        processor, collator = trainer.processing_class, trainer.data_collator
        self.has_images = hasattr(collator, "processor")
        trainer._set_signature_columns_if_needed()
        keeps_all = self.has_images and not trainer.args.remove_unused_columns
        self._reader = ExampleReader(
            collator=replace(collator, pad_to_multiple_of=None),
            columns=None if keeps_all else tuple(trainer._signature_columns),
            runs_processor=self.has_images,
        )
        options: dict[str, Any] = {"layout": self._reader, "allow_urls": True}
        if not hasattr(processor, "tokenizer"):
            options["processor_kwargs"] = {"chat_template": _ANY_TEMPLATE}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", VlmpackWarning)  # about templates, which TRL renders
            self._measurer = measurer_for(processor, options)
        self.family = self._measurer.family
        if self.family.has_two_way_prompt:
            raise UnsupportedModelError("TRL's tokens do not say where a two-way prompt ends.")
        if self.has_images:
            self._skip_processing(list(islice(trainer.train_dataset, _TRIAL_EXAMPLES)))
        self._measured: dict[int, tuple[Any, Dataset]] = {}

    @property
    def scores_images(self) -> bool:
        """Whether the images' own tokens have loss, as they do by default in TRL."""
        names = ("completion_only_loss", "assistant_only_loss")
        is_sft = self.has_images and hasattr(self._reader.collator, names[0])
        return is_sft and not any(getattr(self._reader.collator, name, False) for name in names)

    def loader(
        self, examples: Any, loader_for: Callable[..., Loader], per_step: int | None
    ) -> BaseLoader[Any]:
        """`per_step` is None for evaluation. Raises DataError if TRL would fail on an example."""
        if not is_trl_data(examples):
            raise SettingsError(f"eval_dataset is a {type(examples).__name__}, not a dataset.")
        own = {"keep_columns": self.kept_columns} if self.kept_columns else {}
        if isinstance(examples, datasets.Dataset):
            return loader_for(self._dataset(examples), **own)

        def read(step: list[Any], first: int) -> Dataset:
            return self._usable(*step_index(self._measurer, step, first))

        return ExampleSteps(Streamed(examples, read), per_step or _EVALUATED_AT_ONCE, loader_for)

    @staticmethod
    def refuse_overlap(train: Dataset, val: Dataset, *, name: str, remedy: str) -> None:
        """Only equal examples count: the script has chosen its own split."""
        if len(twins := np.flatnonzero(np.isin(val.index.hash, train.index.hash))):
            raise DataError(
                f"{len(twins):,} of the {len(val):,} examples in {name} are in train_dataset too, "
                f"which would make its results look better than they are. The first is number "
                f"{twins[0]}. Take them out of one of the two. {remedy}"
            )

    def _dataset(self, examples: Any) -> Dataset:
        if id(examples) not in self._measured:
            source, options = examples, self._measurer.options
            if examples.format["type"] == "custom":
                self._refuse_random_text(examples)
            elif (columns := self._reader.columns) is not None:
                source = examples.select_columns(sorted({*columns} & {*examples.column_names}))
            index = Indexer(measurer=self._measurer).build([DatasetShard(source, options)])
            self._measured[id(examples)] = examples, self._usable(index, "dataset")
        return self._measured[id(examples)][1]

    def _usable(self, index: Index, name: str) -> Dataset:
        if not len(index):
            raise DataError("A dataset has no examples in a form that TRL's collator takes.")
        if bad := [note for note in index.notes() if not index.tokens[note.id]]:
            raise DataError(
                f"{len(bad):,} of {len(index):,} examples cannot be trained on. The first is "
                f"{bad[0].place}: {bad[0].cause}: {bad[0].detail}"
            )
        ids = Ids(np.arange(len(index)))
        return Dataset(index=index, family=self.family, ids=ids, sources=((name, 0),))

    def _skip_processing(self, examples: list[Any]) -> None:
        """Measure without the processor, if that gives these examples the same tokens."""
        exact = self._reader
        quick = replace(
            exact, collator=replace(exact.collator, processor=None), runs_processor=False
        )
        shard = ListShard(examples, self._measurer.options)
        for _, sample in shard.scan():
            try:
                if isinstance(sample, BadRecordError):
                    raise sample
                expected = self._tokens(exact, sample)
            except BadRecordError as error:  # now, and not once all is measured
                raise DataError(
                    f"TRL cannot train on one of the first examples: {error}"
                ) from error
            try:
                is_same = self._tokens(quick, sample) == expected
            except (BadRecordError, AttributeError):
                is_same = False
            if not is_same:
                return
        self._reader = quick
        self._measurer = replace(self._measurer, options=replace(shard._options, layout=quick))

    def _tokens(self, reader: ExampleReader, sample: Any) -> list[Any]:
        sizes = [probe_image(image, self._measurer.options).size for image in sample.images]
        layouts = [self.family.cached_layout(IMAGE, size, len(sizes) == 1) for size in sizes]
        found = reader.tokens(reader.parts(sample.record)[0], self.family, sizes, layouts)
        return [(ids.tolist(), scored.tolist()) for ids, scored in found]

    def _refuse_random_text(self, examples: Any) -> None:
        for at in range(min(len(examples), _TRIAL_EXAMPLES)):
            if len({self._reader(examples[at]).turns[0].text for _ in range(4)}) > 1:
                raise SettingsError(
                    "The dataset's transform gives an example other text each time it is read, "
                    "and vlmpack reads the text once. Apply it with map(), or pass "
                    "dataset.to_iterable_dataset().map(...), which is read anew in each epoch."
                )
