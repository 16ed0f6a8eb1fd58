"""Videos as records give them, and as files really are."""

import io
import json
import os
import signal
import tarfile
from dataclasses import replace
from datetime import timedelta
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from support import video
from support.asking import answered, asked
from support.records import read_unsettled

from vlmpack import BadRecordError, VideoRef
from vlmpack.questions import Question
from vlmpack.sources import ReadOptions, decode_image, open_source, probe_image
from vlmpack.sources.media.ffmpeg import process as ffmpeg
from vlmpack.sources.media.videos import decode_frames, inspect_video

OPTIONS = ReadOptions()
GOP = {"options": {"g": "10", "bf": "2", "sc_threshold": "0"}}


def accepting(name):
    return ReadOptions(ignore_fields=[name])


def shown(path, numbers=None, options=OPTIONS, **ref):
    """The size, the notices, and the numbers that these frames show."""
    clip = path if isinstance(path, VideoRef) else VideoRef(name="clip", path=str(path), **ref)
    (size, _), notices = inspect_video(clip, options)
    frames = list(decode_frames(clip, size, numbers or range(size.frames), options))
    return size, [each.name for each in notices], list(map(video.number_of, frames))


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        *((f"a.{kind}", "libx264", GOP) for kind in ("mp4", "mkv", "mov", "avi", "ts", "flv")),
        ("a.h264", "libx264", GOP),
        ("a.mp4", "libx264", {"options": {"x264-params": "keyint=10:open-gop=1:scenecut=0"}}),
        ("a.mp4", "libx265", {"options": {"x265-params": "keyint=10:log-level=none"}}),
        ("a.avi", "mpeg4", GOP),
        ("a.mpg", "mpeg2video", {"options": {"g": "10", "bf": "2"}}),
        ("a.webm", "libvpx", {"options": {"g": "10", "auto-alt-ref": "1"}}),
        ("a.webm", "libvpx-vp9", {"options": {"g": "10"}}),
        ("a.gif", "gif", {}),
    ],
)
def test_every_container_gives_the_frames_asked_for(tmp_path, name, codec, options):
    path = video.write(tmp_path / name, 70, 25, codec=codec, **options)
    size, notices, numbers = shown(path)
    assert (size[:3], size.rate, notices, numbers) == ((64, 48, 70), 25, [], list(range(70)))
    for wanted in ([0, 0, 23, 38, 39, 69], [49], [19, 68]):
        assert shown(path, wanted)[2] == wanted


def test_a_stretch_counts_from_the_first_frame_wherever_the_file_starts(tmp_path):
    times = [7000 + 100 * n for n in range(60)]
    for name in ("late.mkv", "late.mp4"):
        path = video.write(tmp_path / name, rate=10, times=times, **GOP)
        size, notices, numbers = shown(path, start=2.5, end=4)
        assert (size.rate, notices, numbers) == (10, [], list(range(25, 40)))
    assert shown(path, start=5.5, end=7)[1:] == ([], list(range(55, 60)))
    with pytest.raises(BadRecordError, match=r"lasts 6\.00 s, but its video_end is 4000"):
        shown(path, end=4000)
    with pytest.raises(BadRecordError, match=r"lasts 6\.00 s, and has no frame from 9 s"):
        shown(path, start=9)


def test_a_varying_rate_is_sampled_as_a_player_shows_it(tmp_path):
    path = video.write(tmp_path / "a.mkv", times=[0, 100, 200, 300, 2500, 3000, 6000])
    size, notices, numbers = shown(path)
    assert (size.rate, notices, numbers) == (1, [], [0, 3, 3, 5, 5, 5, 6])


def test_an_edit_list_hides_frames(tmp_path):
    video.write(tmp_path / "cut.mp4", rate=10, times=range(-400, 2600, 100), **GOP)
    with av.open(tmp_path / "cut.mp4") as written:
        assert sum(packet.is_discard for packet in written.demux()) == 4
    assert shown(tmp_path / "cut.mp4")[1:] == ([], list(range(4, 30)))


