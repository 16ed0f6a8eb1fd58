"""Choosing, refusing, registering and fingerprinting families."""

import copy
import inspect
import json
import re
from pathlib import Path

import pytest
import torch
import transformers as tf
from support import chats, kits as loaded, sharing, tiny

import vlmpack
from vlmpack import FixedImageProcessor
from vlmpack.compat import transformers_is_before
from vlmpack.errors import SettingsError, UnsupportedModelError, VlmpackWarning
from vlmpack.models import (
    CollateOptions,
    EncodeOptions,
    ImageLayout,
    TiledFamily,
    family_for,
    register_family,
    registry,
)
from vlmpack.models.fingerprint import family_fingerprint
from vlmpack.models.tiny import seeded_model, tiny_idefics3


@pytest.fixture(autouse=True)
def no_registered_families(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", {})


def changed(family, other):
    return {
        key
        for key, value in family_fingerprint(family).items()
        if family_fingerprint(other)[key] != value
    }


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"train_on": "last"}, "labels"),
        ({"allow_special_tokens": ["<s>"]}, "labels"),
        ({"processor_kwargs": {"do_image_splitting": False}}, "image settings"),
        ({"processor_kwargs": {"image_seq_len": 9}}, "image settings"),
        ({"processor_kwargs": {"chat_template": tiny.LLAVA_TEMPLATE}}, "chat template"),
    ],
)
def test_the_fingerprint_names_what_changed(kits, options, name):
    processor, _, family = kits("idefics3")
    assert changed(family, family_for(processor, EncodeOptions(**options))) == {name}


def test_a_familys_tokenizer_is_a_true_copy(kit):
    def described(tokenizer):  # a processor's call sets these two
        return json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": 0, "truncation": 0}

    theirs = getattr(kit.processor, "tokenizer", kit.processor)
    assert described(kit.family.tokenizer) == described(theirs)


def test_a_family_is_untouched_by_later_changes_to_the_processor(kits):
    processor = copy.deepcopy(kits("idefics3").processor)
    processor.tokenizer("earlier use", truncation=True, max_length=3, padding="max_length")
    family = family_for(processor)
    processor.tokenizer.add_tokens(["picture"])
    assert changed(family, family_for(processor)) == {"tokenizer"}
    processor.image_processor.size["longest_edge"] = 32
    processor.chat_template = tiny.LLAVA_TEMPLATE
    family.tokenizer("later use", truncation=True, max_length=3)

    assert changed(family, kits("idefics3").family) == set()
    found, expected = (
        chats.collate(each, [chats.items(each, chats.conversations())])
        for each in (family, kits("idefics3").family)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: family_for(7), "but this is a int"),
        (lambda p: family_for(p.image_processor), "Idefics3ImageProcessor"),
        (
            lambda p: vlmpack.load([chats.ask("?")], tiny.tokenizer_with("</s>")),
            "no default chat template",
        ),
        (lambda p: family_for(Path(__file__).parent), "save_pretrained"),
        (lambda p: family_for(p, EncodeOptions(processor_kwargs={"tiles": 1})), "no setting"),
        (lambda p: EncodeOptions(train_on="user"), "train_on must be"),
        (lambda p: CollateOptions(pixels="slow"), "pixels must be"),
        (lambda p: register_family("X", dict), "subclass"),
        (lambda p: chats.collate(family_for(p), []), "at least one row"),
    ],
)
def test_bad_settings_are_explained(kits, make, message):
    with pytest.raises(SettingsError, match=message):
        make(kits("idefics3").processor)


def test_an_unknown_processor_is_asked_once_for_each_size(kits, monkeypatch):
    with pytest.warns(VlmpackWarning, match="vlmpack verify"):
        family = family_for(kits("general").processor)
    calls, call = [], tf.PixtralProcessor.__call__
    monkeypatch.setattr(
        tf.PixtralProcessor, "__call__", lambda *a, **k: calls.append(1) or call(*a, **k)
    )
    chats.items(family, [chats.ask(chats.image(11 + at % 2, 40), "What?") for at in range(6)])
    assert len(calls) == 2


