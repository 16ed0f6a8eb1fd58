"""Training speed end to end: vlmpack against TRL's stock SFTTrainer at its best batch size.

Both train on the same samples for one epoch, with loss on the answers, and take the same number of
optimizer steps. vlmpack's time includes measuring the data from an empty cache, and planning.

With --import-only, one TRL script runs with either import, at a global batch of 20.
"""

import math
import os
import statistics
import tempfile
import time
from functools import partial

import architectures
import datasets
import torch
import transformers
import trl
from torch.utils.flop_counter import FlopCounterMode
from workload import argument_parser, chats, hardware, samples_of

import vlmpack
from vlmpack.models.tiny import tiny_tokenizer


def arguments(flags, kind, folder, batches, **more):
    on_gpu = flags.device.type == "cuda"
    return kind(
        folder,
        num_train_epochs=1,
        gradient_accumulation_steps=math.ceil(batches / flags.steps),
        learning_rate=1e-6,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        gradient_checkpointing=False,
        dataloader_num_workers=flags.workers,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **more,
    )


def stock(flags, model, processor, records, batch_size, by_length, folder):
    model.set_attn_implementation("sdpa")
    grouping = {"train_sampling_strategy": "group_by_length", "remove_unused_columns": False}
    order = grouping if by_length else {}
    config = arguments(
        flags,
        trl.SFTConfig,
        folder,
        math.ceil(len(records) / batch_size),
        per_device_train_batch_size=batch_size,
        max_length=None,
        **order,
    )
    return trl.SFTTrainer(model, config, train_dataset=records, processing_class=processor)


def packed(flags, model, processor, samples, max_tokens, share_prefix, folder):
    os.environ["VLMPACK_CACHE"] = folder
    data = vlmpack.load(samples, processor)
    options = {"max_tokens": max_tokens, "share_prefix": share_prefix}
    rows = len(vlmpack.Loader(data, **options))
    config = arguments(
        flags, transformers.TrainingArguments, folder, rows, per_device_train_batch_size=1
    )
    return vlmpack.Trainer(model, config, train_dataset=data, **options)


def trl_script(flags, model, processor, records, library, batch_size, folder):
    """One script for both libraries, which sets nothing of vlmpack's."""
    os.environ["VLMPACK_CACHE"] = folder
    model.set_attn_implementation("sdpa")
    config = arguments(
        flags,
        trl.SFTConfig,
        folder,
        flags.steps * flags.global_batch // batch_size,
        per_device_train_batch_size=batch_size,
        max_length=None,
    )
    return library.SFTTrainer(model, config, train_dataset=records, processing_class=processor)


def compare_imports(flags, model, processor, records):
    if flags.messages:
        whole = [[*row["prompt"], *row["completion"]] for row in records.remove_columns("images")]
        records = records.select_columns("images").add_column("messages", whole)
    script = partial(trl_script, flags, model, processor)
    sizes = [size for size in flags.batch_sizes if flags.global_batch % size == 0]
    theirs, ours = (
        {
            f"from {library.__name__} import, {size} x {flags.global_batch // size}": partial(
                script, records, library, size
            )
            for size in sizes
        }
        for library in (trl, vlmpack)
    )
    warm_up = [partial(script, records.select([0, 1]), library, 2) for library in (trl, vlmpack)]
    compare(flags, len(records), theirs, ours, warm_up)


def seconds_for(make_trainer, flags):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        trainer = make_trainer(folder)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        if flags.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start


def compare(flags, samples, baselines, ours, warm_up):
    for make_trainer in warm_up:
        seconds_for(make_trainer, flags)
    times = {name: [] for name in baselines | ours}
    for _ in range(flags.runs):  # in turns, to share the machine's noise
        for name, make_trainer in (baselines | ours).items():
            times[name].append(seconds_for(make_trainer, flags))
    rates = {name: samples / statistics.median(each) for name, each in times.items()}
    best = max(rates[name] for name in baselines)
    for name, rate in rates.items():
        spread = f"{min(times[name]):.1f} to {max(times[name]):.1f} s"
        print(f"{name:38} {rate:8.2f} samples a second, {rate / best:5.2f}x  ({spread})")


