"""A run that 0.1.0 began, on data for which a default has changed since, resumes exactly.

Either it does so as it is, or the error names the options with which it does. With a release's
source on the path, this adds the states that are missing:

    PYTHONPATH=tests python tests/package/test_stored_defaults.py
"""

import io
import json
from functools import partial
from pathlib import Path

import pytest
from PIL import Image
from support.stored import check_resuming, store

import vlmpack

INPUTS = Path(__file__).with_name("stored") / "inputs"
STATES = INPUTS.parent / "0.1.0" / "defaults"
QWEN = INPUTS / "families" / "qwen2-vl"
# Like Qwen3's, it drops the reasoning of all answers but the last.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
    "{% set text = m.content if m.content is string else m.content[0].text %}"
    "{{ text if loop.last else text.split('</think>')[-1] }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}{% endif %}"
)

pytestmark = pytest.mark.filterwarnings("ignore::vlmpack.VlmpackWarning")


def chat(*texts, **more):
    turns = [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(texts)]
    return {"messages": turns, **more}


def asked(n, **more):
    return {"question": f"Question {n}?", "answer": "red " * (1 + n % 5), **more}


def png(n):
    return f"media/{n % 6}.png"


def resaved(n):
    """The records n and n + 12 have equal pixels in files that differ."""
    file, pixels = io.BytesIO(), bytes(at * (n % 12 + 2) % 251 for at in range(768))
    Image.frombytes("RGB", (16, 16), pixels).save(file, "TIFF" if n < 12 else "BMP")
    return asked(n, image={"bytes": file.getvalue(), "path": None})


def load(record, processor=QWEN, **options):
    source = [record(n) for n in range(24)] if callable(record) else INPUTS / record
    return vlmpack.load(source, processor, image_root=INPUTS, **options)


def loader(record, fixed=(), **options):
    return vlmpack.Loader(load(record, **dict(fixed), **options), 250, num_workers=0)


def stream(record, fixed=(), **options):
    source = [record(n) for n in range(24)] if callable(record) else INPUTS / record
    more = {"image_root": INPUTS, "window": 8, "num_workers": 0}
    return vlmpack.stream(source, QWEN, 400, **more, **dict(fixed), **options)


def split(record, **options):
    return vlmpack.Loader(load(record).split(0.3, **options)[0], 250, num_workers=0)


def mixed(**options):
    train = load(asked).split(0.3)[0]
    return vlmpack.Loader(vlmpack.mix([train, load(asked)], **options), 250, num_workers=0)


def budgets(record, **options):
    return vlmpack.Loader(load(record), 250, num_workers=0, **options)


def with_choices(n):
    return asked(n, choices=["red", "green", "blue"], answer="green")


def with_context(n):
    return asked(n, context=f"The square {n} is red.")


def several_images(n):
    count = 3 if n % 4 == 0 else 1
    return chat("<image>" * count + f"Question {n}?", "red", images=[png(n)] * count)


def agent_step(n):
    return chat(*[t for at in range(n % 3 + 1) for t in (f"Task {n // 3}, {at}?", f"left {at}")])


def thinking(n):
    return chat(f"Question {n}?", "<think>red</think>blue", "Why?", "<think>bar</think>left")


def long_chat(n):
    """The lengths vary finely, so that some pieces only just fit."""
    return chat(*[t for at in range(6) for t in (f"Part {at} of {n}?", "z" * (n + at + 1))])