def test_settings_that_a_family_does_not_follow_go_to_the_general_adapter(kits):
    nearest = EncodeOptions(processor_kwargs={"resample": 0})
    with pytest.warns(VlmpackWarning, match="with these settings"):
        family = family_for(kits("idefics3").processor, nearest)
    sample = chats.conversations()[2]
    batch = chats.collate(family, [chats.items(family, [sample])])
    expected = chats.processed(family.processor, sample)
    assert torch.equal(batch["input_ids"], expected["input_ids"])
    assert torch.equal(batch["pixel_values"], expected["pixel_values"])
    assert chats.encode(family, sample).images == expected["pixel_values"].shape[1]


def test_the_general_adapter_refuses_what_it_would_get_wrong(kits):
    with pytest.raises(UnsupportedModelError, match="with 2 images"):
        family_for(
            kits("llava-onevision").processor, EncodeOptions(processor_kwargs={"resample": 0})
        )


def test_paligemma_is_served_unpacked_and_packed_only_where_that_is_exact():
    unpacked = loaded.loader("paligemma", strategy="by-length", padding=None)
    assert vlmpack.verify(loaded.model("paligemma"), unpacked)
    if "paligemma" not in tiny.FAMILIES:
        with pytest.raises(UnsupportedModelError, match=r"before transformers 5\.27.*by-length"):
            loaded.loader("paligemma")


@pytest.mark.skipif("paligemma" not in tiny.FAMILIES, reason="refused in this transformers")
def test_the_first_paligemma_is_exact_too(kits):
    processor, second, _ = kits("paligemma")
    text = tiny.text_config(processor.tokenizer, model_type="gemma")
    config = tf.PaliGemmaConfig(**second.config.to_dict() | {"text_config": text})
    model = seeded_model(tf.PaliGemmaForConditionalGeneration, config, gain=1.0)
    assert vlmpack.verify(model, loaded.loader("paligemma", 2))
    assert vlmpack.verify(vlmpack.use_packed_attention(model), sharing.loader("paligemma"))


def test_pixtral_keeps_the_identity_that_saved_states_know(kits, monkeypatch):
    family = kits("pixtral").family
    monkeypatch.delitem(registry._BUILT_IN, "PixtralProcessor")
    with pytest.warns(VlmpackWarning, match="no family covers"):
        general = family_for(kits("pixtral").processor)
    assert (family.name, general.name) == ("pixtral", "general")
    assert family_fingerprint(family) == family_fingerprint(general)
    assert family.dummies().tokens == general.dummies().tokens


def test_another_models_processor_is_refused(kits):
    with pytest.raises(UnsupportedModelError, match="takes plain positions"):
        kits("qwen2-vl").family.check_model(kits("llava").model.config)
    with pytest.raises(UnsupportedModelError, match="takes images at token"):
        kits("internvl").family.check_model(kits("llava").model.config)


def test_qwen3_5_is_told_from_qwen3_vl_by_its_folder_or_its_vocabulary(kits, tmp_path):
    kits("qwen3-vl").processor.save_pretrained(tmp_path)
    saved = tf.AutoProcessor.from_pretrained(tmp_path)
    kits("qwen3.5").model.config.save_pretrained(tmp_path)
    for processor in (tmp_path, saved, kits("qwen3.5").processor):
        assert family_for(processor).needs.packed_attention
    assert not kits("qwen3-vl").family.needs.packed_attention


def test_a_tokenizer_taken_from_an_mrope_model_is_refused(kits, tmp_path):
    kits("text").processor.save_pretrained(tmp_path)
    tokenizer = tf.AutoTokenizer.from_pretrained(tmp_path)
    kits("qwen2-vl").model.config.save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match="not only its tokenizer"):
        family_for(tokenizer).needs.check_packing()


