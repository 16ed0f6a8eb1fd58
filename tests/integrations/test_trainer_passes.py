"""Steps of several passes, where the sharding was set up for one."""

import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState
from support import data as tiny
from support.training import MAX_TOKENS, make_trainer

import vlmpack


@pytest.mark.parametrize("is_fsdp", [False, True])
def test_fsdp_without_accumulation_never_holds_whole_gradients(is_fsdp, tmp_path):
    passes, given = [], {"train_dataset": tiny.dataset(8), "max_tokens": MAX_TOKENS}
    given |= {"samples_per_step": 8, "on_batch": lambda batch, _: passes.append(batch)}
    trainer = make_trainer("trainer", tiny.model(), tmp_path, **given)
    step = trainer.training_step

    def as_sharded(*given):
        with patch.object(Accelerator, "is_fsdp2", is_fsdp):
            return step(*given)

    trainer.training_step = as_sharded
    with patch.object(Accelerator, "no_sync") as no_sync:
        trainer.train()
    assert len(passes) > 1
    assert no_sync.call_count == (0 if is_fsdp else len(passes) - 1)


@pytest.mark.parametrize(
    ("version", "stage", "accumulation", "stops"),
    [
        ("0.18.7", 2, 1, True),
        ("0.17.2", 1, 1, True),
        ("0.19.0", 2, 1, False),
        ("0.18.7", 3, 1, False),
        ("0.18.7", 2, 2, False),
    ],
)
def test_a_deepspeed_that_would_lose_passes_stops(
    version, stage, accumulation, stops, tmp_path, monkeypatch
):
    trainer = make_trainer(
        "trainer", tiny.model(), tmp_path, {"gradient_accumulation_steps": accumulation}
    )
    zero = {"stage": stage, "offload_optimizer": {"device": "cpu"}}
    plugin = DeepSpeedPlugin(hf_ds_config={"zero_optimization": zero}, zero3_init_flag=False)
    monkeypatch.setattr(AcceleratorState, "deepspeed_plugin", plugin)
    monkeypatch.setitem(sys.modules, "deepspeed", SimpleNamespace(__version__=version))
    trainer.is_deepspeed_enabled, trainer.train_dataset = True, tiny.dataset(4)
    if stops:
        with pytest.raises(vlmpack.SettingsError, match="only the last pass"):
            trainer.get_train_dataloader()
    else:
        assert trainer.train_loader.settings.grad_accum == accumulation
