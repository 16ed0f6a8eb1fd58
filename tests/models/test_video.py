"""The conformance suite for video: the processor's ids and pixels, and packed equals alone."""

import pickle

import pytest
import torch
from PIL import Image
from support import chats, tiny, video

import vlmpack
from vlmpack.data.reading import read_item

pytestmark = pytest.mark.parametrize("name", video.FAMILIES)
# What the models' own tools take, where their processors would take every frame.
USUAL = {
    "qwen2-vl": {"fps": 2},
    "qwen2.5-vl": {"fps": 2},
    "llava-onevision": {"num_frames": 32},
    "internvl": {"num_frames": 8},
}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    return [
        video.write(folder / "a.mp4", 7, 2),
        video.write(folder / "b.mkv", 4, 3, size=(48, 80), first=20),
        video.write(folder / "c.mp4", 1, 5, first=40),
        video.write(folder / "long.mp4", 140, 2),
    ]


def load(name, records, **options):
    data = vlmpack.load(records, video.processor(name), on_error="raise", **options)
    data.family.check_model(video.model(name).config)
    return data


def mixed(clips):
    picture = Image.fromarray(video.numbered_frame(99))
    with_image = video.record(clips[1:2], "<image>Which is red?", images=[picture])
    return [
        video.record(clips[:1]),
        video.record([], "<image>And this?", images=[picture]),
        video.record([], "Be brief.", "No"),
        video.record(clips[1:2], num_frames=2),
        with_image,
        video.record(clips[1:3], "Are they alike?"),
        video.record(clips[:1], "What is green?", "Nothing."),
    ]


def from_processor(name, path, processor=None, **settings):
    """The processor gets all frames, and chooses among them itself."""
    frames, metadata = video.read(path)
    content = [{"type": "video", "video": frames}, {"type": "text", "text": "What is it?"}]
    answer = {"role": "assistant", "content": [{"type": "text", "text": "A circle."}]}
    return (processor or video.processor(name)).apply_chat_template(
        [{"role": "user", "content": content}, answer],
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"video_metadata": [metadata], **settings},
    )


def check_equal(data, expected):
    found = chats.collate(data.family, [[read_item(data.index, 0)]])
    assert found["input_ids"].tolist() == expected["input_ids"].tolist()
    assert data.index.tokens[0] == expected["input_ids"].shape[1]
    key = "pixel_values_videos" if "pixel_values_videos" in expected else "pixel_values"
    apart = (found[key].flatten() - expected[key].flatten()).abs().mean()
    assert apart * data.family.video.normalization.std.max() < 0.5
    for key in expected.keys() & {"video_grid_thw", "second_per_grid_ts", "video_position_ids"}:
        torch.testing.assert_close(found[key], torch.as_tensor(expected[key]))


@pytest.mark.parametrize("clip", [0, 1, 3])
def test_ids_and_pixels_are_the_processors_by_default(name, clips, clip):
    usual = USUAL.get(name, {})
    if usual.get("num_frames", 0) > len(video.read(clips[clip])[0]):
        usual = {}
    expected = from_processor(name, clips[clip], **usual)
    check_equal(load(name, [video.record([clips[clip]])]), expected)


@pytest.mark.parametrize("how", [{}, {"fps": 0.2}, {"num_frames": 4}])
def test_the_saved_processor_takes_the_frames_that_were_trained_on(name, how, tmp_path):
    path = video.write(tmp_path / "a.mp4", 100, 5)
    data = load(name, [video.record([path])], **how)
    assert data.index.images[0] <= 40
    data.processor.video_processor.save_pretrained(tmp_path)
    saved = data.processor
    saved.video_processor = type(saved.video_processor).from_pretrained(tmp_path)
    check_equal(data, from_processor(name, path, saved))


def test_a_rate_or_a_count_samples_as_the_processor_does(name, clips):
    records = [video.record([clips[3]])]
    counted = {"num_frames": 4} | ({} if name == "smolvlm2" else {"fps": None})
    check_equal(load(name, records, num_frames=4), from_processor(name, clips[3], **counted))
    # Gemma 4's processor follows its default count even where it is given a rate.
    rate = {"num_frames": 7} if name.startswith("gemma4") else {"fps": 0.1}
    check_equal(load(name, records, fps=0.1), from_processor(name, clips[3], **rate))


@pytest.mark.parametrize("how", [{}, {"share_prefix": True, "batch_size": 2}, {"uint8": True}])
def test_packed_equals_alone(name, clips, how):
    data = load(name, mixed(clips))
    room = int(data.index.tokens.sum()) // how.get("batch_size", 1) + 100
    loader = vlmpack.Loader(data, room, num_workers=0, **how)
    result = vlmpack.verify(vlmpack.use_packed_attention(video.model(name)), loader)
    assert result.passed, str(result)
    assert next(iter(loader)).shares_prefix == ("share_prefix" in how)