def test_the_documented_family_gives_its_processors_ids_and_pixels():
    page = (Path(__file__).parents[2] / "docs/reference/models.md").read_text(encoding="utf-8")
    (example,) = [c for c in re.findall(r"```python\n(.*?)```", page, re.S) if "register" in c]
    assert len(example.splitlines()) <= 40
    exec(example, {"__name__": "example"})

    marks = ("<image>", "<|START_OF_IMG|>", "<|END_OF_IMG|>", "<|IMG_PATCH|>")
    processor = tf.AyaVisionProcessor(
        tf.GotOcr2ImageProcessor(size={"height": 32, "width": 32}),
        tiny.tokenizer_with(*tiny.CHATML_TOKENS, *marks),
        patch_size=16,
        img_size=32,
        chat_template=tiny.chatml("<image>"),
    )
    family = family_for(processor)
    assert family.name == "aya-vision"
    for sample in chats.conversations():
        batch, expected = (
            chats.collate(family, [chats.items(family, [sample])]),
            chats.processed(processor, sample),
        )
        del expected["attention_mask"]
        torch.testing.assert_close({key: batch[key] for key in expected}, expected)


def test_each_hook_that_a_family_overrides_describes_its_arguments_and_result():
    families = {*registry._BUILT_IN.values(), registry.NanoVLMFamily}
    overridden = {name for each in families for name in vars(each) if not name.startswith("_")}
    for name in sorted(overridden.intersection(dir(TiledFamily))):
        if inspect.isroutine(hook := getattr(TiledFamily, name)):
            text, signature = inspect.getdoc(hook), inspect.signature(hook)
            arguments = set(signature.parameters) - {"self"}
            assert set(re.findall(r"^    \**([a-z]\w*):", text, re.MULTILINE)) == arguments, name
            assert "Returns:" in text or not (arguments and signature.return_annotation), name


def test_a_registered_family_that_miscounts_is_refused(kits):
    class OneTooMany(TiledFamily):
        def layout(self, size, *, alone):
            return ImageLayout(parts=(17,))

    register_family(tf.LlavaProcessor, OneTooMany)
    with pytest.raises(UnsupportedModelError, match="OneTooMany doesn't fit LlavaProcessor"):
        family_for(kits("llava").processor)


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("qwen2-vl", "max_pixels", 64),
        ("qwen3-vl", "min_pixels", 200),
        ("gemma3", "size", 16),
        ("idefics3", "do_image_splitting", False),
    ],
)
def test_a_setting_assigned_after_construction_is_followed(kits, name, setting, value):
    processor = copy.deepcopy(kits(name).processor)
    setattr(processor.image_processor, setting, value)
    if setting.endswith("_pixels") and transformers_is_before(5, 17):  # which ignores a lone one
        with pytest.raises(UnsupportedModelError, match="pass the change in processor_kwargs"):
            family_for(processor)
        return
    family = family_for(processor)
    assert changed(family, kits(name).family) == {"image settings"}
    for sample in (chats.ask(chats.image(*size), "What?") for size in [(9, 8), (300, 200)]):
        batch = chats.collate(family, [chats.items(family, [sample])])
        expected = chats.processed(processor, sample)
        assert torch.equal(batch["input_ids"], expected["input_ids"])
        assert batch["pixel_values"].numel() == expected["pixel_values"].numel()


def test_a_built_in_family_is_refused_where_only_large_images_differ(kits, monkeypatch):
    resize = tf.Qwen2VLImageProcessor.resize

    def lopsided(self, images, *args, **kwargs):
        return resize(self, images[..., :400, :], *args, **kwargs)

    if transformers_is_before(5, 17):
        pytest.skip("the new size is chosen before this method is called")
    processor = kits("qwen2-vl").processor
    monkeypatch.setattr(tf.Qwen2VLImageProcessor, "resize", lopsided)
    with pytest.raises(UnsupportedModelError, match="4200 x 4100"):
        family_for(processor)


