"""Saving a state with the batches that follow it, and checking a loader against that."""

import json
from itertools import islice

import pytest
import torch
import xxhash

# The model arguments that are compared. A later release may add others.
ARGUMENTS = """aspect_ratio_ids aspect_ratio_mask attention_mask batch_num_images
    cross_attention_mask cu_seq_lens_k cu_seq_lens_q image_grid_thw image_position_ids image_sizes
    input_ids labels max_length_k max_length_q mm_token_type_ids num_frames_per_video
    num_items_in_batch pixel_attention_mask pixel_values pixel_values_videos position_ids
    spatial_shapes token_type_ids use_cache video_grid_thw video_position_ids"""


def described(batch):
    """The digest has the pixels' shape alone, as their rounding depends on the libraries."""
    arguments = {
        name: (value.shape if value.is_floating_point() else value.tolist())
        if torch.is_tensor(value)
        else value
        for name, value in batch.items()
        if name in ARGUMENTS.split()
    }
    pixels = [batch[name].flatten() for name in sorted(batch) if name.startswith("pixel_values")]
    return {
        "ids": batch.sample_ids,
        "place": [batch.epoch, batch.step, batch.index, batch.ends_step],
        "label tokens": batch.num_label_tokens,
        "arguments": xxhash.xxh3_64_hexdigest(json.dumps(arguments, sort_keys=True).encode()),
        "pixels": [round(part.mean().item(), 3) for each in pixels for part in each.chunk(5)],
    }


def check_resuming(stored, loaders):
    for loader, batches in zip(loaders, stored["rest"], strict=True):
        loader.load_state_dict(stored["state"])
        saved, before = json.loads(json.dumps(loader.state_dict())), dict(stored["state"])
        # A stream lists its reading options, to which a remedy adds.
        assert saved.get("reading", {}).items() >= before.pop("reading", {}).items()
        assert {name: saved[name] for name in before} == before
        assert batches
        for found, expected in zip(map(described, loader), batches, strict=True):
            pixels = found.pop("pixels")
            assert found == {name: expected[name] for name in found}
            if "pixels" in expected:  # the earliest files have none
                assert pixels == pytest.approx(expected["pixels"], abs=0.02)


def store(path, loaders, batches):
    passes = [iter(loader) for loader in loaders]
    for running in passes:
        list(islice(running, batches))
    state = loaders[0].state_dict()
    rest = [[described(batch) for batch in running] for running in passes]
    if not path.exists():
        path.write_text(json.dumps({"state": state, "rest": rest}) + "\n")