@pytest.mark.parametrize(("degrees", "mirror"), [(90, 0), (180, 0), (-90, 0), (0, 1), (90, 1)])
def test_frames_are_turned_as_a_player_turns_them(tmp_path, degrees, mirror):
    if not hasattr(av.VideoStream, "set_display_rotation"):
        pytest.skip("this PyAV cannot write a rotation")
    turn = {"prepare": lambda stream: stream.set_display_rotation(degrees, hflip=bool(mirror))}
    clip = VideoRef(name="a", path=video.write(tmp_path / "a.mp4", 2, first=6, **turn))
    size = inspect_video(clip, OPTIONS)[0].size
    (frame,) = decode_frames(clip, size, [0], OPTIONS)
    expected = np.rot90(video.numbered_frame(6), degrees // 90)[:, :: -1 if mirror else 1]
    assert size[:2] == expected.shape[1::-1]
    assert np.abs(frame - expected.astype(int)).mean() < 8


def test_wide_pixels_are_made_square(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    size, _, numbers = shown(video.write(tmp_path / "a.mp4", 3, prepare=widen))
    assert (size[:2], numbers) == ((128, 48), [0, 1, 2])


def test_one_frame_and_sound(tmp_path):
    assert shown(video.write(tmp_path / "a.mp4", 1, sound=True))[1:] == ([], [0])
    assert shown(video.write(tmp_path / "a.mkv", 1, sound=True))[1:] == ([], [0])


@pytest.mark.parametrize(
    ("name", "muxing"),
    [("a.mkv", {}), ("a.flv", {}), ("a.avi", {}), ("a.mp4", {"movflags": "faststart"})],
)
def test_a_file_cut_short_is_a_bad_record_unless_its_stretch_is_there(tmp_path, name, muxing):
    intra = {"options": {"g": "1"}, "muxing": muxing}
    path = Path(video.write(tmp_path / name, 100, 10, **intra))
    with av.open(path) as container:
        between_frames = list(container.demux())[60].pos
    for end in (between_frames + 20, between_frames):
        path.write_bytes(path.read_bytes()[:end])
        with pytest.raises(BadRecordError, match=r"truncated video.*ignore_fields=\['cut_short'\]"):
            shown(path)
        assert shown(path, start=1, end=2)[2] == list(range(10, 20))
        assert shown(path, options=accepting("cut_short"))[2][:59] == list(range(59))


@pytest.mark.parametrize("kind", ["mp4", "mkv", "avi", "flv", "ts", "wmv"])
@pytest.mark.parametrize(("frames", "rate"), [(1, 1), (3, Fraction(1, 2)), (6, 30)])
def test_a_whole_file_is_not_taken_for_cut_short(tmp_path, kind, frames, rate):
    codec = "wmv2" if kind == "wmv" else "libx264"
    path = video.write(tmp_path / f"a.{kind}", frames, rate, codec=codec, sound=True)
    assert shown(path)[2] == list(range(frames))


def test_joined_files_whose_times_go_back_are_a_bad_record(tmp_path):
    for rate in (4, 7):
        paths = video.write(tmp_path / "a.ts"), video.write(tmp_path / "b.ts", rate=rate, first=100)
        (tmp_path / "joined.ts").write_bytes(b"".join(Path(path).read_bytes() for path in paths))
        with pytest.raises(BadRecordError, match="timestamps that go back"):
            shown(tmp_path / "joined.ts")


def test_two_packets_for_one_time_lose_nothing(tmp_path):
    with av.open(str(tmp_path / "a.webm"), "w") as container:
        stream = container.add_stream("libvpx", rate=4)
        stream.width, stream.height = 64, 48
        frames = [av.VideoFrame.from_ndarray(video.numbered_frame(n), "rgb24") for n in range(6)]
        packets = [packet for frame in (*frames, None) for packet in stream.encode(frame)]
        for packet, time in zip(packets, (0, 1, 1, 2, 3, 4), strict=True):
            packet.pts = packet.dts = time
            container.mux(packet)
    size, notices, _ = shown(tmp_path / "a.webm")
    assert (size.frames, notices) == (5, [])


def test_a_damaged_start_is_a_bad_record(tmp_path):
    path = Path(video.write(tmp_path / "a.mp4", 30, **GOP))
    with av.open(path) as container:
        first = next(container.demux(video=0))
        start, end = first.pos, first.pos + first.size
    data = path.read_bytes()
    path.write_bytes(data[:start] + bytes(end - start) + data[end:])
    with pytest.raises(BadRecordError, match=r"damaged video.*'damaged_start'"):
        shown(path)
    assert shown(path, options=accepting("damaged_start"))[2] == list(range(10, 30))


def test_damage_spoils_the_frames_up_to_the_next_key_frame(tmp_path):
    path = Path(video.write(tmp_path / "a.mp4", 30, options=GOP["options"] | {"bf": "0"}))
    video.damage_packet(path, 12)
    assert shown(path, [0, 11])[2] + shown(path, [11, 20, 29])[2] == [0, 11, 11, 20, 29]
    for number in (12, 15):
        with pytest.raises(BadRecordError, match="damaged video"):
            shown(path, [number])


@pytest.mark.parametrize("change", ["written to", "replaced", "chmod"])
def test_a_file_that_changes_during_decoding_gives_its_old_frames_or_none(tmp_path, change):
    path, other = (Path(video.write(tmp_path / f"{n}.mp4", first=n)) for n in (0, 50))
    clip = VideoRef(name="a", path=str(path))
    (size, content), _ = inspect_video(clip, OPTIONS)
    frames = decode_frames(clip, size, range(12), OPTIONS, content)
    next(frames)
    if change == "written to":
        path.write_bytes(other.read_bytes())
        with pytest.raises(BadRecordError, match="video changed"):
            list(frames)
        return
    other.replace(path) if change == "replaced" else path.chmod(0o600)
    assert list(map(video.number_of, frames)) == list(range(1, 12))


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4"])
def test_the_default_stream_is_the_video(tmp_path, name):
    with av.open(str(tmp_path / name), "w") as container:
        streams = [container.add_stream("libx264", rate=4) for _ in range(3)]
        for stream, width in zip(streams, (32, 64, 96), strict=True):
            stream.width, stream.height = width, 48
            stream.disposition = av.stream.Disposition.default.value * (width == 64)
        for number, stream in enumerate(streams):
            pixels = video.numbered_frame(number, stream.width)
            container.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels)), *stream.encode()])
    assert shown(tmp_path / name)[2] == [1]


