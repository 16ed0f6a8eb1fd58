"""Copies of an image, and samples with one prompt or beginning, never straddle train and eval."""

import io
import tracemalloc

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support.data import processor

import vlmpack
from vlmpack.data import image_prints
from vlmpack.data.near_images import image_groups
from vlmpack.data.overlap import refuse_overlap


def saved(image, kind="PNG", **how):
    file = io.BytesIO()
    image.save(file, kind, **how)
    return file.getvalue()


def photo(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
    return Image.fromarray(coarse).resize((96, 72), Image.Resampling.BICUBIC)


def chart(label):
    image = Image.new("RGB", (160, 120), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((20, 40, 70, 110), "navy")
    draw.text((90, 20), str(label), "black", font_size=14)
    return image


def chat(*texts, system=None):
    roles = ["user", "assistant"] * len(texts)
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def shown(images, question="What is {}?"):
    return load(
        {"image": image, "question": question.format(n), "answer": "red"}
        for n, image in enumerate(images)
    )


def load(records, **options):
    return vlmpack.load(list(records), processor(), text_only=True, **options)


def on_both_sides(data, size, **how):
    """The groups of `size` neighbours that some seed's split parts."""
    parted = set()
    for seed in range(3):
        train, val = data.split(0.4, seed=seed, **how)
        assert len(val) and len(train)
        parted |= set(train.ids.array // size) & set(val.ids.array // size)
    return parted


def as_without_twins(data):
    return all(
        data.split(0.3, seed=seed)[1].ids == data.split(0.3, seed=seed, group_copies=False)[1].ids
        for seed in range(3)
    )


@pytest.mark.parametrize("draw", [photo, lambda n: chart(111 * n)])
def test_an_image_that_is_saved_again_stays_on_its_side(draw):
    ways = [
        ("PNG", {}),
        ("PNG", {"compress_level": 1}),
        ("BMP", {}),
        ("JPEG", {"quality": 90}),
        ("JPEG", {"quality": 70}),
        ("WEBP", {}),
    ]
    data = shown(saved(draw(n), kind, **how) for n in range(12) for kind, how in ways)
    assert on_both_sides(data, len(ways), group_copies=False)
    assert not on_both_sides(data, len(ways))


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize(
    "draw", [photo, lambda n: chart(111 * n), lambda n: Image.new("RGB", (32, 32), (4 * n, 0, 0))]
)
def test_images_that_only_look_alike_are_split_as_if_they_did_not(draw, kind):
    assert as_without_twins(shown(saved(draw(n), kind) for n in range(40)))


def test_each_image_is_decoded_once_for_all_splits_and_selections(cache, monkeypatch):
    decoded, decode = [], image_prints.decode_image
    monkeypatch.setattr(image_prints, "decode_image", lambda *a: decoded.append(1) or decode(*a))
    data = shown(saved(photo(n % 20)) for n in range(40))
    train, _ = data.split(0.3)
    train.split(0.3, near_images=True)
    vlmpack.mix([train, data])
    assert len(decoded) == 20


def test_an_image_that_does_not_decode_stops_no_split():
    images = [saved(photo(n), "JPEG") for n in range(10)]
    assert len(shown([images[0][:-900], *images[1:]]).split(eval_size=3)[1]) == 3


def test_look_alikes_take_memory_in_proportion_to_their_number():
    def peak(count):
        pixels = np.array(photo(0))
        images = []
        for n in range(count):
            pixels[0, 0, :2] = divmod(n, 256)
            pixels[30:40, 40:50] += np.random.default_rng(n).integers(0, 2, (10, 10, 3), np.uint8)
            images.append(saved(Image.fromarray(pixels), "BMP"))
        index = shown(images).index
        tracemalloc.start()
        groups = image_groups(index, *index.media_hashes(), near=True)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(set(groups)) < count / 4
        return most

    peak(20)  # which compiles
    assert peak(600) < 12 * peak(60)


TWINS = {
    "one prompt": lambda n: [chat(f"Sum {n}?", "red"), chat(f" Sum {n}?\n", "blue")],
    "a beginning": lambda n: [chat(f"Sum {n}?", "red"), chat(f"Sum {n}?", "red", "So?", "blue")],
    "a beginning after a greeting": lambda n: [
        chat("Hi", "Hello", f"Sum {n}?", "red"),
        chat("Hi", "Hello", f"Sum {n}?", "blue", "So?", "green"),
    ],
    "a beginning after a fixed prompt": lambda n: [
        chat("Write a poem.", f"red {n}"),
        chat("Write a poem.", f"red {n}", "Again.", "blue"),
    ],
    "a pair": lambda n: [
        chat(f"Sum {n}?", "red"),
        {"prompt": f"Sum {n}?", "chosen": "green", "rejected": "blue"},
    ],
    "a document cut short": lambda n: [{"text": f"{n} " + "red bar " * k} for k in (40, 90)],
}


@pytest.mark.parametrize("kind", TWINS)
def test_texts_that_begin_alike_stay_on_one_side(kind):
    data = load(record for n in range(30) for record in TWINS[kind](n))
    assert on_both_sides(data, 2, group_copies=False)
    assert not on_both_sides(data, 2)
    with pytest.raises(vlmpack.DataError, match=r"30 of the 30 .*record 0.*record 1.*without"):
        refuse_overlap(data.select(range(0, 60, 2)), data.select(range(1, 60, 2)))
    refuse_overlap(*data.split(0.4))


def test_the_many_steps_of_a_few_agents_are_no_fixed_instruction():
    steps = (chat(f"Task {n}", *["go", "ok"] * k, "go") for n in range(6) for k in range(25))
    assert not on_both_sides(load(steps), 25)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: chat("Write a poem.", f"red {n}"),
        lambda n: chat(f"Write poem {n % 3}.", f"red {n}"),
        lambda n: chat("Write a poem." if n % 2 else f"Sum {n}?", f"red {n}"),
        lambda n: chat("Sum 1?", "red", f"Sum {n}?", "blue", system="Be brief."),
        lambda n: chat("Sum up.", "red", system=f"The text is {n}."),
        lambda n: {"image": saved(photo(n)), "question": "Describe it.", "answer": "red"},
    ],
)
def test_a_fixed_instruction_makes_no_group_and_no_overlap(make):
    data = load(map(make, range(90)))
    assert as_without_twins(data)
    refuse_overlap(load(map(make, range(70))), load(map(make, range(70, 90))))
    train, val = data.split(eval_size=10)
    refuse_overlap(train.select(train.ids[:2]), val.select(val.ids[:2]))


def test_the_fixed_instruction_of_a_small_source_makes_no_group_in_a_mixture():
    poems = load(chat("Write a poem.", f"red {n}") for n in range(15))
    assert as_without_twins(vlmpack.mix([poems, load(chat(f"{n}?", "red") for n in range(200))]))


def test_a_frequent_greeting_and_a_placeholder_are_no_overlap():
    def make(n):
        if n % 5 == 1:
            return {"image": saved(photo(0)), "question": f"Sum {n}?", "answer": "red"}
        return chat("hi" if n % 16 == 0 else f"Sum {n}?", f"red {n}")

    refuse_overlap(load(map(make, range(400))), load(map(make, range(400, 500))))


def test_without_and_mix_leave_out_the_twins_of_the_eval_side():
    first = shown(saved(photo(n)) for n in range(20))
    second = shown((saved(photo(n), "JPEG") for n in range(10, 30)), "Where is {}?")
    train, val = first.split(eval_size=8)
    kept = [i for i in range(20) if i + 10 not in val.ids]
    assert second.without(val).ids == kept and len(kept) < 20
    assert vlmpack.mix([train, second]).ids == [*train.ids, *(i + 20 for i in kept)]
    asked_again = shown((saved(photo(n)) for n in range(20)), "Where is {}?")
    with pytest.raises(vlmpack.DataError, match="8 of the 20"):
        refuse_overlap(asked_again, val)
    refuse_overlap(asked_again.without(val), val)