def as_records(found, lengths):
    """TRL's prompts and completions, with the lengths that grouping by length needs."""
    rows = [
        {
            "prompt": messages[:-1],
            "completion": messages[-1:],
            "images": [{"bytes": image, "path": None} for image in images],
            "length": int(length),
        }
        for (messages, images), length in zip(found, lengths, strict=True)
    ]
    return datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))


def predicted_gain(model, data, max_tokens):
    """By the operations in the linear layers, which grow with the tokens and the patches."""

    def operations(share_prefix):
        loader = vlmpack.Loader(data, max_tokens, share_prefix=share_prefix, logits="labels")
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            for batch in loader:
                model(**batch.to(model.device))
        linear = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.convolution)
        return sum(counter.get_flop_counts()["Global"].get(each, 0) for each in linear)

    vlmpack.use_packed_attention(model)
    return operations(False) / operations(True)


def parse_flags(description):
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    parser = argument_parser(description)
    parser.set_defaults(samples=80, runs=1)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--model", choices=architectures.NAMES, default="small-smolvlm")
    parser.add_argument("--shrink", type=int, default=4, help="for qwen: 1 is the 3B model")
    parser.add_argument("--tiled", action="store_true", help="for SmolVLM")
    parser.add_argument("--offline", action="store_true", help="for qwen: train a tokenizer here")
    parser.add_argument("--max-tokens", type=int, nargs="+", default=[1024])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--steps", type=int, default=2, help="optimizer steps in the epoch")
    parser.add_argument("--import-only", action="store_true", help="time one script both ways")
    parser.add_argument("--global-batch", type=int, default=20, help="that script's step")
    parser.add_argument("--messages", action="store_true", help="it has loss on every token")
    return parser.parse_args()


def main():
    flags = parse_flags(__doc__)
    every, tokenizer = samples_of(flags.data), None
    if flags.offline:
        texts = [turn.text for sample in every for turn in sample.turns]
        tokenizer = tiny_tokenizer(texts, ["<|im_end|>", "<|im_start|>"])
    shape = {"shrink": flags.shrink, "tiled": flags.tiled, "tokenizer": tokenizer}
    processor, model = architectures.build(flags.model, **shape)
    model.to(flags.device)
    print(torch.cuda.get_device_name() if flags.device.type == "cuda" else hardware())

    data = vlmpack.load(every, processor)
    data = data.select(data.ids.array[data.index.tokens[data.ids] <= min(flags.max_tokens) - 100])
    if flags.samples < len(data):
        _, data = data.split(eval_size=flags.samples)  # at random, with an image's samples together
    found = chats(flags.data, 1)
    records = as_records([found[i] for i in data.ids], data.index.tokens[data.ids])
    samples = [every[i] for i in data.ids]

    print(f"{len(data)} samples, of {data.index.tokens[data.ids].mean():.0f} tokens on average")
    if flags.import_only:
        compare_imports(flags, model, processor, records)
        return

    stock_on = partial(stock, flags, model, processor)
    packed_on = partial(packed, flags, model, processor)
    baselines = {
        f"SFTTrainer, batches of {size}{', by length' * by_length}": partial(
            stock_on, records, size, by_length
        )
        for size in flags.batch_sizes
        for by_length in {False, size > 1}
    }
    ours = {
        f"vlmpack, rows of {tokens:,}{', sharing' * on}": partial(packed_on, samples, tokens, on)
        for tokens in flags.max_tokens
        for on in (False, True)
    }
    warm_up = [
        partial(stock_on, records.select([0]), 1, False),
        partial(packed_on, samples[:2], flags.max_tokens[0], True),
    ]
    compare(flags, len(data), baselines, ours, warm_up)
    gain = predicted_gain(model, data, max(flags.max_tokens))
    print(f"The saved tokens and patches predict {gain:.2f}x from sharing.")


if __name__ == "__main__":
    main()
