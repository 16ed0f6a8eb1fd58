"""A model's multiplications in training, for each token, image token and label."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from vlmpack.errors import BadRecordError, SettingsError
from vlmpack.planning.settings import whole_number
from vlmpack.sample import AUDIO, IMAGE, KIND_BITS, VIDEO

if TYPE_CHECKING:
    from vlmpack.data.dataset import Dataset

_SAMPLES_LOOKED_AT = 4
# The parts whose gradients pass through each part, besides its own.
_BEFORE = {"encoder": (), "projector": ("encoder",), "audio": (), "audio projector": ("audio",)}
_BEFORE |= {"layers": tuple(_BEFORE), "output": (*_BEFORE, "layers")}
_LEAST_RANK = 48  # a thinner LoRA waits for memory, and takes about as long


@dataclass(frozen=True, kw_only=True)
class ModelCosts:
    """Of all passes over a sample. The defaults count tokens, for where the model is not known.

    Attributes:
        token: the language model's layers, for a token.
        key_sharing: the part of `token` that is needed only where a label is predicted.
        repeated: the part of `token` that each branch runs again over a shared prefix.
        pair: attention, for a query and a key.
        output: the output layer, for a scored token.
        encoder: the towers' blocks, for an image token. Those of audio count as image tokens.
        encoder_pair: their attention, for two tokens of one image or tile.
        window: an audio encoder that pads every clip, for one of them.
        projector: what joins the tower to the language model, for an image token.
        kept: what `vision_cache` keeps: "output", "projector input" or nothing.
        passes: the forward passes that a kept value stands for in one epoch.
    """

    name: str = ""
    token: float = 1.0
    key_sharing: float = 0.0
    repeated: float = 0.0
    pair: float = 0.0
    output: float = 0.0
    encoder: float = 0.0
    encoder_pair: float = 0.0
    window: float = 0.0
    projector: float = 0.0
    kept: str | None = None
    passes: int = 1


class _Trained(NamedTuple):
    """The share of a part's own weights that is trained, and the weights of its adapters."""

    share: float
    adapters: int


def costs_of(
    model: Any,
    data: "Dataset",
    *,
    lora_rank: int | None = None,
    freeze_vision_tower: bool = False,
    gradient_checkpointing: bool = False,
    scoring_passes: int | None = None,
) -> ModelCosts:
    """`model` may be a configuration, whose weights are all trained. See `vlmpack.forecast`.

    Sizes come from a copy on the meta device, as the model's own may be quantized or sharded.
    """
    from vlmpack.data.trees import count_trees
    from vlmpack.models.towers import kept_part
    from vlmpack.models.wrappers import transformers_model

    if scoring_passes is None:
        scoring_passes = int(count_trees(data).pairs > 0)
    whole_number("scoring_passes", scoring_passes, 0)
    whole_number("lora_rank", lora_rank or 0, 0)
    given: Any = transformers_model(model) if hasattr(model, "modules") else None
    config = model if given is None else given.config
    copy = _on_meta(config)
    sizes, is_given = _parts(copy), given is not None and not (lora_rank or freeze_vision_tower)
    if lora_rank or freeze_vision_tower:
        copy.requires_grad_(False)
        for part in filter(None, (_decoder(copy), copy.get_output_embeddings())):
            part.requires_grad_(not lora_rank)
    trained = {name: _trained(own) for name, own in (_parts(given) if is_given else sizes).items()}
    if lora_rank:
        linear = (each for each in sizes["layers"].values() if each.ndim == 2)
        sides = sum(sum(each.shape) for each in linear)
        trained["layers"] = _Trained(0.0, max(lora_rank, _LEAST_RANK) * sides)
    modules = () if given is None else given.modules()
    again = gradient_checkpointing or any(vars(m).get("gradient_checkpointing") for m in modules)

    # A backward pass is one product for a weight's input, and one more if the weight is trained.
    times, attention = {}, {}
    for name, own in sizes.items():
        has_gradient = any(any(trained[each]) for each in (name, *_BEFORE[name]))
        has_blocks = name in ("encoder", "audio", "layers")
        forward = 1 + scoring_passes + (has_gradient and again and has_blocks)
        adapted = trained[name].adapters / max(sum(each.numel() for each in own.values()), 1)
        times[name] = forward + has_gradient + trained[name].share
        times[name] += adapted * (forward - scoring_passes + 2)
        attention[name] = forward + 2 * has_gradient

    text, vision = config.get_text_config(), getattr(config, "vision_config", None)
    patches = 0.0 if vision is None else _patches_per_token(data, vision)
    counts = {name: sum(each.numel() for each in own.values()) for name, own in sizes.items()}
    layers = {name: n * times["layers"] for name, n in _active(sizes["layers"], text).items()}
    seen, heard = (_share(data, kinds) for kinds in ((IMAGE, VIDEO), (AUDIO,)))
    pairs = _audio_pairs(getattr(config, "audio_config", None)) * attention["audio"]
    audio = (counts["audio"] * times["audio"] + pairs) * _audio_positions(data)
    window = audio if data.family.padded_tokens else 0.0
    projectors = {"projector": seen * bool(patches), "audio projector": heard}
    return ModelCosts(
        name=config.name_or_path or config.model_type,
        token=sum(layers.values()),
        key_sharing=sum(n for name, n in layers.items() if _shares_keys(name, text)),
        repeated=sum(n for name, n in layers.items() if _is_indexed(name, layers)),
        pair=_pair(text) * attention["layers"],
        output=counts["output"] * times["output"],
        encoder=counts["encoder"] * patches * times["encoder"] * seen + (audio - window) * heard,
        encoder_pair=_encoder_pair(vision) * patches**2 * attention["encoder"] * seen,
        window=window,
        projector=sum(counts[name] * times[name] * share for name, share in projectors.items()),
        kept=kept_part(given if is_given else copy.eval(), data.family)
        if patches or heard
        else None,
        passes=1 + scoring_passes,
    )


