"""The thinkers of Qwen2.5-Omni and Qwen3-Omni: Qwen-VL with audio, and video with its sound."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from vlmpack.compat import call_defaults, omni_setting, qwen3_omni_mixes_clips, with_tracks
from vlmpack.errors import UnsupportedModelError
from vlmpack.models.encoding.boxes import BoxStyle
from vlmpack.models.encoding.image_layout import AudioLayout, ImageLayout, Picture, VideoLayout
from vlmpack.models.families.audio import AudioRules
from vlmpack.models.families.qwen import QwenFamily
from vlmpack.models.families.qwen_video import Qwen2Video
from vlmpack.models.families.video import VideoRules
from vlmpack.models.families.whisper_audio import OmniAudio, Qwen3OmniAudio
from vlmpack.models.options import CollateOptions, EncodeOptions
from vlmpack.models.row_tensors import FRACTION_UNIT, FRACTIONS, RowArrays
from vlmpack.sample import AUDIO, VIDEO


class OmniVideo(Qwen2Video):
    @cached_property
    def settings(self) -> dict[str, Any]:
        size = call_defaults(self.processor, "videos_kwargs").get("size")
        return dict(self.video_processor.to_dict()) | ({"size": size} if size else {})

    def timing(self, layout: VideoLayout) -> dict[str, Any]:
        return {"fps": layout.rate}

    def arguments(
        self, samples: Sequence[Sequence[Picture]], options: CollateOptions
    ) -> dict[str, Any]:
        layouts: list[Any] = [clip.layout for sample in samples for clip in sample]
        seconds = np.array(list(map(self.seconds_per_step, layouts)), np.float32)
        return super().arguments(samples, options) | {"video_second_per_grid": seconds}


class _Film(NamedTuple):
    """A video and its sound. They begin at `start` in the rows laid end to end."""

    start: int
    video: VideoLayout
    track: AudioLayout

    @property
    def length(self) -> int:
        """With the two marks around the sound, and the one that ends the video."""
        return self.video.runs[0] + self.track.runs[0] + 3


class Qwen2_5OmniFamily(QwenFamily):
    """A sample holds a video and then its sound. Only a batch's rows have them interleaved."""

    name = "qwen2.5-omni"
    saved_as = ("qwen2.5-omni", "Qwen2_5OmniFamily")
    video_rules: Mapping[str, type[VideoRules]] = {"Qwen2VLVideoProcessor": OmniVideo}
    audio_rules: Mapping[str, type[AudioRules]] = {"WhisperFeatureExtractor": OmniAudio}
    keeps_logits = False
    own_box_style = BoxStyle(extent=None)
    mark_step = 0  # from a video's mark to that of its sound
    position_type: Any = np.int64

    def __init__(self, processor: Any, options: EncodeOptions) -> None:
        super().__init__(processor, options)
        self.box_style = self.own_box_style
        self._per_second = omni_setting(processor, "position_id_per_seconds")
        marks = processor.vision_eos_token, processor.audio_bos_token
        self._between = self.tokenizer.convert_tokens_to_ids(marks)

    def call(self, text: str, images: Sequence[Any], **settings: Any) -> Any:
        """The processor writes a video's sound by itself, and the model must be told of it."""
        if not any(tracks := settings.pop("tracks", ())):
            return super().call(text, images, **settings)
        own = self.processor
        track = own.audio_bos_token + own.audio_token + own.audio_eos_token
        video = own.video_token + own.vision_eos_token
        text = text.replace(video + track, video)
        found = super().call(text, images, **with_tracks(own, settings, tracks))
        return {**found, "use_audio_in_video": True}

    def audio_call(self, clips: Sequence[Picture]) -> dict[str, Any]:
        tracks = [cast(AudioLayout, clip.layout).is_track for clip in clips]
        return super().audio_call(clips) | {"tracks": tracks}

    def interleaved(self, rows: RowArrays, pictures: Sequence[Picture]) -> RowArrays:
        if not (films := list(self._films(rows, pictures))):
            return rows
        ids = rows.input_ids.ravel()
        order = np.arange(len(ids))
        for film in films:
            seen = film.start + film.video.runs[0]
            if ids[seen : seen + 2].tolist() != self._between:
                raise UnsupportedModelError(
                    "The chat template writes text between a video and its sound, which this model "
                    "takes as one. Leave out add_audio_id, or use_audio_in_video."
                )
            end = film.start + film.length
            inner = np.r_[film.start : seen, seen + 2 : end - 1][self._order(film)]
            order[film.start : end] = np.r_[seen + 1, inner, end - 1, seen]
        arrays = {
            name: getattr(rows, name) for name in ("input_ids", "labels", "scored", "weights")
        }
        return replace(rows, **{k: v.ravel()[order].reshape(v.shape) for k, v in arrays.items()})

    def separated(self, ids: NDArray[np.int32]) -> tuple[NDArray[np.int32], list[int]]:
        ids, tracks, (closing, opening) = ids.copy(), [], self._between
        video, audio = self.token_ids.get(VIDEO, -1), self.token_ids.get(AUDIO, -1)
        for start in np.flatnonzero((ids[:-1] == opening) & (ids[1:] == video)):
            others = np.flatnonzero((ids[start + 1 :] != video) & (ids[start + 1 :] != audio))
            end = start + 1 + (others[0] if len(others) else len(ids))
            if ids[end + 1 : end + 2].tolist() == [closing] and audio in ids[start:end]:
                seen = int((ids[start:end] == video).sum())
                heard = [audio] * (end - start - 1 - seen)
                ids[start : end + 2] = [*[video] * seen, closing, opening, *heard, int(ids[end])]
                tracks.append(int(start) + seen + 2)
        return ids, tracks

    def _films(self, rows: RowArrays, pictures: Sequence[Picture]) -> Iterator[_Film]:
        layouts = [part.layout for part in pictures]
        places = np.flatnonzero(rows.input_ids == self.token_ids.get(VIDEO))
        for layout, following in zip_longest(layouts, layouts[1:]):
            if isinstance(layout, VideoLayout):
                if isinstance(following, AudioLayout) and following.is_track:
                    yield _Film(int(places[0]), layout, following)
                places = places[layout.runs[0] :]

    def _times(self, film: _Film) -> tuple[NDArray[Any], NDArray[Any]]:
        """Of the video's tokens and of the sound's, as the processor computes them."""
        steps, height, width = self.video.grid(film.video.tiles, film.video.shapes[-1])
        seconds = np.arange(steps).repeat(height * width) * self.video.seconds_per_step(film.video)
        return seconds * self._per_second, np.arange(film.track.runs[0])

    def _order(self, film: _Film) -> NDArray[np.intp]:
        """Some seconds of video, and then their sound."""
        chunk = int(self._per_second * omni_setting(self.processor, "seconds_per_chunk"))
        turns = []
        for times in self._times(film):
            edges = self.processor.get_chunked_index(times.tolist(), chunk)
            turns.append(np.arange(len(edges)).repeat(np.diff(edges)[:, 0]))
        return np.concatenate(turns).argsort(kind="stable")

    def token_arguments(self, rows: RowArrays, pictures: Sequence[Picture]) -> dict[str, Any]:
        films = {film.start: film for film in self._films(rows, pictures)}
        runs = [
            (start - 1, films[start].length, films[start]) if start in films else (start, *rest)
            for start, *rest in self._runs(rows, pictures)
        ]
        exact = self._positions(rows, runs, self.position_type)
        # As integers, since mixed precision would round an argument of floats to 16 bits.
        whole, fractions = np.divmod(np.rint(exact * FRACTION_UNIT).astype(np.int64), FRACTION_UNIT)
        found = {"position_ids": whole} | ({FRACTIONS: fractions} if fractions.any() else {})
        return found | ({"use_audio_in_video": True} if films else {})

    def _run_positions(self, layout: ImageLayout | _Film, first: Any) -> tuple[Any, Any]:
        if isinstance(layout, _Film):
            opening = first - 1 + self.mark_step
            seen = self._run_positions(layout.video, opening + 1)[0]
            heard = np.tile(opening + 1 + np.arange(layout.track.runs[0]), (3, 1))
            inner = np.hstack([seen, heard])[:, self._order(layout)]
            closing = inner[:, -1].max() + 1 + np.array([0, self.mark_step])
            own = np.hstack([np.full((3, 1), opening), inner, np.tile(closing, (3, 1))])
            return own, closing[1] + 1
        if not isinstance(layout, VideoLayout):
            return super()._run_positions(layout, first)
        grid = np.indices(self.video.grid(layout.tiles, layout.shapes[-1])).reshape(3, -1)
        seconds = grid[0].astype(np.float32) * np.float32(self.video.seconds_per_step(layout))
        times = seconds * np.float32(self.needs.tokens_per_second or self._per_second)
        own = first + np.vstack([times.astype(self.position_type), grid[1:]])
        return own, own.max() + 1


class Qwen3OmniFamily(Qwen2_5OmniFamily):
    """A video's positions in time may be fractions."""

    name = "qwen3-omni"
    saved_as = ("qwen3-omni", "Qwen3OmniFamily")
    audio_rules: Mapping[str, type[AudioRules]] = {"WhisperFeatureExtractor": Qwen3OmniAudio}
    own_box_style = BoxStyle()
    mark_step = 1
    position_type = np.float64

    def check_media(self, kind: str) -> None:
        if kind == AUDIO and qwen3_omni_mixes_clips():
            raise UnsupportedModelError(
                "In this version of transformers, all clips of a batch hear each other in "
                "Qwen3-Omni's encoder. Upgrade to transformers 5.20 or later."
            )
        super().check_media(kind)

    def _order(self, film: _Film) -> NDArray[np.intp]:
        """Token by token, in the order of time."""
        return np.concatenate(self._times(film)).argsort(kind="stable")
