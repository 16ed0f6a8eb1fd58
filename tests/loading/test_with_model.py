"""`Loader(data, model=model)` is the whole set-up of a loop, and its gradients are exact."""

import peft
import pytest
import torch
import transformers as tf
from support import data as made, kits, pairs, tiny
from support.training import check_gradients

import vlmpack
from vlmpack.compat import transformers_is_before
from vlmpack.models.tiny import seeded_model
from vlmpack.verification import proof

pytestmark = [
    pytest.mark.filterwarnings("error:vlmpack has not been tested"),
    pytest.mark.filterwarnings("ignore:no family covers"),
]
LABELS = "all" if transformers_is_before(5, 17) else "labels"


def records(name="text"):
    """Three samples, and a fourth that is another answer to the first."""
    found = kits.records(images=name != "text", turns=1)[:3]
    return [*found, found[0] | {"texts": [found[0]["texts"][0] | {"assistant": "No"}]}]


def check_one_step(model, fresh, loader, data):
    """The loop of the manual, on a loader whose epoch is one step."""
    batches = list(loader.epochs(1))
    for batch in batches:
        vlmpack.scale_loss(model(**batch), batch).backward()
    assert [(b.step, b.ends_epoch) for b in batches[-1:]] == [(0, True)]
    found = {name: w.grad for name, w in model.named_parameters() if w.grad is not None}
    check_gradients(found, fresh, data, data.ids)
    return batches


def text_model(model_type, **settings):
    """With a tokenizer that knows no model, as one built by hand."""
    tokenizer = tiny.tokenizer_with(*tiny.CHATML_TOKENS, chat_template=tiny.chatml())
    config = tf.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **settings)
    model_class = tf.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model, fresh = (seeded_model(model_class, config, gain=1).eval() for _ in range(2))
    return model, fresh, vlmpack.load(records(), tokenizer)


SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
BART = {"d_model": 32, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32}
BART |= {"is_encoder_decoder": False}


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_every_family_gets_all_that_is_exact(name):
    data = vlmpack.load(records(name), kits.processor(name))
    model, fresh = (tiny.load(tiny.folder(name))[1] for _ in range(2))
    loader = vlmpack.Loader(data, model=model)
    (batch,) = check_one_step(model.train(), fresh, loader, data)
    assert batch.shares_prefix and len(batch.sample_ids) == 1
    assert (loader.options.logits, loader.options.uint8) == (
        "labels" if name.startswith(("gemma3n", "gemma4")) else LABELS,
        name != "text",
    )


def test_a_stream_gets_the_same():
    data, model = vlmpack.load(records("llava"), kits.processor("llava")), kits.model("llava")
    stream = vlmpack.stream(records("llava"), kits.processor("llava"), model=model)
    (batch,) = check_one_step(model, kits.model("llava"), stream, data)
    assert batch.shares_prefix and stream.options.uint8


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("bloom", {"hidden_size": 32, "n_layer": 1, "n_head": 2}),
        ("mamba", {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 2}),
        ("arcee", SIZES),
    ],
)
def test_a_model_whose_samples_would_mix_is_served_unpacked(model_type, settings, caplog):
    model, fresh, data = text_model(model_type, **settings)
    if model_type == "arcee":  # an unproved type, whose leak only a run can show
        for each in (model, fresh):
            each.model.layers[0].mlp.register_forward_hook(lambda _, __, x: x + x.cumsum(1) / 9)
    batches = check_one_step(model, fresh, vlmpack.Loader(data, model=model), data)
    assert all(len(row) == 1 for batch in batches for row in batch.sample_ids)
    assert "not packed" in caplog.text
    assert vlmpack.stream(records(), data.processor, model=model).settings.strategy == "by-length"
    assert vlmpack.Loader(data, model=model, batch_size=2).settings.strategy == "pad"
    for asked in ({"strategy": "ffd"}, {"share_prefix": True}):
        with pytest.raises(vlmpack.UnsupportedModelError):
            vlmpack.Loader(data, model=model, **asked)


@pytest.mark.parametrize("asked", [{}, {"strategy": "by-length"}], ids=str)
def test_a_model_that_does_not_shift_its_labels_is_refused(asked):
    model, _, data = text_model("bart", **BART)
    with pytest.raises(vlmpack.UnsupportedModelError, match="does not shift"):
        vlmpack.Loader(data, model=model, **asked)


