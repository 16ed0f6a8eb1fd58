"""`vlmpack.PromptLoader`: each sample up to its last answer, in batches that `generate` takes."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from vlmpack.batch import Batch
from vlmpack.data.bad_records import BadRecordPolicy
from vlmpack.data.dataset import Dataset
from vlmpack.data.options import OnError
from vlmpack.data.reading import read_item, read_sample
from vlmpack.distributed.ranks import find_ranks
from vlmpack.errors import BadRecordError, DataError, SettingsError, VlmpackWarning
from vlmpack.models import CollateOptions
from vlmpack.models.attention.joined_videos import NEWLINES
from vlmpack.models.collator import Collator
from vlmpack.models.encoding.encoded import Item
from vlmpack.planning.settings import whole_number
from vlmpack.rollouts.generation import left_padded
from vlmpack.sample import NO_ANSWER

_Parted = tuple[Item, list[int]]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Prompts(Batch):
    """Arguments for `generate`, padded on the left, with one sample a row.

    Attributes:
        references: Each row's answer in the data, without its reasoning. A rank that has run out
            gets a filler, whose row has no id and no reference.
    """

    references: list[str] = field(default_factory=list)


class PromptLoader:
    """Padded batches of prompts, for calling a model's `generate` yourself.

    A prompt is a sample up to its last answer, and ends as it does when the model is deployed.
    Every sample comes once over all ranks, which get equally many batches. Samples of like length
    share a batch, and the longest come first.

    Args:
        data: What `vlmpack.load` returns, without `train_on="all"`.
        batch_size: The prompts in a batch.
        rank: The data-parallel rank. By default it comes from torch.distributed or torchrun.
        world_size: The number of data-parallel ranks, found likewise.
        group: A process group that gives both.
        on_error: "skip" leaves out a sample that proves unreadable, with a warning.

    Raises:
        SettingsError: The data has no prompts to cut, or an argument cannot work.
    """

    def __init__(
        self,
        data: Dataset,
        batch_size: int = 8,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        on_error: OnError = "raise",
    ) -> None:
        if not isinstance(data, Dataset) or not len(data):
            raise SettingsError("Generation needs what vlmpack.load returns, with some samples.")
        if data.family.options.train_on == "all":
            raise SettingsError(
                "With train_on='all' nothing marks where an answer starts. Load the data for "
                "generation without it."
            )
        self.data, self.ranks = data, find_ranks(rank, world_size, group)
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self._policy = BadRecordPolicy(on_error=on_error)
        ids = data.ids.array
        self._ids = ids = ids[np.argsort(-data.index.tokens[ids], kind="stable")]
        groups = [ids]
        if data.family.sees_all_images:  # the blank images that pad a batch would change answers
            counts = data.index.images[ids]
            groups = [ids[counts == count] for count in np.unique(counts)[::-1]]
        size = self.batch_size * self.ranks.world_size
        self._rounds = [own[at : at + size] for own in groups for at in range(0, len(own), size)]

    def __len__(self) -> int:
        return len(self._rounds)

    def __iter__(self) -> Iterator[Prompts]:
        self.ranks.check_current()
        for ids in self._rounds:
            own = ids[self.ranks.rank :: self.ranks.world_size].tolist()
            if parted := dict(self.readable(own)):
                yield self._prompts(parted)
            elif shortest := dict(islice(self.readable(self._ids[::-1].tolist()), 1)):
                filler = self._prompts(shortest)
                yield replace(filler, sample_ids=[[]], sources=[[]], references=[])
            else:
                raise DataError("No sample can be read. Run `vlmpack check --decode` on the data.")

    def readable(self, ids: Sequence[int]) -> Iterator[tuple[int, _Parted]]:
        """Each id with its prompt and its answer's tokens, but for those that are left out."""
        for sample_id in ids:
            try:
                yield sample_id, self._parted(sample_id)
            except BadRecordError as error:
                reason = self._policy.skip(sample_id, error).reason
                warnings.warn(f"No answer is generated for {reason}", VlmpackWarning, stacklevel=1)

    def _prompts(self, parted: dict[int, _Parted]) -> Prompts:
        family, ids = self.data.family, list(parted)
        items, answers = zip(*parted.values(), strict=True)
        found = Collator(family, CollateOptions(unpacked=True)).collate([[each] for each in items])
        if NEWLINES in found:
            raise SettingsError(
                "This model generates only for videos of one length at a time. Use a batch size "
                "of 1, or set num_frames."
            )
        lengths = [item.encoded.tokens for item in items]
        return Prompts(
            arguments=left_padded(found, lengths),
            sample_ids=[[each] for each in ids],
            sample_lengths=[[each] for each in lengths],
            sources=[[self.data.source_of(each)] for each in ids],
            num_label_tokens=0,
            references=[family.encoder.thought_and_text(answer)[1] for answer in answers],
        )

    def _parted(self, sample_id: int) -> _Parted:
        """The prompt, and the last answer's tokens. Of a pair, that is the chosen one."""
        family, index = self.data.family, self.data.index
        branches = family.encoder.branch_items(read_item(index, sample_id))
        item, spans = [each for each in branches if each[0].encoded.labelled.any()][-1]
        encoded = item.encoded
        trained = encoded.scored
        end = int(np.flatnonzero(trained)[-1]) + 1
        start = int(np.flatnonzero(~trained[:end])[-1]) + 1
        before = [span.layout for span in spans if span.start < start]
        sample = read_sample(index, sample_id)
        rest = family.encoder.rest_of_prompt(encoded.ids[:start], sample)
        prompt = replace(
            encoded,
            ids=np.append(encoded.ids[:start], np.array(rest, np.int32)),
            repeats=np.append(encoded.repeats[:start], np.ones(len(rest), np.int32)),
            scored=np.zeros(start + len(rest), np.bool_),
            weights=np.zeros(start + len(rest), np.float32),
            images=sum(layout.tiles for layout in before),
            image_tokens=sum(sum(layout.runs) for layout in before),
            media_counts=(),
        )
        media = item.media[: len(before)]
        answer = [] if sample.turns[-1].text == NO_ANSWER else encoded.ids[start:end].tolist()
        return Item(encoded=prompt, media=media), answer
