"""Make nanoVLM exact on packed rows. Copy this file into your checkout of nanoVLM.

Its attention cannot take a mask between samples, so here it runs on one sample at a time, while
the rest of the model runs on whole rows. Checkpoints and `generate` are unchanged.
"""

from functools import partial

import torch


def keep_samples_apart(model):
    """Call this once, before DDP wraps the model."""
    for block in model.decoder.blocks:
        block.attn.forward = partial(attend, block.attn)


def attend(attention, x, cos, sin, attention_mask=None, block_kv_cache=None):
    own = partial(type(attention).forward, attention)
    if not isinstance(attention_mask, list):  # `forward` passes the samples' lengths in its place
        return own(x, cos, sin, attention_mask, block_kv_cache)
    samples = x.flatten(0, 1)[None].split(attention_mask, dim=1)
    outputs = [own(s, cos[:1, : s.shape[1]], sin[:1, : s.shape[1]])[0] for s in samples]
    return torch.cat(outputs, dim=1).view(x.shape), None


def forward(model, batch):
    """The logits and the mean loss. `model` may be wrapped in DDP."""
    ids, lengths = batch["input_ids"], None
    if (positions := batch.get("position_ids")) is not None:  # verify's lone samples have none
        if ids.shape[1] > getattr(model, "module", model).cfg.lm_max_position_embeddings:
            raise ValueError("nanoVLM would rescale this row's positions. Lower max_tokens.")
        starts = positions.diff(prepend=positions[:, :1]) != 1
        if positions[starts].any():
            raise ValueError("Each sample must start at position 0, and share no prefix.")
        lengths = starts.flatten().cumsum(0).bincount()[1:].tolist()
    # Without targets, nanoVLM skips its head.
    targets = batch.get("labels", torch.full_like(ids, -100))
    return model(ids, batch.get("pixel_values"), lengths, targets)
