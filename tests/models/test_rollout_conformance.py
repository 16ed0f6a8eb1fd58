"""Every family gives each rollout of a tree the values and the gradient that it gets alone."""

import pytest
import torch
from support import chats, kits, rollouts, tiny, video
from support.rollouts import picture, prompt, words

import vlmpack
from vlmpack.compat import with_tracks

pytestmark = pytest.mark.filterwarnings("ignore:no family covers", "ignore:this model can hand")
families = pytest.mark.parametrize("name", tiny.FAMILIES)


def tokens_in(batches):
    return sum(row[-1].end for batch in batches for row in batch.segments if row)


@families
def test_episodes_with_raw_or_processed_media(name):
    processor, model = kits.processor(name), kits.model(name).train()
    episodes = rollouts.episodes(processor)
    expected, lengths = rollouts.expected_of(model, episodes), [len(e.ids) for e in episodes]

    raw = [each.rollout() for each in episodes]
    whole = vlmpack.pack_rollouts(raw, processor, model=model, pixels="exact")
    assert len(whole) == 1 and tokens_in(whole) < 0.6 * sum(lengths)
    rollouts.assert_as_alone(model, whole, expected)

    tiny.enable_checkpointing(model)
    processed = [each.rollout(processed=True) for each in episodes]
    if name != "general":  # whose processed images cannot be told apart
        assert tokens_in(vlmpack.pack_rollouts(processed, processor, model=model)) <= tokens_in(
            whole
        )
    options = {"max_tokens": max(lengths), "batch_size": 2}
    divided = vlmpack.pack_rollouts(processed, processor, model=model, **options)
    assert len(divided) > 1 and all(b["input_ids"].shape[1] <= max(lengths) for b in divided)
    rollouts.assert_as_alone(model, divided, expected)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    return video.write(folder / "a.mp4", 4, 2), video.write(folder / "b.mp4", 6, 2, first=20)


def with_clip(processor, path, *more):
    frames, metadata = video.read(path)
    content = [{"type": "video", "video": frames}, "What is it?"]
    settings = {
        "video_metadata": [metadata | {"frames_indices": list(range(len(frames)))}],
        "do_sample_frames": False,
    }
    found = prompt(processor, content, *more, processor_kwargs=settings)
    return found._replace(raw=found.raw | {"videos": [{"video": path, "num_frames": len(frames)}]})


@pytest.mark.parametrize("name", video.FAMILIES)
def test_video(name, clips):
    processor, model = video.processor(name), video.model(name).train()
    first, second = (with_clip(processor, path) for path in clips)
    answer, other = words(processor, "A red square."), words(processor, "No, a circle")
    episodes = [first.then(answer), second.then(other), first.then(answer[:2] + other)]
    if name != "smolvlm2":  # whose processor takes either images or videos
        result = with_clip(processor, clips[0], "Look again", [picture(33, 90), "Here it is."])
        episodes.append(rollouts.scoring(result, processor, "Look again").then(other))
    expected = rollouts.expected_of(model, episodes)
    processed = [each.rollout(processed=True) for each in episodes]
    batches = vlmpack.pack_rollouts(processed, processor, model=model)
    assert tokens_in(batches) < sum(len(each.ids) for each in episodes) - len(first.ids)
    rollouts.assert_as_alone(model, batches, expected)

    raw = vlmpack.pack_rollouts([e.rollout() for e in episodes], processor, model=model)
    with torch.no_grad():
        found = raw.logprobs(model, temperature=0.7)
    assert tokens_in(raw) == tokens_in(batches)
    # Frames are resized by vlmpack's own kernels.
    torch.testing.assert_close(
        list(found), [own for own, _ in expected[0].values()], atol=0.05, rtol=0
    )

    assert_generates_as_alone(model, processor, [first, second, first], processed=True)


def assert_generates_as_alone(model, processor, episodes, **how):
    settings = {"max_new_tokens": 3, "eos_token_id": None}
    expected = [model.eval().generate(**each.arguments, **settings)[0, -3:] for each in episodes]
    prompts = [each.rollout(**how) for each in episodes]
    found = vlmpack.generate_shared(model, prompts, processor, **settings)
    assert found[:, -3:].tolist() == torch.stack(expected).tolist()


