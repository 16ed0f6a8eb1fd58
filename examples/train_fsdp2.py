"""Train with FSDP2, which shards the model over the ranks.

torchrun --nproc-per-node 2 examples/train_fsdp2.py DATA --model MODEL
"""

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from training_setup import budgets, join_job, load_model_and_data, parse_flags
from transformers import GradientCheckpointingLayer, get_linear_schedule_with_warmup

import vlmpack

flags = parse_flags(__doc__)
device = join_job()
model, train, val = load_model_and_data(flags)
options = budgets(flags) | {"model": model, "batch_size": flags.batch_size}
loader = vlmpack.Loader(train, grad_accum=flags.grad_accum, **options)
eval_loader = vlmpack.Loader(val, **options)

mesh = init_device_mesh(device.type, (loader.world_size,))
layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
for module in [*reversed(layers), model]:
    fully_shard(module, mesh=mesh, reshard_after_forward=True)
optimizer = torch.optim.AdamW(model.parameters(), flags.learning_rate)
scheduler = get_linear_schedule_with_warmup(optimizer, 0, vlmpack.count_steps(loader, flags.epochs))
unsharded = {"scheduler": scheduler, "loader": loader}


def sharded_state():
    weights, moments = get_state_dict(model, optimizer)
    return {"model_state_dict": weights, "optim_state_dict": moments}


if flags.resume:
    dcp.load(state := sharded_state(), checkpoint_id=flags.resume)
    set_state_dict(model, optimizer, **state)
    for name, state in torch.load(f"{flags.resume}/state.pt").items():
        unsharded[name].load_state_dict(state)

with vlmpack.Recorder(flags.out / "logs") as recorder:
    for batch in recorder.watch(loader.epochs(flags.epochs)):
        vlmpack.scale_loss(model(**batch), batch).backward()
        if not batch.ends_step:
            continue
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if scheduler.last_epoch % flags.save_steps == 0:
            folder = flags.out / f"checkpoint-{scheduler.last_epoch}"
            dcp.save(sharded_state(), checkpoint_id=folder)
            if loader.rank == 0:
                state = {name: part.state_dict() for name, part in unsharded.items()}
                torch.save(state, folder / "state.pt")
        if batch.ends_epoch:
            eval_loss = vlmpack.eval_loss(model, eval_loader, recorder=recorder)
            if loader.rank == 0:
                print({"epoch": batch.epoch, "eval_loss": eval_loss})
