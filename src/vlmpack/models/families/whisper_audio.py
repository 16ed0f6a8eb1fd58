"""Audio as Whisper's log-mel frames, for Qwen2-Audio, the Omnis and Voxtral."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from vlmpack.models.families.audio import AudioRules, Floats, mask_of, padded
from vlmpack.models.seams import Seam

_LEAST_POWER, _DECADES = 1e-10, 8  # a frame is at least this, and this near to the clip's loudest
_FRAMES_A_VOXTRAL_TOKEN = 8
_QWEN3_TOKENS_A_CHUNK = 13


class WhisperAudio(AudioRules):
    frames_a_position = 2

    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        self.hop: int = self.extractor.hop_length

    def log_mels(self, clip: Floats, length: int, frames: int) -> Floats:
        """The first `frames` for a clip that is padded to `length`, as mels x frames.

        All frames of the padding have one value, so only those that reach the clip are computed.
        """
        size = self.extractor.n_fft
        wave = torch.from_numpy(np.pad(clip, (0, min(length - len(clip), 2 * size))))
        spectrum = torch.stft(wave, size, self.hop, window=self._window, return_complex=True)
        spectrum = spectrum[:, : length // self.hop]
        power = spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)
        logs = (self._filters @ power).clamp_(min=_LEAST_POWER).log10_()
        floor = max(float(logs.max()) - _DECADES, np.log10(_LEAST_POWER))
        logs = logs[:, :frames].clamp_(min=floor).add_(4).div_(4)
        found = np.full((len(logs), frames), (floor + 4) / 4, np.float32)
        found[:, : logs.shape[1]] = logs.numpy()
        return found

    @cached_property
    def _window(self) -> torch.Tensor:
        return torch.hann_window(self.extractor.n_fft, device="cpu")

    @cached_property
    def _filters(self) -> torch.Tensor:
        return torch.tensor(self.extractor.mel_filters.T, dtype=torch.float32, device="cpu")


class OmniAudio(WhisperAudio):
    """Qwen2.5-Omni's. Its encoder drops the padding, so the batch has as little as it can."""

    seam = Seam(fields=("last_hidden_state",), projector_axis=None)

    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        self.most_samples = self.extractor.n_samples

    def frames(self, samples: int) -> int:
        return -(-samples // self.hop)

    def tokens(self, samples: int) -> int:
        return (self.frames(samples) + 1) // 4

    def own_mels(self, clip: Floats) -> Floats:
        return self.log_mels(clip, self.most_samples or len(clip), self.frames(len(clip)))

    def features(self, clips: Sequence[Floats]) -> dict[str, Any]:
        features = padded(list(map(self.own_mels, clips)), axis=1)
        mask = mask_of([self.frames(len(clip)) for clip in clips], features.shape[2])
        return {"input_features": features, "feature_attention_mask": mask.astype(np.int32)}


class Qwen3OmniAudio(OmniAudio):
    """Its processor neither pads a lone clip nor cuts one."""

    pads_to_longest = True
    frames_a_position = 8

    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        self.most_samples = None
        self._chunk: int = 2 * getattr(processor, "n_window", 50)

    def frames(self, samples: int) -> int:
        return samples // self.hop if samples > self.extractor.n_fft // 2 else 0

    def tokens(self, samples: int) -> int:
        chunks, rest = divmod(self.frames(samples), self._chunk)
        return chunks * _QWEN3_TOKENS_A_CHUNK - (-rest // 8)


class Qwen2Audio(OmniAudio):
    """Its encoder runs on a whole window for any clip."""

    least_tokens = 2  # the model takes a lone token for a placeholder, and expands it again

    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        # The encoder then gets four positions for each token of a row, as vision towers do.
        self.padded_tokens = self.extractor.nb_max_frames // 8

    def own_mels(self, clip: Floats) -> Floats:
        return self.log_mels(clip, self.extractor.n_samples, self.extractor.nb_max_frames)


class VoxtralAudio(WhisperAudio):
    """A clip of any length is padded to whole windows, each with the same tokens."""

    def windows(self, samples: int) -> int:
        return int(-(-samples // self.extractor.n_samples))

    def tokens(self, samples: int) -> int:
        return int(self.windows(samples) * self.extractor.nb_max_frames) // _FRAMES_A_VOXTRAL_TOKEN

    def parts(self, tokens: int) -> tuple[str | int, ...]:
        return "[BEGIN_AUDIO]", tokens

    def features(self, clips: Sequence[Floats]) -> dict[str, Any]:
        windows: list[Floats] = []
        for clip in clips:
            count = self.windows(len(clip))
            length = count * self.extractor.n_samples
            windows += np.split(self.log_mels(clip, length, length // self.hop), count, axis=1)
        return {"input_features": np.stack(windows)}
