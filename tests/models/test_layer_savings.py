"""No layer computes a token that no label needs, and the gradients are the samples' alone."""

import peft
import pytest
import torch
import trl.trainer.utils
from support import kits, pairs, sharing, tiny
from support.kits import gradients
from support.training import ONE_STEP, check_gradients, run_trainer

import vlmpack
from vlmpack.models.attention import key_sharing
from vlmpack.models.attention.packed import find_decoder

KEY_SHARING = ("gemma4", "gemma3n", *({"gemma4-two-way"} & set(tiny.FAMILIES)))
HAS_FUSED_HEAD = hasattr(trl.trainer.utils, "add_fused_lm_head")


def model_of(name, *, lora=False):
    model = tiny.build(name, stock=True)[1]
    for key, weight in model.named_parameters():
        if key.endswith("A_log"):  # a state that is gone in a few tokens would hide its loss
            weight.data.fill_(-4.0)
    if lora:
        layers = r".*language_model\.layers.*\.(in_proj.*|out_proj|[qko]_proj|down_proj)"
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules=layers, r=2))
            for key, weight in model.named_parameters():
                weight.data += torch.randn_like(weight) / 20 * ("lora_B" in key)
    return model.train()


def alone(name, model):
    data = sharing.dataset(name)
    batches = [data.sample(each) for each in data.ids]
    loss = sum(model(**each).loss * each.num_label_tokens for each in batches)
    return gradients(model, loss / sum(each.num_label_tokens for each in batches))


def tokens_given(module):
    seen = []
    module.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:-1].numel()))
    return seen


def last_mlp(model):
    return find_decoder(model).layers[-1].mlp


def loss_of(model, batch, **more):
    """Not the model's own, which ignores shift_labels in older transformers."""
    given = {key: value for key, value in batch.items() if key != "labels"}
    return vlmpack.sample_losses(model(**given | more), batch).loss.sum() / batch.num_label_tokens


@pytest.mark.parametrize("name", sorted(tiny.RECURRENT))
@pytest.mark.parametrize("lora", [False, True])
def test_recurrent_layers_compute_each_token_once(name, lora):
    model = model_of(name, lora=lora)
    expected = alone(name, model)
    vlmpack.use_packed_attention(model)
    if lora:
        tiny.enable_checkpointing(model)
    (batch,) = sharing.loader(name, 1 + lora)
    torch.testing.assert_close(
        gradients(model, loss_of(model, batch)), expected, atol=2e-5, rtol=1e-3
    )
    layer = find_decoder(model).layers[0]
    seen = tokens_given((getattr(layer, "conv", None) or layer.linear_attn).out_proj)
    model(**batch)
    assert batch.shares_prefix and seen == [batch["input_ids"].numel()]


@pytest.mark.parametrize("name", KEY_SHARING)
@pytest.mark.parametrize("lora", [False, True])
def test_key_sharing_layers_run_only_where_logits_are_kept(name, lora, monkeypatch):
    model = model_of(name, lora=lora)
    expected = alone(name, model)
    seen = tokens_given(last_mlp(vlmpack.use_packed_attention(model)))
    if lora:
        tiny.enable_checkpointing(model)
    (batch,) = sharing.loader(name, 1 + lora, logits="labels")
    kept = batch["logits_to_keep"]
    for cells in (0, 1 << 30):  # attention by sample, and from the few queries to all keys
        monkeypatch.setattr(key_sharing.Read, "_cells_by_sample", cells)
        found = gradients(model, loss_of(model, batch))
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-3)
    assert set(seen) == {len(kept) * (1 + lora)} and len(kept) < batch["input_ids"].shape[1] / 2


