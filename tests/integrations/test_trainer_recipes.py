"""A TRL script with only its import changed takes TRL's steps, and makes TRL's updates."""

import re
from functools import partial
from pathlib import Path
from random import Random

import datasets
import peft
import pytest
import torch
import trl
from support import data as tiny, pairs, tiny as families
from support.processes import torchrun
from support.recipes import compare, outcome, texts, trainer_of, with_images
from support.training import OFFLINE, SAVING

import vlmpack

IS_FUSED = hasattr(trl.trainer.utils, "add_fused_lm_head")
# Before that, the libraries count first tokens as labels. test_trainer_arguments.py has one recipe.
pytestmark = pytest.mark.skipif(not pairs.HAS_TRAINER, reason="needs TRL 1")
needs_recent_trl = pytest.mark.skipif(not IS_FUSED, reason="older TRL differs in this")
LORA = {"target_modules": ["q_proj", "v_proj"], "r": 2, "init_lora_weights": False}
PROMPT_TUNING = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
# For models that take no num_items_in_batch, TRL weighs a step's batches alike, not its tokens.
IN_ONE_BATCH = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1}
# It marks the answers, as assistant_only_loss needs.
MARKED = (
    "{% for message in messages %}{{ message.role }}: {% set text %}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}{{ eos_token }}{% endset %}{% if message.role == 'assistant' %}"
    "{% generation %}{{ text }}{% endgeneration %}{% else %}{{ text }}{% endif %}{% endfor %}"
)


def is_packed(trainer):
    return any(len(row) > 1 for batch in trainer.train_loader for row in batch.sample_ids)


def shares(trainer):
    return any(batch.shares_prefix for batch in trainer.train_loader)


@pytest.fixture
def template(tmp_path):
    (tmp_path / "marked.jinja").write_text(MARKED)
    return {"chat_template_path": str(tmp_path / "marked.jinja"), "assistant_only_loss": True}


@pytest.mark.parametrize(
    ("form", "config"),
    [
        ("text", {"max_length": 9}),
        ("plain completion", {"loss_type": "dft"}),
        ("plain completion", {"completion_only_loss": False, "pad_to_multiple_of": 16}),
        ("messages", {}),
        ("completion", {"max_length": 1024}),
    ],
    ids=str,
)
def test_sft_on_text(form, config, tmp_path):
    trainer = compare("SFT", "text", tmp_path, texts(form), config, logged=["num_tokens"])
    assert is_packed(trainer)
    multiple = config.get("pad_to_multiple_of", 1)
    assert not any(batch["input_ids"].shape[1] % multiple for batch in trainer.train_loader)


def test_sft_with_a_formatting_function_and_an_adapter(tmp_path):
    given = {
        "formatting_func": lambda example: f"Q: {example['question']} A: {example['answer']}",
        "peft_config": peft.LoraConfig(**LORA),
    }
    compare("SFT", "text", tmp_path, texts("columns"), **given)


def test_sft_on_the_answers_alone_with_another_template(template, tmp_path):
    assert is_packed(compare("SFT", "text", tmp_path, texts("messages"), template))


@needs_recent_trl
@pytest.mark.parametrize("strategy", ["bfd", "wrapped"])
def test_sft_with_trls_packing_has_trls_rows(strategy, tmp_path):
    config = {"packing": True, "packing_strategy": strategy, "max_length": 48}
    compare("SFT", "text", tmp_path, texts("text", 30), config)


@pytest.mark.parametrize("family", ["idefics3", "qwen2.5-vl", "gemma3"])
@pytest.mark.parametrize("form", ["messages", "completion"])
def test_sft_on_images(family, form, tmp_path):
    config = {"eval_strategy": "epoch", "per_device_eval_batch_size": 4}
    config |= IN_ONE_BATCH if family == "qwen2.5-vl" else {}
    held_out = with_images(form, 4, first=15)
    trainer = compare("SFT", family, tmp_path, with_images(form), config, eval_dataset=held_out)
    assert is_packed(trainer)
    assert not trainer._examples._reader.runs_processor


@needs_recent_trl
@pytest.mark.parametrize("form", ["messages", "completion"])
def test_an_image_is_shared_even_where_its_tokens_have_loss(form, tmp_path):
    config = {"per_device_train_batch_size": 14, "gradient_accumulation_steps": 1}
    logged = ["entropy", "mean_token_accuracy", "num_tokens"]
    assert shares(compare("SFT", "idefics3", tmp_path, with_images(form), config, logged=logged))


@needs_recent_trl
def test_sft_on_images_and_the_answers_alone(template, tmp_path):
    trainer = compare("SFT", "idefics3", tmp_path, with_images("messages"), template)
    assert not trainer._examples._reader.runs_processor


def test_a_vision_model_on_text_alone(tmp_path):
    compare("SFT", "qwen2.5-vl", tmp_path, texts("text"), IN_ONE_BATCH)


def test_text_that_begins_with_an_image(tmp_path):
    images = with_images("messages", 6, most=1).select_columns("images")
    train = images.add_column("text", [f"<image> {word}" for word in tiny.WORDS[:6]])
    compare("SFT", "llava", tmp_path, train, {"remove_unused_columns": False})


