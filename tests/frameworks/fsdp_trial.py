"""FSDP2 through `vlmpack.Trainer`, on two CPU processes."""

import os
import sys
from pathlib import Path

from support.processes import torchrun


def arguments():
    from accelerate import DistributedType, PartialState
    from support.sharded import sharding

    # accelerate shards only on accelerators, and would use DDP here. The device stays the CPU.
    PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU
    return sharding("fsdp") | {"use_cpu": True}


def is_sharded(trainer):
    from torch.distributed.tensor import DTensor

    weights = [w for group in trainer.optimizer.param_groups for w in group["params"]]
    return all(isinstance(w, DTensor) and w.device_mesh.size() == 2 for w in weights)


def on_each_rank(folder):
    from accelerate import PartialState
    from support.sharded import check_sharded

    state = PartialState(cpu=True)
    found = check_sharded(folder, is_sharded, arguments)
    state.print(f"FSDP2: {found}")
    state.destroy_process_group()


if __name__ == "__main__" and "RANK" in os.environ:
    on_each_rank(Path(sys.argv[1]))
elif __name__ == "__main__":
    done = torchrun(2, __file__, Path.cwd())
    print(done.stdout[done.stdout.rindex("FSDP2:") :], end="")
