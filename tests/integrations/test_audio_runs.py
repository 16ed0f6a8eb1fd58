"""Audio from records to gradients: sharing, pairs, sound in video, limits, ranks and commands."""

import json
from functools import cache, partial

import numpy as np
import pytest
import torch
import transformers as tf
import trl
from support import kits, pairs, recordings, rl, tiny, video
from support.data import write_jsonl
from support.kits import spoken
from support.processes import TESTS, torchrun

import vlmpack
from vlmpack.data.reading import read_item

families = pytest.mark.parametrize("name", tiny.AUDIO_FAMILIES)
omnis = pytest.mark.parametrize("name", [name for name in tiny.AUDIO_FAMILIES if "omni" in name])


def asked(samples, question="What is said?"):
    turns = [{"role": "user", "content": f"<audio>{question}"}]
    turns += [{"role": "assistant", "content": "A red square."}]
    return {"messages": turns, "audio": spoken(samples)}


def spoken_pairs():
    answers = {"chosen": "It is green.", "rejected": "No"}
    sides = {side: [{"role": "assistant", "content": text}] for side, text in answers.items()}
    return [{"prompt": asked(n)["messages"][:1], "audio": spoken(n), **sides} for n in (3500, 9000)]


def ids_in(batches):
    return sorted(each for batch in batches for row in batch.sample_ids for each in row)


@families
def test_a_shared_clip_is_encoded_once_and_changes_no_gradient(name):
    records = [asked(n, q) for n in (8_400, 40_001) for q in ("What?", "Why?", "Is it green?")]
    model, data = kits.model(name), vlmpack.load(records, kits.processor(name))
    loader = vlmpack.Loader(data, model=model)
    (batch,) = loader
    assert batch.shares_prefix and len(batch["input_features"]) == 2
    result = vlmpack.verify(model, loader)
    assert result and result.step and not result.notes, result


@families
def test_a_pairs_answers_are_scored_as_they_are_alone(name):
    model = kits.model(name)
    loader = vlmpack.Loader(vlmpack.load(spoken_pairs(), kits.processor(name)), model=model)
    (batch,) = loader
    assert len(batch["input_features"]) == 2
    result = vlmpack.verify(model, loader)
    assert result and not result.notes, result


@pytest.mark.parametrize(
    ("fault", "evidence"),
    [
        (lambda features: features.flip(0), "differ from the processor's"),
        (lambda features: features * 2, "differ from the processor's"),
        (lambda features: features[:-1], "missing from the batch"),
    ],
)
def test_verify_finds_features_that_are_not_the_samples(fault, evidence):
    def prepare(batch):
        return {**batch, "input_features": fault(batch["input_features"])}

    name = "gemma4-audio"
    result = vlmpack.verify(kits.model(name), kits.loader(name), prepare=prepare)
    assert result.faults == ("audio",) and evidence in str(result)


def test_verify_finds_an_encoder_in_which_clips_hear_each_other():
    model = kits.model("voxtral")
    tower = next(each for path, each in model.named_modules() if path.endswith("tower.conv2"))
    tower.register_forward_hook(lambda _, __, output: output + output.mean(0) - output)
    assert vlmpack.verify(model, kits.loader("voxtral")).faults == ("audio",)


@cache
def film(folder, frames, rate):
    return video.write(folder / f"{frames}-{rate}.mp4", frames, rate, sound=True)


@omnis
@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_a_video_and_its_sound_are_interleaved_as_by_the_processor(name, train_on, tmp_path):
    def record(path, question="What?", **more):
        turns = [("user", f"<video>{question}"), ("assistant", "It is green.")]
        messages = [{"role": role, "content": text} for role, text in turns]
        return {"messages": messages, "video": path, "use_audio_in_video": True} | more

    # Steps of 1 s and of 1.25 s, and sound that ends before the frames and after them.
    long, uneven, short = (film(tmp_path, *each) for each in ((20, 4), (10, 4), (2, 4)))
    records = [record(long), record(long, "Why?"), record(long, use_audio_in_video=False)]
    records += [record(uneven), record(short), asked(9000)]
    processor, model = kits.processor(name), kits.model(name)
    data = vlmpack.load(records, processor, train_on=train_on, video_max_pixels=128 * 128)
    loader = vlmpack.Loader(data, model=model)
    (batch,) = loader
    assert len(batch["input_features"]) == (4 if train_on == "assistant" else 5)
    assert ("position_fractions" in batch) == (name == "qwen3-omni")
    result = vlmpack.verify(model, loader)
    assert result and not [note for note in result.notes if "lone row" in note], result


