"""A record's recordings: the forms in which they are given, their transcripts and their stretch."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from PIL import Image

from vlmpack.errors import BadRecordError
from vlmpack.questions import Question, Remedy, UnclearRecordError
from vlmpack.sample import AUDIO, AudioRef, ImageRef, MediaRef, Turn, VideoRef
from vlmpack.sources.media.audio import RATES
from vlmpack.sources.media.audio_headers import as_wav, mono
from vlmpack.sources.media.image_refs import ImageFinder
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.account import Account, Fields, Names
from vlmpack.sources.records.fields import EXTENSIONS, kind_of_name, tidy
from vlmpack.sources.records.stretches import as_seconds, take_seconds, with_stretch
from vlmpack.sources.records.values import brief, is_blank, wrong_type

# These have other meanings too, so they count only where they look like a recording.
OTHER_NAMES = (
    *("audio_path", "audio_paths", "audio_file", "audio_files", "audio_filepath", "audio_filename"),
    *("wav", "wav_path", "wav_file", "wav_filename", "speech", "sound", "path", "file"),
)
TRANSCRIPTS = ("transcript", "transcription", "sentence", "normalized_text")

_NAMES = Names({"array": ("array", "waveform", "raw")})
_RATES = ("sampling_rate", "sample_rate", "sr")
_STARTS = ("start", "start_time", "begin", "begin_time", "offset")
_ENDS = ("end", "end_time", "stop", "duration")
_TIMES = frozenset(("audio_start", "audio_end", *_STARTS))
_SIGNATURE = re.compile(rb"RIFF....WAVE|fLaC|OggS|ID3|....ftypM4A", re.DOTALL)
_BARE_BASE64 = re.compile(r"(?:SUQz|ZkxhQ|T2dnUw|//[s-vM-PE-H])[A-Za-z0-9+/=\s]{300,}\Z")
_LOUDEST = 64  # floats go a little over 1, but 16-bit values that were never scaled go far over
_MOST_CHANNELS = 64
_NO_RATE = Question(
    "",
    "A recording is an array with no sampling_rate beside it.",
    answers=(Remedy("give the rate of all such arrays, such as 16,000", sampling_rate=16_000),),
)
_WHOSE_TRACK = Question(
    "",
    "With use_audio_in_video, a recording that follows a video may be its sound, or more sound.",
    answers=(
        Remedy("take it for the video's sound, as LLaMA-Factory does", audio_is_track=True),
        Remedy("use the video's own sound, and then the recording", audio_is_track=False),
    ),
)


def looks_like_audio(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith("data:audio/") or kind_of_name(value[-1000:]) == AUDIO
    if isinstance(value, bytes):
        return bool(_SIGNATURE.match(value))
    if isinstance(value, Mapping):
        is_array = "array" in value and "sampling_rate" in value
        return is_array or any(looks_like_audio(value.get(key)) for key in ("bytes", "path"))
    if isinstance(value, os.PathLike):
        return looks_like_audio(os.fsdecode(value))
    if isinstance(value, list | tuple):
        return bool(value) and looks_like_audio(value[0])
    return isinstance(value, AudioRef) or hasattr(value, "get_all_samples")


def name_fields(record: Fields) -> None:
    """Give the usual names to a recording and a transcript that have others."""
    keys = dict(record.keys)
    # A folder's metadata file names it as it would an image. Beside "audio", that only repeats it.
    is_listed = isinstance(listed := record.get("images"), str) and looks_like_audio(listed)
    others = [keys.pop("images")] if is_listed else []
    if "audios" not in record:
        if not ("videos" in record or "images" in record):
            others = [keys[name] for name in OTHER_NAMES if looks_like_audio(record.get(name))]
        if not others:
            return
        keys["audios"] = others[0]
    has_text = any(name in record for name in ("caption", "messages", "answer", "texts"))
    if not has_text and (transcript := next((n for n in TRANSCRIPTS if n in keys), None)):
        keys["caption"] = keys[transcript]
    record.keys = keys


def one_audio(value: Any, finder: ImageFinder, account: Account, path: str) -> AudioRef:
    """A file in any form that an image's has, an array with its rate, or torchcodec's decoder."""
    if isinstance(value, AudioRef):
        if value.path is None:
            return value
        found = one_audio(value.path, finder, account, path)
        return replace(value, path=found.path, data=found.data, trusted=found.trusted)
    if hasattr(value, "get_all_samples"):  # `datasets` keeps the file that it was made from
        if not (file := getattr(value, "_hf_encoded", None)):
            decoded = value.get_all_samples()
            return _of_array(decoded.data, decoded.sample_rate)
        value = file
    if isinstance(value, Mapping):
        at = len(account.opened)
        if any(not is_blank(value[key]) for key in _NAMES.find(value).get("array", ())):
            fields = account.open(value, _NAMES, AUDIO, path)
            fields.take("path", "metadata")
            audio = _of_array(fields.take("array", AUDIO), _take_rate(account, finder.options))
        else:
            audio = as_audio(finder.one(value, account, path, AUDIO))
        return with_own_fields([audio], account.opened[at])[0]
    items = value if isinstance(value, list | tuple) else ()
    if _is_array_and_rate(items):
        return _of_array(*sorted(items, key=lambda item: isinstance(item, Real)))
    if items or (hasattr(value, "__array__") and not isinstance(value, Image.Image)):
        return _of_array(value, _take_rate(account, finder.options))
    if isinstance(value, str) and _BARE_BASE64.match(value):
        value = f"data:;base64,{value}"
    if isinstance(value, str | os.PathLike) and (text := os.fsdecode(value).strip()):
        return as_audio(finder.from_text(text, EXTENSIONS[AUDIO]))
    if not isinstance(value, bytes | bytearray | memoryview | ImageRef):
        raise wrong_type("a recording", "a path, bytes, or an array with its rate", value)
    return as_audio(finder.one(value, account, path, AUDIO))


def as_audio(file: ImageRef | VideoRef) -> AudioRef:
    name = file.name.replace("embedded image", "embedded audio")
    return AudioRef(name=name, data=file.data, path=file.path, trusted=file.trusted)


def is_one_clip(items: Any) -> bool:
    """Whether a list is one recording: its samples, or those with their rate."""
    return isinstance(items[0], Real) or _is_array_and_rate(items)


def _is_array_and_rate(items: Any) -> bool:
    """librosa and soundfile give the array first, and SciPy the rate."""
    return len(items) == 2 and sum(isinstance(item, Real) for item in items) == 1


def _take_rate(account: Account, options: ReadOptions) -> object:
    """From the object or the part that holds an array, or else its record, or else the option."""
    for fields in (*account.opened[-1:], *account.opened[:1]):
        if name := next(filter(fields.__contains__, _RATES), None):
            return fields.take(name, "rate of the samples")
    if options.sampling_rate is None:
        raise UnclearRecordError(_NO_RATE)
    return options.sampling_rate


def _of_array(values: Any, rate: Any) -> AudioRef:
    if not (whole := tidy(rate).removesuffix(".0")[:9]).isdecimal() or int(whole) not in RATES:
        raise wrong_type("a sampling rate", f"from {RATES[0]:,} to {RATES[-1]:,}", rate)
    array: Any = np.empty((0, 0))
    with suppress(TypeError, ValueError, RuntimeError):
        array = np.atleast_2d(np.asarray(values))
    array = array.T if len(array) > array.shape[1] else array  # channels are the shorter side
    if (
        array.dtype.kind not in "fiu"
        or array.ndim > 2
        or not 0 < min(array.shape) <= _MOST_CHANNELS
    ):
        raise wrong_type("a recording's array", "numbers, in one row for each channel", values)
    peak = max(float(array.max()), -float(array.min()))
    if array.dtype.kind == "i" and array.itemsize > 2 and peak <= 2**15:  # as in a JSON list
        array = array.clip(max=2**15 - 1).astype(np.int16)
    elif array.dtype not in (np.uint8, np.int8, np.int16, np.int32) and not peak <= _LOUDEST:
        detail = f"its array reaches {peak:g}. Give finite values between -1 and 1."
        raise BadRecordError("unreadable audio", detail)
    return AudioRef(name="array", data=as_wav(mono(array), int(whole)))


def with_own_fields(audios: list[AudioRef], fields: Fields) -> list[AudioRef]:
    """The recordings with the stretch that an object, a part or a record gives them."""
    is_manifest = "audio_filepath" in fields.keys  # NeMo's name
    if _TIMES.isdisjoint(fields.keys) and not is_manifest:
        return audios
    start, end = (take_seconds(fields, name, AUDIO) for name in ("audio_start", "audio_end"))
    # Beside a question, a start and an end may as well be its answer.
    is_plain = fields.kind != "record" or not any(
        name in fields for name in ("question", "answer", "messages", "texts")
    )
    if is_plain and start is None and end is None:
        start, end = _plain_stretch(fields)
        if is_manifest and start is None and (duration := as_seconds(fields.get("duration"))):
            fields.take("duration", "cuts a longer recording")
            return [replace(audio, duration=duration) for audio in audios]
    return [with_stretch(audio, start, end) for audio in audios]


def _plain_stretch(fields: Fields) -> tuple[float | None, float | None]:
    """From a pair of fields such as start and end, or NeMo's offset and duration."""
    first, last = (
        max((name for name in names if name in fields.keys), key=fields.__contains__, default="")
        for names in (_STARTS, _ENDS)
    )
    times = [as_seconds(fields.get(name)) for name in (first, last) if name != "duration"]
    if not (first and last) or times.count(None) == len(times):  # they may be dates
        return None, None
    start, end = (take_seconds(fields, name, AUDIO) for name in (first, last))
    if start is None or end is None:
        detail = f"it has only one of {first!r} and {last!r}. Give both, in seconds."
        raise BadRecordError("unsupported field", detail)
    return start, start + end if last == "duration" else end


def with_tracks(turn: Turn, options: ReadOptions) -> Turn:
    """The turn with each video's sound after that video. A list of frames has none of its own."""
    parts: list[str | MediaRef] = []
    for part, following in zip(turn.parts, (*turn.parts[1:], ""), strict=False):
        if isinstance(part, AudioRef) and parts and isinstance(video := parts[-1], VideoRef):
            part = replace(part, is_track=part.is_track or video.has_track)
        elif isinstance(part, VideoRef) and not part.has_track:
            if isinstance(following, AudioRef) and options.audio_is_track is None:
                raise UnclearRecordError(replace(_WHOSE_TRACK, example=brief(following.name)))
            is_given = isinstance(following, AudioRef) and bool(options.audio_is_track)
            part = replace(part, has_track=is_given or not part.frames)
            if part.has_track and not is_given:
                parts.append(part)
                part = replace(as_audio(part), start=part.start, end=part.end, is_track=True)
        parts.append(part)
    return replace(turn, parts=tuple(parts))
