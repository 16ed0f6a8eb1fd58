"""What the families' rules for audio have in common: a clip's layout and its features."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from vlmpack.errors import BadRecordError
from vlmpack.models.adapters import Decode, MediaAdapter
from vlmpack.models.encoding.image_layout import AudioLayout, Picture
from vlmpack.models.options import CollateOptions
from vlmpack.models.seams import Seam
from vlmpack.sample import AudioSize

Floats = NDArray[np.float32]


class AudioRules:
    """How one kind of processor takes audio. A subclass gives `tokens` and `features`.

    Lengths are in samples at the model's `rate`.
    """

    seam = Seam(projector_axis=None)
    least_tokens = 1
    frames_a_position = 1  # of features, for one position in the encoder's layers
    most_samples: int | None = None  # after which the processor cuts a clip
    pads_to_longest = False  # whether the processor's features of a clip depend on longer ones
    # Where the encoder spends as much on any clip: the tokens of a row that each should stand for.
    padded_tokens: int | None = None

    def __init__(self, processor: Any) -> None:
        self.processor, self.extractor = processor, processor.feature_extractor
        self.rate: int = self.extractor.sampling_rate
        self.token = str(processor.audio_token)
        # A tokenizer that was saved after padding has these, and they would reach the extractor.
        saved = processor.tokenizer.init_kwargs
        for name in ("max_length", "pad_to_multiple_of"):
            if saved.get(name, 0) is None:
                del saved[name]

    def settings(self) -> list[Any]:
        """All that tokens and features depend on, as JSON values."""
        own = {name: np.asarray(value).tolist() for name, value in self.extractor.to_dict().items()}
        own = {name: value for name, value in own.items() if "processor_class" not in name}
        return [own, self.most_samples, self.parts(self.tokens(self.rate))]

    def adapter(self) -> MediaAdapter:
        return MediaAdapter(
            self.token, self.token, self.layout, self.arguments, self.dummy, self.take, self.seam
        )

    def tokens(self, samples: int) -> int:
        raise NotImplementedError

    def parts(self, tokens: int) -> tuple[str | int, ...]:
        """As in `ImageLayout`."""
        return (tokens,)

    def windows(self, samples: int) -> int:
        """The pieces that the encoder runs on, each by itself."""
        return 1

    def features(self, clips: Sequence[Floats]) -> dict[str, Any]:
        """The model's arguments. Each clip gets the values that the processor gives it alone."""
        raise NotImplementedError

    @property
    def least_samples(self) -> int:
        """The shortest clip of whole hundredths of a second that the model takes."""
        step = self.rate // 100
        return next(n for n in range(step, self.rate, step) if self._is_enough(n))

    def _is_enough(self, samples: int) -> bool:
        return self.tokens(samples) >= self.least_tokens

    def layout(self, size: AudioSize, *, alone: bool) -> AudioLayout:
        """A clip that the processor would cut gets the tokens of what is left, and an `overrun`."""
        whole = size.samples_at(self.rate)
        samples = min(whole, self.most_samples or whole)
        if not self._is_enough(samples):
            raise BadRecordError(
                "audio too short",
                f"a clip lasts {size.seconds:.3f} s, and this model needs "
                f"{self.least_samples / self.rate:g} s; take it out",
            )
        return AudioLayout(
            parts=self.parts(self.tokens(samples)),
            tiles=self.windows(samples),
            overrun=-(-(whole - samples) * 1000 // self.rate),
            is_track=bool(size.is_track),
        )

    def take(self, decode: Decode, lay_out: Callable[[], AudioLayout]) -> Any:
        (samples,) = decode([self.rate])
        return samples

    def dummy(self) -> Picture:
        silence: Any = np.zeros(self.least_samples, np.float32)
        layout = self.layout(AudioSize(len(silence), self.rate), alone=True)
        return Picture(pixels=silence, layout=layout, is_dummy=True)

    def arguments(
        self, samples: Sequence[Sequence[Picture]], options: CollateOptions
    ) -> dict[str, Any]:
        clips = [clip for sample in samples for clip in sample]
        if overrun := max(clip.layout.overrun for clip in clips):
            raise BadRecordError(
                "audio too long",
                f"a clip is {overrun / 1000:g} s longer than this model takes; split the recording",
            )
        return self.features([cast(Floats, clip.pixels) for clip in clips])


def padded(clips: Sequence[Floats], axis: int) -> Floats:
    """Arrays of two axes, stacked, with zeros after each along `axis`."""
    shape = max((clip.shape for clip in clips), key=lambda each: each[axis])
    stacked = np.zeros((len(clips), *shape), np.float32)
    for out, clip in zip(stacked, clips, strict=True):
        out[: clip.shape[0], : clip.shape[1]] = clip
    return stacked


def mask_of(lengths: Sequence[int], width: int) -> NDArray[np.bool_]:
    return np.arange(width) < np.array(lengths)[:, None]