def test_shared_gradients_equal_those_of_the_processors_own_input(name, clips):
    records = [video.record(clips[:1])] * 2 + [video.record(clips[1:2])]
    model, reference = vlmpack.use_packed_attention(video.model(name)), video.model(name)
    data = load(name, records)
    (batch,) = vlmpack.Loader(data, 4096, share_prefix=True)
    assert batch.shares_prefix
    model(**batch).loss.backward()
    for sample_id, record in enumerate(records):
        # These clips have fewer frames than the usual counts, so only a rate leaves any out.
        sampling = data.processor if "fps" in USUAL.get(name, ()) else None
        inputs = from_processor(name, record["videos"][0], sampling)
        inputs.pop("video_metadata", None)
        loss = reference(**inputs, labels=data.sample(sample_id)["labels"]).loss
        (loss * data.index.label_tokens[sample_id] / batch.num_label_tokens).backward()
    found, expected = (
        torch.cat([p.grad.flatten() for p in each.parameters() if p.grad is not None])
        for each in (model, reference)
    )
    assert (found - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("kept", [range(7), (0, 2, 3)], ids=["with images", "without"])
def test_every_batch_runs_the_vision_tower_equally_often(name, clips, kept):
    data = load(name, [mixed(clips)[at] for at in kept])
    model, calls = vlmpack.use_packed_attention(video.model(name)), []
    towers = ("visual", "vision_tower", "vision_model", "embed_vision")
    tower = next(getattr(model.model, each) for each in towers if hasattr(model.model, each))
    tower.register_forward_hook(lambda *_: calls.append(1))
    room = int(data.index.tokens.max()) + data.family.dummies(["image", "video"]).room
    counts, seen = set(), []
    for rank in range(2):
        for batch in vlmpack.Loader(data, room, strategy="pad-max", world_size=2, rank=rank):
            calls.clear()
            is_finite = model(**batch).loss.isfinite()
            assert is_finite or (tiny.ignores_loss_arguments(model) and not batch.sample_ids[0])
            counts.add(len(calls))
            seen += batch.sample_ids[0]
    is_one_call = name in ("smolvlm2", "internvl") or len(kept) == 3
    assert counts == {1 if is_one_call else 2}
    assert sorted(seen) == list(range(len(kept)))


def test_a_clip_over_budget_gets_fewer_frames_and_is_listed(name, clips):
    records = [video.record(clips[3:], num_frames=40), video.record(clips[2:3])]
    budget = int(load(name, records, max_frames=4).index.tokens[0]) + 40
    limits = {"max_tokens": budget, "max_images": 8}
    with pytest.warns(vlmpack.VlmpackWarning, match="1 conversations were given fewer frames"):
        data = load(name, records, overlong="fewer_frames", **limits)
    assert [note.id for note in data.shortened] == [0]
    assert 4 <= data.index.images[0] <= 8
    loader = vlmpack.Loader(data, **limits)
    lengths = {i: n for b in loader for i, n in zip(*b.sample_ids, *b.sample_lengths, strict=True)}
    assert lengths == dict(enumerate(data.index.tokens.tolist()))


def test_a_family_that_has_seen_video_can_be_pickled(name, clips):
    data = load(name, [video.record(clips[:1])])
    copy = pickle.loads(pickle.dumps(data))
    torch.testing.assert_close(dict(copy.sample(0)), dict(data.sample(0)))


def test_a_shared_clip_leaves_each_samples_own_image_alone(name, clips):
    pictures = [Image.fromarray(video.numbered_frame(number)) for number in (98, 99)]
    data = load(name, [video.record(clips[:1], "<image>What?", images=[p]) for p in pictures])
    loader = vlmpack.Loader(data, 4096, share_prefix=True, num_workers=0)
    result = vlmpack.verify(vlmpack.use_packed_attention(video.model(name)), loader)
    assert result.passed, str(result)
    assert next(iter(loader)).shares_prefix


def test_batches_by_length_hold_their_dummies_within_the_budget(name, clips):
    data = load(name, mixed(clips)[:3] * 4)
    least = int(data.index.tokens.max()) + data.family.dummies(["image", "video"]).room
    for room in range(least, 3 * least, least // 3):
        batches = vlmpack.Loader(data, room, strategy="by-length", num_workers=0)
        assert max(batch["input_ids"].numel() for batch in batches) <= room