def test_internvl_is_refused_if_its_processors_own_settings_go_unseen(kits, monkeypatch):
    processor = kits("internvl").processor
    monkeypatch.setattr("vlmpack.models.families.processor.image_overrides", lambda _: {})
    with pytest.raises(UnsupportedModelError, match="InternVLFamily doesn't fit"):
        family_for(processor)


def test_gemma_3s_trials_reach_the_default_crops(kits, monkeypatch):
    crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 256}
    options = EncodeOptions(processor_kwargs=crops)
    assert family_for(kits("gemma3").processor, options).name == "gemma3"
    monkeypatch.setattr(registry.Gemma3Family, "_crops", lambda self, image: [])
    with pytest.raises(UnsupportedModelError, match="1300 x 600"):
        family_for(kits("gemma3").processor, options)


@pytest.mark.parametrize("make", [lambda tokenizer: tokenizer, FixedImageProcessor])
def test_a_tokenizer_that_does_more_than_its_backend_is_refused(kits, monkeypatch, make):
    tokenizer = copy.deepcopy(kits("text").processor)
    tokenizer.split_special_tokens = True  # which vlmpack does for the texts alone
    family_for(make(tokenizer))
    call = type(tokenizer).__call__
    monkeypatch.setattr(type(tokenizer), "__call__", lambda s, t, **k: call(s, t + "!", **k))
    with pytest.raises(UnsupportedModelError, match="ids differ"):
        family_for(make(tokenizer))


def test_a_processor_that_needs_tensors_gets_the_general_adapter():
    marks = ["<IMG_START>", "<IMG_ATOM>", "<IMG_GRID>", "<IMG_COL>", "<IMG_ROW>", "<IMG_END>"]
    processor = tf.Ovis2Processor(
        tf.Ovis2ImageProcessor(size={"height": 16, "width": 16}),
        tiny.tokenizer_with("<|im_end|>", "<|im_start|>", "<image>", *marks),
        chat_template=tiny.chatml("<image>"),
        image_seq_length=4,
    )
    with pytest.warns(VlmpackWarning, match="Ovis2Processor"):
        family = family_for(processor)
    sample = chats.ask(chats.image(50, 20), "What?")
    batch = chats.collate(family, [chats.items(family, [sample])])
    assert torch.equal(batch["input_ids"], chats.processed(processor, sample)["input_ids"])


def test_the_demo_model_is_repeatable_and_leaves_the_global_generator_alone():
    state = torch.random.get_rng_state()
    processor, model = tiny_idefics3(["a red square"] * 2)
    assert torch.equal(torch.random.get_rng_state(), state)
    with torch.random.fork_rng(devices=[]):
        torch.rand(1)
        again, same = tiny_idefics3(["a red square"] * 2)
    torch.testing.assert_close(model.state_dict(), same.state_dict(), atol=0, rtol=0)
    family = family_for(processor)
    assert family_fingerprint(family) == family_fingerprint(family_for(again))
    assert len(processor.tokenizer(" square").input_ids) == 1
    assert model(
        **chats.collate(family, [chats.items(family, chats.conversations())])
    ).loss.isfinite()


def test_a_processor_may_be_assembled_around_a_text_models_tokenizer(kits, tmp_path):
    whole = kits("qwen2-vl").processor
    whole.tokenizer.save_pretrained(tmp_path)
    tf.LlamaConfig().save_pretrained(tmp_path)  # plain positions, unlike Qwen2-VL's
    assembled = copy.deepcopy(whole)
    assembled.tokenizer = tf.AutoTokenizer.from_pretrained(tmp_path)
    assert assembled.tokenizer.name_or_path == str(tmp_path)
    assert family_for(assembled).grid_positions

    tf.Qwen3_5Config().save_pretrained(tmp_path)  # but a vision model's configuration counts
    assert family_for(assembled).needs.packed_attention