@pytest.mark.parametrize("name", tiny.AUDIO_FAMILIES)
def test_audio(name):
    processor, model = tiny.build(name)
    answer, other = words(processor, "A red square."), words(processor, "No, a circle")

    def heard(*turns):
        sample = chats.chat(*turns)
        inputs = chats.processed(processor, sample)
        clips = [{"array": chats.wave(clip), "sampling_rate": chats.RATE} for clip in sample.media]
        return rollouts.Episode(inputs, [False] * inputs["input_ids"].shape[1], {"audios": clips})

    one, two = (chats.ask(chats.clip(length), "What?").turns for length in (9000, 20_000))
    first, second = heard(*one), heard(*two)
    episodes = [first.then(answer), second.then(other), first.then(answer[:2] + other)]
    episodes.append(heard(*one, *chats.ask(chats.clip(9000, 1), "And now?").turns).then(other))
    expected = rollouts.expected_of(model, episodes)
    for processed in (False, True):
        own = [each.rollout(processed=processed) for each in episodes]
        batches = vlmpack.pack_rollouts(own, processor, model=model)
        assert tokens_in(batches) < sum(len(each.ids) for each in episodes) - len(first.ids)
        rollouts.assert_as_alone(model, batches, expected)
    assert_generates_as_alone(model, processor, [first, second, first])


@pytest.mark.parametrize("name", [name for name in tiny.AUDIO_FAMILIES if "omni" in name])
def test_a_video_with_its_sound(name):
    processor, model = tiny.build(name)
    frames = torch.stack([torch.from_numpy(video.numbered_frame(at, 128, 64)) for at in range(8)])
    text = "Look: <|vision_bos|><|VIDEO|><|vision_eos|>What?"
    media = {"videos": [frames.numpy()], "audio": [chats.wave(chats.clip(60_000))]}
    how = {"size": {"shortest_edge": 4096, "longest_edge": 8192}, "do_sample_frames": False}
    call = with_tracks(processor, media | {"videos_kwargs": how}, [True])
    inputs = processor(text=[text], **call, common_kwargs={"return_tensors": "pt"})
    inputs["video_second_per_grid"] = torch.as_tensor(inputs["video_second_per_grid"])
    scored = [False] * inputs["input_ids"].shape[1]
    start = rollouts.Episode({**inputs, "use_audio_in_video": True}, scored, {})
    episodes = [start.then(words(processor, each)) for each in ("A red square.", "A circle")]
    expected = rollouts.expected_of(model, episodes)
    own = [each.rollout(processed=True) for each in episodes]
    rollouts.assert_as_alone(model, vlmpack.pack_rollouts(own, processor, model=model), expected)
    assert_generates_as_alone(model, processor, [start, start], processed=True)


class Script:
    """Makes each row write its own tokens, and notes the logits that they were drawn from."""

    def __init__(self, rows):
        self.rows, self.logits = rows, []

    def __call__(self, ids, logits):
        step = len(self.logits)
        self.logits.append(logits.clone())
        wanted = torch.tensor([row[min(step, len(row) - 1)] for row in self.rows])
        return torch.full_like(logits, -torch.inf).scatter(1, wanted[:, None], 0)


@families
def test_generation_and_scoring_agree_with_stock_generation_even_on_sampled_media_tokens(name):
    processor, model = kits.processor(name), kits.model(name)
    images = hasattr(processor, "tokenizer")
    long = prompt(processor, [picture(70, 31)] * images + ["What is in the picture? Be brief."])
    short = prompt(processor, [picture(33, 90)] * images + ["What?"])
    stop, *text = words(processor, "No, a red circle. It is green. A blue square.")
    media = [*vlmpack.family_for(processor).token_ids.values(), text[0]]
    text = [each for each in text if each != stop]
    answers = [text, [text[1], *media, media[0], media[0], text[2]], text[:1], text[3:6], text[2:4]]
    answers, prompts = [[*each, stop] for each in answers], [long, short, long, short, long]
    how = {"max_new_tokens": 20, "eos_token_id": stop, "pad_token_id": 0, "do_sample": True}
    expected = []
    for each, answer in zip(prompts, answers, strict=True):
        model.generate(**each.arguments, logits_processor=[script := Script([answer])], **how)
        expected.append(torch.cat(script.logits))

    sizes, embeddings = [], model.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, given, __: sizes.append(len(given[0]))):
        ids = vlmpack.generate_shared(
            model,
            [each.rollout() for each in prompts],
            processor,
            pixels="exact",
            logits_processor=[script := Script(answers)],
            **how,
        )
    assert sizes[:3] == [2, 5, 4] and sizes[-1] == 1
    for at, (each, answer) in enumerate(zip(prompts, answers, strict=True)):
        start = max(len(long.ids), len(short.ids)) - len(each.ids)
        assert ids[at, start:][: len(each.ids) + len(answer)].tolist() == [*each.ids, *answer]
        found = torch.stack([step[at] for step in script.logits[: len(answer)]])
        torch.testing.assert_close(found, expected[at], atol=2e-4, rtol=0)

    finished = [each.then(answer).rollout() for each, answer in zip(prompts, answers, strict=True)]
    with torch.no_grad():
        scored = vlmpack.pack_rollouts(finished, processor, model=model, pixels="exact").logprobs(
            model
        )
    for own, logits, answer in zip(scored, expected, answers, strict=True):
        drawn = logits.log_softmax(-1)[range(len(answer)), answer]
        torch.testing.assert_close(own, drawn, atol=2e-4, rtol=0)
