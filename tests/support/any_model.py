"""Build any image-text-to-text type of transformers tiny, from its defaults, where that works."""

import inspect
import re
from collections import Counter
from functools import reduce

import torch
import transformers as tf
from PIL import Image
from support.model_settings import SETTINGS
from support.tiny_parts import CHATML_TOKENS, chatml, tokenizer_with

from vlmpack.models.tiny import seeded_model

WIDTH = 128  # one head of the size that the usual rotary sections add up to
_LAYERS = re.compile(r"^(num_(hidden_|global_|encoder_|decoder_)?layers|depth|n_layers?)$")
_HEADS = re.compile(r"(^|_)heads?$")
_WIDTHS = re.compile(r"hidden|intermediate|embed_dim|projection_dim|d_model|ffn_dim|output_dim|mlp")
_EXPERTS = re.compile(r"^(num|n|moe_num)_(local_|routed_)?experts$")
_CHOSEN = re.compile(r"experts_per_tok|^moe_(top)?k$")
_LAYER_NUMBERS = re.compile(r"indexes|indices|feature_layer|cross_attention_layers")
_MOST_WEIGHTS = 80_000_000
_SPARE_IDS = 16
_USUAL_PARTS = {
    "image_processor": tf.Qwen2VLImageProcessor,
    "video_processor": tf.Qwen2VLVideoProcessor,
    "feature_extractor": tf.WhisperFeatureExtractor,
    "qformer_tokenizer": None,
}


def _processor_for(model_type):
    own, settings = SETTINGS.get(model_type, {}), tf.AutoConfig.for_model(model_type).to_dict()
    _set(settings, own.get("config", {}), str)
    made = _processor(model_type, settings.get("vision_config") or {}, own)
    made.chat_template = "{{ bos_token }}" + chatml(f"{_marker(made, own)}\n")
    return made


def build(model_type):
    usual, own = tf.AutoConfig.for_model(model_type), SETTINGS.get(model_type, {})
    processor = _processor_for(model_type)
    ids = _token_ids(processor, _marker(processor, own))
    vocabulary = len(processor.tokenizer) + _SPARE_IDS
    settings = _shrunk(usual.to_dict(), vocabulary, ids)
    _set(settings, own.get("config", {}), processor.tokenizer.convert_tokens_to_ids)
    config = type(usual).from_dict(settings)
    model_class = tf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    with torch.device("meta"):
        if (weights := model_class(config).num_parameters()) > _MOST_WEIGHTS:
            raise ValueError(f"it still has {weights:,} weights")
    model = seeded_model(model_class, config, gain=1.0).float().eval()
    for name, weight in model.named_parameters():
        if name.endswith("gate") and not weight.any():
            weight.data.fill_(1)
    return processor, model


def _marker(processor, own):
    return own.get("marker", getattr(processor, "image_token", ""))


def _set(settings, changes, id_of):
    for path, value in changes.items():
        *outer, key = path.split(".")
        reduce(dict.get, outer, settings)[key] = id_of(value) if key.endswith("_id") else value


def _processor(model_type, vision, own):
    config = tf.CONFIG_MAPPING[own.get("like", model_type)]
    kind = tf.PROCESSOR_MAPPING[config]
    # The real vocabularies are not at hand, so take the tokens that the processor's code names.
    code = inspect.getsource(inspect.getmodule(kind))
    written = re.findall(r"""["'](<[^<>{}\s"']+>|\[[A-Z_]+\])["']""", code)
    needed = set(re.findall(r"""tokenizer(?:\.|, ")(\w+_token)(?:_id)?\b""", code))
    needed -= {"bos_token", "eos_token", "pad_token", "unk_token", "add_bos_token", "add_eos_token"}
    named = {name: f"<{name}>" for name in sorted(needed)} | own.get("tokens", {})
    tokens = dict.fromkeys([*CHATML_TOKENS, *written, *named.values()])
    parts = {"tokenizer": tokenizer_with(*tokens, extra_special_tokens=named)}
    mappings = {
        "image_processor": tf.IMAGE_PROCESSOR_MAPPING,
        "video_processor": tf.VIDEO_PROCESSOR_MAPPING,
        "feature_extractor": tf.FEATURE_EXTRACTOR_MAPPING,
    }
    for name in set(kind.get_attributes()) - {"tokenizer"}:
        mapping = mappings.get(name, {})
        if name == "image_processor" and config not in mapping and "image_grid_thw" not in code:
            raise LookupError("transformers names no image processor for it")
        found = mapping[config] if config in mapping else _USUAL_PARTS[name]
        found = found.get("torchvision") or found["pil"] if isinstance(found, dict) else found
        parts[name] = found() if found else parts["tokenizer"]
    processor = kind(**parts)
    _fit_images(processor, vision)
    vars(processor).update(own.get("processor", {}))
    vars(processor.image_processor).update(own.get("images", {}))
    return processor


