"""Gemma's audio: log-mel frames for Gemma 4 and Gemma 3n, or the samples themselves."""

from collections.abc import Sequence
from functools import cached_property
from inspect import signature
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from vlmpack.models.encoding.image_layout import parts_of
from vlmpack.models.families.audio import AudioRules, Floats, mask_of, padded
from vlmpack.models.seams import PaddedSeam

_BLOCK = 64  # frames at a time, whose transform stays in the CPU's cache
_FRAMES_A_GEMMA3N_TOKEN = 16


class Gemma4Audio(AudioRules):
    """A token for every four frames. A frame counts if it ends within the clip."""

    seam = PaddedSeam(mask="attention_mask")
    frames_a_position = 4

    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        usual = signature(self.extractor.__call__).parameters
        self.most_samples = usual["max_length"].default
        self._multiple: int = usual["pad_to_multiple_of"].default

    @property
    def _lead(self) -> int:
        """The zeros before a clip."""
        return int(self.extractor.frame_length) // 2

    def _frames(self, samples: int) -> int:
        spare = samples + self._lead - self.extractor.frame_length - 1
        return int(spare // self.extractor.hop_length + 1)

    def tokens(self, samples: int) -> int:
        return -(-self._frames(samples) // self.frames_a_position)

    def parts(self, tokens: int) -> tuple[str | int, ...]:
        return self.processor.boa_token, tokens, self.processor.eoa_token

    def features(self, clips: Sequence[Floats]) -> dict[str, Any]:
        counts = [self._frames(len(clip)) for clip in clips]
        longest = max(map(len, clips))
        width = max(self._frames(longest + -longest % self._multiple), *counts)
        features = np.zeros((len(clips), width, self.extractor.feature_size), np.float32)
        for clip, count, out in zip(clips, counts, features, strict=True):
            self._write(clip, out[:count])
        return {"input_features": features, "input_features_mask": mask_of(counts, width)}

    def _write(self, clip: Floats, out: Floats) -> None:
        """As the extractor does. Float32 would blur the transform's quiet bins."""
        own, length = self.extractor, self.extractor.frame_length
        source = wave = np.pad(clip * own.input_scale_factor, (self._lead, self._multiple))
        if own.preemphasis:
            source = wave - own.preemphasis * np.roll(wave, 1)
            source = source if own.preemphasis_htk_flavor else source[1:]
        frames = sliding_window_view(source, length)[:: own.hop_length]
        inputs = np.zeros((_BLOCK, own.fft_length))
        for start in range(0, len(out), _BLOCK):
            mels = torch.from_numpy(out[start : start + _BLOCK])
            block, count = frames[start : start + len(mels)] * own.window, len(mels)
            if own.preemphasis and own.preemphasis_htk_flavor:
                firsts = wave[start * own.hop_length :: own.hop_length][:count]
                block[:, 0] = firsts * (1 - own.preemphasis) * own.window[0]
            inputs[:count, :length] = block
            spectrum = torch.fft.rfft(torch.from_numpy(inputs[:count])).to(torch.complex64)
            torch.mm(torch.from_numpy(np.abs(spectrum.numpy())), self._filters, out=mels)
        np.log(self._floored(out), out=out)
        if own.per_bin_mean is not None:
            out -= own.per_bin_mean[0]
        if own.per_bin_stddev is not None:
            out /= own.per_bin_stddev[0]

    def _floored(self, mels: Floats) -> Floats:
        return np.add(mels, float(self.extractor.mel_floor), out=mels)

    @cached_property
    def _filters(self) -> torch.Tensor:
        return torch.tensor(np.asarray(self.extractor.mel_filters), dtype=torch.float32)


class Gemma3nAudio(Gemma4Audio):
    """The same tokens for any clip. The model fills those that a short one leaves."""

    pads_to_longest = True
    seam = PaddedSeam(mask="audio_mel_mask", padding=True)

    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        room = processor.audio_seq_length * _FRAMES_A_GEMMA3N_TOKEN * self.extractor.hop_length
        self.most_samples = min(self.most_samples or room, room)

    @property
    def _lead(self) -> int:
        return 0

    def _frames(self, samples: int) -> int:
        """Those that reach into the extractor's padding count too."""
        return super()._frames(samples + -samples % self._multiple)

    def tokens(self, samples: int) -> int:
        return self.processor.audio_seq_length if self._frames(samples) > 0 else 0

    def parts(self, tokens: int) -> tuple[str | int, ...]:
        return parts_of(self.processor.full_audio_sequence, self.token)

    def _floored(self, mels: Floats) -> Floats:
        return np.maximum(mels, float(self.extractor.mel_floor), out=mels)


class Gemma4RawAudio(AudioRules):
    """For the models with no audio encoder, where a token's input is its own samples."""

    seam, parts = Gemma4Audio.seam, Gemma4Audio.parts

    def tokens(self, samples: int) -> int:
        return int(-(-samples // self.extractor.audio_samples_per_token))

    def features(self, clips: Sequence[Floats]) -> dict[str, Any]:
        each = self.extractor.audio_samples_per_token
        frames = [np.pad(clip, (0, -len(clip) % each)).reshape(-1, each) for clip in clips]
        features = padded(frames, axis=0)
        mask = mask_of(list(map(len, frames)), features.shape[1])
        return {"input_features": features, "input_features_mask": mask}
