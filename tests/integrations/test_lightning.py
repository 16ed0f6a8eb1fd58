"""Plain `trainer.fit(module, loader)` under PyTorch Lightning."""

from contextlib import suppress
from dataclasses import FrozenInstanceError, replace

import pytest
import torch
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    LambdaCallback,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)
from support import data as tiny
from support.lightning import Noting, Watched, check_two_ranks, make_trainer
from support.training import MAX_TOKENS

import vlmpack

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:lightning"),
    pytest.mark.filterwarnings("error:.*(second pass|repeated):vlmpack.VlmpackWarning"),
]
both = pytest.mark.parametrize("kind", ["loader", "stream"])
RECORDS = tiny.records(24, images=(0,))


@pytest.fixture(scope="module")
def text():
    return vlmpack.load(RECORDS, tiny.processor())


@pytest.fixture
def new(text, mixture):
    def new(kind="loader", **options):
        options |= {"dummy_image": False}
        if kind == "stream":
            return vlmpack.stream(RECORDS, tiny.processor(), MAX_TOKENS, window=8, **options)
        return vlmpack.Loader(mixture if kind == "mixture" else text, MAX_TOKENS, **options)

    return new


def fit(loader, val=None, *, resume=None, module=None, **options):
    module = module or Noting()
    make_trainer(**options).fit(module, loader, val, ckpt_path=resume)
    return module


def by_hand(loader, epoch):
    loader.set_epoch(epoch)
    return tiny.ids_in(loader)


def check_continues(resumed, whole, done):
    assert resumed.trained == whole.trained[done:]
    assert resumed.weight == whole.weight


@pytest.mark.parametrize("kind", ["loader", "stream", "mixture"])
def test_each_epoch_is_whole_and_in_its_own_order(kind, new):
    module = fit(new(kind), new(kind), max_epochs=4)
    expected = [by_hand(new(kind), epoch) for epoch in range(4)]
    assert [module.ids(epoch) for epoch in range(4)] == expected
    assert expected[0] != expected[1]
    assert module.validated == 4 * expected[0]
    if kind == "mixture":  # Lightning would keep to the first epoch's length
        lengths = [sum(note[0] == epoch for note in module.trained) for epoch in range(4)]
        assert max(lengths) > lengths[0]


@both
@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 2},
        {"max_epochs": 2, "max_steps": 99, "reload_dataloaders_every_n_epochs": 1},
        {"max_epochs": 2, "limit_train_batches": 4},
    ],
    ids=["epochs", "steps", "limited"],
)
def test_every_checkpoint_resumes_exactly(kind, options, new, tmp_path):
    def saving(folder):
        every = {"save_top_k": -1, "dirpath": folder}
        return [
            ModelCheckpoint(filename="{step}-batch", every_n_train_steps=1, **every),
            ModelCheckpoint(filename="{step}-epoch", **every),
        ]

    options = options | {"accumulate_grad_batches": 2}
    whole = fit(new(kind), callbacks=saving(tmp_path), **options)
    steps = len(whole.trained) // 2
    files = sorted(tmp_path.glob("*.ckpt"))
    assert len(files) == steps + 2
    for file in files:
        step = int(file.stem.removeprefix("step=").partition("-")[0])
        if step == steps:
            continue
        module, later = Noting(asks_for_steps=step % 2), tmp_path / file.stem
        fit(new(kind), resume=file, module=module, callbacks=saving(later), **options)
        check_continues(module, whole, 2 * step)
        if step + 1 < steps:  # a resumed run's own checkpoints are as good
            again = fit(new(kind), resume=later / f"step={step + 1}-batch.ckpt", **options)
            check_continues(again, whole, 2 * step + 2)


@both
@pytest.mark.parametrize("interval", [2, 1.0])
def test_checkpoints_made_after_validation_resume_exactly(kind, interval, new, tmp_path):
    options = {"max_epochs": 2, "val_check_interval": interval}
    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, save_on_train_epoch_end=False)
    whole = fit(new(kind), new(), callbacks=[saving], **options)
    first = min(int(file.stem.removeprefix("step=")) for file in tmp_path.glob("*.ckpt"))
    resumed = fit(new(kind), new(), resume=tmp_path / f"step={first}.ckpt", **options)
    check_continues(resumed, whole, first)


@both
@pytest.mark.parametrize("then", [{}, {"max_steps": 99}])
def test_an_epoch_that_max_steps_cut_short_is_finished(kind, then, new, tmp_path):
    fit(new(kind), max_steps=3, callbacks=[ModelCheckpoint(tmp_path, "last")])
    resumed = fit(new(kind), resume=tmp_path / "last.ckpt", max_epochs=2, **then)
    check_continues(resumed, fit(new(kind), max_epochs=2), 3)


