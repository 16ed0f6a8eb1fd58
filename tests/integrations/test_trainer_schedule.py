"""The schedule and the resuming of vlmpack.Trainer and vlmpack.SFTTrainer, in one process."""

import json
import math
from functools import partial
from unittest.mock import Mock

import pytest
import torch
import transformers
from support import data as tiny
from support.training import (
    SAVING,
    both,
    check_eval_loss,
    check_gradients,
    ids_of,
    weights_of,
)

import vlmpack


def lengths(data, epochs):
    schedule = vlmpack.Loader(data, 400, seed=42).schedule
    return [schedule.plan(epoch).batches for epoch in range(epochs)]


@both
def test_epochs_of_different_lengths_are_each_trained_whole(kind, train, mixture):
    steps = lengths(mixture, 4)
    assert len(set(steps)) > 1
    run = train(kind, {"num_train_epochs": 4}, train_dataset=mixture, max_tokens=400)
    assert [b.epoch for b in run.batches] == [e for e, n in enumerate(steps) for _ in range(n)]
    total = sum(steps)
    assert run.rates == pytest.approx([1e-3 * (1 - step / total) for step in range(total)])
    assert ids_of([run]) == sorted([*range(12), 12, 12, 12, 12])
    assert run.history[-1]["epoch"] == 4


def test_max_steps_runs_on_through_short_epochs_and_resumes(train, mixture, tmp_path):
    steps = sum(lengths(mixture, 3)) + 1
    mixed = partial(train, "trainer", train_dataset=mixture, max_tokens=400)
    whole = mixed(SAVING | {"max_steps": steps})
    assert (len(whole.rates), whole.batches[-1].epoch) == (steps, 3)
    for step in range(1, steps + 1):
        rest = mixed({"max_steps": steps}, resume=tmp_path / f"checkpoint-{step}")
        assert (rest.batches, rest.rates) == (whole.batches[step:], whole.rates[step:])
        torch.testing.assert_close(rest.weights, whole.weights, rtol=0, atol=0)


def test_a_fraction_of_an_epoch_is_rounded_up_to_whole_steps(train, mixture):
    first, second = lengths(mixture, 2)
    run = train("trainer", {"num_train_epochs": 1.5}, train_dataset=mixture, max_tokens=400)
    assert len(run.rates) == first + math.ceil(second / 2)
    assert len(run.rates) == vlmpack.count_steps(vlmpack.Loader(mixture, 400, seed=42), 1.5)


@both
def test_a_stream_trains_to_max_steps_and_resumes_at_every_step(kind, train, data, tmp_path):
    def streamed(arguments, **how):
        source = partial(vlmpack.stream, tiny.records(12, images=(0, 0, 1)), tiny.processor(), 400)
        arguments = arguments | {"gradient_accumulation_steps": 2}
        return train(kind, arguments, train_dataset=source(grad_accum=2), max_tokens=None, **how)

    held_out = vlmpack.stream(tiny.records(12, images=(0, 0, 1)), tiny.processor(), 400)
    whole = streamed(SAVING | {"max_steps": 4}, eval_dataset=held_out)
    assert ids_of([whole], epoch=0) == ids_of([whole], "eval") == list(data.ids)
    assert (len(whole.rates), whole.of("train")[-1].epoch) == (4, 1)
    check_gradients(whole.gradients, tiny.model(), data, ids_of([whole], epoch=0, step=0))
    check_eval_loss(whole, tiny.model(), data)
    for step in (1, 2, 3) if kind == "trainer" else (3,):
        rest = streamed({"max_steps": 4}, resume=tmp_path / f"checkpoint-{step}")
        assert rest.batches == whole.of("train")[2 * step :]
        torch.testing.assert_close(rest.weights, whole.weights, rtol=0, atol=0)
    with pytest.raises(vlmpack.SettingsError, match="needs max_steps"):
        streamed({})


def test_the_audit_of_a_resumed_run_on_streams_finds_no_fault(make, tmp_path):
    records = tiny.records(12, images=(0, 1))
    source = partial(vlmpack.stream, records, tiny.processor(), 400, eval_fraction=0.3)
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        with vlmpack.Recorder(tmp_path / "logs") as recorder:
            streams = {"train_dataset": source(), "eval_dataset": source(side="eval")}
            arguments = SAVING | {"max_steps": 9}
            trainer = make("trainer", arguments, max_tokens=None, recorder=recorder, **streams)
            trainer.train(resume_from_checkpoint=checkpoint)
            trainer.evaluate()
    audit = vlmpack.audit_logs(tmp_path / "logs")
    assert audit.faults == []
    assert audit.training[0].distinct == len(tiny.ids_in(source()))
    assert audit.evaluation[0].distinct == len(tiny.ids_in(source(side="eval"))) > 0


