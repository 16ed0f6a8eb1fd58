"""Whether GRPO learns with vlmpack's import as it does with TRL's: the reward by step, by seed.

A tiny untrained model is asked for the colour of a generated picture. A completion's reward is the
share of its tokens that are that colour's word, so an answer that ignores the picture gets at most
a third. Every weight is trained, with a KL term.
"""

import argparse
import contextlib
import io
import os
import tempfile

import datasets
import numpy as np
import trl
from PIL import Image

import vlmpack
from vlmpack.models.tiny import tiny_idefics3

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
QUESTION = "Which colour is it?"


def pictures(count, seed):
    random, rows = np.random.default_rng(seed), []
    for name in random.choice(list(COLOURS), count).tolist():
        pixels = np.clip(random.normal(COLOURS[name], 40, (24, 24, 3)), 0, 255).astype(np.uint8)
        prompt = [{"role": "user", "content": QUESTION}]
        rows.append({"prompt": prompt, "image": Image.fromarray(pixels), "colour": name})
    return datasets.Dataset.from_list(rows)


def rewards(library, seed, steps, folder):
    processor, model = tiny_idefics3([QUESTION, *(f" {name}" for name in COLOURS)] * 3, seed=seed)
    processor.image_processor.do_image_splitting = False
    model.save_pretrained(f"{folder}/model")  # from where TRL loads the reference too
    words = {name: processor.tokenizer.encode(f" {name}")[-1] for name in COLOURS}

    def share_right(completion_ids, colour, **_):
        pairs = zip(completion_ids, colour, strict=True)
        return [ids.count(words[name]) / len(ids) for ids, name in pairs]

    # The untrained model chooses among a dozen tokens, so that it meets a reward early.
    allowed = {*words.values(), *range(100, 109)}
    unused = [token for token in range(len(processor.tokenizer)) if token not in allowed]
    config = trl.GRPOConfig(
        folder,
        num_generations=8,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=3,
        max_completion_length=3,
        generation_kwargs={"suppress_tokens": unused},
        beta=0.01,
        learning_rate=1e-3,
        max_steps=steps,
        seed=seed,
        logging_steps=1,
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = pictures(3 * steps, seed)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer = library.GRPOTrainer(
            f"{folder}/model", share_right, config, data, processing_class=processor
        )
        trainer.train()
    return np.array([line["reward"] for line in trainer.state.log_history if "reward" in line])


def main():
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=50, help="a multiple of 10")
    flags = parser.parse_args()
    print("The mean reward of each 10 steps")
    for seed in flags.seeds:
        found = {}
        for library in (trl, vlmpack):
            with tempfile.TemporaryDirectory() as folder:
                found[library] = each = rewards(library, seed, flags.steps, folder)
            means = " ".join(f"{mean:.3f}" for mean in each.reshape(-1, 10).mean(1))
            print(f"seed {seed}, {library.__name__:8} {means}")
        differences = np.abs(found[trl] - found[vlmpack])
        equal = int((differences < 1e-6).sum())
        print(f"equal in {equal} of {flags.steps} steps, and at most {differences.max():.3f} apart")


if __name__ == "__main__":
    main()
