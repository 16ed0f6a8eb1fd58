"""Recordings as files really are: exact sizes, the right samples, and no wrong ones."""

import os
import struct
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from support import video
from support.recordings import CODECS, chirp, heard, write

from vlmpack import AudioRef, BadRecordError
from vlmpack.sources import ReadOptions
from vlmpack.sources.media import audio
from vlmpack.sources.media.audio import decode_audio, inspect_audio
from vlmpack.sources.media.interface import MediaChangedError

OPTIONS, CUT = ReadOptions(), ReadOptions(ignore_fields=["cut_short"])
LOSSLESS = ("wav", "flac", "aiff")
# These cannot say where the encoder's padding starts, as FFmpeg writes them. ADTS keeps its delay.
PADDED = {"aac": 2048, "mka": 1024, "ogg": 1024, "mp3": 47}


def error(found, expected):
    return float(np.sqrt(np.mean((found - expected) ** 2)))


@pytest.fixture
def requests(monkeypatch):
    methods, request = [], audio.request
    monkeypatch.setattr(audio, "request", lambda *a: methods.append(a[3]) or request(*a))
    return methods


@pytest.mark.parametrize("extension", CODECS)
def test_sizes_samples_and_stretches_in_a_sweep(tmp_path, extension, monkeypatch):
    if extension in ("m4a", "ogg", "mka") and int(av.__version__.partition(".")[0]) < 18:
        pytest.skip("this FFmpeg writes other lengths than it is given")
    monkeypatch.setattr(audio, "_SLACK_SECONDS", 0)  # so that any miscount is an error
    random = np.random.default_rng(list(extension.encode()))
    rates = [8000, 11025, 44101, 96000] if extension in LOSSLESS else [16000, 22050, 44100]
    for at, seconds in enumerate((0.1, 0.5, 3)):
        rate = 48000 if CODECS[extension] == "libopus" else int(random.choice(rates))
        count = int(rate * seconds * (1 + random.random()))
        channels = 2 if extension == "ogg" else int(random.choice([1, 2, 6][: 2 + (at == 0)]))
        channels = min(channels, 2) if extension not in LOSSLESS else channels
        path = write(tmp_path / f"{at}.{extension}", count, rate, channels=channels)
        size, samples = heard(path)
        assert 0 <= size.samples - count <= PADDED.get(extension, 0) and size.rate == rate
        assert samples.dtype == np.float32 and samples.shape == (size.samples,)
        delay = 1024 * (extension == "aac")
        limit = 1e-4 if extension in LOSSLESS else 0.08
        assert error(samples[delay : delay + count], chirp(count, rate)) < limit
        _, resampled = heard(Path(path).read_bytes(), 16000)
        assert len(resampled) == size.samples_at(16000)
        if not delay:
            inner = slice(100, count * 16000 // rate - 100)
            assert error(resampled[inner], chirp(len(resampled))[inner]) < 10 * limit**1.5 + 1e-3
        first, last = sorted(random.integers(size.samples // 2, size.samples, 2).tolist())
        _, stretch = heard(path, start=first / rate, end=last / rate)
        assert len(stretch) == last - first and error(stretch, samples[first:last]) < limit / 10


@pytest.mark.parametrize(
    ("name", "subtype"),
    [
        *(("a.wav", each) for each in ("PCM_U8", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")),
        *(("a.flac", "PCM_24"), ("a.rf64", "PCM_16"), ("a.wavex", "PCM_16"), ("a.ogg", "VORBIS")),
        ("a.mp3", "MPEG_LAYER_III"),
    ],
)
def test_another_librarys_files(tmp_path, name, subtype, monkeypatch):
    """Its Vorbis encoder switches block sizes at each click, and its MP3 has a variable rate."""
    monkeypatch.setattr(audio, "_SLACK_SECONDS", 0)
    values = chirp(90_001, 22050)
    values[::3000] = 0.9
    soundfile.write(tmp_path / name, np.stack([values, values / 2], 1), 22050, subtype)
    expected = soundfile.read(tmp_path / name, dtype="float32")[0].mean(1)
    size, samples = heard(tmp_path / name)
    assert size[:2] == (90_001, 22050) and abs(samples - expected).max() < 1e-4
    assert abs(heard(tmp_path / name, start=3.2)[1] - expected[70560:]).max() < 1e-4


def test_wav_and_flac_are_measured_with_no_decoder(tmp_path, requests):
    for name in ("a.wav", "a.flac"):
        inspect_audio(AudioRef(name=name, path=write(tmp_path / name, 300_000)), OPTIONS)
    heard(tmp_path / "a.wav", start=1.0, end=2.0)
    assert not requests


def test_a_long_recording_is_scanned_once_for_all_its_stretches(tmp_path, requests):
    path = write(tmp_path / "a.mp3", 80_000)
    assert all(heard(path, start=at, end=at + 1.0)[0].samples == 16000 for at in range(4))
    assert requests.count("scan") == 1


def with_data_size(path, size):
    data = Path(path).read_bytes()
    at = data.index(b"data") + 4
    return data[:at] + struct.pack("<I", size) + data[at + 4 :]


def with_flac_count(path, count):
    data = Path(path).read_bytes()
    return data[:22] + struct.pack(">I", count) + data[26:]


def test_headers_that_do_not_know_the_length(tmp_path):
    wav, flac = (write(tmp_path / name, 30_001) for name in ("a.wav", "a.flac"))
    files = [with_data_size(wav, size) for size in (0, 0x7FFFF000, 0xFFFFFFFF)]
    files += [with_flac_count(flac, count) for count in (0, 20_000)]
    files += [Path(wav).read_bytes() + tag for tag in (b"LIST\x20\0\0\0" + b"x" * 32, bytes(99))]
    for file in files:
        assert error(heard(file)[1], chirp(30_001)) < 1e-4
        assert len(heard(file, 8000)[1]) == 15_001
    bare = Path(write(tmp_path / "a.mp3", 30_001, write_xing="0")).read_bytes()
    assert 30_001 < (count := heard(bare)[0].samples) < 32_000
    assert heard(bare + b"TAG" + bytes(125))[0].samples == count


def test_joined_mp3_files_are_read_whole_unless_their_rates_differ(tmp_path):
    how = {"write_xing": "0", "id3v2_version": "0"}
    mono, stereo, quick = (
        Path(write(tmp_path / "a.mp3", 20_000, rate, channels=channels, **how)).read_bytes()
        for rate, channels in ((16000, 1), (16000, 2), (44100, 1))
    )
    _, both = heard(mono + stereo)
    np.testing.assert_allclose(both, np.concatenate([heard(mono)[1], heard(stereo)[1]]), atol=0.01)
    with pytest.raises(BadRecordError, match="changes its sampling rate"):
        heard(mono + quick)


def test_a_wav_header_that_hides_sound_is_refused(tmp_path):
    soundfile.write(tmp_path / "pause.wav", np.append(np.zeros(8000), chirp(8000)), 16000)
    for path in (write(tmp_path / "a.wav"), tmp_path / "pause.wav"):
        with pytest.raises(BadRecordError, match="holds more than its header says"):
            heard(with_data_size(path, 2000))


@pytest.mark.parametrize("extension", ["wav", "flac", "mp3", "m4a", "opus", "webm", "aiff"])
def test_a_truncated_file_is_found_when_measured(tmp_path, extension):
    how = {"movflags": "faststart"} if extension == "m4a" else {}
    whole = Path(write(tmp_path / f"a.{extension}", 192_000, 48000, **how)).read_bytes()
    cut = whole[: len(whole) * 2 // 3]
    with pytest.raises(BadRecordError, match=r"truncated audio.*ignore_fields=\['cut_short'\]"):
        inspect_audio(AudioRef(name="a", data=cut), OPTIONS)
    size, samples = heard(cut, options=CUT)
    assert 90_000 < size.samples < 150_000
    assert error(samples[:90_000], chirp(90_000, 48000)) < 0.05
    assert heard(cut, start=0.5, end=1.0)[0].samples == 24_000


def test_damage_in_the_middle_is_a_bad_record(tmp_path):
    data = bytearray(Path(write(tmp_path / "a.flac", 80_000)).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 300] = bytes(300)
    with pytest.raises(BadRecordError, match="damaged audio"):
        heard(bytes(data))
    size, samples = heard(bytes(data), options=ReadOptions(ignore_fields=["damaged_frames"]))
    assert size.samples == len(samples) == 80_000


@pytest.mark.parametrize("extension", ["wav", "mp3"])
@pytest.mark.parametrize("stretch", [{}, {"start": 0.1, "end": 0.6}])
def test_a_changed_file_gives_no_samples(tmp_path, extension, stretch):
    clip = AudioRef(name="a", path=write(tmp_path / f"a.{extension}"), **stretch)
    (size, content), _ = inspect_audio(clip, OPTIONS)
    os.utime(clip.path, (1, 1))
    assert len(*decode_audio(clip, size, [16000], OPTIONS, content)) == size.samples
    write(clip.path, seed=1)
    with pytest.raises(MediaChangedError):
        list(decode_audio(clip, size, [16000], OPTIONS, content))
    for count in (4000,) if stretch else (4000, 32000):  # with no hash to go by
        write(clip.path, count)
        with pytest.raises(BadRecordError):
            list(decode_audio(clip, size, [16000], OPTIONS))


def test_stretches_that_do_not_fit_their_file(tmp_path):
    path = write(tmp_path / "a.wav", 32000)
    assert heard(path, start=1.5, end=2.3)[0].samples == 8000
    assert heard(path, start=71.5, end=73.5)[0].samples == 32000  # it has been cut out already
    with pytest.raises(BadRecordError, match="empty stretch"):
        heard(path, start=500.0, end=1500.0)
    with pytest.raises(BadRecordError, match="ends too early"):
        heard(path, start=0.0, end=1500.0)


def test_what_is_no_recording(tmp_path):
    wav = Path(write(tmp_path / "a.wav", 48000)).read_bytes()
    soundfile.write(tmp_path / "nan.wav", np.full(100, np.nan), 16000, "FLOAT")
    (tmp_path / "list.wav").write_text(f"ffconcat version 1.0\nfile {tmp_path / 'a.wav'}\n")
    causes = {
        b"": "unreadable audio",
        b"<html>Not found</html>": "unreadable audio",
        wav[: wav.index(b"data") + 4] + bytes(4): "has no samples",
        wav[:24] + struct.pack("<I", 2) + wav[28:]: "2 samples a second",
        tmp_path / "nan.wav": "NaN",
        tmp_path / "list.wav": "unreadable audio",
        tmp_path / "none.wav": "missing audio",
        video.write(tmp_path / "a.mp4"): "no audio stream",
    }
    for file, cause in causes.items():
        with pytest.raises(BadRecordError, match=cause):
            heard(file)
    for file in (wav, write(tmp_path / "a.mp3", 48000)):
        with pytest.raises(BadRecordError, match="raise max_audio_seconds"):
            heard(file, options=ReadOptions(max_audio_seconds=2))


def test_garbled_bytes_give_the_measured_count_or_a_bad_record(tmp_path):
    random = np.random.default_rng(0)
    for extension in ("wav", "flac", "mp3", "m4a", "opus"):
        whole = Path(write(tmp_path / f"a.{extension}", 12_000)).read_bytes()
        for reach in [60] * 12 + [len(whole)] * 6:
            data = bytearray(whole)
            data[random.integers(4, reach)] = random.integers(256)
            try:
                size, samples = heard(bytes(data), 16000)
            except BadRecordError as refusal:
                assert "decoder" not in refusal.cause
            else:
                assert len(samples) == size.samples_at(16000)