@omnis
def test_a_video_gets_the_processors_own_limits(name, tmp_path):
    turns = [{"role": "user", "content": "<video>What?"}, {"role": "assistant", "content": "No"}]
    data = vlmpack.load([{"messages": turns, "video": film(tmp_path, 4, 4)}], kits.processor(name))
    (part,) = read_item(data.index, 0).media
    assert np.prod(part.pixels.shape[1:3]) >= 128 * 28 * 28


@pytest.mark.parametrize("name", ["gemma3n-audio", "qwen2-audio"])
def test_a_clip_that_would_be_cut_is_over_budget(name):
    processor, records = kits.processor(name), [asked(9000), asked(80_000), asked(64_000)]
    data = vlmpack.load(records, processor)
    for make in (
        partial(vlmpack.Loader, data, 512),
        partial(vlmpack.stream, records, processor, 512),
    ):
        with pytest.raises(vlmpack.SettingsError, match=r'1 s longer than the model.*"skip"'):
            list(make())
        with pytest.warns(vlmpack.VlmpackWarning, match="longer than the model takes"):
            assert ids_in(loader := make(overlong="skip")) == [0, 2]
        assert [each.id for each in loader.skipped] == [1]


def test_dividing_keeps_the_exchanges_beside_a_clip_that_would_be_cut():
    parts = [asked(9000), asked(80_000), asked(7000)]
    record = {"messages": [turn for each in parts for turn in each["messages"]]}
    record["audios"] = [each["audio"] for each in parts]
    with pytest.warns(vlmpack.VlmpackWarning):
        data = vlmpack.load(
            [record], kits.processor("qwen2-audio"), overlong="divide", max_tokens=512
        )
        (batch,) = vlmpack.Loader(data, 512, overlong="skip")
    assert sorted(batch["feature_attention_mask"].sum(1).tolist()) == [44, 57]


def test_rows_and_ranks_are_filled_by_the_windows_that_the_encoder_runs():
    records = [asked(2000 + 977 * n, f"What is {n}?") for n in range(60)]
    data = vlmpack.load(records, kits.processor("qwen2-audio"))
    ranks = [vlmpack.Loader(data, 512, rank=rank, world_size=2, grad_accum=2) for rank in (0, 1)]
    counts = [[len(batch["input_features"]) for batch in loader] for loader in ranks]
    assert ranks[0].settings.max_images == 10 >= max(*counts[0], *counts[1])
    steps = np.array(counts).reshape(2, -1, 2).sum(2)
    assert np.ptp(steps, axis=0).max() <= 1


def test_a_stream_prepares_for_the_audio_in_its_first_records():
    processor = kits.processor("gemma4-audio")
    texts = [{"question": f"Is it {n}?", "answer": "No"} for n in range(8)]

    def batches(records, **how):
        how |= {"window": 4, "rank": 0, "world_size": 2, "check_ranks": False}
        return list(vlmpack.stream(records, processor, 128, **how))

    early, late = [asked(9000), *texts], [*texts, *[asked(9000)] * 2]
    for batch in batches(early) + batches(late, dummy_audio=True):
        assert "input_features" in batch and "pixel_values" in batch
    with pytest.raises(vlmpack.SettingsError, match="dummy_audio=True"):
        batches(late)


def test_a_transform_leaves_audio_alone():
    (plain,), (changed,) = (
        kits.loader("gemma4-audio", **how)
        for how in ({}, {"transform": lambda image, _: image.rotate(180)})
    )
    assert torch.equal(plain["input_features"], changed["input_features"])
    assert not torch.equal(plain["pixel_values"], changed["pixel_values"])