@pytest.mark.parametrize("name", ["a.mkv", "a.avi"])
def test_tags_need_not_be_utf_8(tmp_path, name):
    path = Path(video.write(tmp_path / name, 3, prepare=lambda s: s.metadata.update(title="cafe!")))
    assert b"cafe!" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"cafe!", b"caf\xe9!"))
    assert shown(path)[2] == [0, 1, 2]


# The signals for white, 18% grey and BT.709's red, with white at 203 nits (ITU-R BT.2408).
@pytest.mark.parametrize(
    ("curve", "signals"),
    [
        (16, [(0.58,) * 3, (0.412,) * 3, (0.5325, 0.327, 0.220)]),
        (18, [(0.75,) * 3, (0.436,) * 3, (0.7086, 0.2666, 0.1299)]),
    ],
)
def test_hdr_looks_as_on_an_ordinary_screen(tmp_path, curve, signals):
    red, green, blue = np.repeat(signals, 16, axis=0)[None].repeat(16, axis=0).transpose(2, 0, 1)
    luma = 0.2627 * red + 0.678 * green + 0.0593 * blue
    planes = 64 + 876 * luma, 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746
    frame = av.VideoFrame(48, 16, "yuv444p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        padded = np.pad(values, [(0, 0), (0, plane.line_size // 2 - 48)])
        plane.update(padded.round().astype("<u2").tobytes())
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        tags = f"qp=0:transfer={'smpte2084' if curve == 16 else 'arib-std-b67'}"
        tags += ":colorprim=bt2020:colormatrix=bt2020nc"
        stream = container.add_stream("libx264", rate=4, options={"x264-params": tags})
        stream.width, stream.height, stream.pix_fmt = 48, 16, "yuv444p10le"
        container.mux([*stream.encode(frame), *stream.encode()])
    clip = VideoRef(name="a", path=str(tmp_path / "a.mp4"))
    (pixels,) = decode_frames(clip, inspect_video(clip, OPTIONS)[0].size, [0], OPTIONS)
    expected = [(245, 245, 245), (118, 118, 118), (245, 0, 0)]
    np.testing.assert_allclose(pixels[8, 8::16], expected, atol=20)  # FFmpegs round differently


def test_files_that_are_no_video_are_named(tmp_path):
    whole = Path(video.write(tmp_path / "real.mp4")).read_bytes()
    with av.open(str(tmp_path / "sound.mp4"), "w") as container:
        video.add_silence(container, container.add_stream("aac", rate=8000, layout="mono"))
    others = {
        "empty.mp4": b"",
        "half.mp4": whole[: len(whole) // 2],
        "list.mp4": b"ffconcat version 1.0\nfile real.mp4\n",
        "list.m3u8": b"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nreal.mp4\n#EXT-X-ENDLIST\n",
    }
    for name, data in others.items():
        (tmp_path / name).write_bytes(data)
    causes = {**dict.fromkeys(others, "unreadable video"), "sound.mp4": "no video stream"}
    for name, cause in (causes | {"gone.mp4": "missing video"}).items():
        with pytest.raises(BadRecordError) as caught:
            shown(tmp_path / name)
        assert caught.value.cause == cause


def test_limits_refuse_and_the_record_limit_does_not(tmp_path):
    path = video.write(tmp_path / "a.mp4", 12, 4)
    for limit, value in (("max_video_seconds", 2), ("max_frame_pixels", 3000)):
        with pytest.raises(BadRecordError, match=f"raise {limit}"):
            shown(path, options=ReadOptions(**{limit: value}))
    assert shown(path, options=ReadOptions(max_record_bytes=100))[0].frames == 12


@pytest.mark.parametrize(("sent", "cause"), [(signal.SIGSTOP, "hung"), (signal.SIGKILL, "crashed")])
def test_a_decoder_that_stops_costs_one_record(tmp_path, sent, cause):
    options = ReadOptions(video_timeout=2)
    clip = VideoRef(name="a", path=video.write(tmp_path / "a.mp4", 200, size=(320, 240)))
    size = inspect_video(clip, OPTIONS)[0].size
    inspect_video(clip, options)
    process = ffmpeg._idle[-1].process
    frames = decode_frames(clip, size, range(200), options)
    next(frames)
    os.kill(process.pid, sent)
    with pytest.raises(BadRecordError, match=f"video decoder {cause}"):
        list(frames)
    assert process.poll() is not None
    assert shown(clip, [7])[2] == [7]


def parts_of(record, **options):
    sample = read_unsettled(record, ReadOptions(**options))
    return [p if isinstance(p, str) else p.kind for p in sample.turns[0].parts], sample


def asking(content, **more):
    turns = [{"role": "user", "content": content}, {"role": "assistant", "content": "A."}]
    return {"messages": turns, **more}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (asking("Q<video>", video="a.mp4"), ["Q", "video"]),
        (asking("<image>\nQ", video="a.mp4"), ["video", "Q"]),
        (asking("Q", videos=["a.mp4", "b.gif"]), ["video", "video", "Q"]),
        (asking("Q", video=["1.jpg", "2.jpg"]), ["video", "Q"]),
        (asking("Q", videos=[["1.jpg", "2.jpg"], ["3.jpg"]]), ["video", "video", "Q"]),
        (asking("<image>Q<video>", videos=["a.mp4"], images=["b.jpg"]), ["image", "Q", "video"]),
        (asking([{"type": "video"}, {"text": "Q"}], videos=["a.mp4"]), ["video", "Q"]),
        (asking([{"type": "video", "video": "a.mp4"}], videos=["a.mp4"]), ["video"]),
        (asking([{"type": "video_url", "video_url": {"url": "a.mp4"}}]), ["video"]),
        (asking([{"type": "video", "path": "a.mp4"}]), ["video"]),
        (asking([{"inline_data": {"mime_type": "video/mp4", "data": "AAAA"}}]), ["video"]),
        (asking("Q", video={"bytes": b"....ftyp", "path": "a.mp4"}), ["video", "Q"]),
        (asking("Q", video=np.zeros((2, 4, 4, 3), np.uint8)), ["video", "Q"]),
        ({"file_name": "a.mp4", "text": "A cat."}, ["video"]),
        ({"video": "a.mp4", "caption": "A cat."}, ["video"]),
        ({"video_path": "a.mp4", "question": "Q", "answer": "A"}, ["video", "Q"]),
        (asking("Q", image="b.jpg", video_path="a.mp4"), ["image", "Q"]),
        (asking("What does <video> do in HTML?", videos=[]), ["What does <video> do in HTML?"]),
    ],
)
def test_every_layout_puts_its_videos_in_place(record, expected):
    assert parts_of(record)[0] == expected


