"""The libraries stacked as users stack them, on the GPU's path, against each sample alone.

    torchrun --nproc-per-node 2 job_stacks.py FOLDER [STACK ...]

A stack is words: a loop or a trainer, a family, and what is laid over it. With "cached", a frozen
tower's output must come from the cache. Each rank writes down what went wrong in each.
"""

import json
import sys
import traceback
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import peft
import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from support import kits, sharing, tiny, trees
from support.flash import gpu_path
from support.training import loss_alone, make_trainer, watching, whole
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only
from transformers.modeling_layers import GradientCheckpointingLayer

import vlmpack
from vlmpack.models.attention import row_kernels
from vlmpack.models.towers.store import FeatureStore

STEP = 4  # samples


def data_for(name):
    return kits.data(name) if name in tiny.AUDIO_FAMILIES else sharing.dataset(name)


def model_for(name, has):
    model = kits.model(name).train()
    if "lora" in has:
        torch.manual_seed(0)
        targets = r".*(language_model|text_model|^model)\.layers.*_proj\w*"
        lora = peft.LoraConfig(target_modules=targets, init_lora_weights=False, lora_alpha=2)
        model = peft.get_peft_model(model, lora)
    return model


def autocast(is_on):
    return torch.autocast("cpu", torch.bfloat16, enabled=is_on)


def uses_autocast(has):
    return "bf16" in has and not {"loop", "fsdp"} <= set(has)  # FSDP has a precision of its own


def rounded_inputs(_, given, keywords):
    rounded = tree_map_only(
        torch.Tensor, lambda x: x.bfloat16() if x.is_floating_point() else x, keywords
    )
    return given, rounded


def flat(gradients, model):
    """In the order of `model`'s weights, whatever has wrapped the other."""
    named = {n.replace("_orig_mod.", ""): each for n, each in gradients.items() if each is not None}
    trained = ((name, each) for name, each in model.named_parameters() if each.requires_grad)
    return torch.cat([named.get(name, 0 * each).detach().flatten() for name, each in trained])


def check(name, has, ids, gradients):
    """In 16 bits, as near to float32's as those of the samples alone in 16 bits are."""
    data = data_for(name)
    groups = [[each] for each in ids] if "weights" in has else [ids]

    def alone(*, is_rounded):
        model = model_for(name, has)
        if is_rounded and "fsdp" in has:
            model.bfloat16().register_forward_pre_hook(rounded_inputs, with_kwargs=True)
        with autocast(is_rounded and uses_autocast(has)), patch.object(row_kernels, "DEVICES", ()):
            loss = sum(loss_alone(model, data, group) for group in groups) / len(groups)
        loss.backward()
        return flat({n: each.grad for n, each in model.named_parameters()}, model).float()

    exact = alone(is_rounded=False)
    rounding = (alone(is_rounded=True) - exact).norm() / exact.norm() if "bf16" in has else 5e-5
    error = (flat(gradients, model_for(name, has)) - exact).norm() / exact.norm()
    assert error < 2 * rounding < 0.3, (error, rounding)


def of_all_ranks(ids):
    dist.all_gather_object(found := [None] * dist.get_world_size(), ids)
    return [each for own in found for each in own]


def wrapped(model, has):
    if "checkpointing" in has:
        tiny.enable_checkpointing(model)
    if "fsdp" in has:
        # With float64, weights and inputs are cast as well, and no rounding hides a fault.
        policy = MixedPrecisionPolicy(
            torch.bfloat16 if "bf16" in has else torch.float64, torch.float32
        )
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
        for each in (*layers, model):
            fully_shard(each, mesh=mesh, mp_policy=policy)
    else:
        how = {"find_unused_parameters": "unused" in has, "static_graph": "static" in has}
        model = DistributedDataParallel(model, **how)
    return torch.compile(model, backend="aot_eager") if "compile" in has else model


def loop(name, has, folder):
    data, model = data_for(name), model_for(name, has)
    running = wrapped(model, has)
    options = {"model": running, "num_workers": 0}
    options |= {"loss_reduction": "sample"} if "weights" in has else {}
    precision = partial(autocast, uses_autocast(has))
    if "evaluation" in has:
        # Lightning evaluates in inference mode, but not under FSDP, which cannot.
        with nullcontext() if "fsdp" in has else torch.inference_mode(), precision():
            assert vlmpack.eval_loss(running, vlmpack.Loader(data, **options)) > 0
    ids, steps = [], 0
    for batch in vlmpack.Loader(data, samples_per_step=STEP, **options).epochs(1):
        with precision():
            outputs = running(**batch)
        vlmpack.scale_loss(outputs, batch).backward()
        ids += [each for row in batch.sample_ids for each in row]
        if batch.ends_step:
            found = {n: whole(w.grad) for n, w in model.named_parameters() if w.grad is not None}
            check(name, has, of_all_ranks(ids), found)
            model.zero_grad()
            ids, steps = [], steps + 1
    assert steps == -(-len(data) // STEP)


def trainer(kind, name, has, folder):
    data = data_for(name)
    arguments = {
        "per_device_train_batch_size": STEP // 2,
        "learning_rate": 1e-9,
        "bf16": "bf16" in has,
        "gradient_checkpointing": "checkpointing" in has,
        "ddp_find_unused_parameters": "unused" in has,
        "eval_on_start": "evaluation" in has,
        "accelerator_config": {"use_configured_state": True},
    }
    if "selective" in has:
        arguments["gradient_checkpointing_kwargs"] = {"selective": True}
    if "compile" in has:
        arguments["torch_compile_backend"] = "aot_eager"
    AcceleratorState._reset_state()
    # accelerate shards only on accelerators. The device stays the CPU.
    kinds = DistributedType.MULTI_GPU, DistributedType.MULTI_CPU
    PartialState(cpu=True).distributed_type = kinds["fsdp" not in has]
    if "fsdp" in has:
        arguments |= {"fsdp": True, "fsdp_config": {"version": 2}}
    options = {"train_dataset": data, "eval_dataset": data, "allow_overlap": True}
    options |= {"loss_reduction": "sample"} if "weights" in has else {}
    with watching() as (run, finish), patch.dict("os.environ"):
        model = model_for(name, has)
        made = make_trainer(kind, model, folder, arguments, on_batch=run.note, **options)
        made.train()
        finish(made.model)
    assert made.is_fsdp_enabled == ("fsdp" in has) and bool(run.of("eval")) == ("evaluation" in has)
    first = [each for batch in run.of("train") if batch.step == 0 for each in batch.ids]
    check(name, has, of_all_ranks(first), run.gradients)


WAYS = {"loop": loop, "Trainer": partial(trainer, "trainer"), "SFTTrainer": partial(trainer, "sft")}

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(minutes=3))
    folder, failures = Path(sys.argv[1]), {}
    found_kept, get = [], FeatureStore.get

    def noting(store, place):
        found = get(store, place)
        found_kept.append(found is not None and not torch.is_inference_mode_enabled())
        return found

    FeatureStore.get = noting
    for stack in sys.argv[2:]:
        way, name, *_ = has = stack.split()
        torch._dynamo.reset()
        found_kept.clear()
        try:
            # FlexAttention has no backward pass on a CPU.
            with gpu_path() as verdicts, patch.object(row_kernels, "flex", trees.square):
                WAYS[way](name, has, folder)
            kernels = (row_kernels.varlen, trees.square)
            used = {works for case, works in verdicts.items() if case[0] in kernels}
            assert used == {True}, verdicts
            assert "cached" not in has or any(found_kept)
        except Exception:
            failures[stack] = traceback.format_exc()
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()
