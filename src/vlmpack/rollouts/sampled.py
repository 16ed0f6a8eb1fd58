"""A policy can sample an image's token. That one stands for no image, and is read as text."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from vlmpack.batch import Batch
from vlmpack.errors import BadRecordError
from vlmpack.models.guards import unguarded
from vlmpack.rollouts.rollout import SAMPLED, Rollout

# These embed any media token that has no media as padding.
_AS_PADDING = ("gemma4", "gemma4_unified")


class WithSampledMedia(torch.Tensor):
    """Token ids, of which the sampled media tokens are stored raised by `SAMPLED`.

    A model finds the places for its images by `==`, which misses those. All else sees real ids.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_move = name in ("to", "cpu", "cuda", "pin_memory", "contiguous")
        is_stored = is_move or name in ("eq", "__eq__", "ne", "__ne__", "__get__")

        def plain(ids: torch.Tensor) -> torch.Tensor:
            return unguarded(ids) if is_stored else unguarded(ids) % SAMPLED

        args, kwargs = tree_map_only(cls, plain, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return result.as_subclass(cls) if is_move else result


def choices(rollout: Rollout, places: np.ndarray) -> Iterator[np.ndarray]:
    """Which of the media tokens at `places` may stand for media, from all of them to few.

    One that was sampled is usually scored. In an earlier turn it need not be, but stands alone.
    """
    yield places
    unscored = places[~rollout.scored[places]]
    yield unscored
    for some in (places, unscored):
        gaps = np.diff(some, prepend=-2, append=len(rollout.scored) + 1)
        yield some[(gaps[:-1] == 1) | (gaps[1:] == 1)]


def media_places(rollout: Rollout, places: np.ndarray, count: int) -> np.ndarray:
    """Where the `count` tokens of its media are."""
    for some in choices(rollout, places):
        # What follows the last scored token, such as a whole masked answer, changes no result.
        if len(some) == count or (
            len(some) > count and not (rollout.is_prompt or rollout.scored[some[count] :].any())
        ):
            return some[:count]
    raise BadRecordError(
        "media tokens out of place",
        f"it has {len(places):,} media tokens, but its media takes {count:,}. Pass the ids that "
        "the model was given, all of their media, and the processor that made them.",
    )


def with_sampled_media(batch: Batch, config: Any) -> Batch:
    """The batch with those ids restored that were raised by `SAMPLED` to be collated as text."""
    ids = batch["input_ids"]
    if not (is_sampled := ids >= SAMPLED).any():
        return batch
    assert batch.packed_rows is not None
    batch.packed_rows.targets = (ids % SAMPLED).numpy()
    if getattr(config, "model_type", None) in _AS_PADDING:
        ids = torch.where(is_sampled, config.get_text_config().pad_token_id, ids)
    else:
        ids = ids.as_subclass(WithSampledMedia)
    return replace(batch, arguments=batch.arguments | {"input_ids": ids})
