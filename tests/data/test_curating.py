"""Filtering, deduplicating, system prompts, drawn prompts and transforms that change a size."""

import io

import numpy as np
import pytest
from PIL import Image
from support import chats, data as tiny, kits

import vlmpack
from vlmpack.batch import sample_places


def photo(seed, side=160, kind="PNG"):
    coarse = np.random.default_rng(seed).integers(0, 256, (24, 24, 3), np.uint8)
    image = Image.fromarray(coarse).resize((160, 160), Image.Resampling.BICUBIC)
    file = io.BytesIO()
    image.resize((side, side)).save(file, kind)
    return {"bytes": file.getvalue(), "path": None}


def asked(image, question="What?", **more):
    return {"image": image, "question": question, "answer": "red", **more}


def test_filter_by_size_source_and_column():
    records = [record | {"level": at % 3} for at, record in enumerate(tiny.records(12))]
    data = vlmpack.mix({"a": vlmpack.load(records, tiny.processor()), "b": tiny.dataset(4, seed=1)})
    middle = np.median(data.index.tokens)
    short = data.filter(lambda sample: sample.tokens < middle)
    assert list(short.ids) == np.flatnonzero(data.index.tokens < middle).tolist()
    assert list(data.filter(lambda sample: sample["source"] == "b").ids) == [12, 13, 14, 15]
    assert list(data.filter(lambda sample: sample.get("level") == 2).ids) == [2, 5, 8, 11]
    assert (
        list(data.filter(lambda s: not s.image_sizes).ids)
        == np.flatnonzero(data.index.images == 0).tolist()
    )
    assert sorted(tiny.ids_in(vlmpack.Loader(short, 400))) == list(short.ids)
    with pytest.raises(vlmpack.DataError, match=r"has no column 'level'.*sample\.get"):
        data.filter(lambda sample: sample["level"])


def test_deduplicate_keeps_the_first_of_each():
    records = [
        asked(photo(0, 90, "JPEG")),
        asked(photo(0)),
        asked(photo(1)),
        asked(photo(0), "Where?"),
        asked(photo(1)),
        {"question": "What?", "answer": "red"},
    ]
    data = vlmpack.load(records, tiny.processor())
    assert list(data.deduplicate().ids) == [0, 1, 2, 3, 5]
    assert list(data.deduplicate(near_images=True).ids) == [0, 2, 3, 5]
    assert list(data.select([4, 5]).deduplicate(near_images=True).ids) == [4, 5]
    assert list(data.select([5]).deduplicate(near_images=True).ids) == [5]


@pytest.mark.filterwarnings("ignore:.*divided")
def test_the_pieces_of_a_record_are_no_duplicates():
    long = {"text": "red green blue. " * 40}
    data = vlmpack.load([long, long], kits.processor("text"), overlong="divide", max_tokens=60)
    assert len(data.deduplicate()) == len(data) / 2 > 2


