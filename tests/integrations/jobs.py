"""The scenarios that run under torchrun: `jobs.py JOB FOLDER` saves what each rank did."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from support import data as tiny, kits, pairs, weighted
from support.training import (
    EXAMPLES,
    MAX_TOKENS,
    make_trainer,
    run_example,
    run_trainer,
    sparse_data,
    watching,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import vlmpack


def example(folder, name, out, *flags, grad_accum=2):
    run = run_example(
        name,
        folder / "data.parquet",
        *("--model", folder / "model", "--out", folder / name / out, "--max-tokens", MAX_TOKENS),
        *("--epochs", 2, "--eval-fraction", 0.25, "--learning-rate", 1e-3),
        *("--grad-accum", grad_accum, *flags),
    )
    dist.barrier()  # rank 0 may still be writing a checkpoint
    return run


def resumed(folder, name, out, step, **how):
    checkpoint = folder / name / "whole" / f"checkpoint-{step}"
    return example(folder, name, out, "--resume", checkpoint, **how)


def strict_loop(kind, loader, group):
    """Two epochs under a wrapper that needs every rank to run every layer in every batch."""
    model = wrapped = tiny.model()
    if kind == "ddp":
        wrapped = DistributedDataParallel(model, process_group=group)
    else:
        for module in (model.model.vision_model, model.model.connector, model):
            fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watching() as (run, finish):
        for batch in [*loader, *loader]:
            vlmpack.scale_loss(wrapped(**batch), batch, loader.world_size).backward()
            run.note(batch, "train")
            if batch.ends_step:
                optimizer.step()
                optimizer.zero_grad()
        run.eval_loss = vlmpack.eval_loss(model, loader)
        if kind == "fsdp2":
            model.reshard()
        finish(model)
    return run


def strict_trainer(kind, folder, data, **options):
    arguments = {"gradient_accumulation_steps": 2, "ddp_find_unused_parameters": False}
    given = {"train_dataset": data, "eval_dataset": data, "processing_class": tiny.processor()}
    return run_trainer(
        kind, tiny.model(), folder, arguments=arguments, max_tokens=MAX_TOKENS, **given, **options
    )


def two_ranks(folder):
    for name in EXAMPLES:
        yield name, (run := example(folder, name, "whole", "--save-steps", 1))
        per_epoch = len(run.rates) // 2
        for step in (1, per_epoch, per_epoch + 1):
            yield (name, step), resumed(folder, name, f"from-{step}", step)
    for kind in ("ddp", "fsdp2"):
        loader = vlmpack.Loader(sparse_data(), MAX_TOKENS, grad_accum=2)
        yield (kind, "sparse"), strict_loop(kind, loader, dist.group.WORLD)
    fragile = vlmpack.load(folder / "fragile.jsonl", tiny.processor(), check_images=False)
    for kind in ("trainer", "sft"):
        yield (kind, "sparse"), strict_trainer(kind, folder, sparse_data())
        yield (kind, "fragile"), strict_trainer(kind, folder, fragile, on_error="skip")
    for kind in ("trainer", "sft"):
        yield (kind, "weighted"), strict_trainer(kind, folder, weighted.data(), **weighted.SQUARE)
    for name, loader in weighted.loaders(MAX_TOKENS, grad_accum=2):
        yield (name, "weighted"), strict_loop("ddp", loader, dist.group.WORLD)
    if pairs.HAS_TRAINER:
        yield "pairs", pairs.run_dpo(folder, pairs.data(5), gradient_accumulation_steps=3)
    for family in ("qwen2-vl", "llava"):
        trainer = make_trainer("trainer", kits.model(family), folder, max_tokens=200)
        yield (family, "predictions"), trainer.predict(kits.data(family))[:2]
    odd = tiny.dataset(5)
    yield "answers", vlmpack.generate(tiny.model(), vlmpack.PromptLoader(odd, 2), max_new_tokens=2)
    yield "losses", list(vlmpack.eval_losses(tiny.model(), vlmpack.Loader(odd, MAX_TOKENS)))
    trainer = make_trainer(
        "trainer",
        tiny.model(),
        folder,
        max_tokens=MAX_TOKENS,
        metrics_by_sample=True,
        generation_metric=lambda answers: {"ids": sum(2**each.id for each in answers)},
        generation_kwargs={"max_new_tokens": 1, "batch_size": 2},
    )
    yield "by sample", tuple(trainer.predict(odd))


def one_rank(folder):
    for name in EXAMPLES:
        yield (name, "same step"), resumed(folder, name, "same", 1, grad_accum=4)
        yield (name, "other step"), resumed(folder, name, "other", 1, grad_accum=3)


def without_dummy_images(folder):
    """Leaves a note of how each loop ended. Mismatched collectives may also abort the process."""
    loader = vlmpack.Loader(sparse_data(), MAX_TOKENS, grad_accum=2, dummy_image=False)
    for kind in ("ddp", "fsdp2"):
        dist.barrier()
        group = dist.new_group(timeout=timedelta(seconds=3))
        note = folder / f"no-dummy-{kind}-{loader.rank}"
        note.write_text("started")
        try:
            strict_loop(kind, loader, group)
            note.write_text("finished")
        except RuntimeError as error:
            note.write_text(str(error))


if __name__ == "__main__":
    job, folder = sys.argv[1], Path(sys.argv[2])
    # Trainer loads its optimizer to "cpu:0", a name that torch 2.9 does not know.
    torch.serialization.register_package(
        99, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
    )
    dist.init_process_group("gloo", timeout=timedelta(minutes=3))
    torch.save(dict(globals()[job](folder)), folder / f"{job}-{dist.get_rank()}.pt")
    if job == "two_ranks":
        without_dummy_images(folder)
    dist.destroy_process_group()
