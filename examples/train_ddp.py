"""Train with a plain DistributedDataParallel loop.

torchrun --nproc-per-node 2 examples/train_ddp.py DATA --model MODEL
"""

from contextlib import nullcontext
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel
from training_setup import budgets, join_job, load_model_and_data, parse_flags
from transformers import get_linear_schedule_with_warmup

import vlmpack

flags = parse_flags(__doc__)
device = join_job()
model, train, val = load_model_and_data(flags)
options = budgets(flags) | {"model": model, "batch_size": flags.batch_size}
loader = vlmpack.Loader(train, grad_accum=flags.grad_accum, **options)
eval_loader = vlmpack.Loader(val, **options)

# Some vision towers have layers that the model never runs, such as LLaVA's last.
ddp = DistributedDataParallel(model.to(device), find_unused_parameters=True)
optimizer = torch.optim.AdamW(model.parameters(), flags.learning_rate)
scheduler = get_linear_schedule_with_warmup(optimizer, 0, vlmpack.count_steps(loader, flags.epochs))
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
if flags.resume:
    for name, state in torch.load(Path(flags.resume, "state.pt"), "cpu").items():
        parts[name].load_state_dict(state)

with vlmpack.Recorder(flags.out / "logs") as recorder:
    for batch in recorder.watch(loader.epochs(flags.epochs)):
        with nullcontext() if batch.ends_step else ddp.no_sync():
            vlmpack.scale_loss(ddp(**batch), batch).backward()
        if not batch.ends_step:
            continue
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if scheduler.last_epoch % flags.save_steps == 0 and loader.rank == 0:
            folder = flags.out / f"checkpoint-{scheduler.last_epoch}"
            folder.mkdir(exist_ok=True)
            torch.save({k: part.state_dict() for k, part in parts.items()}, folder / "state.pt")
        if batch.ends_epoch:
            eval_loss = vlmpack.eval_loss(model, eval_loader, recorder=recorder)
            if loader.rank == 0:
                print({"epoch": batch.epoch, "eval_loss": eval_loss})
