"""Small generated datasets, and ways to go through them."""

import json
from functools import cache
from random import Random

import numpy as np
from support.containers import picture

import vlmpack
from vlmpack.models.tiny import tiny_idefics3

WORDS = ["red", "green", "blue", "circle", "square", "bar", "chart", "left", "right", "many"]


@cache
def processor():
    return tiny_idefics3([" ".join(WORDS)] * 3)[0]


def model():
    """A new tiny Idefics3 for `processor()`, with the same weights each time."""
    return tiny_idefics3([" ".join(WORDS)] * 3)[1]


def image_bytes(seed, size=(40, 30), kind="PNG"):
    return picture(*size, kind, seed)


def records(count, *, seed=0, images=(0, 1, 1, 2)):
    """Distinct records in the_cauldron's layout, each with one of `images` pictures."""
    made = []
    for number in range(count):
        random = Random(f"{seed} {number}")
        pictures = [
            image_bytes(random.getrandbits(32), random.choice([(40, 30), (60, 20), (24, 50)]))
            for _ in range(random.choice(images))
        ]
        answer = " ".join(random.choices(WORDS, k=random.randint(1, 60)))
        made.append(
            {
                "images": [{"bytes": data, "path": None} for data in pictures],
                "texts": [{"user": f"Question {seed} {number}?", "assistant": answer}],
            }
        )
    return made


def dataset(count, **how):
    return vlmpack.load(records(count, **how), processor())


def llava_record(question, answer="red", image=None):
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    return {"conversations": turns} | ({"image": image} if image else {})


def write_jsonl(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def write_llava(folder, count, *, name="train.jsonl", first=0):
    """A JSON Lines file whose record `n` is about the file `n.jpg` beside it."""
    lines = []
    for number in range(first, first + count):
        (folder / f"{number}.jpg").write_bytes(image_bytes(number, (64, 48), "JPEG"))
        answer = " ".join(WORDS[: 1 + number % len(WORDS)])
        lines.append(llava_record(f"<image>\nQuestion {number}?", answer, f"{number}.jpg"))
    return write_jsonl(folder / name, lines)


def ids_in(batches):
    return [sample for batch in batches for row in batch.sample_ids for sample in row]


def contents(data):
    """All that a dataset gives, as values that compare with ==."""
    samples = [{k: np.asarray(v).tolist() for k, v in data.sample(i).items()} for i in data.ids]
    return samples, data.fingerprint, data.skipped, data.ids.array.flags.writeable
