"""The worker's requests about a recording. A position is a count of samples from the first."""

import io
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from vlmpack.sources.media.audio_headers import mono
from vlmpack.sources.media.ffmpeg.job import Job, RefusedError, is_default

Samples = NDArray[np.float32]
Mark = Sequence[int]  # a packet's timestamp, position and size. Size 0: timestamps are positions

_EDGE = 8  # packets at each end of a file, which hold the encoder's delay and padding
_WARM_UP = 2  # packets, after which a decoder that has skipped some gives the right count
_LEAD_SECONDS = 0.5  # after which it gives the right sound
_DRIFT_SECONDS = 0.1  # between the timestamps and the count, past which the packets are not trusted
_BLOCK = 1 << 19
_ONE_THREAD: Any = {"threads": 1} if hasattr(av.AudioResampler, "threads") else {}
_VORBIS_LENGTHS = {2**a + 2**b for a in range(4, 12) for b in range(4, 12)}
_UNPACKETED = ("wav", "w64", "aiff", "au", "nistsphere")  # which seek to any sample
_STATE_DURATION = ("mov", "flac", "aiff", "caf")  # of most others it is estimated


class AudioJob(Job):
    formats = f"{Job.formats},wav,w64,flac,mp3,aac,aiff,au,caf,nistsphere,amr"
    usual_format = "WAV or FLAC"

    def _open(self) -> tuple[Any, Any]:
        # FFmpeg would search the start of a WAV file for other codecs, which outlasts decoding it.
        self._file.seek(0)
        quick = {"max_probe_packets": "0"} if self._file.read(12)[8:] == b"WAVE" else {}
        container = self._container(**quick)
        if not container.streams.audio:
            raise RefusedError("no audio stream", "holds no sound. Remove the record")
        stream = max(container.streams.audio, key=is_default)
        if stream.codec_context is None or not stream.rate:
            raise RefusedError("unreadable audio", "has a codec that PyAV lacks, or no samples")
        stream.codec_context.thread_count = 1  # the loader has its own workers
        if stream.codec_context.name == "flac":  # or else damage is decoded into noise
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
        self._codec, self._rate = stream.codec_context, stream.rate
        self._kind = container.format.name.partition(",")[0]
        self._unit = float(stream.time_base * self._rate)  # the samples in a tick of the clock
        self._lost = 0
        return container, stream

    def _decoded(self, packet: Any, *, is_last: bool) -> tuple[list[Any], int]:
        """A packet's frames, and the samples that it counts for. A damaged one keeps its time."""
        stated = round((packet.duration or 0) * self._unit)
        try:
            frames = self._codec.decode(packet)
        except av.error.FFmpegError:
            missed = 0 if is_last else stated  # a file often ends in a tag, or half a packet
            self._lost += missed
            return [], missed
        if is_last:
            frames += self._codec.decode(None)
        count = 0
        for frame in frames:
            if frame.sample_rate != self._rate:
                raise RefusedError("damaged audio", "changes its sampling rate midway. Convert it")
            count += frame.samples
        # MP4 leaves the encoder's padding in its last packet, and gives that a shorter duration.
        return frames, min(count, stated or count) if is_last and self._kind == "mov" else count

    def scan(self, most_seconds: int, skims: bool = True) -> dict[str, Any]:
        """The count of samples, and about once a second a `Mark`.

        Only the packets at the two ends are decoded, if the durations of the others bear trust.
        """
        container, stream = self._open()
        with container:
            count = usual = 0
            origin, marks = 0.0, list[Mark]()
            for at, (packet, left) in enumerate(_with_left(self._packets(container, stream))):
                if count >= self._rate * (len(marks) + 1) and packet.pts is not None:
                    marks.append((packet.pts, count, packet.size))
                length = round((packet.duration or 0) * self._unit)
                end = (packet.pts or 0) * self._unit + length - origin
                if not skims or at < _EDGE or left < _EDGE - _WARM_UP:
                    _, usual = self._decoded(packet, is_last=not left)
                    count += usual
                    origin += end - count
                else:
                    if self._kind == "ogg" and self._codec.name == "vorbis":
                        # Where the block size changes, only the time of a packet's end is right.
                        length = round(end - count)
                        is_exact = length in _VORBIS_LENGTHS
                    else:  # Ogg and FLAC take a duration from the packet itself. Others store it.
                        is_exact = length == usual or self._kind in ("ogg", "flac")
                    is_even = abs(end - count - length) < _DRIFT_SECONDS * self._rate
                    if not (length and usual and is_exact and is_even) or packet.is_discard:
                        return self.scan(most_seconds, skims=False)
                    if left < _EDGE:
                        self._decoded(packet, is_last=False)
                    count += length
                if count > most_seconds * self._rate:
                    break
            is_plain = self._kind in _UNPACKETED and self._codec.name.startswith("pcm_")
            return {
                "samples": count,
                "rate": self._rate,
                "stated": round(self._stated_seconds(container, stream) * self._rate),
                "marks": None if is_plain and self._unit == 1 else marks,
            }

    def _stated_seconds(self, container: Any, stream: Any) -> float:
        """The length in the file's header, or 0 if it has none."""
        if self._kind == "matroska" and len(container.streams) == 1:
            return float((container.duration or 0) / av.time_base)
        # An MP3 file starts late only if it has the header that gives its delay and its length.
        is_stated = self._kind in _STATE_DURATION or (self._kind == "mp3" and stream.start_time)
        return float((stream.duration or 0) * stream.time_base) if is_stated else 0.0

    def decode(
        self, first: int, last: int, until: int, mark: Mark | None, rate: int
    ) -> tuple[int, int, int]:
        """Send the samples `first:last` as mono float32 at `rate`, after seeking to any `mark`.

        Returns the file's own rate, the position reached, which is `until` unless the file ends
        before that, and how many samples on the way were damaged, and are silent.
        """
        container, stream = self._open()
        with container:
            position, packets = 0, _with_left(self._packets(container, stream))
            if mark:
                position, packets = self._seek(container, stream, mark)
                if not 0 < position <= first:
                    return self.decode(first, last, until, None, rate)
            resampler = av.AudioResampler("flt", "mono", rate, **_ONE_THREAD)
            for block in self._blocks(packets, until - position):
                if len(own := block[max(first - position, 0) : max(last - position, 0)]):
                    self._send_frames(resampler.resample(_frame_of(own, self._rate)))
                position += len(block)
            self._send_frames(resampler.resample(None))
            return self._rate, min(position, until), self._lost

    def _seek(self, container: Any, stream: Any, mark: Mark) -> tuple[int, Iterator[Any]]:
        """The position reached and the packets from there. It is 0 if the mark was not found."""
        time, position, size = mark
        lead, count = time - round(_LEAD_SECONDS / stream.time_base), 0
        container.seek(max(lead, 0), stream=stream)
        packets = _with_left(self._packets(container, stream))
        for packet, left in packets:
            if packet.pts is None:
                break
            if packet.pts >= time:
                if not count or (size and (packet.pts, packet.size) != (time, size)):
                    break
                self._lost = 0
                return position + packet.pts - time, chain([(packet, left)], packets)
            if packet.pts + (packet.duration or 0) >= lead:
                _, count = self._decoded(packet, is_last=False)
        return 0, packets

    def _blocks(self, packets: Iterator[tuple[Any, int]], wanted: int) -> Iterator[Samples]:
        """At least `wanted` mono samples. Packets are gathered, as each alone would be slow."""
        queue, held, layout = av.AudioFifo(), 0, None
        for packet, left in packets:
            frames, count = self._decoded(packet, is_last=not left)
            for frame in frames:
                if layout and frame.layout != layout:  # as between joined MP3 files
                    yield (block := _mono(queue.read()))
                    queue, held = av.AudioFifo(), held - len(block)
                frame.pts, layout = None, frame.layout
                queue.write(frame)
            held, wanted = held + count, wanted - count
            if held >= _BLOCK or not (frames and left and wanted > 0):
                block = _mono(queue.read())[:held]
                yield block if len(block) == held else np.pad(block, (0, held - len(block)))
                held = 0
            if wanted <= 0:
                return

    def _send_frames(self, frames: list[Any]) -> None:
        for frame in frames:
            self._send("samples", data=memoryview(frame.planes[0])[: 4 * frame.samples])

    def compress(self, rate: int) -> bytes:
        """The file, which holds mono float32 samples, as a small MP3 that any browser plays."""
        frame, file = _frame_of(np.frombuffer(self._file.read(), np.float32), rate), io.BytesIO()
        with av.open(file, "w", format="mp3") as container:
            stream: Any = container.add_stream("mp3", rate, layout="mono", bit_rate=24_000)
            container.mux([*stream.encode(frame), *stream.encode(None)])
        return file.getvalue()


def _with_left(packets: Iterator[Any]) -> Iterator[tuple[Any, int]]:
    """Each packet, and how many follow it, counted up to `_EDGE`."""
    ahead: deque[Any] = deque()
    for packet in packets:
        ahead.append(packet)
        if len(ahead) > _EDGE:
            yield ahead.popleft(), _EDGE
    while ahead:
        yield ahead.popleft(), len(ahead)


def _mono(frame: Any) -> Samples:
    """FFmpeg's own mix would weigh the channels, and takes long to set up."""
    if frame is None:
        return np.empty(0, np.float32)
    values = frame.to_ndarray()
    return mono(values if frame.format.is_planar else values.reshape(frame.samples, -1).T)


def _frame_of(samples: Samples, rate: int) -> Any:
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = rate
    return frame
