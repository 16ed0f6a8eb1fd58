"""Builders for `tiny`: the families with recurrent layers, patch lists or two-way attention."""

import json

import transformers as tf
from support.tiny_parts import (
    CHATML_TOKENS,
    GEMMA_TEMPLATE,
    LAYERS,
    QWEN_HEAD,
    ROPE,
    SQUARE,
    VISION,
    chatml,
    model_of,
    qwen,
    text_config,
    tokenizer_with,
)

DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
INDEXER = {"indexer_n_heads": 4, "indexer_head_dim": 16, "indexer_budget": 16, "hc_lowrank": 8}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 12}
# As GLM's: a turn ends with the token that opens the next.
GLM_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>\n{% for part in message.content %}"
    "{{ '<|begin_of_image|><|image|><|end_of_image|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def qwen3_5(prefix, **text):
    rope = ROPE | {"partial_rotary_factor": 1.0}
    text = DELTA_RULE | {"rope_parameters": rope} | text
    vision = {"num_position_embeddings": 16, **QWEN_HEAD}
    return qwen(prefix, processor="Qwen3VL", text=text, retype=_as_qwen3_5, **vision)


def _as_qwen3_5(tokenizer):
    """The tokenizer's class is what tells these models' processor from Qwen3-VL's."""
    learnt = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    return tf.Qwen3_5Tokenizer(
        vocab=learnt["vocab"],
        merges=list(map(tuple, learnt["merges"])),
        unk_token=None,
        extra_special_tokens=[token.content for token in tokenizer.added_tokens_decoder.values()],
        **tokenizer.special_tokens_map,
    )


def _gemma_tokenizer(**marks):
    turns = ("<end_of_turn>", "<start_of_turn>")
    tokenizer = tokenizer_with(*turns, add_bos_token=True)
    tokenizer.add_special_tokens({"extra_special_tokens": list(marks.values())})  # the last ids
    tokenizer._set_model_specific_special_tokens(marks)
    return tokenizer


_GEMMA_MARKS = {
    "boi_token": "<start_of_image>",
    "boa_token": "<start_of_audio>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
    "eoa_token": "<end_of_audio>",
    "audio_token": "<audio_soft_token>",
}
_GEMMA_TEMPLATE = GEMMA_TEMPLATE.replace("<start_of_image>", "<image_soft_token>")
_WITH_AUDIO = _GEMMA_TEMPLATE.replace(
    "else part.text", "else '<audio_soft_token>' if part.type == 'audio' else part.text"
)


def gemma4(kind="Gemma4", audio=None, **text):
    tokenizer = _gemma_tokenizer(**_GEMMA_MARKS)
    patches = {"patch_size": 2, "pooling_kernel_size": 2}
    processor = getattr(tf, f"{kind}Processor")(
        getattr(tf, f"{kind}AudioFeatureExtractor")(),
        getattr(tf, f"{kind}ImageProcessor")(**patches, max_soft_tokens=70),
        tokenizer,
        getattr(tf, f"{kind}VideoProcessor")(),
        chat_template=_WITH_AUDIO if audio else _GEMMA_TEMPLATE,
    )
    text |= {"num_hidden_layers": 4, "global_head_dim": 16}
    if kind == "Gemma4":
        text |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(tokenizer)}
        heads = {"num_key_value_heads": 2, "head_dim": 16, "num_hidden_layers": 1}
        vision = LAYERS | heads | {"position_embedding_size": 256}
    else:
        vision = {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 256}
    config = getattr(tf, f"{kind}Config")(
        vision_config=vision | patches,
        audio_config=audio,
        text_config=text_config(tokenizer, **_SLIDING | text),
        image_token_id=tokenizer.image_token_id,
        video_token_id=processor.video_token_id,
        audio_token_id=tokenizer.audio_token_id,
    )
    model = model_of(getattr(tf, f"{kind}ForConditionalGeneration"), config)
    for name, weight in model.named_parameters():
        if name.endswith("q_norm.weight"):  # its attention has no scale of its own
            weight.data /= 4
    return processor, model


def gemma3n(audio_tokens=None):
    tokenizer = _gemma_tokenizer(**_GEMMA_MARKS)
    processor = tf.Gemma3nProcessor(
        tf.Gemma3nAudioFeatureExtractor(),
        tf.SiglipImageProcessor(size={"height": 64, "width": 64}),
        tokenizer,
        _WITH_AUDIO if audio_tokens else _GEMMA_TEMPLATE,
        image_seq_length=4,
        audio_seq_length=audio_tokens or 188,
    )
    text = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": tokenizer.eoi_token_id,
        "hidden_size_per_layer_input": 8,
        "laurel_rank": 4,
        "altup_num_inputs": 2,
        "activation_sparsity_pattern": [0.0] * 4,
    }
    audio = {"hidden_size": 8, "conf_num_attention_heads": 2, "conf_num_hidden_layers": 1}
    audio |= {"sscp_conv_channel_size": [4, 2]} if audio_tokens else {}
    config = tf.Gemma3nConfig(
        text_config=text_config(tokenizer, **_SLIDING | text),
        # timm's smallest network that keeps no statistics of a batch, as MobileNet-V5 keeps none
        vision_config={"architecture": "test_efficientnet_ln", "hidden_size": 256}
        | {"vocab_offset": tokenizer.eoi_token_id, "vocab_size": 2},
        audio_config=audio | {"vocab_offset": tokenizer.eoa_token_id, "vocab_size": 2},
        vision_soft_tokens_per_image=4,
        audio_soft_tokens_per_image=processor.audio_seq_length,
        image_token_id=tokenizer.image_token_id,
        audio_token_id=tokenizer.audio_token_id,
    )
    return processor, model_of(tf.Gemma3nForConditionalGeneration, config)


