"""ZeRO-2 and ZeRO-3 through `vlmpack.Trainer`, on two CPU processes."""

import os
import sys
from functools import partial
from pathlib import Path

from support.processes import torchrun


def arguments(stage):
    from support.sharded import sharding

    config = sharding(f"zero{stage}")["deepspeed"] | {"zero_allow_untested_optimizer": True}
    # By default, tensors as small as these are not sharded.
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    config["zero_optimization"]["reduce_bucket_size"] = 10_000
    return {"deepspeed": config}


def is_sharded(stage, trainer):
    engine = trainer.model_wrapped
    return engine.zero_optimization_stage() == stage and engine.dp_world_size == 2


def on_each_rank(stage, folder):
    from accelerate import PartialState
    from support.sharded import check_sharded

    # use_cpu=True would switch DeepSpeed off, so the back end is chosen here.
    state = PartialState(backend="gloo")
    found = check_sharded(folder, partial(is_sharded, stage), partial(arguments, stage))
    state.print(f"ZeRO-{stage}: {found}")
    state.destroy_process_group()


if __name__ == "__main__" and "RANK" in os.environ:
    on_each_rank(int(sys.argv[1]), Path(sys.argv[2]))
elif __name__ == "__main__":
    for stage in (2, 3):
        variables = {"ACCELERATE_USE_DEEPSPEED": "true", "DS_ACCELERATOR": "cpu"}
        done = torchrun(2, __file__, stage, Path.cwd() / f"zero-{stage}", **variables)
        print(done.stdout[done.stdout.rindex("ZeRO-") :], end="", flush=True)
