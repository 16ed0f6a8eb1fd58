"""Tiny random models of every family, from the real transformers classes, with no download.

`build(name)` gives a fresh processor and model. The weights are large enough for a leak between
samples to move the logits by far more than rounding does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import transformers as tf

from vlmpack.models import tiny

WORDS = ["What is in the picture? A red square and a blue circle.\n\nIt is green. Be brief."] * 2

_PARTS = (
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ IMAGE if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}"
)


def chatml(image: str = "") -> str:
    return (
        "{% for message in messages %}"
        "{% if loop.first and message.role != 'system' %}"
        "{{ '<|im_start|>system\\nBe helpful.<|im_end|>\\n' }}{% endif %}"
        "{{ '<|im_start|>' + message.role + '\\n' }}"
        + _PARTS.replace("IMAGE", repr(image))
        + "{{ '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )


# As Gemma's: texts are trimmed, the system turn joins the first user turn, and roles alternate.
GEMMA_TEMPLATE = (
    "{{ bos_token }}{% set system = messages[0].role == 'system' %}"
    "{% for message in messages[system | int:] %}"
    "{% if (message.role == 'user') != (loop.index0 is even) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
    "{{ '<start_of_turn>' + ('user' if message.role == 'user' else 'model') + '\\n' }}"
    "{% if loop.first and system %}{{ messages[0].content[0].text + '\\n\\n' }}{% endif %}"
    "{% for part in message.content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text | trim }}{% endfor %}"
    "{{ '<end_of_turn>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)
# As LLaVA's: images come before a turn's text, and the tokenizer adds the first token.
LLAVA_TEMPLATE = (
    "{% for message in messages %}{{ message.role | upper }}: "
    "{% for part in message.content if part.type == 'image' %}{{ '<image>\\n' }}{% endfor %}"
    "{% for part in message.content if part.type == 'text' %}{{ part.text }} {% endfor %}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
CHATML_TOKENS = ("<|im_end|>", "<|im_start|>")
_LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
_VISION = {**_LAYERS, "num_hidden_layers": 2, "image_size": 32, "patch_size": 8}
_SQUARE = {"height": 32, "width": 32}
_CROPPED = {"size": {"shortest_edge": 32}, "crop_size": _SQUARE}
_PINPOINTS = [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]


def tokenizer_with(*special_tokens: str, **roles: Any) -> Any:
    return tiny.tiny_tokenizer(WORDS, special_tokens, **roles)


def text_config(tokenizer: Any, **extra: Any) -> dict[str, Any]:
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos")}
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 16}
    return {**_LAYERS, **sizes, **ids, "vocab_size": len(tokenizer), "pad_token_id": 0, **extra}


def _model(model_class: Any, config: Any) -> Any:
    return tiny.seeded_model(model_class, config, gain=1.0)


def _text() -> tuple[Any, Any]:
    tokenizer = tokenizer_with(*CHATML_TOKENS, chat_template=chatml())
    return tokenizer, _model(tf.LlamaForCausalLM, tf.LlamaConfig(**text_config(tokenizer)))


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
        vision_config=_VISION | {"patch_size": patch},
        text_config=text_config(tokenizer, model_type="llama"),
        scale_factor=16 // patch,
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    return processor, _model(getattr(tf, f"{prefix}ForConditionalGeneration"), config)


def _qwen(prefix: str, **vision: Any) -> tuple[Any, Any]:
    marks = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>")
    tokenizer = tokenizer_with(*CHATML_TOKENS, *marks)
    processor = getattr(tf, f"{prefix}Processor")(
        tf.Qwen2VLImageProcessor(patch_size=4, min_pixels=16 * 16, max_pixels=48 * 48),
        tokenizer,
        tf.Qwen3VLVideoProcessor() if prefix == "Qwen3VL" else tf.Qwen2VLVideoProcessor(),
        chat_template=chatml("".join(marks[:3])),
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    config = getattr(tf, f"{prefix}Config")(
        vision_config={"depth": 2, "hidden_size": 32, "num_heads": 2, "patch_size": 4, **vision},
        text_config=text_config(tokenizer, rope_parameters=rope),
        **dict(zip(names, tokenizer.convert_tokens_to_ids(marks), strict=True)),
    )
    return processor, _model(getattr(tf, f"{prefix}ForConditionalGeneration"), config)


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
        vision_config={**_VISION, "model_type": "clip_vision_model"},
        text_config=text_config(tokenizer, model_type="llama"),
        image_token_index=processor.image_token_id,
        **config_extra,
    )
    return processor, _model(getattr(tf, f"{prefix}ForConditionalGeneration"), config)


def _onevision() -> tuple[Any, Any]:
    tokenizer = tokenizer_with(*CHATML_TOKENS, "<image>", "<video>")
    shared = {"vision_feature_select_strategy": "full", "vision_aspect_ratio": "anyres_max_2"}
    pinpoints = [[32, 32], *_PINPOINTS]
    processor = tf.LlavaOnevisionProcessor(
        tf.LlavaOnevisionImageProcessor(size=_SQUARE, image_grid_pinpoints=pinpoints),
        tokenizer,
        tf.LlavaOnevisionVideoProcessor(),
        num_image_tokens=16,
        chat_template=chatml("<image>"),
        **shared,
    )
    config = tf.LlavaOnevisionConfig(
        vision_config={**_VISION, "model_type": "siglip_vision_model", "vision_use_head": False},
        text_config=text_config(tokenizer, model_type="qwen2"),
        image_token_index=processor.image_token_id,
        video_token_index=processor.video_token_id,
        image_grid_pinpoints=pinpoints,
        **shared,
    )
    return processor, _model(tf.LlavaOnevisionForConditionalGeneration, config)


def _internvl() -> tuple[Any, Any]:
    marks = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
        "video_token": "<video>",
    }
    tokenizer = tokenizer_with(*CHATML_TOKENS, *marks.values(), extra_special_tokens=marks)
    processor = tf.InternVLProcessor(
        tf.GotOcr2ImageProcessor(size=_SQUARE, max_patches=6),
        tokenizer,
        tf.InternVLVideoProcessor(),
        image_seq_length=4,
        chat_template=chatml("<IMG_CONTEXT>\n"),
    )
    config = tf.InternVLConfig(
        vision_config=dict(_VISION),
        text_config=text_config(tokenizer, model_type="qwen2"),
        image_token_id=processor.image_token_id,
    )
    return processor, _model(tf.InternVLForConditionalGeneration, config)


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
        tf.Gemma3ImageProcessor(size=_SQUARE), tokenizer, GEMMA_TEMPLATE, image_seq_length=4
    )
    layers = ["sliding_attention", "full_attention"]
    config = tf.Gemma3Config(
        vision_config={**_VISION, "vision_use_head": False},
        text_config=text_config(
            tokenizer, layer_types=layers, sliding_window=12, query_pre_attn_scalar=16
        ),
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    return processor, _model(tf.Gemma3ForConditionalGeneration, config)


def _pixtral() -> tuple[Any, Any]:
    """A processor with no family of its own, for the general adapter."""
    tokenizer = tokenizer_with(*CHATML_TOKENS, "[IMG]", "[IMG_BREAK]", "[IMG_END]")
    processor = tf.PixtralProcessor(
        tf.PixtralImageProcessor(size={"longest_edge": 32}, patch_size={"height": 8, "width": 8}),
        tokenizer,
        patch_size=8,
        chat_template=chatml("[IMG]"),
    )
    config = tf.LlavaConfig(
        vision_config={**_VISION, "model_type": "pixtral"},
        text_config=text_config(tokenizer, model_type="mistral"),
        image_token_index=processor.image_token_id,
        vision_feature_select_strategy="full",
    )
    return processor, _model(tf.LlavaForConditionalGeneration, config)


_QWEN_HEAD = {"intermediate_size": 48, "out_hidden_size": 32}
_BUILDERS: dict[str, Callable[[], tuple[Any, Any]]] = {
    "text": _text,
    "idefics3": partial(_idefics, "Idefics3"),
    "idefics3-untiled": partial(_idefics, "Idefics3", tiled=False),
    "smolvlm2": partial(_idefics, "SmolVLM"),
    "qwen2-vl": partial(_qwen, "Qwen2VL", embed_dim=32),
    "qwen2.5-vl": partial(
        _qwen, "Qwen2_5_VL", window_size=16, fullatt_block_indexes=[1], **_QWEN_HEAD
    ),
    "qwen3-vl": partial(
        _qwen, "Qwen3VL", num_position_embeddings=16, deepstack_visual_indexes=[0], **_QWEN_HEAD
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
    "general": _pixtral,
}
FAMILIES = tuple(_BUILDERS)
VISION_FAMILIES = FAMILIES[1:]


def build(family_name: str) -> tuple[Any, Any]:
    """A processor (for "text", a tokenizer) and a model in eval mode. "general" warns when used."""
    processor, model = _BUILDERS[family_name]()
    return processor, model.eval()
