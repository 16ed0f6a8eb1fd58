"""Two ranks under both of Lightning's launchers, then the example from its command line."""

from pathlib import Path

import torch
from support import data as tiny
from support.lightning import check_two_ranks
from support.processes import ROOT, python

check_two_ranks(Path.cwd(), "spawn")
print("ddp and ddp_spawn give each sample once and one process's gradients. ddp resumes exactly.")

tiny.model().save_pretrained("model")
tiny.processor().save_pretrained("model")
flags = [
    "data.jsonl",
    "--model",
    "model",
    "--max-tokens",
    "320",
    "--epochs",
    "2",
    "--save-steps",
    "1",
]
python(ROOT / "examples/train_lightning.py", *flags, MASTER_ADDR="127.0.0.1")
(saved,) = map(torch.load, Path("run").glob("*.ckpt"))
assert saved["epoch"] == 1
assert not torch.equal(saved["state_dict"]["model.lm_head.weight"], tiny.model().lm_head.weight)
print(f"The example trained for {saved['global_step']} steps.")