def paligemma():
    tokenizer = tokenizer_with("<eos>", "<image>")
    images = tf.SiglipImageProcessor(size=SQUARE)
    images.image_seq_length = 16
    processor = tf.PaliGemmaProcessor(images, tokenizer)
    layers = {"layer_types": _SLIDING["layer_types"][:2], "sliding_window": 48}
    config = tf.PaliGemmaConfig(
        vision_config={**VISION, "model_type": "siglip_vision_model", "vision_use_head": False},
        text_config=text_config(tokenizer, model_type="gemma2", **layers),
        image_token_index=processor.image_token_id,
        projection_dim=32,
    )
    return processor, model_of(tf.PaliGemmaForConditionalGeneration, config)


def pixtral(model="Llava", *, merge=1, **images):
    tokenizer = tokenizer_with(*CHATML_TOKENS, "[IMG]", "[IMG_BREAK]", "[IMG_END]")
    size = {"size": {"longest_edge": 32 * merge}, "patch_size": {"height": 8, "width": 8}}
    processor = tf.PixtralProcessor(
        tf.PixtralImageProcessor(**size, **images),
        tokenizer,
        patch_size=8,
        spatial_merge_size=merge,
        chat_template=chatml("[IMG]"),
    )
    config = getattr(tf, f"{model}Config")(
        vision_config={**VISION, "model_type": "pixtral", "image_size": 32 * merge},
        text_config=text_config(tokenizer, model_type="mistral"),
        image_token_index=processor.image_token_id,
        vision_feature_select_strategy="full",
    )
    return processor, model_of(getattr(tf, f"{model}ForConditionalGeneration"), config)


def glm4v(prefix):
    edges = [f"<|{edge}_of_{kind}|>" for kind in ("image", "video") for edge in ("begin", "end")]
    roles = ("<|endoftext|>", "<|user|>", "<|assistant|>", "<|system|>")
    tokenizer = tokenizer_with(*roles, "<|image|>", "<|video|>", *edges)
    area = {"shortest_edge": 2 * 16 * 16, "longest_edge": 2 * 48 * 48}
    processor = getattr(tf, f"{prefix}Processor")(
        getattr(tf, f"{prefix}ImageProcessor")(patch_size=4, size=area),
        tokenizer,
        getattr(tf, f"{prefix}VideoProcessor")(),
        chat_template=GLM_TEMPLATE,
    )
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "patch_size": 4, "image_size": 16}
    config = getattr(tf, f"{prefix}Config")(
        vision_config=vision | QWEN_HEAD,
        text_config=text_config(tokenizer, rope_parameters=dict(ROPE)),
        image_token_id=processor.image_token_id,
        video_token_id=processor.video_token_id,
    )
    return processor, model_of(getattr(tf, f"{prefix}ForConditionalGeneration"), config)


def paddleocr():
    marks = ("<|IMAGE_START|>", "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_END|>")
    named = {"image_token": marks[1]}
    tokenizer = tokenizer_with(*CHATML_TOKENS, *marks, extra_special_tokens=named)
    processor = tf.PaddleOCRVLProcessor(
        tf.PaddleOCRVLImageProcessor(patch_size=4, min_pixels=16 * 16, max_pixels=48 * 48),
        tokenizer,
        chat_template=chatml("".join(marks)),
    )
    config = tf.PaddleOCRVLConfig(
        vision_config=VISION | {"patch_size": 4},
        text_config=text_config(tokenizer, rope_parameters=dict(ROPE)),
        image_token_id=processor.image_token_id,
    )
    return processor, model_of(tf.PaddleOCRVLForConditionalGeneration, config)


def lfm2_vl():
    cells = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 5) for column in range(1, 5)]
    marks = ("<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>")
    tokenizer = tokenizer_with(*CHATML_TOKENS, *marks, *cells)
    limits = {"min_image_tokens": 4, "max_image_tokens": 16, "max_tiles": 4}
    processor = tf.Lfm2VlProcessor(
        tf.Lfm2VlImageProcessor(encoder_patch_size=4, tile_size=16, **limits),
        tokenizer,
        chat_template="{{ bos_token }}" + chatml("<image>"),
    )
    vision = {"num_hidden_layers": 1, "patch_size": 4, "num_patches": 16, "vision_use_head": False}
    layers = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    config = tf.Lfm2VlConfig(
        vision_config={**LAYERS, **vision, "model_type": "siglip2_vision_model"},
        text_config=text_config(tokenizer, model_type="lfm2", **layers),
        image_token_id=processor.image_token_id,
        projector_hidden_size=32,
    )
    return processor, model_of(tf.Lfm2VlForConditionalGeneration, config)


def mllama():
    """Llama 3.2 Vision, which cannot be packed."""
    tokenizer = tokenizer_with(*CHATML_TOKENS, "<|image|>", "<|python_tag|>")
    images = tf.MllamaImageProcessor(size={"height": 16, "width": 16})
    processor = tf.MllamaProcessor(images, tokenizer, "{{ bos_token }}" + chatml("<|image|>"))
    layers = {"num_hidden_layers": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vision_output_dim": 32}
    config = tf.MllamaConfig(
        vision_config=layers | sizes | {"attention_heads": 2, "image_size": 16, "patch_size": 8},
        text_config=text_config(tokenizer, cross_attention_layers=[1], num_hidden_layers=3),
        image_token_index=processor.image_token_id,
    )
    model = model_of(tf.MllamaForConditionalGeneration, config)
    for name, weight in model.named_parameters():
        if name.endswith("gate"):  # which start at 0, and would hide the images
            weight.data.fill_(1)
    return processor, model
