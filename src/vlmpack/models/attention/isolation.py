"""Tell from a model's configuration whether restarting positions keeps its samples apart.

A configuration can show that samples would mix, but never that they won't. So a model that is
neither refused nor of a proved type gets a warning, and `verify` has the last word on it.
"""

import warnings
from dataclasses import dataclass
from typing import Any

from vlmpack.compat import types_that_leak_here
from vlmpack.errors import UnsupportedModelError, VlmpackWarning
from vlmpack.models.attention.model_types import (
    GRID_POSITIONS,
    PROVED_TEXT,
    PROVED_WITH_AUDIO,
    PROVED_WITH_IMAGES,
    REFUSED,
    RUN_BY_SAMPLE,
    UNDECLARED_ENCODER_DECODERS,
)
from vlmpack.models.row_tensors import RowArrays

UNPACKED_REMEDY = 'Train it unpacked, with strategy="by-length" or strategy="pad"'
LEAKS_HERE = "before transformers 5.27, its attention mask is not made from position_ids"
_MASKED_LAYERS = {"full_attention", "sliding_attention", "attention"}
_CROSS_ATTENTION = (
    "is_encoder_decoder",
    "add_cross_attention",
    "cross_attention_layers",
    "cross_layer_interval",
)
_RECURRENCE = (
    "conv1d_width",
    "conv_kernel",
    "conv_L_cache",
    "linear_conv_kernel_dim",
    "mamba_d_conv",
)


@dataclass(frozen=True, kw_only=True)
class ModelNeeds:
    """What a model asks of its batches."""

    refusal: str | None = None  # why it cannot be packed
    unproved: str | None = None  # the part of it that no test covers
    packed_attention: bool = False  # whether it must be prepared by `use_packed_attention`
    two_way: bool = False  # whether it attends both ways in an image, which FlashAttention cannot
    tokens_per_second: float | None = None  # the scale of the time axis of Qwen2.5-VL or an Omni
    fixed_rope_length: int | None = None  # beyond it, RoPE follows the batch's longest sample

    def check_lengths(self, rows: RowArrays) -> None:
        """Warn if a long sample shares a batch. A loader that knows the model plans it apart."""
        limit = self.fixed_rope_length
        if limit and rows.position_ids.max() >= limit and sum(map(len, rows.segments)) > 1:
            warnings.warn(
                f"A batch holds a sample of over {limit} tokens, for which this model changes its "
                "rotary frequencies. The batch's other samples get those too, and not their own. "
                f'Set max_tokens={limit}, or use strategy="pad" with batch_size=1.',
                VlmpackWarning,
                stacklevel=1,
            )

    def check_packing(self) -> None:
        """Raise UnsupportedModelError if packed samples would mix, and warn if they may."""
        if self.refusal:
            raise UnsupportedModelError(f"{self.refusal}. {UNPACKED_REMEDY}")
        if self.unproved:
            warnings.warn(
                f"vlmpack has not been tested with {self.unproved}, whose packed samples may see "
                "each other with no error. Before training, check it with `vlmpack verify` or "
                "vlmpack.verify(model, loader)",
                VlmpackWarning,
                stacklevel=1,
            )


def needs_of(config: Any, *, grid: bool | None = None) -> ModelNeeds:
    """`grid` says whether the batches hold M-RoPE positions."""
    text, reason = config.get_text_config(), _why_samples_mix(config)
    takes_plain_too = text.model_type in RUN_BY_SAMPLE and not grid  # for text alone
    if reason is None and grid is not None and not takes_plain_too:
        reason = _other_positions(config, grid)
    return ModelNeeds(
        refusal=reason and f"{config.model_type} cannot be packed: {reason}",
        unproved=_unproved_part(config),
        packed_attention=text.model_type in RUN_BY_SAMPLE,
        two_way=config.model_type in ("gemma3", "paligemma")
        or getattr(text, "use_bidirectional_attention", None) == "vision",
        tokens_per_second=getattr(
            getattr(config, "vision_config", None),
            "tokens_per_second",
            getattr(config, "position_id_per_seconds", None),
        ),
        fixed_rope_length=_fixed_rope_length(text),
    )


