"""The manual's loop, word for word, on a model inside DDP and on one inside FSDP."""

import re
import sys

import torch
import torch.distributed as dist
from support import data as tiny
from support.processes import ROOT
from support.training import whole
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import vlmpack

page = (ROOT / "docs/own-loop.md").read_text()
loop = re.search(r"^loader = vlmpack.Loader\(.*?(?=^print)", page, re.DOTALL | re.MULTILINE)[0]


class Watcher:
    """In the optimizer's place. It changes no weight, so each step can be checked by itself."""

    def __init__(self, model, names):
        self.model, self.names, self.steps, self.zero_grad = model, names, [], model.zero_grad

    def step(self):
        batch, loader = self.names["batch"], self.names["loader"]
        found = {n.removeprefix("module."): whole(w.grad) for n, w in self.model.named_parameters()}
        self.steps.append((batch.epoch, loader.samples_in_step(batch.step), found))


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


dist.init_process_group("gloo")
train, results = tiny.dataset(int(sys.argv[2])), {}
for kind, wrap in {"ddp": DistributedDataParallel, "fsdp": sharded}.items():
    names = {"vlmpack": vlmpack, "train": train, "model": wrap(tiny.model().train())}
    names["optimizer"] = Watcher(names["model"], names)
    exec(loop, names)
    results[kind] = names["optimizer"].steps
if dist.get_rank() == 0:
    torch.save(results, sys.argv[1])
dist.barrier()  # a gloo thread that is still at work when Python ends aborts the process
dist.destroy_process_group()
