"""The worker's requests about a video."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, pairwise
from typing import Any

import av
import xxhash

from vlmpack.sources.media.ffmpeg.job import Job, RefusedError, is_default

_STATE_DURATION = ("mov", "matroska", "avi", "flv", "asf", "mxf")  # of others it is estimated
_SLACK_SECONDS, _SLACK_SHARE = 0.5, 0.1  # a whole file may lack this much of what its header says
_HDR_CURVES = {16: "pq", 18: "hlg"}  # by their numbers in ITU-T H.273
_BT709 = 1


class VideoJob(Job):
    formats = f"{Job.formats},gif,ivf,h264,hevc,yuv4mpegpipe"
    usual_format = "MP4"

    def _open(self) -> tuple[Any, Any]:
        container = self._container()
        cover = av.stream.Disposition.attached_pic
        streams = [stream for stream in container.streams.video if not stream.disposition & cover]
        if not streams:
            raise RefusedError("no video stream", "holds no video. Is it a sound file?")
        stream = max(streams, key=_prominence)
        if stream.codec_context is None:
            raise RefusedError("unreadable video", "has a codec that PyAV lacks")
        stream.codec_context.options = self._pixel_limit
        stream.codec_context.thread_count = 1  # the loader has its own workers
        return container, stream

    def scan(self, most_seconds: float) -> dict[str, Any]:
        """When each frame is shown, from the packets. Only the first frame is decoded."""
        container, stream = self._open()
        with container:
            unit = float(stream.time_base)
            # These state no duration for a stream, and FFmpeg may fill in the container's.
            kind = container.format.name.partition(",")[0]
            duration = 0 if kind in ("matroska", "asf") else stream.duration or 0
            stated = duration * unit or (container.duration or 0) / av.time_base
            self._check(stream.width * stream.height, stated, most_seconds)
            state, shown, stored = xxhash.xxh3_64(), [], []
            keys: list[int | None] = []
            first, is_cut, end, number = None, False, 0.0, stream.index
            lost_at_start = 0
            # A container's duration is that of its longest stream.
            packets = self._packets(container, stream) if duration else self._packets(container)
            for packet in packets:
                if packet.stream_index != number:
                    end = max(end, _end_of(packet))
                    continue
                state.update(packet)
                if first is None and packet.is_keyframe:
                    first = _alone(stream, packet)
                lost_at_start += first is None and not packet.is_discard
                is_cut = packet.is_corrupt
                if (first is not None or keys) and not packet.is_discard:
                    shown.append(packet.pts)
                    stored.append(packet.dts)
                    if not len(shown) % 1024:
                        span = abs((packet.pts or 0) - (shown[0] or 0)) * unit
                        self._check(0, span, most_seconds)
                if packet.is_keyframe and (first is not None or packet.is_discard):
                    keys.append(packet.pts)
                end = max(end, _end_of(packet))
            if is_cut and len(shown) > 1:
                del shown[-1], stored[-1]
            if first is None or not shown:
                raise RefusedError("unreadable video", "has no frame that can be decoded")
            self._check(first.width * first.height, 0, most_seconds)
            if kind == "mpeg":
                keys = []  # after a seek, FFmpeg guesses a program stream's times, and can be wrong
            rates = (stream.average_rate, stream.guessed_rate)
            times = _times(stream, first, shown, stored, keys)
            first_time, last_time = times["times"][0], times["times"][-1]
            seconds = (last_time - first_time) * times["unit"][0] / times["unit"][1]
            step = seconds / max(len(times["times"]) - 1, 1)
            # Some containers give the last frame no duration.
            slack = max(min(_SLACK_SECONDS, _SLACK_SHARE * stated), 1.5 * (step or stated))
            # Neighbours may share a time: VP8 stores a hidden frame so, before the one shown.
            repeats = sum(1 for _ in groupby(shown)) - len(set(shown))
            jumps = (a - b for a, b in pairwise(stored) if a is not None and b is not None)
            losses = {
                "cut_short": is_cut or (kind in _STATE_DURATION and end < stated - slack),
                "damaged_start": lost_at_start * step > slack,
                "repeated_times": max(repeats * step, max(jumps, default=0) * unit) > slack,
            }
            return {
                **times,
                "hash": state.intdigest(),
                "width": round(first.width * (stream.sample_aspect_ratio or 1)) or 1,
                "height": first.height,
                "matrix": _matrix(first),
                "rates": [rate.as_integer_ratio() for rate in rates if rate],
                "hdr": _HDR_CURVES.get(stream.codec_context.color_trc),
                "is_wide_gamut": stream.codec_context.color_primaries != _BT709,
                "losses": [name for name, is_so in losses.items() if is_so],
            }

    def _check(self, pixels: int, seconds: float, most_seconds: float) -> None:
        if pixels > self._most_pixels:
            detail = f"has frames of over {self._most_pixels:,} pixels. Shrink it, or raise"
            raise RefusedError("video too large", f"{detail} max_frame_pixels")
        if seconds > most_seconds:
            detail = f"lasts over {most_seconds:,} s. Cut it, or raise max_video_seconds"
            raise RefusedError("video too long", detail)

    def decode(
        self, plan: Sequence[tuple[int, int | None]], form: tuple[int, int, str], by_count: bool
    ) -> None:
        """Send a frame for each (target, key) in `plan`, with the width, height and format `form`.

        The target is a timestamp, or with `by_count` a frame's number. The key, if there is one, is
        the timestamp of a key frame to seek to first.
        """
        container, stream = self._open()
        wanted = None if by_count else {target for target, _ in plan}
        converter = av.video.reformatter.VideoReformatter()
        frames: Iterator[tuple[int, Any, bool]] | None = None
        before = ahead = None
        with container:
            for at, (target, key) in enumerate(plan):
                if frames is None or key is not None:
                    if key is not None:
                        container.seek(key, stream=stream)
                    frames = self._frames(container, stream, wanted)
                    ahead = next(frames, None)
                    if key is not None and (ahead is None or ahead[0] > target):
                        # Some containers cannot seek exactly, so read this one from its start.
                        return self.decode([(t, None) for t, _ in plan[at:]], form, by_count)
                while ahead is not None and ahead[0] < target:
                    before, ahead = ahead, next(frames, None)
                is_found = ahead is not None and ahead[0] == target
                if (chosen := ahead if is_found else before or ahead) is None:
                    raise RefusedError("unreadable video", "has no frame that can be decoded")
                (plane,) = converter.reformat(chosen[1], *form).planes
                is_sound = is_found and chosen[2]
                self._send("frame", (plane.line_size, is_sound), memoryview(plane))
        return None

    def _frames(
        self, container: Any, stream: Any, wanted: set[int] | None
    ) -> Iterator[tuple[int, Any, bool]]:
        """Each frame's time (its number if `wanted` is None), the frame, and whether it is sound.

        Frames are predicted from earlier ones, so damage lasts until the next key frame.
        """
        damaged_from: int | None = None
        codec, count, has_key = stream.codec_context, 0, False
        # In other codecs, a frame that is marked as unreferenced may still be needed.
        skips = codec.name == "h264"
        packets = self._packets(container, stream)
        while True:
            packet = next(packets, None)
            if packet is not None:
                if not (has_key := has_key or packet.is_keyframe):
                    continue
                if skips and wanted is not None:
                    codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            try:
                decoded = codec.decode(packet)
            except av.error.InvalidDataError:  # a damaged packet's frame is missed
                decoded = []
                if damaged_from is None:
                    damaged_from = count if wanted is None or packet is None else packet.pts or 0
            for frame in decoded:
                shown_at = count if wanted is None else frame.pts or 0
                is_after_damage = damaged_from is not None and shown_at >= damaged_from
                if frame.is_corrupt:
                    damaged_from, is_after_damage = shown_at, True
                elif is_after_damage and frame.key_frame:
                    damaged_from, is_after_damage = None, False
                yield shown_at, frame, not is_after_damage
                count += 1
            if packet is None:
                return


def _prominence(stream: Any) -> tuple[bool, int]:
    """A player takes the default stream, and of several the largest."""
    return is_default(stream), stream.width * stream.height if stream.codec_context else 0


def _end_of(packet: Any) -> float:
    return float(((packet.pts or packet.dts or 0) + (packet.duration or 0)) * packet.time_base)


def _alone(stream: Any, key_packet: Any) -> Any:
    """A key frame, decoded even if an edit list hides it. None if it is damaged."""
    packet, codec, frames = av.Packet(bytes(key_packet)), stream.codec_context, []
    packet.pts = key_packet.pts
    with suppress(av.error.InvalidDataError):
        frames = codec.decode(packet) or codec.decode(None)
    codec.flush_buffers()
    return frames[0] if frames else None


def _times(
    stream: Any, first: Any, shown: list[Any], stored: list[Any], keys: list[Any]
) -> dict[str, Any]:
    """AVI and raw streams don't say when reordered frames are shown. Theirs are found by count."""
    unit = stream.time_base
    by_count = None in shown or (stream.codec_context.has_b_frames and shown == sorted(shown))
    if not by_count:
        # Frames that are shown before the first key frame depend on others that are not there.
        shown = [each for each in shown if each >= (first.pts or 0) or first.pts is None] or shown
    elif None in shown and None not in stored:
        shown = stored
    elif None in shown:
        shown, unit = list(range(len(shown))), 1 / (stream.guessed_rate or stream.average_rate)
    return {
        "times": sorted(set(shown)),
        "unit": unit.as_integer_ratio(),
        "keys": [] if by_count else sorted({key for key in keys if key is not None}),
        "by_count": bool(by_count),
    }


def _matrix(frame: Any) -> list[int]:
    """The four entries of the display matrix that turn and mirror a frame."""
    found = frame.side_data.get("DISPLAYMATRIX")
    values = struct.unpack("=9i", bytes(found)) if found else (1, 0, 0, 0, 1)
    return [values[at] for at in (0, 1, 3, 4)]