def test_a_mixture_of_every_kind_keeps_two_ranks_in_step(tmp_path):
    video.write(tmp_path / "film.mp4", 4, 4, sound=True)
    torchrun(2, TESTS / "integrations/job_audio.py", tiny.folder("qwen2.5-omni"), tmp_path)
    for kind in ("ddp", "fsdp2"):
        assert json.loads((tmp_path / f"{kind}.json").read_text()) < 1e-4


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = [
        asked(0, f"What is {n}?") | {"audio": recordings.write(f"{n}.wav", 5000 + 900 * n, seed=n)}
        for n in range(6)
    ]
    return write_jsonl(tmp_path / "spoken.jsonl", records)


@pytest.fixture(scope="module")
def whole_omni(tmp_path_factory):
    """Saved as on the hub, where the thinker is a part of the checkpoint."""
    folder, (processor, thinker) = tmp_path_factory.mktemp("omni"), tiny.build("qwen2.5-omni")
    config = tf.Qwen2_5OmniConfig(
        thinker_config=thinker.config.to_dict(), enable_audio_output=False
    )
    model = tf.Qwen2_5OmniForConditionalGeneration(config)
    model.thinker.load_state_dict(thinker.state_dict())
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    torch.save({}, folder / "spk_dict.pt")
    return str(folder)


def test_a_whole_omni_models_name_stands_for_its_thinker(whole_omni, files, command_line):
    data, thinker = vlmpack.load(files, whole_omni), kits.model("qwen2.5-omni")
    with pytest.raises(vlmpack.UnsupportedModelError, match=r"model\.thinker"):
        vlmpack.Loader(
            data, model=tf.Qwen2_5OmniForConditionalGeneration.from_pretrained(whole_omni)
        )
    args = trl.SFTConfig("sft", max_steps=1, use_cpu=True, bf16=False, report_to="none")
    trainer = vlmpack.SFTTrainer(whole_omni, args, train_dataset=data)
    torch.testing.assert_close(trainer.model.state_dict(), thinker.state_dict())
    trainer.train()
    trainer.save_model()
    torch.testing.assert_close(tiny.load("sft")[1].state_dict(), trainer.model.state_dict())
    status, printed, errors = command_line("train", files, "--model", whole_omni, "--max-steps", 1)
    assert status == 0, printed + errors


@pytest.mark.skipif(not rl.IS_SUPPORTED, reason="vlmpack's GRPOTrainer needs another TRL")
@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
def test_with_rewards_the_policy_and_the_reference_are_thinkers(method, whole_omni, tmp_path):
    args = getattr(trl, f"{method}Config")(str(tmp_path), **rl.USUAL | {"beta": 0.1})
    trainer = getattr(vlmpack, f"{method}Trainer")(whole_omni, rl.reward, args, rl.prompts((0,)))
    for model in (trainer.model, trainer.ref_model):
        torch.testing.assert_close(model.state_dict(), kits.model("qwen2.5-omni").state_dict())
    assert trainer.train().global_step == 2


@pytest.mark.skipif(not pairs.HAS_TRAINER, reason="DPOTrainer needs TRL 1")
@pytest.mark.parametrize("name", ["whole", "qwen2-audio"])
def test_dpo_starts_from_equal_models(name, whole_omni, tmp_path):
    folder = whole_omni if name == "whole" else str(tiny.folder(name))
    args = trl.DPOConfig(str(tmp_path), max_steps=1, use_cpu=True, bf16=False, report_to="none")
    trainer = vlmpack.DPOTrainer(
        folder, args=args, train_dataset=vlmpack.load(spoken_pairs(), folder)
    )
    assert trainer.train().training_loss == pytest.approx(np.log(2), abs=1e-5)


@pytest.mark.parametrize("name", ["qwen2-audio", "voxtral", tiny.AUDIO_FAMILIES[-1]])
def test_the_commands_load_an_audio_model_by_its_name(name, files, command_line):
    model = ["--model", tiny.folder(name)]
    for words in (
        ["verify", *model],
        ["verify", files, *model],
        ["fit", files, *model, "--most-tokens", 256],
        ["train", files, *model, "--max-steps", 2, "--learning-rate", 0.01],
    ):
        status, printed, errors = command_line(*words)
        assert status == 0, printed + errors
    assert type(tf.AutoProcessor.from_pretrained("trainer_output")) is type(kits.processor(name))