def _on_meta(config: Any) -> Any:
    """Where it takes no memory and loads no weights."""
    import torch

    from vlmpack.models.pretrained import auto_class

    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            return auto_class(config).from_config(config)
    except ValueError as error:
        raise SettingsError(f"Cannot build a {config.model_type} to count it: {error}") from error


def _decoder(model: Any) -> Any:
    from vlmpack.models.attention.packed import find_decoder

    return find_decoder(model).base_model


def _parts(model: Any) -> dict[str, dict[str, Any]]:
    """The weights that an input is multiplied by, in the order of a forward pass."""
    decoder, head = _decoder(model), model.get_output_embeddings()
    parts: dict[str, dict[str, Any]] = {name: {} for name in _BEFORE}
    sees = getattr(model.config, "vision_config", None) is not None
    for prefix, part in (
        model.base_model.named_children() if hasattr(model.config, "audio_config") else ()
    ):
        if "audio" in prefix or ("projector" in prefix and not sees):
            parts["audio" if "tower" in prefix else "audio projector"] |= _matrices(part)
    if sees:
        tower = model.get_encoder(modality="image")
        for name, weight in _matrices(tower).items():  # Qwen's tower holds its projectors
            parts["projector" if "merger" in name else "encoder"][name] = weight
        for prefix, part in model.base_model.named_children():
            if not ({tower, decoder} & set(part.modules()) or "audio" in prefix):
                parts["projector"] |= {f"{prefix}.{n}": w for n, w in _matrices(part).items()}
    return parts | {"layers": _matrices(decoder), "output": _matrices(head) if head else {}}


def _matrices(module: Any) -> dict[str, Any]:
    """A table is only looked up. A sharded weight may have lost its shape."""
    return {
        name: weight
        for name, weight in module.named_parameters()
        if "position" not in name and ("embed" not in name or "patch" in name or "proj" in name)
        if len(getattr(weight, "ds_shape", weight.shape)) > 1
    }


def _trained(weights: dict[str, Any]) -> _Trained:
    own, trained, adapters = 0, 0, 0
    for name, weight in weights.items():
        size = getattr(weight, "ds_numel", weight.numel())
        if "lora_" in name:
            shape = getattr(weight, "ds_shape", weight.shape)
            adapters += max(size, _LEAST_RANK * max(shape)) * weight.requires_grad
        else:
            own, trained = own + size, trained + size * weight.requires_grad
    return _Trained(trained / max(own, 1), adapters)


