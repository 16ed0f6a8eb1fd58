"""The report's forecast beside measured training, for each way of running an epoch.

Every way is a plain loop over batches that are loaded beforehand, with the model's own loss. The
baselines have stock attention and a padding mask.
"""

import statistics
import time

import architectures
import numpy as np
import torch
from workload import argument_parser, hardware

import vlmpack
from vlmpack.data.reading import read_item
from vlmpack.models import CollateOptions
from vlmpack.models.collator import Collator


def padded(data, ids, batch_size):
    for start in range(0, len(ids), batch_size):
        rows = [[read_item(data.index, i)] for i in ids[start : start + batch_size].tolist()]
        yield Collator(data.family, CollateOptions(unpacked=True)).collate(rows)


def seconds_for(model, batches, device):
    start = time.perf_counter()
    for batch in batches:
        moved = {k: v.to(device) if torch.is_tensor(v) else v for k, v in batch.items()}
        model(**moved).loss.backward()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main():
    parser = argument_parser(__doc__)
    parser.set_defaults(samples=40)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--model", choices=architectures.NAMES, default="qwen")
    parser.add_argument("--shrink", type=int, default=8, help="for qwen: 1 is the 3B model")
    parser.add_argument("--max-tokens", type=int, default=1024)
    parser.add_argument("--batch-size", type=int, default=4)
    flags = parser.parse_args()
    processor, model = architectures.build(flags.model, shrink=flags.shrink)
    model = vlmpack.use_packed_attention(model.to(flags.device).train())
    data = vlmpack.load(flags.data, processor)
    data = data.filter(lambda sample: sample.tokens <= flags.max_tokens - 100)
    if flags.samples < len(data):
        _, data = data.split(eval_size=flags.samples)
    shuffled = np.random.default_rng(0).permutation(data.ids.array)
    by_length = shuffled[np.argsort(-data.index.tokens[shuffled], kind="stable")]

    def packed(**options):
        return vlmpack.Loader(data, flags.max_tokens, **options)

    ways = {
        "padded batches": padded(data, shuffled, flags.batch_size),
        "length-grouped batches": padded(data, by_length, flags.batch_size),
        "packing": packed(),
        "share_prefix": packed(share_prefix=True),
        'logits="labels"': packed(share_prefix=True, logits="labels"),
    }
    ways = {way: list(batches) for way, batches in ways.items()}
    forecast = vlmpack.forecast(packed(), model, batch_size=flags.batch_size)
    expected = {each.way: 1 / each.total for each in forecast.now + forecast.then}
    seconds_for(model, ways["packing"][:1], flags.device)
    times = {way: [] for way in ways}
    for _ in range(flags.runs):  # in turns, to share the machine's noise
        for way, batches in ways.items():
            times[way].append(seconds_for(model, batches, flags.device))
    seconds = {way: statistics.median(each) for way, each in times.items()}
    print(f"{hardware()}\n{len(data)} samples; gains over padded batches of {flags.batch_size}")
    for way, own in seconds.items():
        gain = seconds["padded batches"] / own
        error = expected[way] / gain - 1
        print(f"{way:24} {own:6.1f} s: {gain:5.2f}x, forecast {expected[way]:5.2f}x ({error:+.0%})")


if __name__ == "__main__":
    main()
