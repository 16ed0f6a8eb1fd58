"""Under torchrun, `job_grpo.py FOLDER` saves each rank's outcomes with both imports."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import trl
from support import rl

import vlmpack

CHOSEN = (
    *(name + " again" * (at % 2) for at, name in enumerate(rl.LOSS_TYPES)),
    *("rloo", "quantile", "bonus", "experts", "tools", "text on a vision model"),
)
CASES = {name: rl.CASES[name] for name in CHOSEN} | {
    "uneven, with a rank that has only text": {
        "images": (0, 2),
        "shuffle_dataset": False,
        "gradient_accumulation_steps": 2,
    },
    "a group on both ranks": {
        "num_generations": 16,
        "bases": (),
        "generation_kwargs": {},
        "lora": True,
        "beta": 0.1,
    },
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo", timeout=timedelta(minutes=1))
    # By default, TRL hangs when only some ranks have images to log.
    outcomes = {
        name: (rl.run(trl, folder, log_multimodal=False, **how), rl.run(vlmpack, folder, **how))
        for name, how in CASES.items()
    }
    torch.save(outcomes, folder / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()
