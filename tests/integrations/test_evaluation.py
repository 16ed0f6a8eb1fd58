"""Losses by sample and source, and answers by generation: alone and in the trainers."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import agents, data as tiny, kits, tiny as families

import vlmpack
from vlmpack.data.reading import read_item


@pytest.fixture(scope="module")
def mixture():
    return vlmpack.mix({"a": tiny.dataset(9), "b": tiny.dataset(4, images=(0,))})


def alone(model, data):
    with torch.no_grad():
        return {i: model(**data.sample(i)).loss.item() for i in data.ids}


def mean_of(losses, data, source):
    ids = [i for i in losses if data.source_of(i) == source]
    return np.average([losses[i] for i in ids], weights=data.index.label_tokens[ids])


def trainer_for(folder, data, arguments=(), **keywords):
    usual = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    usual |= {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 2, "max_steps": 1}
    args = transformers.TrainingArguments(folder, **usual | dict(arguments))
    return vlmpack.Trainer(tiny.model(), args, None, data, data, max_tokens=400, **keywords)


def test_losses_by_source_and_from_the_highest(mixture):
    model = vlmpack.use_packed_attention(tiny.model())
    expected = alone(model, mixture)
    loader = vlmpack.Loader(mixture, 400, share_prefix=True, logits="labels")
    found = vlmpack.eval_losses(model, loader)
    assert {each.id: each.loss for each in found} == pytest.approx(expected, rel=1e-4)
    assert found.by_source() == pytest.approx({s: mean_of(expected, mixture, s) for s in "ab"})
    assert [each.loss for each in found.highest(3)] == pytest.approx(
        sorted(expected.values())[:-4:-1]
    )


def test_a_trainer_logs_each_sources_loss_and_sizes_its_step(mixture, tmp_path):
    arguments = {"logging_steps": 1, "learning_rate": 0.0}
    trainer = trainer_for(tmp_path, mixture, arguments, samples_per_step=13)
    expected = alone(trainer.model, mixture)
    trainer.train()
    logged = trainer.state.log_history[0] | trainer.evaluate()
    for source in "ab":
        wanted = pytest.approx(mean_of(expected, mixture, source), rel=1e-4)
        assert (logged[f"loss/{source}"], logged[f"eval_loss/{source}"]) == (wanted, wanted)


@pytest.mark.parametrize("share_prefix", [False, True])
def test_compute_metrics_can_have_samples(mixture, tmp_path, share_prefix):
    given = []
    options = {"compute_metrics": lambda found: given.append(found) or {}}
    trainer = trainer_for(
        tmp_path, mixture, metrics_by_sample=True, share_prefix=share_prefix, **options
    )
    output = trainer.predict(mixture)
    assert np.array_equal(output.label_ids, given[0].label_ids)
    for sample_id, logits, labels in zip(mixture.ids, *given[0], strict=True):
        batch = mixture.sample(sample_id)
        length = batch["input_ids"].shape[1]
        assert labels.tolist() == batch["labels"][0].tolist() + [-100] * (len(labels) - length)
        expected = trainer.model(**batch).logits[0].detach()
        np.testing.assert_allclose(logits[:length], expected, atol=1e-4)


def prompt_alone(data, sample_id):
    """As a user would make it with the processor."""
    images = map(Image.fromarray, read_item(data.index, sample_id).images)
    messages = [
        {
            "role": turn.role,
            "content": [
                {"type": "text", "text": p}
                if isinstance(p, str)
                else {"type": "image", "image": next(images)}
                for p in turn.parts
            ],
        }
        for turn in data.conversation(sample_id).turns[:-1]
    ]
    how = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return data.processor.apply_chat_template(messages, add_generation_prompt=True, **how)


_GENERATING = (
    "idefics3",
    "qwen2.5-vl",
    "qwen3.5",
    "llava-onevision",
    "gemma3",
    "gemma4",
    "lfm2-vl",
)


@pytest.mark.parametrize("name", [*(n for n in _GENERATING if n in families.FAMILIES), "mllama"])
def test_padded_prompts_give_the_answers_that_each_gives_alone(name):
    data, model = kits.data(name), kits.model(name)
    if name != "mllama":
        vlmpack.use_packed_attention(model)
    tokenizer = data.family.tokenizer
    marks = {"suppress_tokens": sorted(tokenizer.added_tokens_decoder), "max_new_tokens": 4}
    answers = vlmpack.generate(model, vlmpack.PromptLoader(data, 4), **marks)
    assert [answer.id for answer in answers] == list(data.ids)
    for answer in answers:
        inputs = prompt_alone(data, answer.id)
        written = kits.model(name).generate(**inputs, do_sample=False, **marks)[0, -4:]
        assert answer.text == tokenizer.decode(written, clean_up_tokenization_spaces=False).strip()
        assert answer.reference == data.conversation(answer.id).turns[-1].text


@pytest.mark.parametrize("world_size", [1, 3, 20])
def test_ranks_share_the_prompts_in_equal_numbers_of_batches(mixture, world_size):
    ranks = [
        list(vlmpack.PromptLoader(mixture, 2, rank=rank, world_size=world_size))
        for rank in range(world_size)
    ]
    assert len(set(map(len, ranks))) == 1
    ids = [i for batches in ranks for batch in batches for row in batch.sample_ids for i in row]
    assert sorted(ids) == list(mixture.ids)


def test_a_trainer_scores_generated_answers(mixture, tmp_path):
    expected = vlmpack.generate(tiny.model(), mixture, max_new_tokens=2)
    trainer = trainer_for(
        tmp_path,
        mixture,
        generation_metric=lambda answers: {"same": float(answers == expected)},
        generation_kwargs={"max_new_tokens": 2, "batch_size": 3},
    )
    assert trainer.evaluate()["eval_same"] == 1


def test_two_ranks_each_get_every_samples_result_once(two_ranks):
    data, model = tiny.dataset(5), tiny.model()
    answers, losses = vlmpack.generate(model, data, max_new_tokens=2), alone(model, data)
    assert two_ranks["answers"] == [answers, answers]
    for found in two_ranks["losses"]:
        assert [each.loss for each in found] == pytest.approx(list(losses.values()), rel=1e-4)
    for _, labels, metrics in two_ranks["by sample"]:
        assert metrics["test_ids"] == 0b11111
        assert (labels != -100).sum(1).tolist() == data.index.label_tokens.tolist()


def test_a_generation_config_is_followed(mixture):
    config = transformers.GenerationConfig(max_new_tokens=2)
    expected = vlmpack.generate(tiny.model(), mixture, max_new_tokens=2)
    assert vlmpack.generate(tiny.model(), mixture, generation_config=config) == expected


def test_generation_skips_an_unreadable_image_only_on_request(tmp_path):
    (tmp_path / "cut.png").write_bytes(tiny.image_bytes(0)[:200])
    records = [tiny.llava_record("<image>What?", image="cut.png"), tiny.llava_record("What?")]
    data = vlmpack.load(tiny.write_jsonl(tmp_path / "a.jsonl", records), tiny.processor())
    with pytest.raises(vlmpack.BadRecordError, match='on_error="skip"'):
        list(vlmpack.PromptLoader(data))
    with pytest.warns(vlmpack.VlmpackWarning, match="No answer is generated for .*line 1"):
        batches = list(vlmpack.PromptLoader(data, 1, on_error="skip"))
    assert [batch.sample_ids for batch in batches] == [[[]], [[1]]]


def test_every_answer_counts_where_reasoning_is_kept(tmp_path):
    turns = []
    for question, answer in (("Left?", "Red."), ("Right?", "Blue.")):
        turns += [
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer, "reasoning_content": "Look."},
        ]
    tokenizer = agents.tokenizer("qwen3")
    data = vlmpack.load([{"messages": turns}], tokenizer, keep_reasoning=True)
    (prompts,) = vlmpack.PromptLoader(data)
    assert prompts.references == ["Blue."]

    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **shape)
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none")
    model = transformers.LlamaForCausalLM(config)
    trainer = vlmpack.Trainer(
        model, args, eval_dataset=data, max_tokens=400, metrics_by_sample=True
    )
    (labels,) = trainer.predict(data).label_ids
    assert (labels != -100).sum() == data.index.label_tokens[0]


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("name", ["qwen3_5_think", "deepseek_r1_distill", "gptoss", "glm4moe"])
def test_prompts_are_those_of_a_deployed_model_and_references_the_answer_alone(name, thinking):
    asked, how = [{"role": "user", "content": "Left?"}], {"enable_thinking": thinking}
    records = [
        {"messages": [*asked, {"role": "assistant", "content": text}], "chat_template_kwargs": how}
        for text in ["Red.", "<think>Look.</think>Red."][: 1 + thinking]
    ]
    tokenizer = agents.tokenizer(name)
    deployed = tokenizer.apply_chat_template(
        asked, add_generation_prompt=True, return_dict=True, **how
    )
    (prompts,) = vlmpack.PromptLoader(vlmpack.load(records, tokenizer))
    assert prompts["input_ids"].tolist() == [deployed["input_ids"]] * len(records)
    assert prompts.references == ["Red."] * len(records)


ASKED = {"role": "user", "content": "Left?"}


@pytest.mark.parametrize(
    "record",
    [
        {"id": 7, "question": "Left?"},
        {"question": "Left?", "answer": None},
        {"prompt": [ASKED]},
        {"messages": [ASKED]},
        {"messages": [ASKED, {"role": "assistant", "content": ""}]},
    ],
)
def test_prompts_with_no_answers_are_for_generation_alone(record):
    tokenizer = agents.tokenizer("qwen3_5_think")
    data = vlmpack.load([record] * 2, tokenizer)
    (prompts,) = vlmpack.PromptLoader(data)
    deployed = tokenizer.apply_chat_template([ASKED], add_generation_prompt=True, return_dict=True)
    assert prompts["input_ids"].tolist() == [deployed["input_ids"]] * 2
    assert prompts.references == ["", ""]
    answered = {"question": "Up?", "answer": "No."}
    with pytest.raises(vlmpack.SettingsError, match="no answers"):
        vlmpack.Loader(vlmpack.mix({"a": vlmpack.load([answered], tokenizer), "b": data}), 100)
    with pytest.raises(vlmpack.SettingsError, match="no answers"):
        vlmpack.stream([record], tokenizer, 100, prompts_only=True)
    assert vlmpack.load([record, answered], tokenizer, max_bad_fraction=1).ids == [1]


def test_a_question_with_no_answer_keeps_its_choices():
    data = vlmpack.load([{"question": "Left?", "choices": ["red", "blue"]}], tiny.processor())
    assert "B. blue" in data.conversation(0).turns[0].text


def test_metrics_by_sample_with_experts_that_are_balanced(make):
    data, model = kits.data("qwen3.5-moe").select([1, 3]), kits.model("qwen3.5-moe")
    model.config.text_config.output_router_logits = True
    trainer = make(model=model, train_dataset=data, processing_class=None, metrics_by_sample=True)
    logits, labels, _ = trainer.predict(data)
    assert logits.shape[:2] == labels.shape == (2, data.index.tokens[1])


@pytest.mark.parametrize("share_prefix", [False, True])
def test_a_sample_that_a_row_repeats_is_given_once(make, share_prefix):
    data = vlmpack.mix({"a": tiny.dataset(2), "b": tiny.dataset(3)}, repeats={"a": 3, "b": 1})
    loader = vlmpack.Loader(data, 4000, share_prefix=share_prefix)
    assert [len(row) for row in loader.batch_at(0, 0).sample_ids] == [9]
    labels = make(metrics_by_sample=True).predict(loader).label_ids
    assert (labels != -100).sum(1).tolist() == data.index.label_tokens.tolist()


def test_data_that_gives_no_prompts_is_refused_before_training(make):
    given = tiny.records(2), tiny.processor()
    for data in (vlmpack.stream(*given, 400), vlmpack.load(*given, train_on="all")):
        with pytest.raises(vlmpack.SettingsError, match=r"[Gg]eneration"):
            make(eval_dataset=data, generation_metric=dict)
