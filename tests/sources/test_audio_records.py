"""Recordings as records give them."""

import base64
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import video
from support.asking import answered, asked, settled
from support.containers import tar_bytes
from support.recordings import chirp, heard, write
from support.records import read_unsettled

from vlmpack import AudioRef, BadRecordError, Sample, Turn, VideoRef
from vlmpack.sources import ReadOptions

SOUND = chirp(8000)
QA = {"question": "Q", "answer": "A"}


@pytest.fixture(autouse=True)
def wav(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(write(tmp_path / "a.wav", len(SOUND))).read_bytes()


def chat(content, answer="A", **more):
    turns = [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]
    return {"messages": turns, **more}


def one(source, **options):
    (sample,) = settled([source] if isinstance(source, dict | Sample) else source, **options)
    if isinstance(sample, BadRecordError):
        raise sample
    return sample


def outline(sample):
    return [part if isinstance(part, str) else part.kind for part in sample.turns[0].parts]


def assert_is_the_sound(sample):
    (clip,) = sample.audios
    size, samples = heard(clip)
    assert size.rate == 16000 and not sample.notices
    np.testing.assert_allclose(samples, SOUND, atol=1e-4)


def test_every_form_of_a_value(wav):
    text, stereo = base64.b64encode(wav).decode(), np.stack([SOUND * 1.5, SOUND / 2])
    flac = Path(write("a.flac", len(SOUND))).read_bytes()
    integers = (SOUND * 32768).round().astype(np.int16)
    arrays = [SOUND, SOUND.tolist(), torch.tensor(SOUND), stereo, stereo.T, integers]
    arrays += [integers.tolist(), integers.astype(np.int32) << 16]
    decoded = SimpleNamespace(data=torch.tensor(stereo), sample_rate=16000)
    values = [
        *("a.wav", "a", Path("a.wav"), wav, text, f"data:audio/wav;base64,{text}"),
        *(base64.b64encode(flac).decode(), (SOUND, 16000), (16000, integers)),
        *({"bytes": wav, "path": "x.wav"}, {"bytes": None, "path": "a.wav"}),
        *({"path": "x.wav", "array": array, "sampling_rate": 16000} for array in arrays),
        SimpleNamespace(get_all_samples=lambda: decoded),
        SimpleNamespace(get_all_samples=None, _hf_encoded={"bytes": wav, "path": None}),
    ]
    for value in values:
        part = {"type": "audio", "audio": value}
        for record in (QA | {"audio": value}, QA | {"audios": [value]}, chat([part])):
            assert_is_the_sound(read_unsettled(record, ReadOptions()))


def test_every_form_of_a_part(wav):
    text = base64.b64encode(wav).decode()
    for part in (
        {"type": "input_audio", "input_audio": {"data": text, "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{text}"}},
        *({"type": "audio", key: "a.wav"} for key in ("audio_url", "path", "url")),
        {"type": "audio", "base64": text},
        {"type": "audio", "array": SOUND, "sampling_rate": 16000},
        {"audio": "a.wav"},
        {"inline_data": {"mime_type": "audio/wav", "data": text}},
    ):
        sample = one(chat([{"type": "text", "text": "Q"}, part]))
        assert outline(sample) == ["Q", "audio"]
        assert_is_the_sound(sample)


def test_an_array_needs_its_rate():
    assert_is_the_sound(
        read_unsettled(QA | {"audio": SOUND, "sampling_rate": 16000}, ReadOptions())
    )
    assert_is_the_sound(*answered([chat([{"type": "audio", "audio": SOUND}])]))
    for array, rate in ((SOUND * 32768, 16000), (SOUND * np.nan, 16000), (SOUND, 16), (["a"], 8e3)):
        with pytest.raises(BadRecordError):
            one(QA | {"audio": {"array": array, "sampling_rate": rate}})


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            chat("Is <audio> or\n<audio>\n?", audios=["a", "a"]),
            ["Is ", "audio", " or", "audio", "?"],
        ),
        (chat("Q<|audio_bos|><|AUDIO|><|audio_eos|>", audio="a.wav"), ["Q", "audio"]),
        (chat("Q<speech>", speech="a.wav"), ["Q", "audio"]),
        (chat("Q<audio>a.wav</audio>\nR"), ["Q", "audio", "R"]),
        (chat([{"type": "text", "text": "Q"}, {"type": "audio"}], audio="a.wav"), ["Q", "audio"]),
        (chat([{"type": "audio", "audio": "a.wav"}], audio="a.wav"), ["audio"]),
        (chat("Q", audio="a", video="b.mp4", image="c.png"), ["image", "video", "audio", "Q"]),
        (chat("<audio>Q<image>", images=["c.png", "a.wav"]), ["audio", "Q", "image"]),
        (chat("What is <audio> in HTML?", audio=None), ["What is <audio> in HTML?"]),
        (QA | {"audio": "a.wav", "transcript": "What is said."}, ["audio", "Q"]),
    ],
)
def test_where_a_recording_goes(record, expected):
    assert outline(one(record)) == expected


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (chat("<audio><audio>", audio="a.wav"), "marker mismatch"),
        (chat("<image>Q", audio="a.wav"), "marker mismatch"),
        (chat("Say it.", "<audio>", audios=["a.wav"]), "audio in an answer"),
        (chat("Say it.", [{"type": "audio", "audio": "a.wav"}]), "audio in an answer"),
        ({"audio": "a.wav", "start": "n/a", "end": 2, "text": "T"}, "'start' must be a time"),
        ({"audio": "a.wav", "start": 1, "end": "", "text": "T"}, "only one of 'start' and 'end'"),
        ({"audio": None, "text": "What was said."}, "missing audio"),
        (QA | {"audio": "https://127.0.0.1/a.wav"}, "URL not allowed"),
    ],
)
def test_bad_records(record, cause):
    with pytest.raises(BadRecordError, match=cause):
        one(record)


