"""Compare `vlmpack.Trainer` on a sharded model with each sample alone in one process."""

import sys
from itertools import groupby
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from support import data as tiny, towers
from support.processes import ROOT
from support.training import MAX_TOKENS, loss_alone
from transformers import AutoModelForImageTextToText, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import vlmpack

with patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]):
    from train_sharded import sharding as sharding

RATE, MOMENTUM = 0.1, 0.5


def train(folder, data, is_sharded, arguments, resume=None, change=lambda model: model):
    """Two epochs of two batches a step. Gives every rank's batches, and the eval loss."""
    tiny.model().save_pretrained(start := folder / "start")
    dist.barrier()
    args = TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        optim="sgd",  # unlike Adam, it shows a wrong scale
        optim_args=f"momentum={MOMENTUM}",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_steps=1,
        disable_tqdm=True,
        accelerator_config={"use_configured_state": True},
        **arguments,
    )
    own, everyones = [], [None] * dist.get_world_size()

    def note(batch, split):
        if split == "train":
            own.append((batch.epoch, batch.step, tiny.ids_in([batch])))

    model = AutoModelForImageTextToText.from_pretrained(start)  # ZeRO-3 shards it as it loads
    change(model)
    trainer = vlmpack.Trainer(model, args, train_dataset=data, max_tokens=MAX_TOKENS, on_batch=note)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.save_model(str(folder / "final"))
    eval_loss = trainer.evaluate(data)["eval_loss"]
    dist.all_gather_object(everyones, own)
    assert is_sharded(trainer)
    # Both libraries keep DeepSpeed's settings for the whole process.
    AcceleratorState._reset_state()
    unset_hf_deepspeed_config()
    return sorted(batch for batches in everyones for batch in batches), eval_loss


def saved_weights(folder):
    return AutoModelForImageTextToText.from_pretrained(folder / "final").state_dict()


def largest_difference(weights, others):
    return max(float((weight - others[name]).abs().max()) for name, weight in weights.items())


def check_frozen(folder, data, is_sharded, arguments):
    """From the second epoch on, a rank with the kept image meets one that has only a dummy."""
    with towers.watching() as seen:
        batches, _ = train(folder, data, is_sharded, arguments(), change=towers.freeze)
    dist.all_gather_object(decoded := [None] * dist.get_world_size(), seen.decoded)
    assert sum(decoded) == 1, decoded
    model = towers.freeze(tiny.model())
    optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM)
    for _, step in groupby(batches, key=lambda batch: batch[:2]):
        loss_alone(model, data, [i for *_, ids in step for i in ids]).backward()
        optimizer.step()
        optimizer.zero_grad()
    moved = largest_difference(saved_weights(folder), tiny.model().state_dict())
    assert largest_difference(saved_weights(folder), model.state_dict()) < 1e-4 * moved


def check_sharded(folder, is_sharded, arguments):
    """Every rank calls this. `arguments()` gives the TrainingArguments that shard the model."""
    # With a single image, one rank has it while the other has only text.
    records = tiny.records(36, images=(0,)) + tiny.records(1, seed=1, images=(1,))
    data = vlmpack.load(records, tiny.processor())
    batches, eval_loss = train(folder / "whole", data, is_sharded, arguments())
    steps = {}
    for epoch, step, ids in batches:
        steps.setdefault((epoch, step), []).append(ids)
    for epoch in range(2):
        assert sorted(i for e, _, ids in batches if e == epoch for i in ids) == list(data.ids)

    model = tiny.model()
    optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM)
    for step in steps.values():
        loss_alone(model, data, [i for ids in step for i in ids]).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    weights = saved_weights(folder / "whole")
    moved = largest_difference(weights, tiny.model().state_dict())
    difference = largest_difference(weights, model.state_dict())
    assert difference < 1e-4 * moved, (difference, moved)
    with torch.no_grad():
        assert abs(eval_loss / float(loss_alone(model.eval(), data, data.ids)) - 1) < 1e-5

    per_epoch = len(steps) // 2
    assert per_epoch > 1
    for done in (1, per_epoch):
        checkpoint = folder / "whole" / f"checkpoint-{done}"
        rest, _ = train(folder / f"from-{done}", data, is_sharded, arguments(), checkpoint)
        assert rest == [batch for batch in batches if batch[:2] in list(steps)[done:]]
        assert largest_difference(saved_weights(folder / f"from-{done}"), weights) == 0
    check_frozen(folder / "frozen", data, is_sharded, arguments)
    return (
        f"{len(steps)} steps moved weights by up to {moved:.1e}, to within {difference:.1e} of one "
        "process. Resuming within and between epochs is exact."
    )
