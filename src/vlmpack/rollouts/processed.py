"""Media as model arguments, part by part: split from a processor's output, and joined for a batch.

So rollouts that have one image in common share it, even where their other images differ.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from vlmpack.errors import BadRecordError, UnsupportedModelError
from vlmpack.models import CollateOptions, Family, TiledFamily
from vlmpack.models.adapters import MediaAdapter
from vlmpack.models.encoding.image_layout import ImageLayout, Picture, VideoLayout
from vlmpack.models.families.general import GeneralFamily
from vlmpack.models.families.idefics3 import Idefics3Family
from vlmpack.models.families.llava import LlavaNextFamily, OneVisionFamily
from vlmpack.models.families.pixtral import PixtralFamily
from vlmpack.models.families.qwen import QwenFamily
from vlmpack.models.families.qwen_video import Qwen3Video
from vlmpack.models.families.unpacked import UnpackedFamily
from vlmpack.models.guards import ForPreparedModel
from vlmpack.models.row_tensors import TYPE_KEYS
from vlmpack.models.towers.collation import PartsCollator
from vlmpack.rollouts.rollout import Rollout
from vlmpack.rollouts.sampled import choices
from vlmpack.sample import AUDIO, IMAGE, VIDEO

Tensors = dict[str, Tensor]
Pieces = Iterator[tuple[ImageLayout, Tensors]]

_PIXELS, _FRAMES = "pixel_values", "pixel_values_videos"
BY_TOKEN = ("input_ids", "attention_mask", "position_ids", "labels", *TYPE_KEYS)
_UNREAD = ("num_soft_tokens", "num_audio_tokens", "use_audio_in_video")
_WORDS = {VIDEO: ("video", "second_per_grid"), AUDIO: ("audio", "feature")}  # in their names


@dataclass(frozen=True, kw_only=True, slots=True)
class Part(Picture):
    """A picture with its model arguments: those that were `given`, or those `made` so far."""

    given: Tensors | None = None
    made: dict[Hashable, Any] = field(default_factory=dict)


class RolloutCollator(PartsCollator):
    """Takes processed media too, and resizes an image once however many batches it is in."""

    def __init__(self, family: Family, options: CollateOptions) -> None:
        super().__init__(family, options, keeps=True)
        self._adapters = {
            kind: adapter._replace(arguments=partial(_joined, family, adapter))
            for kind, adapter in self._adapters.items()
        }


def split_processed(family: Any, values: dict[str, Any], rollout: Rollout) -> list[Part]:
    """The parts in a rollout's `processed`, kind by kind, from the `values` not `BY_TOKEN`."""
    if isinstance(family, UnpackedFamily):
        raise UnsupportedModelError(
            f"The output of {type(family.processor).__name__} depends on the whole text. Give "
            "the rollouts their images, and not processed=."
        )
    by_kind: dict[str, Tensors] = {}
    try:
        for name, value in values.items():
            if value is not None and not name.startswith(_UNREAD):
                kinds = (kind for kind, words in _WORDS.items() if any(w in name for w in words))
                by_kind.setdefault(next(kinds, IMAGE), {})[name] = torch.as_tensor(value).cpu()
        pieces = [
            piece
            for kind, tensors in by_kind.items()
            if any(each.is_floating_point() and each.numel() for each in tensors.values())
            for piece in _pieces(family, kind, tensors, rollout)
        ]
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise BadRecordError(
            "processed media not understood",
            f"processed holds {', '.join(values)}, which gave {error!r}. Pass all that "
            'the processor returns for this one rollout, with return_tensors="pt".',
        ) from error
    unread = np.zeros(1, np.uint8)  # none at all would mean that they have yet to be decoded
    return [Part(pixels=unread, layout=layout, key=_key(own), given=own) for layout, own in pieces]


def _pieces(family: Any, kind: str, tensors: Tensors, rollout: Rollout) -> Pieces:
    if isinstance(family, QwenFamily) and kind in (IMAGE, VIDEO):
        return _by_grid(family, kind, tensors)
    if kind == IMAGE and isinstance(family, LlavaNextFamily | PixtralFamily):
        return _by_size(family, tensors)
    if kind == IMAGE and isinstance(family, TiledFamily):
        return _by_tile(family, tensors)
    if kind == VIDEO and "video_position_ids" in tensors:  # Gemma 4 takes each frame by itself
        frames = {name: tensors[name] for name in (_FRAMES, "video_position_ids")}
        if frames[_FRAMES].ndim == 4:
            tensors = {name: each.flatten(0, 1)[:, None] for name, each in frames.items()}
        else:
            tensors = frames | {"num_frames_per_video": torch.ones(len(frames[_FRAMES])).long()}
    return _by_run(family, kind, tensors, rollout)


def _by_tile(family: TiledFamily, tensors: Tensors) -> Pieces:
    """The tower takes each tile by itself."""
    layout = ImageLayout(parts=tuple(family.dummy().layout.runs))
    is_idefics = isinstance(family, Idefics3Family)
    for tile in tensors[_PIXELS].flatten(end_dim=-4):
        if not is_idefics or tile.any():  # its batches are padded with tiles of zeros
            yield layout, {_PIXELS: tile[None, None] if is_idefics else tile[None]}


