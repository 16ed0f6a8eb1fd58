"""The trainers choose per-sample attention and few logits, and follow shared prefixes."""

from types import MethodType

import pytest
from peft import LoraConfig, get_peft_model
from support import data as tiny, kits, sharing
from support.tiny_parts import text_config
from support.training import ONE_STEP, both, check_eval_loss, check_gradients, ids_of
from transformers import LlamaConfig, LlamaForCausalLM

import vlmpack
from vlmpack.models.attention.packed import find_decoder


def attention_of(trainer):
    return find_decoder(trainer.model).config._attn_implementation


@both
@pytest.mark.parametrize("name", ["idefics3", "qwen2.5-vl", "gemma3"])
def test_shared_prefixes_give_exact_gradients_and_evaluation(kind, name, train):
    data, shared = sharing.dataset(name), []
    run = train(
        kind,
        ONE_STEP | {"per_device_train_batch_size": 2},
        model=kits.model(name),
        train_dataset=data,
        eval_dataset=data,
        processing_class=kits.processor(name),
        max_tokens=600,
        share_prefix=True,
        logits="labels",
        transform=lambda image, _: shared.append(1) or image,
    )
    assert ids_of([run]) == list(data.ids)
    assert len(shared) < 13  # the images that the samples name
    check_gradients(run.gradients, kits.model(name), data, data.ids)
    check_eval_loss(run, kits.model(name), data)


@both
def test_a_row_length_leaves_sharing_on(kind, make):
    how = {"train_dataset": sharing.dataset("idefics3"), "max_tokens": 600}
    how |= {"model": kits.model("idefics3"), "processing_class": kits.processor("idefics3")}
    assert any(batch.shares_prefix for batch in make(kind, **how).train_loader)
    apart = make(kind, **how, share_prefix=False).train_loader
    assert not any(batch.shares_prefix for batch in apart)


@both
def test_per_sample_attention_is_the_default_and_flash_attention_stays_but_for_trees(kind, make):
    assert attention_of(make(kind)) == "vlmpack_sdpa"
    assert attention_of(make(kind, packed_attention=False)) == "sdpa"
    model = tiny.model()
    find_decoder(model).config._attn_implementation_internal = "flash_attention_2"
    assert attention_of(make(kind, model=model)) == "flash_attention_2"
    assert attention_of(make(kind, model=model, share_prefix=True)) == "vlmpack_sdpa"


def test_the_output_layer_runs_on_labels_alone_unless_something_reads_logits(make, data):
    def widths(model=None, *, run=lambda trainer: trainer.train(), **keywords):
        model, seen = model or tiny.model(), []
        head = model.get_output_embeddings()
        head.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[1]))
        run(make("trainer", {"max_steps": 1}, model=model, **keywords))
        return seen[0]

    class Own(vlmpack.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    whole = widths(logits="all")
    adapted = get_peft_model(tiny.model(), LoraConfig(target_modules=["q_proj"]))
    assert widths() == widths(adapted) < whole
    assert widths(trainer_class=Own) == whole
    patched = tiny.model()  # as Liger does, which takes logits_to_keep and ignores it
    patched.forward = MethodType(
        lambda self, logits_to_keep=0, **given: type(self).forward(self, **given), patched
    )
    assert widths(patched) == whole
    assert widths(compute_loss_func=lambda outputs, *_, **__: outputs.logits.mean()) == whole
    assert widths(run=lambda trainer: trainer.predict(data)) == whole
    assert widths(run=lambda trainer: trainer.evaluate(data)) < whole


def test_long_samples_are_apart_under_longrope_where_only_the_model_tells_of_it(make):
    tokenizer = kits.processor("text")
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    sizes = text_config(tokenizer) | {"rope_parameters": rope, "max_position_embeddings": 100}
    made = [sharing.record([], ("What is it?", "red " * (3 + n % 4 * 40))) for n in range(12)]
    given = {"model": LlamaForCausalLM(LlamaConfig(**sizes)), "processing_class": tokenizer}
    data = vlmpack.load(made, tokenizer)
    loader = make(train_dataset=data, max_tokens=400, **given).train_loader
    lengths = [[n for row in batch.sample_lengths for n in row] for batch in loader]
    assert {len(batch) for batch in lengths if max(batch) > 100} == {1} != set(map(len, lengths))
    with pytest.raises(vlmpack.SettingsError, match="Make the loader with model=model"):
        make(train_dataset=vlmpack.Loader(data, 400), max_tokens=None, **given)
