"""The dense mask, per-sample attention and `logits="labels"`: time and peak memory.

    python benchmarks/attention.py [--device cuda] [--tokens 2048 8192 32768] [--json]

A small model gets one packed row, or its samples "alone". Each case runs in a process of its own,
since a process's peak memory never falls. The times include building the mask, and the rest of the
model.
"""

import argparse
import json
import multiprocessing
import platform
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from random import Random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from vlmpack.models.attention.packed import use_packed_attention
from vlmpack.models.row_tensors import label_logits

CASES = ("dense mask", "per-sample", "label logits", "alone")
_SECONDS_A_CASE = 2  # a case is repeated while it has taken less than this
_MOST_REPEATS = 5


def sample_lengths(tokens: int, median: int) -> list[int]:
    random, lengths = Random(0), []
    while (room := tokens - sum(lengths)) > 0:
        lengths.append(min(room, max(2, round(median * random.lognormvariate(0, 0.6)))))
    return lengths


def packed_row(lengths: list[int], case: str, options: argparse.Namespace) -> dict:
    device, positions = options.device, torch.cat([torch.arange(n) for n in lengths])[None]
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(options.vocabulary, positions.shape, generator=generator)
    prompts = torch.cat([torch.arange(n) <= n * (1 - options.labels) for n in lengths])[None]
    row = {"input_ids": ids, "labels": ids.masked_fill(prompts, -100), "position_ids": positions}
    if case == "label logits":
        row |= {k: torch.from_numpy(v) for k, v in label_logits(row["labels"].numpy()).items()}
    return {name: value.to(device) for name, value in row.items()} | {"use_cache": False}


def peak_bytes(device: str) -> int:
    if torch.device(device).type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def measure(attention: str, tokens: int, options: argparse.Namespace) -> dict:
    def now() -> float:
        if torch.device(options.device).type != "cpu":
            torch.accelerator.synchronize(options.device)
        return time.perf_counter()

    def step(lengths: list[int]) -> tuple[float, float, float]:
        model.zero_grad()
        pieces = [[n] for n in lengths] if attention == "alone" else [lengths]
        rows = [packed_row(piece, attention, options) for piece in pieces]
        start = now()
        loss = sum(model(**row).loss for row in rows) / len(rows)
        middle = now()
        loss.backward()
        return middle - start, now() - middle, loss.item()

    torch.manual_seed(0)
    width = options.heads * 64
    config = AutoConfig.for_model(
        options.model,
        head_dim=64,
        linear_num_key_heads=options.heads // 2 or 1,
        linear_num_value_heads=options.heads,
        vocab_size=options.vocabulary,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=options.layers,
        num_attention_heads=options.heads,
        num_key_value_heads=max(1, options.heads // 2),
        max_position_embeddings=tokens,
    )
    model = (
        AutoModelForCausalLM.from_config(config)
        .to(options.device, getattr(torch, options.dtype))
        .train()
    )
    if attention in ("per-sample", "label logits"):
        use_packed_attention(model)
    step([40, 24])
    lengths, before = sample_lengths(tokens, options.median), peak_bytes(options.device)
    runs = [step(lengths)]
    peak = peak_bytes(options.device) - before
    while len(runs) < _MOST_REPEATS and sum(f + b for f, b, _ in runs) < _SECONDS_A_CASE:
        runs.append(step(lengths))
    forward, backward, loss = min(runs, key=lambda run: run[0] + run[1])
    return {
        "tokens": tokens,
        "samples": len(lengths),
        "attention": attention,
        "forward_s": forward,
        "backward_s": backward,
        "peak_mib": peak / 2**20,
        "loss": loss,
        "runs": len(runs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 8192, 32768])
    parser.add_argument("--median", type=int, default=400, help="a sample's median length")
    parser.add_argument("--model", default="llama", help="a model type, such as qwen3_5_text")
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--heads", type=int, default=2, help="1 or an even number, each 64 wide")
    parser.add_argument("--vocabulary", type=int, default=256)
    parser.add_argument("--labels", type=float, default=1, help="the share of tokens with loss")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES[:2])
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    # The server imports the libraries once, and each case starts as a fork of it.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.models.llama.modeling_llama", "vlmpack.models"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        cases = [(name, n) for n in options.tokens for name in options.cases]
        results = [pool.submit(measure, *case, options).result() for case in cases]

    on_gpu = torch.device(options.device).type == "cuda"
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    machine = torch.cuda.get_device_name(options.device) if on_gpu else cpu
    if options.json:
        print(json.dumps({"machine": machine, **vars(options), "results": results}, indent=2))
        return
    print(f"{machine}, {options.dtype}, {options.layers} layers of {options.heads} heads\n")
    print("| tokens | samples | attention | forward s | backward s | peak MiB | loss |")
    print("| ---: | ---: | --- | ---: | ---: | ---: | ---: |")
    for result in results:
        print(
            "| {tokens:,} | {samples} | {attention} | {forward_s:.3f} | {backward_s:.3f} "
            "| {peak_mib:,.0f} | {loss:.5f} |".format(**result)
        )


if __name__ == "__main__":
    main()
