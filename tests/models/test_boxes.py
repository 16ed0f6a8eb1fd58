"""Boxes and points in each model's own coordinates."""

import json

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from support import agents, chats, kits

import vlmpack
from vlmpack.report.sample_view import draw_sample, spans

SIZE = (200, 100)


def record(answer, question="<image>Find it.", images=(SIZE,), **more):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": turns, "images": [chats.image(*size).pil for size in images], **more}


def boxed(answer="<ref-object><bbox>", **objects):
    return record(answer, objects={"ref": ["cat"], "bbox": [[20, 30, 150, 100]]} | objects)


def answer_of(record, name, **options):
    data = vlmpack.load([record], kits.processor(name), on_error="raise", **options)
    return next(span.text for span in spans(data, 0) if span.trained)


def seen_by_qwen(*values):
    images = kits.processor("qwen2.5-vl").image_processor
    _, rows, columns = images(chats.image(*SIZE).pil)["image_grid_thw"][0].tolist()
    seen = (columns * images.patch_size, rows * images.patch_size)
    assert seen != SIZE
    return [round(value / SIZE[at % 2] * seen[at % 2]) for at, value in enumerate(values)]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3-vl", "cat[100, 300, 750, 1000]"),
        ("qwen2-vl", "cat<|object_ref_end|><|box_start|>(100,300),(750,1000)<|box_end|>"),
        ("internvl", "<ref>cat</ref><box>[[100, 300, 750, 1000]]</box>"),
        ("gemma4", "cat[300, 100, 1000, 750]"),
        ("paligemma", "cat<loc0307><loc0102><loc1023><loc0767>"),
    ],
)
def test_objects_are_written_as_the_model_writes_them(name, written):
    assert written in answer_of(boxed(), name)
    assert written in answer_of(boxed(bbox=[[0.1, 0.3, 0.75, 1]], bbox_type="norm1"), name)


def test_qwen2_5_gets_pixels_of_the_resized_image():
    assert f"cat{seen_by_qwen(20, 30, 150, 100)}" in answer_of(boxed(), "qwen2.5-vl")
    assert f"cat{seen_by_qwen(20, 30)}" in answer_of(boxed(bbox=[[20, 30]]), "qwen2.5-vl")


def test_a_placeholder_in_json_gets_a_plain_list():
    answer = answer_of(boxed('{"bbox_2d": <bbox>, "label": "<ref-object>"}'), "qwen2-vl")
    assert answer.startswith('{"bbox_2d": [100, 300, 750, 1000], "label": "cat"}')


def test_the_models_box_tokens_are_tokens_and_each_box_has_its_image():
    processor = kits.data("qwen2-vl").processor
    processor.tokenizer.add_tokens(["<|box_start|>", "<|box_end|>"], special_tokens=True)
    objects = {"bbox": [[20, 30], [20, 30]], "image_id": [1, 0]}
    two = record("<bbox><bbox>", "<image><image>", [SIZE, (40, 60)], objects=objects)
    data = vlmpack.load([two], processor)
    start = processor.tokenizer.convert_tokens_to_ids("<|box_start|>")
    assert (data.sample(0)["labels"] == start).sum() == 2
    assert "(500,500)<|box_end|><|box_start|>(100,300)" in spans(data, 0)[1].text
    assert not data.notices


def test_json_boxes_are_rescaled_or_kept_on_request_and_else_asked_about():
    answer = json.dumps([{"bbox_2d": [20, 30, 150, 100], "n": [1, 2]}, {"point_2d": [[20.5, 30]]}])
    with pytest.raises(vlmpack.DataError, match="rescale_boxes=True"):
        answer_of(record(answer), "qwen2.5-vl")
    assert answer_of(record(answer), "qwen2.5-vl", rescale_boxes=False).startswith(answer)
    box, point = seen_by_qwen(20, 30, 150, 100), seen_by_qwen(20.5, 30)
    expected = json.dumps([{"bbox_2d": box, "n": [1, 2]}, {"point_2d": [point]}])
    assert answer_of(record(answer), "qwen2.5-vl", rescale_boxes=True).startswith(expected)
    assert "[100, 300, 750, 1000]" in answer_of(record(answer), "qwen3-vl", rescale_boxes=True)


def located(*box, size=SIZE):
    return record(json.dumps({"bbox_2d": box}), images=[size])


@pytest.mark.parametrize(
    "pixels",
    [
        [located(160, 30, 1200, 100, size=(1600, 100))],
        [located(0.1, 0.3, 0.75, 1.0)],
        [located(20, 30, 150, 100)] * 5,
    ],
)
def test_json_boxes_that_seem_not_to_count_to_1000_are_asked_about(pixels):
    with pytest.raises(vlmpack.DataError, match="rescale_boxes=True"):
        vlmpack.load(pixels, kits.processor("qwen3-vl"))
    assert "[100, 300, 750, 1000]" in answer_of(pixels[0], "qwen3-vl", rescale_boxes=True)


