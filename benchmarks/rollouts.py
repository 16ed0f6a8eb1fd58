"""What planning a step of rollouts costs beside scoring it, and what one prefill saves.

python benchmarks/rollouts.py planning PHOTOS
python benchmarks/rollouts.py generation PHOTOS

Both use SmolVLM-256M-Instruct with its real weights, in float32, and a folder of photos. An image
is one tile unless `--tiled` is given, which makes the model's work about 17 times as large.

`planning` times all that happens before the first batch is collated: making each `Rollout` from
lists, reading and hashing its image, finding the trees and packing them. It is the median of five
calls after a first, which also compiles. Answers are random tokens, so only prompts are shared.
Scoring is one pass without gradients, the cheapest that a step has. It is timed on `--batches` of
the step's batches and scaled by tokens, or on all of them with `--batches 0`.

`generation` gives `model.generate` a row for each answer, as TRL does. Both sides sample with one
seed and write all their tokens. Preparing the pixels counts only for `generate_shared`.
"""

import argparse
import statistics
import time
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from workload import SMOLVLM, hardware, smolvlm

import vlmpack

QUESTION = "Describe this photo in detail, and say what is unusual about it."


def timed(work):
    start = time.perf_counter()
    result = work()
    return result, time.perf_counter() - start


def photos(folder, count):
    """Where the folder has too few, the others are crops of those, so that all differ."""
    paths = sorted(path for path in Path(folder).rglob("*") if path.suffix in (".jpg", ".png"))
    for at, path in zip(range(count), cycle(paths), strict=False):
        image = Image.open(path).convert("RGB")
        yield image.crop((at // len(paths), 0, *image.size))


def prompt_for(processor, image):
    content = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
    how = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    return processor.apply_chat_template([{"role": "user", "content": content}], **how)


def planning(flags, processor, model, images):
    random, given = np.random.default_rng(0), []
    for image in images:
        ids = prompt_for(processor, image)["input_ids"][0]
        scored = [False] * len(ids) + [True] * flags.new_tokens
        for answer in random.integers(100, 40_000, (flags.group, flags.new_tokens)).tolist():
            given.append((ids + answer, scored, [image]))

    def plan():
        rollouts = [vlmpack.Rollout(*each) for each in given]
        return vlmpack.pack_rollouts(rollouts, processor, model=model)

    batches, first = timed(plan)
    planned = statistics.median(timed(plan)[1] for _ in range(5))
    every, collated = timed(lambda: list(batches))
    tokens = [batch["input_ids"].numel() for batch in every]
    some = every[: flags.batches or None]
    with torch.no_grad():
        _, seconds = timed(lambda: [vlmpack.token_logprobs(model(**b), b)[0].cpu() for b in some])
    scoring = seconds * sum(tokens) / sum(tokens[: len(some)])
    print(f"{len(given):,} rollouts of {sum(len(ids) for ids, *_ in given):,} tokens became")
    print(f"{len(every)} batches of {sum(tokens):,} tokens, of which {len(some)} were scored")
    print(f"planning {planned:.3f} s (the first call {first:.1f} s), collating {collated:.3f} s")
    print(f"one scoring pass {scoring:.1f} s: planning is {planned / scoring:.2%} of it")


def generation(flags, processor, model, images):
    rows = [image for image in images for _ in range(flags.group)]
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    padding = {"padding": True, "padding_side": "left", "return_tensors": "pt"}
    inputs = processor(text=[text] * len(rows), images=[[each] for each in rows], **padding)
    prompts = [
        vlmpack.Rollout(ids[mask.bool()], images=[image])
        for ids, mask, image in zip(inputs.input_ids, inputs.attention_mask, rows, strict=True)
    ]
    how = {"do_sample": True, "top_k": 0, "max_new_tokens": flags.new_tokens}
    how |= {"min_new_tokens": flags.new_tokens}
    torch.manual_seed(0)
    theirs, stock = timed(lambda: model.generate(**inputs.to(model.device), **how).cpu())
    vlmpack.generate_shared(model, prompts[:1], processor, pixels="exact", max_new_tokens=1)
    prompts = [vlmpack.Rollout(p.token_ids, images=[i]) for p, i in zip(prompts, rows, strict=True)]
    torch.manual_seed(0)
    how |= {"pixels": "exact"}
    ours, shared = timed(lambda: vlmpack.generate_shared(model, prompts, processor, **how).cpu())
    print(f"model.generate {stock:.1f} s, generate_shared {shared:.1f} s: {stock / shared:.1f}x")
    print(f"{(ours == theirs).all(1).sum()} of {len(rows)} answers are the same, token for token")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["planning", "generation"])
    parser.add_argument("photos", help="a folder of images")
    parser.add_argument("--prompts", type=int, help="128 for planning, and 2 for generation")
    parser.add_argument("--group", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--batches", type=int, default=2)
    parser.add_argument("--tiled", action="store_true")
    flags = parser.parse_args()
    processor = smolvlm(tiled=flags.tiled)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    print(hardware())
    run = planning if flags.what == "planning" else generation
    count = flags.prompts or (128 if run is planning else 2)
    run(flags, processor, model, list(photos(flags.photos, count)))


if __name__ == "__main__":
    main()