def test_sound_is_never_passed_over_unasked():
    for record in (
        chat("<audio>Q"),
        QA | {"voice": "a.wav"},
        QA | {"image": "c.png", "wav": "a.wav"},
    ):
        assert len(asked([record]).questions) == 1
    assert_is_the_sound(*answered([QA | {"voice": "a.wav"}]))
    ignored = one(chat("<audio>Q", audios=["a.wav"]), ignore_fields=["audios"])
    assert outline(ignored) == ["<audio>Q"]


def test_corpora_of_transcripts(wav):
    stored = {"bytes": wav, "path": "1-2.wav"}
    for record in (
        {"file": "/else/1-2.wav", "audio": stored, "text": "T", "speaker_id": 1, "id": "1-2"},
        {"client_id": "c", "path": "a.wav", "sentence": "T", "up_votes": 2, "locale": "en"},
        {"path": "/else/x.wav", "audio": stored, "transcription": "T", "num_samples": 8000},
        {"audio_filepath": "a.wav", "duration": 0.5, "offset": None, "text": "T"},
        {"audio": stored, "file_name": "1-2.wav", "transcript": "T"},
        {"audio": stored, "begin_time": 81.25, "end_time": 81.75, "text": "T"},
    ):
        sample = one(record)
        assert sample.turns[1].text == "T"
        assert_is_the_sound(sample)


def test_folders_and_archives(tmp_path, wav):
    files = {
        "listed/metadata.csv": b"file_name,transcription\na.wav,T\n",
        "beside/a.txt": b"T\n",
        "voice/train.tsv": b"client_id\tpath\tsentence\tup_votes\n1f\ta.wav\tT\t2\n",
        "libri/train-clean-100/19/19.trans.txt": b"19-0 T\n",
        "libri/test-clean/20/20.trans.txt": b"20-0 U\n",
        **dict.fromkeys(("listed/a.wav", "beside/a.wav", "voice/clips/a.wav"), wav),
        "libri/train-clean-100/19/19-0.wav": wav,
        "a.tar": tar_bytes([("1.wav", wav), ("1.json", b'{"text": "T", "wav": "/old/1.wav"}')]),
    }
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    for name in ("listed", "beside", "beside/*.wav", "a.tar", "voice", "libri/train-clean-100"):
        sample = one(str(tmp_path / name))
        assert sample.turns[1].text == "T"
        assert_is_the_sound(sample)
    assert one(str(tmp_path / "libri")).turns[1].text == "T"