def _fit_images(processor, vision):
    """A processor's defaults often differ from those of its model's configuration."""
    images, side = processor.image_processor, vision.get("image_size")
    for owner in (processor, images):
        is_number = isinstance(getattr(owner, "patch_size", ()), int | None)
        if is_number and isinstance(vision.get("patch_size"), int):
            owner.patch_size = vision["patch_size"]
    size = dict(getattr(images, "size", None) or {})
    if isinstance(side, int) and set(size) in ({"height", "width"}, {"shortest_edge"}):
        images.size = type(images.size)(**dict.fromkeys(size, side))
        if getattr(images, "crop_size", None):
            images.crop_size = type(images.crop_size)(height=side, width=side)
    if vision.get("model_type") == "clip_vision_model":
        processor.num_additional_image_tokens = 1
        processor.vision_feature_select_strategy = "default"


def _token_ids(processor, marker):
    tokenizer, ids = processor.tokenizer, {}
    for owner in (tokenizer, processor):
        for name in dir(owner):
            if name.endswith("_token") and isinstance(token := getattr(owner, name), str):
                ids[name] = tokenizer.convert_tokens_to_ids(token)
    if marker:
        image = Image.new("RGB", (90, 70))
        written = processor(text=[str(marker)], images=[[image]], return_tensors="pt")["input_ids"]
        counts = Counter(i for i in map(int, written[0]) if i in tokenizer.added_tokens_decoder)
        if max(counts.values(), default=0) > 2:
            ids["image_token"] = counts.most_common(1)[0][0]
    return ids


def _shrunk(settings, vocabulary, ids, part=""):
    layers = next((value for key, value in settings.items() if _LAYERS.match(key)), None)
    kinds = list(dict.fromkeys(settings.get("layer_types") or []))
    depth, is_text = max(len(kinds), 2), "vocab_size" in settings and "vision" not in part
    small = {}
    for key, value in settings.items():
        is_number = type(value) is int
        if key == "per_layer_config":
            continue
        if isinstance(value, dict) and key.endswith("config"):
            value = _shrunk(value, vocabulary, ids, key)
        elif re.match("(unpadded_)?vocab_size", key) and is_number and is_text:
            value = vocabulary
        elif re.search(r"_token_(id|index)$", key):
            spare = vocabulary - 1 - len(small) % _SPARE_IDS
            value = ids.get(key.rpartition("_")[0]) or (spare if is_number else value)
        elif _LAYERS.match(key) and is_number:
            value = depth
        elif key == "layer_types" and kinds:
            value = (kinds * 2)[:depth] if len(kinds) == 1 else kinds
        elif _LAYER_NUMBERS.search(key) and isinstance(value, list):
            value = [depth - 1]
        elif isinstance(value, list) and len(value) == layers:
            value = value[:1] + value[1 - depth :]
        elif is_number and _HEADS.search(key):
            value = 1 if is_text else 2
        elif is_number and _EXPERTS.match(key):
            value = 4
        elif is_number and _CHOSEN.search(key):
            value = min(value, 2)
        elif key in ("n_group", "topk_group", "first_k_dense_replace") and is_number:
            value = 1
        elif is_number and _WIDTHS.search(key) and value > WIDTH:
            value = WIDTH
        small[key] = value
    return small
