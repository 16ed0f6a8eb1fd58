"""Train with accelerate.

torchrun --nproc-per-node 2 examples/train_accelerate.py DATA --model MODEL
"""

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from training_setup import budgets, load_model_and_data, parse_flags
from transformers import get_linear_schedule_with_warmup

import vlmpack

flags = parse_flags(__doc__)
accelerator = Accelerator(
    gradient_accumulation_steps=flags.grad_accum,
    step_scheduler_with_optimizer=False,  # else the schedule advances once for each process
    cpu=not torch.cuda.is_available(),
    kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
)
model, train, val = load_model_and_data(flags)
options = budgets(flags) | {"model": model, "batch_size": flags.batch_size}
loader = vlmpack.AcceleratedLoader(accelerator, train, **options)
eval_loader = vlmpack.Loader(val, rank=loader.rank, world_size=loader.world_size, **options)

optimizer = torch.optim.AdamW(model.parameters(), flags.learning_rate)
scheduler = get_linear_schedule_with_warmup(optimizer, 0, vlmpack.count_steps(loader, flags.epochs))
model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
if flags.resume:
    accelerator.load_state(flags.resume)

with vlmpack.Recorder(flags.out / "logs") as recorder:
    for batch in recorder.watch(loader.epochs(flags.epochs)):
        with accelerator.accumulate(model):
            accelerator.backward(loader.scale_loss(model(**batch), batch))
            optimizer.step()
            optimizer.zero_grad()
        if batch.ends_step:
            scheduler.step()
            if (steps := scheduler.scheduler.last_epoch) % flags.save_steps == 0:
                accelerator.save_state(flags.out / f"checkpoint-{steps}")
        if batch.ends_epoch:
            eval_loss = vlmpack.eval_loss(model, eval_loader, recorder=recorder)
            accelerator.print({"epoch": batch.epoch, "eval_loss": eval_loss})
