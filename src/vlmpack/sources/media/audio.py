"""Measure a recording from its header or its packets, and decode a stretch of it as mono."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlmpack.errors import BadRecordError
from vlmpack.sample import AudioRef, AudioSize
from vlmpack.sources.media.audio_headers import CUT_SHORT, header_of, mono
from vlmpack.sources.media.ffmpeg.process import decoder_faults, request
from vlmpack.sources.media.files import OpenFile, found_once, open_media, unchanged
from vlmpack.sources.media.interface import MediaInfo, MediaKind, Probe, changed, refuse_loss
from vlmpack.sources.options import ReadOptions

Samples = NDArray[np.float32]

RATES = range(1000, 768_001)

_SCAN_VERSION = 1  # raise it when the same file would give another scan
_LATE_SECONDS = 0.5  # labelled stretches often end a little after their recording does
_ROUNDING_SECONDS = 1  # a manifest's duration may be rounded down to whole seconds
_STATED_SLACK_SECONDS = 0.25  # a header may count the encoder's delay and padding
# Less than a syllable. So much may be damaged, or differ from what was measured, as it does by a
# packet between versions of FFmpeg. The clip gets its measured length all the same.
_SLACK_SECONDS = 0.05
_LONGEST_BLOCK = 1 << 16  # of a FLAC file, in samples
_PREVIEW_RATE, _PLAYED_RATE = 8000, 16_000
_WAVEFORM = (240, 720)


class Recording(NamedTuple):
    """A whole file. `marks` are packets to seek to, or None where a timestamp is a position."""

    hash: int
    samples: int
    rate: int
    loss: str
    marks: list[Sequence[int]] | None


def inspect_audio(audio: AudioRef, options: ReadOptions) -> Probe:
    """The size is that of the stretch, and the hash that of the whole file."""
    with open_media(audio, options, was_measured=False) as opened:
        whole = _recording(audio, opened, options)
    seconds = whole.samples / whole.rate
    if audio.duration and not audio.is_stretch and seconds >= audio.duration + _ROUNDING_SECONDS:
        audio = replace(audio, end=audio.duration)
    if whole.loss and not (audio.end is not None and audio.end <= seconds):
        cause = "truncated audio" if whole.loss == CUT_SHORT else "damaged audio"
        refuse_loss(audio, cause, whole.loss, "cut_short", options)
    first, last = _stretch(audio, whole)
    is_late = audio.end is not None and audio.end > seconds + _LATE_SECONDS
    if is_late and not (audio.is_track or _is_cut_out(audio, seconds)):
        what = f"lasts {seconds:.2f} s, but its stretch ends at {audio.end:g}. Give it in seconds."
        refuse_loss(audio, "audio ends too early", what, "cut_short", options)
    if last - first >= 2**31:  # the index holds 32 bits
        raise BadRecordError("audio too long", f"{audio.name} has over 2**31 samples. Cut it.")
    return MediaInfo(AudioSize(last - first, whole.rate, int(audio.is_track)), whole.hash), []


def _recording(audio: AudioRef, opened: OpenFile, options: ReadOptions) -> Recording:
    most, header = options.max_audio_seconds, header_of(opened.read, opened.size)

    def scan() -> Any:
        samples, rate, loss, marks = header.samples, header.rate, header.loss, None
        if not samples:
            ((found, _),) = request(audio, opened.file, options, "scan", most)
            samples, rate, marks = found["samples"], found["rate"], found["marks"]
            is_cut = samples < found["stated"] - _STATED_SLACK_SECONDS * rate
            loss = loss or (CUT_SHORT if is_cut else "")
        if rate not in RATES:
            detail = f"{audio.name} has {rate:,} samples a second, by its header. Replace it."
            raise BadRecordError("unreadable audio", detail)
        if samples > most * rate:
            detail = f"{audio.name} lasts over {most:,} s. Cut it, or raise max_audio_seconds."
            raise BadRecordError("audio too long", detail)
        if not samples:
            raise BadRecordError("unreadable audio", f"{audio.name} has no samples. Replace it.")
        return [opened.hash(), samples, rate, loss, marks]

    if not (opened.is_large or (audio.is_stretch and not header.samples)):  # not worth keeping
        return Recording(*scan())
    return found_once(audio, opened, options, [_SCAN_VERSION, most], scan, Recording._make)


def _is_cut_out(audio: AudioRef, seconds: float) -> bool:
    """Corpora often give each clip's file beside its place in the recording that it came from."""
    length = math.inf if audio.end is None else audio.end - audio.start
    return not audio.is_track and abs(length - seconds) <= _SLACK_SECONDS


def _stretch(audio: AudioRef, whole: Recording) -> tuple[int, int]:
    seconds = whole.samples / whole.rate
    if _is_cut_out(audio, seconds) and audio.start > _SLACK_SECONDS:
        return 0, whole.samples
    end = math.inf if audio.end is None else audio.end
    first, last = (round(min(time * whole.rate, whole.samples)) for time in (audio.start, end))
    if not 0 <= first < last:
        raise BadRecordError(
            "empty stretch of audio",
            f"{audio.name} lasts {seconds:.2f} s, and has no sound from {audio.start:g} s to "
            f"{end:g} s. Give the start and the end in seconds.",
        )
    return first, last


