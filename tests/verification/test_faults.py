"""`verify` passes sound models, and catches and names each fault that is planted."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as tf
from support import kits, tiny

import vlmpack
from vlmpack.models.encoding.samples import SampleEncoder
from vlmpack.models.tiny import seeded_model

SEVERAL = ["text", "idefics3", "qwen2.5-vl", "gemma3"]


def changing(key, change):
    return lambda batch: {**batch, key: change(batch)}


def without(key):
    return changing(key, lambda batch: None)


def checked(name, prepare=None, *, dtype=torch.float32, **options):
    return vlmpack.verify(kits.model(name).to(dtype), kits.loader(name, **options), prepare=prepare)


ones_mask = changing("attention_mask", lambda batch: torch.ones_like(batch["input_ids"]))


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_every_family_passes_against_its_processors_own_output(name):
    eager = kits.model(name).to(torch.bfloat16)
    eager.set_attn_implementation("eager")
    packed = vlmpack.use_packed_attention(kits.model(name))
    for model, rows in [(kits.model(name), 1), (eager, 2), (packed, 3)]:
        result = vlmpack.verify(model, kits.loader(name, rows))
        assert result, result
        assert [note for note in result.notes if "Use float32" not in note] == []
        (measured,) = result.measurements
        assert sorted(i for row in measured.sample_ids for i in row) == [0, 1, 2, 3, 4, 5]
        assert measured.difference <= measured.tolerance < measured.planted_leak
        assert (measured.tolerance > 1e-3) == (model is eager)
        assert result.step.difference <= result.step.tolerance
        assert model is eager or result.step.tolerance < 1e-2


@pytest.mark.parametrize("name", SEVERAL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_padding_mask_is_named_as_a_leak(name, dtype):
    result = checked(name, ones_mask, dtype=dtype)
    assert not result
    assert result.faults == ("leak",)
    assert "Pass no attention_mask" in str(result)


@pytest.mark.parametrize("name", ["text", "idefics3", "qwen3-vl"])
def test_a_cache_is_named_as_a_leak(name):
    result = checked(name, without("use_cache"))
    assert result.faults == ("leak",)
    assert "use_cache=False" in result.findings[0].remedy


def test_a_leak_inside_the_model_is_blamed_on_the_model():
    model = kits.model("idefics3")
    layer = model.model.text_model.layers[1].mlp
    layer.register_forward_hook(lambda _, __, out: out + 0.1 * out.cumsum(1))
    result = vlmpack.verify(model, kits.loader("idefics3"))
    assert result.faults == ("leak",)
    assert "the model or a wrapper" in str(result)


def test_a_model_with_recurrent_layers_leaks_and_is_told_why():
    settings = tiny.text_config(kits.processor("text"), layer_types=["conv", "full_attention"])
    model = seeded_model(tf.Lfm2ForCausalLM, tf.Lfm2Config(**settings), gain=1)
    result = vlmpack.verify(model, kits.loader("text"))
    assert result.faults == ("leak",)
    assert "use_packed_attention" in str(result)


@pytest.mark.parametrize("name", SEVERAL)
def test_positions_that_never_restart_are_named_with_the_leak_that_they_cause(name):
    def through_the_row(batch):
        return torch.arange(batch["input_ids"].shape[1]).expand_as(batch["position_ids"])

    assert checked(name, changing("position_ids", through_the_row)).faults == ("leak", "positions")


@pytest.mark.parametrize("name", ["qwen2-vl", "qwen2.5-vl", "qwen3-vl"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_swapped_grid_axes_are_named_as_positions(name, dtype):
    swapped = changing("position_ids", lambda batch: batch["position_ids"][[0, 1, 3, 2]])
    result = checked(name, swapped, dtype=dtype)
    assert result.faults == ("positions",)
    assert "when the model numbers it alone" in str(result)


def test_learnt_positions_that_start_at_one_are_named_as_positions():
    config = tf.GPT2Config(vocab_size=len(kits.processor("text")), n_embd=32, n_layer=1, n_head=2)
    model = seeded_model(tf.GPT2LMHeadModel, config, gain=1)
    assert vlmpack.verify(model, kits.loader("text"))
    later = changing("position_ids", lambda batch: batch["position_ids"] + 1)
    assert vlmpack.verify(model, kits.loader("text"), prepare=later).faults == ("positions",)

    def by_place(table, arguments):
        return (torch.arange(arguments[0].shape[1])[None],)

    model.transformer.wpe.register_forward_pre_hook(by_place)
    result = vlmpack.verify(model, kits.loader("text"))
    assert result.faults == ("positions",)
    assert "place in the row" in str(result)


def first_tokens(batch):
    starts = batch["position_ids"].reshape(-1, *batch["labels"].shape)[0] == 0
    return batch["input_ids"].where(starts, batch["labels"])


def padding_too(batch):
    labels = batch["labels"].clone()
    labels[0, -1] = batch["input_ids"][0, -1]
    return labels


def no_stop_token(batch):
    labels = batch["labels"]
    return labels.masked_fill(labels == labels[labels >= 0][-1], -100)


@pytest.mark.parametrize("name", ["text", "qwen2-vl"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda batch: batch["labels"].roll(-1, 1), "shifted by one"),
        (first_tokens, "first token has a label"),
        (padding_too, "padding have labels"),
        (no_stop_token, "stop token"),
        (lambda batch: torch.full_like(batch["labels"], -100), "is not all trained on"),
        (lambda batch: None, "no labels"),
    ],
)
def test_wrong_labels_are_named(name, change, words):
    result = checked(name, changing("labels", change))
    assert result.faults == ("labels",)
    assert words in str(result)


@pytest.mark.parametrize(
    ("mislabel", "words"),
    [
        (lambda trained: np.roll(trained, 2), "is not all trained on"),
        (lambda trained: np.arange(len(trained)) > 0, "user turn .* is trained on"),
    ],
)
def test_labels_are_judged_without_the_code_that_made_them(monkeypatch, cache, mislabel, words):
    def encode(*arguments, sound=SampleEncoder.encode):
        found = [(each, mislabel(each.scored)) for each in sound(*arguments)]
        return [replace(each, scored=s, weights=s.astype(np.float32)) for each, s in found]

    monkeypatch.setattr(SampleEncoder, "encode", encode)
    records = [{"texts": record["texts"][:1], "images": []} for record in kits.records()]
    loader = vlmpack.Loader(vlmpack.load(records, kits.processor("text")), 600)
    result = vlmpack.verify(kits.model("text"), loader)
    assert result.faults == ("labels",)
    assert re.search(words, str(result))


def test_a_model_that_does_not_shift_its_labels_is_named():
    model = kits.model("text")
    model.loss_function = lambda logits, labels, **_: torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), labels.flatten()
    )
    result = vlmpack.verify(model, kits.loader("text"))
    assert result.faults == ("labels",)
    assert "Shift labels exactly once" in str(result)


@pytest.mark.parametrize("name", ["idefics3", "qwen2.5-vl", "llava-next"])
@pytest.mark.parametrize(
    "change",
    [
        lambda pixels: pixels.flatten().roll(pixels.numel() // 2).view_as(pixels),
        lambda pixels: pixels * 0.5 + 0.5,
        lambda pixels: None,
    ],
    ids=["other images", "other scale", "absent"],
)
def test_wrong_pixels_are_named(name, change):
    prepare = changing("pixel_values", lambda batch: change(batch["pixel_values"]))
    assert checked(name, prepare).faults == ("pixels",)


def test_a_vision_tower_that_mixes_images_is_named_as_pixels():
    model = kits.model("llava")
    model.model.multi_modal_projector.register_forward_hook(lambda _, __, out: out + out.mean(0))
    assert vlmpack.verify(model, kits.loader("llava")).faults == ("pixels",)


def test_other_tokens_than_the_processors_are_named():
    def one_changed(batch):
        ids = batch["input_ids"].clone()
        ids[0, 3] += 1
        return ids

    result = checked("internvl", changing("input_ids", one_changed))
    assert result.faults == ("tokens",)
    assert "From token 3" in str(result)


def test_gemma3_without_its_two_way_images_is_named_as_tokens():
    result = checked("gemma3", without("token_type_ids"))
    assert result.faults == ("tokens",)
    assert "token_type_ids" in str(result)


@pytest.mark.parametrize("strategy", ["pad", "pad-max"])
def test_batches_of_one_sample_prove_nothing(strategy):
    result = checked("text", rows=1, strategy=strategy)
    assert not result
    assert result.faults == ("inconclusive",)
    assert str(result).startswith("INCONCLUSIVE")
    assert checked("text", rows=2, strategy=strategy)


def test_a_model_that_ignores_its_context_proves_nothing():
    model = kits.model("text")
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
    result = vlmpack.verify(model, kits.loader("text"), prepare=ones_mask)
    assert result.faults == ("inconclusive",)
    assert "planted" in result.findings[0].evidence


def test_a_tolerance_that_would_hide_a_leak_proves_nothing():
    result = vlmpack.verify(kits.model("text"), kits.loader("text"), prepare=ones_mask, tolerance=9)
    assert result.faults == ("inconclusive",)


def test_nan_never_passes():
    model = kits.model("text")
    model.get_input_embeddings().weight.data[kits.data("text").family.pad_token_id] = torch.nan
    assert vlmpack.verify(model, kits.loader("text")).faults == ("mismatch",)
    model.lm_head.weight.data[5] = torch.nan
    assert vlmpack.verify(model, kits.loader("text")).faults == ("inconclusive",)
