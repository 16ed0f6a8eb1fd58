"""Preference pairs with images, and runs of vlmpack's and TRL's DPO trainers on them."""

from importlib.metadata import version
from random import Random

import datasets
from support import data as tiny
from support.training import watching

import vlmpack

HAS_TRAINER = not version("trl").startswith("0.")


def records(count):
    def said(role, text):
        return [{"role": role, "content": text}]

    made = []
    for number in range(count):
        random = Random(number)
        answers = [" ".join(random.choices(tiny.WORDS, k=random.randint(2, 9))) for _ in "ab"]
        made.append(
            {
                "images": [{"bytes": tiny.image_bytes(number % 3), "path": None}],
                "prompt": said("user", f"Question {number}?"),
                "chosen": said("assistant", answers[0]),
                "rejected": said("assistant", answers[1]),
            }
        )
    return made


def data(count):
    return vlmpack.load(records(count), tiny.processor())


def table(chosen):
    return datasets.Dataset.from_list(chosen).cast_column("images", datasets.List(datasets.Image()))


def reference_model():
    model = tiny.model()
    model.lm_head.weight.data *= 1.5
    return model


def config(folder, **changes):
    from trl import DPOConfig

    usual = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no"}
    usual |= {"max_steps": 1, "logging_steps": 1, "per_device_train_batch_size": 1, "beta": 0.3}
    return DPOConfig(folder, report_to="none", **usual | changes)


def run_dpo(folder, pairs, *, model=None, options=None, **changes):
    reference = None if model is not None else reference_model()
    with watching() as (run, finish):
        options = {"max_tokens": 200, "pixels": "exact", "on_batch": run.note} | (options or {})
        args = config(folder, **changes)
        trainer = vlmpack.DPOTrainer(model or tiny.model(), reference, args, None, pairs, **options)
        trainer.train()
        finish(trainer.model)
    run.history = trainer.state.log_history
    return run


def run_trl(folder, chosen, *, model=None, **changes):
    """One step on these records, in one batch."""
    import trl

    args = config(folder, **changes | {"per_device_train_batch_size": len(chosen)}, max_length=None)
    given = {"train_dataset": table(chosen), "processing_class": tiny.processor()}
    reference = None if model is not None else reference_model()
    with watching() as (run, finish):
        trainer = trl.DPOTrainer(model or tiny.model(), reference, args, **given)
        trainer.train()
        finish(trainer.model)
    run.history = trainer.state.log_history
    return run