@pytest.mark.parametrize("row", ["{}\t{}\n", "{}\t{}\t2\n", "{},{}\n"])
def test_quotes_that_open_in_one_transcript_and_close_in_another(tmp_path, row):
    said = ['"It begins', "goes on", 'and ends"']
    lines = [row.format("path", "sentence"), *(row.format("a.wav", each) for each in said)]
    (tmp_path / "a.tsv").write_text("".join(lines))
    first, *others = settled(str(tmp_path / "a.tsv"))
    assert [each.turns[1].text for each in others] == said[1:]
    assert first.cause == "broken CSV" if "," in row else first.turns[1].text == said[0]


def test_stretches():
    for record in (
        QA | {"audio": "a.wav", "audio_start": "00:01.5", "audio_end": 2},
        QA | {"audio": {"path": "a.wav", "start": 1.5, "end": 2}},
        chat([{"type": "audio", "audio": "a.wav", "audio_start": 1.5}], audio_start=0, audio_end=2),
        {"audio": "a.wav", "start": 1.5, "end": 2, "text": "T"},
        {"audio_filepath": "a.wav", "offset": 1.5, "duration": 0.5, "text": "T"},
    ):
        (clip,) = one(record).audios
        assert (clip.start, clip.end) == (1.5, 2)
    (sample,) = answered([QA | {"audio": "a.wav", "start": 1.5, "end": 2}])  # it may be the answer
    assert (sample.audios[0].start, sample.audios[0].end) == (1.5, 2)


@pytest.mark.parametrize("name", ["long.wav", "long.flac", "long.mp3"])
def test_a_manifests_duration_cuts_a_longer_recording_and_its_rounding_does_not(name):
    whole = heard(write(name, 62_000))[1]  # 3.875 s

    def trained_on(duration, key="audio_filepath", **options):
        (clip,) = one({key: name, "duration": duration, "text": "T"}, **options).audios
        return heard(clip)[1]

    np.testing.assert_array_equal(trained_on(1.5), whole[:24_000])
    for duration in (3.875, 3.87, 3.9, 3, 4, 3875, 0, None, "n/a"):
        np.testing.assert_array_equal(trained_on(duration), whole)
    assert len(trained_on(1.5, ignore_fields=["duration"])) == len(whole)
    assert len(trained_on(1.5, key="audio")) == len(whole)  # only NeMo's is known to mean this


def test_a_pair_may_differ_in_its_recording():
    sample = one(chat("<audio>", audios=["a.wav"], rejected_audios=["b.wav"]))
    assert [clip.name for clip in sample.audios] == ["a.wav", "b.wav"]


def test_a_videos_sound_follows_it(tmp_path):
    path = video.write(tmp_path / "b.mp4", sound=True)
    record = chat("<video>Q", video=path, video_start=0.25, video_end=0.75)
    parts = VideoRef(name="b", path=path, start=0.25, end=0.75), "Q"
    built = Sample(turns=(Turn(role="user", parts=parts), Turn(role="assistant", parts=("A",))))
    assert outline(one(record)) == ["video", "Q"]
    for sample in (
        one(record, use_audio_in_video=True),
        one(built, use_audio_in_video=True),
        one(record | {"mm_processor_kwargs": {"use_audio_in_video": True}}),
    ):
        assert outline(sample) == ["video", "audio", "Q"] and sample.videos[0].has_track
        assert heard(*sample.audios)[0] == (4000, 8000, 1)
    both = [chat("<video><audio>Q", videos=[path], audios=["a.wav"])]
    (given,) = answered(both, use_audio_in_video=True)
    assert given.audios == [AudioRef(name="a.wav", path=str(tmp_path / "a.wav"), is_track=True)]
    own = one(both, use_audio_in_video=True, audio_is_track=False)
    assert [clip.is_track for clip in own.audios] == [True, False]
