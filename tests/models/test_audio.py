"""Audio's tokens and features against the processors'. The conformance suite has the gradients."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
import trl
from support import chats, tiny, video
from support.chats import RATE, ask, clip
from support.tiny_parts import tokenizer_with

import vlmpack
from vlmpack.errors import BadRecordError, UnsupportedModelError
from vlmpack.loading.preparing import prepare_model
from vlmpack.models import CollateOptions, family_for
from vlmpack.models.guards import unguarded

# Around the edges of a frame, of the extractors' padding, of a token and of a second.
EDGES = [edge + step for edge in (160, 512, 640, 960, 2560, 16_000) for step in (-1, 0, 1, 161)]


def assert_same_as_processor(family, processor, length):
    sample = ask(clip(length), "What?")
    found = chats.collate(family, [chats.items(family, [sample])])
    expected = chats.processed(processor, sample)
    assert torch.equal(found["input_ids"], expected["input_ids"]), length
    names = [name for name in expected if "feature" in name]
    assert names
    for name in names:
        width = found[name].shape[-1]
        torch.testing.assert_close(found[name], expected[name][..., :width], atol=1e-5, rtol=0)
        assert "mask" not in name or not expected[name][..., width:].any()


@pytest.mark.filterwarnings("error::FutureWarning:vlmpack")
def test_ids_and_features_are_the_processors_for_any_length(audio_kit):
    family = family_for(audio_kit.processor)
    most = family.audio.most_samples or 4 * RATE
    edges = [most - 401, most - 199, most - 1, most] + [most + 1] * (not family.audio.most_samples)
    for length in (1, *EDGES, *edges):
        encoded = chats.try_encode(family, ask(clip(length), "What?"))
        if isinstance(encoded, BadRecordError):
            assert encoded.cause == "audio too short"
            assert length < family.audio.least_samples < RATE / 10
        else:
            assert not encoded.overrun
            assert_same_as_processor(family, audio_kit.processor, length)


@pytest.mark.parametrize(
    "settings",
    [
        {"preemphasis": 0.9, "preemphasis_htk_flavor": False, "input_scale_factor": 3.0},
        {"preemphasis": 0.5, "per_bin_mean": [0.5] * 128, "per_bin_stddev": [2.0] * 128},
    ],
)
@pytest.mark.parametrize("name", ["gemma4-audio", "gemma3n-audio"])
def test_the_extractors_settings_are_followed(kits, name, settings):
    processor = copy.copy(kits(name).processor)
    processor.feature_extractor = type(processor.feature_extractor)(**settings)
    assert_same_as_processor(family_for(processor), processor, 12_345)


def test_features_that_are_not_the_processors_are_refused(kits):
    processor = copy.copy(kits("qwen2-audio").processor)
    processor.feature_extractor = copy.copy(processor.feature_extractor)
    processor.feature_extractor.dither = 0.1
    with (
        pytest.raises(UnsupportedModelError, match="input_features differ"),
        torch.random.fork_rng(),
    ):
        chats.encode(family_for(processor), ask(clip(RATE), "What?"))


@pytest.mark.parametrize("name", ["gemma3n-audio", "qwen3-omni"])
@torch.no_grad()
def test_only_a_prepared_encoder_is_deaf_to_the_padding_of_its_batch(kits, name):
    processor, _, family = kits(name)
    if name not in tiny.AUDIO_FAMILIES:
        with pytest.raises(UnsupportedModelError, match="hear each other"):
            chats.encode(family, ask(clip(RATE), "What?"))
        return
    stock = tiny.build(name, stock=True)[1]
    prepared = vlmpack.use_packed_attention(copy.deepcopy(stock))
    samples = [ask(clip(length), "What?") for length in (8_400, 50_000, 3_500, 900, 16_000, 18_900)]
    alone = torch.cat([stock(**chats.processed(processor, each)).logits for each in samples], 1)
    batch = chats.collate(family, [chats.items(family, samples)])
    assert (prepared(**batch).logits - alone).abs().max() < 1e-4
    plain = batch | {"position_ids": unguarded(batch["position_ids"])}
    assert (stock(**plain).logits - alone).abs().max() > 1e-3
    with pytest.raises(UnsupportedModelError, match="use_packed_attention"):
        stock(**batch)

    family = prepare_model(stock, family, {"strategy": "pad"}).family
    rows = [[item] for item in chats.items(family, samples)]
    padded = chats.collate(family, rows, options=CollateOptions(unpacked=True))
    assert (stock(**padded).logits[padded["attention_mask"].bool()] - alone[0]).abs().max() < 1e-4


@torch.no_grad()
def test_a_stock_model_never_rounds_a_video_s_positions_down(tmp_path):
    processor, stock = tiny.build("qwen3-omni", stock=True)
    film = str(video.write(tmp_path / "a.mp4", frames=21, fps=7))
    data = vlmpack.load([{"video": film, "question": "What?", "answer": "Red."}], processor)
    (packed,) = vlmpack.Loader(data, 2048, num_workers=0)
    assert "position_fractions" in packed
    with pytest.raises(UnsupportedModelError, match="use_packed_attention"):
        stock(**packed)
    (padded,) = vlmpack.Loader(data, 2048, strategy="pad", batch_size=2, num_workers=0)
    torch.testing.assert_close(
        stock(**padded).logits[padded["attention_mask"].sum(1).argmax()],
        vlmpack.use_packed_attention(stock)(**packed).logits[0],
    )


def test_a_clip_that_the_processor_would_cut_reaches_no_batch(audio_kit):
    family = audio_kit.family
    if (most := family.audio.most_samples) is None:
        one, two = (chats.encode(family, ask(clip(n * 32 * RATE), "?")) for n in (1, 2))
        assert (two.overrun, two.image_tokens) == (0, 2 * one.image_tokens)
        return
    (item,) = chats.items(family, [ask(clip(RATE), clip(most + 1), "What?")])
    assert item.encoded.overrun == 1
    with pytest.raises(BadRecordError, match="audio too long"):
        chats.collate(family, [[item]])


def test_dummies_run_every_encoder_once_and_change_nothing(audio_kit):
    family, model = audio_kit.family, copy.deepcopy(audio_kit.model).train()
    kinds = [kind for kind in ("image", "audio") if kind in family.token_ids]
    dummies = family.dummies(kinds)
    options = CollateOptions(dummy_image=True, dummy_kinds=dummies.kinds)
    used = []
    for sample in chats.spoken(images="image" in kinds)[:3]:
        rows = [chats.items(family, [sample])]
        batch = chats.collate(family, rows, options=options)
        room = dummies.room - dummies.tokens * bool(sample.media)
        assert batch["input_ids"].shape[1] <= rows[0][0].encoded.tokens + room
        loss = model(**batch).loss
        torch.testing.assert_close(loss, model(**chats.collate(family, rows)).loss)
        found = torch.autograd.grad(loss, trained(model), allow_unused=True)
        used.append([each is not None for each in found])
    assert used[0] == used[1] == used[2]


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def test_voxtral_takes_no_system_prompt_beside_audio(kits):
    turns = chats.turn("system", "Be brief."), *ask(clip(RATE), "What?").turns
    assert "no system prompt" in str(chats.try_encode(kits("voxtral").family, chats.chat(*turns)))


def test_a_model_without_audio_refuses_a_clip(kits):
    assert "no audio" in str(chats.try_encode(kits("qwen2-vl").family, ask(clip(RATE), "What?")))


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v9"])
def test_gemma4_with_its_real_template(kits, name):
    path = Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja"
    if not path.exists():
        pytest.skip("this TRL does not ship that template")
    marks = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    marks |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokenizer = tokenizer_with("<turn|>", "<|turn>", *marks.values(), extra_special_tokens=marks)
    tiny_one = kits("gemma4-audio").processor
    parts = tiny_one.feature_extractor, tiny_one.image_processor, tokenizer
    processor = tf.Gemma4Processor(*parts, tiny_one.video_processor, path.read_text())
    family = family_for(processor)
    for sample in chats.spoken(images=True):
        encoded = chats.encode(family, sample)
        expected = chats.processed(processor, sample)["input_ids"][0]
        assert np.array_equal(encoded.expanded().ids, expected)
        answers = [f"{turn.text}<turn|>" for turn in sample.turns if turn.role == "assistant"]
        assert chats.trained_texts(family, encoded) == answers