@both
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
@pytest.mark.parametrize("at", [0, 4])
def test_a_step_that_was_interrupted_is_taken_again(kind, hook, at, new, tmp_path):
    def fail(*arguments):
        if arguments[-1] == at:
            raise InterruptedError

    options = {"max_epochs": 2, "accumulate_grad_batches": 3}
    callbacks = [LambdaCallback(**{hook: fail}), OnExceptionCheckpoint(tmp_path, "failed")]
    with suppress(InterruptedError):
        fit(new(kind), callbacks=callbacks, default_root_dir=tmp_path, **options)
    resumed = fit(new(kind), resume=tmp_path / "failed.ckpt", **options)
    check_continues(resumed, fit(new(kind), **options), at // 3 * 3)


def test_another_step_size_still_gives_each_sample_once(new, text, tmp_path):
    before = fit(new(), max_steps=3, callbacks=[ModelCheckpoint(tmp_path, "last")])
    after = fit(new(), resume=tmp_path / "last.ckpt", max_epochs=2, accumulate_grad_batches=2)
    assert sorted(before.ids(0) + after.ids(0)) == sorted(after.ids(1)) == list(text.ids)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("32-true", torch.float32), ("bf16-true", torch.bfloat16)]
)
def test_training_step_gets_a_plain_batch_with_only_its_pixels_cast(precision, dtype, tmp_path):
    class Renumbering(Watched):
        def on_before_batch_transfer(self, batch, _):
            return replace(batch, index=77)

    data = vlmpack.load(tiny.write_llava(tmp_path, 3), tiny.processor())
    (tmp_path / "1.jpg").write_bytes(b"no longer an image")
    loader = vlmpack.Loader(data, 1024, uint8=True, on_error="skip")
    module = fit(loader, module=Renumbering(tmp_path), precision=precision, max_epochs=1)
    (batch,), (given,) = module.batches, loader
    assert type(batch) is vlmpack.Batch and batch.index == 77
    assert given["pixel_values"].dtype == torch.uint8
    torch.testing.assert_close(batch["pixel_values"], given.to("cpu", dtype)["pixel_values"])
    torch.testing.assert_close(batch.weights, given.weights)
    assert batch.skipped == given.skipped != ()
    with pytest.raises(FrozenInstanceError):
        batch.step = 1


@pytest.mark.parametrize(
    ("loader", "trainer", "message"),
    [
        ({"grad_accum": 2}, {}, "accumulates 1 batches"),
        ({}, {"callbacks": [GradientAccumulationScheduler({1: 2})]}, "accumulates 2 batches"),
        ({}, {"accumulate_grad_batches": 2, "limit_train_batches": 3}, "multiple of 2"),
        ({"rank": 1, "world_size": 2}, {}, "made as rank 1 of 2"),
    ],
)
def test_settings_that_would_train_wrongly_are_refused(loader, trainer, message, new):
    with pytest.raises(vlmpack.SettingsError, match=message):
        fit(new(**loader), max_epochs=2, enable_checkpointing=False, **trainer)


def test_uses_that_would_lose_or_repeat_samples_are_refused(new, tmp_path):
    class Pulling(Noting):
        def training_step(self, dataloader_iter):
            next(dataloader_iter)

    class AskingLate(Noting):
        def on_fit_start(self):
            assert self.trainer.estimated_stepping_batches

    with pytest.raises(vlmpack.SettingsError, match="one loader"):
        fit([new(), new("mixture")], max_epochs=1)
    with pytest.raises(vlmpack.SettingsError, match="dataloader_iter"):
        fit(new(), module=Pulling(), max_epochs=1)
    (restored := new()).load_state_dict(new().state_dict())
    with pytest.raises(vlmpack.ResumeError, match="ckpt_path"):
        fit(restored, max_epochs=1)
    fit(new(), max_steps=1, callbacks=[ModelCheckpoint(tmp_path, "last")])
    with pytest.raises(vlmpack.ResumeError, match="seed"):
        fit(new(seed=1), resume=tmp_path / "last.ckpt", max_epochs=1)
    with pytest.raises(vlmpack.ResumeError, match="configure_optimizers"):
        fit(new(), module=AskingLate(), resume=tmp_path / "last.ckpt", max_epochs=2)


def test_a_loop_inside_a_hook_is_the_users_own(new):
    own, seen = new(seed=5), []
    looping = LambdaCallback(on_train_epoch_end=lambda *_: seen.append(tiny.ids_in(own)))
    fit(new(), max_epochs=2, callbacks=[looping], enable_checkpointing=False)
    assert seen == [by_hand(new(seed=5), epoch) for epoch in (0, 1)]


def test_two_ranks_with_loaders_made_before_fit(tmp_path):
    check_two_ranks(tmp_path)


def test_samples_per_step_sets_the_trainers_accumulation(new):
    loader = new(samples_per_step=12)
    module = fit(loader, max_epochs=2, accumulate_grad_batches=loader.settings.grad_accum)
    passes = module.trainer.accumulate_grad_batches
    assert passes > 1
    assert module.trainer.global_step == 2 * -(-len(loader.data) // 12)
    for epoch in range(2):
        assert module.ids(epoch) == by_hand(new(samples_per_step=12, grad_accum=passes), epoch)


def test_a_generator_that_was_looked_at_is_refused_though_the_stream_is_planned_again():
    stream = vlmpack.stream(iter(RECORDS), tiny.processor(), MAX_TOKENS, window=4, num_workers=0)
    next(iter(stream))
    with pytest.raises(vlmpack.SettingsError, match="only once"):
        fit(stream, max_epochs=1, accumulate_grad_batches=2)
