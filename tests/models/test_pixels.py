"""Fast pixels against the processors', at the sizes that real checkpoints use."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib.cbook
import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont
from support import chats
from torchvision import transforms

from vlmpack.errors import BadRecordError, SettingsError
from vlmpack.models import (
    CollateOptions,
    EncodeOptions,
    FixedImageProcessor,
    family_for,
)
from vlmpack.models.collator import Collator
from vlmpack.models.fingerprint import family_fingerprint
from vlmpack.models.pixels import fused_resize
from vlmpack.sample import ImageRef


def photo(size):
    with matplotlib.cbook.get_sample_data("grace_hopper.jpg") as file:
        return Image.open(file).convert("RGB").resize(size, Image.Resampling.NEAREST)


def text(size):
    page, line = Image.new("RGB", size), Image.new("RGB", (size[0], 13), "white")
    words = "Pack my box with five dozen liquor jugs. " * (size[0] // 100 + 1)
    ImageDraw.Draw(line).text((0, 0), words, "black", ImageFont.load_default(11))
    for top in range(0, size[1], line.height):
        page.paste(line, (0, top))
    return page


def line_art(size):
    page = Image.new("RGB", size, "white")
    ends = np.random.default_rng(size).integers(0, size * 2, (40, 4)).tolist()
    for at, line in enumerate(ends):
        ImageDraw.Draw(page).line(line, ("black", "red", "blue")[at % 3], 1 + at % 2)
    return page


def square(side):
    return {"height": side, "width": side}


def sample_of(picture):
    return chats.ask(ImageRef(name="picture", pil=picture), "What?")


SMOLVLM = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
CLIP = {"size": {"shortest_edge": 336}, "crop_size": square(336)}
PINPOINTS = {"image_grid_pinpoints": [[336, 672], [672, 336], [672, 672], [1008, 336]]}
FULL_SIZE = {
    "idefics3": SMOLVLM,
    "idefics3-untiled": SMOLVLM,
    "qwen2.5-vl": {"patch_size": 14, "max_pixels": 1280 * 28 * 28},
    "llava": CLIP,
    "llava-next": CLIP | PINPOINTS,
    "llava-onevision": {"size": square(336)} | PINPOINTS,
    "internvl": {"size": square(448)},
    "gemma3": {"size": square(896)},
}
SIZES = [(61, 47), (512, 600), (733, 419), (947, 1401), (2301, 515)]
PICTURES = [draw(size) for draw in (photo, text, line_art) for size in SIZES]


def grey_levels_apart(family, picture):
    rows = [chats.items(family, [sample_of(picture)])]
    fast = chats.collate(family, rows, options=CollateOptions(uint8=True))["pixel_values"]
    exact = chats.collate(family, rows, options=CollateOptions(uint8=True, pixels="exact"))[
        "pixel_values"
    ]
    return (fast.maximum(exact) - fast.minimum(exact)).numpy().mean()


@pytest.mark.parametrize("name", FULL_SIZE)
def test_fast_pixels_are_within_half_a_grey_level(kits, name):
    family = family_for(kits(name).processor, EncodeOptions(processor_kwargs=FULL_SIZE[name]))
    assert family.name == kits(name).family.name
    pictures = PICTURES if "idefics3" in name else PICTURES[::2]
    assert max(grey_levels_apart(family, picture) for picture in pictures) < 0.5


def dim(size):
    """A photo that is nowhere near black or white, so that no ringing is clipped."""
    return Image.eval(photo((512, 600)).resize(size), lambda level: 60 + level // 2)


@pytest.mark.parametrize(
    ("draw", "size", "fused"),
    [
        (dim, (640, 480), True),
        (dim, (333, 1000), True),
        (lambda size: photo((512, 600)).resize(size), (512, 600), True),
        (dim, (1600, 1200), False),  # hardly enlarged
        (text, (640, 480), False),
        (line_art, (320, 240), False),
    ],
)
def test_resizes_are_fused_only_for_enlarged_images_that_clip_next_to_nothing(
    kits, monkeypatch, draw, size, fused
):
    calls, fuse = [], fused_resize._as_one_step
    monkeypatch.setattr(
        fused_resize, "_as_one_step", lambda *steps: calls.append(1) or fuse(*steps)
    )
    options = EncodeOptions(processor_kwargs=SMOLVLM | {"do_image_splitting": False})
    family = family_for(kits("idefics3").processor, options)
    assert grey_levels_apart(family, draw(size)) < 0.5
    # transformers 5.6 loads this processor with PIL, whose steps are never fused.
    can_fuse = family.resample == Image.Resampling.LANCZOS and not family.uses_pil
    assert bool(calls) == (fused and can_fuse)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("idefics3", {"resample": 3}),
        ("idefics3", {"size": {"longest_edge": 80}}),
        ("idefics3", {"size": {"longest_edge": 20}}),
        ("idefics3", {"do_normalize": False}),
        ("qwen2-vl", {"merge_size": 1, "temporal_patch_size": 1}),
        ("llava", {"size": {"shortest_edge": 41}}),
        ("llava", {"size": square(32), "do_center_crop": False}),
        ("internvl", {"crop_to_patches": False}),
        ("internvl", {"min_patches": 2, "max_patches": 12}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}),
    ],
)
def test_changed_settings_are_followed(kits, name, changes):
    family = family_for(kits(name).processor, EncodeOptions(processor_kwargs=changes))
    assert family.name == kits(name).family.name
    assert family_fingerprint(family) != family_fingerprint(kits(name).family)
    assert_follows_processor(family)


@pytest.mark.parametrize(
    ("name", "image_processor", "changes"),
    [
        ("llava", "LlavaImageProcessor", {"do_pad": True}),
        ("llava", "SiglipImageProcessor", {"size": square(32), "crop_size": None}),
        ("llava", "CLIPImageProcessorPil", {}),
        ("idefics3", "Idefics3ImageProcessorPil", {}),
        ("qwen2-vl", "Qwen2VLImageProcessorPil", {}),
        ("llava-onevision", "LlavaOnevisionImageProcessorPil", {}),
    ],
)
def test_other_image_processors_of_a_family_are_followed(kits, name, image_processor, changes):
    processor = family_for(kits(name).processor).processor
    settings = processor.image_processor.to_dict() | changes
    if "Siglip" in image_processor:
        del settings["do_center_crop"]
    processor.image_processor = getattr(transformers, image_processor).from_dict(settings)
    family = family_for(processor)
    assert family.name == kits(name).family.name
    assert_follows_processor(family)


def assert_follows_processor(family):
    for picture in (photo((130, 41)), line_art((37, 90)), text((50, 50))):
        expected = chats.processed(family.processor, sample_of(picture))
        batch = chats.collate(family, [chats.items(family, [sample_of(picture)])])
        assert torch.equal(batch["input_ids"], expected["input_ids"])
        error = (batch["pixel_values"].flatten() - expected["pixel_values"].flatten()).abs().mean()
        assert error * family.normalization.std.max() < 0.5


def test_a_transposed_image_is_noticed_though_its_token_count_is_the_same(kits):
    family = kits("idefics3").family
    (item,) = chats.items(family, [sample_of(photo((90, 60)))])
    assert (
        chats.encode(family, sample_of(photo((60, 90)))).image_tokens == item.encoded.image_tokens
    )
    with pytest.raises(BadRecordError, match="60 x 90"):
        chats.collate(
            family, [[chats.item_with(family, item.encoded, [item.images[0].transpose(1, 0, 2)])]]
        )


def test_strided_images_work_and_other_kinds_are_refused(vision_kit):
    family = vision_kit.family
    (item,) = chats.items(family, [sample_of(photo((90, 60)))])

    def pixels_of(image):
        return chats.collate(family, [[chats.item_with(family, item.encoded, [image])]])[
            "pixel_values"
        ]

    mirrored = item.images[0][:, ::-1]
    assert torch.equal(pixels_of(mirrored), pixels_of(mirrored.copy()))
    for wrong in (mirrored[..., 0], mirrored.astype(np.float32)):
        with pytest.raises(BadRecordError, match="not an RGB image"):
            pixels_of(wrong)


def test_threads_share_a_family(kits):
    family = kits("idefics3").family
    batches = [[chats.items(family, [sample_of(picture)])] for picture in PICTURES] * 2
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(Collator(family).collate, batches))
    torch.testing.assert_close(
        together, [chats.collate(family, rows) for rows in batches], atol=0, rtol=0
    )


COUNT_THREADS = """
import os, threading, torch
from support import chats, tiny
from vlmpack.models import CollateOptions, EncodeOptions, family_for

