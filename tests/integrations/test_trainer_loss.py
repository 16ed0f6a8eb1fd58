"""The loss and the evaluation of vlmpack.Trainer and vlmpack.SFTTrainer, in one process."""

from importlib.metadata import version

import pytest
import torch
import transformers
import trl
from packaging.version import Version
from support import data as tiny, kits, tiny as families
from support.training import (
    ONE_STEP,
    both,
    check_eval_loss,
    check_gradients,
    ids_of,
    loss_alone,
    loss_of_predictions,
)

import vlmpack


@both
@pytest.mark.parametrize("family", ["text", "qwen2.5-vl", "gemma3"])
def test_gradients_are_exact_whether_or_not_a_model_takes_a_token_count(kind, family, train):
    processor, model = families.build(family)
    data = vlmpack.load(tiny.records(12, images=(0,) if family == "text" else (0, 1)), processor)
    run = train(kind, ONE_STEP, model=model, train_dataset=data, processing_class=processor)
    check_gradients(run.gradients, families.build(family)[1], data, ids_of([run]))


@both
@pytest.mark.parametrize("options", [{"uint8": True}, {"padding": "none"}], ids=str)
def test_loader_options_leave_gradients_exact(kind, options, train, data):
    run = train(kind, {"max_steps": 1, "per_device_train_batch_size": 3}, **options)
    check_gradients(run.gradients, tiny.model(), data, ids_of([run]))


@both
def test_the_logged_loss_is_the_mean_over_the_steps_label_tokens(kind, train, data):
    run = train(kind, ONE_STEP | {"logging_steps": 1})
    expected = loss_alone(tiny.model(), data, ids_of([run])).item()
    assert run.history[0]["loss"] == pytest.approx(expected, rel=1e-5)


def with_logits(kind):
    """TRL 1.14 has logits only with this loss, which is not its default."""
    is_older = Version(trl.__version__) < Version("1.20")
    return {"loss_type": "nll"} if kind == "sft" and is_older else {}


@both
def test_label_smoothing_predicts_the_next_token(kind, train, data):
    run = train(kind, ONE_STEP | with_logits(kind) | {"label_smoothing_factor": 0.2})
    check_gradients(run.gradients, tiny.model(), data, ids_of([run]), label_smoothing=0.2)


@both
def test_a_loss_function_that_divides_by_its_count_is_exact(kind, train, data):
    def loss_of(outputs, labels, num_items_in_batch):
        logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        total = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        return total / num_items_in_batch

    run = train(kind, ONE_STEP | with_logits(kind), compute_loss_func=loss_of, eval_dataset=data)
    check_gradients(run.gradients, tiny.model(), data, ids_of([run]))
    check_eval_loss(run, tiny.model(), data)


def mean_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    return model(**inputs).loss


@pytest.mark.parametrize("side", ["above", "below"])
def test_a_subclass_that_returns_the_batch_mean_is_exact_on_either_side(side, train, data):
    own = type("Own", (transformers.Trainer,), {"compute_loss": mean_loss})
    classes = {
        "above": type("Above", (vlmpack.Trainer,), {"compute_loss": mean_loss}),
        "below": type("Below", (vlmpack.PackingMixin, own), {}),
    }
    run = train("trainer", ONE_STEP, trainer_class=classes[side])
    check_gradients(run.gradients, tiny.model(), data, ids_of([run]))


@both
def test_the_model_gets_no_mask_and_no_cache_even_if_the_arguments_ask(kind, train, data):
    model, calls = tiny.model(), []
    model.register_forward_pre_hook(lambda _, __, given: calls.append(given), with_kwargs=True)
    run = train(kind, {"max_steps": 1, "use_cache": True}, model=model, eval_dataset=data)
    assert len(calls) == len(run.batches)
    assert all(call["use_cache"] is False and "attention_mask" not in call for call in calls)


@both
def test_an_unreadable_sample_is_left_out_of_the_steps_mean(kind, train, tmp_path):
    data = vlmpack.load(tiny.write_llava(tmp_path, 6), tiny.processor())
    (tmp_path / "4.jpg").write_bytes(b"no longer an image")
    run = train(kind, {"gradient_accumulation_steps": 3}, train_dataset=data, on_error="skip")
    assert (ids_of([run]), len(run.rates)) == ([0, 1, 2, 3, 5], 1)
    check_gradients(run.gradients, tiny.model(), data, [0, 1, 2, 3, 5])
    with pytest.raises(vlmpack.BadRecordError, match=r"4\.jpg"):
        train(kind, train_dataset=data)


@both
def test_named_eval_sets_each_get_their_exact_loss(kind, make, data, mixture):
    sets = {"few": data.select([0, 1]), "mixed": mixture}
    trainer = make(
        kind,
        {"per_device_eval_batch_size": 3},
        eval_dataset=sets,
        allow_overlap=True,
        max_tokens=400,
    )
    metrics = trainer.evaluate()
    for name, held_out in sets.items():
        expected = loss_alone(tiny.model(), held_out, held_out.ids).item()
        assert metrics[f"eval_{name}_loss"] == pytest.approx(expected, rel=2e-6)


