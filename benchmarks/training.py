"""One TRL script, with TRL's import and with vlmpack's, from making the trainer to its last step.

Both train on the same samples, with loss on the answers, an output layer that scores only those,
and the same optimizer steps. TRL gets its best batch size, with and without grouping by length.
vlmpack starts with an empty cache, and its time includes measuring the data and planning.
"""

import copy
import json
import os
import statistics
import tempfile
import time
from functools import partial
from itertools import groupby

import architectures
import datasets
import numpy as np
import peft
import torch
import transformers
import trl
from baselines import labels_only_output_layer
from workload import argument_parser, chats, hardware

import vlmpack


def chosen_chats(flags):
    """A random draw of whole images' chats, or with --distinct of one chat for each image."""
    found = sorted(chats(flags.data, 1), key=lambda chat: chat[1])
    groups = [list(own) for _, own in groupby(found, key=lambda chat: chat[1])]
    order = np.random.default_rng(0).permutation(len(groups))
    return [chat for at in order for chat in groups[at][: 1 if flags.distinct else None]]


def records_of(flags, processor):
    """In TRL's format. A pair's rejected answer is that of a chat about another image."""
    found, rows = chosen_chats(flags), []
    for at, (messages, images) in enumerate(found[: flags.samples]):
        row = {"prompt": messages[:-1], "images": [{"bytes": own, "path": None} for own in images]}
        if flags.dpo:
            other = next(turns for turns, own in found[at:] + found[:at] if own != images)
            rows.append(row | {"chosen": messages[-1:], "rejected": other[-1:]})
        else:
            rows.append(row | {"completion": messages[-1:]})
    lengths = vlmpack.load(rows, processor).index.tokens
    print(f"{len(rows)} samples, of {lengths.mean():.0f} tokens on average")
    table = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    return table, lengths.tolist()


def script(flags, model, processor, records, folder, *, library, batch_size, lengths=None, **own):
    """`own` are options of vlmpack's. With `lengths`, TRL groups its batches by length."""
    on_gpu = flags.device.type == "cuda"
    config = (trl.DPOConfig if flags.dpo else trl.SFTConfig)(
        folder,
        num_train_epochs=flags.epochs,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=flags.global_batch // batch_size,
        max_length=None,
        learning_rate=1e-6,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        gradient_checkpointing=False,
        dataloader_num_workers=flags.workers,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    if not on_gpu:
        config.pad_to_multiple_of = None  # which spares only a GPU's kernels
    if lengths:
        config.train_sampling_strategy, config.remove_unused_columns = "group_by_length", False
        records = records.add_column("length", lengths)
    if flags.lora:
        layers = r".*(text|language)_model.*_proj"
        own["peft_config"] = peft.LoraConfig(r=16, target_modules=layers)
    elif flags.dpo:
        own["ref_model"] = copy.deepcopy(model)
    kind = library.DPOTrainer if flags.dpo else library.SFTTrainer
    return kind(model, args=config, train_dataset=records, processing_class=processor, **own)


class EpochEnds(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_epoch_end(self, args, *_, **__):
        if args.device.type == "cuda":
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def epoch_seconds(flags, model, processor, records, **how):
    """The first epoch's include making the trainer."""
    model, clock = copy.deepcopy(model), EpochEnds()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VLMPACK_CACHE"] = folder
        start = time.perf_counter()
        trainer = script(flags, model, processor, records, folder, **how)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(clock)
        trainer.train()
    return np.diff([start, *clock.times])


def contenders(flags, lengths):
    theirs = {
        f"TRL, batches of {size}{', by length' * grouped}": {
            "library": trl,
            "batch_size": size,
            "lengths": lengths if grouped else None,
        }
        for size in flags.trl_batch_sizes
        for grouped in {False, size > 1 and not flags.dpo}
    }
    ours = {
        f"vlmpack, batches of {size} {options or ''}": {"library": vlmpack, "batch_size": size}
        | options
        for size in flags.batch_sizes
        for options in flags.options
    }
    return theirs, ours


def report(title, times, baselines):
    print(title)
    best = min(statistics.median(times[name]) for name in baselines)
    for name, own in times.items():
        seconds = statistics.median(own)
        print(f"  {name:50} {seconds:6.1f} s {best / seconds:5.2f}x  {np.round(own, 1)}")


def parse_flags(parser):
    parser.set_defaults(samples=20, runs=1, workers=0)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--model", choices=architectures.NAMES, default="smolvlm")
    parser.add_argument("--shrink", type=int, default=4, help="for qwen: 1 is the 3B model")
    parser.add_argument("--tiled", action="store_true", help="for SmolVLM")
    parser.add_argument("--distinct", action="store_true", help="take one sample of each image")
    parser.add_argument("--lora", action="store_true", help="and freeze the tower")
    parser.add_argument("--dpo", action="store_true", help="train on pairs")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--global-batch", type=int, help="samples in a step; by default all")
    parser.add_argument("--trl-batch-sizes", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4], help="vlmpack's")
    parser.add_argument(
        "--options", type=json.loads, nargs="+", default=[{}], help="sets of vlmpack's, as JSON"
    )
    flags = parser.parse_args()
    flags.global_batch = flags.global_batch or flags.samples
    if any(flags.global_batch % size for size in flags.trl_batch_sizes + flags.batch_sizes):
        parser.error(f"Every batch size must divide the step's {flags.global_batch} samples.")
    return flags


def main():
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    datasets.disable_progress_bars()
    flags = parse_flags(argument_parser(__doc__))
    processor, model = architectures.build(flags.model, shrink=flags.shrink, tiled=flags.tiled)
    print(torch.cuda.get_device_name() if flags.device.type == "cuda" else hardware())
    records, lengths = records_of(flags, processor)
    model.to(flags.device)

    short = copy.copy(flags)
    short.epochs = 1
    for library in (trl, vlmpack):  # imports, and loads the compiled kernels
        epoch_seconds(short, model, processor, records.select([0]), library=library, batch_size=1)

    run = partial(epoch_seconds, flags, model, processor, records)
    theirs, ours = contenders(flags, lengths)
    times = {name: [] for name in theirs | ours}
    for _ in range(flags.runs):  # in turns, to share the machine's noise
        for name, how in (theirs | ours).items():
            times[name].append(run(**how))
    parts = {"The first epoch": slice(1), "Later epochs": slice(1, None), "All epochs": slice(None)}
    for title, part in list(parts.items())[: 1 if flags.epochs == 1 else None]:
        seconds = {name: [own[part].sum() for own in runs] for name, runs in times.items()}
        report(title, seconds, theirs)


if __name__ == "__main__":
    with labels_only_output_layer():
        main()
