"""What is taken and what is refused by vlmpack.Trainer and vlmpack.SFTTrainer, in one process."""

from functools import partial
from unittest.mock import patch

import pytest
import transformers
from support import data as tiny, recipes
from support.training import (
    MAX_TOKENS,
    ONE_STEP,
    both,
    check_eval_loss,
    check_gradients,
    ids_of,
)

import vlmpack


def test_the_loader_takes_its_shape_from_the_training_arguments(make):
    arguments = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "data_seed": 5,
        "dataloader_num_workers": 1,
        "train_sampling_strategy": "sequential",
    }
    loader = make("trainer", arguments, max_images=5).train_loader
    settings = loader.settings
    assert (settings.batch_size, settings.grad_accum, settings.seed) == (2, 3, 5)
    assert (settings.max_images, settings.shuffle, loader.options.num_workers) == (5, False, 1)


@both
def test_a_ready_loader_is_used_as_it_is_and_lends_its_settings(kind, train, data):
    loader = vlmpack.Loader(data, 300, grad_accum=2, seed=9)
    expected = [tiny.ids_in([batch]) for batch in loader]
    arguments = {"gradient_accumulation_steps": 2}
    run = train(kind, arguments, train_dataset=loader, max_tokens=None, eval_dataset=data)
    assert [batch.ids for batch in run.of("train")] == expected
    check_eval_loss(run, tiny.model(), data)


@pytest.mark.parametrize(
    "shape", [{"batch_size": 2}, {"grad_accum": 2}, {"world_size": 2, "rank": 0}], ids=str
)
def test_a_ready_loader_that_disagrees_is_refused(shape, make, data):
    with pytest.raises(vlmpack.SettingsError, match=f"{next(iter(shape))}=2, but the trainer"):
        make(train_dataset=vlmpack.Loader(data, MAX_TOKENS, **shape), max_tokens=None)


@pytest.mark.parametrize(
    ("kind", "arguments", "keywords", "message"),
    [
        ("trainer", {}, {"batch_size": 2}, "per_device_train_batch_size"),
        ("trainer", {}, {"data_collator": list}, "collates its own"),
        ("trainer", {}, {"train_dataset": [{"text": "a"}]}, "vlmpack.load"),
        ("trainer", {}, {"eval_dataset": {"a": [1]}}, "vlmpack.load"),
        ("trainer", {"auto_find_batch_size": True}, {}, "trained on twice"),
        ("trainer", {"accelerator_config": {"split_batches": True}}, {}, "split_batches"),
        ("sft", {}, {"formatting_func": str}, "would go unused"),
        ("sft", {"max_length": 200}, {}, "max_length=200"),
        ("sft", {"completion_only_loss": False}, {}, "train_on='assistant'"),
    ],
)
def test_settings_that_would_mislead_are_refused(kind, arguments, keywords, message, make):
    with pytest.raises(vlmpack.SettingsError, match=message):
        make(kind, arguments, **keywords)


def test_options_beside_a_ready_loader_are_refused(make, data):
    with pytest.raises(vlmpack.SettingsError, match="max_tokens cannot change"):
        make(train_dataset=vlmpack.Loader(data, MAX_TOKENS))


@pytest.mark.parametrize("streamed", [False, True])
def test_a_ready_loader_with_a_restored_position_is_refused(streamed, make, data):
    loader = vlmpack.Loader(data, MAX_TOKENS)
    if streamed:
        loader = vlmpack.stream(tiny.records(4), tiny.processor(), MAX_TOKENS)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(vlmpack.SettingsError, match="resume_from_checkpoint"):
        make(train_dataset=loader, max_tokens=None)


def test_data_parallel_over_several_gpus_is_refused(make):
    with (
        patch.object(transformers.TrainingArguments, "n_gpu", 2),
        pytest.raises(vlmpack.SettingsError, match="DataParallel"),
    ):
        make()


def test_a_process_that_wrongly_takes_itself_to_be_alone_is_refused(make, monkeypatch):
    accelerator = make().accelerator
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(vlmpack.SettingsError, match="use_cpu=True"):
        vlmpack.AcceleratedLoader(accelerator, tiny.dataset(2), MAX_TOKENS)


def test_a_model_that_does_not_fit_the_processor_is_refused(make):
    model = tiny.model()
    model.config.image_token_id += 1
    with pytest.raises(vlmpack.UnsupportedModelError, match="processor that belongs"):
        make(model=model)


