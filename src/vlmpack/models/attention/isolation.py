"""Tell from a model's configuration whether restarting positions keeps its samples apart.

Beyond the configuration's fields, this reads the source of the model that it belongs to, so that
architectures newer than vlmpack are judged too. Nothing is imported or run.
"""

import ast
import sys
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from vlmpack.errors import UnsupportedModelError

_MASKED_LAYERS = {"full_attention", "sliding_attention", "attention"}
_MASK_MAKERS = {"create_causal_mask", "create_sliding_window_causal_mask"}
_CROSS_ATTENTION = (
    "is_encoder_decoder",
    "add_cross_attention",
    "cross_attention_layers",
    "cross_layer_interval",
)
_EXCEPTIONS = {
    "paligemma": "it attends both ways over the whole prompt",
    "blt": "it hashes runs of bytes across the boundaries of samples",
}


class _CodeFacts(NamedTuple):
    masks_by_position: bool
    convolves_tokens: bool
    has_grid_positions: bool
    offsets_positions: bool


def check_isolation(config: Any) -> None:
    """Raise UnsupportedModelError, with the reason, for a model whose samples would mix."""
    if reason := _why_samples_mix(config):
        raise UnsupportedModelError(
            f"{config.model_type} cannot be packed: {reason}. Train it on unpacked batches made "
            "by its own processor"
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
                "plain LoRA, or train it on unpacked batches made by its own processor"
            )


def check_positions(config: Any, *, grid: bool) -> None:
    """Raise UnsupportedModelError unless the model takes M-RoPE positions just when `grid`."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    source = _source_of(type(config).__module__)
    if grid != ("mrope_section" in rope or (source is not None and source.has_grid_positions)):
        wanted, given = ("plain", "M-RoPE") if grid else ("M-RoPE", "plain")
        raise UnsupportedModelError(
            f"{config.model_type} takes {wanted} positions, but this processor's batches hold "
            f"{given} ones; use the model's own processor, not only its tokenizer"
        )


def _why_samples_mix(config: Any) -> str | None:
    text = config.get_text_config()
    layers = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ()
    if others := set(layers) - _MASKED_LAYERS:
        return f"its {', '.join(sorted(others))} layers would not start afresh at each sample"
    if any(getattr(part, field, None) for part in (config, text) for field in _CROSS_ATTENTION):
        return "its cross-attention layers would see the inputs of every sample in a row"
    if getattr(text, "use_bidirectional_attention", None) or not getattr(text, "is_causal", True):
        return "it attends both ways, by masks that vlmpack doesn't set up"
    if getattr(text, "alibi", None):
        return "its ALiBi positions ignore position_ids"
    source = _source_of(type(text).__module__)
    if source is not None and source.convolves_tokens:
        return "its convolution or state-space layers carry state from one sample to the next"
    if source is not None and not source.masks_by_position:
        return "its attention mask is not made from position_ids, so samples would see each other"
    if source is not None and source.offsets_positions:
        return "its positions don't start at 0"
    return _EXCEPTIONS.get(config.model_type) or _EXCEPTIONS.get(text.model_type)


@cache
def _source_of(config_module: str) -> _CodeFacts | None:
    path = Path(getattr(sys.modules.get(config_module), "__file__", None) or "none")
    path = path.with_name(path.name.replace("configuration_", "modeling_"))
    if not (path.name.startswith("modeling_") and path.is_file()):
        return None
    text = path.read_text(encoding="utf-8")
    calls = [
        node
        for definition in ast.parse(text).body
        if "Audio" not in getattr(definition, "name", "")
        for node in ast.walk(definition)
        if isinstance(node, ast.Call)
    ]

    def passes_positions(call: ast.Call) -> bool:
        names = {keyword.arg for keyword in call.keywords}
        return "position_ids" in names or (None in names and '"position_ids"' in text)

    # A model that picks its mask maker by a setting calls it `mask_function`.
    makers = {*_MASK_MAKERS, "mask_function"}
    masks = [call for call in calls if getattr(call.func, "id", None) in makers]
    return _CodeFacts(
        masks_by_position=any(map(passes_positions, masks)),
        convolves_tokens=any(getattr(call.func, "attr", None) == "Conv1d" for call in calls),
        has_grid_positions="def get_rope_index(" in text,
        offsets_positions="def create_position_ids_from_input_ids(" in text,
    )
