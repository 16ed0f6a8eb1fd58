"""The forecast gain over TRL at Qwen3-VL's real shapes, in five kinds of work.

It runs no model and downloads nothing: the tokenizer is learnt from the data. An image has at most
980 tokens. Both sides have gradient checkpointing, as TRL does by default, and an output layer that
scores only the labels. TRL's batches of 1 have no padding, and its batches of 8 are its default.
"""

import argparse
from pathlib import Path

import architectures
import numpy as np
from workload import chats

import vlmpack

_GENERATIONS = 8


def record(chat, **answers):
    messages, images = chat
    images = [{"bytes": each, "path": None} for each in images]
    return {"prompt": messages[:-1], "images": images} | (answers or {"completion": messages[-1:]})


def kinds_of_work(flags, tokenizer):
    """Each one's records, and the forecast's options."""
    questions, problems = chats(flags.questions, 1), chats(flags.problems, 1)
    firsts = list({tuple(chat[1]): chat for chat in questions}.values())
    pairs = [
        record(chat, chosen=chat[0][-1:], rejected=other[0][-1:])
        for chat, other in zip(firsts, firsts[1:] + firsts[:1], strict=True)
    ]
    text = (part.get("text", "") for messages, _ in problems for part in messages[0]["content"])
    words, random = tokenizer.encode(" ".join(text)), np.random.default_rng(0)

    def completion():
        start = random.integers(len(words) - flags.completion_tokens)
        said = tokenizer.decode(words[start : start + flags.completion_tokens])
        return [{"role": "assistant", "content": [{"type": "text", "text": said}]}]

    prompts = [chat for chat in problems[:100] for _ in range(_GENERATIONS)]
    rollouts = [record(chat, completion=completion()) for chat in prompts]
    alone = list(map(record, problems))
    return {
        "several questions an image": (list(map(record, questions)), {}),
        "LoRA, a frozen tower, three epochs": (alone, {"lora_rank": 16, "epochs": 3}),
        "DPO, one pair an image": (pairs, {}),
        f"GRPO's three passes, G = {_GENERATIONS}": (rollouts, {"scoring_passes": 2}),
        "data that repeats nothing": (alone, {}),
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("questions", type=Path, help="several an image, as COCO's; also for DPO")
    parser.add_argument("problems", type=Path, help="one an image, as MATH-Vision's; for the rest")
    parser.add_argument("--completion-tokens", type=int, default=200, help="in GRPO")
    flags = parser.parse_args()
    tokenizer = architectures.tokenizer_of([flags.questions, flags.problems], 8000)
    built = {
        name: architectures.qwen3_shaped(name, tokenizer, 1, "meta")
        for name in ("Qwen3-VL-2B", "Qwen3-VL-8B")
    }
    sizes = (1, 8)
    print("| work |", *(f"{name}, batches of {size} |" for name in built for size in sizes))
    print("| --- " * (1 + len(built) * len(sizes)) + "|")
    for work, (records, how) in kinds_of_work(flags, tokenizer).items():
        data = vlmpack.load(records, built["Qwen3-VL-2B"][0])
        loader = vlmpack.Loader(data, 8192, share_prefix=16)
        how |= {"gradient_checkpointing": True}
        found = (
            vlmpack.forecast(loader, model.config, batch_size=size, **how)
            for _, model in built.values()
            for size in sizes
        )
        print(f"| {work} |", *(f"{each.overall['padded batches']:.2f}x |" for each in found))


if __name__ == "__main__":
    main()
