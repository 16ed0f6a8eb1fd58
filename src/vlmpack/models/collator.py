"""Rows of items to a model's arguments. It reads a family's hooks and data, and no text."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from vlmpack.batch import Batch, sample_lengths_in
from vlmpack.errors import SettingsError, UnsupportedModelError
from vlmpack.models.attention.flash import varlen_arguments
from vlmpack.models.attention.isolation import UNPACKED_REMEDY
from vlmpack.models.encoding.encoded import Item
from vlmpack.models.encoding.image_layout import Picture
from vlmpack.models.family import Family
from vlmpack.models.guards import ForOwnLoss, ForPreparedModel, note_packed
from vlmpack.models.options import CollateOptions
from vlmpack.models.pixels.image_ops import pins
from vlmpack.models.pixels.threads import single_threaded
from vlmpack.models.row_tensors import FRACTIONS, RowArrays, assemble_rows, label_logits
from vlmpack.packed_rows import PACKED_ROWS, PackedRows, Role
from vlmpack.sample import AUDIO, IMAGE

Row = Sequence[tuple[Sequence[int], Item]]  # each tree, with the ids of its samples


class Collator:
    """Safe to call from several threads. A later `family.check_model` does not reach it."""

    def __init__(self, family: Family, options: CollateOptions | None = None) -> None:
        self._family, self._options = copy(family), options or CollateOptions()
        self._adapters = family.media_adapters()
        kinds = self._options.dummy_kinds if self._options.dummy_image else ()
        self._dummies = {  # by the token that each fills
            self._adapters[kind].token: family.encoder.dummy(kind)
            for kind in kinds
            if kind in family.token_ids
        }
        self._undoes = self._options.uint8 and not family.writes_bytes
        self._asked = replace(self._options, uint8=False) if self._undoes else self._options
        if self._undoes and family.image_token:
            own = family.image_arguments([family.encoder.dummy(IMAGE).media], self._asked)
            if getattr(own.get("pixel_values"), "dtype", None) in (torch.uint8, np.uint8):
                self._options, self._undoes = self._asked, False  # its model takes bytes itself

    def batch(self, rows: Sequence[Row], *, length: int | None = None, **fields: Any) -> Batch:
        """These rows, padded to `length` or to the longest. `fields` are the Batch's others."""
        if not rows:
            raise SettingsError("a batch needs at least one row; an empty row is a filler")
        if self._options.padding_free:
            rows, length = [[tree for row in rows for tree in row]], None
        laid, samples = self._laid_out([[item for _, item in row] for row in rows], length)
        leaves, roles = _leaves_and_roles(rows)
        described = PackedRows(laid.position_ids, roles, laid.scored, laid.weights)
        arguments = self._arguments(laid, samples, described)
        is_unlabelled = laid.scored & (laid.labels < 0)  # rejected, or predicted from a fork
        if fields.get("total_weight") is not None or is_unlabelled.any():
            labels = (name for name in arguments if name.endswith("labels"))
            arguments |= {name: arguments[name].as_subclass(ForOwnLoss) for name in labels}
        # A dummy is last in its row and has no loss, so it is like padding here.
        counts = (sum(len(item.encoded.forks) + 1 for _, item in row) for row in rows)
        segments = [own[:count] for own, count in zip(laid.segments, counts, strict=True)]
        signed = np.where(is_unlabelled & described.has_rejected, -laid.weights, laid.weights)
        return Batch(
            arguments=arguments,
            sample_ids=[[int(each) for ids, _ in row for each in ids] for row in rows],
            sample_lengths=list(map(sample_lengths_in, segments, leaves)),
            packed_rows=described,
            segments=segments,
            leaves=leaves,
            weights=self._tensor(self._as_targets(signed)),
            labels_shifted=self._family.shift_labels,
            normalize=self.normalize if self._options.uint8 else None,
            num_label_tokens=fields.pop("num_label_tokens", 0),
            **fields,
        )

    def collate(self, rows: Sequence[Sequence[Item]], length: int | None = None) -> dict[str, Any]:
        """Only the model's arguments, for samples that have no ids."""
        return self.batch([[([0], item) for item in row] for row in rows], length=length).arguments

    def media_arguments(self, samples: Sequence[Sequence[Picture]]) -> dict[str, Any]:
        """Frames that fill the images' token go among the images, in the order of the tokens."""
        arguments: dict[str, Any] = {}
        for token, adapter in {a.token: a for a in reversed(self._adapters.values())}.items():
            own = ([part for part in each if self._token_of(part) == token] for each in samples)
            if found := list(filter(None, own)):
                with torch.autocast("cpu", enabled=False):  # the caller's would round the media
                    arguments |= adapter.arguments(found, self._asked)
        return self._as_bytes(arguments)

    def normalize(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments with uint8 pixels turned into the model's floats, on their device."""
        changed, family = dict(arguments), self._family
        for name, owner in self._owners:
            pixels = arguments.get(name)
            if isinstance(pixels, torch.Tensor) and pixels.dtype == torch.uint8:
                planes = family.planes_of(pixels.as_subclass(torch.Tensor))
                floats = owner.normalization.apply(planes).reshape(pixels.shape)
                changed[name] = floats.as_subclass(type(pixels))
        return changed

    @property
    def _owners(self) -> list[tuple[str, Any]]:
        """The arguments that hold pixels, each with what knows its normalisation."""
        return [("pixel_values", self._family), ("pixel_values_videos", self._family.video)]

    def _as_bytes(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The reverse of `normalize`, wherever that would give the same floats again."""
        for name, owner in self._owners if self._undoes else ():
            floats = arguments.get(name)
            if type(floats) is torch.Tensor and floats.ndim > 1 and owner:
                with suppress(RuntimeError):  # a shape that has no three planes
                    pixels = owner.normalization.undo(self._family.planes_of(floats))
                    arguments[name] = floats if pixels is None else pixels.reshape(floats.shape)
        return arguments

    def _laid_out(
        self, rows: list[list[Item]], length: int | None
    ) -> tuple[RowArrays, list[list[Picture]]]:
        """The rows' tokens, and the media of each sample that has any."""
        family = self._family
        if any(item.encoded.forks for row in rows for item in row):
            family.check_sharing()
        if family.needs.refusal and any(
            len(row) > 1 or row[0].encoded.forks for row in rows if row
        ):
            raise UnsupportedModelError(
                f"{family.needs.refusal}. So it can take only one sequence in a row, and no pairs "
                f"or branches, which keep_reasoning=False leaves out. {UNPACKED_REMEDY}"
            )
        samples = [media for row in rows for item in row for media in item.media_by_sample()]
        if not (family.sees_all_images and any(rows)):
            for dummy in self._dummies_for([part for media in samples for part in media]):
                min(rows, key=lambda row: sum(item.encoded.tokens for item in row)).append(dummy)
                samples += dummy.media_by_sample()
        laid = assemble_rows(
            [[item.encoded.expanded() for item in row] for row in rows],
            pad_id=family.pad_token_id,
            length=length,
            multiple=self._options.pad_to_multiple_of,
        )
        family.needs.check_lengths(laid)
        return family.interleaved(laid, [part for media in samples for part in media]), samples

    def _dummies_for(self, media: Sequence[Picture]) -> list[Item]:
        filled = set(map(self._token_of, media))
        if filled - self._dummies.keys():
            return []  # a row with media of another kind has kept no room for them
        return [dummy for token, dummy in self._dummies.items() if token not in filled]

    def _arguments(
        self, laid: RowArrays, samples: list[list[Picture]], described: PackedRows
    ) -> dict[str, Any]:
        """Packed rows have no `attention_mask`, and `use_cache` is false.

        Only then does a stock model read the samples' boundaries from `position_ids`.
        """
        family, options = self._family, self._options
        parts = [part for media in samples for part in media]
        arguments: dict[str, Any] = {
            "input_ids": laid.input_ids,
            "position_ids": laid.position_ids,
            "labels": self._as_targets(laid.labels),
            "use_cache": False,
            **family.token_arguments(laid, parts),
        }
        if family.needs.refusal:
            del arguments["position_ids"]  # the model knows best how to number a lone sample
        is_unpacked = (options.unpacked or family.needs.refusal) and not described.is_packed
        if is_unpacked and family.is_transformers_model:
            arguments["attention_mask"] = laid.padding_mask()
            if arguments.pop(FRACTIONS, None) is not None:  # which a stock model would pass over
                arguments.pop("position_ids", None)
        else:
            arguments |= self._boundaries(laid, described)
            if self._needs_preparing(laid, described, parts) or FRACTIONS in arguments:
                positions = torch.as_tensor(arguments["position_ids"])
                arguments["position_ids"] = positions.as_subclass(ForPreparedModel)
        if options.logits == "labels" and family.keeps_logits:
            arguments |= label_logits(laid.labels, laid.scored)
        if not laid.scored.any():
            arguments["num_items_in_batch"] = 1  # the loss is then 0 / 1, where a mean is 0 / 0
        with single_threaded():
            arguments = self._as_bytes(arguments) | self.media_arguments(samples)
            return {name: self._tensor(value) for name, value in arguments.items()}

    def _boundaries(self, laid: RowArrays, described: PackedRows) -> dict[str, Any]:
        """What packed rows need besides their positions."""
        family, found = self._family, dict[str, Any]()
        if family.is_transformers_model or described.has_forks:
            found[PACKED_ROWS] = described
            if described.is_packed:
                described.input_ids = laid.input_ids  # which lives on when the batch is moved
                note_packed(laid.input_ids)
        if (self._options.varlen or self._options.padding_free) and not described.has_forks:
            found |= varlen_arguments(laid.cu_seq_lens)
        return found

    def _needs_preparing(
        self, laid: RowArrays, described: PackedRows, parts: Sequence[Picture]
    ) -> bool:
        """Whether a stock model would give some sample another result than it gets alone."""
        family = self._family
        clips = sum(part.layout.kind == AUDIO for part in parts)
        return (
            described.has_forks
            or (family.needs.packed_attention and max(map(len, laid.segments)) > 1)
            or (clips > 1 and family.audio.pads_to_longest)
        )

    def _token_of(self, part: Picture) -> str:
        return self._adapters[part.layout.kind].token

    def _as_targets(self, values: np.ndarray) -> np.ndarray:
        # What rolls round to the end belongs to a first token, which never has loss.
        return np.roll(values, -1, axis=1) if self._family.shift_labels else values

    def _tensor(self, value: Any) -> Any:
        value = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
        return value.pin_memory() if torch.is_tensor(value) and pins(self._options) else value


def _leaves_and_roles(rows: Sequence[Row]) -> tuple[list[list[tuple[int, int]]], list[list[Role]]]:
    """For each branch of each row: its entry in `Batch.leaves`, and its role."""
    leaves: list[list[tuple[int, int]]] = [[] for _ in rows]
    roles: list[list[Role]] = [[] for _ in rows]
    in_batch = 0
    for at, row in enumerate(rows):
        in_row = 0
        for ids, item in row:
            own = item.encoded.leaves or [(sample, 0) for sample in range(len(ids))]
            for leaf, (sample, branch) in enumerate(own):
                leaves[at].append((in_row + sample, branch))
                roles[at].append(Role(in_batch + sample, leaf in item.encoded.rejected))
            in_row, in_batch = in_row + len(ids), in_batch + len(ids)
    return leaves, roles
