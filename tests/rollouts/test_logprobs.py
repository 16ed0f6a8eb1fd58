"""The output layer runs in chunks, whatever it is made of and whatever follows it."""

import copy

import peft
import pytest
import torch
import transformers as tf
from support import kits, rollouts
from support.tiny_parts import model_of, text_config
from torch.utils._python_dispatch import TorchDispatchMode

import vlmpack
from vlmpack.models import output_layer


@pytest.fixture(scope="module")
def tokenizer():
    return kits.processor("text")


@pytest.fixture(scope="module")
def episodes(tokenizer):
    return rollouts.episodes(tokenizer)


def packed(episodes, tokenizer, model, **options):
    own = [each.rollout() for each in episodes]
    return vlmpack.pack_rollouts(own, tokenizer, model=model, **options)


def adapted(model, **settings):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **settings))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Gemma2", {"final_logit_softcapping": 0.7}),
        ("Granite", {"logits_scaling": 0.3}),
        ("Cohere", {"logit_scale": 3.0}),
        ("Phi", {}),  # whose output layer has a bias
    ],
)
def test_caps_factors_and_biases_are_the_models_own(
    kind, settings, tokenizer, episodes, monkeypatch
):
    monkeypatch.setattr(output_layer, "_CHUNK", 7)
    config = getattr(tf, f"{kind}Config")(**text_config(tokenizer) | settings)
    model = model_of(getattr(tf, f"{kind}ForCausalLM"), config).train()
    if kind == "Phi":
        torch.nn.init.uniform_(model.lm_head.bias, -2, 2, torch.Generator().manual_seed(0))
    for own in (model, adapted(copy.deepcopy(model), target_modules=["lm_head", "q_proj"])):
        expected = rollouts.expected_of(own, episodes)
        rollouts.assert_as_alone(own, packed(episodes, tokenizer, own), expected)


def test_an_output_layer_that_peft_copies_after_a_pass(tokenizer, episodes):
    model = kits.model("text")
    packed(episodes, tokenizer, model).logprobs(model)
    model = adapted(model, target_modules=["q_proj"], modules_to_save=["lm_head"])
    expected = rollouts.expected_of(model, episodes)
    rollouts.assert_as_alone(model, packed(episodes, tokenizer, model), expected)


def test_outputs_keep_the_adapters_that_were_on_in_their_pass(tokenizer, episodes):
    model = adapted(kits.model("text"), target_modules=["lm_head"])
    (batch,) = packed(episodes[:1], tokenizer, model)
    with model.disable_adapter():
        reference, expected = model(**batch), rollouts.alone(model, episodes[0])[0]
    policy = model(**batch)
    torch.testing.assert_close(vlmpack.token_logprobs(reference, batch)[0], expected)
    assert (vlmpack.token_logprobs(policy, batch)[0] - expected).abs().max() > 0.01


class Logits(TorchDispatchMode):
    """The most tokens that any tensor has had logits for."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.most = vocabulary, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if torch.is_tensor(result) and result.shape[-1:] == (self.vocabulary,):
            self.most = max(self.most, result.numel() // self.vocabulary)
        return result


@pytest.mark.parametrize("wrap", ["plain", "peft", "reference", "trl"])
def test_all_logits_are_never_held(wrap, tokenizer):
    model, size = kits.model("text"), len(tokenizer)
    ids = torch.randint(size, (8, 200), generator=torch.Generator().manual_seed(0))
    own = [vlmpack.Rollout(each, torch.arange(200) > 0) for each in ids]
    if wrap == "peft":
        model = adapted(model, target_modules=["q_proj", "lm_head"])
    elif wrap == "trl":
        getattr(pytest.importorskip("trl.trainer.utils"), "add_fused_lm_head", id)(model)
    (batch,) = vlmpack.pack_rollouts(own, tokenizer, model=model)
    if wrap == "reference":
        model = vlmpack.use_packed_attention(kits.model("text"))
    saved = []

    def note(tensor):
        saved.append(tensor.numel() // size * (tensor.shape[-1:] == (size,)))
        return tensor

    with Logits(size) as seen:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            logprobs, entropies = vlmpack.token_logprobs(model(**batch), batch, entropy=True)
        torch.cat(logprobs + entropies).sum().backward()
    assert sum(map(len, logprobs)) == 8 * 199
    assert seen.most == 512 and sum(saved) < 512


def test_probabilities_among_candidates(tokenizer, episodes):
    model, own = kits.model("text"), [episodes[0], episodes[3]]  # which are equal
    (batch,) = packed(own, tokenizer, model)
    targets, logits = own[0].ids[own[0].scored], model(**own[0].arguments).logits[0, :-1]
    logits = logits[own[0].scored[1:]]
    candidates = [torch.stack([targets, targets + 1, targets * 0 - 1], 1), targets[:, None].clone()]
    candidates[1][0] = -1
    among_two, alone = vlmpack.token_logprobs(model(**batch), batch, candidates=candidates)
    torch.testing.assert_close(
        among_two, logits.gather(1, candidates[0][:, :2]).log_softmax(1)[:, 0]
    )
    torch.testing.assert_close(alone[0], logits[0].log_softmax(0)[targets[0]])
    assert not alone[1:].any()
    (among_two.sum() + alone.sum()).backward()
    assert all(each.isfinite().all() for each in rollouts.gradients(model).values())


def test_autocast_and_compilation(tokenizer, episodes):
    model = kits.model("text")
    expected = [rollouts.alone(model, each)[0] for each in episodes]
    batches = packed(episodes, tokenizer, model)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = model(**batches[0])
    found = dict(
        zip(batches[0].sample_ids[0], vlmpack.token_logprobs(outputs, batches[0]), strict=True)
    )
    torch.testing.assert_close(found, dict(enumerate(expected)), atol=0.1, rtol=0)
    compiled = torch.compile(model, backend="eager")
    for _ in range(2):
        torch.testing.assert_close(list(batches.logprobs(compiled)), expected)
    torch.compiler.reset()


def test_logits_that_are_changed_in_another_way_are_refused(tokenizer, episodes):
    class Masking(tf.LlamaForCausalLM):
        def forward(self, **arguments):
            outputs = super().forward(**arguments)
            outputs.logits[..., 9] = -1e4
            return outputs

    model = kits.model("text")
    model.__class__ = Masking
    (batch,) = packed(episodes[:1], tokenizer, model)
    with pytest.raises(vlmpack.UnsupportedModelError, match="'defer_logits': False"):
        vlmpack.token_logprobs(model(**batch), batch)
    found = vlmpack.token_logprobs(model(**{**batch, "defer_logits": False}), batch)
    torch.testing.assert_close(found[0], rollouts.alone(model, episodes[0])[0])


def test_what_stands_for_the_logits_is_never_taken_for_them(tokenizer):
    model = kits.model("text")
    (batch,) = vlmpack.pack_rollouts([vlmpack.Rollout([5, 6], [0, 1])], tokenizer, model=model)
    for outputs in (model(**batch).logits, {"logits": model(**batch).logits}):
        with pytest.raises(vlmpack.SettingsError, match="logits"):
            vlmpack.token_logprobs(outputs, batch)
