"""Recordings in every format, of a sound in which each moment can be told from the others."""

import av
import numpy as np

from vlmpack import AudioRef
from vlmpack.sources import ReadOptions
from vlmpack.sources.media.audio import decode_audio, inspect_audio

CODECS = {"wav": "pcm_s16le", "flac": "flac", "mp3": "libmp3lame", "m4a": "aac", "aac": "aac"}
CODECS |= {"ogg": "vorbis", "opus": "libopus", "webm": "libopus", "mka": "aac", "aiff": "pcm_s16be"}


def chirp(count, rate=16000, seed=0):
    """A tone that rises from about 200 Hz, whatever the rate."""
    seconds = np.arange(count) / rate
    return (0.4 * np.sin(2 * np.pi * (200 + 7 * seed + 40 * seconds) * seconds)).astype(np.float32)


def write(path, count=16000, rate=16000, *, channels=1, codec=None, seed=0, **muxing):
    """The mean of the channels is `chirp`."""
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else np.ones(1)
    values = np.outer(chirp(count, rate, seed), gains).astype(np.float32).reshape(1, -1)
    layout = {1: "mono", 2: "stereo", 3: "3.0", 6: "5.1", 8: "7.1"}[channels]
    with av.open(str(path), "w", options=muxing) as container:
        codec = codec or CODECS[str(path).rpartition(".")[2]]
        stream = container.add_stream(codec, rate, layout=layout, options={"strict": "-2"})
        frame = av.AudioFrame.from_ndarray(values, "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return str(path)


def heard(file, rate=None, options=None, **ref):
    """The size, and the samples at `rate`, or else at the file's own."""
    options = options or ReadOptions()
    if not isinstance(clip := file, AudioRef):
        where = {"data": file} if isinstance(file, bytes) else {"path": str(file)}
        clip = AudioRef(name="clip", **where, **ref)
    (size, content), _ = inspect_audio(clip, options)
    (samples,) = decode_audio(clip, size, [rate or size.rate], options, content)
    return size, samples
