"""Make one loader, and hand it to two ranks as a spawning launcher does."""

import json
import sys
from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing as mp
from support.data import ids_in, processor

import vlmpack


def train(rank, loader, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    batches = [[batch.epoch, ids_in([batch])] for batch in loader]
    (folder / f"{rank}.json").write_text(json.dumps(batches))
    dist.destroy_process_group()


if __name__ == "__main__":
    kind, path, folder = sys.argv[1:]
    if kind == "Loader":
        loader = vlmpack.Loader(vlmpack.load(path, processor()), 600)
    else:
        loader = vlmpack.stream(path, processor(), 600, window=16)
    loader.set_epoch(3)
    next(iter(loader))
    mp.spawn(train, args=(loader, Path(folder)), nprocs=2)