def test_a_resized_copy_stays_on_its_originals_side():
    records = [asked(photo(n, side, "JPEG"), f"{side}?") for n in range(30) for side in (160, 100)]
    data = vlmpack.load(records, tiny.processor())

    def leaked(**options):
        train, val = data.split(0.4, **options)
        assert len(val) > 10
        return set(train.ids.array // 2) & set(val.ids.array // 2)

    assert leaked()
    assert not leaked(near_images=True)


def test_a_system_prompt_goes_to_samples_without_one():
    records = [asked(photo(0)), asked(photo(1), system="Be long.")]
    data = vlmpack.load(records, tiny.processor(), system="Be brief.")
    assert ["system prompt of their own" in each.message for each in data.notices] == [True]
    assert [data.conversation(i).turns[0].text for i in (0, 1)] == ["Be brief.", "Be long."]
    assert "Be brief." in tiny.processor().decode(data.sample(0)["input_ids"][0])


@pytest.mark.parametrize("kind", ["load", "stream"])
@pytest.mark.parametrize("share_prefix", [False, True])
def test_prompts_are_drawn_anew_each_epoch_within_the_plan(kind, share_prefix):
    prompts = ["Caption.", "Describe the picture in a few words.", "Describe it."]
    records = [{"image": photo(n % 4, 40), "caption": f"bar {n}"} for n in range(16)]
    processor = kits.processor("qwen3-vl")

    def made():
        if kind == "stream":
            return vlmpack.stream(
                records, processor, 150, caption_prompt=prompts, share_prefix=share_prefix
            )
        data = vlmpack.load(records, processor, caption_prompt=prompts)
        return vlmpack.Loader(data, 150, share_prefix=share_prefix)

    def drawn(loader, epoch):
        loader.set_epoch(epoch)
        found, batches = {}, list(loader)
        assert kind == "stream" or len(batches) == len(loader)
        for batch in batches:
            assert batch["input_ids"].shape[1] <= 150
            assert batch.num_label_tokens == (batch["labels"] != -100).sum()
            for i, places in zip(
                batch.sample_ids[0], sample_places(batch.segments[0]), strict=True
            ):
                text = processor.decode(batch["input_ids"][0, places])
                (found[i],) = (prompt for prompt in prompts if prompt in text)
        return found

    loader = made()
    first, second = drawn(loader, 0), drawn(loader, 1)
    assert first.keys() == second.keys() == set(range(16)) and set(first.values()) == set(prompts)
    assert first != second == drawn(made(), 1)


@pytest.mark.parametrize("name", ["qwen3-vl", "internvl", "gemma4", "llava"])
def test_a_transform_may_change_a_size_that_takes_the_same_tokens(name):
    upright = chats.image(90, 60).pil
    turned = upright.transpose(Image.Transpose.ROTATE_90)
    data, expected = (
        vlmpack.load([asked(image)], kits.processor(name)) for image in (upright, turned)
    )
    (batch,) = vlmpack.Loader(data, 400, transform=lambda image, _: image.rotate(90, expand=True))
    for key, value in expected.sample(0).items():
        assert np.array_equal(batch[key], value), key


def test_a_transform_may_not_change_the_number_of_tokens():
    data = vlmpack.load([asked(chats.image(90, 30).pil)], tiny.processor())
    loader = vlmpack.Loader(data, 400, transform=lambda image, _: image.resize((90, 90)))
    with pytest.raises(vlmpack.SettingsError, match="other tokens or tiles"):
        next(iter(loader))


def test_a_streams_batches_hold_columns_and_sources():
    records = [asked(photo(n, 40), level=n) for n in range(3)]
    (batch,) = vlmpack.stream(records, tiny.processor(), 900, keep_columns="level")
    assert batch.columns == {"level": batch.sample_ids}
    assert len(batch.sources[0]) == 3
    with pytest.warns(vlmpack.VlmpackWarning, match="column 'levle'"):
        list(vlmpack.stream(records, tiny.processor(), 900, keep_columns="levle", num_workers=0))


@pytest.mark.filterwarnings("ignore:.*divided")
def test_a_copy_that_is_divided_elsewhere_goes_whole():
    long, text = [{"text": "red green blue. " * 40}], kits.processor("text")
    whole, coarse, fine = (
        vlmpack.load(long, text, overlong="divide", max_tokens=most) for most in (900, 100, 40)
    )
    for first, second in [(whole, fine), (coarse, fine), (fine, coarse), (fine, fine)]:
        assert vlmpack.mix([first, second]).deduplicate().ids == first.ids


def test_an_image_that_could_not_be_compared_is_named_and_tried_again(tmp_path, cache):
    for side in (160, 100):
        (tmp_path / f"{side}.png").write_bytes(photo(0, side)["bytes"])
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [asked("160.png"), asked("100.png")])
    data = vlmpack.load(path, tiny.processor())
    (tmp_path / "100.png").rename(tmp_path / "away")
    with pytest.raises(vlmpack.DataError, match=r"1 of 2 images could not be read.*line 2"):
        data.deduplicate(near_images=True)
    (tmp_path / "away").rename(tmp_path / "100.png")
    assert data.deduplicate(near_images=True).ids == [0]


def test_a_caption_that_cannot_be_shortened_still_draws_its_prompt():
    records = [{"image": photo(0, 40), "caption": "red bar"}]
    prompts = ["Caption.", "Describe the picture in a few words."]
    plain, cut = (
        vlmpack.load(records, tiny.processor(), caption_prompt=prompts, **more).index
        for more in ({}, {"overlong": "cut", "max_tokens": 9})
    )
    assert cut.column("has_random_prompt").all() and cut.tokens == plain.tokens
