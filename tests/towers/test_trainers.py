"""The trainers run a frozen tower once for each image, and learn what they would without that."""

import copy
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from support import data as tiny, kits, processes, towers, training
from support.tiny import folder
from trl import DPOConfig

import vlmpack

pytestmark = pytest.mark.usefixtures("cache")
_SGD = {"optim": "sgd", "learning_rate": 0.05, "num_train_epochs": 3}


def once_work(model, data):
    with towers.watching(model) as seen, torch.no_grad():
        for batch in vlmpack.Loader(data, 4096, model=model, vision_cache=False):
            model(**batch)
    return seen.work


def compare(make_trainer, data):
    """Gives the towers' work in three epochs, in units of one run on each image."""
    runs = []
    for keywords in ({"vision_cache": False}, {}):
        trainer = make_trainer(**keywords)
        models = [trainer.model, *filter(None, [getattr(trainer, "ref_model", None)])]
        with towers.watching(*models) as seen:
            trainer.train()
            loss = trainer.evaluate(data)["eval_loss"]
        runs.append((trainer.model.state_dict(), loss, seen.work))
    torch.testing.assert_close(runs[1][:2], runs[0][:2], atol=1e-5, rtol=1e-4)
    return [work / once_work(kits.model("idefics3"), data) for *_, work in runs]


@pytest.mark.parametrize("kind", ["trainer", "sft"])
def test_training_and_evaluation(kind, tmp_path, capsys):
    data = vlmpack.load(tiny.records(6, images=(1,)), kits.processor("idefics3"))

    def make(**keywords):
        model = towers.freeze(kits.model("idefics3"))
        return training.make_trainer(kind, model, tmp_path, _SGD, train_dataset=data, **keywords)

    assert compare(make, data) == [4, 1]
    assert capsys.readouterr().out.count("vision cache") == 1


@pytest.mark.parametrize(
    ("targets", "expected"), [(None, 1), (r".*text_model.*q_proj", 1), (r".*q_proj", None)]
)
def test_the_reference_pass(targets, expected, tmp_path):
    """Another model, or the same with its adapters off, even if those are in the tower."""
    records = [
        {"images": each["images"], "prompt": "What is it?", "chosen": "red", "rejected": "a bar"}
        for each in tiny.records(4, images=(1,))
    ]
    data = vlmpack.load(records, kits.processor("idefics3"))

    def make(**keywords):
        model = kits.model("idefics3")
        plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
        args = DPOConfig(
            tmp_path, per_device_train_batch_size=2, save_strategy="no", **plain | _SGD
        )
        torch.manual_seed(0)
        if targets is None:
            keywords["ref_model"] = copy.deepcopy(model)
            towers.freeze(model)
        else:
            keywords["peft_config"] = LoraConfig(r=2, target_modules=targets)
        return vlmpack.DPOTrainer(model, args=args, train_dataset=data, **keywords)

    without, found = compare(make, data)
    if expected is None:  # the policy's four runs, and one in place of the reference's four
        assert found == pytest.approx(without * 5 / 8, rel=0.1)
    else:
        assert (without, found) == (8, expected)


@pytest.mark.parametrize(("flags", "decoded"), [([], 4), (["--no-vision-cache"], 8)])
def test_the_command(flags, decoded, tmp_path, command_line):
    given = [tiny.write_llava(tmp_path, 4), "--model", folder("idefics3"), "--num-train-epochs", 2]
    with towers.watching() as seen:
        status, _, errors = command_line(
            "train", *given, "--output-dir", tmp_path / "out", "--num-workers", 0, *flags
        )
    assert (status, seen.decoded) == (0, decoded), errors


def test_ranks_that_hit_and_miss_differently_under_fsdp():
    processes.torchrun(2, Path(__file__).with_name("job_fsdp.py"), timeout=240)


def test_the_helper_process_reads_kept_outputs():
    model = towers.freeze(kits.model("idefics3"))
    data = vlmpack.load(tiny.records(8, images=(1,)), kits.processor("idefics3"))
    loader = vlmpack.Loader(data, 512, model=model)
    list(loader)
    loader._offload._cost = 1e9
    expected = towers.gradients_of(model, loader)
    loader._offload.mover.join()
    with towers.watching(model) as seen:
        towers.assert_equal(towers.gradients_of(model, batches := list(loader)), expected)
    assert loader.stats().helper_batches
    assert not seen.work
    model.model.connector.modality_projection.proj.weight.mul_(2)  # so they are decoded here
    towers.assert_equal(towers.gradients_of(model, batches), towers.gradients_alone(model, data))
