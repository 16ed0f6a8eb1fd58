"""Loss weights and `loss_reduction`, against each sample run alone."""

import datasets
import pytest
import torch
import trl
from support import data as tiny, kits, weighted
from support.training import MAX_TOKENS, ONE_STEP, both, ids_of, run_example

import vlmpack

reductions = pytest.mark.parametrize("reduction", weighted.POWERS)


@reductions
@pytest.mark.parametrize(
    "options", [{}, {"logits": "labels", "batch_size": 2, "share_prefix": True}]
)
def test_ones_own_loop(reduction, options):
    model, ids = vlmpack.use_packed_attention(tiny.model()), []
    options = options | {"loss_reduction": reduction}
    loader = vlmpack.Loader(weighted.data(), MAX_TOKENS, grad_accum=2, **options)
    for batch in loader:
        if batch.step == 0:
            vlmpack.scale_loss(model(**batch), batch, 1).backward()
            ids += tiny.ids_in([batch])
    weighted.check_gradients({k: w.grad for k, w in model.named_parameters()}, ids, reduction)
    expected = weighted.loss_alone(model, range(10), reduction).item()
    assert vlmpack.eval_loss(model, loader) == pytest.approx(expected, rel=1e-5)


@both
@reductions
def test_the_trainers(kind, reduction, train):
    data = weighted.data()
    arguments = ONE_STEP | {"learning_rate": 0.0}
    run = train(kind, arguments, train_dataset=data, eval_dataset=data, loss_reduction=reduction)
    weighted.check_gradients(run.gradients, ids_of([run]), reduction)
    expected = weighted.loss_alone(tiny.model(), range(10), reduction).item()
    assert run.eval_loss == pytest.approx(expected, rel=1e-5)
    if kind == "sft":
        assert run.history[-1]["eval_num_tokens"] == data.index.tokens[ids_of([run])].sum()


@pytest.mark.parametrize("logits", ["all", "labels"])
def test_a_loss_that_ignores_the_weights_cannot_be_trained_on(logits):
    batch = next(iter(vlmpack.Loader(weighted.data(), 2000, logits=logits))).to("cpu")
    loss = tiny.model()(**batch).loss
    with pytest.raises(vlmpack.SettingsError, match="whole output"):
        vlmpack.scale_loss(loss, batch, 1)
    with pytest.raises(vlmpack.SettingsError, match="own loss is wrong"):
        loss.backward()


def test_a_compute_loss_of_ones_own_reads_the_batch(train):
    seen = []

    class Own(vlmpack.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            batch = self.batch
            seen.extend(
                zip(*batch.sample_ids, *batch.columns["weight"], *batch.sources, strict=True)
            )
            return vlmpack.mean_loss(model(**inputs), batch)

    given = {"train_dataset": weighted.data(), "keep_columns": ["weight"]}
    run = train("trainer", ONE_STEP, trainer_class=Own, **given)
    weighted.check_gradients(run.gradients, ids_of([run]))
    assert sorted(seen) == [(i, weighted.records()[i]["weight"], "list") for i in ids_of([run])]


def test_label_smoothing_is_refused_with_weights(train):
    with pytest.raises(vlmpack.SettingsError, match="plain cross-entropy"):
        train("trainer", {"label_smoothing_factor": 0.1}, train_dataset=weighted.data())


def test_a_sources_weight_multiplies_its_samples():
    plain, heavy = (
        vlmpack.load(weighted.records(), tiny.processor(), loss_weight=w) for w in (1, 2)
    )
    (batch,) = vlmpack.Loader(vlmpack.mix({"plain": plain, "heavy": heavy}), 8000)
    assert batch.total_weight == pytest.approx(
        3 * plain.index.label_weight.sum()
        + 3 * sum(plain.index.label_tokens[plain.index.label_weight == 0])
    )
    assert batch.total_weight == pytest.approx(batch.weights.sum().item())
    assert batch.sources == [["plain" if i < 10 else "heavy" for i in batch.sample_ids[0]]]


def test_the_experts_balancing_loss_is_kept():
    model = vlmpack.use_packed_attention(kits.model("qwen3.5-moe"))
    data = vlmpack.load(kits.records(), kits.processor("qwen3.5-moe"), loss_weight=2)
    (batch,) = vlmpack.Loader(data, 2000)
    outputs = model(**batch, output_router_logits=True)
    assert outputs.loss > model(**batch).loss
    torch.testing.assert_close(vlmpack.mean_loss(outputs, batch), outputs.loss)


@pytest.mark.parametrize(
    "options", [{"logits": "labels"}, {"padding": "none"}, {"share_prefix": True}]
)
def test_sample_losses_are_those_of_the_samples_alone(options):
    data = kits.data("idefics3")
    model = vlmpack.use_packed_attention(kits.model("idefics3"))
    batch = kits.batch("idefics3", 2, **options)
    loss, tokens = vlmpack.sample_losses(model(**batch), batch)
    alone = [data.sample(i) for i in tiny.ids_in([batch])]
    assert tokens.tolist() == [each.num_label_tokens for each in alone]
    torch.testing.assert_close(loss / tokens, torch.stack([model(**each).loss for each in alone]))


@pytest.mark.skipif(not hasattr(trl.SFTConfig, "router_aux_loss_coef"), reason="new in TRL")
def test_trl_balances_experts_alike_with_and_without_weights(make):
    def loss(weight):
        data = vlmpack.load(kits.records(), kits.processor("qwen3.5-moe"), loss_weight=weight)
        given = {"model": kits.model("qwen3.5-moe"), "processing_class": None}
        trainer = make("sft", {"router_aux_loss_coef": 0.5}, train_dataset=data, **given)
        return trainer.evaluate(data.select([1, 3]))["eval_loss"]

    assert loss(2) == pytest.approx(loss(1), rel=1e-5)


def test_a_compute_loss_func_is_refused_as_it_gets_no_weights(train):
    with pytest.raises(vlmpack.SettingsError, match="override compute_loss"):
        train(train_dataset=weighted.data(), compute_loss_func=lambda out, *_, **__: out[0].mean())


def test_a_subclass_can_change_the_inputs_of_a_weighted_step(make):
    class Own(vlmpack.Trainer):
        def compute_loss(self, model, inputs, **how):
            return super().compute_loss(model, inputs | {"output_hidden_states": True}, **how)

    trainer, seen = make(trainer_class=Own, **weighted.SQUARE), []
    trainer.model.register_forward_hook(lambda _, __, out: seen.append(out.hidden_states))
    trainer.evaluate(weighted.data().select([0]))
    assert seen[0] is not None


def test_an_example_trains_on_data_with_weights(tmp_path):
    for part in (tiny.model(), tiny.processor()):
        part.save_pretrained(tmp_path / "model")
    datasets.Dataset.from_list(weighted.records()).to_parquet(file := tmp_path / "data.parquet")
    flags = "--model", tmp_path / "model", "--out", tmp_path, "--eval-fraction", 0.3
    run = run_example("accelerate", file, *flags)
    # In transformers 5.6 a saved processor comes back with another resampling filter.
    weighted.check_gradients(run.gradients, ids_of([run], step=0), processor=tmp_path / "model")