def test_a_parts_settings_beat_a_records_which_beat_a_sources():
    part = {"type": "video", "video": "a.mp4", "nframes": 4, "video_start": "01:30.5"}
    record = asking([part, {"type": "video"}], video="b.mp4", fps=1, max_pixels=900, video_end=99)
    _, sample = parts_of(record, num_frames=8, video_max_pixels=500, max_frames=6, tiling=False)
    shared = {"max_frames": 6, "video_max_pixels": 900}
    assert [(each.start, each.end, dict(each.settings)) for each in sample.videos] == [
        (90.5, 99, shared | {"num_frames": 4}),
        (0, 99, shared | {"fps": 1}),
    ]
    assert not sample.notices


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (asking("<video><video>", video="a.mp4"), "2 <video> marker"),
        (asking("Q", video="a.mp4", fps=30, num_frames=300), "both fps and a number of frames"),
        (asking("Q", video="a.mp4", video_start="soon"), "a time in seconds"),
        *(
            (asking("Q", video="a.mp4", video_start=start), "a time in seconds")
            for start in ("9" * 400, "9" * 400 + ":00", 10**400, "1,500", True, -1, "nan")
        ),
        (asking("Q", video="a.mp4", fps="9" * 300), "a positive number"),
        (asking("Q", video="a.mp4", resized_width=9), "only one of"),
        (asking("Q", video="a.mp4", fps=0), "a positive number"),
        (asking("Q", video=7.5), "a path, bytes or a list of frames"),
        (asking("Q", video="https://example.com/a.mp4"), "allow_urls"),
    ],
)
def test_unclear_records_are_refused(record, message):
    with pytest.raises(BadRecordError, match=message):
        parts_of(record)


