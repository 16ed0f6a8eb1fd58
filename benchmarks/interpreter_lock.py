"""How much a loader slows a loop of tiny torch operations, which is what a GPU's step is to Python.

The loop takes batches at a fixed rate of samples. Spells with and without the loader take turns,
and the figure is the median loss of operations a second. It needs a free core for the loader.
"""

import itertools
import statistics
import time

import torch
from workload import argument_parser, hardware, repeated, smolvlm

import vlmpack


def spell(batches, seconds, rate):
    """Operations a second, and samples a second, with batches taken as they fall due."""
    x, operations, samples = torch.ones(8), 0, 0
    start = time.perf_counter()
    # It lasts until its last batch has been used up, or the rate would be too high.
    while (elapsed := time.perf_counter() - start) < seconds or samples > rate * elapsed:
        if elapsed < seconds and samples < rate * elapsed:
            samples += sum(map(len, next(batches).sample_ids))
        for _ in range(20):
            x = (x * 0.5).add(1).relu()
        operations += 60
    return operations / elapsed, samples / elapsed


def slowing(batches, args, runs):
    losses, rates = [], []
    for _ in range(runs):
        beside, rate = spell(batches, args.seconds, args.rate)
        spell(batches, 0.2, 0)  # the loader fills its queue, and then rests
        losses.append(1 - beside / spell(batches, args.seconds, 0)[0])
        rates.append(rate)
    spread = f"{min(losses):.1%} to {max(losses):.1%}"
    return (
        f"{statistics.median(losses):5.1%} ({spread}) at {statistics.median(rates):.0f} samples/s"
    )


def compare(name, loader, args):
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    next(batches)
    start = time.perf_counter()
    print(f"{name}: on threads, the loop slows by {slowing(batches, args, 1)}", flush=True)
    while not loader.stats().helper_batches and time.perf_counter() - start < args.patience:
        spell(batches, 0.2, args.rate)
    where = "in the helper" if loader.stats().helper_batches else "with NO helper"
    after = time.perf_counter() - start
    print(
        f"{name}: {where}, after {after:.0f} s, by {slowing(batches, args, args.runs)}", flush=True
    )
    loader.close()


def main():
    parser = argument_parser(__doc__)
    parser.set_defaults(seconds=1, runs=9)
    parser.add_argument("--rate", type=float, default=100, help="samples a second")
    parser.add_argument("--max-tokens", type=int, default=2048)
    parser.add_argument("--tiled", action="store_true", help="which needs more than one free core")
    parser.add_argument("--patience", type=float, default=30, help="seconds to wait for the helper")
    kinds = ["loader", "stream"]
    parser.add_argument("--cases", nargs="+", choices=kinds, default=kinds)
    args = parser.parse_args()
    torch.set_num_threads(1)
    processor = smolvlm(tiled=args.tiled)
    options = {"max_tokens": args.max_tokens, "num_workers": args.workers, "uint8": True}
    print(f"{args.data.name}, {args.workers} workers, {hardware()}")
    with repeated(args.data, args.samples) as source:
        if "loader" in args.cases:
            loader = vlmpack.Loader(vlmpack.load(**source, processor=processor), **options)
            compare("Loader", loader, args)
        if "stream" in args.cases:
            # A short window, so that measuring is spread over the spells and not missed by most.
            stream = vlmpack.stream(**source, processor=processor, window=128, **options)
            compare("stream", stream, args)


if __name__ == "__main__":
    main()
