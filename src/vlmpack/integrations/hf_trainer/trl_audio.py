"""A `datasets` set with audio, which TRL would train on without the sound. vlmpack reads it."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from itertools import islice
from typing import Any

import datasets
import numpy as np
from transformers import AutoProcessor

from vlmpack.data.bad_records import ENOUGH_RECORDS, BadRecordPolicy, causes_of
from vlmpack.data.dataset import Dataset
from vlmpack.data.ids import Ids
from vlmpack.data.load import load
from vlmpack.errors import DataError, VlmpackWarning
from vlmpack.integrations.hf_trainer.trl_data import is_trl_data, step_index
from vlmpack.integrations.hf_trainer.trl_stream import Streamed
from vlmpack.integrations.hf_trainer.trl_support import TRL_LENGTH
from vlmpack.sample import AUDIO
from vlmpack.sources import ReadOptions
from vlmpack.sources.containers.memory import DatasetShard
from vlmpack.sources.records.audios import OTHER_NAMES, looks_like_audio
from vlmpack.sources.records.fields import PART_TYPES

_CHATS = ("messages", "conversations", "prompt", "chosen")
_LOOKED_AT = 64  # of examples that the user's code makes, or that are streamed


def with_audio_read(
    model: Any, args: Any, train: Any, held_out: Any, processor: Any, keywords: dict[str, Any]
) -> tuple[Any, Any, Any, Any]:
    """A trainer's arguments, sets and processor. Sets with audio are vlmpack's from here on.

    That is so only if the model takes audio. `keywords` gets the options that `args` imply.
    """
    given = args, train, held_out, processor
    may_hear = isinstance(model, str) or _has_audio_tower(model)
    may_hear = may_hear and (processor is None or hasattr(processor, "feature_extractor"))
    if not (is_trl_data(train) and may_hear and holds_audio(train)):
        return given
    name = model if isinstance(model, str) else model.config.name_or_path
    processor = processor or AutoProcessor.from_pretrained(name)
    if not hasattr(processor, "feature_extractor"):
        return given
    first = next(_examples(train))
    only_answers = getattr(args, "completion_only_loss", None)
    if only_answers is None:  # as TRL decides it
        only_answers = "messages" not in first and "conversations" not in first
    is_all = not (only_answers or getattr(args, "assistant_only_loss", False) or "chosen" in first)
    options: dict[str, Any] = {"train_on": "all" if is_all else "assistant", "allow_urls": True}

    def read(data: Any) -> Any:
        if isinstance(data, datasets.IterableDataset):
            data = list(_undecoded(data))
        return load(data, processor, **options) if is_trl_data(data) or type(data) is list else data

    if isinstance(train, datasets.IterableDataset):
        train = _streamed(_undecoded(train), processor, options)
    else:
        train = read(train)
    if (length := getattr(args, "max_length", None)) not in (None, TRL_LENGTH):
        keywords.setdefault("max_sample_tokens", length)  # on samples, which the batch size counts
        (args := copy(args)).max_length = None
    if type(held_out) is dict or isinstance(held_out, datasets.DatasetDict):
        return args, train, {name: read(data) for name, data in held_out.items()}, processor
    return args, train, read(held_out), processor


def _streamed(examples: Any, processor: Any, options: dict[str, Any]) -> Streamed:
    """The first examples settle how all are read. A few bad ones are left out, as by `load`."""
    trial = load(list(islice(examples, _LOOKED_AT)), processor, max_bad_fraction=1, **options)
    measurer, bad = trial.index.find(0)[0].measurer, set[int]()

    def read(step: list[Any], first: int) -> Dataset:
        index, name = step_index(measurer, step, first)
        ids = Ids(np.flatnonzero(index.tokens))
        data = Dataset(index=index, family=trial.family, ids=ids, sources=((name, 0),))
        if skipped := data.skipped:
            bad.update(first + each.id for each in skipped)
            causes, seen = causes_of(skipped), max(*bad, ENOUGH_RECORDS)
            if not len(data) or len(bad) > BadRecordPolicy().max_bad_fraction * seen:
                raise DataError(
                    f"Too many examples of the IterableDataset are bad {causes} Mend them, or take "
                    "them out with its filter()."
                )
            warnings.warn(f"Left out {len(skipped):,} examples {causes}", VlmpackWarning, 1)
        return data

    return Streamed(examples, read)


def holds_audio(data: Any) -> bool:
    return any(map(_has_audio, _examples(data)))


def _has_audio_tower(model: Any) -> bool:
    return getattr(getattr(model, "config", None), "audio_config", None) is not None


def _undecoded(data: datasets.IterableDataset) -> Any:
    with suppress(ValueError):  # raised where the columns' types are unknown
        return data.decode(False)
    return data


def _examples(data: Any) -> Iterator[Mapping[str, Any]]:
    """As many as can be looked through quickly. No media is decoded."""
    if isinstance(data, datasets.IterableDataset):
        return islice(_undecoded(data), _LOOKED_AT)
    if data.format["type"] == "custom":
        return islice(data, _LOOKED_AT)
    names = {*_CHATS, *PART_TYPES[AUDIO], *OTHER_NAMES}.intersection(data.column_names)
    if not names:
        return iter(())
    return DatasetShard(data.select_columns(sorted(names)), ReadOptions()).records()


def _has_audio(example: Mapping[str, Any]) -> bool:
    if any(_is_given(example.get(name)) for name in PART_TYPES[AUDIO]):
        return True
    chats = (chat for name in _CHATS if isinstance(chat := example.get(name), list))
    contents = (turn.get("content") for chat in chats for turn in chat if isinstance(turn, dict))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    is_inline = any(
        isinstance(part, dict) and part.get("type") in PART_TYPES[AUDIO] for part in parts
    )
    return is_inline or any(looks_like_audio(example.get(name)) for name in OTHER_NAMES)


def _is_given(value: object) -> bool:
    return bool(value) if isinstance(value, str | list | None) else True
