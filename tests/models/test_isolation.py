"""Which models are refused, which are proved to keep samples apart, and which get a warning."""

import copy
import warnings

import pytest
import torch
import transformers as tf
from support import chats, kits as loaded, tiny

import vlmpack
from vlmpack.compat import types_that_leak_here
from vlmpack.errors import UnsupportedModelError, VlmpackWarning
from vlmpack.models.attention.model_types import PROVED_TEXT, PROVED_WITH_AUDIO, PROVED_WITH_IMAGES
from vlmpack.models.tiny import seeded_model

_SMALL = {
    "sliding_window": 8,
    "num_experts": 2,
    "num_local_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}


def text_model(model_type, tokenizer):
    usual = tf.AutoConfig.for_model(model_type)
    small = {name: value for name, value in _SMALL.items() if getattr(usual, name, None)}
    config = tf.AutoConfig.for_model(model_type, **tiny.text_config(tokenizer, **small))
    return seeded_model(tf.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, gain=1.0).eval()


def check_quietly(family, config):
    with warnings.catch_warnings():
        warnings.simplefilter("error", VlmpackWarning)
        family.check_model(config)


@pytest.mark.parametrize("model_type", sorted(PROVED_TEXT))
@torch.no_grad()
def test_a_proved_text_model_gives_packed_samples_their_own_logits(kits, model_type):
    tokenizer, _, family = kits("text")
    model = text_model(model_type, tokenizer)
    if getattr(model.config, "attn_logit_softcapping", None):  # which sdpa may leave out
        model.set_attn_implementation("eager")
    family = copy.copy(family)
    items = chats.items(family, [chats.ask(text) for text in ("What?", "A red square.", "No")])
    packed = chats.collate(family, [items])
    alone = [model(chats.collate(family, [[item]])["input_ids"]).logits for item in items]
    marked, unmarked = (
        (output.logits - torch.cat(alone, 1)).abs().max()
        for output in (model(**packed), model(packed["input_ids"]))
    )
    assert unmarked > 1e-2
    if model_type in types_that_leak_here():
        with pytest.raises(UnsupportedModelError, match="before transformers"):
            family.check_model(model.config)
    else:
        check_quietly(family, model.config)
        assert marked < 1e-4
        prepared = vlmpack.use_packed_attention(model)(**packed)
        assert (prepared.logits - torch.cat(alone, 1)).abs().max() < 1e-4


def test_the_proved_vision_models_are_those_of_the_conformance_suite(kits):
    tested = [kits(name) for name in tiny.VISION_FAMILIES]
    proved = PROVED_WITH_IMAGES & {*tf.CONFIG_MAPPING} - types_that_leak_here()
    assert {kit.model.config.model_type for kit in tested} == proved
    heard = [kits(name) for name in ("qwen2-audio", "voxtral", "qwen2.5-omni", "qwen3-omni")]
    configs = [each for kit in heard for each in (kit.model.config, kit.model.config.text_config)]
    assert {each.model_type for each in configs} - PROVED_TEXT == PROVED_WITH_AUDIO
    for kit in tested + heard:
        check_quietly(copy.copy(kit.family), kit.model.config)


@pytest.mark.parametrize("model_type", sorted({"t5", "diffusion_gemma"} & {*tf.CONFIG_MAPPING}))
def test_an_encoder_and_a_decoder_are_refused_unpacked_too(kits, model_type):
    with pytest.raises(UnsupportedModelError, match="an encoder and a decoder"):
        kits("gemma4").family.check_model(tf.AutoConfig.for_model(model_type), packed=False)


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("jamba", {}, "linear_attention|mamba|state-space"),
        ("mamba", {}, "linear_attention|mamba|state-space"),
        ("mllama", {}, "cross-attention"),
        ("t5", {}, "cross-attention"),
        ("gemma", {"use_bidirectional_attention": True}, "both ways"),
        ("llama4_text", {}, "chunked_attention"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("bloom", {}, "not made from position_ids"),
        ("roberta", {}, "don't start at 0"),
        ("qwen2_vl", {}, "takes M-RoPE positions"),
    ],
)
def test_a_model_that_cannot_be_isolated_is_refused(kits, model_type, changes, reason):
    with pytest.raises(UnsupportedModelError, match=f"({reason}).*by-length"):
        kits("text").family.check_model(tf.AutoConfig.for_model(model_type, **changes))


class OwnCode(tf.LlamaConfig):
    """As with trust_remote_code: a proved type's name, and code that nobody here has run."""


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (lambda: tf.HeliumConfig(), "model type helium"),
        (lambda: tf.LlavaConfig(text_config=tf.HeliumConfig()), "model type helium"),
        (lambda: tf.VipLlavaConfig(), "model type vipllava"),
        (OwnCode, "code of .*OwnCode"),
    ],
)
def test_an_unproved_model_is_sent_to_verify(kits, config, named):
    with pytest.warns(VlmpackWarning, match=f"{named}.*vlmpack verify"):
        copy.copy(kits("text").family).check_model(config())


@pytest.mark.filterwarnings("ignore:vlmpack has not been tested")
def test_verify_decides_on_an_unproved_model():
    class Forgetful(tf.LlamaForCausalLM):
        def forward(self, position_ids=None, **others):
            return super().forward(**others)

    config = OwnCode(**tiny.text_config(loaded.processor("text")))
    sound, leaky = (seeded_model(c, config, gain=1.0) for c in (tf.LlamaForCausalLM, Forgetful))
    assert vlmpack.verify(sound, loaded.loader("text"))
    assert "leak" in {each.fault for each in vlmpack.verify(leaky, loaded.loader("text")).findings}


@pytest.mark.filterwarnings("error::vlmpack.VlmpackWarning")
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_a_sample_that_changes_its_neighbours_rotary_frequencies_is_warned_of(kind, kits):
    family = vlmpack.family_for(kits("text").processor)
    short, long = chats.items(family, [chats.ask("Red?"), chats.ask("Is it red? " * 9)])
    limit, config = short.encoded.tokens, tf.Phi3Config()
    config.max_position_embeddings = limit if kind == "dynamic" else 4096
    config.rope_parameters = {"rope_type": kind, "original_max_position_embeddings": limit}
    family.check_model(config)
    chats.collate(family, [[short, short]])
    chats.collate(family, [[long]])
    with pytest.warns(vlmpack.VlmpackWarning, match=f"over {limit} tokens"):
        chats.collate(family, [[short], [long]])