def _fixed_rope_length(text: Any) -> int | None:
    rope = getattr(text, "rope_parameters", None) or {}
    limits = {
        "longrope": rope.get("original_max_position_embeddings"),
        "dynamic": getattr(text, "max_position_embeddings", None),
    }
    return limits.get(rope.get("rope_type", ""))


def check_one_sequence(config: Any) -> None:
    """Raise UnsupportedModelError for a model that no batch of vlmpack's suits, packed or not."""
    kind = getattr(config, "model_type", None)
    if getattr(config, "is_encoder_decoder", False) or kind in UNDECLARED_ENCODER_DECODERS:
        raise UnsupportedModelError(
            f"{kind} has an encoder and a decoder, and vlmpack's batches are for models that "
            "continue one sequence. Train it on batches made by its own processor"
        )


def check_adapters(model: Any) -> None:
    """Raise UnsupportedModelError for a PEFT method that takes each row to be one sample."""
    for module in getattr(model, "modules", tuple)():
        for config in getattr(module, "peft_config", {}).values():
            if getattr(config, "is_prompt_learning", False):
                reason = "its tokens go before the whole row, whose samples then see each other"
            elif getattr(config, "alora_invocation_tokens", None):
                reason = "it is switched on once in a row, not once in each sample"
            else:
                continue
            raise UnsupportedModelError(
                f"a model with PEFT's {type(config).__name__} cannot be packed: {reason}. Use "
                'plain LoRA, or train it unpacked, with strategy="by-length"'
            )


def _other_positions(config: Any, grid: bool) -> str | None:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    is_listed = config.model_type.removesuffix("_text") in GRID_POSITIONS
    if grid == (is_listed or "mrope_section" in rope):
        return None
    wanted, given = ("plain", "M-RoPE") if grid else ("M-RoPE", "plain")
    return (
        f"it takes {wanted} positions, but this processor's batches hold {given} ones (packing "
        "needs the model's own processor, not only its tokenizer)"
    )


def _why_samples_mix(config: Any) -> str | None:
    text = config.get_text_config()
    own = {config.model_type, text.model_type}
    if own & types_that_leak_here() and not getattr(text, "alibi", None):
        return LEAKS_HERE
    if text.model_type in RUN_BY_SAMPLE or config.model_type == "paligemma":
        return None
    layers = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ()
    if others := set(layers) - _MASKED_LAYERS:
        return f"its {', '.join(sorted(others))} layers would not start afresh at each sample"
    if any(getattr(part, field, None) for part in (config, text) for field in _CROSS_ATTENTION):
        return "its cross-attention layers would see the inputs of every sample in a row"
    two_way = getattr(text, "use_bidirectional_attention", None) not in (None, False, "vision")
    if two_way or not getattr(text, "is_causal", True):
        return "it attends both ways, by masks that vlmpack doesn't set up"
    if getattr(text, "alibi", None):
        return "its ALiBi positions ignore position_ids"
    if any(getattr(text, field, None) for field in _RECURRENCE):
        return "its convolution or state-space layers carry state from one sample to the next"
    return next((reason for reason, types in REFUSED.items() if own & types), None)


def _unproved_part(config: Any) -> str | None:
    """The model, or the language model inside it, unless both are of proved types."""
    for part in (config, config.get_text_config()):
        kind, name = type(part), part.model_type
        # A model's own code may take the type name of one of transformers'.
        if not kind.__module__.startswith("transformers.models."):
            return f"the code of {kind.__module__}.{kind.__name__}"
        if (
            name not in PROVED_TEXT | PROVED_WITH_AUDIO | RUN_BY_SAMPLE
            and name.removesuffix("_text") not in PROVED_WITH_IMAGES
        ):
            return f"the model type {name}"
    return None