@pytest.mark.parametrize("streamed", [False, True])
def test_an_unproved_type_that_passes_is_packed_and_verified_once(streamed, monkeypatch):
    model, fresh, data = text_model("arcee", **SIZES)
    assert data.family.needs_of(model.config).unproved
    if streamed:
        loader = vlmpack.stream(records(), data.processor, model=model)
    else:
        loader = vlmpack.Loader(data, model=model)
    assert all(weight.grad is None for weight in model.parameters())
    (batch,) = check_one_step(model, fresh, loader, data)
    assert len(batch.sample_ids) == 1 and loader.settings.share_prefix
    monkeypatch.delattr(proof, "verify")
    assert vlmpack.Loader(data, model=model).settings.is_packed


def test_an_unproved_type_that_cannot_be_run_yet_is_not_packed(caplog):
    model, _, data = text_model("arcee", **SIZES)
    assert not vlmpack.Loader(data, model=model.to("meta")).settings.is_packed
    assert "before sharding" in caplog.text


def test_a_model_that_needs_its_own_batches_is_served_unpacked():
    loader = vlmpack.Loader(kits.data("mllama"), model=kits.model("mllama"))
    assert sorted(made.ids_in(loader)) == list(range(6)) and not loader.settings.is_packed


def test_lora_is_packed_and_prompt_tuning_is_not():
    lora = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    loader = vlmpack.Loader(kits.data("text"), model=peft.get_peft_model(kits.model("text"), lora))
    assert loader.settings.share_prefix and loader.options.logits == LABELS
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(kits.model("text"), prompt)
    for batch in vlmpack.Loader(kits.data("text"), model=model):
        assert all(len(row) == 1 for row in batch.sample_ids)
        vlmpack.scale_loss(model(**batch), batch).backward()


def test_pairs_get_the_attention_that_they_need_under_any_strategy():
    model = made.model()
    batch = next(iter(vlmpack.Loader(pairs.data(2), model=model, strategy="by-length")))
    assert model(**batch).logits.isfinite().all()


def test_what_the_user_sets_is_kept_and_what_is_not_exact_stays_off():
    data, model = kits.data("llava"), kits.model("llava")
    loader = vlmpack.Loader(data, 300, model=model, share_prefix=False, logits="all", uint8=False)
    assert loader.settings == vlmpack.Loader(data, 300).settings
    assert (loader.options.logits, loader.options.uint8) == ("all", False)
    assert not vlmpack.Loader(data, model=model, transform=lambda x, _: x).settings.share_prefix
    model.forward = lambda **batch: None  # as Liger does
    assert vlmpack.Loader(data, model=model).options.logits == "all"


def test_rows_hold_the_longest_sample():
    long = {"images": [], "texts": [{"user": "?", "assistant": "x " * 1500}]}
    data = vlmpack.load([*records(), long], kits.processor("text"))
    model = kits.model("text")
    model.config.max_position_embeddings = 8192
    loader = vlmpack.Loader(data, model=model)
    assert 0 <= loader.settings.max_tokens - data.index.tokens.max() < 64
    assert sorted(made.ids_in(loader)) == list(range(5))


def test_a_run_that_began_without_the_model_resumes_with_it():
    earlier = vlmpack.Loader(kits.data("text"), 150)
    states = [(batch.sample_ids, earlier.state_dict()) for batch in earlier]
    loader = vlmpack.Loader(kits.data("text"), model=kits.model("text"))
    loader.load_state_dict(states[0][1])
    assert [batch.sample_ids for batch in loader.epochs(1)] == [ids for ids, _ in states[1:]] != []


def test_the_device_is_chosen_when_a_pass_begins(monkeypatch):
    model, moved = kits.model("llava"), []
    with monkeypatch.context() as patch:
        for name in ("is_available", "current_device", "_lazy_init"):
            patch.setattr(torch.cuda, name, lambda: pytest.fail("CUDA was started"))
        loader = vlmpack.Loader(kits.data("llava"), model=model)
    model.compute_device = "meta"  # as FSDP says where it computes
    for batch in loader:
        moved += [batch[name].device.type for name in ("input_ids", "pixel_values")]
        assert batch["pixel_values"].is_floating_point()
    assert set(moved) == {"meta"}


def test_mistakes_are_refused_with_a_remedy():
    with pytest.raises(vlmpack.SettingsError, match="or else give model"):
        vlmpack.Loader(kits.data("text"))
    with pytest.raises(vlmpack.SettingsError, match="from_pretrained"):
        vlmpack.Loader(kits.data("text"), model="a/name")
    with pytest.raises(vlmpack.UnsupportedModelError, match="processor that belongs"):
        vlmpack.Loader(kits.data("internvl"), model=kits.model("llava"))


def test_ranks_that_cannot_exchange_gradients_are_stopped(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(vlmpack.SettingsError, match="wrap the model in DDP"):
        iter(vlmpack.Loader(kits.data("text"), model=kits.model("text"), check_ranks=False))