def test_max_length_cuts_answers_and_stops_at_an_image(tmp_path):
    train = with_images("completion", most=1)
    longest = trainer_of(vlmpack, "SFT", "llava", tmp_path, train).train_loader.data.index.tokens
    compare("SFT", "llava", tmp_path, train, {"max_length": int(longest.max()) - 5})
    with pytest.raises(vlmpack.DataError, match="Set max_length=None"):
        trainer_of(vlmpack, "SFT", "llava", tmp_path, train, {"max_length": 8})


def test_a_processor_that_the_stand_in_does_not_follow_is_run_itself(tmp_path, monkeypatch):
    stand_in = "vlmpack.integrations.hf_trainer.trl_examples.with_image_tokens"
    monkeypatch.setattr(stand_in, lambda text, **_: text)
    trainer = compare("SFT", "idefics3", tmp_path, with_images("completion"))
    assert trainer._examples._reader.runs_processor


@pytest.mark.parametrize(
    ("form", "config"),
    [
        ("plain pair", {"max_length": 16}),
        ("implicit pair", {"loss_type": ["ipo", "discopop"], "loss_weights": [0.01, 1]}),
        ("pair", {"precompute_ref_log_probs": True}),
    ],
    ids=str,
)
def test_dpo_on_text(form, config, tmp_path):
    train = texts(form, 12)  # TRL gives the pairs of a short batch more weight
    trainer = compare("DPO", "text", tmp_path, train, config, logged=["rewards/margins"])
    assert is_packed(trainer)


@pytest.mark.parametrize("family", ["idefics3", "qwen2.5-vl"])
def test_dpo_on_images_with_an_adapter(family, tmp_path):
    config = {"eval_strategy": "epoch", "gradient_accumulation_steps": 1}
    given = {"peft_config": peft.LoraConfig(**LORA), "eval_dataset": with_images("pair", 4, 15)}
    logged = ["logps/chosen", "num_tokens", *["mean_token_accuracy", "logits/rejected"] * IS_FUSED]
    train = with_images("pair")
    assert shares(compare("DPO", family, tmp_path, train, config, logged=logged, **given))


def test_an_iterable_dataset_gives_trls_steps_and_resumes(tmp_path):
    def streamed(*given):
        return with_images("completion", *given).to_iterable_dataset()

    config = SAVING | {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 4}
    config |= {"train_sampling_strategy": "random", "per_device_eval_batch_size": 4}
    script = ("SFT", "idefics3", tmp_path, streamed(12), config)
    whole = compare(*script, eval_dataset=streamed(4, 15)).model.state_dict()
    for step in (1, 2):  # within an epoch, and at its end
        again = trainer_of(vlmpack, *script, eval_dataset=streamed(4, 15))
        again.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{step}"))
        torch.testing.assert_close(again.model.state_dict(), whole, rtol=0, atol=0)


def test_shuffled_steps_have_trls_size_and_need_no_more_than_its_largest_batch(tmp_path, capsys):
    train, steps, batches = with_images("completion", 38), {}, []
    config = {"train_sampling_strategy": "random", "per_device_train_batch_size": 4}

    def note(batch, _):
        steps.setdefault(batch.step, []).extend(tiny.ids_in([batch]))
        batches.append(batch)

    trainer = trainer_of(vlmpack, "SFT", "idefics3", tmp_path, train, config, on_batch=note)
    forecast = vlmpack.forecast(trainer.train_loader, trainer.model, batch_size=4)
    trainer.train()
    assert list(map(len, steps.values())) == [8, 8, 8, 8, 6]
    assert sorted(tiny.ids_in(batches)) == list(range(38))
    collate = trainer_of(trl, "SFT", "idefics3", tmp_path, train, config).data_collator
    by_length = sorted(range(38), key=lambda at: collate([train[at]])["input_ids"].numel())
    largest = collate([train[at] for at in by_length[-4:]])
    for name in ("input_ids", "pixel_values"):
        assert max(batch[name].numel() for batch in batches) <= largest[name].numel()
    assert batches[0]["pixel_values"].dtype == torch.uint8
    (line,) = re.findall("^vlmpack: .*", capsys.readouterr().out, re.MULTILINE)
    assert re.search(r"8 samples a step.*packing, shared prefixes.*\d\.\d times", line)
    theirs, ours = forecast.now[0], forecast.then[-1]
    gains = [theirs.language_model / ours.language_model, theirs.tower / ours.tower]
    assert list(map(float, re.findall(r"([\d.]+) times", line))) == pytest.approx(gains, abs=0.1)


def test_dropping_the_last_batch_gives_trls_number_of_steps(tmp_path):
    script = ("SFT", "text", tmp_path, texts("text"), {"dataloader_drop_last": True})
    ours, theirs = (trainer_of(each, *script).train().global_step for each in (vlmpack, trl))
    assert ours == theirs == 2


def test_a_vision_model_with_its_tokenizer_alone(tmp_path):
    tokenizer = families.build("qwen2.5-vl")[0].tokenizer
    compare("SFT", "qwen2.5-vl", tmp_path, texts("text"), IN_ONE_BATCH, processing_class=tokenizer)


