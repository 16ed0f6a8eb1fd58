"""Whether `share_prefix`, `balance` and `max_group_share` change how well a small model learns.

A tiny SmolVLM learns three generated sources from scratch: questions about grids of colours,
captions of other grids, and sums. One process runs every rank's batches of a step. All arms have
about as many samples in a step and the same schedule, and are judged on other images.
The arms named for a share of the step meet `--samples-per-step` exactly.
"""

import argparse
import io
import statistics
import time
from functools import partial
from itertools import count, product
from random import Random

import torch
import transformers
from PIL import Image
from workload import hardware

import vlmpack
from vlmpack.models.tiny import tiny_idefics3

COLOURS = ("red", "green", "blue", "yellow", "purple", "black")
CORNERS = ("top left", "top right", "bottom left", "bottom right")
VERBS = ("Name", "Give", "Say", "State", "Write")
WORDINGS = [
    f"{verb} the {noun} at the {{}}." for verb, noun in product(VERBS, ("colour", "square"))
]
ARMS = {
    "neither": {"share_prefix": False, "balance": False},
    "balance": {"share_prefix": False, "balance": True},
    "sharing": {"share_prefix": True, "balance": False},
    "both": {"share_prefix": True, "balance": True},
    "both, groups of 2": {"share_prefix": 2, "balance": True},
}
SHARES = {
    f"{share:g}": {"share_prefix": True, "max_group_share": share}
    for share in (0.125, 0.25, 0.5, 1)
}


def grid(random):
    colours = dict(zip(CORNERS, random.choices(COLOURS, k=4), strict=True))
    image = Image.new("RGB", (64, 64))
    for at, colour in enumerate(colours.values()):
        image.paste(
            colour, (32 * (at % 2), 32 * (at // 2), 32 * (at % 2) + 32, 32 * (at // 2) + 32)
        )
    noise = Image.frombytes("RGB", image.size, random.randbytes(64 * 64 * 3))
    file = io.BytesIO()
    Image.blend(image, noise, 0.3).save(file, "PNG")
    return colours, [{"bytes": file.getvalue(), "path": None}]


def questions(random, many=False):
    colours, images = grid(random)
    pairs = [(f"What is at the {corner}?", f"{colour}.") for corner, colour in colours.items()]
    for colour in random.sample(COLOURS, 6 if many else 2):
        pairs.append((f"How many are {colour}?", f"{list(colours.values()).count(colour)}."))
    if many:  # 50 in all
        for wording, (corner, colour) in product(WORDINGS, colours.items()):
            pairs.append((wording.format(corner), f"{colour}."))
    return images, pairs


def captions(random):
    colours, images = grid(random)
    listings = {"Describe it.": CORNERS, "Describe it from the end.": CORNERS[::-1]}
    return images, [
        (prompt, ", ".join(f"{colours[corner]} at the {corner}" for corner in corners) + ".")
        for prompt, corners in listings.items()
    ]


def sums(random):
    a, b = random.randrange(10), random.randrange(10)
    return [], [(f"Take {a} and add {b}. Item {random.randrange(10**4)}.", f"{a + b}.")]


def sources(scenes, seed, flags):
    random = Random(seed)
    makers = {"questions": partial(questions, many=flags.many_questions)}
    if not flags.questions_only:
        makers |= {"captions": captions, "sums": sums}
    return {
        name: [
            {"images": images, "texts": [{"user": user, "assistant": assistant}]}
            for images, pairs in (scene(random) for _ in range(scenes))
            for user, assistant in pairs
        ]
        for name, scene in makers.items()
    }


def loaders_for(data, samples_per_step, ranks, **settings):
    """The ranks' loaders. A free plan gets rows just long enough for that many samples a step."""
    settings |= {"world_size": ranks, "num_workers": 0, "logits": "labels"}
    tokens = 1024
    if "max_group_share" in settings:
        settings["samples_per_step"] = samples_per_step
    else:
        tokens = 128
        for _ in range(4):
            steps = len(vlmpack.Loader(data, tokens, rank=0, **settings))
            tokens = round(tokens * samples_per_step * steps / len(data))
    return [vlmpack.Loader(data, tokens, rank=rank, **settings) for rank in range(ranks)]


def train(model, loaders, held_out, flags):
    """The held-out loss and the seconds spent training, after each epoch."""
    optimizer = torch.optim.AdamW(model.parameters(), flags.learning_rate)
    steps = vlmpack.count_steps(loaders[0], flags.epochs)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)
    seconds = 0
    for epoch in range(flags.epochs):
        start = time.process_time()
        for loader in loaders:
            loader.set_epoch(epoch)
        for batches in zip(*loaders, strict=True):
            for batch in batches:
                vlmpack.scale_loss(model(**batch).loss, batch, 1).backward()
            if not batch.ends_step:
                continue
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        seconds += time.process_time() - start
        yield vlmpack.eval_loss(model, held_out), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", type=int, default=400, help="in each source")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--samples-per-step", type=int, default=48)
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--arms", nargs="+", choices=ARMS | SHARES, default=list(ARMS))
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--many-questions", action="store_true", help="50 an image")
    parser.add_argument("--questions-only", action="store_true", help="no captions or sums")
    flags = parser.parse_args()
    torch.set_num_threads(1)
    records = sources(flags.scenes, 0, flags)
    texts = [text for each in records.values() for r in each for text in r["texts"][0].values()]
    processor, _ = tiny_idefics3(texts)

    def mixed(records):
        one_tile = {"processor_kwargs": {"do_image_splitting": False}}
        load = partial(vlmpack.load, processor=processor, **one_tile)
        return vlmpack.mix({n: load(r) for n, r in records.items()})

    data = mixed(records)
    held_out = vlmpack.Loader(mixed(sources(100, 1, flags)), 1024, share_prefix=True, num_workers=0)
    print(f"{hardware()}, one thread; {len(data):,} samples an epoch")
    for arm in flags.arms:
        runs = []
        for seed in flags.seeds:
            model = vlmpack.use_packed_attention(tiny_idefics3(texts, seed=seed)[1].train())
            settings = (ARMS | SHARES)[arm]
            loaders = loaders_for(data, flags.samples_per_step, flags.ranks, seed=seed, **settings)
            runs.append(list(train(model, loaders, held_out, flags)))
        print(f"{arm}: {len(data) / loaders[0].schedule.steps(0):.1f} samples a step")
        for epoch, points in zip(count(1), zip(*runs, strict=True), strict=False):
            losses, seconds = zip(*points, strict=True)
            each = " ".join(f"{loss:.4f}" for loss in losses)
            print(
                f"  {epoch * len(data):7,} samples, {statistics.mean(seconds):5.0f} s: "
                f"held-out loss {statistics.mean(losses):.4f} ({each})",
                flush=True,
            )


if __name__ == "__main__":
    main()
