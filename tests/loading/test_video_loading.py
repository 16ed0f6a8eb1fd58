"""Video from the records to the batches: measured once, decoded once, and split by file."""

import json
import os
import shutil
import signal
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import data as tiny, video
from support.s3 import s3, s3_server  # noqa: F401

import vlmpack
from vlmpack.data.check import Checker
from vlmpack.data.reading import Decoded, read_item, read_undecoded
from vlmpack.sources import ReadOptions
from vlmpack.sources.media import video_scan, videos
from vlmpack.sources.media.ffmpeg import process as ffmpeg
from vlmpack.sources.storage.network import StorageError


def load(source, name="qwen3-vl", **options):
    return vlmpack.load(source, video.processor(name), **options)


@pytest.fixture
def requests(monkeypatch):
    methods, request = [], videos.request
    for module in (videos, video_scan):
        monkeypatch.setattr(module, "request", lambda *a: methods.append(a[3]) or request(*a))
    return methods


def test_a_file_is_measured_once_and_a_shared_clip_decoded_once(tmp_path, requests):
    path = video.write(tmp_path / "a.mp4", 40, 4)
    asked = [(start, f"Question {n}?") for start in (0, 5) for n in range(3)]
    data = load([video.record([path], text, video_start=s, video_end=s + 5) for s, text in asked])
    assert requests == ["scan"]
    (batch,) = vlmpack.Loader(data, 4096, share_prefix=True)
    assert requests == ["scan", "decode", "decode"]
    assert len(batch["video_grid_thw"]) == 2
    first = [video.number_of(read_item(data.index, i).media[0].pixels[0]) for i in (0, 3)]
    assert first == [0, 20]
    assert len(data.deduplicate()) == 6


