"""Models that cannot be packed get the rest of vlmpack, in padded batches."""

import json
from itertools import islice

import numpy as np
import pytest
import torch
import transformers as tf
from hypothesis import given, settings, strategies as st
from support import chats, kits, tiny
from support.data import ids_in, records, write_llava
from support.training import check_gradients, loss_alone, run_trainer

import vlmpack
from vlmpack.compat import transformers_is_before
from vlmpack.models.tiny import seeded_model
from vlmpack.planning import Planner, PlanSettings, Sizes, summarize


@pytest.fixture(scope="module")
def data():
    return vlmpack.load(records(30), kits.processor("mllama"))


def loader_for(data, **settings):
    defaults = {"max_tokens": 700, "strategy": "by-length", "num_workers": 0}
    return vlmpack.Loader(data, **defaults | settings)


def test_the_refusal_to_pack_names_the_way_out(data):
    for packing in ({}, {"strategy": "pad", "padding": "none"}):
        with pytest.raises(vlmpack.UnsupportedModelError, match=r"cross-attention.*by-length"):
            vlmpack.Loader(data, 700, **packing)
    with pytest.raises(vlmpack.UnsupportedModelError, match="by-length"):
        chats.collate(data.family, [chats.items(data.family, chats.conversations())])


def test_a_batch_is_the_processors_own_padded_batch(data):
    family, processor = data.family, kits.processor("mllama")
    apart = chats.ask(chats.image(9, 30), "And ", chats.image(30, 9), "Why?")
    samples = [*chats.conversations(), apart]
    if transformers_is_before(5, 17):  # its processor refuses a mix of samples with and without
        samples = [sample for sample in samples if sample.images]
    texts = [family.encoder.rendering(sample) for sample in samples]
    images = [[ref.pil for ref in sample.images] for sample in samples]
    how = {"padding": True, "padding_side": "right", "add_special_tokens": False}
    expected = dict(processor(text=texts, images=images, return_tensors="pt", **how))
    with pytest.warns(vlmpack.VlmpackWarning, match="blank images"):
        batch = chats.collate(family, [[item] for item in chats.items(family, samples)])
    assert "position_ids" not in batch
    for each in (batch, expected):
        each["cross_attention_mask"] *= each["attention_mask"][..., None, None]
    torch.testing.assert_close({name: batch[name] for name in expected}, expected)


def test_llama_3_2_vision_gets_the_loss_and_gradients_of_each_sample_alone(data):
    model = kits.model("mllama").train()
    for batch in (batches := list(loader_for(data))):
        (model(**batch).loss * batch.num_label_tokens).backward()
    total = sum(batch.num_label_tokens for batch in batches)
    found = {name: w.grad / total for name, w in model.named_parameters() if w.grad is not None}
    assert len(batches) < len(data) / 3
    check_gradients(found, kits.model("mllama"), data, data.ids)
    result = vlmpack.verify(model, loader_for(data), batches=3)
    assert result, result


def test_the_trainer_takes_it(data, tmp_path):
    run = run_trainer(
        "trainer",
        kits.model("mllama"),
        tmp_path,
        arguments={"max_steps": 1, "gradient_accumulation_steps": 10},
        train_dataset=data,
        max_tokens=700,
        strategy="by-length",
    )
    ids = [i for batch in run.of("train") for i in batch.ids]
    check_gradients(run.gradients, kits.model("mllama"), data, ids)


@pytest.mark.parametrize("name", ["qwen2-vl", "gemma3"])
def test_a_processor_with_positions_or_types_that_no_family_follows_is_served(name):
    nearest = {"resample": 0}
    data = vlmpack.load(kits.records(), kits.processor(name), processor_kwargs=nearest)
    with pytest.raises(vlmpack.UnsupportedModelError, match=r"M-RoPE|token types"):
        vlmpack.Loader(data, 700)
    result = vlmpack.verify(kits.model(name), loader_for(data, strategy="pad", batch_size=6))
    assert result, result


