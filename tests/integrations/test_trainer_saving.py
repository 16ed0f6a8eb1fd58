"""The processor that the trainers save, and the models and base classes that they refuse."""

import peft
import pytest
import torch
import transformers
import trl
from PIL import Image
from support import data as tiny, kits, pairs, tiny as families, video
from support.training import ONE_STEP, SAVING, both

import vlmpack


def ids_by(processor):
    chat = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Red."}]},
    ]
    text = processor.apply_chat_template(chat)
    return list(processor(text=[text], images=[[Image.new("RGB", (90, 30))]])["input_ids"][0])


@pytest.mark.parametrize(
    ("kind", "family", "change", "part"),
    [
        ("trainer", "idefics3", {"do_image_splitting": False}, None),
        ("sft", "idefics3", {"do_image_splitting": False}, None),
        ("sft", "qwen2-vl", {"size": {"shortest_edge": 64, "longest_edge": 256}}, "tokenizer"),
        ("trainer", "internvl", {"crop_to_patches": False}, "tokenizer"),
    ],
)
def test_the_processor_that_was_trained_with_is_saved(kind, family, change, part, make, tmp_path):
    original, model = families.build(family)
    change = change | {"chat_template": "Be brief. " + original.chat_template}
    data = vlmpack.load(kits.records(), original, processor_kwargs=change)
    given = {"train_dataset": data, "processing_class": part and getattr(original, part)}
    trainer = make(kind, SAVING | {"max_steps": 1}, model=model, **given)
    trainer.train()
    trainer.save_model(str(tmp_path / "final"))
    assert len(ids_by(data.processor)) < len(ids_by(original))
    for folder in ("checkpoint-1", "final"):
        saved = transformers.AutoProcessor.from_pretrained(tmp_path / folder)
        assert saved.chat_template == change["chat_template"]
        assert ids_by(saved) == ids_by(data.processor)
    assert (vlmpack.load(kits.records(), saved).index.tokens == data.index.tokens).all()
    make(kind, model=model, train_dataset=data, processing_class=saved)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda p: setattr(p, "chat_template", "." + p.chat_template), "chat template"),
        (lambda p: setattr(p.image_processor, "image_mean", [0.1] * 3), "image_mean"),
        (lambda p: setattr(p, "image_seq_len", 9), "image_seq_len"),
        (lambda p: p.tokenizer.add_tokens(["<box>"]), "tokenizer"),
    ],
)
def test_another_processor_is_refused(change, named, make):
    processor, model = families.build("idefics3")
    given = {"model": model, "train_dataset": kits.data("idefics3"), "processing_class": processor}
    processor.tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    trainer = make(**given)
    change(processor)
    for attempt in (trainer.train, lambda: make(**given)):
        with pytest.raises(vlmpack.SettingsError, match=f"in: {named}"):
            attempt()


def test_a_processor_with_other_video_settings_is_refused_for_video(make, tmp_path):
    clip = {"video": [Image.new("RGB", (16, 16))] * 2, "question": "What?", "answer": "Black."}
    data = vlmpack.load([clip], video.processor("qwen2-vl"))
    data.processor.save_pretrained(tmp_path / "saved")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "saved")
    given = {"model": video.model("qwen2-vl"), "train_dataset": data, "processing_class": processor}
    make(**given)
    processor.video_processor.max_frames = 3
    with pytest.raises(vlmpack.SettingsError, match=r"in: video_processor\.max_frames"):
        make(**given)
    make(**given | {"train_dataset": vlmpack.load(kits.records(), data.processor)})  # no video


@pytest.mark.parametrize(
    ("family", "size"), [("idefics3", {"tiling": False}), ("qwen2-vl", {"max_pixels": 256})]
)
@pytest.mark.parametrize("is_given", [False, True])
def test_image_sizes_set_for_all_the_data_are_saved(family, size, is_given, make, tmp_path):
    processor = kits.processor(family)
    data = vlmpack.load(kits.records(), processor, **size)
    given = {"model": kits.model(family), "train_dataset": data}
    make(processing_class=processor if is_given else None, **given).save_model(str(tmp_path))
    saved = transformers.AutoProcessor.from_pretrained(tmp_path)
    assert ids_by(saved) != ids_by(processor)
    assert (vlmpack.load(kits.records(), saved).index.tokens == data.index.tokens).all()
    make(processing_class=saved, **given)