def test_frames_in_a_list_or_a_folder(tmp_path):
    for number in (1, 2, 10):
        Image.fromarray(video.numbered_frame(number)).save(tmp_path / f"{number}.png")
    (clip,) = parts_of(asking("Q", video=str(tmp_path), fps=0.5, video_start=1))[1].videos
    size, notices, numbers = shown(clip)
    assert (size.rate, notices, numbers) == (0.5, [], [2, 10])
    assert shown(parts_of(asking("Q", video=str(tmp_path)))[1].videos[0])[1] == ["frame_rate"]
    (stretch,) = parts_of(asking("Q", video=str(tmp_path), video_start=1))[1].videos
    assert [type(each) for each in inspect_video(stretch, OPTIONS)[1]] == [Question]
    with pytest.raises(BadRecordError, match="raise max_frame_pixels"):
        shown(clip, options=ReadOptions(max_frame_pixels=3000))
    Image.new("RGB", (9, 9)).save(tmp_path / "11.png")
    with pytest.raises(BadRecordError, match="frames of 64 x 48 and 9 x 9"):
        shown(parts_of(asking("Q", video=str(tmp_path)))[1].videos[0])


def test_clips_in_webdataset_beside_captions_and_in_datasets(tmp_path):
    datasets = pytest.importorskip("datasets")
    (folder := tmp_path / "pairs").mkdir()
    data = Path(video.write(folder / "a.mp4", 3)).read_bytes()
    (folder / "a.txt").write_text("A.")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        fields = json.dumps(asking("<video>Q", video="old/path.mp4")).encode()
        for name, content in (("0.json", fields), ("0.mp4", data)):
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    table = datasets.Dataset.from_list([{"video": {"bytes": data, "path": None}, "caption": "A."}])
    table = table.cast_column("video", datasets.Video())
    table.to_parquet(tmp_path / "a.parquet")
    for source in (folder, tmp_path / "a.tar", table, tmp_path / "a.parquet"):
        ((_, sample),) = (each for shard in open_source(source, OPTIONS) for each in shard.scan())
        assert shown(*sample.videos)[2] == [0, 1, 2]


