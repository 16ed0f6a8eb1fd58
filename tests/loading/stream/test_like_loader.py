"""Each kind of data and option gives through a stream what it gives through a Loader."""

from dataclasses import replace
from itertools import islice

import pytest
from support import agents, data as tiny, kits, pairs, sharing, video, weighted

import vlmpack
from vlmpack.batch import sample_places

pytestmark = pytest.mark.filterwarnings("ignore::vlmpack.VlmpackWarning")


def picture(seed, size=(60, 40)):
    return {"bytes": tiny.image_bytes(seed, size), "path": None}


def chat(*texts, **more):
    roles = ("user", "assistant")
    turns = [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": turns, **more}


def agent_records(_):
    thoughts = ("Why?", "<think>Look.</think>Red.", "And?", "<think>Again.</think>Blue.")
    objects = {"ref": ["cat"], "bbox": [[2, 3, 15, 10]]}
    made = [
        {"tools": agents.TOOLS, "messages": agents.trace()},
        chat(*thoughts, images=[picture(0)]),
        chat("<image>Find the <ref-object>.", "<bbox>", images=[picture(1)], objects=objects),
        chat("What?", "Green.", images=[picture(2, (300, 120))], max_pixels=640, min_pixels=64),
    ]
    return made * 3, agents.vision_processor("qwen3-vl", "qwen3_5_think")[0]


def documents(_):
    texts = [" ".join(tiny.WORDS[: 1 + n] * 5) for n in range(10)]
    mixed = [{"texts": [None, text], "images": [picture(0), None]} for text in texts[:4]]
    return [*({"text": text} for text in texts), *mixed], tiny.processor()


def captions(_):
    return [{"image": picture(n % 3), "caption": f"Bar {n}."} for n in range(9)], tiny.processor()


def clips(folder):
    path = video.write(folder / "a.mp4", 4)
    made = [video.record([path], f"Question {n}?") for n in range(4)]
    return [*made, *kits.records()], video.processor("qwen2-vl")


SHARED = {"share_prefix": True, "logits": "labels", "pad_to_multiple_of": 8}
# The records and their processor, the options of `load`, and those of `Loader`.
CASES = {
    "agents": (agent_records, {"keep_reasoning": True}, SHARED | {"max_tokens": 1536}),
    "weights": (
        lambda _: (weighted.records(), tiny.processor()),
        {"loss_weight": 2},
        SHARED | {"loss_reduction": "square", "keep_columns": "weight"},
    ),
    "pairs": (lambda _: (pairs.records(12), tiny.processor()), {}, SHARED),
    "documents": (documents, {}, {"loss_reduction": "sample", "padding": "none"}),
    "prompts": (captions, {"caption_prompt": ["What?", "Say what the chart is."]}, SHARED),
    "video": (clips, {}, {"dummy_video": True, "share_prefix": True, "padding": "max_tokens"}),
    "unpacked": (
        lambda _: (sharing.questions(5), kits.processor("mllama")),
        {},
        {"strategy": "by-length", "loss_reduction": "square"},
    ),
}


def branches(batch):
    for row, ids in enumerate(batch.sample_ids):
        places = sample_places(batch.segments[row])
        for (at, branch), path in zip(batch.leaves[row], places, strict=True):
            columns = [values[row][at] for values in batch.columns.values()]
            tokens, weights = batch["input_ids"][row, path], batch.weights[row, path]
            yield ids[at], branch, tokens.tolist(), weights.tolist(), columns


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_that_resume_get_a_loaders_samples_and_true_totals(case, tmp_path):
    make, reading, loading = CASES[case]
    records, processor = make(tmp_path)
    reading = reading | {"on_error": "skip"}
    loading = {"max_tokens": 256, "num_workers": 0, "grad_accum": 2, "seed": 3} | loading
    data = vlmpack.load([*records, {"what": "ever"}], processor, **reading)
    expected = sorted(each for b in vlmpack.Loader(data, **loading) for each in branches(b))
    assert {each[0] for each in expected} == set(range(len(records)))

    batches = []
    for rank in range(2):
        how = reading | loading | {"rank": rank, "world_size": 2, "window": 4}
        stream = vlmpack.stream([*records, {"what": "ever"}], processor, **how)
        batches += islice(stream, 1)
        stream.load_state_dict(stream.state_dict())
        batches += stream
    assert sorted(each for batch in batches for each in branches(batch)) == expected
    for batch in batches:
        step = [other for other in batches if other.step == batch.step]
        weight = sum(float(other.weights.clamp(min=0).sum()) for other in step)
        assert (batch.total_weight or batch.num_label_tokens) == pytest.approx(weight, rel=1e-5)
        assert batch.num_samples == len(tiny.ids_in(step))
        assert batch["input_ids"].shape[1] <= loading["max_tokens"]


@pytest.mark.parametrize("limit", [{}, {"max_sample_tokens": 100}])
def test_the_pieces_of_a_long_text_all_fit_beside_the_dummy_image(limit):
    records = [{"text": " ".join(tiny.WORDS * 60)}]
    whole = vlmpack.load(records, tiny.processor()).index.tokens[0]
    stream = vlmpack.stream(records, tiny.processor(), 256, overlong="divide", **limit)
    assert sum(sum(batch.sample_lengths[0]) for batch in stream) >= whole
    assert not stream.skipped


def test_pieces_with_no_loss_go_as_in_load():
    turns = [{"user": "And?", "assistant": "red green " * 20, "weight": n // 8} for n in range(9)]
    given = [{"texts": turns}, *tiny.records(8, images=(0,))], tiny.processor()
    data = vlmpack.load(*given, overlong="divide", max_tokens=100)
    stream = vlmpack.stream(*given, 100, overlong="divide", dummy_image=False)
    assert len(tiny.ids_in(stream)) == len(data) == 9
    assert not stream.skipped and not data.skipped


def test_an_epoch_that_the_first_release_began_ends_with_its_pieces():
    turns = [{"user": f"Turn {n}?", "assistant": "red " * (n % 7 + 1)} for n in range(120)]
    stream = vlmpack.stream([{"texts": turns}], tiny.processor(), 128, overlong="divide")
    now = tiny.ids_in(stream)
    stream.set_epoch(0)
    stream._epoch_start = replace(stream._epoch_start, revision=0)
    then, states = zip(*((b.sample_ids, stream.state_dict()) for b in stream), strict=True)
    assert stream.skipped and len(then) < len(now)
    del states[0]["revision"]
    stream.load_state_dict(states[0])
    assert tuple(batch.sample_ids for batch in stream) == then[1:]
    assert stream.state_dict() == states[-1]
    stream.rewind(1)
    assert sorted(tiny.ids_in(stream)) == sorted(now)


def test_an_unforeseen_video_gets_no_dummy_image_for_which_its_row_has_no_room(tmp_path):
    records = [video.record([video.write(tmp_path / "a.mp4", 4)])]
    processor = video.processor("qwen2-vl")
    (tokens,) = vlmpack.load(records, processor).index.tokens.tolist()
    (batch,) = vlmpack.stream(records, processor, tokens, padding="max_tokens", dummy_video=False)
    assert "pixel_values_videos" in batch and "pixel_values" not in batch
