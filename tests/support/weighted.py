"""Data with loss weights, and the loss that it should give, worked out without vlmpack's."""

from functools import cache

import torch
from support import data as tiny

import vlmpack

SQUARE = {"loss_reduction": "square"}
POWERS = {"token": 0, "sample": 1, "square": 0.5}


def records():
    made = tiny.records(10, images=(0, 0, 1))
    for number, record in enumerate(made):
        record["weight"] = [1, 3, 1, 0.25][number % 4]
        if number % 3 == 0:
            record["texts"].append({"user": "And?", "assistant": "blue bar", "loss_scale": 2.5})
    return made


@cache
def data(processor=None):
    return vlmpack.load(records(), processor or tiny.processor())


def loaders(max_tokens, **options):
    yield "loader", vlmpack.Loader(data(), max_tokens, **SQUARE, **options)
    yield "stream", vlmpack.stream(records(), tiny.processor(), max_tokens, **SQUARE, **options)


def loss_alone(model, ids, reduction="token", processor=None):
    """An answer is a run of labels, and takes its weight from the record."""
    total = weight = 0
    for sample_id in ids:
        record, arguments = records()[sample_id], dict(data(processor).sample(sample_id))
        labels = torch.tensor(arguments.pop("labels")[0, 1:].tolist())
        logits, has_loss = model(**arguments).logits[0, :-1], labels != -100
        losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        answer = (has_loss & ~has_loss.roll(1)).cumsum(0)
        weights = has_loss * torch.where(answer == 2, 2.5, 1.0) * record["weight"]
        weights = weights / has_loss.sum() ** POWERS[reduction]
        total, weight = total + (losses * weights).sum(), weight + weights.sum()
    return total / weight


def check_gradients(found, ids, reduction="token", processor=None):
    model = tiny.model()
    loss_alone(model, ids, reduction, processor).backward()
    expected = {name: w.grad for name, w in model.named_parameters() if w.grad is not None}
    assert expected
    torch.testing.assert_close({k: found[k] for k in expected}, expected, rtol=1e-3, atol=1e-6)