def test_a_parts_start_of_0_beats_the_records():
    starts = []
    for own in ({"video_start": 0}, {"video_end": 3}):
        part = {"type": "video", "video": "a.mp4", **own}
        starts += [clip.start for clip in parts_of(asking([part], video_start=2))[1].videos]
    assert starts == [0, 2]


def test_a_dropped_turns_video_keeps_its_place():
    texts = [{"user": f"<video>{word}", "assistant": "A."} for word in ("one", "two")]
    record = {"videos": ["a.mp4", "b.mp4"], "texts": texts, "relevance_ratings": [1, 5]}
    kinds, sample = parts_of(record, min_rating=3)
    assert kinds == ["video", "video", "two"]
    assert [clip.name for clip in sample.videos] == ["a.mp4", "b.mp4"]
    _, sample = parts_of(record | {"relevance_ratings": [5, 1]}, min_rating=3)
    assert [clip.name for clip in sample.videos] == ["a.mp4"]


@pytest.mark.parametrize("space", ["", " "])
def test_a_cell_lists_videos(tmp_path, space):
    cell = f'"{space}[""a.mp4"", ""b.mp4""]{space}"'
    (tmp_path / "a.csv").write_text(f"videos,question,answer\n{cell},Q?,A.\n")
    ((_, sample),) = open_source(tmp_path / "a.csv")[0].scan()
    assert [clip.name for clip in sample.videos] == ["a.mp4", "b.mp4"]


@pytest.mark.parametrize(
    "start", ["2,5", "2,50", "00:00:02,500", "0:02.5", " 2.5 s", timedelta(seconds=2.5)]
)
def test_times_are_read_as_people_write_them(start):
    (clip,) = parts_of(asking("Q", video="a.mp4", video_start=start, fps="0,5"))[1].videos
    assert (clip.start, clip.settings) == (2.5, (("fps", 0.5),))


def test_columns_name_the_stretch():
    record = asking("Q", video="a.mp4", t0="00:02.00", t1=4)
    (clip,) = parts_of(record, columns={"video_start": "t0", "video_end": "t1"})[1].videos
    assert (clip.start, clip.end) == (2, 4)


