"""What is passed over in a record that is kept is named once, wherever the data is measured."""

import io
import json
import warnings

import numpy as np
import pytest
from PIL import Image
from support import kits
from support.data import image_bytes, llava_record, processor, records, write_jsonl

import vlmpack
from vlmpack.index import cooperative
from vlmpack.notices import MAX_KINDS, Notice, merged
from vlmpack.sources import ReadOptions, decode_image


def warned(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(each.message) for each in caught if each.category is vlmpack.VlmpackWarning]


def saved(image, kind, **how):
    file = io.BytesIO()
    image.save(file, kind, **how)
    return file.getvalue()


def asked_about(image):
    return [{"image": image, "question": "What is it?", "answer": "red"}]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.png").write_bytes(image_bytes(0))
    answers = ["red", "blue<end_of_utterance>", "green"] * 4
    lines = [llava_record(f"<image>{n}?", answer, "a.png") for n, answer in enumerate(answers)]
    return write_jsonl(tmp_path / "train.jsonl", lines)


def test_a_notice_has_its_count_and_place_from_a_cold_cache_a_warm_one_and_a_stream(
    path, cache, monkeypatch
):
    monkeypatch.setattr(cooperative, "CHUNK_RECORDS", 5)
    cold, warm = (vlmpack.load(path, processor()) for _ in range(2))
    batches = vlmpack.stream(path, processor(), 512)
    assert warned(lambda: [list(batches), list(batches), vlmpack.load(path, processor())]) == []
    assert cold.notices == warm.split(eval_size=0)[1].notices == batches.notices
    (message,) = map(str, cold.notices)
    assert "'<end_of_utterance>'" in message and f"4 records; first at {path}, line 2" in message
    assert "allow_special_tokens" not in message  # as a token, it would end the turn


def test_a_notice_is_silenced_by_its_name_and_clean_data_has_none(path):
    assert vlmpack.load(path, processor(), ignore_fields=["<end_of_utterance>"]).notices == []
    assert vlmpack.load(records(8), processor()).notices == []


def test_check_prints_notices_and_fails_on_them_only_if_strict(path, command_line, tmp_path):
    processor().save_pretrained(tmp_path / "processor")
    check = ["check", path, "--processor", tmp_path / "processor"]
    status, output, _ = command_line(*check)
    assert (status, "notice: The control token" in output) == (0, True)
    status, output, _ = command_line(*check, "--strict", "--json")
    assert (status, [notice["records"] for notice in json.loads(output)["notices"]]) == (1, [4])
    assert command_line(*check, "--strict", "--ignore-fields", "<end_of_utterance>")[0] == 0
    write_jsonl(path, [llava_record("<image>?", "", "a.png")])  # bad, but not for want of an image
    assert json.loads(command_line(*check, "--json")[1])["notices"] == []


def test_a_grounding_token_in_an_answer_is_one_token():
    grounding = kits.tiny.build("qwen2-vl")[0]
    grounding.tokenizer.add_tokens(["<|box_start|>"], special_tokens=True)
    source = asked_about(image_bytes(0))
    source[0]["answer"] = "<|box_start|>(1,2)"
    data = vlmpack.load(source, grounding)
    assert data.notices == []
    assert grounding.tokenizer.convert_tokens_to_ids("<|box_start|>") in data.sample(0)["labels"]


@pytest.mark.parametrize(
    "read", [vlmpack.load, lambda *given, **how: list(vlmpack.stream(*given, 512, **how))]
)
def test_text_under_a_vision_processor_gives_no_warning(read):
    assert warned(lambda: read(records(4, images=(0,)), processor())) == []


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_an_animation_is_named(kind):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    both = saved(first, kind, save_all=True, append_images=[second])
    for image in (both, Image.open(io.BytesIO(both))):
        (notice,) = vlmpack.load(asked_about(image), processor()).notices
        assert "gives its first frame" in notice.message
    assert vlmpack.load(asked_about(saved(first, kind)), processor()).notices == []


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("bits", [10, 12, 14])
def test_an_image_that_uses_few_of_its_16_bits_is_asked_about_and_can_be_scaled(kind, bits):
    def ramp(bits):
        return saved(Image.fromarray(np.linspace([0] * 4, 2**bits - 1, 4).astype("uint16")), kind)

    with pytest.raises(vlmpack.DataError, match=f"(?s)up to {2**bits - 1}.*image_bits="):
        vlmpack.load(asked_about(ramp(bits)), processor())
    assert vlmpack.load(asked_about(ramp(bits)), processor(), image_bits=bits).notices == []
    assert vlmpack.load(asked_about(ramp(16)), processor()).notices == []
    pixels = decode_image(vlmpack.ImageRef(name="", data=ramp(bits)), ReadOptions(image_bits=bits))
    assert pixels[:, 0, 0].tolist() == [0, 85, 170, 255]


def test_kinds_of_notice_are_bounded_and_no_record_goes_uncounted():
    found = merged(Notice(f"field{n}", "Passed over.") for n in range(3 * MAX_KINDS))
    assert len(found) == MAX_KINDS + 1
    assert sum(notice.records for notice in found) == 3 * MAX_KINDS
