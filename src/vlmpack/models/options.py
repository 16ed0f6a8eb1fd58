"""The settings of encoding, which an index depends on, and of collation, which it doesn't."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from vlmpack.errors import SettingsError
from vlmpack.options import Count, Options, Texts, names_of, option
from vlmpack.sample import IMAGE

TrainOn = Literal["assistant", "last", "all"]
PixelMode = Literal["fast", "exact"]
Logits = Literal["all", "labels"]

# A family's fingerprint holds these in its own way, whatever their values.
_ALWAYS_SAVED = ("train_on", "allow_special_tokens", "processor_kwargs", "add_stop_tokens")


def _in_order(tokens: Sequence[str]) -> Sequence[str]:
    return tuple(sorted(set(tokens)))


class EncodeOptions(Options):
    """Tokens and labels"""

    train_on: TrainOn = option(
        "assistant", "The tokens that have loss: every answer's, the last answer's, or all."
    )
    allow_special_tokens: Annotated[Texts, AfterValidator(_in_order)] = option(
        (), "The special tokens that a sample's text may hold."
    )
    processor_kwargs: Mapping[str, Any] | None = option(
        None, "Changes to the processor's settings, such as `do_image_splitting`."
    )
    add_stop_tokens: bool = option(
        True, "End an answer with a stop token even where the template writes none."
    )
    chat_template_kwargs: Mapping[str, Any] | None = option(
        None, "Variables of the chat template, such as `enable_thinking`."
    )
    keep_reasoning: bool | None = option(
        None,
        "Train each answer as it was generated, even where the template changes it in later turns.",
        unset="where the template would drop reasoning",
    )
    rescale_boxes: bool | None = option(
        None,
        "Turn `bbox_2d` and `point_2d` from the image's pixels into the model's coordinates.",
        unset="no, and ask if in doubt",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep_reasoning and self.train_on == "all":
            raise SettingsError(
                "keep_reasoning repeats a conversation's history, which train_on='all' would train "
                "on each time; leave one of them out"
            )

    def changes(self) -> dict[str, Any]:
        """The other options, where they are set. So a new option changes no saved state."""
        names = [name for name in names_of(type(self)) if name not in _ALWAYS_SAVED]
        return {name: value for name in names if (value := getattr(self, name))}


class CollateOptions(Options):
    """How rows become model arguments.

    `uint8` leaves pixels for `Collator.normalize`. `varlen` adds FlashAttention's boundaries, and
    `padding_free` also joins the rows into one. `dummy_image` gives a batch a loss-free part for
    each of the `dummy_kinds` of media that it lacks, so that every rank runs the same encoders.
    With `logits="labels"`, the model is asked for logits only where they predict a label.
    `unpacked` rows hold one sample each, and get the usual `attention_mask`.
    """

    pixels: PixelMode = "fast"
    uint8: bool = False
    pin_memory: bool = False
    padding_free: bool = False
    varlen: bool = False
    dummy_image: bool = False
    logits: Logits = "all"
    pad_to_multiple_of: Count = 1
    unpacked: bool = False
    dummy_kinds: tuple[str, ...] = (IMAGE,)
