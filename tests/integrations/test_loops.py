"""The helpers for plain loops and accelerate, in one process."""

import math
import sys

import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from support import data as tiny, pairs, weighted
from support.training import MAX_TOKENS, check_gradients, ids_of, loss_alone, sparse_data

import vlmpack


def test_a_loss_that_is_nan_for_a_filler_row_adds_nothing():
    model, data = tiny.model(), sparse_data()
    means = []
    for batch in vlmpack.Loader(data, MAX_TOKENS, grad_accum=4):
        logits, targets = model(**batch).logits[0, :-1], batch["labels"][0, 1:]
        means.append(torch.nn.functional.cross_entropy(logits, targets))
        loss = vlmpack.scale_loss(means[-1], batch, 1)
        loss.backward()
        assert loss.isfinite()
    assert sum(bool(mean.isnan()) for mean in means) == 1
    found = {name: weight.grad for name, weight in model.named_parameters()}
    check_gradients(found, tiny.model(), data, data.ids)


def test_a_loss_that_has_diverged_is_not_hidden(data):
    assert vlmpack.scale_loss(torch.tensor(math.nan), data.sample(0), 1).isnan()


@pytest.mark.parametrize("loss", [None, torch.ones(3)])
def test_anything_but_a_mean_is_refused(loss, data):
    with pytest.raises(vlmpack.SettingsError, match="one number"):
        vlmpack.scale_loss(loss, data.sample(0), 1)


def test_eval_loss_is_exact_and_leaves_each_module_in_its_mode(data):
    model = tiny.model().train()
    model.model.vision_model.eval()
    loss = vlmpack.eval_loss(model, vlmpack.Loader(data, MAX_TOKENS, batch_size=2, uint8=True))
    assert loss == pytest.approx(loss_alone(model, data, data.ids).item(), rel=2e-6)
    assert (model.training, model.model.vision_model.training) == (True, False)


def test_eval_loss_refuses_to_pass_one_ranks_share_off_as_the_whole(data):
    loader = vlmpack.Loader(data.select([0, 1]), MAX_TOKENS, rank=0, world_size=2)
    with pytest.raises(vlmpack.SettingsError, match="init_process_group"):
        vlmpack.eval_loss(tiny.model(), loader)


@pytest.mark.parametrize("dispatch", [False, True])
def test_prepare_leaves_a_loader_alone_and_save_state_carries_it(dispatch, data, tmp_path):
    def prepared():
        accelerator = Accelerator(cpu=True)
        accelerator.dataloader_config.dispatch_batches = dispatch
        loader = vlmpack.Loader(data, MAX_TOKENS)
        assert accelerator.prepare(loader) is loader
        accelerator.register_for_checkpointing(loader)
        return accelerator, loader

    accelerator, loader = prepared()
    batches = iter(loader)
    next(batches)
    accelerator.save_state(tmp_path)
    accelerator, restored = prepared()
    accelerator.load_state(tmp_path)
    assert tiny.ids_in(restored) == tiny.ids_in(batches) != []


def test_accelerate_steps_where_the_loader_does_whatever_it_counted_before(data):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    loader = vlmpack.AcceleratedLoader(accelerator, data, MAX_TOKENS, uint8=True)
    accelerator.step = 2  # as restored from a run with two batches a step
    for batch in loader:
        with accelerator.accumulate():
            assert accelerator.sync_gradients == batch.ends_step
        assert batch["pixel_values"].is_floating_point()


def test_a_step_length_other_than_the_accelerators_is_refused(data):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    with pytest.raises(vlmpack.SettingsError, match="grad_accum=2"):
        vlmpack.AcceleratedLoader(accelerator, data, MAX_TOKENS, grad_accum=2)
    loader = vlmpack.AcceleratedLoader(accelerator, data, MAX_TOKENS)
    accelerator.gradient_accumulation_steps = 2
    with pytest.raises(vlmpack.SettingsError, match="planned steps of 3"):
        iter(loader)


@pytest.mark.parametrize(
    ("name", "package", "extra"),
    [("Trainer", "accelerate", "trainer"), ("SFTTrainer", "trl", "trl")],
)
def test_a_missing_extra_names_its_install_command(name, package, extra, monkeypatch):
    for module in ("mixin", "trainer", "sft"):
        monkeypatch.delitem(sys.modules, f"vlmpack.integrations.hf_trainer.{module}", raising=False)
    monkeypatch.delitem(vars(vlmpack), name, raising=False)  # kept from an earlier use
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf'extra {extra}, run: pip install .*"{package}'):
        getattr(vlmpack, name)


def test_the_accelerator_alone_sets_the_accumulation(data):
    with pytest.raises(vlmpack.SettingsError, match="vlmpack plan --samples-per-step"):
        vlmpack.AcceleratedLoader(Accelerator(cpu=True), data, MAX_TOKENS, samples_per_step=12)


def test_a_deepspeed_configuration_shapes_the_loader(data, monkeypatch):
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": 2,
        "tensor_parallel": {"autotp_size": 2},
        "zero_optimization": {"stage": 1},
    }
    plugin, accelerator = DeepSpeedPlugin(hf_ds_config=config), Accelerator(cpu=True)
    for name, value in {"deepspeed_plugin": plugin, "num_processes": 4, "process_index": 3}.items():
        monkeypatch.setattr(Accelerator, name, value)
    loader = vlmpack.AcceleratedLoader(accelerator, data, MAX_TOKENS, batch_size=3)
    assert (loader.rank, loader.world_size, loader.settings.grad_accum) == (1, 2, 2)
    assert plugin.get_value("train_micro_batch_size_per_gpu") == 3


@pytest.mark.parametrize("kind", ["trainer", "sft", "loader", "stream"])
def test_weighted_gradients_over_ranks_and_accumulation(kind, two_ranks):
    runs = two_ranks[kind, "weighted"]
    ids = [i for run in runs for batch in run.of("train")[:2] for i in batch.ids]
    weighted.check_gradients(runs[0].gradients, ids, "square")


@pytest.mark.skipif(not pairs.HAS_TRAINER, reason="needs TRL 1")
def test_dpo_over_ranks_with_uneven_pairs_equals_trls_in_one_batch(two_ranks, tmp_path):
    runs = two_ranks["pairs"]
    assert ids_of(runs) == list(range(5))
    expected = pairs.run_trl(tmp_path, pairs.records(5))
    assert runs[0].history[0]["loss"] == pytest.approx(expected.history[0]["loss"], rel=1e-4)
    torch.testing.assert_close(runs[1].gradients, expected.gradients, rtol=1e-3, atol=1e-5)