def test_a_text_model_that_would_leak_is_served(tmp_path):
    tokenizer = kits.processor("text")
    config = tf.BloomConfig(vocab_size=len(tokenizer), hidden_size=16, n_layer=1, n_head=2)
    model = seeded_model(tf.BloomForCausalLM, config, gain=1.0).eval()
    for part in (tokenizer, config):
        part.save_pretrained(tmp_path)
    data = vlmpack.load(records(8, images=(0,)), tmp_path)
    (batch,) = loader_for(data, max_tokens=4000)
    torch.testing.assert_close(model(**batch).loss, loss_alone(model, data, data.ids))


@pytest.mark.parametrize("name", tiny.FAMILIES)
@torch.no_grad()
def test_padded_batches_have_a_mask_and_the_exact_loss_in_every_family(name):
    model, data = tiny.build(name, stock=True)[1], kits.data(name)
    for batch in loader_for(data, strategy="pad", batch_size=4, shuffle=False):
        lengths = [sum(row) or 1 for row in batch.sample_lengths]
        assert batch["attention_mask"].sum(1).tolist() == lengths
        torch.testing.assert_close(model(**batch).loss, loss_alone(model, data, ids_in([batch])))


@pytest.mark.parametrize("kind", ["load", "stream"])
def test_each_sample_comes_once_across_a_resume(kind, tmp_path):
    path, processor = write_llava(tmp_path, 40), kits.processor("mllama")

    def run(state, batches, world_size):
        found = []
        for rank in range(world_size):
            place = {"rank": rank, "world_size": world_size, "strategy": "by-length"}
            if kind == "stream":
                loader = vlmpack.stream(path, processor, 300, window=16, **place)
            else:
                loader = vlmpack.Loader(vlmpack.load(path, processor), 300, **place)
            if state:
                loader.load_state_dict(state)
            found.append(list(islice(loader, batches)))
        assert len(set(map(len, found))) == 1
        return [batch for own in found for batch in own], json.loads(
            json.dumps(loader.state_dict())
        )

    before, state = run(None, 2, 2)
    after, _ = run(state, None, 3 if kind == "load" else 2)
    assert sorted(ids_in(before + after)) == list(range(40))
    assert all(batch["input_ids"].numel() <= 300 for batch in before + after)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 300), st.integers(1, 5), st.sampled_from([None, 4]), st.sampled_from([0, 9]))
def test_batches_are_within_the_budgets_with_their_padding(count, world_size, max_images, dummy):
    generator = np.random.default_rng(count)
    images = generator.integers(0, 3, count)
    sizes = Sizes(tokens=10 * images + generator.integers(1, 80, count), images=images)
    budgets = {"max_tokens": 256, "max_images": max_images, "dummy_tokens": dummy}
    planner = Planner(sizes, PlanSettings(strategy="by-length", world_size=world_size, **budgets))
    plan = planner.plan(1)
    assert sorted(plan.rows.members) == list(range(count))
    for batch in filter(None, plan.rows):
        (own_images,) = set(images[batch])
        room = dummy if images.any() and not own_images else 0
        assert len(batch) * (sizes.tokens[batch].max() + room) <= 256
        assert len(batch) * own_images <= (max_images or 999)
    assert count < 200 or summarize(planner, plan).padding < 0.08


def test_ranks_are_balanced():
    sizes = Sizes(tokens=np.random.default_rng(0).lognormal(5.5, 0.8, 8000).astype(int) + 1)
    idle = [
        summarize(planner, planner.plan(0)).idle_tokens
        for balance in (True, False)
        for planner in [
            Planner(
                sizes,
                PlanSettings(max_tokens=4096, world_size=8, strategy="by-length", balance=balance),
            )
        ]
    ]
    assert idle[0] < min(0.02, idle[1] / 2)


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"batch_size": 2}, "batch size to 1"), ({"pad_to_multiple_of": 4}, "Leave out padding")],
)
def test_settings_that_would_break_its_budget_are_refused(data, settings, words):
    with pytest.raises(vlmpack.SettingsError, match=words):
        loader_for(data, **settings)