def _by_size(family: Any, tensors: Tensors) -> Pieces:
    sizes = tensors["image_sizes"].reshape(-1, 2)
    for pixels, size in zip(tensors[_PIXELS], sizes, strict=True):
        height, width = size.tolist()
        if isinstance(family, PixtralFamily):
            cell = family.processor.patch_size * family.processor.spatial_merge_size
            layout = ImageLayout(parts=(width // cell,) * (height // cell))
            own = pixels[None, :, :height, :width]
        else:
            layout = family.cached_layout(IMAGE, (width, height), len(sizes) == 1)
            own = pixels[: layout.tiles]
        yield layout, {_PIXELS: own, "image_sizes": size[None]}


def _by_grid(family: QwenFamily, kind: str, tensors: Tensors) -> Pieces:
    name, grids = _PIXELS if kind == IMAGE else _FRAMES, tensors[f"{kind}_grid_thw"]
    times = {name: each for name, each in tensors.items() if "second_per_grid" in name}
    seconds = next(iter(times.values()), torch.ones(len(grids)))
    patch, merge = family.settings["patch_size"], family.settings["merge_size"]
    for at, pixels in enumerate(tensors[name].split(grids.prod(1).tolist())):
        steps, height, width = grids[at].tolist()
        grid, tokens = (height // merge, width // merge), height * width // merge**2
        own = {name: pixels, f"{kind}_grid_thw": grids[at, None]}
        layout = ImageLayout(parts=(tokens,), grid=grid)
        if kind == VIDEO:
            together = family.video.frames_together
            runs = [tokens] * steps if isinstance(family.video, Qwen3Video) else [tokens * steps]
            layout = VideoLayout(
                parts=tuple(runs),
                tiles=steps * together,
                frames=(),
                shapes=((height * patch, width * patch),),
                resample=0,
                rate=together / float(seconds[at]),
            )
            own |= {name: each[at, None] for name, each in times.items()}
        yield layout, own


def _by_run(family: Family, kind: str, tensors: Tensors, rollout: Rollout) -> Pieces:
    """A part for each run of tokens if the tensors have an entry for each, or else one for all."""
    counts = {len(each) for each in tensors.values()}
    like = family.encoder.dummy(kind).media[0].layout
    places = np.flatnonzero(rollout.token_ids == family.token_ids[kind])
    for some in choices(rollout, places):
        runs = list(map(len, np.split(some, np.flatnonzero(np.diff(some) > 1) + 1)))
        if counts == {len(runs)}:
            for at, run in enumerate(runs):
                own = {name: each[at, None] for name, each in tensors.items()}
                yield replace(like, parts=(run,)), own
            return
    yield replace(like, parts=tuple(runs)), tensors


def _key(tensors: Tensors) -> int:
    state = xxhash.xxh3_64()
    for name, each in sorted(tensors.items()):
        state.update(b"%a" % [name, each.shape, each.dtype])
        state.update(each.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return state.intdigest()


def _joined(
    family: Family,
    adapter: MediaAdapter,
    samples: Sequence[Sequence[Picture]],
    options: CollateOptions,
) -> dict[str, Any]:
    parts = [part for sample in samples for part in sample]
    is_known = type(family).__module__.startswith("vlmpack.") and not isinstance(
        family, GeneralFamily
    )
    can_keep = is_known and all(isinstance(p, Part) and p.layout.kind == IMAGE for p in parts)
    if not (can_keep or any(getattr(part, "given", None) for part in parts)):
        return adapter.arguments(samples, options)
    each = [_arguments_of(part, adapter, options) for part in parts]
    found = {name: [own[name] for own in each] for name in each[0] if name != "batch_num_images"}
    if isinstance(family, Idefics3Family):
        return {_PIXELS: torch.cat(found[_PIXELS], 1)}
    if isinstance(family, OneVisionFamily) and _PIXELS in found:
        found["batch_num_images"] = [torch.tensor(list(map(len, samples)))]
    elif isinstance(family, OneVisionFamily) and len({x.shape for x in found[_FRAMES]}) > 1:
        return {_FRAMES: torch.cat(found[_FRAMES], 1).as_subclass(ForPreparedModel)}
    return {name: _padded_and_joined(values) for name, values in found.items()}


def _arguments_of(part: Any, adapter: MediaAdapter, options: CollateOptions) -> Tensors:
    key = part.layout, options.pixels, options.uint8
    if not part.given and key not in part.made:
        made = adapter.arguments([[part]], options)
        part.made[key] = {name: torch.as_tensor(value) for name, value in made.items()}
    found: Tensors = part.given or part.made[key]
    return found


def _padded_and_joined(values: Sequence[Tensor]) -> Tensor:
    if len(shapes := {each.shape[1:] for each in values}) == 1:
        return torch.cat(list(values))
    joined = values[0].new_zeros(sum(map(len, values)), *map(max, zip(*shapes, strict=True)))
    for each, out in zip(values, joined.split(list(map(len, values))), strict=True):
        out[tuple(map(slice, each.shape))] = each
    return joined
