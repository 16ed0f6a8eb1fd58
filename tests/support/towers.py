"""Watch what a tower and the decoders do, and compare a loader's gradients with the samples'."""

import re
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from support import sharing

import vlmpack
from vlmpack.data import reading

_PROJECTOR = re.compile(r"connector|projector|merger|embed_vision|embed_audio|image_newline")
_ENCODER = re.compile(r"visual|vision_tower|vision_model|audio_tower")


def history_records(steps=4, *, first=0, window=2):
    """An agent's steps. Each shows its last screens, after a text of its own."""
    sizes = [(70, 31), (20, 45), (64, 64)]
    made = []
    for step in range(steps):
        screens = [(first + at, sizes[at % 3]) for at in range(max(step + 1 - window, 0), step + 1)]
        text = f"{['Why', 'Which', 'How', 'What'][step % 4]} {step}?" + "<image>" * len(screens)
        made.append(sharing.record(screens, (text, "The green one." * (1 + step % 2))))
    return made


def freeze(model, *, projector=True):
    for name, weight in model.named_parameters():
        if projector if _PROJECTOR.search(name) else _ENCODER.search(name):
            weight.requires_grad_(False)
    return model


@contextmanager
def watching(*models):
    """`work` counts the values that the encoders' layers make, and `decoded` the parts."""
    seen = SimpleNamespace(work=0, decoded=0)

    def note(module, given, output):
        seen.work += output.numel()

    def decode(*given, real=reading.decode_part):
        seen.decoded += 1
        return real(*given)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(reading, "decode_part", decode))
        for model in models:
            modules = dict(model.named_modules())
            names = [name for name in modules if _ENCODER.search(name)]
            names = [name for name in names if re.search(r"\.(layers?|blocks|conformer)\.", name)]
            for name in names or [name for name in modules if "embed_vision" in name]:
                if isinstance(modules[name], torch.nn.Linear | torch.nn.Conv2d):
                    stack.enter_context(modules[name].register_forward_hook(note))
        yield seen


def taken_gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def gradients_alone(model, data):
    """Of the loss summed over the labels. It takes no part of the mechanism."""
    for sample_id in data.ids:
        batch = data.sample(sample_id)
        (model(**batch).loss * batch.num_label_tokens).backward()
    return taken_gradients(model)


def gradients_of(model, batches):
    for batch in batches:
        (vlmpack.scale_loss(model(**batch), batch) * batch.num_label_tokens).backward()
    return taken_gradients(model)


def assert_equal(found, expected):
    """A dummy gives a gradient of zero to weights that the samples alone never reach."""
    assert expected
    assert not any(found[name].any() for name in found.keys() - expected.keys())
    largest = max(float(each.abs().max()) for each in expected.values())
    found = {name: found[name] for name in expected}
    torch.testing.assert_close(found, expected, atol=2e-5 * largest, rtol=1e-3)
