"""A tiny model of any family with a few samples measured for it, built once a process."""

import copy
import warnings
from functools import cache

from support import chats, tiny
from support.containers import encode

import vlmpack

_SIZES = [[(70, 31)], [], [(20, 45), (64, 64)], [], [(33, 90)], []]
_CLIPS = [8_400, 0, 40_001, 3_500]
_ANSWERS = ["A red square.", "4", "Non, très différents.", "It is green.", "A blue circle.", "No"]


def records(*, images=True, turns=2):
    made = []
    for number, (sizes, answer) in enumerate(zip(_SIZES, _ANSWERS, strict=True)):
        texts = [{"user": f"What is in the picture {number}?", "assistant": answer}]
        texts += [{"user": "Be brief. What is it?", "assistant": "A circle."}] * (number % 3 == 1)
        made.append({"images": [_png(size) for size in sizes if images], "texts": texts[:turns]})
    return made


def spoken(samples):
    return {"array": chats.wave(chats.clip(int(samples))), "sampling_rate": chats.RATE}


def _png(size):
    return {"bytes": encode(chats.image(*size).pil), "path": None}


@cache
def _built(name):
    processor, model = tiny.build(name)
    sees = hasattr(processor, "image_processor")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no family covers")
        made = records(images=sees, turns=1 if name == "paligemma" else 2)
        for record, samples in zip(made, _CLIPS * (name in tiny.AUDIO_FAMILIES), strict=False):
            record |= {"audio": spoken(samples)} if samples else {}
        return processor, model, vlmpack.load(made, processor)


def processor(name):
    return _built(name)[0]


def model(name):
    return copy.deepcopy(_built(name)[1])


def data(name):
    return _built(name)[2]


def loader(name, rows=1, **options):
    """All the samples in one batch of `rows` rows, in their order, with some padding."""
    tokens = data(name).index.tokens
    length = int(tokens.sum()) // rows + (int(tokens.max()) if rows > 1 else 30)
    settings = {"strategy": "greedy", "shuffle": False, "num_workers": 0, "batch_size": rows}
    settings |= {"max_tokens": length, "padding": "max_tokens"}
    return vlmpack.Loader(data(name), **(settings | options))


def batch(name, rows=1, **options):
    return next(iter(loader(name, rows, **options)))


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
