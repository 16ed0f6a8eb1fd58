"""Load a model in a sound precision, and choose which of its weights are trained."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers

from vlmpack.errors import SettingsError
from vlmpack.integrations.finetune.options import LoraOptions, ModelOptions
from vlmpack.models.attention.packed import find_decoder
from vlmpack.models.pretrained import auto_class


def precision(given: Mapping[str, Any]) -> dict[str, bool]:
    """Fields of the config. float16 overflows in some models, so it is never chosen unasked."""
    on_cpu = given.get("use_cpu") or not torch.accelerator.is_available()
    has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return {"use_cpu": on_cpu, "bf16": has_bf16 and not on_cpu and not given.get("fp16")}


def load_model(options: ModelOptions, *, bf16: bool, **keywords: Any) -> Any:
    """Weights that are trained stay in float32, where small updates are not rounded away."""
    # An adapter records this name, and must find its model from any folder.
    name = os.path.abspath(options.model) if os.path.isdir(options.model) else options.model
    hub = {"revision": options.model_revision, "trust_remote_code": False}
    hub |= {key: keywords.pop(key) for key in hub.keys() & keywords.keys()}
    chosen = {
        "dtype": options.dtype or ("bfloat16" if bf16 and options.use_peft else "float32"),
        "attn_implementation": options.attn_implementation,
    }
    library: Any = transformers
    try:
        config = library.AutoConfig.from_pretrained(name, **hub)
        model = auto_class(config).from_pretrained(name, **hub, **chosen | keywords)
    except Exception as error:  # each file format's library has errors of its own
        raise SettingsError(
            f"Cannot load the model {options.model!r}. --model takes a name on the hub or a folder "
            f"written by save_pretrained; an adapter must be merged into its model first. {error}"
        ) from error
    if options.freeze_vision_tower:
        for path in _beside_language_model(model):
            model.get_submodule(path).requires_grad_(False)
        for weight in find_decoder(model).parameters():  # it may share some with those
            weight.requires_grad_(True)
    return model


def lora_config(model: Any, lora: LoraOptions, *, freeze_tower: bool = True, **more: Any) -> Any:
    """`more` are fields of PEFT's `LoraConfig`."""
    import peft

    targets = list(lora.lora_target_modules)
    frozen = "|".join(map(re.escape, _beside_language_model(model))) if freeze_tower else ""
    fields: dict[str, Any] = {
        "task_type": "CAUSAL_LM",
        "r": lora.lora_r,
        "lora_alpha": lora.lora_alpha,
        "lora_dropout": lora.lora_dropout,
        "target_modules": "all-linear" if targets in ([], ["all-linear"]) else targets,
        "modules_to_save": list(lora.lora_modules_to_save) or None,
        **more,
    }
    excluded = [rf"({frozen})(\..*)?"] * bool(frozen)  # a tower has names such as q_proj too
    linear = (name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear))
    if any(name.rpartition(".")[2].isdigit() for name in linear):
        # For experts, PEFT cuts the targets to their last word, and "0" then names a whole layer.
        excluded.append(r".*\.(layers|blocks)\.\d+")
    if excluded:
        theirs = more.get("exclude_modules") or ()
        others = (
            [theirs] if isinstance(theirs, str) else [rf"(.*\.)?{re.escape(n)}" for n in theirs]
        )
        fields["exclude_modules"] = "|".join([*excluded, *others])
    return peft.LoraConfig(**fields)


def _beside_language_model(model: Any) -> list[str]:
    """The names of the towers and projectors."""
    own = (find_decoder(model), model.get_output_embeddings())

    def beside(module: torch.nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            if not any(inner in own for inner in child.modules()):
                yield prefix + name
            elif child not in own:
                yield from beside(child, f"{prefix}{name}.")

    return [] if model in own else list(beside(model, ""))