def test_sft_takes_its_own_packing_settings_to_mean_vlmpacks(train, data):
    arguments = {"packing": True, "padding_free": True, "assistant_only_loss": True}
    run = train("sft", ONE_STEP | arguments | {"max_length": 300}, max_tokens=None)
    assert ids_of([run]) == vlmpack.Loader(data, 300, grad_accum=3, seed=42).samples_in_step(0)
    check_gradients(run.gradients, tiny.model(), data, ids_of([run]))


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: vlmpack.Loader(data, 320)])
def test_the_stock_trainers_fail_on_vlmpack_data_before_any_step(wrap, make, data):
    import trl

    stock = partial(make, train_dataset=wrap(data), max_tokens=None)
    trainer = stock(trainer_class=transformers.Trainer)
    with pytest.raises(TypeError):
        trainer.train()
    assert trainer.state.global_step == 0
    with pytest.raises((TypeError, AttributeError)):
        stock("sft", trainer_class=trl.SFTTrainer)


def test_the_options_for_large_data_reach_the_loader(make):
    locality = make(shard_window=2, ranks_per_node=1).train_loader.schedule.locality
    assert locality.shard_window == 2


def test_a_whole_step_is_made_ahead_unless_prefetch_is_given(make, data):
    arguments = {"gradient_accumulation_steps": 16}
    ready = {"train_dataset": vlmpack.Loader(data, MAX_TOKENS, grad_accum=16), "max_tokens": None}
    for keywords, depth in [({}, 16), (ready, 16), ({"prefetch": 3}, 3)]:
        assert make("trainer", arguments, **keywords).train_loader.options.depth == depth


def test_generating_from_packed_rows_is_refused(data, tmp_path):
    packing = type("Packing", (vlmpack.PackingMixin, transformers.Seq2SeqTrainer), {})
    args = transformers.Seq2SeqTrainingArguments(tmp_path, predict_with_generate=True, use_cpu=True)
    make = partial(packing, tiny.model(), args, eval_dataset=data, max_tokens=MAX_TOKENS)
    assert make().evaluate()["eval_loss"] > 0
    for attempt in (partial(make().predict, data), partial(make, compute_metrics=dict)):
        with pytest.raises(vlmpack.SettingsError, match="predict_with_generate"):
            attempt()


@both
def test_evaluating_on_samples_that_are_trained_on_is_refused(kind, make, data):
    train, val = data.split(0.25)
    in_another_file = vlmpack.load(tiny.records(12, images=(0, 0, 1))[:2], tiny.processor())
    for held_out in (val, {"a": in_another_file}, vlmpack.Loader(val, MAX_TOKENS)):
        with pytest.raises(vlmpack.DataError, match="allow_overlap=True"):
            make(kind, eval_dataset=held_out)
    make(kind, eval_dataset=val, allow_overlap=True)
    make(kind, train_dataset=train, eval_dataset=val)


@both
def test_without_max_tokens_the_batch_size_counts_samples(kind, train, data):
    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    arguments |= {"max_length": 1024} if kind == "sft" else {}
    run = train(kind, arguments, max_tokens=None)
    assert [len(ids_of([run], step=step)) for step in range(4)] == [4, 4, 4, 0]
    assert (len(run.rates), ids_of([run])) == (3, list(data.ids))
    check_gradients(run.gradients, tiny.model(), data, ids_of([run], step=0))


def test_with_max_tokens_the_start_line_gives_the_samples_in_a_step(train, capsys):
    run = train("trainer", {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2})
    assert len(ids_of([run], step=0)) == 12
    assert "vlmpack: about 12 samples a step" in capsys.readouterr().out


@pytest.mark.parametrize("accumulation", [1, 7])
def test_samples_per_step_is_met_in_as_many_passes_as_it_takes(accumulation, train, data):
    run = train("trainer", {"gradient_accumulation_steps": accumulation}, samples_per_step=5)
    assert [len(ids_of([run], step=step)) for step in range(4)] == [5, 5, 2, 0]
    assert len(run.batches) > len(run.rates) == 3
    check_gradients(run.gradients, tiny.model(), data, ids_of([run], step=0))


def test_sft_takes_trls_own_data_in_any_version(tmp_path):
    recipes.compare("SFT", "idefics3", tmp_path, recipes.with_images("completion"))
