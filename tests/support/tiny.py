"""Tiny random models of every family, from the real transformers classes, with no download.

`build(name)` gives a fresh processor and model, which are loaded from a folder as users load them:
`from_pretrained` sets up more than a constructor does. The weights are large enough for a leak
between samples to move the logits by far more than rounding does.
"""

import io
import re
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import transformers as tf
from support import tiny_audio, tiny_recent as recent
from support.tiny_parts import (
    CHATML_TOKENS,
    GEMMA_TEMPLATE,
    LLAVA_TEMPLATE,
    QWEN_HEAD,
    SQUARE,
    VISION,
    chatml,
    model_of,
    qwen,
    text_config,
    tokenizer_with,
)

from vlmpack.compat import qwen3_omni_mixes_clips, transformers_is_before, types_that_leak_here
from vlmpack.models import tiny
from vlmpack.models.attention.hooks import add_hooks
from vlmpack.models.attention.packed import find_decoder
from vlmpack.models.pretrained import auto_class

_CROPPED = {"size": {"shortest_edge": 32}, "crop_size": SQUARE}
_PINPOINTS = [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]


def _text() -> tuple[Any, Any]:
    tokenizer = tokenizer_with(*CHATML_TOKENS, chat_template=chatml())
    return tokenizer, model_of(tf.LlamaForCausalLM, tf.LlamaConfig(**text_config(tokenizer)))


def _idefics(prefix: str, *, tiled: bool = True) -> tuple[Any, Any]:
    tokenizer = tokenizer_with(*tiny.SPECIAL_TOKENS, "<video>")
    images = getattr(tf, f"{prefix}ImageProcessor")(
        size={"longest_edge": 96}, max_image_size={"longest_edge": 32}, do_image_splitting=tiled
    )
    video = [tf.SmolVLMVideoProcessor()] if prefix == "SmolVLM" else []
    processor = getattr(tf, f"{prefix}Processor")(
        images, tokenizer, *video, image_seq_len=4, chat_template=tiny.TEMPLATE
    )
    # In transformers 5.20, SmolVLM needs a tile's tokens to be a multiple of the patch size.
    patch = 4 if prefix == "SmolVLM" else 8
    config = getattr(tf, f"{prefix}Config")(
        vision_config=VISION | {"patch_size": patch},
        text_config=text_config(tokenizer, model_type="llama"),
        scale_factor=16 // patch,
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    return processor, model_of(getattr(tf, f"{prefix}ForConditionalGeneration"), config)


def _llava(prefix: str, images: Callable[[], Any], **config_extra: Any) -> tuple[Any, Any]:
    tokenizer = tokenizer_with("</s>", "<image>", add_bos_token=True)
    processor = getattr(tf, f"{prefix}Processor")(
        images(),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=LLAVA_TEMPLATE,
    )
    config = getattr(tf, f"{prefix}Config")(
        vision_config={**VISION, "model_type": "clip_vision_model"},
        text_config=text_config(tokenizer, model_type="llama"),
        image_token_index=processor.image_token_id,
        **config_extra,
    )
    return processor, model_of(getattr(tf, f"{prefix}ForConditionalGeneration"), config)


def _onevision() -> tuple[Any, Any]:
    tokenizer = tokenizer_with(*CHATML_TOKENS, "<image>", "<video>")
    shared = {"vision_feature_select_strategy": "full", "vision_aspect_ratio": "anyres_max_2"}
    pinpoints = [[32, 32], *_PINPOINTS]
    processor = tf.LlavaOnevisionProcessor(
        tf.LlavaOnevisionImageProcessor(size=SQUARE, image_grid_pinpoints=pinpoints),
        tokenizer,
        tf.LlavaOnevisionVideoProcessor(),
        num_image_tokens=16,
        chat_template=chatml("<image>"),
        **shared,
    )
    config = tf.LlavaOnevisionConfig(
        vision_config={**VISION, "model_type": "siglip_vision_model", "vision_use_head": False},
        text_config=text_config(tokenizer, model_type="qwen2"),
        image_token_index=processor.image_token_id,
        video_token_index=processor.video_token_id,
        image_grid_pinpoints=pinpoints,
        **shared,
    )
    return processor, model_of(tf.LlavaOnevisionForConditionalGeneration, config)


def _internvl() -> tuple[Any, Any]:
    marks = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
        "video_token": "<video>",
    }
    tokenizer = tokenizer_with(*CHATML_TOKENS, *marks.values(), extra_special_tokens=marks)
    processor = tf.InternVLProcessor(
        tf.GotOcr2ImageProcessor(size=SQUARE, max_patches=6),
        tokenizer,
        tf.InternVLVideoProcessor(),
        image_seq_length=4,
        chat_template=chatml("<IMG_CONTEXT>\n"),
    )
    config = tf.InternVLConfig(
        vision_config=dict(VISION),
        text_config=text_config(tokenizer, model_type="qwen2"),
        image_token_id=processor.image_token_id,
    )
    return processor, model_of(tf.InternVLForConditionalGeneration, config)