def decode_audio(
    audio: AudioRef,
    size: AudioSize,
    rates: Sequence[int],
    options: ReadOptions,
    content: int | None = None,
) -> Iterator[Samples]:
    """For each rate, the clip as mono float32, with exactly `size.samples_at(rate)` samples.

    Raises BadRecordError for damage, and for a file that has another size, or another hash than
    `content`.
    """
    with open_media(audio, options, was_measured=True) as opened:

        def is_same(now: OpenFile) -> bool:
            if now.is_large or audio.is_stretch:
                return content in (None, _recording(audio, now, options).hash)
            return content is None or content == now.hash()

        with unchanged(audio, opened, is_same):
            clips = [_decode(audio, opened, size, rate, options) for rate in rates]
    yield from clips


def _decode(
    audio: AudioRef, opened: OpenFile, size: AudioSize, rate: int, options: ReadOptions
) -> Samples:
    first, last, mark, slack = 0, size.samples, None, round(_SLACK_SECONDS * size.rate)
    until = last + slack + 1  # to notice a file that goes on
    if audio.is_stretch:
        whole = _recording(audio, opened, options)
        first, last = _stretch(audio, whole)
        if last - first != size.samples:
            raise changed(audio)
        until, mark = last, _mark_before(first, whole)
    elif audio.duration and last == round(audio.duration * size.rate):
        until = last  # measuring may have cut it there
    header = header_of(opened.read, opened.size)
    if header.dtype and header.rate == size.rate == rate:  # there is nothing to decode
        step = header.channels * np.dtype(header.dtype).itemsize
        own_rate, reached, lost = rate, min(header.samples, until), 0
        data = opened.read(header.offset + first * step, (min(last, reached) - first) * step)
        values = np.frombuffer(data, header.dtype, len(data) // step * header.channels)
        samples = mono(values.reshape(-1, header.channels).T)
    else:
        replies = list(
            request(audio, opened.file, options, "decode", first, last, until, mark, rate)
        )
        own_rate, reached, lost = replies[-1][0]
        blocks = [data.view(np.float32) for _, data in replies]  # the result's own is empty
        samples = blocks[0] if len(blocks) == 2 else np.concatenate(blocks)
    if own_rate != size.rate or reached > last + slack:
        raise changed(audio, "has another length than")
    if lost + last - reached > slack:
        what = "has parts that are damaged or missing. Replace it."
        refuse_loss(audio, "damaged audio", what, "damaged_frames", options)
    if not np.isfinite(samples).all():
        raise BadRecordError("damaged audio", f"{audio.name} holds NaN or infinity. Replace it.")
    count = size.samples_at(rate)  # which a resampler may miss by one
    return samples[:count] if len(samples) >= count else np.pad(samples, (0, count - len(samples)))


def _mark_before(first: int, whole: Recording) -> Sequence[int] | None:
    if whole.marks is None:
        start = first - _LONGEST_BLOCK
        return (start, start, 0) if start > 0 else None
    at = bisect_right(whole.marks, first, key=lambda mark: mark[1])
    return whole.marks[at - 1] if at else None


def _picture(audio: AudioRef, size: AudioSize, options: ReadOptions) -> NDArray[np.uint8]:
    return waveform(*decode_audio(audio, size, [min(size.rate, _PREVIEW_RATE)], options))


def waveform(samples: NDArray[Any]) -> NDArray[np.uint8]:
    """A picture of the samples, with the loudest at full height."""
    height, width = _WAVEFORM
    edges = np.arange(width) * len(samples) // width
    scale = (height / 2 - 1) / max(float(abs(samples).max()), 1e-4)
    low, high = (each.reduceat(samples, edges) * scale for each in (np.minimum, np.maximum))
    levels = (height // 2 - np.arange(height))[:, None]
    is_inked = (low - 0.5 <= levels) & (levels <= high + 0.5)
    return np.array([(244, 245, 247), (37, 99, 160)], np.uint8)[is_inked.astype(np.intp)]


def _as_mp3(audio: AudioRef, size: AudioSize, options: ReadOptions, seconds: int) -> bytes:
    """The clip's first `seconds`, at 3 kB a second."""
    (samples,) = decode_audio(audio, size, [_PLAYED_RATE], options)
    start = samples[: seconds * _PLAYED_RATE].clip(-1, 1).tobytes()
    ((found, _),) = request(audio, start, options, "compress", _PLAYED_RATE)
    return bytes(found)


KIND = MediaKind(
    inspect_audio,
    decode_audio,
    everything=lambda size: [min(size.rate, _PREVIEW_RATE)],
    picture=_picture,
    sound=_as_mp3,
    passing_causes=decoder_faults(AudioRef.kind),
)
