"""One TRL script, with TRL's import and with vlmpack's: samples a second and peak memory.

    python benchmarks/gpu.py [--models Qwen3-VL-2B ...] [--device cpu --shrink 16]

It trains a LoRA in bfloat16 with the tower frozen, and otherwise with TRL's defaults. It needs no
network: the weights are random, and the 640 x 480 photos and the text are generated. The first
steps, in which kernels are compiled and tuned, are not timed. It fails if a kernel falls back.
"""

import argparse
import gc
import io
import os
import sys
import tempfile
import time
from importlib.util import find_spec

import architectures
import datasets
import numpy as np
import peft
import torch
import transformers
import trl
from PIL import Image

import vlmpack
from vlmpack.models.attention import row_kernels
from vlmpack.models.tiny import tiny_tokenizer

TEXT = "the a red blue large small dog cat chart table left right is on under near two four "


def records(count, questions, side):
    """`questions` about each photo, in a random order. Answers have a median of 40 words."""
    random, made = np.random.default_rng(0), []

    def text(median):
        return " ".join(random.choice(TEXT.split(), 1 + int(median * random.lognormal(0, 0.6))))

    for _ in range(-(-count // questions)):
        coarse, file = random.integers(256, size=(12, 16, 3), dtype=np.uint8), io.BytesIO()
        Image.fromarray(coarse).resize((side, side * 3 // 4), Image.BICUBIC).save(file, "JPEG")
        made += [
            {
                "prompt": [{"role": "user", "content": text(15)}],
                "completion": [{"role": "assistant", "content": text(40)}],
                "images": [{"bytes": file.getvalue(), "path": None}],
            }
            for _ in range(questions)
        ]
    data = datasets.Dataset.from_list([made[at] for at in random.permutation(len(made))[:count]])
    return data.cast_column("images", datasets.List(datasets.Image()))


class Clock(transformers.TrainerCallback):
    def __init__(self, warm_up):
        self.warm_up, self.times = warm_up, []

    def on_step_end(self, args, state, control, **_):
        if state.global_step in (self.warm_up, state.max_steps):
            if args.device.type == "cuda":
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())


def measure(library, name, data, flags):
    on_gpu = flags.device == "cuda"
    gc.collect()
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    tokenizer = tiny_tokenizer([TEXT * 2] * 9, ["<|im_end|>", "<|im_start|>"])
    processor, model = architectures.qwen3_shaped(name, tokenizer, flags.shrink, flags.device)
    lora = peft.LoraConfig(r=16, target_modules=r".*language_model.*_proj\w*")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VLMPACK_CACHE"] = folder
        config = trl.SFTConfig(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=flags.batch_size,
            max_length=None,
            use_cpu=not on_gpu,
            bf16=on_gpu,
            dataloader_num_workers=flags.workers,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        clock = Clock(flags.warm_up)
        given = {"train_dataset": data, "processing_class": processor, "peft_config": lora}
        trainer = library.SFTTrainer(model, config, callbacks=[clock], **given)
        trainer.remove_callback(transformers.PrinterCallback)
        loss = trainer.train().training_loss
    rate = flags.steps * flags.batch_size / (clock.times[1] - clock.times[0])
    memory = f"{torch.cuda.max_memory_allocated() / 1e9:.1f}" if on_gpu else "-"
    return rate, memory, loss


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    shapes = list(architectures.QWEN3_SHAPES)
    parser.add_argument("--models", nargs="+", choices=shapes, default=shapes)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--shrink", type=int, default=1, help="how many times smaller the models are"
    )
    parser.add_argument("--batch-size", type=int, default=32, help="samples in a step")
    parser.add_argument("--steps", type=int, default=10, help="that are timed")
    parser.add_argument("--warm-up", type=int, default=3, help="steps before those")
    parser.add_argument("--workers", type=int, default=min(8, os.cpu_count()))
    flags = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    datasets.disable_progress_bars()
    count = (flags.warm_up + flags.steps) * flags.batch_size
    machine = torch.cuda.get_device_name() if flags.device == "cuda" else "CPU"
    versions = (f"{each.__name__} {each.__version__}" for each in (torch, transformers, trl))
    lines = [
        f"{machine}, {', '.join(versions)}\n",
        "| shape | questions | TRL, samples/s | vlmpack | gain | TRL, GB | vlmpack | losses |",
        "| --- " * 8 + "|",
    ]
    for name in flags.models:
        for questions in (5, 1):
            data = records(count, questions, max(640 // flags.shrink, 64))
            rates, memory, losses = zip(
                *(measure(each, name, data, flags) for each in (trl, vlmpack)), strict=True
            )
            figures = [*(f"{rate:.1f}" for rate in rates), f"{rates[1] / rates[0]:.2f}x", *memory]
            figures.append(", ".join(f"{loss:.2f}" for loss in losses))
            lines.append(f"| {name} | {questions} | {' | '.join(figures)} |")
            print(lines[-1], flush=True)
    print("", *lines, sep="\n")
    failed = fallen_back(row_kernels._usable) if flags.device == "cuda" else []
    return f"These kernels fell back, or never ran: {', '.join(failed)}" if failed else 0


def fallen_back(verdicts):
    """Of the kernels that should have run, given each trial's verdict."""
    failed = [case for case, works in verdicts.items() if not works]
    if not find_spec("fla"):  # recurrent layers then have no kernel to fall back from
        failed = [case for case in failed if case[0] != "the kernel of"]
    if not any(case[0] is row_kernels.varlen for case in verdicts):
        failed.append((row_kernels.varlen,))
    names = ((getattr(each, "__name__", each) for each in case[:2]) for case in failed)
    return sorted({" ".join(map(str, each)) for each in names})


if __name__ == "__main__":
    sys.exit(main())