large = {"size": {"longest_edge": 1024}, "max_image_size": {"longest_edge": 512}}
family = family_for(tiny.build("idefics3")[0], EncodeOptions(processor_kwargs=large))
rows = [chats.items(family, chats.conversations()[:1])]
torch.set_num_threads(3)

def work():
    def started():
        return len(set(os.listdir("/proc/self/task")) - before)

    before = set(os.listdir("/proc/self/task"))
    chats.collate(family, [[]], options=CollateOptions(dummy_image=True))
    for pixels in ("fast", "exact"):
        chats.collate(family, rows, options=CollateOptions(pixels=pixels))
    print(started(), torch.get_num_threads())
    torch.ones(1 << 20).sin()
    print(started())

worker = threading.Thread(target=work)
worker.start()
worker.join()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_collation_starts_no_threads_and_leaves_the_setting_alone():
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-c", COUNT_THREADS]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    by_collation, setting, by_plain_torch = map(int, result.stdout.split())
    assert (by_collation, setting) == (0, 3)
    assert by_plain_torch > 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["idefics3", "qwen2-vl"])
def test_pinned_bytes_normalise_on_the_gpu(kits, name):
    family = kits(name).family
    rows = [chats.items(family, chats.conversations())]
    batch = chats.collate(family, rows, options=CollateOptions(uint8=True, pin_memory=True))
    assert all(value.is_pinned() for value in batch.values() if torch.is_tensor(value))
    pixels = Collator(family).normalize({"pixel_values": batch["pixel_values"].cuda()})[
        "pixel_values"
    ]
    torch.testing.assert_close(pixels.cpu(), chats.collate(family, rows)["pixel_values"])