def test_training_again_starts_from_the_first_batch(make, tmp_path):
    seen = []
    trainer = make("trainer", SAVING | {"max_steps": 2}, on_batch=lambda b, _: seen.append(b.index))
    trainer.train()
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    trainer.train()
    assert seen == [0, 1, 1, 0, 1]


def test_batches_drawn_ahead_but_not_trained_on_are_not_counted(train, tmp_path, data):
    class StopWithinSecondStep(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 1

    arguments = {"gradient_accumulation_steps": 2, "save_strategy": "epoch"}
    stopped = train("trainer", arguments, callbacks=[StopWithinSecondStep()])
    assert [batch.step for batch in stopped.batches] == [0, 0, 1]
    rest = train("trainer", arguments, resume=tmp_path / "checkpoint-1")
    assert sorted(ids_of([stopped], step=0) + ids_of([rest])) == list(data.ids)


def test_resuming_keeps_the_dropout_sequence(train, tmp_path):
    def noisy():
        model = tiny.model()
        for layer in model.model.text_model.layers:
            layer.self_attn.attention_dropout = 0.5
        return model

    whole = train("trainer", SAVING | {"max_steps": 2}, model=noisy())
    rest = train("trainer", {"max_steps": 2}, model=noisy(), resume=tmp_path / "checkpoint-1")
    torch.testing.assert_close(rest.weights, whole.weights, rtol=0, atol=0)


def test_a_checkpoint_of_other_settings_or_without_a_position_is_refused(train, tmp_path):
    first = train("trainer", SAVING | {"max_steps": 1})
    checkpoint = tmp_path / "checkpoint-1"
    assert json.loads((checkpoint / "vlmpack_state.json").read_text())["version"] == 1
    with pytest.raises(vlmpack.ResumeError, match="seed"):
        train("trainer", {"data_seed": 7}, resume=checkpoint)
    (checkpoint / "vlmpack_state.json").unlink()
    with pytest.raises(vlmpack.ResumeError, match="ignore_data_skip"):
        train("trainer", resume=checkpoint)
    again = train("trainer", {"max_steps": 2, "ignore_data_skip": True}, resume=checkpoint)
    assert again.batches == first.batches


@pytest.mark.parametrize("moment", ["on_step_begin", "on_substep_end", "on_optimizer_step"])
def test_a_just_in_time_checkpoint_holds_the_position_of_its_weights(moment, train, make, tmp_path):
    def request(self, args, state, control, **_):  # as SIGTERM does, after a wait
        if state.global_step == 1:
            jit = next(c for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager"))
            jit.jit_manager.is_checkpoint_requested = True

    arguments = {"gradient_accumulation_steps": 2, "max_steps": 3}
    whole = train("trainer", arguments)
    callback = type("Request", (transformers.TrainerCallback,), {moment: request})()
    trainer = make("trainer", arguments | {"enable_jit_checkpoint": True}, callbacks=[callback])
    trainer.train()
    (checkpoint,) = tmp_path.glob("checkpoint-*")
    rest = train("trainer", arguments, resume=checkpoint)
    torch.testing.assert_close(rest.weights, whole.weights, rtol=0, atol=0)


@pytest.mark.parametrize("file", ["trainer_state.json", "rng_state.pth"])
def test_resuming_takes_the_last_whole_checkpoint(file, train, make, tmp_path):
    whole = train("trainer", SAVING | {"max_steps": 3})
    (tmp_path / "checkpoint-3/trainer_state.json").unlink()
    cut_short = tmp_path / "checkpoint-2" / file
    cut_short.write_bytes(cut_short.read_bytes()[:200])
    steps = []
    trainer = make("trainer", {"max_steps": 3}, on_batch=lambda batch, _: steps.append(batch.step))
    with pytest.raises(vlmpack.ResumeError, match=f"{file} is missing or cut short"):
        trainer.train(resume_from_checkpoint=str(cut_short.parent))
    trainer.train(resume_from_checkpoint=True)
    assert steps == [1, 2]
    torch.testing.assert_close(weights_of(trainer.model), whole.weights, rtol=0, atol=0)


def test_a_checkpoint_that_is_being_written_over_is_not_whole(train, make, tmp_path, monkeypatch):
    train("trainer", SAVING | {"max_steps": 1})
    with monkeypatch.context() as full_disk, pytest.raises(OSError, match="No space"):
        full_disk.setattr(torch, "save", Mock(side_effect=OSError("No space left on device")))
        train("trainer", SAVING | {"max_steps": 1})
    with pytest.raises(vlmpack.ResumeError, match="no whole checkpoint"):
        make().train(resume_from_checkpoint=True)
