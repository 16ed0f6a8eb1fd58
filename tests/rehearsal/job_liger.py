"""Liger's own kernels in Triton's interpreter, on packed and shared batches.

    TRITON_INTERPRET=1 python job_liger.py FOLDER

Liger changes transformers for good, and so has a process of its own. The gradients that it must
match, of each sample alone, are all worked out before that.
"""

import json
import sys
import traceback
from collections import Counter
from functools import partial

import numpy as np
import peft
import pytest
import torch
import triton.language as tl
from liger_kernel.ops import rms_norm
from liger_kernel.transformers import _apply_liger_kernel_to_instance as apply_liger
from support import kits, sharing
from support.training import loss_alone, run_trainer
from triton.runtime import interpreter

import vlmpack

NAMES = ("text", "qwen2.5-vl")
LOSS_ALONE = {"rms_norm": False, "rope": False, "swiglu": False}  # the interpreter is slow


def data_for(name):
    pictures = [] if name == "text" else [(1, (16, 16))]
    turns = [("What is in the picture?", "4"), ("What is in the picture?", "A red square.")]
    records = [
        *(sharing.record(pictures, turn) for turn in turns),
        sharing.record([], ("2?", "No")),
    ]
    return vlmpack.load(records, kits.processor(name))


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def alone(name, *, by_sample=False):
    model, data = kits.model(name), DATA[name]
    groups = [[each] for each in data.ids] if by_sample else [data.ids]
    (loss := sum(loss_alone(model, data, ids) for ids in groups) / len(groups)).backward()
    return float(loss.detach()), gradients(model)


def check(found, expected):
    largest = max(float(each.abs().max()) for each in expected.values())
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4 * largest)


def own_loop(name, *, share_prefix, rows=1, is_late=False, **kernels):
    """With `is_late`, the loader has chosen logits at the labels before Liger comes."""
    model, data = kits.model(name).train(), DATA[name]
    patch = partial(apply_liger, model, **kernels)
    if not is_late:
        patch()
    tokens = int(data.index.tokens.sum()) - (rows - 1)
    options = {"share_prefix": share_prefix, "batch_size": rows, "num_workers": 0}
    (batch,) = vlmpack.Loader(data, tokens, model=model, **options)
    if is_late:
        patch()
    assert (batch.shares_prefix, "logits_to_keep" in batch) == (share_prefix, is_late)
    outputs = model(**batch)
    assert outputs.logits is None
    vlmpack.scale_loss(outputs, batch).backward()
    check(gradients(model), ALONE[name][1])


def trainer(kind, name="qwen2.5-vl", **options):
    arguments = {"use_liger_kernel": True, "liger_kernel_config": LOSS_ALONE, "learning_rate": 0.0}
    arguments |= {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 3}
    given = {"train_dataset": DATA[name], "eval_dataset": DATA[name], "allow_overlap": True}
    run = run_trainer(kind, kits.model(name), sys.argv[1], arguments=arguments, **given | options)
    loss, expected = BY_SAMPLE if "loss_reduction" in options else ALONE[name]
    check(run.gradients, expected)
    assert run.eval_loss == pytest.approx(loss, rel=1e-5)


def weights_are_refused(wrap):
    model = kits.model("text").train()
    apply_liger(model, **LOSS_ALONE)
    (batch,) = vlmpack.Loader(DATA["text"], 200, loss_reduction="sample", num_workers=0)
    with pytest.raises(vlmpack.SettingsError, match="loss weights"):
        wrap(model)(**batch).loss.backward()


def label_logits_are_refused():
    model = kits.model("qwen2.5-vl").train()
    apply_liger(model, **LOSS_ALONE)
    (batch,) = vlmpack.Loader(DATA["qwen2.5-vl"], 400, logits="labels", num_workers=0)
    with pytest.raises(vlmpack.SettingsError, match="model=model"):
        model(**batch)


def adapted_last(model):
    lora = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(vlmpack.use_packed_attention(model), lora)


# Those with all kernels come last, as Liger's rotary embedding then stays.
CASES = {
    "Trainer": partial(trainer, "trainer"),
    "Trainer with weights": partial(trainer, "trainer", loss_reduction="sample"),
    "Trainer with logits at the labels": partial(trainer, "trainer", logits="labels"),
    "SFTTrainer": partial(trainer, "sft"),
    "weights in a stock model": partial(weights_are_refused, lambda model: model),
    "weights under an adapter": partial(weights_are_refused, adapted_last),
    "logits at the labels in a stock model": label_logits_are_refused,
    "after the loader": partial(
        own_loop, "qwen2.5-vl", share_prefix=True, is_late=True, **LOSS_ALONE
    ),
    "Llama, packed": partial(own_loop, "text", share_prefix=False, rows=2),
    "Qwen2.5-VL, shared": partial(own_loop, "qwen2.5-vl", share_prefix=True),
}


def mend_the_interpreter(launched):
    """It has no libdevice, and hands a kernel bare floats where the compiler gives tensors."""
    convert, launch = interpreter._implicit_cvt, interpreter.InterpretedFunction.run

    def converted(value):
        if not isinstance(value, float):
            return convert(value)
        return tl.tensor(interpreter.TensorHandle(np.float32([value]), tl.float32), tl.float32)

    def counted(kernel, *given, **keywords):
        launched[kernel.fn.__name__] += 1
        return launch(kernel, *given, **keywords)

    interpreter._implicit_cvt, interpreter.InterpretedFunction.run = converted, counted
    rms_norm.rsqrt = lambda x: tl.rsqrt(x)


if __name__ == "__main__":
    DATA = {name: data_for(name) for name in NAMES}
    ALONE, BY_SAMPLE = {name: alone(name) for name in NAMES}, alone("qwen2.5-vl", by_sample=True)
    mend_the_interpreter(launched := Counter())
    failures = {}
    for title, case in CASES.items():
        try:
            case()
        except (Exception, pytest.fail.Exception):
            failures[title] = traceback.format_exc()
    print(json.dumps([failures, launched]))