@pytest.mark.parametrize("saved", [dict, json.dumps])
def test_settings_among_a_templates_arguments_count_as_the_records_own(saved):
    own = {"fps": 0.5, "max_pixels": 256, "video_end": 3}
    media = {"videos": ["a.mp4"], "images": ["a.png"]}
    held = asking("Q", **media, chat_template_kwargs=saved(own | {"enable_thinking": False}))
    plain = asking("Q", **media, **own, chat_template_kwargs={"enable_thinking": False})
    assert parts_of(held)[1] == parts_of(plain)[1]
    assert parts_of(held)[1].images[0].settings == (("max_pixels", 256),)


@pytest.mark.parametrize(
    ("name", "file"), [(17, "17.mp4"), ("v_a.b", "v_a.b.mkv"), (Path("clip"), "clip.MOV")]
)
def test_a_name_with_no_extension_finds_its_file(tmp_path, name, file):
    video.write(tmp_path / file, 2)
    assert shown(*parts_of(asking("Q", video=name), image_root=tmp_path)[1].videos)[2] == [0, 1]


def test_a_part_is_resized_as_it_asks(tmp_path):
    Image.fromarray(video.numbered_frame(5)).save(image := tmp_path / "a.png")
    size = {"resized_height": 20, "resized_width": 40}
    clips = video.write(tmp_path / "a.mp4", 1, first=5), [str(image)]
    parts = [{"type": "video", "video": clip, **size} for clip in clips]
    _, sample = parts_of(asking([*parts, {"type": "image", "image": str(image), **size}]))
    assert probe_image(sample.images[0], OPTIONS).size == (40, 20)
    found = [decode_image(sample.images[0], OPTIONS)]
    for clip in sample.videos:
        found += decode_frames(clip, inspect_video(clip, OPTIONS)[0].size, [0], OPTIONS)
    assert [(each.shape, video.number_of(each)) for each in found] == [((20, 40, 3), 5)] * 3
    with pytest.raises(BadRecordError, match="too large"):
        probe_image(replace(sample.images[0], resized=(10**5, 10**5)), OPTIONS)


def test_the_times_of_frames_give_their_rate_if_they_are_even(tmp_path):
    def settings(**said):
        part = {"type": "video_url", "video_url": {"url": str(tmp_path), **said}}
        return dict(parts_of(asking([part]))[1].videos[0].settings)

    for number in range(3):
        Image.new("RGB", (8, 8)).save(tmp_path / f"{number}.png")
    assert settings(processed_fps=4) == {"fps": 4}
    assert settings(processed_fps=4, frames_timestamp=[0.25, 0.75, 1.25]) == {"fps": 2}
    for times in ([0, 0.1, 5], [30, 31, 32], [0, 1], [0, 500, 1000], "soon"):
        assert settings(frames_timestamp=times) == {}


@pytest.mark.parametrize("described", [{"fps": 29.97}, {"num_frames": 60}])
def test_a_setting_that_only_describes_the_file_is_asked_about(tmp_path, described):
    def questions(settings, **options):
        (clip,) = parts_of(asking("Q", video=path, **settings), **options)[1].videos
        return inspect_video(clip, ReadOptions(**options))[1]

    path = video.write(tmp_path / "a.mp4", 60, 30)
    (question,) = questions(described)
    assert [questions(described, **answer.options) for answer in question.answers] == [[], []]
    assert questions(dict.fromkeys(described, 4)) == []


def test_times_under_other_names_are_asked_about_and_one_answer_reads_them():
    (sample,) = answered([asking("Q", video="a.mp4", begin_time="00:00:02.00", stopTimestamp=4)])
    assert [(clip.start, clip.end) for clip in sample.videos] == [(2, 4)]
    for other in ({"start_frame": 20}, {"end_ms": 900}, {"meta": {"video_start": 2}}):
        assert "columns" not in asked([asking("Q", video="a.mp4", **other)]).options
