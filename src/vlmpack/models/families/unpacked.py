"""The general adapter for models that cannot be packed, which get one sample in each row."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vlmpack.errors import VlmpackWarning
from vlmpack.models.encoding.image_layout import Picture
from vlmpack.models.encoding.prefixes import common_length
from vlmpack.models.families.general import EDGE, GeneralFamily, call_with
from vlmpack.models.options import CollateOptions
from vlmpack.models.row_tensors import RowArrays

_OURS = ("input_ids", "attention_mask", "labels")


class UnpackedFamily(GeneralFamily):
    """Calls the processor on each row's images, with one mark in place of each stretch of text.

    What it gives for each token, such as a cross-attention mask, is then stretched over the row.
    """

    name = "unpacked"
    saved_as = ("unpacked", "UnpackedFamily")

    def image_arguments(
        self, samples: Sequence[Sequence[Picture]], options: CollateOptions
    ) -> dict[str, Any]:
        return {}

    def token_arguments(self, rows: RowArrays, pictures: Sequence[Picture]) -> dict[str, Any]:
        if not pictures:
            return {}
        waiting = iter(pictures)
        texts, images = zip(*(self._outline(ids, waiting) for ids in rows.input_ids), strict=True)
        counts = {len(own) for own, row in zip(images, rows.segments, strict=True) if row}
        if self.sees_all_images and len(counts) > 1:
            warnings.warn(
                "this model also attends to the blank images that pad a batch, so a sample's "
                'result depends on how many images the others have. strategy="by-length" batches '
                "only samples with equally many",
                VlmpackWarning,
                stacklevel=2,
            )
        output = call_with(self.processor, texts, images)
        short, is_real = output["input_ids"].numpy(), output["attention_mask"].numpy() != 0
        sources = [
            np.flatnonzero(real)[self._sources(ids, own[real])]
            for ids, own, real in zip(rows.input_ids, short, is_real, strict=True)
        ]
        stretch = np.arange(len(short))[:, None], np.stack(sources)
        return {
            name: value[stretch] if name in self.per_token else value
            for name, value in output.items()
            if name not in _OURS
        }

    def _outline(self, ids: np.ndarray, waiting: Iterator[Picture]) -> tuple[str, list[Any]]:
        """A row's short text, and its images. Images with nothing between them stay adjacent."""
        places, text, images = np.flatnonzero(ids == self.image_token_id), "", []
        end = -2
        while len(places):
            picture = next(waiting)
            own, places = np.split(places, [sum(picture.layout.runs)])
            text += EDGE * bool(own[0] != end + 1) + self._placeholder
            images.append(picture.pixels)
            end = own[-1]
        return text + EDGE, images

    def _sources(self, ids: np.ndarray, short: np.ndarray) -> np.ndarray:
        """For each token, its place in `short`: that of the same token, or else of the mark."""
        marks = [np.flatnonzero(each == self.image_token_id) for each in (ids, short)]
        sources = np.empty(len(ids), np.int64)
        sources[marks[0]] = marks[1]
        starts = [np.append(0, places + 1) for places in marks]
        ends = np.append(marks[0], len(ids)), np.append(marks[1], len(short))
        for gap in np.flatnonzero(starts[0] < ends[0]):
            (start, first), (end, last) = ((a[gap], b[gap]) for a, b in (starts, ends))
            long, few = ids[start:end], short[first:last]
            same, same_end = common_length(long, few), common_length(long[::-1], few[::-1])
            sources[start:end] = min(first + same, last - 1)
            sources[end - same_end : end] = np.arange(last - same_end, last)
            sources[start : start + same] = np.arange(first, first + same)
        return sources
