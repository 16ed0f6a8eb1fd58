"""Samples that begin alike in every way that a tree must handle."""

import warnings
from functools import cache
from random import Random

from support import data, kits

import vlmpack

_STORY = "Look at the bar chart, and say which of the many red and green squares is on the left. "


def record(images, *turns):
    pictures = [{"bytes": data.image_bytes(seed, size), "path": None} for seed, size in images]
    texts = [{"user": user, "assistant": assistant} for user, assistant in turns]
    return {"images": pictures, "texts": texts}


def forking_records(*, images=True, most_turns=2):
    # `twin` has the size of `first`, and so the same tokens, but other pixels.
    first, twin, second, third = (1, (70, 31)), (2, (70, 31)), (3, (20, 45)), (4, (64, 64))
    cases = [
        ([first], ("What is in the picture?", "A red square, and a green bar to its left.")),
        ([], (_STORY * 2 + "Is it red?", "No")),
        ([twin], ("What is in the picture?", "A blue circle.")),
        ([first], ("What is in the picture?", "It is green."), ("Why?", "It is a chart.")),
        ([first, second], ("Are they alike?", "No, one is a circle.")),
        ([first], ("How many?", "4")),
        ([], (_STORY * 2 + "Which?", "The green one.")),
        ([first, third], ("Are they alike?", "Yes")),
        ([first, second], ("Which is red?", "The second.")),
        ([first], ("How many?", "4")),
        ([], ("2 + 2?", "4")),
    ]
    return [record(pictures if images else [], *turns[:most_turns]) for pictures, *turns in cases]


@cache
def dataset(name):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no family covers")
        made = forking_records(images=name != "text", most_turns=1 if name == "paligemma" else 2)
        return vlmpack.load(made, kits.processor(name))


def loader(name, rows=1, **options):
    """All the samples in one batch."""
    tokens = int(dataset(name).index.tokens.sum())
    settings = {"max_tokens": tokens, "batch_size": rows, "num_workers": 0, "share_prefix": True}
    return vlmpack.Loader(dataset(name), **(settings | options))


def questions(pictures, *, most=5):
    """One to `most` distinct records about each picture, in a random order."""
    random = Random(0)
    made = [
        record(
            [(picture, (40, 30 + picture % 3))],
            (f"Question {number}?", " ".join(random.choices(data.WORDS, k=random.randint(1, 20)))),
        )
        for picture in range(pictures)
        for number in range(random.randint(1, most))
    ]
    random.shuffle(made)
    return made
