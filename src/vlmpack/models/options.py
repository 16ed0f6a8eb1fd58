"""The settings of encoding, which an index depends on, and of collation, which it doesn't."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from vlmpack.errors import SettingsError

TrainOn = Literal["assistant", "last", "all"]
PixelMode = Literal["fast", "exact"]
Logits = Literal["all", "labels"]


@dataclass(frozen=True, kw_only=True)
class EncodeOptions:
    """How a conversation becomes tokens and labels.

    `allow_special_tokens` names the control tokens that a sample's text may produce.
    `processor_kwargs` changes the processor's settings, as in `{"do_image_splitting": False}`.
    With `add_stop_tokens`, an answer ends with a stop token even where the template writes none.
    With `keep_reasoning`, each answer is trained on as it was generated, even where the template
    drops its reasoning from later turns. With `rescale_boxes`, the `bbox_2d` and `point_2d` in
    answers go from the image's own pixels to the model's coordinates.
    """

    train_on: TrainOn = "assistant"
    allow_special_tokens: Sequence[str] = ()
    processor_kwargs: Mapping[str, Any] | None = None
    add_stop_tokens: bool = True
    chat_template_kwargs: Mapping[str, Any] | None = None
    keep_reasoning: bool = False
    rescale_boxes: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise SettingsError(
                "chat_template_kwargs must be a dict, such as {'enable_thinking': False}, not "
                f"{self.chat_template_kwargs!r}"
            )
        if self.keep_reasoning and self.train_on == "all":
            raise SettingsError(
                "keep_reasoning repeats a conversation's history, which train_on='all' would train "
                "on each time; leave one of them out"
            )
        _check_choice("train_on", self.train_on, get_args(TrainOn))
        allowed = self.allow_special_tokens
        tokens = {allowed} if isinstance(allowed, str) else set(allowed)
        object.__setattr__(self, "allow_special_tokens", tuple(sorted(tokens)))

    def changes(self) -> dict[str, Any]:
        """The options that saved states hold only where they are set."""
        names = ("chat_template_kwargs", "keep_reasoning", "rescale_boxes")
        return {name: value for name in names if (value := getattr(self, name))}


@dataclass(frozen=True, kw_only=True)
class CollateOptions:
    """How rows become model arguments.

    `uint8` leaves pixels for `Family.normalize`. `varlen` adds FlashAttention's boundaries, and
    `padding_free` also joins the rows into one. `dummy_image` gives a batch with no image a
    loss-free one, so that every rank runs the vision tower, and `dummy_video` does the same for
    video. With `logits="labels"`, the model is asked for logits only where they predict a label.
    `unpacked` rows hold one sample each, and get the usual `attention_mask`.
    """

    pixels: PixelMode = "fast"
    uint8: bool = False
    pin_memory: bool = False
    padding_free: bool = False
    varlen: bool = False
    dummy_image: bool = False
    logits: Logits = "all"
    pad_to_multiple_of: int = 1
    unpacked: bool = False
    dummy_video: bool = False

    def __post_init__(self) -> None:
        _check_choice("logits", self.logits, get_args(Logits))
        _check_choice("pixels", self.pixels, get_args(PixelMode))


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise SettingsError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