def test_changing_a_datasets_processor_does_not_change_the_dataset(data):
    data.processor.image_processor.do_normalize = False
    assert data.processor.image_processor.do_normalize


@pytest.mark.parametrize("autocast", [False, True])
def test_weights_that_would_round_updates_away_are_trained_in_float32(autocast, train):
    def share_moved(**keywords):
        model = tiny.model().to(torch.bfloat16)
        model.model.vision_model.requires_grad_(False)
        before = model.lm_head.weight.detach().float()
        arguments = {"max_steps": 1, "learning_rate": 1e-6, "bf16": autocast}
        train("trainer", arguments, model=model, **keywords)
        return (model.lm_head.weight != before).float().mean()

    assert share_moved(keep_dtype=True) < 0.1 < 0.9 < share_moved()


@pytest.mark.parametrize("name", ["RewardTrainer", *["GRPOTrainer"] * pairs.HAS_TRAINER])
def test_the_mixin_refuses_trls_trainers_by_name(name, data):
    mine = type("Mine", (vlmpack.PackingMixin, getattr(trl, name)), {})
    with pytest.raises(vlmpack.SettingsError, match=f"cannot drive TRL's {name}"):
        mine(tiny.model(), train_dataset=data, max_tokens=400)


@both
@pytest.mark.parametrize("method", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_adapters_that_go_before_the_row_are_refused(kind, method, make):
    config = method(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(kits.model("text"), config)
    given = {"train_dataset": kits.data("text"), "processing_class": None}
    if kind == "sft":
        given |= {"model": kits.model("text"), "peft_config": config}
    with pytest.raises(vlmpack.UnsupportedModelError, match=method.__name__):
        make(kind, {"gradient_checkpointing": False}, **{"model": model} | given)
    with pytest.raises(vlmpack.UnsupportedModelError, match=method.__name__):
        vlmpack.use_packed_attention(model)


def test_a_base_class_without_a_method_that_is_overridden_is_refused(make, monkeypatch):
    classes = vlmpack.SFTTrainer.__mro__
    ours = {name for cls in classes if "vlmpack" in cls.__module__ for name in vars(cls)}
    overridden = {name for name in ours & {*dir(trl.SFTTrainer)} if not name.startswith("__")}
    overridden = {name for name in overridden if callable(getattr(trl.SFTTrainer, name))}
    assert {"_prepare_dataset", "_prepare_inputs", "get_batch_samples"} <= overridden
    model = tiny.model()
    for name in {*overridden, "get_tp_size"}:
        with monkeypatch.context() as patch:
            for base in trl.SFTTrainer.__mro__:
                if name in vars(base):
                    patch.delattr(base, name)
            with pytest.raises(vlmpack.SettingsError, match=f"no base class with {name}"):
                vlmpack.SFTTrainer(model)


def test_a_base_class_whose_method_takes_other_arguments_is_refused(make, monkeypatch):
    def swapped(self, num_batches, epoch_iterator, device): ...

    monkeypatch.setattr(transformers.Trainer, "get_batch_samples", swapped)
    with pytest.raises(vlmpack.SettingsError, match=r"get_batch_samples takes \(self, num_batches"):
        make()


def test_a_trainer_that_divides_the_weighted_loss_again_is_stopped(train, monkeypatch):
    step = transformers.Trainer.training_step

    def divided(self, model, inputs, num_items_in_batch=None):
        return step(self, model, inputs, num_items_in_batch) / 3

    monkeypatch.setattr(transformers.Trainer, "training_step", divided)
    with pytest.raises(vlmpack.SettingsError, match="divides a weighted loss"):
        train(arguments=ONE_STEP)


def test_a_trainer_that_draws_steps_of_another_size_is_stopped(train):
    class Shifted(vlmpack.Trainer):
        def get_batch_samples(self, epoch_iterator, num_batches, device):
            batches, total = super().get_batch_samples(epoch_iterator, num_batches, device)
            return [*batches[1:], *batches[:1]], total

    with pytest.raises(vlmpack.SettingsError, match="steps are not the loader's"):
        train(arguments=ONE_STEP, trainer_class=Shifted)


def test_a_stream_s_image_sizes_are_saved_too(make, tmp_path):
    data = vlmpack.stream(kits.records(), tiny.processor(), 400, tiling=False)
    make("trainer", {"max_steps": 1}, train_dataset=data, max_tokens=None).save_model(str(tmp_path))
    assert not transformers.AutoProcessor.from_pretrained(
        tmp_path
    ).image_processor.do_image_splitting
