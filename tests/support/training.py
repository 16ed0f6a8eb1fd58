"""Watch real training runs from outside, and work out what they should have done."""

import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import pytest
import torch
from accelerate import Accelerator
from support import data as tiny
from support.processes import ROOT
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

import vlmpack
from vlmpack.loading.indexed import loader as loader_module

# TRL reports its use to the hub unless told not to.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
EXAMPLES = ("ddp", "fsdp2", "accelerate", "trainer", "sft")
MAX_TOKENS = 320
both = pytest.mark.parametrize("kind", ["trainer", "sft"])
ONE_STEP = {"max_steps": 1, "gradient_accumulation_steps": 3}
SAVING = {"save_strategy": "steps", "save_steps": 1}


@dataclass
class Seen:
    """One batch that the model ran on."""

    split: str
    epoch: int
    step: int
    ids: list
    has_pixels: bool


@dataclass
class Run:
    """What one rank did. `gradients` are the first step's, before any clipping."""

    batches: list = field(default_factory=list)
    decoded: list = field(default_factory=list)
    rates: list = field(default_factory=list)
    gradients: dict | None = None
    weights: dict | None = None
    eval_loss: float | None = None
    history: list = field(default_factory=list)

    def note(self, batch, split):
        ids = tiny.ids_in([batch])
        self.batches.append(Seen(split, batch.epoch, batch.step, ids, "pixel_values" in batch))

    def of(self, split):
        return [batch for batch in self.batches if batch.split == split]


def ids_of(runs, split="train", **where):
    """The sorted ids, with repeats, in the batches of all ranks that match `where`."""
    batches = [batch for run in runs for batch in run.of(split)]
    return sorted(i for b in batches if where.items() <= vars(b).items() for i in b.ids)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def weights_of(model):
    return {name.removeprefix("module."): whole(w) for name, w in model.named_parameters()}


@contextmanager
def watching():
    """Note decoded samples, recorded batches and optimizer steps, changing none of them."""
    run, gradients = Run(), {}
    read_undecoded, record = loader_module.read_undecoded, vlmpack.Recorder.record
    clip = Accelerator.clip_grad_norm_

    def reading(index, sample_id, *more, **how):
        run.decoded.append(sample_id)
        return read_undecoded(index, sample_id, *more, **how)

    def recording(recorder, batch, *, split, **how):
        run.note(batch, split)
        record(recorder, batch, split=split, **how)

    def keep_first(weights):
        if not gradients:
            gradients.update({w: whole(w.grad) for w in weights if w.grad is not None})

    def clipping(accelerator, weights, *rest, **how):
        keep_first(weights := list(weights))
        return clip(accelerator, weights, *rest, **how)

    def stepping(optimizer, *_):
        if not run.batches:
            return  # loading a sharded checkpoint takes an empty step, to make optimizer state
        keep_first([weight for group in optimizer.param_groups for weight in group["params"]])
        run.rates.append(optimizer.param_groups[0]["lr"])

    def finish(model):
        named = {name.removeprefix("module."): w for name, w in model.named_parameters()}
        run.gradients = {name: gradients[w] for name, w in named.items() if w in gradients}
        run.weights = weights_of(model)

    with ExitStack() as stack:
        stack.enter_context(patch.object(loader_module, "read_undecoded", reading))
        stack.enter_context(patch.object(vlmpack.Recorder, "record", recording))
        stack.enter_context(patch.object(Accelerator, "clip_grad_norm_", clipping))
        stack.enter_context(register_optimizer_step_pre_hook(stepping))
        # Trainer collects garbage before each run, which takes longer than these runs do.
        stack.enter_context(patch("gc.collect"))
        yield run, finish


def run_example(name, *flags):
    """Run examples/train_<name>.py in this process, as its command line would.

    "sft" is the example for Trainer, with the two changes that it names for TRL.
    """
    script = ROOT / "examples" / f"train_{'trainer' if name == 'sft' else name}.py"
    code, made = script.read_text(), {"__name__": "__main__"}
    if name == "sft":
        code = code.replace("from transformers import", "from trl import SFTConfig as")
        code = code.replace("vlmpack.Trainer(", "vlmpack.SFTTrainer(")
    with (
        watching() as (run, finish),
        patch.object(sys, "argv", [str(script), *map(str, flags)]),
        patch.object(sys, "path", [str(script.parent), *sys.path]),
    ):
        exec(compile(code, script, "exec"), made)
        finish(made["model"])
    if "trainer" in made:
        assert type(made["trainer"]) is (vlmpack.SFTTrainer if name == "sft" else vlmpack.Trainer)
        run.history = made["trainer"].state.log_history
        run.eval_loss = [line["eval_loss"] for line in run.history if "eval_loss" in line][-1]
    else:
        run.eval_loss = made["eval_loss"]
    return run


def run_trainer(kind, model, folder, *, resume=None, arguments=None, **keywords):
    """Train vlmpack's "trainer" or "sft" on the CPU, and evaluate it if it has an eval set."""
    with watching() as (run, finish):
        trainer = make_trainer(kind, model, folder, arguments, on_batch=run.note, **keywords)
        trainer.train(resume_from_checkpoint=resume and str(resume))
        if trainer.eval_dataset is not None:
            run.eval_loss = trainer.evaluate()["eval_loss"]
        finish(trainer.model)
    run.history = trainer.state.log_history
    return run


def make_trainer(kind, model, folder, arguments=None, *, trainer_class=None, **keywords):
    from transformers import TrainingArguments
    from trl import SFTConfig

    usual = {
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
        "num_train_epochs": 1,
        "learning_rate": 1e-3,
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
    }
    args = (SFTConfig if kind == "sft" else TrainingArguments)(folder, **usual | (arguments or {}))
    trainer_class = trainer_class or (vlmpack.SFTTrainer if kind == "sft" else vlmpack.Trainer)
    return trainer_class(model, args, **keywords)


def sparse_data():
    """Three samples, one with an image: at four rows a step, they leave a filler row."""
    records = tiny.records(1, images=(1,)) + tiny.records(2, seed=1, images=(0,))
    return vlmpack.load(records, tiny.processor())


def loss_alone(model, data, ids, **how):
    """Cross-entropy per label token, from the logits of each sample run by itself."""
    total = tokens = 0
    for sample_id in ids:
        arguments = dict(data.sample(sample_id))
        labels = arguments.pop("labels")[0, 1:]
        logits = model(**arguments).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum", **how)
        tokens += int((labels != -100).sum())
    return total / tokens


def check_gradients(found, model, data, ids, **how):
    """`found` are the gradients that `model` gets from these samples unpacked in one process."""
    loss_alone(model, data, ids, **how).backward()
    trained = {name: w for name, w in model.named_parameters() if w.grad is not None}
    assert trained and trained.keys() <= found.keys()
    largest = max(float(weight.grad.abs().max()) for weight in trained.values())
    for name, gradient in found.items():
        expected = trained[name].grad if name in trained else torch.zeros_like(gradient)
        torch.testing.assert_close(gradient, expected, rtol=1e-4, atol=1e-5 * largest)


def check_eval_loss(run, model, data):
    model.load_state_dict(run.weights, strict=False)
    with torch.no_grad():
        expected = float(loss_alone(model.eval(), data, data.ids))
    assert abs(run.eval_loss - expected) < 2e-6 * expected


def loss_of_predictions(logits, labels):
    """Cross-entropy per label token, from what `Trainer.predict` returns."""
    logits, labels = torch.as_tensor(logits[:, :-1]), torch.as_tensor(labels[:, 1:])
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).item()
