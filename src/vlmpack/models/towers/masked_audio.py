"""Seams for Qwen's audio models, whose `forward` reads the features' mask and would decode for it.

A hook gives such a model its embeddings with the audio in place. Qwen2-Audio also lacks the method.
"""

from typing import Any

import torch
from transformers import masking_utils
from transformers.modeling_outputs import BaseModelOutput

from vlmpack.models.towers.parts import StandIn

_ARGUMENTS = ("input_features", "feature_attention_mask")


def _qwen2_audio_features(
    self: Any, input_features: Any, feature_attention_mask: Any, **_: Any
) -> BaseModelOutput:
    """What Qwen2-Audio's `forward` does with its clips."""
    tower = self.audio_tower
    mask = feature_attention_mask.to(tower.device)
    positions, tokens = tower._get_feat_extract_output_lengths(mask.sum(-1))
    places = torch.arange(mask.shape[1] // 2, device=mask.device)
    heard = places < positions[:, None]
    like = torch.zeros((*heard.shape, 1), dtype=tower.dtype, device=mask.device)
    bias = masking_utils.create_bidirectional_mask(
        config=tower.config, inputs_embeds=like, attention_mask=heard.long()
    )
    found = self.multi_modal_projector(tower(input_features, attention_mask=bias).last_hidden_state)
    is_token = places[: found.shape[1]] < tokens[:, None]
    return BaseModelOutput(last_hidden_state=found[is_token.to(found.device)])


# By a model's class: its seam, and the modules which that runs.
OWN_SEAMS = {"Qwen2AudioModel": (_qwen2_audio_features, {"audio_tower", "multi_modal_projector"})}


def with_audio_embedded(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook. Without positions, the model needs the mask to make them."""
    features, mask = map(kwargs.get, _ARGUMENTS)
    ids, embeds = kwargs.get("input_ids"), kwargs.get("inputs_embeds")
    is_plain = ids is not None and embeds is None and kwargs.get("position_ids") is not None
    if not (isinstance(mask, StandIn) and is_plain):
        return None
    embeds = model.get_input_embeddings()(ids)
    audio = model.get_audio_features(features, mask, return_dict=True).last_hidden_state
    is_audio = (ids == model.config.audio_token_id)[..., None].to(embeds.device)
    embeds = embeds.masked_scatter(is_audio, audio.to(embeds))
    return args, kwargs | dict.fromkeys(_ARGUMENTS) | {"inputs_embeds": embeds}