# How each loader is made, and the options that it needs today.
CASES = {
    "copies": (partial(split, resaved), {"group_copies": False}),
    "one-prompt": (
        partial(split, lambda n: chat(f"Question {n // 2}?", f"red {n}")),
        {"group_copies": False},
    ),
    "held-out": (mixed, {"keep_held_out": True}),
    "split-column": (
        partial(loader, lambda n: asked(n, split="test" if n % 4 == 0 else "train")),
        {"ignore_fields": ["split"]},
    ),
    "choices": (partial(loader, with_choices), {"join_choices": False}),
    "context": (partial(loader, with_context), {"ignore_fields": ["context", "passage"]}),
    "captions": (
        partial(loader, lambda n: {"image": png(n), "captions": [f"red {n}", f"blue {n}"]}),
        {"answers": "majority"},
    ),
    "pandas": (
        partial(
            loader, lambda n: asked(n, answer=float(n) if n else None), {"max_bad_fraction": 0.5}
        ),
        {"from_pandas": False},
    ),
    "marker": (
        partial(loader, lambda n: chat(f"Question {n}? <ImageHere>", "red", images=[png(n)])),
        {"ignore_fields": ["<ImageHere>"]},
    ),
    "numbered-markers": (
        partial(loader, lambda n: chat("<image 2> or <image 1>?", "red", images=[png(n), png(1)])),
        {"numbered_markers": False},
    ),
    "repeated-steps": (partial(loader, agent_step), {"ignore_fields": ["repeated_steps"]}),
    "reasoning": (
        partial(loader, thinking, {"processor_kwargs": {"chat_template": FORGETFUL}}),
        {"keep_reasoning": False},
    ),
    "divided-text": (
        partial(loader, long_chat, {"overlong": "divide", "max_tokens": 150}),
        {"dummy_room": False},
    ),
    "video": (partial(loader, "videos.jsonl"), {"num_frames": 8192}),
    "many-images": (partial(budgets, several_images, max_images=2), {}),
    "overlong": (
        partial(budgets, lambda n: asked(n, answer="red " * (300 if n == 5 else 3))),
        {"overlong": "skip"},
    ),
    "stream-choices": (partial(stream, with_choices), {"join_choices": False}),
    "stream-context": (
        partial(stream, with_context),
        {"ignore_fields": ["context", "passage"]},
    ),
    "stream-many-images": (partial(stream, several_images, {"max_images": 2}), {}),
    "stream-video": (partial(stream, "videos.jsonl", {"dummy_video": True}), {"num_frames": 8192}),
    "stream-dummy": (partial(stream, "videos.jsonl", {"num_frames": 2}), {"dummy_video": False}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_run_from_earlier_defaults_resumes_with_the_options_that_its_error_names(case):
    (make, options), stored = CASES[case], json.loads((STATES / f"{case}.json").read_text())
    if options:
        with pytest.raises(vlmpack.VlmpackError) as refusal:
            (batches := make()).load_state_dict(stored["state"])
            list(batches)
        for name, value in options.items():
            assert f"{name}={value!r}" in str(refusal.value).replace('"', "'")
    check_resuming(stored, [make(**options)])

    (batches := make(**options)).load_state_dict(stored["state"])
    saved_again = stored | {"state": json.loads(json.dumps(batches.state_dict()))}
    check_resuming(saved_again, [make(**options)])


def test_a_run_of_today_is_told_of_no_earlier_default():
    state = loader(with_choices, join_choices=False).state_dict()
    with pytest.raises(vlmpack.ResumeError, match="differ in data") as refusal:
        loader(with_choices).load_state_dict(state)
    assert "join_choices" not in str(refusal.value)


def test_a_refused_state_leaves_the_loader_as_it_was():
    batches = budgets(several_images, max_images=2, seed=1)
    with pytest.raises(vlmpack.ResumeError, match="seed"):
        batches.load_state_dict(json.loads((STATES / "many-images.json").read_text())["state"])
    assert sum(len(row) for batch in batches for row in batch.sample_ids) == 24


def test_samples_per_step_that_an_earlier_run_did_not_have_is_met():
    stored = json.loads((STATES / "choices.json").read_text())
    batches = vlmpack.Loader(load(with_choices, join_choices=False), 250, samples_per_step=16)
    batches.load_state_dict(stored["state"])
    assert next(iter(batches)).num_samples == 16


if __name__ == "__main__":
    STATES.mkdir(exist_ok=True)
    for case, (make, _) in CASES.items():
        if not (path := STATES / f"{case}.json").exists():
            store(path, [make()], 1)
