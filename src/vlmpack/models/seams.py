"""Where a model turns media into features, and how those divide among the parts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.utils.generic import ModelOutput

from vlmpack.models.encoding.image_layout import ImageLayout

Features = dict[str, torch.Tensor]  # one part's share of a tower's output

_LIST = "[]"  # ends the name of what the model wants as a list
_LAYERED = "deepstack_features"  # has a value for each of several layers
_UNREAD = ("pooler_output", "last_hidden_state", "hidden_states", "attentions")


class NotDivisibleError(Exception):
    """A tower's output is not what the seam describes, so the tower is left to run as usual."""


@dataclass
class TowerOutput(ModelOutput):
    """The fields that models read of a seam's output."""

    last_hidden_state: torch.Tensor | None = None
    pooler_output: Any = None
    deepstack_features: Any = None
    attention_mask: torch.Tensor | None = None
    audio_mel_mask: torch.Tensor | None = None


@dataclass(frozen=True)
class Seam:
    """A model's `get_image_features`, or the same method for another kind of media.

    The `fields` of its output hold a vector for each token of each part, in order. In the
    projector's input, the parts follow each other along `projector_axis`, if that is known.
    """

    fields: tuple[str, ...] = ("pooler_output", _LAYERED)
    projector_axis: int | None = 0

    def samples(self, layouts: Sequence[ImageLayout], places: Sequence[int]) -> list[list[int]]:
        """The parts at `places` as samples, in any order, for `MediaAdapter.arguments`."""
        return [[place] for place in places]

    def length(self, layouts: Sequence[ImageLayout]) -> int | None:
        """That of the pixels' first axis, where the model asks for it before the seam."""
        return None

    def divide(self, output: Mapping[str, Any], layouts: Sequence[ImageLayout]) -> list[Features]:
        """Each part's features, or NotDivisibleError."""
        counts = [sum(layout.runs) for layout in layouts]
        if self.fields[0] not in output or output.keys() - {*self.fields, *_UNREAD}:
            raise NotDivisibleError
        shares = {name: _split(value, counts) for name, value in self._tensors(output)}
        return [{name: own[at] for name, own in shares.items()} for at in range(len(counts))]

    def join(self, parts: Sequence[Features]) -> dict[str, Any]:
        """The output's fields for these parts."""
        fields: dict[str, Any] = {}
        for name in sorted(parts[0]):
            shares = [part[name] for part in parts]
            value = shares if name.endswith(_LIST) else _joined(shares)
            if name.startswith(_LAYERED):
                fields.setdefault(_LAYERED, []).append(value)
            else:
                fields[name.removesuffix(_LIST)] = value
        return fields

    def _tensors(self, output: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
        found = {name: output[name] for name in self.fields if name in output}
        layers = enumerate(found.pop(_LAYERED, ()))
        for name, value in (found | {f"{_LAYERED}.{at:03}": own for at, own in layers}).items():
            if torch.is_tensor(value):
                yield name, value
            elif all(map(torch.is_tensor, value)):
                yield name + _LIST, torch.cat([each.flatten(0, -2) for each in value])
            else:
                raise NotDivisibleError


@dataclass(frozen=True, kw_only=True)
class PaddedSeam(Seam):
    """Its output has a padded row for each part. The field `mask` is `padding` where it pads."""

    mask: str
    padding: bool = False
    projector_axis: int | None = None

    def divide(self, output: Mapping[str, Any], layouts: Sequence[ImageLayout]) -> list[Features]:
        features, mask = output[self.fields[0]], output[self.mask]
        if len(features) != len(layouts):
            raise NotDivisibleError
        counts = enumerate(sum(layout.runs) for layout in layouts)
        return [
            {"features": features[at, :count], "mask": mask[at, :count]} for at, count in counts
        ]

    def join(self, parts: Sequence[Features]) -> dict[str, Any]:
        return {
            self.fields[0]: pad_sequence([part["features"] for part in parts], True),
            self.mask: pad_sequence([part["mask"] for part in parts], True, self.padding),
        }


def _split(features: torch.Tensor, counts: list[int]) -> Sequence[torch.Tensor]:
    """Tiles stay tiles, since some models go by that shape."""
    if prod(features.shape[:-1]) != sum(counts):
        raise NotDivisibleError
    tile = prod(features.shape[1:-1])
    if any(count % tile for count in counts):
        return torch.split(_in_one_row(features), counts, -2)
    return torch.split(features, [count // tile for count in counts])


def _joined(shares: list[torch.Tensor]) -> torch.Tensor:
    if len({each.shape[1:] for each in shares}) == 1:
        return torch.cat(shares)
    return torch.cat(list(map(_in_one_row, shares)), -2)


def _in_one_row(features: torch.Tensor) -> torch.Tensor:
    return features.reshape(*[1] * (features.ndim - 2), -1, features.shape[-1])
