"""TRL's recipes on two processes, with either import, and resumed after their first step."""

import sys
from pathlib import Path

import torch
import trl
from support.recipes import check_same, outcome, texts, trainer_of, with_images
from support.training import SAVING

import vlmpack

folder, text_model, vision_model = sys.argv[1:]
steps = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
# Of 12 samples, the last step has 4. TRL would repeat some to fill a batch that is not whole.
SCRIPTS = {
    "text": ("SFT", text_model, texts("completion", 12)),
    "images": ("SFT", vision_model, with_images("messages", 12)),
    "stream": ("SFT", vision_model, with_images("completion", 16).to_iterable_dataset()),
    "text pairs": ("DPO", text_model, texts("pair", 12)),
    "image pairs": ("DPO", vision_model, with_images("pair", 12)),
}
for name, (kind, model, train) in SCRIPTS.items():
    out = Path(folder, name)
    limit = {"max_steps": 2, "train_sampling_strategy": "random"} if name == "stream" else {}
    script = (kind, None, out, train, steps | SAVING | limit)
    expected = outcome(trainer_of(trl, *script, model=model))
    found = outcome(trainer_of(vlmpack, *script, model=model))
    check_same(found, expected)
    torch.distributed.barrier()
    rest = outcome(trainer_of(vlmpack, *script, model=model), str(out / "checkpoint-1"))
    torch.testing.assert_close(rest[1], found[1], rtol=0, atol=1e-7)
    print(f"{name} is as in TRL", flush=True)
