"""Limits on pixels, and tiling, for one source, one record or one image."""

import pytest
import torch
from support import chats, data as files, kits

import vlmpack

PICTURE = chats.image(300, 120)
RECORD = {"image": PICTURE.pil, "question": "What?", "answer": "It is green."}
SMALL = {"size": {"shortest_edge": 64, "longest_edge": 640}}
CASES = [
    ("qwen2.5-vl", {"max_pixels": 640, "min_pixels": 64}, SMALL),
    ("qwen3-vl", {"max_pixels": 640, "min_pixels": 64}, SMALL),
    ("paddleocr-vl", {"max_pixels": 640, "min_pixels": 64}, SMALL),
    ("glm4v", {"max_pixels": 320, "min_pixels": 32}, SMALL),
    ("idefics3", {"tiling": False}, {"do_image_splitting": False}),
    ("internvl", {"tiling": False}, {"crop_to_patches": False}),
]


@pytest.mark.parametrize("pixels", ["fast", "exact"])
@pytest.mark.parametrize(("name", "settings", "processor_kwargs"), CASES)
def test_every_way_to_set_them_equals_a_processor_with_them(
    name, settings, processor_kwargs, pixels
):
    processor = kits.processor(name)
    usual = vlmpack.load([RECORD], processor)
    changed = vlmpack.load([RECORD], processor, processor_kwargs=processor_kwargs)
    part = [{"type": "image", "image": PICTURE.pil, **settings}, {"type": "text", "text": "What?"}]
    in_part = [{"role": "user", "content": part}, {"role": "assistant", "content": "It is green."}]
    by_record = vlmpack.load([RECORD | settings, {"messages": in_part}], processor)
    data = vlmpack.mix([usual, changed, by_record, vlmpack.load([RECORD], processor, **settings)])
    assert data.index.tokens[0] != data.index.tokens[1]
    (batch,) = vlmpack.Loader(data, 4000, strategy="greedy", shuffle=False, pixels=pixels)
    processors = [processor] + [changed.processor] * 4
    alone = [chats.processed(each, chats.ask(PICTURE, "What?")) for each in processors]
    assert batch["input_ids"].equal(torch.cat([each["input_ids"] for each in alone], 1))
    expected = torch.cat([each["pixel_values"].flatten() for each in alone])
    assert (batch["pixel_values"].flatten() - expected).abs().mean() <= (pixels == "fast") * 0.01
    model = vlmpack.use_packed_attention(kits.model(name))
    result = vlmpack.verify(model, vlmpack.Loader(data, 4000, share_prefix=True, pixels=pixels))
    assert result, result


def test_a_recipe_sets_them_for_a_source_and_a_record_overrides_that(tmp_path):
    (tmp_path / "a.png").write_bytes(files.image_bytes(0, (300, 120)))
    record = RECORD | {"image": "a.png"}
    files.write_jsonl(tmp_path / "a.jsonl", [record, record | {"max_pixels": "1280"}])
    recipe = "sources:\n- {path: a.jsonl, max_pixels: 640, loss_weight: 2}\n- a.jsonl"
    (tmp_path / "mix.yaml").write_text(recipe)
    data = vlmpack.load(tmp_path / "mix.yaml", kits.processor("qwen3-vl"))
    small, middle, usual, again = data.index.image_tokens.tolist()
    assert small < middle == again != usual
    assert (data.index.label_weight > 0).tolist() == [True, True, False, False]


def test_a_setting_that_the_model_lacks_is_named():
    with pytest.raises(vlmpack.BadRecordError, match=r"no max_pixels .*it has tiling"):
        vlmpack.load([RECORD | {"max_pixels": 640}], kits.processor("idefics3"), on_error="raise")
