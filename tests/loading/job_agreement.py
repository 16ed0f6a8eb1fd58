"""Four ranks go through loaders that agree and loaders that don't, and write what happened."""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from support.data import ids_in, processor

import vlmpack
from vlmpack.distributed import rendezvous
from vlmpack.distributed.ranks import Ranks
from vlmpack.distributed.store import first_posted

folder = Path(sys.argv[1])
data = vlmpack.load(folder / "train.jsonl", processor())
with mock.patch.dict(os.environ, RANK="0", WORLD_SIZE="1"):
    made_too_early = vlmpack.Loader(data, 400)
dist.init_process_group("gloo")
rank = dist.get_rank()
train, val = data.split(eval_fraction=0.25)
pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]


def epoch(data=train, number=0, **settings):
    loader = vlmpack.Loader(data, **{"max_tokens": 400} | settings)
    loader.set_epoch(number)
    batches = list(loader)
    return {"ids": ids_in(batches), "batches": len(batches)}


def resumed_on_rank_0_only():
    loader = vlmpack.Loader(train, 400)
    next(iter(loader))
    state = loader.state_dict()
    if rank == 0:
        loader.load_state_dict(state)
    return ids_in(loader)


def with_own_cache():
    os.environ["VLMPACK_CACHE"] = str(folder / f"cache-{rank}")
    return epoch(max_tokens=450)


def impatient_epoch():
    with mock.patch.object(rendezvous, "TIMEOUT", timedelta(seconds=3)):
        return epoch()


scenarios = {
    "split": lambda: {"train": list(train.ids), "val": list(val.ids)},
    "train": epoch,
    "seed": lambda: epoch(seed=int(rank == 2)),
    "split seed": lambda: epoch(data.split(0.25, seed=rank)[0]),
    "batch size": lambda: epoch(batch_size=1 + (rank == 3)),
    "reduction": lambda: epoch(loss_reduction="sample" if rank == 1 else "token"),
    "epoch": lambda: epoch(number=int(rank > 0)),
    "resume": resumed_on_rank_0_only,
    "val": lambda: epoch(val),
    "tensor parallel": lambda: epoch(rank=rank // 2, world_size=2),
    "groups": lambda: epoch(group=pairs[rank // 2], seed=rank // 2),
    "alone": lambda: epoch(world_size=1) if rank == 1 else None,
    "own cache": with_own_cache,
    "solution": lambda: sorted(set(first_posted(Ranks(rank, 4), "key", bytes([rank]) * 9_000_000))),
    "world size": lambda: epoch(rank=rank % 2, world_size=2) if rank < 3 else epoch(),
    "too early": lambda: ids_in(made_too_early),
    "same rank": lambda: epoch(rank=0, world_size=2),
    "absent": lambda: rank < 3 and impatient_epoch(),
}
results = {}
for name, scenario in scenarios.items():
    try:
        results[name] = scenario()
    except vlmpack.VlmpackError as error:
        results[name] = str(error)
    dist.barrier()
(folder / f"rank{rank}.json").write_text(json.dumps(results))
dist.destroy_process_group()
