"""`verify` and `eval_loss` on a model that does not take a batch's names as keywords."""

import pytest
import torch
from support import kits

import vlmpack


class Positional(torch.nn.Module):
    """Takes shifted targets, and runs its head only when it has them."""

    def __init__(self, image_token_id):
        super().__init__()
        self.image_token_id, self.text = image_token_id, kits.model("text")
        self.text.resize_token_embeddings(image_token_id + 1, mean_resizing=False)

    def forward(self, tokens, images, places, targets):
        states = self.text.get_input_embeddings()(tokens)
        if images is not None:
            states[tokens == self.image_token_id] += images.reshape(-1, states.shape[-1])
        states = self.text.model(inputs_embeds=states, position_ids=places, use_cache=False)[0]
        if targets is None:
            return states, None
        logits = self.text.lm_head(states)
        return logits, torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets)


def forward(model, batch):
    ids = batch["input_ids"]
    targets = batch.get("labels", torch.full_like(ids, -100))
    return model(ids, batch.get("pixel_values"), batch.get("position_ids"), targets)


@pytest.fixture(scope="module")
def loader():
    processor = vlmpack.FixedImageProcessor(kits.processor("text"), 8, 6, shift_labels=True)
    return vlmpack.Loader(vlmpack.load(kits.records(), processor), 700)


@pytest.fixture(scope="module")
def model(loader):
    return Positional(loader.family.image_token_id)


def test_it_passes_if_the_function_passes_the_positions_on(model, loader):
    assert (result := vlmpack.verify(model, loader, forward=forward)), result
    leaky = vlmpack.verify(
        model, loader, forward=lambda m, b: forward(m, b | {"position_ids": None})
    )
    assert "leak" in leaky.faults and "Make forward" in str(leaky)


@pytest.mark.parametrize("call", [forward, lambda *given: forward(*given)[1]])
def test_eval_loss_is_that_of_the_samples_alone(call, model, loader):
    samples = [loader.data.sample(i) for i in loader.data.ids]
    tokens = torch.stack([(sample["labels"] != -100).sum() for sample in samples])
    losses = torch.stack([forward(model, sample)[1].detach() for sample in samples])
    expected = float((losses * tokens).sum() / tokens.sum())
    assert vlmpack.eval_loss(model, loader, forward=call) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (None, "pass forward"),
        ("forward", "must be a function"),
        (lambda m, b: forward(m, b | {"labels": b["labels"]}), "do without position_ids"),
        (lambda m, b: forward(m, b | {"labels": b.get("labels")}), "with or without labels"),
    ],
)
def test_a_function_that_is_missing_or_unfit_is_explained(call, message, model, loader):
    with pytest.raises(vlmpack.VlmpackError, match=message):
        vlmpack.verify(model, loader, forward=call)