def _gemma3() -> tuple[Any, Any]:
    marks = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    turns = ("<end_of_turn>", "<start_of_turn>")
    tokenizer = tokenizer_with(
        *turns, *marks.values(), extra_special_tokens=marks, add_bos_token=True
    )
    processor = tf.Gemma3Processor(
        tf.Gemma3ImageProcessor(size=SQUARE), tokenizer, GEMMA_TEMPLATE, image_seq_length=4
    )
    layers = ["sliding_attention", "full_attention"]
    config = tf.Gemma3Config(
        vision_config={**VISION, "vision_use_head": False},
        text_config=text_config(
            tokenizer, layer_types=layers, sliding_window=12, query_pre_attn_scalar=16
        ),
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    return processor, model_of(tf.Gemma3ForConditionalGeneration, config)


_BUILDERS: dict[str, Callable[[], tuple[Any, Any]]] = {
    "text": _text,
    "idefics3": partial(_idefics, "Idefics3"),
    "idefics3-untiled": partial(_idefics, "Idefics3", tiled=False),
    "smolvlm2": partial(_idefics, "SmolVLM"),
    "qwen2-vl": partial(qwen, "Qwen2VL", embed_dim=32),
    "qwen2.5-vl": partial(
        qwen, "Qwen2_5_VL", window_size=16, fullatt_block_indexes=[1], **QWEN_HEAD
    ),
    "qwen3-vl": partial(
        qwen, "Qwen3VL", num_position_embeddings=16, deepstack_visual_indexes=[0], **QWEN_HEAD
    ),
    "llava": partial(_llava, "Llava", lambda: tf.CLIPImageProcessor(**_CROPPED)),
    "llava-next": partial(
        _llava,
        "LlavaNext",
        lambda: tf.LlavaNextImageProcessor(image_grid_pinpoints=_PINPOINTS, **_CROPPED),
        image_grid_pinpoints=_PINPOINTS,
    ),
    "llava-onevision": _onevision,
    "internvl": _internvl,
    "gemma3": _gemma3,
    "general": partial(recent.pixtral, resample=0),  # a filter that no family follows
    "qwen3.5": partial(recent.qwen3_5, "Qwen3_5"),
    "qwen3.5-moe": partial(recent.qwen3_5, "Qwen3_5Moe", **recent.EXPERTS),
    "qwen4": partial(recent.qwen3_5, "Qwen4", **recent.INDEXER),
    "gemma4": partial(recent.gemma4, num_kv_shared_layers=2),
    "gemma4-two-way": partial(
        recent.gemma4, use_bidirectional_attention="vision", num_kv_shared_layers=2
    ),
    "gemma4-unified": partial(recent.gemma4, "Gemma4Unified"),
    "gemma3n": recent.gemma3n,
    "pixtral": recent.pixtral,
    "mistral3": partial(recent.pixtral, "Mistral3", merge=2),
    "glm4v": partial(recent.glm4v, "Glm4v"),
    "glm4.6v": partial(recent.glm4v, "Glm46V"),
    "lfm2-vl": recent.lfm2_vl,
    "paddleocr-vl": recent.paddleocr,
    "paligemma": recent.paligemma,
}
# These came after the oldest transformers that is tested.
_NEWER = {"qwen4": "Qwen4Config", "gemma4-unified": "Gemma4UnifiedConfig"}
_NEWER["gemma4-unified-audio"] = _NEWER["gemma4-unified"]
FAMILIES = tuple(
    name
    for name in _BUILDERS
    if hasattr(tf, _NEWER.get(name, "AutoConfig")) and name not in types_that_leak_here()
)
VISION_FAMILIES = FAMILIES[1:]
TWO_WAY = {"gemma3", "gemma4-two-way", "gemma4-unified", "paligemma"} & set(FAMILIES)
RECURRENT = {"qwen3.5", "qwen3.5-moe", "qwen4", "lfm2-vl"} & set(FAMILIES)
AUDIO_FAMILIES = tuple(
    name
    for name in tiny_audio.BUILDERS
    if hasattr(tf, _NEWER.get(name, "AutoConfig"))
    and not (name == "qwen3-omni" and qwen3_omni_mixes_clips())  # which is refused
)
_BUILDERS |= {"mllama": recent.mllama, **tiny_audio.BUILDERS}
BY_TYPE = {re.sub(r"[.-]", "_", name): name for name in (*FAMILIES, "mllama", "paligemma")} | {
    "smolvlm": "smolvlm2",
    "glm46v": "glm4.6v",
    "gemma4": "gemma4-two-way",
}


def build(family_name: str, *, stock: bool = False) -> tuple[Any, Any]:
    """A processor (for "text", a tokenizer) and a model in eval mode. "general" warns when used.

    Unless `stock`, recurrent layers start afresh at each sample, and audio encoders don't hear
    their padding. Attention has the dense mask.
    """
    processor, model = load(folder(family_name))
    if family_name in (*RECURRENT, "gemma3n-audio", "qwen3-omni") and not stock:
        add_hooks(model, find_decoder(model))
    return processor, model.train().eval()


def folder(family_name: str) -> Path:
    """Where this process has saved the family's processor and model. Change nothing in it."""
    return Path(_saved(family_name).name)


@cache
def _saved(family_name: str) -> TemporaryDirectory:
    processor, model = _BUILDERS[family_name]()
    saved = TemporaryDirectory(prefix="tiny-")
    # In a job of several ranks, transformers would save on the first alone.
    alone = patch("torch.distributed.is_initialized", return_value=False)
    with alone, redirect_stderr(io.StringIO()):  # which hides the progress bars
        processor.save_pretrained(saved.name)
        model.save_pretrained(saved.name)
    return saved


def load(path: Path | str) -> tuple[Any, Any]:
    with redirect_stderr(io.StringIO()):
        model = auto_class(tf.AutoConfig.from_pretrained(path)).from_pretrained(path)
    return tf.AutoProcessor.from_pretrained(path), model


def enable_checkpointing(model):
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)()


def ignores_loss_arguments(model):
    """Whether it gives its loss neither num_items_in_batch nor shift_labels."""
    if model.config.model_type == "qwen2_audio":
        return True
    types = ("gemma3", "glm46v", "glm4v", "qwen3_5", "qwen3_5_moe", "qwen3_vl")
    types += ("qwen2_5_omni_thinker",)
    return transformers_is_before(5, 17) and model.config.model_type in types
