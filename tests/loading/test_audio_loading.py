"""Recordings from a source to batches, splits and previews."""

import base64
import json
import re

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from support import tiny, video
from support.data import write_jsonl
from support.recordings import heard, write

import vlmpack
from vlmpack.data.reading import read_item
from vlmpack.report.sample_view import draw_sample


@pytest.fixture(scope="module")
def processor():
    return tiny.build("qwen2.5-omni")[0]


def said(path, text="red", **more):
    return {"audio": str(path), "text": text, **more}


def features(batches):
    """By the first value of each clip's features, as rows come in any order."""
    return sorted(
        float(clip.sum()) for batch in batches for clip in batch["input_features"][:, :, :20]
    )


def test_a_dataset_and_its_stream_give_the_batches_of_the_files(tmp_path, processor):
    paths = [
        write(tmp_path / f"{n}.{end}", 9000 + n, seed=n) for n, end in enumerate(("wav", "mp3"))
    ]
    expected = features(vlmpack.Loader(vlmpack.load(list(map(said, paths)), processor), 256))
    stored = [{"bytes": (tmp_path / "0.wav").read_bytes(), "path": "x"}, {"path": paths[1]}]
    data = datasets.Dataset(pa.table({"audio": stored, "sentence": ["red"] * 2}))
    data = data.cast_column("audio", datasets.Audio(sampling_rate=8000))
    assert len(expected) == 2
    assert features(vlmpack.Loader(vlmpack.load(data, processor), 256)) == expected
    assert features(vlmpack.stream(data.to_iterable_dataset(), processor, 256)) == expected


def test_llama_factorys_catalogue_names_the_column(tmp_path, processor):
    entry = {"file_name": "d.jsonl", "columns": {"prompt": "q", "response": "a", "audios": "clips"}}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"d": entry}))
    write_jsonl(tmp_path / "d.jsonl", [{"q": "<audio>", "a": "red", "clips": ["a.wav"]}])
    write(tmp_path / "a.wav", 12345)
    data = vlmpack.load(tmp_path / "dataset_info.json", processor)
    assert len(data.filter(lambda sample: sample.audio_sizes[0].samples == 12345)) == 1


def test_a_replaced_file_gives_no_batch_and_is_measured_again(tmp_path, processor):
    source = write_jsonl(tmp_path / "a.jsonl", [said(write(tmp_path / "a.flac"))])
    data = vlmpack.load(source, processor)
    write(tmp_path / "a.flac", 32000)
    with pytest.raises(vlmpack.BadRecordError, match="audio changed"):
        read_item(data.index, 0)
    assert vlmpack.load(source, processor).index.tokens[0] == data.index.tokens[0] + 25


def test_a_recordings_stretches_stay_on_one_side(tmp_path, processor):
    paths = [write(tmp_path / f"{n}.wav", 24000, seed=n) for n in range(12)]
    records = [
        said(path, f"red {n} {at}", start=at / 2, end=at / 2 + 0.5)
        for n, path in enumerate(paths)
        for at in range(3)
    ]
    sides = [set(side.ids) for side in vlmpack.load(records, processor).split(0.4)]
    streamed = [
        {i for batch in stream for row in batch.sample_ids for i in row}
        for stream in (
            vlmpack.stream(records, processor, 256, eval_fraction=0.4, side=side, shuffle=False)
            for side in ("train", "eval")
        )
    ]
    for train, val in (sides, streamed):
        assert train and val and len(train | val) == 36
        assert {i // 3 for i in train}.isdisjoint(i // 3 for i in val)


def test_a_stream_puts_a_videos_sound_on_its_side(tmp_path, processor):
    clips = [video.write(tmp_path / f"{n}.mp4", first=n, sound=True) for n in range(6)]
    records = [video.record([clip]) for clip in clips]
    how = {"eval_fraction": 0.5, "use_audio_in_video": True}
    streams = [vlmpack.stream(records, processor, 2048, side=s, **how) for s in ("train", "eval")]
    assert sum(batch.num_samples for stream in streams for batch in stream) == 6


def test_questions_on_one_stretch_share_it_and_other_stretches_do_not(tmp_path, processor):
    path = write(tmp_path / "a.wav", 32000)
    records = [
        {
            "audio": path,
            "audio_start": start,
            "audio_end": start + 1,
            "question": q,
            "answer": "red",
        }
        for start, q in ((0, "what"), (0, "which"), (1, "who"))
    ]
    data = vlmpack.load(records, processor)
    (batch,) = vlmpack.Loader(data, 512, share_prefix=True)
    assert batch.num_samples == 3 and len(batch["input_features"]) == 2
    assert not torch.equal(*batch["input_features"])


@pytest.mark.filterwarnings("ignore::vlmpack.VlmpackWarning")
def test_dividing_keeps_each_transcript_with_its_own_sound(tmp_path, processor):
    paths = [write(tmp_path / f"{n}.wav", 16000 + 640 * n, seed=n) for n in range(3)]
    asked = ("<audio>", "<audio>", "again", "<audio>")
    turns = [
        {"role": role, "content": text}
        for question in asked
        for role, text in (("user", question), ("assistant", "red " * 60))
    ]
    whole = vlmpack.load([{"messages": turns, "audios": paths}], processor)
    room = int(whole.index.tokens[0]) // 2 - 30
    document = {"messages": [{"role": "assistant", "content": "<audio>" + "red. " * 300}]}
    records = [{"messages": turns, "audios": paths}, document | {"audios": paths[:1]}]
    data = vlmpack.load(records, processor, overlong="divide", max_tokens=room)
    lengths = [[len(clip.pixels) for clip in read_item(data.index, i).media] for i in data.ids]
    assert lengths == [[16000], [16000], [16640], [16640], [17280]]  # the later pieces come last
    assert data.index.tokens[1] > 300


def test_show_draws_the_waveform_and_the_report_plays_it(tmp_path, processor, command_line):
    source = write_jsonl(tmp_path / "a.jsonl", [said(write(tmp_path / "a.m4a", 44100, 22050))])
    draw_sample(vlmpack.load(source, processor), 0, tmp_path / "a.png")
    pixels = np.array(Image.open(tmp_path / "a.png").convert("RGB"))
    assert (pixels == (37, 99, 160)).all(axis=2).mean() > 0.1
    processor.save_pretrained(tmp_path / "model")
    given = source, "--processor", tmp_path / "model", "--max-tokens", 256
    assert command_line("check", *given, "--decode")[0] == 0
    assert command_line("report", *given, "--out", tmp_path / "a.html")[0] == 0
    page = (tmp_path / "a.html").read_text()
    (played,) = map(base64.b64decode, re.findall(r'<audio [^>]*base64,([^"]+)"', page))
    assert len(played) < 8000 and "media-src data:" in page
    assert abs(heard(played)[1] - heard(tmp_path / "a.m4a", 16000)[1]).mean() < 0.03


def test_a_run_that_passed_over_recordings_is_told_how_to_resume(tmp_path, processor):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("red")
    write(tmp_path / "a.wav")
    without = vlmpack.Loader(vlmpack.load(tmp_path, processor, ignore_fields=["wav"]), 256)
    with pytest.raises(vlmpack.ResumeError, match=r"ignore_fields=\['wav'"):
        state = without.state_dict() | {"defaults": 2}
        vlmpack.Loader(vlmpack.load(tmp_path, processor), 256).load_state_dict(state)
