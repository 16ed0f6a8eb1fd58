"""nanoVLM's format, written out. tests/frameworks/nanovlm_trial.py compares with its real code."""

from types import SimpleNamespace

import pytest
import torch
from support import chats
from support.chats import ask, chat, encode, image, items, turn
from support.tiny import CHATML_TOKENS, chatml, tokenizer_with

import vlmpack
from vlmpack.models import CollateOptions
from vlmpack.models.fingerprint import family_fingerprint

TOKENS = {"image_token": "<|image|>", "global_image_token": "<G>"}
TOKENS |= {f"r{r}c{c}": f"<{r}{c}>" for r in (1, 2) for c in (1, 2)}


def new_family(tokens=TOKENS, **changes):
    tokenizer = tokenizer_with(*CHATML_TOKENS, *tokens.values(), eos_token=CHATML_TOKENS[0])
    tokenizer.chat_template = chatml()
    sizes = {"vit_img_size": 16, "max_img_size": 32, "mp_image_token_length": 2}
    config = SimpleNamespace(**sizes | {"vlm_extra_tokens": TOKENS} | changes)
    return vlmpack.family_for(vlmpack.NanoVLMProcessor(tokenizer, config))


def text_of(family, sample):
    ids = chats.collate(family, [items(family, [sample])])["input_ids"][0]
    return family.tokenizer.decode(ids).replace("<|image|>" * 2, "#")


@pytest.mark.parametrize(
    ("size", "enlarges", "expected"),
    [
        ((9, 16), False, "<G>#"),
        ((17, 8), False, "<G>#<11>#<12>#"),
        ((8, 16), True, "<G>#<11>#<21>#"),
        ((200, 101), False, "<G>#<11>#<12>#<21>#<22>#"),
    ],
)
def test_an_image_is_a_thumbnail_and_named_tiles(size, enlarges, expected):
    family = new_family(resize_to_max_side_len=enlarges)
    sample = ask("Why?", image(*size))
    assert f"user\n{expected}Why?<|im_end|>" in text_of(family, sample)
    exact, fast = (
        chats.collate(family, [items(family, [sample])], options=CollateOptions(pixels=pixels))
        for pixels in ("exact", "fast")
    )
    assert exact["pixel_values"].shape == (expected.count("#"), 3, 16, 16)
    assert encode(family, sample).images == expected.count("#")
    torch.testing.assert_close(fast["pixel_values"], exact["pixel_values"], rtol=0, atol=3 / 255)


def test_several_images_are_numbered_before_the_first_question():
    turns = [turn("user", "A", image(8, 8)), turn("assistant", "red")]
    turns += [turn("user", image(30, 8), "B"), turn("assistant", "blue")]
    text = text_of(new_family(), chat(*turns))
    assert "user\n<image: 0><G>#<image: 1><G>#<11>#<12>#A<|im_end|>" in text
    assert "user\nB<|im_end|>" in text


def test_the_fingerprint_covers_the_tiling():
    changes = ({}, {"resize_to_max_side_len": True}, {"max_img_size": 16})
    assert len({family_fingerprint(new_family(**each))["image settings"] for each in changes}) == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_img_size": None}, "VLMConfig"),
        ({"max_img_size": 40}, "whole number of tiles"),
        ({"max_img_size": 48}, "each with a token"),
        ({"tokens": {}}, "model.tokenizer"),
    ],
)
def test_settings_that_do_not_fit_are_refused(changes, message):
    with pytest.raises(vlmpack.SettingsError, match=message):
        new_family(**changes)