def test_metrics_get_a_row_for_each_example(tmp_path):
    def count(found):
        return {"rows": len(found.label_ids), "last": int((found.label_ids[-1] != -100).sum())}

    given = {"eval_dataset": with_images("messages", 4, first=15), "compute_metrics": count}
    config = {"eval_strategy": "epoch", "per_device_eval_batch_size": 4, "loss_type": "nll"}
    script = ("SFT", "idefics3", tmp_path, with_images("messages", 3), config)
    ours, theirs = (trainer_of(each, *script, **given).evaluate() for each in (vlmpack, trl))
    assert ours["eval_rows"] == theirs["eval_rows"] == 4
    assert ours["eval_last"] == theirs["eval_last"] - 1  # nothing predicts a first token


def test_evaluating_a_set_that_comes_later(tmp_path):
    script = ("SFT", "text", tmp_path, texts("text"), {"per_device_eval_batch_size": 4})
    later = texts("text", 4, first=20)
    ours, theirs = (trainer_of(each, *script).evaluate(later) for each in (vlmpack, trl))
    assert ours["eval_loss"] == pytest.approx(theirs["eval_loss"], rel=1e-5)


def test_a_model_that_cannot_be_packed_is_served_unpacked(tmp_path, capsys):
    trainer = compare("SFT", "mllama", tmp_path, with_images("messages", 6, most=1), IN_ONE_BATCH)
    assert not is_packed(trainer)
    assert "in unpacked batches" in capsys.readouterr().out


def own_loss(base):
    class BySample(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(**inputs).logits[:, :-1].transpose(1, 2)
            losses = torch.nn.functional.cross_entropy(
                logits, inputs["labels"][:, 1:], reduction="none"
            )
            return (losses.sum(1) / inputs["attention_mask"].sum(1)).mean()

    return BySample


@pytest.mark.parametrize(
    ("kind", "family", "train", "config", "given"),
    [
        ("SFT", "text", partial(texts, "text"), {"loss_type": "nll"}, {"subclass": own_loss}),
        ("DPO", "text", partial(texts, "pair"), {"loss_type": ["aot"]}, {}),
        pytest.param(
            *("DPO", "text", partial(texts, "pair"), {}, {"peft_config": PROMPT_TUNING}),
            marks=needs_recent_trl,
        ),
    ],
)
def test_what_depends_on_trls_batches_keeps_them(
    kind, family, train, config, given, tmp_path, capsys
):
    compare(kind, family, tmp_path, train(), config, **given)
    assert "vlmpack: training on TRL's own batches" in capsys.readouterr().out


def test_what_cannot_be_honoured_stops_with_the_way_out(tmp_path):
    make = partial(trainer_of, vlmpack, "SFT", "text", tmp_path)
    with pytest.raises(vlmpack.SettingsError, match=r"data_collator.*from trl import"):
        make(texts("text"), data_collator=lambda examples: examples)
    with pytest.raises(vlmpack.DataError, match=r"2 of the 3 .*allow_overlap=True"):
        make(texts("text"), eval_dataset=texts("text", 3, first=12))
    random = Random(0)
    noisy = datasets.Dataset.from_dict({"number": [1, 2]}).with_transform(
        lambda found: {"input_ids": [random.sample(range(9, 99), 5) for _ in found["number"]]}
    )
    unprepared = {"dataset_kwargs": {"skip_prepare_dataset": True}, "remove_unused_columns": False}
    with pytest.raises(vlmpack.SettingsError, match="other text each time"):
        make(noisy, unprepared)


def test_a_shuffled_run_resumes_exactly(tmp_path):
    config = SAVING | {"train_sampling_strategy": "random", "num_train_epochs": 2}
    script = ("SFT", "idefics3", tmp_path, with_images("messages"), config)
    whole = outcome(trainer_of(vlmpack, *script))
    for step in (2, 3):
        rest = outcome(trainer_of(vlmpack, *script), str(tmp_path / f"checkpoint-{step}"))
        torch.testing.assert_close(rest[1], whole[1], rtol=0, atol=0)
    config |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    rest = outcome(trainer_of(vlmpack, *script), str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(rest[1], whole[1], rtol=0, atol=1e-7)


@needs_recent_trl
def test_two_processes_make_trls_updates_and_resume(tmp_path):
    folders = [families.folder(name) for name in ("text", "idefics3")]
    job = Path(__file__).with_name("job_recipes.py")
    done = torchrun(2, job, tmp_path, *folders, **OFFLINE)
    assert done.stdout.count("is as in TRL") == 2 * 5


def test_a_run_that_began_without_sharing_resumes_without_it(tmp_path):
    script = ("SFT", "idefics3", tmp_path, with_images("completion"), SAVING)
    whole = outcome(trainer_of(vlmpack, *script, share_prefix=False))
    trainer = trainer_of(vlmpack, *script)
    rest = outcome(trainer, str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(rest[1], whole[1], rtol=0, atol=0)
    assert not shares(trainer)
