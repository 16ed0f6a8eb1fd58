"""`vlmpack.DPOTrainer` against TRL's own, on the same pairs."""

import peft
import pytest
import torch
from support import data as tiny, kits, pairs
from support.training import ids_of

import vlmpack
from vlmpack.integrations.hf_trainer.dpo_losses import LOSSES

pytestmark = pytest.mark.skipif(not pairs.HAS_TRAINER, reason="needs TRL 1")
LOGGED = ("loss", "rewards/chosen", "rewards/margins", "rewards/accuracies", "logps/rejected")


def check_equal(ours, theirs, logged=LOGGED):
    for name in logged:
        assert ours.history[0][name] == pytest.approx(theirs.history[0][name], rel=1e-4, abs=1e-5)
    largest = max(each.abs().max() for each in theirs.gradients.values())
    assert largest > 0
    torch.testing.assert_close(ours.gradients, theirs.gradients, rtol=1e-3, atol=1e-4 * largest)


def test_every_loss_and_its_gradients_equal_trls(tmp_path):
    """In one sum, with weights that differ so that two mistakes cannot cancel."""
    weights = [
        (1 + at) / (200 if kind in ("ipo", "sppo_hard") else 5) for at, kind in enumerate(LOSSES)
    ]
    settings = {"loss_type": list(LOSSES), "loss_weights": weights, "label_smoothing": 0.1}
    ours = pairs.run_dpo(tmp_path, pairs.data(4), options={"max_tokens": 800}, **settings)
    assert ids_of([ours]) == [0, 1, 2, 3]
    check_equal(ours, pairs.run_trl(tmp_path, pairs.records(4), **settings))


@pytest.mark.parametrize("share_prefix", [False, True])
def test_a_step_of_uneven_batches_is_the_mean_over_its_pairs(tmp_path, share_prefix):
    settings = {"loss_type": ["sigmoid", "sft"]}
    more = {"options": {"share_prefix": share_prefix}, "gradient_accumulation_steps": 8}
    ours = pairs.run_dpo(tmp_path, pairs.data(7), **settings, **more)
    assert ids_of([ours]) == list(range(7))
    assert len({len(batch.ids) for batch in ours.batches}) > 1
    check_equal(ours, pairs.run_trl(tmp_path, pairs.records(7), **settings))


def test_an_adapter_switched_off_is_the_reference(tmp_path):
    def adapted():
        lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return {"model": tiny.model(), "peft_config": lora}

    import trl

    given, made = adapted(), []
    ours = vlmpack.DPOTrainer(
        args=pairs.config(tmp_path),
        train_dataset=pairs.data(3),
        max_tokens=800,
        pixels="exact",
        **given,
    )
    theirs = trl.DPOTrainer(
        args=pairs.config(tmp_path, per_device_train_batch_size=3, max_length=None),
        train_dataset=pairs.table(pairs.records(3)),
        processing_class=tiny.processor(),
        **adapted(),
    )
    theirs.model.load_state_dict(ours.model.state_dict())
    for trainer in (ours, theirs):
        trainer.train()
        made.append(trainer.state.log_history[0])
    assert abs(made[0]["rewards/margins"]) > 1e-4
    for name in (*LOGGED, "grad_norm"):
        assert made[0][name] == pytest.approx(made[1][name], rel=1e-3, abs=1e-5)


def test_the_eval_loss_is_the_mean_over_all_pairs(tmp_path):
    data, args = pairs.data(7), pairs.config(tmp_path, per_device_eval_batch_size=1)
    trainer = vlmpack.DPOTrainer(
        tiny.model(),
        pairs.reference_model(),
        args,
        None,
        data,
        data,
        max_tokens=200,
        pixels="exact",
    )
    found, expected = trainer.evaluate(), pairs.run_trl(tmp_path, pairs.records(7)).history[0]
    for name in LOGGED:
        assert found[f"eval_{name}"] == pytest.approx(expected[name], rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"loss_type": ["aot"]}, "no loss_type 'aot'"), ({"ld_alpha": 0.5}, "support ld_alpha")],
)
def test_what_it_would_not_apply_is_refused(tmp_path, changes, message):
    with pytest.raises(vlmpack.SettingsError, match=message):
        pairs.run_dpo(tmp_path, pairs.data(2), **changes)


def test_each_kind_of_trainer_refuses_the_others_data(tmp_path, train):
    with pytest.raises(vlmpack.SettingsError, match="not a preference pair"):
        pairs.run_dpo(tmp_path, tiny.dataset(2), options={"max_tokens": 400})
    for kind in ("trainer", "sft"):
        with pytest.raises(vlmpack.SettingsError, match=r"Use vlmpack\.DPOTrainer"):
            train(kind, train_dataset=pairs.data(2))


@pytest.mark.parametrize("by_sample", [False, True])
def test_predictions_have_the_chosen_answers_labels(tmp_path, by_sample):
    data, models = pairs.data(3), (tiny.model(), tiny.model())
    options = {"train_dataset": data, "max_tokens": 200, "metrics_by_sample": by_sample}
    labels = vlmpack.DPOTrainer(*models, pairs.config(tmp_path), **options).predict(data).label_ids
    assert (labels != -100).sum() == data.index.label_tokens.sum()


def test_a_model_that_cannot_be_packed_is_not_told_to_do_what_it_did(tmp_path):
    data = vlmpack.load(pairs.records(2), kits.processor("mllama"))
    given = kits.model("mllama"), kits.model("mllama"), pairs.config(tmp_path)
    with pytest.raises(vlmpack.UnsupportedModelError, match="TRL's own DPOTrainer"):
        vlmpack.DPOTrainer(*given, train_dataset=data, max_tokens=400, strategy="by-length")
