"""GRPO on real SmolVLM: one step of one script, with TRL's import and with vlmpack's.

A prompt gets 8 completions, and the loss has a KL term. Scoring is a step on fixed completions: the
reference pass, the training pass and the update. The whole step also generates. All have the
micro-batch size that is best for TRL, and the baselines a labels-only output layer. The second
baseline is a TRL that processes each image once, and runs a frozen tower on it once.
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
# Whether the prompt has the photo, and the new tokens. Without it, there is little to share.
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
    (has_photo, tokens), seconds = work, {}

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

    question = "Describe the photo." if has_photo else "Write a story."
    row = {"prompt": [{"role": "user", "content": question}]}
    row |= {"images": [flags.photo]} if has_photo else {}
    lora = peft.LoraConfig(r=16, target_modules=r".*text_model.*_proj")
    processor = smolvlm(tiled=True)
    processor.image_processor.size.longest_edge = flags.longest_edge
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
            processing_class=processor,
            peft_config=None if flags.full else lora,
            callbacks=[Stopwatch()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return seconds["generation"], seconds["rest"]


def compare(flags, name):
    run, completions = partial(step, flags, WORKS[name]), []
    print(f"\n{name}: {WORKS[name][1]} new tokens, {'a' if WORKS[name][0] else 'no'} photo")
    # TRL's scoring gains nothing from its generation, so one step times both.
    first, *others = flags.batch_sizes
    generation, rest = run(trl.GRPOTrainer, first, completions, generates=True)
    by_size = {first: rest}
    by_size |= {n: run(trl.GRPOTrainer, n, completions, generates=False)[1] for n in others}
    size = min(by_size, key=by_size.get)
    print("TRL's scoring:", ", ".join(f"{t:.1f} in batches of {n}" for n, t in by_size.items()))
    found = {"TRL": (by_size[size], generation, generation + by_size[size])}
    bases = {"TRL, each image once": EachImageOnce} if name == "short" else {}
    for label, base in (bases | {"vlmpack": vlmpack.GRPOTrainer}).items():
        _, scoring = run(base, size, completions, generates=False)
        generation, rest = run(base, size, completions, generates=True)
        found[label] = scoring, generation, generation + rest
    for label, times in found.items():
        print(f"{label:22} " + "scoring {:6.1f}, generation {:6.1f}, step {:6.1f}".format(*times))
    ours = found.pop("vlmpack")
    for label, times in found.items():
        gains = (theirs / own for theirs, own in zip(times, ours, strict=True))
        print("Over {}: scoring {:.2f}x, generation {:.2f}x, step {:.2f}x".format(label, *gains))


def main():
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a data file, whose first image is used")
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--longest-edge", type=int, default=1024, help="5 tiles; 2048 gives 13")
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