def test_the_split_keeps_a_files_clips_on_one_side(tmp_path):
    paths = [video.write(tmp_path / f"{n}.mp4", 8, first=10 * n) for n in range(16)]
    records = [video.record([path], video_start=start) for path in paths for start in (0, 1)]
    for seed in range(4):
        _, held = load(records).split(eval_size=4, seed=seed)
        assert len({i // 2 for i in held.ids}) == 2
        sides = {"eval_fraction": 0.5, "split_seed": seed, "dummy_video": True}
        stream = vlmpack.stream(records, video.processor("qwen3-vl"), 999, **sides)
        ids = tiny.ids_in(stream)
        assert len(ids) == 2 * len({i // 2 for i in ids})


def test_a_stream_finds_its_video_or_stops_at_one_that_comes_late(tmp_path):
    clip = video.record([video.write(tmp_path / "a.mp4", 4)])
    texts = [video.record([], f"Is it {n}?") for n in range(8)]

    def both_ranks(records, **how):
        how |= {"window": 4, "world_size": 2, "shuffle": False, "num_workers": 0}
        streams = (
            vlmpack.stream(records, video.processor("qwen2-vl"), 200, rank=r, **how) for r in (0, 1)
        )
        return [batch for stream in streams for batch in stream]

    for batch in both_ranks([clip, *texts]) + both_ranks([*texts, clip], dummy_video=True):
        assert "pixel_values" in batch and "pixel_values_videos" in batch
    with pytest.raises(vlmpack.SettingsError, match="dummy_video=True"):
        both_ranks([*texts, clip])
    assert sorted(tiny.ids_in(both_ranks([*texts, clip], dummy_video=False))) == list(range(9))


def test_frames_that_do_not_decode_make_a_bad_record(tmp_path):
    video.damage_packet(path := video.write(tmp_path / "a.mp4", 8, 2, options={"g": "1"}), 5)
    records = [video.record([path])]
    with pytest.raises(vlmpack.BadRecordError, match="record 0: damaged video"):
        list(vlmpack.Loader(load(records), 999))
    frames = read_item(load(records, ignore_fields=["damaged_frames"]).index, 0).media[0].pixels
    assert list(map(video.number_of, frames)) == [0, 1, 2, 3, 4, 4, 6, 7]
    assert not Checker(options=ReadOptions()).check(records).faults
    (fault,) = Checker(options=ReadOptions(), decode=True).check(records).faults
    assert fault.cause == "damaged video"


def test_a_replaced_file_is_refused_and_then_measured_again(tmp_path):
    video.write(tmp_path / "a.mp4", 8)
    source = tiny.write_jsonl(tmp_path / "a.jsonl", [video.record(["a.mp4"])])
    data = load(source)
    video.write(tmp_path / "a.mp4", 8, first=50)
    with pytest.raises(vlmpack.BadRecordError, match="video changed"):
        list(vlmpack.Loader(data, 999))
    assert video.number_of(read_item(load(source).index, 0).media[0].pixels[0]) == 50


@pytest.mark.parametrize("kind", ["file", "frames"])
def test_a_video_overwritten_between_reading_and_decoding_is_refused(tmp_path, kind):
    def write(first):
        if kind == "file":
            return video.write(tmp_path / "a.mp4", 4, first=first)
        for number in range(4):
            Image.fromarray(video.numbered_frame(first + number)).save(tmp_path / f"{number}.png")
        return str(tmp_path)

    decode = read_undecoded(load([video.record([write(0)])]).index, 0, Decoded())
    write(50)
    with pytest.raises(vlmpack.BadRecordError, match="video changed"):
        decode()


@pytest.mark.parametrize("name", ["qwen2-vl", "qwen3-vl"])
def test_pixel_limits_count_a_frame_or_the_clip(tmp_path, name):
    records = [video.record([video.write(tmp_path / "a.mp4", 8, 2)])]

    def pixels(**limits):
        frames = read_item(load(records, name, **limits).index, 0).media[0].pixels
        return frames[0].size // 3

    assert pixels(video_max_pixels=200) == pixels(total_pixels=8 * 200) == 8 * 16 < pixels()
    assert pixels(video_min_pixels=4000) >= 4000


def test_a_recipe_gives_each_source_its_own_sampling(tmp_path):
    video.write(tmp_path / "a.mp4", 40, 4)
    tiny.write_jsonl(tmp_path / "a.jsonl", [video.record(["a.mp4"])])
    entries = [{"name": "a", "fps": 1, "max_frames": 6}, {"name": "b"}]
    sources = [entry | {"path": "a.jsonl"} for entry in entries]
    (tmp_path / "mix.yaml").write_text(json.dumps({"sources": sources}))
    assert load(tmp_path / "mix.yaml", num_frames=4).index.images.tolist() == [6, 4]


def test_a_transform_draws_once_for_all_frames(tmp_path):
    def paint(image, generator):
        return Image.new("RGB", image.size, tuple(generator.integers(0, 256, 3).tolist()))

    data = load([video.record([video.write(tmp_path / "a.mp4")])], "internvl")
    (batch,) = vlmpack.Loader(data, 999, transform=paint)
    assert len(batch["pixel_values"]) == 8
    assert len(np.unique(batch["pixel_values"][:, 0])) == 1


def test_what_a_model_cannot_take_is_named(tmp_path):
    records = [video.record([video.write(tmp_path / f"{n}.mp4", n)]) for n in (2, 3)]
    with pytest.raises(vlmpack.BadRecordError, match="gives this model no video"):
        vlmpack.load(records, tiny.processor(), on_error="raise")
    with pytest.raises(vlmpack.BadRecordError, match="has no total_pixels"):
        load(records, "internvl", total_pixels=9000, on_error="raise")
    (batch,) = vlmpack.Loader(load(records, "llava-onevision"), 999)
    with pytest.raises(vlmpack.UnsupportedModelError, match="use_packed_attention"):
        video.model("llava-onevision")(**batch)


@pytest.mark.parametrize("is_link", [False, True])
def test_a_remote_clip_is_fetched_once_for_all_its_records(tmp_path, s3, is_link):  # noqa: F811
    path = video.write(tmp_path / "a.mp4", 40, 4)
    content = Path(path).read_bytes()
    s3.put("a.mp4", content)
    url = s3.web_url("a.mp4") if is_link else s3.url("a.mp4")

    def records(name):
        return [video.record([name], video_start=start) for start in (0, 5)]

    with pytest.raises(vlmpack.VlmpackError, match="allow_urls"):
        load(records(url), on_error="raise")
    assert not s3.requests
    s3.fail("cut")
    access = {} if is_link else {"storage_options": s3.options}
    remote = load(records(url), allow_urls=True, on_error="raise", **access)
    (found,), (expected,) = (vlmpack.Loader(data, 4096) for data in (remote, load(records(path))))
    for key in ("input_ids", "pixel_values_videos"):
        np.testing.assert_array_equal(found[key], expected[key])
    assert not s3.faults_left and len(content) <= s3.bytes_sent < 2 * len(content)


def test_a_stalled_decoder_is_not_held_against_the_file(tmp_path):
    clips = [video.write(tmp_path / f"{n}.mp4", first=n) for n in range(2)]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [video.record(clips[:1])])
    ffmpeg.close_idle()
    load([video.record(clips[1:])])
    (decoder,) = ffmpeg._idle
    os.kill(decoder.process.pid, signal.SIGSTOP)
    with pytest.raises(vlmpack.BadRecordError, match="decoder hung"):
        load(path, video_timeout=1, on_error="raise")
    assert len(load(path)) == 1


def write_frames(folder, numbers):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        Image.fromarray(video.numbered_frame(number)).save(folder / f"{number}.png")


def test_a_folder_of_frames_is_followed(tmp_path):
    def frames(data):
        counts = []
        data.filter(lambda sample: counts.append(sample.video_sizes[0].frames) or True)
        return counts

    write_frames(tmp_path / "grown", range(4))
    write_frames(tmp_path / "filled", [])
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [video.record([n]) for n in ("grown", "filled")])
    assert frames(load(path, on_error="skip")) == [4]
    write_frames(tmp_path / "grown", range(4, 8))
    assert frames(load(path, on_error="skip")) == [8]
    write_frames(tmp_path / "filled", range(2))
    assert frames(load(path)) == [8, 2]


def test_a_file_that_turns_up_with_its_extension_is_found(tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [video.record(["17"])])
    with pytest.raises(vlmpack.DataError, match="missing video"):
        load(path)
    video.write(tmp_path / "17.mp4")
    assert len(load(path)) == 1


def test_lost_access_to_frames_stops_the_job(tmp_path):
    write_frames(tmp_path / "frames", range(2))
    path = tiny.write_jsonl(
        tmp_path / "a.jsonl", [video.record([["frames/0.png", "frames/1.png"]])]
    )
    load(path)
    data = load(path)
    shutil.rmtree(tmp_path / "frames")
    with pytest.raises(StorageError, match="Lost access"):
        data.sample(0)


def test_fewer_frames_leave_room_for_the_longest_prompt(tmp_path):
    records = [{"video": video.write(tmp_path / "a.mp4", 60), "caption": "A circle."}]
    how = {"caption_prompt": ["What?", "What is it? " * 10], "overlong": "fewer_frames"}
    data = load(records, "qwen2-vl", max_tokens=120, **how)
    assert len(data.shortened) == 1
    assert tiny.ids_in(vlmpack.Loader(data, 120)) == [0]


@pytest.mark.filterwarnings("ignore:.*divided")
def test_the_pieces_of_a_talk_about_a_clip_leave_room_for_a_dummy(tmp_path):
    exchange = [{"role": "user", "content": "What?"}, {"role": "assistant", "content": "Red."}]
    talk = {"videos": [video.write(tmp_path / "a.mp4")], "messages": exchange * 4}
    photo = {"image": Image.new("RGB", (40, 40)), "caption": "Black."}
    budget = int(load([talk], "qwen2-vl").sizes().tokens[0])
    data = load([talk, photo], "qwen2-vl", overlong="divide", max_tokens=budget)
    assert sorted(tiny.ids_in(vlmpack.Loader(data, budget))) == [0, 1, 2]


def test_sources_whose_frames_are_normalised_differently_are_not_mixed(tmp_path):
    records, other = [video.record([video.write(tmp_path / "a.mp4")])], video.processor("qwen3-vl")
    other = deepcopy(other)
    other.video_processor.image_mean = [0.1] * 3
    with pytest.raises(vlmpack.SettingsError, match="video settings"):
        vlmpack.mix({"a": load(records), "b": vlmpack.load(records, other)})


def test_a_rate_beats_the_processors_own_count(tmp_path):
    records = [video.record([video.write(tmp_path / "a.mp4", 12, 4)])]
    processor = deepcopy(video.processor("qwen2-vl"))
    processor.video_processor.num_frames = 4
    assert vlmpack.load(records, processor, fps=4).index.images.tolist() == [12]


def test_verify_allows_for_a_control_token_in_the_text(tmp_path):
    record = video.record([video.write(tmp_path / "a.mp4", 4)], "What is <|im_end|> it?")
    loader = vlmpack.Loader(load([record] * 2, "qwen2-vl"), 1024)
    result = vlmpack.verify(video.model("qwen2-vl"), loader)
    assert result.passed, str(result)
    assert "control token" in str(result.notes)
