"""In a trainer's whole step, vlmpack never waits for a copy from the device to the host.

Only the cache of a frozen tower's output queues any: new features, and a sample of the weights.
"""

import peft
import pytest
import torch
from support import data as tiny, kits, pairs, sharing
from support.flash import gpu_path
from support.host_reads import HostReads
from support.training import OFFLINE, make_trainer
from transformers import TrainerCallback

import vlmpack
from vlmpack.models.attention import row_kernels

LORA = {"target_modules": r".*(language|text)_model.*_proj(_qkv)?"}
STEPS = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def reads_in_the_second_step(trainer):
    """Batches are fetched before a step is said to begin, so it runs from one end to the next."""
    reads, ends = HostReads(), []

    class Ends(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append((reads.by("vlmpack"), len(verdicts), reads.queued))

    trainer.add_callback(Ends())
    with gpu_path() as verdicts, reads:
        trainer.train()
    (before, tried_before, queued_before), (after, tried, queued) = ends
    found = after - before
    # A kernel's trial reads its result, once in a run.
    trials = [place for place in found if place.startswith(row_kernels.__name__)]
    assert sum(map(found.pop, trials)) <= tried - tried_before
    return found, queued - queued_before


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        ("trainer", "qwen3.5", {}),
        ("trainer", "gemma4", {"loss_reduction": "sample", "on_error": "skip"}),
        ("sft", "qwen3-vl", {}),
        ("sft", "qwen3-vl", {"vision_cache": False}),
        ("sft", "qwen2-audio", {}),
        ("sft", "idefics3", {"loss_reduction": "sample"}),
    ],
)
def test_training_on_a_mixture(kind, name, options, tmp_path):
    first = kits.data(name) if "audio" in name else sharing.dataset(name)
    data = vlmpack.mix({"a": first, "b": kits.data(name)})
    model = peft.get_peft_model(kits.model(name), peft.LoraConfig(**LORA))
    given = {"train_dataset": data, **options}
    trainer = make_trainer(kind, model, tmp_path, STEPS | {"bf16": True}, **given)
    found, queued = reads_in_the_second_step(trainer)
    assert not found and bool(queued) == options.get("vision_cache", True)


@pytest.mark.skipif(not pairs.HAS_TRAINER, reason="needs TRL 1")
def test_training_on_pairs(tmp_path):
    config = pairs.config(tmp_path, **STEPS, bf16=True, logging_steps=100)
    given = {"train_dataset": pairs.data(8), "peft_config": peft.LoraConfig(**LORA)}
    found, _ = reads_in_the_second_step(vlmpack.DPOTrainer(tiny.model(), args=config, **given))
    assert not found


def test_a_read_would_be_found():
    model, batch = vlmpack.use_packed_attention(kits.model("text")), kits.batch("text")
    with HostReads() as reads:
        moved = batch.to(torch.device("cpu"))
        model(**moved)
        assert not reads.by("vlmpack")
        model(**{name: moved[name] for name in moved if name != "packed_rows"})
    assert reads.by("vlmpack.models.attention.hooks")
