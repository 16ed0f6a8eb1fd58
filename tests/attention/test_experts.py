"""A mixture of experts' load-balancing loss counts each sample's tokens, and nothing else."""

import pytest
import torch
from support import chats, kits, sharing, tiny

import vlmpack

NAME = "qwen3.5-moe"


@pytest.fixture(scope="module")
def model():
    return vlmpack.use_packed_attention(tiny.build(NAME, stock=True)[1])


@pytest.fixture(scope="module")
def data(model):
    data = vlmpack.load(sharing.forking_records(), kits.processor(NAME))
    data.family.check_model(model.config)
    return data


def balance(model, batch):
    return model(**batch, output_router_logits=True).aux_loss


@pytest.mark.parametrize("ids", [range(11), [1, 6, 10]], ids=["images", "dummy image"])
@pytest.mark.parametrize("share_prefix", [False, True])
def test_it_equals_that_of_the_samples_in_a_padded_batch(model, data, ids, share_prefix):
    def first(**settings):
        loader = vlmpack.Loader(data, shuffle=False, num_workers=0, **settings)
        fetch = [[[i] for i in ids]]
        if "strategy" in settings:
            fetch = [[[i]] for i in ids]
        elif share_prefix:
            fetch = [[list(ids)], []]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("vlmpack.data.epoch_plan.EpochPlan.rows", lambda *_: fetch)
            return next(iter(loader))

    expected = balance(model, first(max_tokens=400, strategy="pad", dummy_image=False))
    batch = first(max_tokens=1600, padding="max_tokens", share_prefix=share_prefix)
    assert "pixel_values" in batch
    torch.testing.assert_close(balance(model, batch), expected)
    torch.testing.assert_close(balance(model, first(max_tokens=400, strategy="pad")), expected)
    uncounted = {name: value for name, value in batch.items() if name != "packed_rows"}
    assert (balance(model, uncounted) - expected).abs() > 1e-3


def test_a_batch_of_fillers_gets_no_gradient_from_it(model, data):
    batch = chats.collate(data.family, [[], []])
    model.zero_grad()
    loss = model(**batch, output_router_logits=True).loss
    loss.backward()
    assert loss.isfinite() or tiny.ignores_loss_arguments(model)
    assert not any(weight.grad.any() for weight in model.parameters() if weight.grad is not None)