def test_json_boxes_in_the_models_coordinates_are_left_alone():
    records = [*[located(20, 30, 150, 100)] * 5, located(100, 300, 750, 1000)]
    data = vlmpack.load(records, kits.processor("qwen3-vl"))
    assert "[20, 30, 150, 100]" in spans(data, 0)[1].text
    # This model has no coordinates of its own.
    assert "1200" in answer_of(located(160, 30, 1200, 100, size=(1600, 100)), "idefics3")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (boxed("<bbox><bbox><ref-object>"), r"1 value\(s\) for 2 <bbox>"),
        (boxed(bbox=[[1, 2, 3]]), "x1, y1, x2, y2"),
        (boxed(bbox=[[100, 300, 750, 1000]]), "box outside its image"),
        (boxed(image_id=[1]), "image_id"),
        (located(90, 30, 20, 20), "ends before it starts"),
        (record('{"point_2d": [9, 9]}', "<image><image>", [SIZE, (40, 60)]), "several images"),
    ],
)
def test_boxes_that_cannot_be_placed_are_bad(bad, message):
    with pytest.raises(vlmpack.BadRecordError, match=message):
        answer_of(bad, "qwen3-vl", rescale_boxes=True)


def test_show_draws_a_box_where_the_model_will_take_it_to_be(tmp_path):
    def drawn(record, **options):
        data = vlmpack.load([record], kits.processor("qwen3-vl"), **options)
        draw_sample(data, 0, tmp_path / "sample.png")
        pixels = np.asarray(Image.open(tmp_path / "sample.png").convert("RGB"))
        rows, columns = (pixels == (255, 0, 170)).all(axis=2).nonzero()
        return np.ptp(columns) / np.ptp(rows)

    plain = record('{"bbox_2d": [20, 30, 120, 80]}')
    assert drawn(boxed(bbox=[[20, 30, 120, 80]])) == pytest.approx(2, rel=0.05)
    assert drawn(plain, rescale_boxes=True) == pytest.approx(2, rel=0.05)
    assert drawn(plain) == pytest.approx(4, rel=0.1)  # taken as thousandths of each side


def test_a_box_in_a_calls_arguments_is_rescaled_too():
    zoom = record("")
    call = {"name": "zoom", "arguments": {"bbox_2d": [20, 30, 150, 100]}}
    zoom["messages"][1]["tool_calls"] = [{"function": call}]
    processor, _ = agents.vision_processor("qwen3-vl", "qwen3_vl")
    data = vlmpack.load([zoom], processor, rescale_boxes=True)
    assert "[100, 300, 750, 1000]" in next(span.text for span in spans(data, 0) if span.trained)


def test_a_placeholder_in_a_calls_arguments_is_filled():
    click = record("") | {"objects": {"bbox": [[20, 30]]}}
    call = {"name": "click", "arguments": {"position": "<bbox>"}}
    click["messages"][0]["content"] = "<image>Click it."
    click["messages"][1] = {"role": "tool_call", "content": json.dumps(call)}
    data = vlmpack.load([click], agents.vision_processor("qwen3-vl", "qwen3_vl")[0])
    assert '"position": "[100, 300]"' in next(span.text for span in spans(data, 0) if span.trained)


def sometimes(change):
    return lambda image, draw: change(image) if draw.random() < 0.2 else image


@pytest.mark.parametrize(
    "moving",
    [
        ImageOps.mirror,
        lambda image: image.rotate(15),
        lambda image: ImageOps.crop(image, image.height // 10).resize(image.size),
    ],
)
@pytest.mark.parametrize("given", [boxed(), record("<box>(1,2),(30,40)</box>"), located(1, 2)])
def test_a_transform_that_moves_pixels_is_refused_for_boxes_alone(moving, given):
    processor, how = kits.processor("idefics3"), {"transform": sometimes(moving)}
    data = vlmpack.load([record("A cat."), given], processor)
    with pytest.raises(vlmpack.SettingsError, match="point elsewhere"):
        vlmpack.Loader(data, 1000, **how)
    with pytest.raises(vlmpack.SettingsError, match="point elsewhere"):
        next(iter(vlmpack.stream([given], processor, 1000, **how)))
    assert len(vlmpack.Loader(data.select([0]), 1000, **how)) == 1


def erased(image):
    image.paste((255, 255, 255), (20, 20, 140, 140))
    return image


@pytest.mark.parametrize(
    "still",
    [
        ImageOps.invert,
        erased,
        lambda image: image.filter(ImageFilter.GaussianBlur(3)),
        lambda image: ImageEnhance.Brightness(image).enhance(0.5),
        lambda image: image.resize((200, 100)),
    ],
)
def test_a_transform_that_keeps_places_is_taken(still):
    data = vlmpack.load([boxed()], kits.processor("idefics3"))
    assert len(list(vlmpack.Loader(data, 1000, transform=sometimes(still)))) == 1
