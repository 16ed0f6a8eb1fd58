"""TRL scripts, each run with TRL's import and with vlmpack's."""

from functools import cache
from random import Random

import datasets
import pytest
import torch
import trl
from support import data as tiny, tiny as families
from support.training import weights_of

import vlmpack

SAMPLES = 14  # two steps of 6, and a short one
USUAL = {
    "per_device_train_batch_size": 3,
    "gradient_accumulation_steps": 2,
    "per_device_eval_batch_size": 2,
    "num_train_epochs": 1,
    "train_sampling_strategy": "sequential",  # so that a step has the same samples in both
    "optim": "sgd",
    "learning_rate": 0.01,
    "max_grad_norm": 0.0,
    "max_length": None,
    "logging_steps": 1,
    "save_strategy": "no",
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
    "report_to": "none",
}


def said(role, text, images=None):
    if images is None:
        return [{"role": role, "content": text}]
    parts = [{"type": "image", "text": None}] * images + [{"type": "text", "text": text}]
    return [{"role": role, "content": parts}]


def example(form, number, images=None):
    """In one of TRL's formats. With `images`, messages are lists of parts."""
    random = Random(number)
    question = f"Question {number % 5}?"
    answer, other = (" ".join(random.choices(tiny.WORDS, k=random.randint(2, 12))) for _ in "ab")
    prompt = said("user", question, images)
    good, bad = (said("assistant", text, images and 0) for text in (answer, other))
    return {
        "text": {"text": f"{question} {answer}"},
        "plain completion": {"prompt": question, "completion": f" {answer}"},
        "messages": {"messages": prompt + good + said("user", "And?", images and 0) + bad},
        "completion": {"prompt": prompt, "completion": good},
        "columns": {"question": question, "answer": answer},
        "plain pair": {"prompt": question, "chosen": f" {answer}", "rejected": f" {other}"},
        "implicit pair": {"chosen": prompt + good, "rejected": prompt + bad},
        "pair": {"prompt": prompt, "chosen": good, "rejected": bad},
    }[form]


@cache
def texts(form, count=SAMPLES, first=0):
    return datasets.Dataset.from_list([example(form, first + at) for at in range(count)])


@cache
def with_images(form, count=SAMPLES, first=0, *, most=2):
    """Three examples in a row are about the same images, of which there may be none."""
    made = []
    for number in range(first, first + count):
        seeds = [10 * (number // 3) + at for at in range([1, most, 0, 1][number // 3 % 4])]
        files = [tiny.image_bytes(seed, (30 + seed % 40, 32)) for seed in seeds]
        images = [{"bytes": file, "path": None} for file in files]
        made.append(example(form, number, len(images)) | {"images": images})
    return datasets.Dataset.from_list(made).cast_column("images", datasets.List(datasets.Image()))


def trainer_of(library, kind, family, folder, train, config=None, **keywords):
    """The model is given by its name, as in TRL's documentation."""
    args = getattr(trl, f"{kind}Config")(str(folder), **USUAL | (config or {}))
    base = getattr(library, f"{kind}Trainer")
    made = keywords.pop("subclass", lambda base: base)(base)
    model = keywords.pop("model", None) or str(families.folder(family))
    torch.manual_seed(0)
    return made(model=model, args=args, train_dataset=train, **keywords)


def outcome(trainer, resume=None):
    """The logs, and how far training has moved each weight."""
    before = weights_of(trainer.model)
    trainer.train(resume_from_checkpoint=resume)
    moved = {name: weight - before[name] for name, weight in weights_of(trainer.model).items()}
    return trainer.state.log_history[:-1], moved


def check_same(ours, theirs, logged=("loss", "eval_loss", "learning_rate")):
    assert len(ours[0]) == len(theirs[0]) > 0
    for own, expected in zip(ours[0], theirs[0], strict=True):
        for name in expected.keys() & {*logged, "step"}:
            assert own[name] == pytest.approx(expected[name], rel=1e-4, abs=1e-5), name
    largest = max(float(each.abs().max()) for each in theirs[1].values())
    assert largest > 1e-6
    torch.testing.assert_close(ours[1], theirs[1], rtol=1e-3, atol=3e-4 * largest + 3e-8)


def compare(*given, logged=(), **keywords):
    """Run the script both ways, and return vlmpack's trainer."""
    expected = outcome(trainer_of(trl, *given, **keywords))
    trainer = trainer_of(vlmpack, *given, **keywords)
    check_same(outcome(trainer), expected, ("loss", "eval_loss", "learning_rate", *logged))
    return trainer
