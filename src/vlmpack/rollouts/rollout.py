"""`vlmpack.Rollout`: one episode's tokens, as they were generated, and its media."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from vlmpack.errors import DataError
from vlmpack.sample import AUDIO, IMAGE, VIDEO

SAMPLED = 1 << 30  # over any token's id, and added to one that only looks like a media token


class Media:
    """An image, video or sound as it was given, and what reading it has found so far."""

    def __init__(self, kind: str, value: Any) -> None:
        self.kind, self.value = kind, value
        self.decoded: Any = None

    def __reduce__(self) -> tuple[type, tuple[str, Any]]:
        return Media, (self.kind, self.value)


class Rollout:
    """A prompt and what followed it, as the token ids that the model saw and sampled.

        prompt = vlmpack.Rollout(prompt_ids, images=[image])
        scored = [False] * len(prompt_ids) + [True] * len(answer_ids)
        rollout = vlmpack.Rollout(prompt_ids + answer_ids, scored, images=prompt.images)

    Media is compared by content. Passing on another rollout's `images`, as above, also spares
    decoding and resizing them again.

    Args:
        token_ids: A list, array or tensor of one dimension, with no padding, and with each
            image's tokens written out as the processor writes them.
        scored: For each token, whether its log-probability is wanted. Tool results and later
            questions are usually left unscored. Leave it out for a prompt.
        images: In the order of their tokens: PIL images, arrays, paths or bytes.
        videos: Paths, bytes or lists of frames. A dictionary such as `{"video": path, "fps": 1}`
            gives one its own settings.
        audios: Paths, bytes, or dictionaries with an `array` and a `sampling_rate`. For a model
            that hears a video's sound, list that file here too.
        processed: In place of those three, the processor's tensors for this one rollout, such as
            `pixel_values` and `image_grid_thw`. Its token ids and masks are ignored.

    Attributes:
        token_ids: The ids, as an array.
        scored: The mask, as an array.
        images: The images, in a form that another rollout takes.
        videos: Likewise.
        audios: Likewise.

    Raises:
        DataError: The ids or the mask have the wrong form, or media is given in both ways.
    """

    def __init__(
        self,
        token_ids: Any,
        scored: Any = None,
        images: Any = (),
        videos: Any = (),
        audios: Any = (),
        *,
        processed: Mapping[str, Any] | None = None,
    ) -> None:
        ids = _array(token_ids)
        if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu":
            raise DataError(
                "token_ids must be one sequence of whole numbers that is not empty, but it has "
                f"the shape {list(ids.shape)} and the type {ids.dtype}."
            )
        if not 0 <= ids.min() <= ids.max() < SAMPLED:
            raise DataError(f"token_ids run from {ids.min()} to {ids.max()}. Pass ids, not labels.")
        self.token_ids = ids.astype(np.int32)
        self.is_prompt = scored is None
        mask = np.zeros(len(ids), np.bool_) if scored is None else _array(scored)
        self.scored = mask.astype(np.bool_)
        if mask.shape != ids.shape or (mask != self.scored).any():
            raise DataError(
                f"scored must be true or false for each of the {len(ids):,} tokens, the prompt's "
                f"included, but it has the shape {list(mask.shape)} and the type {mask.dtype}."
            )
        if self.scored[0]:
            raise DataError("The first token is scored, but nothing predicts it. Add the prompt.")
        self.images, self.videos = _media(IMAGE, images), _media(VIDEO, videos)
        self.audios = _media(AUDIO, audios)
        self.processed = processed
        if processed and self.media:
            raise DataError("Give a rollout either its media or processed=, and not both.")

    @property
    def media(self) -> tuple[Media, ...]:
        return self.images + self.videos + self.audios

    def __repr__(self) -> str:
        return f"Rollout({len(self.token_ids)} tokens, {self.scored.sum()} scored)"


def _array(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if torch.is_tensor(values) else np.asarray(values)


def _media(kind: str, given: Any) -> tuple[Media, ...]:
    values = () if given is None else given if isinstance(given, list | tuple) else [given]
    return tuple(each if isinstance(each, Media) else Media(kind, each) for each in values)
