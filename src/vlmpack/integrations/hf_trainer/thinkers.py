"""TRL would load a whole Omni model from its name, and only its thinker can be trained."""

from typing import Any

from transformers import AutoConfig

from vlmpack.models.pretrained import HUB_KEYS, auto_class


def with_thinker(model: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """The model for a trainer. `keywords` gets the reference model that DPO would load."""
    how = {"dtype": "float32", **(getattr(args, "model_init_kwargs", None) or {})}
    if quantization := keywords.get("quantization_config"):
        how["quantization_config"] = quantization
    if isinstance(model, str):
        model = _thinker(model, how) or model
    is_thinker = getattr(getattr(model, "config", None), "model_type", "").endswith("_thinker")
    has_adapter = keywords.get("peft_config") or hasattr(model, "peft_config")
    if is_thinker and keywords.get("ref_model", False) is None and not has_adapter:
        keywords["ref_model"] = _thinker(model.name_or_path, how | {"dtype": model.dtype})
    return model


def _thinker(name: str, how: dict[str, Any]) -> Any:
    """None unless the name is that of a whole Omni model."""
    hub = {"trust_remote_code": False} | {key: how[key] for key in how.keys() & HUB_KEYS}
    try:
        config = AutoConfig.from_pretrained(name, **hub)
    except (OSError, ValueError):  # which the trainer reports, if it cannot load it either
        return None
    is_whole = hasattr(config, "thinker_config")
    return auto_class(config).from_pretrained(name, **how) if is_whole else None