class TestFixedImageProcessor:
    def test_pixels_are_those_of_resize_and_to_tensor(self, kits):
        family = family_for(FixedImageProcessor(kits("text").processor))
        recipe = transforms.Compose([transforms.Resize((256, 256)), transforms.ToTensor()])
        rows = [chats.items(family, [sample_of(picture) for picture in PICTURES])]
        expected = torch.stack([recipe(picture) for picture in PICTURES])
        exact = chats.collate(family, rows, options=CollateOptions(pixels="exact"))
        assert torch.equal(exact["pixel_values"], expected)
        fast = Collator(family).normalize(
            chats.collate(family, rows, options=CollateOptions(uint8=True))
        )
        assert (fast["pixel_values"] - expected).abs().mean((1, 2, 3)).max() * 255 < 0.5

    def test_ids_are_those_of_the_template_with_image_tokens_written_out(self, kits):
        tokenizer = kits("text").processor
        processor = FixedImageProcessor(tokenizer, image_size=16, image_tokens=5)
        assert processor.image_token_id == len(tokenizer) == len(processor.tokenizer) - 1
        family = family_for(processor)
        sample = chats.ask(chats.image(9, 9), chats.image(30, 9), "What?")
        written = chats.processed(processor.tokenizer, chats.ask("<|image|>" * 10 + "What?"))
        batch = chats.collate(family, [chats.items(family, [sample])])
        assert torch.equal(batch["input_ids"], written["input_ids"])
        assert batch["pixel_values"].shape == (2, 3, 16, 16)
        assert family.dummies().tokens == 5

    def test_a_tokenizers_own_image_token_is_used(self, kits):
        tokenizer = kits("gemma3").processor.tokenizer
        assert FixedImageProcessor(tokenizer).image_token_id == tokenizer.image_token_id

    def test_shifted_labels_are_the_next_token_within_each_sample(self, kits):
        labels = []
        for shift in (False, True):
            processor = FixedImageProcessor(kits("text").processor, shift_labels=shift)
            family = family_for(processor, EncodeOptions(train_on="all"))
            items = chats.items(family, chats.conversations())
            labels.append(chats.collate(family, [items])["labels"][0])
        assert labels[1].tolist() == [*labels[0][1:].tolist(), -100]
        assert labels[1][items[0].encoded.tokens - 1] == -100

    @pytest.mark.parametrize(
        "wrong", [{"image_size": 0}, {"image_tokens": 1.5}, {"resample": "x"}, {"tokenizer": 3}]
    )
    def test_bad_settings_are_named(self, kits, wrong):
        with pytest.raises(SettingsError, match=next(iter(wrong))):
            FixedImageProcessor(**{"tokenizer": kits("text").processor} | wrong)
