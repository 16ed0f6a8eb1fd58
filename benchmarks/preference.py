"""DPO on image pairs: vlmpack's trainer against TRL's at its best batch size.

Each sample's answer is paired with that of a sample about another image. Both trainers take one
epoch, and vlmpack's time includes measuring the data from an empty cache.
"""

import copy
import math
import os
from functools import partial

import architectures
import datasets
import trl
from training import arguments, compare, parse_flags
from workload import chats, hardware

import vlmpack


def pairs_of(path, count):
    found, made = chats(path, 1), []
    for at, (messages, images) in enumerate(found[:count]):
        other = next(turns for turns, own in found[at:] + found[:at] if own != images)
        made.append(
            {
                "prompt": messages[:-1],
                "chosen": messages[-1:],
                "rejected": other[-1:],
                "images": [{"bytes": image, "path": None} for image in images],
            }
        )
    return made


def stock(flags, models, processor, pairs, batch_size, folder):
    for model in models:
        model.set_attn_implementation("sdpa")
    table = datasets.Dataset.from_list(pairs).cast_column("images", datasets.List(datasets.Image()))
    shape = {"per_device_train_batch_size": batch_size, "max_length": None}
    shape["pad_to_multiple_of"] = None if flags.device.type == "cpu" else 128
    config = arguments(flags, trl.DPOConfig, folder, math.ceil(len(pairs) / batch_size), **shape)
    return trl.DPOTrainer(*models, config, train_dataset=table, processing_class=processor)


def packed(flags, models, processor, pairs, max_tokens, share_prefix, folder):
    os.environ["VLMPACK_CACHE"] = folder
    data = vlmpack.load(pairs, processor)
    options = {"max_tokens": max_tokens, "share_prefix": share_prefix}
    rows = len(vlmpack.Loader(data, **options))
    config = arguments(flags, trl.DPOConfig, folder, rows, per_device_train_batch_size=1)
    return vlmpack.DPOTrainer(*models, config, train_dataset=data, **options)


def main():
    flags = parse_flags(__doc__)
    processor, model = architectures.build(flags.model, shrink=flags.shrink, tiled=flags.tiled)
    models = [each.to(flags.device) for each in (model, copy.deepcopy(model))]
    pairs = pairs_of(flags.data, flags.samples)
    stock_on, packed_on = (partial(make, flags, models, processor) for make in (stock, packed))
    baselines = {
        f"DPOTrainer, batches of {n}": partial(stock_on, pairs, n) for n in flags.batch_sizes
    }
    ours = {
        f"vlmpack, rows of {tokens:,}{', sharing' * on}": partial(packed_on, pairs, tokens, on)
        for tokens in flags.max_tokens
        for on in (False, True)
    }
    print(f"{hardware()}\n{len(pairs)} pairs")
    warm_up = [
        partial(stock_on, pairs[:1], 1),
        partial(packed_on, pairs[:1], flags.max_tokens[0], True),
    ]
    compare(flags, len(pairs), baselines, ours, warm_up)


if __name__ == "__main__":
    main()
