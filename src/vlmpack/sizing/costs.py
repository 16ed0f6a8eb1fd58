"""A model's multiplications for each token, image token and label, from its configuration."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from vlmpack.errors import BadRecordError, SettingsError

if TYPE_CHECKING:
    from vlmpack.data.dataset import Dataset

_SAMPLES_LOOKED_AT = 4


@dataclass(frozen=True, kw_only=True)
class ModelCosts:
    """The defaults count tokens and nothing else, for where the model is not known.

    `pair` is for a query and a key. `tower_pair` is the same for two tokens of one image or tile.
    """

    name: str = ""
    token: float = 1.0
    pair: float = 0.0
    output: float = 0.0
    image_token: float = 0.0
    tower_pair: float = 0.0


def costs_of(config: Any, data: "Dataset") -> ModelCosts:
    """The model is built on the meta device, where it takes no memory and loads no weights."""
    import torch

    from vlmpack.models.attention.packed import find_decoder
    from vlmpack.models.pretrained import auto_class

    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            model = auto_class(config).from_config(config)
    except ValueError as error:
        raise SettingsError(f"Cannot build a {config.model_type} to count it: {error}") from error
    text, decoder = config.get_text_config(), find_decoder(model).base_model
    kinds = getattr(text, "layer_types", None) or ["attention"] * text.num_hidden_layers
    head = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    attending = sum(kind not in ("linear_attention", "conv") for kind in kinds)
    image_token = tower_pair = 0.0
    vision = getattr(config, "vision_config", None)
    if vision is not None and (patches := _patches_per_token(data, vision)):
        image_token, tower_pair = _tower(model, decoder, vision, patches)
    return ModelCosts(
        name=config.name_or_path or config.model_type,
        token=_active_weights(decoder, text),
        pair=2 * attending * text.num_attention_heads * head,
        output=text.vocab_size * text.hidden_size,
        image_token=image_token,
        tower_pair=tower_pair,
    )


def _weights(module: Any) -> dict[str, int]:
    """The matrices that an input is multiplied by. A table is only looked up."""
    return {
        name: weight.numel()
        for name, weight in module.named_parameters()
        if weight.ndim > 1 and "position" not in name and ("embed" not in name or "patch" in name)
    }


def _active_weights(decoder: Any, text: Any) -> float:
    names = ("num_experts", "num_local_experts", "n_routed_experts")
    experts = next(filter(None, (getattr(text, name, None) for name in names)), 1)
    used = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None)
    share = (used or experts) / experts
    return sum(n * (share if ".experts." in name else 1) for name, n in _weights(decoder).items())


def _tower(model: Any, decoder: Any, vision: Any, patches: float) -> tuple[float, float]:
    """The tower's blocks run on patches, and what joins it to the language model on tokens."""
    tower = model.get_encoder(modality="image")
    weights = _weights(tower)
    on_tokens = sum(count for name, count in weights.items() if "merger" in name)
    on_patches = sum(weights.values()) - on_tokens
    for name, part in model.base_model.named_children():
        if part is not tower and part is not decoder and "audio" not in name:
            on_tokens += sum(_weights(part).values())
    layers = getattr(vision, "depth", None) or getattr(vision, "num_hidden_layers", 0)
    layers = len(getattr(vision, "fullatt_block_indexes", None) or range(layers))
    width = getattr(vision, "embed_dim", None) or getattr(vision, "hidden_size", 0)
    return on_patches * patches + on_tokens, 2 * layers * width * patches**2


def _patches_per_token(data: "Dataset", vision: Any) -> float:
    """Families differ in how they merge patches, so this is taken from a few real samples."""
    ids = data.ids.array[data.index.images[data.ids.array] > 0]
    sides = np.broadcast_to(getattr(vision, "patch_size", 16), 2).tolist()
    in_patch = 3 * math.prod(sides) * getattr(vision, "temporal_patch_size", 1)
    values = tokens = 0
    for sample_id in ids[:: max(len(ids) // _SAMPLES_LOOKED_AT, 1)][:_SAMPLES_LOOKED_AT].tolist():
        try:
            batch = data.sample(sample_id)
        except BadRecordError:
            continue
        values += sum(batch[name].numel() for name in batch if name.startswith("pixel_values"))
        tokens += int(data.index.image_tokens[sample_id])
    return values / in_patch / tokens if tokens else 0.0
