"""Every family gives each sample of a tree what it gives that sample alone."""

import pytest
import torch
from support import kits, sharing, tiny
from support.kits import gradients

import vlmpack
from vlmpack.batch import sample_places
from vlmpack.errors import UnsupportedModelError
from vlmpack.models.attention.packed import find_decoder

pytestmark = pytest.mark.filterwarnings("ignore:no family covers", "ignore:this model can hand")
families = pytest.mark.parametrize("name", tiny.FAMILIES)


def alone(name):
    """Each sample's logits, the mean loss and its gradients, from the untouched model."""
    model, data = kits.model(name).train(), sharing.dataset(name)
    batches = {sample_id: data.sample(sample_id) for sample_id in data.ids}
    outputs = {sample_id: model(**batch) for sample_id, batch in batches.items()}
    summed = sum(outputs[i].loss * batch.num_label_tokens for i, batch in batches.items())
    loss = summed / sum(batch.num_label_tokens for batch in batches.values())
    return {i: output.logits[0] for i, output in outputs.items()}, loss, gradients(model, loss)


def logits_for(name):
    return "all" if tiny.ignores_loss_arguments(kits.model(name)) else "labels"


@families
def test_logits_loss_and_gradients_equal_those_alone(name):
    logits, loss, expected = alone(name)
    for rows, checkpointing, attention, options in [
        (1, False, "vlmpack_sdpa", {}),
        (3, True, "vlmpack_sdpa", {"logits": logits_for(name)}),
        (2, False, "vlmpack_eager", {"padding": "max_tokens"}),
        (2, True, "vlmpack_sdpa", {"padding": "none", "share_prefix": 3}),
    ]:
        model = vlmpack.use_packed_attention(kits.model(name).train())
        if attention == "vlmpack_eager":
            find_decoder(model).set_attn_implementation(attention)
        if checkpointing:
            tiny.enable_checkpointing(model)
        (batch,) = sharing.loader(name, rows, **options)
        assert batch.shares_prefix
        output = model(**batch.to("cpu"))
        torch.testing.assert_close(output.loss, loss)
        torch.testing.assert_close(gradients(model, output.loss), expected, atol=2e-5, rtol=1e-3)
        if options.get("logits") == "labels":
            assert output.logits.shape[1] < batch["input_ids"].shape[1] / 2
            continue
        for found, ids, row in zip(output.logits, batch.sample_ids, batch.segments, strict=True):
            for sample_id, places in zip(ids, sample_places(row), strict=True):
                torch.testing.assert_close(found[places], logits[sample_id], atol=1e-4, rtol=0)


@pytest.mark.skipif("paligemma" not in tiny.FAMILIES, reason="refused in this transformers")
def test_a_prompt_that_attends_both_ways_is_shared_whole_or_not_at_all():
    (batch,) = sharing.loader("paligemma")
    assert len(batch["pixel_values"]) == 11 - 2  # two questions are asked twice of one picture


@pytest.mark.parametrize("name", [name for name in tiny.VISION_FAMILIES if name != "paligemma"])
def test_each_image_is_computed_once_and_the_plan_knows_it(name):
    data, loader = sharing.dataset(name), sharing.loader(name)
    (batch,), (unshared,) = loader, sharing.loader(name, share_prefix=False)
    assert batch.num_label_tokens == unshared.num_label_tokens
    assert (batch["labels"] != -100).sum() == batch.num_label_tokens
    image_tokens = data.index.image_tokens
    # AnyRes models lay an image out differently when it is its sample's only one.
    once = image_tokens[[0, 2, 4, 7]].sum()
    assert (batch["input_ids"] == data.family.image_token_id).sum() <= once < image_tokens.sum()
    assert batch["pixel_values"].numel() < 0.6 * unshared["pixel_values"].numel()


@families
def test_a_model_that_was_not_prepared_raises(name):
    (batch,) = sharing.loader(name)
    with pytest.raises(UnsupportedModelError, match="use_packed_attention"):
        tiny.build(name, stock=True)[1](**batch.to("cpu"))


@families
def test_verify_passes_on_trees(name):
    model = vlmpack.use_packed_attention(kits.model(name))
    result = vlmpack.verify(model, sharing.loader(name, 2, logits=logits_for(name)))
    assert result, result
    assert not any("No prefix" in note for note in result.notes)


@families
@pytest.mark.parametrize("rows", [1, 3])
def test_logits_for_labels_alone_give_the_same_loss_with_the_stock_attention(name, rows):
    model = kits.model(name)
    if logits_for(name) == "all":
        with pytest.raises(ValueError, match="batch_size"):
            model(**kits.batch(name, rows, logits="labels"))
        return
    with torch.no_grad():
        whole, kept = (model(**kits.batch(name, rows, logits=each)) for each in ("all", "labels"))
    torch.testing.assert_close(kept.loss, whole.loss)
    assert kept.logits.shape[1] < whole.logits.shape[1]