@pytest.mark.parametrize("name", KEY_SHARING)
def test_whatever_the_caller_can_see_is_computed(name, monkeypatch):
    model = vlmpack.use_packed_attention(model_of(name))
    given = {**next(iter(sharing.loader(name, 2))), "labels": None}
    whole = model(**given, output_hidden_states=True)
    kept = torch.tensor([40, 3, -1, 3, 0, 9])  # some in an image, or in padding, and one twice
    expected = gradients(model, whole.logits[:, kept].square().mean())
    for cells in (0, 1 << 30):
        monkeypatch.setattr(key_sharing.Read, "_cells_by_sample", cells)
        logits = model(**given, logits_to_keep=kept).logits
        torch.testing.assert_close(logits, whole.logits[:, kept], atol=1e-4, rtol=0)
        found = gradients(model, logits.square().mean())
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-3)
    shown = model(**given, logits_to_keep=kept, output_hidden_states=True).hidden_states
    torch.testing.assert_close(shown, whole.hidden_states)
    states = model.model(**given, logits_to_keep=kept).last_hidden_state
    torch.testing.assert_close(states, model.model(**given).last_hidden_state)

    def fused_loss(logits_to_keep, **others):  # as Liger's, which reads every token
        return model.model(**others).last_hidden_state

    model.forward = fused_loss
    torch.testing.assert_close(model(**given, logits_to_keep=kept), states)


@pytest.mark.parametrize("name", KEY_SHARING[:2])
def test_a_loader_with_the_model_cuts_them_by_itself(name):
    model = model_of(name)
    expected, seen = alone(name, model), tokens_given(last_mlp(model))
    (batch,) = vlmpack.Loader(sharing.dataset(name), 4096, model=model)
    found = gradients(model, model(**batch).loss)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-3)
    assert seen == [batch.num_label_tokens]


@pytest.mark.parametrize("kind", ["trainer", "sft"])
def test_the_trainers_cut_the_key_sharing_layers(kind, tmp_path):
    model, data = model_of("gemma4"), kits.data("gemma4")
    given = {"train_dataset": data, "processing_class": kits.processor("gemma4")}
    first, last = tokens_given(find_decoder(model).layers[0].mlp), tokens_given(last_mlp(model))
    run = run_trainer(kind, model, tmp_path, arguments=ONE_STEP, max_tokens=400, **given)
    check_gradients(run.gradients, model_of("gemma4"), data, data.ids)
    # Older TRL chooses its positions from the last layer's output for every token.
    is_cut = HAS_FUSED_HEAD or kind == "trainer"
    assert (sum(last) < sum(first) / 2) == is_cut


@pytest.mark.skipif(not pairs.HAS_TRAINER, reason="needs TRL 1")
def test_dpo_cuts_them_in_both_models(tmp_path, monkeypatch):
    """Both answers are predicted from one place, which is then read twice."""
    data, runs, seen = vlmpack.load(pairs.records(3), kits.processor("gemma4")), [], []
    for _ in range(2):
        model, reference = model_of("gemma4"), model_of("gemma4")
        seen.append([tokens_given(last_mlp(each)) for each in (model, reference)])
        monkeypatch.setattr(pairs, "reference_model", lambda own=reference: own)
        monkeypatch.setattr(pairs.tiny, "model", lambda own=model: own)
        runs.append(pairs.run_dpo(tmp_path, data, options={"max_tokens": 800}))
        monkeypatch.setattr(key_sharing, "SHARE_KEYS", ())
    torch.testing.assert_close(runs[0].gradients, runs[1].gradients, atol=2e-5, rtol=1e-3)
    assert all(sum(cut) < sum(whole) / 2 for cut, whole in zip(*seen, strict=True))


def test_rollouts_are_scored_with_them_cut():
    model, ids = model_of("gemma4"), torch.arange(20, 60)
    tokens = [torch.cat([ids, ids[n : n + 4]]) for n in range(3)]
    expected = [model(each[None]).logits[0, -5:-1].log_softmax(1) for each in tokens]
    expected = [own[range(4), each[-4:]] for own, each in zip(expected, tokens, strict=True)]
    rollouts = [vlmpack.Rollout(each, torch.arange(44) >= 40) for each in tokens]
    (batch,) = vlmpack.pack_rollouts(rollouts, kits.processor("gemma4"), model=model)
    seen = tokens_given(last_mlp(model))
    found = vlmpack.token_logprobs(model(**batch), batch)
    torch.testing.assert_close(found, [expected[at] for at in batch.sample_ids[0]])
    assert seen[0] <= 12
