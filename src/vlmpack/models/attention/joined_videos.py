"""LLaVA-OneVision's clips of different lengths in one batch.

The model takes clips of one length, and ends each with a learnt newline. So clips of different
lengths are given to it as one, and these hooks put in the newlines between them.
"""

from typing import Any

import torch

from vlmpack.models.guards import ForPreparedModel, unguarded

NEWLINES = "video_newlines"  # true at the last token of each clip but the last


def with_newlines(module: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Called before the model that holds the newline, and again before its language model."""
    if hasattr(module, "image_newline"):
        places, frames = kwargs[NEWLINES], kwargs["pixel_values_videos"]
        frames = unguarded(frames) if type(frames) is ForPreparedModel else frames
        return kwargs | {
            "input_ids": kwargs["input_ids"].masked_fill(places, 0),
            "pixel_values_videos": frames,
            NEWLINES: (places, module),  # a sharded parameter is whole only inside its module
        }
    rest = dict(kwargs)
    (places, owner), embeddings = rest.pop(NEWLINES), kwargs["inputs_embeds"]
    newline = owner.image_newline.to(embeddings)
    return rest | {"inputs_embeds": torch.where(places[..., None], newline, embeddings)}