def _active(weights: dict[str, Any], text: Any) -> dict[str, float]:
    """A token uses only some of the experts."""
    names = ("num_experts", "num_local_experts", "n_routed_experts")
    experts = next(filter(None, (getattr(text, name, None) for name in names)), 1)
    used = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None)
    share = (used or experts) / experts
    return {name: w.numel() * (share if ".experts." in name else 1) for name, w in weights.items()}


def _shares_keys(name: str, text: Any) -> bool:
    from vlmpack.models.attention.model_types import SHARE_KEYS

    if text.model_type not in SHARE_KEYS or not name.startswith("layers."):
        return False
    return bool(int(name.split(".")[1]) >= text.num_hidden_layers - text.num_kv_shared_layers)


def _is_indexed(name: str, names: dict[str, float]) -> bool:
    return f"{name.partition('.self_attn.')[0]}.self_attn.indexer.index_qk_proj.weight" in names


def _pair(text: Any) -> float:
    kinds = getattr(text, "layer_types", None) or ["attention"] * text.num_hidden_layers
    # Gemma 4's differs by layer, and raises as an attribute.
    head = vars(text).get("head_dim") or text.hidden_size // text.num_attention_heads
    attending = sum(kind not in ("linear_attention", "conv") for kind in kinds)
    return float(2 * attending * text.num_attention_heads * head)


def _encoder_pair(vision: Any) -> float:
    layers = getattr(vision, "depth", None) or getattr(vision, "num_hidden_layers", 0)
    layers = len(getattr(vision, "fullatt_block_indexes", None) or range(layers))
    width = getattr(vision, "embed_dim", None) or getattr(vision, "hidden_size", 0)
    return float(2 * layers * width)


def _patches_per_token(data: "Dataset", vision: Any) -> float:
    """Families differ in how they merge patches, so this is taken from a few real samples."""
    sides = np.broadcast_to(getattr(vision, "patch_size", 16), 2).tolist()
    in_patch = 3 * math.prod(sides) * getattr(vision, "temporal_patch_size", 1)
    return _values(data, (IMAGE, VIDEO), "pixel_values", data.index.image_tokens) / in_patch


def _audio_positions(data: "Dataset") -> float:
    """The encoder's, for an image token, or for a window where it pads them."""
    if not (rules := data.family.audio):
        return 0.0
    units = data.index.images if rules.padded_tokens else data.index.image_tokens
    values = _values(data, (AUDIO,), "input_features", units)
    return float(values / rules.extractor.feature_size / rules.frames_a_position)


def _audio_pairs(audio: Any) -> float:
    """Attention for a position. Gemma's spans a dozen positions, and is left out."""
    span = getattr(audio, "n_window", None) or getattr(audio, "max_source_positions", 0)
    return float(span and 2 * audio.encoder_layers * audio.d_model * span)


def _with(data: "Dataset", kinds: Sequence[str]) -> Any:
    ids = data.ids.array
    return ids[data.index.kinds[ids] & sum(KIND_BITS[kind] for kind in kinds) > 0]


def _share(data: "Dataset", kinds: Sequence[str]) -> float:
    """Of the image tokens, those in the samples that have one of these kinds of media."""
    own, whole = (data.index.image_tokens[ids] for ids in (_with(data, kinds), data.ids.array))
    return float(own.sum(dtype=np.int64) / max(whole.sum(dtype=np.int64), 1))


def _values(data: "Dataset", kinds: Sequence[str], argument: str, units: Any) -> float:
    """How many an argument has for one of a sample's `units`."""
    ids, values, tokens = _with(data, kinds), 0, 0
    for sample_id in ids[:: max(len(ids) // _SAMPLES_LOOKED_AT, 1)][:_SAMPLES_LOOKED_AT].tolist():
        try:
            batch = data.sample(sample_id)
        except BadRecordError:
            continue
        values += sum(
            batch[name].numel()
            for name in batch
            if name.startswith(argument) and "mask" not in name
        )
        tokens += int(units[sample_id])
    return values / tokens if tokens else 0.0
