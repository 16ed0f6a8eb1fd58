"""What the trials of fine-tuning tools share. They run in the tool's environment, without pytest.

Each trains a tiny Qwen2.5-VL in another process. Its logged losses are then compared with those of
each sample alone, prepared by the model's own processor and run by plain transformers.
"""

import json
from pathlib import Path

import peft
import torch
import transformers
from PIL import Image
from support import data as made, tiny

import vlmpack

COUNT = 60
MODEL = Path("tiny-qwen2.5-vl")


def make_model():
    for part in tiny.build("qwen2.5-vl"):
        part.save_pretrained(MODEL)


def chat(number):
    """A question, an answer and the names of up to two images."""
    answer = " ".join(made.WORDS[n % 10] for n in range(number, number + 1 + number * 7 % 9))
    return f"Question {number}?", answer, [f"{number}-{n}.png" for n in range(number % 3)]


def write_data(path):
    lines = []
    for number in range(COUNT):
        question, answer, names = chat(number)
        for n, name in enumerate(names):
            Path(name).write_bytes(made.image_bytes(2 * number + n, (24 + 16 * n, 32)))
        turns = {"user": "<image>" * len(names) + question, "assistant": answer}
        messages = [{"role": role, "content": text} for role, text in turns.items()]
        lines.append({"messages": messages, "images": names})
    made.write_jsonl(Path(path), lines)


def loss_alone(model, processor, numbers):
    """Cross-entropy per token of these chats' answers, each with its end of turn."""
    total = tokens = 0
    for number in numbers:
        question, answer, names = chat(number)
        asked = [*({"type": "image"} for _ in names), {"type": "text", "text": question}]
        turns = [{"role": "user", "content": asked}]
        prompt = processor.apply_chat_template(turns, add_generation_prompt=True)
        reply = f"{answer}<|im_end|>"
        images = [Image.open(name) for name in names] or None
        inputs = processor(text=[prompt + reply], images=images, return_tensors="pt")
        count = len(processor.tokenizer.encode(reply, add_special_tokens=False))
        logits = model(**inputs).logits[0, -count - 1 : -1]
        labels = inputs["input_ids"][0, -count:]
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        tokens += count
    return total / tokens


def batches_in(logs):
    lines = [
        line for path in sorted(logs.glob("*.jsonl")) for line in path.read_text().splitlines()
    ]
    return [entry for entry in map(json.loads, lines) if "ids" in entry and "step" in entry]


def agree(what, logged, expected):
    expected = float(expected.detach())
    print(f"  {what}: logged {logged:.6f}, samples alone {expected:.6f}")
    assert abs(logged - expected) < 1e-5 * expected, what


def check_run(title, out, *, epochs):
    """`out` holds the saved model, its checkpoints and the audit logs of a finished run."""
    out, auto = Path(out), transformers.AutoModelForImageTextToText
    audit = vlmpack.audit_logs(out / "logs")
    assert audit.ok, audit.faults
    batches = batches_in(out / "logs")
    held_out = sorted({n for batch in batches if batch["split"] == "eval" for n in batch["ids"]})
    trained = [batch for batch in batches if batch["split"] == "train"]
    times_seen = audit.training[0].times_seen
    assert held_out and times_seen[epochs] == COUNT - len(held_out), times_seen
    assert len(trained) < epochs * COUNT / 2, "the samples were not packed"
    print(f"{title}: {times_seen[epochs]} samples once in each of {epochs} epochs, ", end="")
    print(f"in {len(trained)} batches; {len(held_out)} held out")

    states = [json.loads(path.read_text()) for path in out.glob("**/trainer_state.json")]
    history = max((state["log_history"] for state in states), key=len)
    processor, model = transformers.AutoProcessor.from_pretrained(out), auto.from_pretrained(MODEL)
    first = [n for b in trained if (b["epoch"], b["step"]) == (0, 0) for n in b["ids"]]
    line = next(line for line in history if "loss" in line)
    agree("first step's loss", line["loss"], loss := loss_alone(model, processor, first))
    before = loss_alone(model, processor, held_out)
    if (out / "adapter_config.json").exists():
        model = peft.PeftModel.from_pretrained(model, out)
    else:
        loss.backward()
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        agree("its gradient's norm", line["grad_norm"], torch.nn.utils.get_total_norm(gradients))
        model = auto.from_pretrained(out)
    last = [line["eval_loss"] for line in history if "eval_loss" in line][-1]
    agree("saved model's eval loss", last, after := loss_alone(model, processor, held_out))
    assert after < before, "training did not lower the held-out loss"