def test_evaluation_is_not_augmented(make, data):
    trainer = make(transform=lambda image, _: image.point(lambda value: 255 - value))
    expected = loss_alone(tiny.model(), data, data.ids).item()
    assert trainer.predict(data).metrics["test_loss"] == pytest.approx(expected, rel=2e-6)


@pytest.mark.parametrize("by_batch", [False, True])
def test_compute_metrics_gets_every_label_once(by_batch, make, data):
    counts = []

    def count(prediction, compute_result=True):
        counts.append(int((prediction.label_ids != -100).sum()))
        return {"labels": sum(counts)} if compute_result else {}

    trainer = make("trainer", {"batch_eval_metrics": by_batch}, compute_metrics=count)
    assert trainer.evaluate(data)["eval_labels"] == data.index.label_tokens.sum()


def test_sft_metrics_weigh_tokens_alike_and_count_no_padding(train, data):
    arguments = {"learning_rate": 0.0, "include_num_input_tokens_seen": "non_padding"}
    last = train("sft", arguments, eval_dataset=data).history[-1]
    model, entropies = tiny.model(), []
    for sample in map(data.sample, data.ids):
        logits = model(**sample).logits[0, :-1][sample["labels"][0, 1:] != -100]
        entropies.append(torch.distributions.Categorical(logits=logits).entropy())
    if not version("trl").startswith("0."):  # which takes the entropy of the prompts too
        assert last["eval_entropy"] == pytest.approx(torch.cat(entropies).mean().item(), rel=1e-6)
    assert last["eval_num_tokens"] == last["num_input_tokens_seen"] == data.index.tokens.sum()


@pytest.mark.parametrize("family", ["idefics3", "llava", "internvl", "qwen2.5-vl", "gemma3"])
def test_predictions_are_the_logits_alone(family, make):
    data, model = kits.data(family), kits.model(family)
    trainer = make(model=model, train_dataset=data, processing_class=None, max_tokens=200)
    logits, labels, _ = trainer.predict(data)
    expected = loss_alone(model, data, data.ids).item()
    assert loss_of_predictions(logits, labels) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("family", ["qwen2-vl", "llava"])
def test_two_ranks_gather_the_logits_of_all_samples(family, two_ranks):
    expected = loss_alone(kits.model(family), kits.data(family), kits.data(family).ids).item()
    for logits, labels in two_ranks[family, "predictions"]:
        assert loss_of_predictions(logits, labels) == pytest.approx(expected, rel=1e-5)


def test_sft_counts_each_token_once_under_grid_positions(train):
    data, model = kits.data("qwen2-vl"), kits.model("qwen2-vl")
    run = train("sft", model=model, train_dataset=data, processing_class=None)
    assert run.history[-1]["num_tokens"] == data.index.tokens.sum()


@pytest.mark.filterwarnings("ignore:.*return_outputs:FutureWarning")
def test_sft_gives_each_eval_set_its_own_metrics(make, data):
    sets = {"a": data.select([0, 1]), "b": data.select([2, 3, 4])}
    trainer = make("sft", with_logits("sft"), eval_dataset=sets, allow_overlap=True)
    assert "test_entropy" in trainer.predict(data).metrics
    together = trainer.evaluate()
    assert together["eval_a_entropy"] != together["eval_b_entropy"]
    for name, held_out in sets.items():
        alone = trainer.evaluate(held_out)
        for metric in ("entropy", "mean_token_accuracy"):
            assert together[f"eval_{name}_{metric}"] == alone[f"eval_{metric}"]


@pytest.mark.parametrize("strategy", ["optimal", "by-length"])
def test_neftune_s_noise_is_that_of_the_samples_unpacked(strategy, train, data):
    texts = data.select([i for i in data.ids if not data.index.images[i]][:4])
    model, seen = tiny.model(), []
    model.model.text_model.register_forward_pre_hook(
        lambda _, __, given: seen.append(given["inputs_embeds"].detach()), with_kwargs=True
    )
    torch.nn.init.zeros_(model.get_input_embeddings().weight)
    options = {"train_dataset": texts, "max_tokens": 2000, "strategy": strategy}
    train("trainer", {"neftune_noise_alpha": 5.0}, model=model, **options)
    (noise,), longest = seen, data.index.tokens[texts.ids.array].max()
    assert noise.max().item() == pytest.approx(5 / (longest * noise.shape[2]) ** 0.5, rel=0.01)


def test_sft_on_a_mixture_runs_the_model_once_a_batch(make, mixture):
    arguments = {"logging_steps": 1, "max_steps": 2} | with_logits("sft")
    trainer, runs = make("sft", arguments, train_dataset=mixture, max_tokens=400), []
    trainer.model.model.register_forward_hook(lambda *_: runs.append(1))
    trainer.train()
    assert len(runs) == 2
    assert any(name.startswith("loss/") for name in trainer.state.log_history[0])
