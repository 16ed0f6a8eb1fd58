"""GRPO on real SmolVLM: one step of one script, with TRL's import and with vlmpack's.

A photo gets 8 completions, and the loss has a KL term. Scoring is a step on fixed completions: the
reference pass, the training pass and the update. The whole step also generates. Each trainer has
its best micro-batch size, and the baselines have a labels-only output layer. The second baseline
is a TRL that processes each image once, and runs a frozen tower on it once.
"""

import argparse
import os
import tempfile
import time
from functools import partial, wraps
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl
from baselines import labels_only_output_layer
from transformers.modeling_outputs import BaseModelOutputWithPooling
from workload import SMOLVLM, hardware, pil_image, samples_of, smolvlm

import vlmpack

GROUP = 8
# Whether the photo is tiled, and the new tokens.
WORKS = {"short": (True, 64), "long": (False, 256)}


def clock():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class EachImageOnce(trl.GRPOTrainer):
    """For steps with one photo."""

    def __init__(self, *given, **keywords):
        super().__init__(*given, **keywords)
        self.pixels, self.features = None, {}
        for model in filter(None, (self.model, self.ref_model)):
            inner = next(m for m in model.modules() if hasattr(m, "vision_model"))
            stock = inner.get_image_features  # `generate` reads its signature
            inner.get_image_features = wraps(stock)(partial(self.encode, stock))

    def encode(self, stock, pixel_values, pixel_attention_mask, **keywords):
        pixels, mask, is_frozen = pixel_values, pixel_attention_mask, self.ref_model is None
        if not (is_frozen and self.features):
            self.features = stock(pixels[:1], mask[:1], **keywords).pooler_output
        return BaseModelOutputWithPooling(pooler_output=list(self.features) * len(pixels))

    def _tokenize_prompts(self, prompts):
        return [each * len(prompts) for each in super()._tokenize_prompts(prompts[:1])]

    def _get_image_inputs(self, images, input_ids):
        self.pixels = self.pixels or super()._get_image_inputs(images[:1], input_ids)
        return {name: one.expand(len(images), *one.shape[1:]) for name, one in self.pixels.items()}


def step(flags, work, base, size, completions, *, generates):
    """The seconds of generation and of the rest. The first completions are kept for all runs."""
    (tiled, tokens), seconds = work, {}

    class Timed(base):
        def _generate(self, prompts):
            start = clock()
            found = super()._generate(prompts)
            seconds["generation"] = clock() - start
            return found

        def _generate_single_turn(self, *given, **keywords):
            if generates:
                found = super()._generate_single_turn(*given, **keywords)[0]
                completions[:] = completions or found
            return completions, None, None

    class Stopwatch(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.start = clock()

        def on_step_end(self, *_, **__):
            seconds["rest"] = clock() - self.start - seconds["generation"]

    row = {"prompt": [{"role": "user", "content": "Describe the photo."}], "images": [flags.photo]}
    lora = peft.LoraConfig(r=16, target_modules=r".*text_model.*_proj")
    with tempfile.TemporaryDirectory() as folder, labels_only_output_layer():
        config = trl.GRPOConfig(
            folder,
            num_generations=GROUP,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=GROUP // size,
            max_completion_length=tokens,
            generation_kwargs={"min_new_tokens": tokens},
            beta=0.04,
            max_steps=1,
            gradient_checkpointing=flags.checkpointing,
            use_cpu=not torch.cuda.is_available(),
            bf16=torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Timed(
            transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32),
            lambda completion_ids, **_: [len(set(ids)) / len(ids) for ids in completion_ids],
            config,
            train_dataset=datasets.Dataset.from_list([row]),
            processing_class=smolvlm(tiled=tiled),
            peft_config=None if flags.full else lora,
            callbacks=[Stopwatch()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return seconds["generation"], seconds["rest"]


def compare(flags, name):
    bases = {"TRL": trl.GRPOTrainer, "TRL, each image once": EachImageOnce}
    bases |= {"vlmpack": vlmpack.GRPOTrainer}
    completions, found = [], {}
    print(f"\n{name}: {WORKS[name][1]} new tokens, {'tiled' if WORKS[name][0] else 'one tile'}")
    for label in bases if name == "short" else ("TRL", "vlmpack"):
        run, scoring = partial(step, flags, WORKS[name], bases[label]), {}
        if label == "TRL":  # whose scoring gains nothing from generation, so one step times both
            first = flags.batch_sizes[0]
            generation, scoring[first] = run(first, completions, generates=True)
        for size in flags.batch_sizes[len(scoring) :]:
            scoring[size] = run(size, completions, generates=False)[1]
        best = min(scoring, key=scoring.get)
        rest = scoring[best]
        if label != "TRL":
            generation, rest = run(best, completions, generates=True)
        found[label] = scoring[best], generation, generation + rest
        each = ", ".join(f"{seconds:.1f} at {size}" for size, seconds in scoring.items())
        print(
            f"{label:22} scoring {each}; generation {generation:.1f}; step {generation + rest:.1f}"
        )
    for label in found.keys() - {"vlmpack"}:
        gains = (theirs / ours for theirs, ours in zip(found[label], found["vlmpack"], strict=True))
        print("Over {}: scoring {:.2f}x, generation {:.2f}x, step {:.2f}x".format(label, *gains))


def main():
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a data file, whose first image is used")
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--full", action="store_true", help="train every weight, and no LoRA")
    parser.add_argument("--checkpointing", action="store_true", help="of activations")
    flags = parser.parse_args()
    image = next(image for sample in samples_of(flags.data) for image in sample.images)
    flags.photo = pil_image(image.data or Path(image.path).read_bytes())
    print(hardware(), "; in seconds", sep="")
    for base in (trl.GRPOTrainer, vlmpack.GRPOTrainer):  # to warm up
        step(flags, (False, 2), base, GROUP, [], generates=True)
    for name in flags.works:
        compare(flags, name)


if __name__ == "__main__":
    main()
