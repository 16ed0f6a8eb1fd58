"""Builders for `tiny`: the models that take audio. Whisper's window is a few seconds here."""

from functools import partial

import transformers as tf
from support import tiny_recent as recent
from support.tiny_parts import (
    CHATML_TOKENS,
    QWEN_HEAD,
    ROPE,
    WORDS,
    chatml,
    model_of,
    text_config,
    tokenizer_with,
)

from vlmpack.models.tiny import tiny_tokenizer

WINDOW = 4  # seconds
_WHISPER = {
    "num_mel_bins": 16,
    "d_model": 16,
    "encoder_layers": 1,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 64,
    "max_source_positions": 50 * WINDOW,
}
_OMNI_MARKS = {
    "image_token": "<|IMAGE|>",
    "audio_token": "<|AUDIO|>",
    "video_token": "<|VIDEO|>",
    "vision_bos_token": "<|vision_bos|>",
    "vision_eos_token": "<|vision_eos|>",
    "audio_bos_token": "<|audio_bos|>",
    "audio_eos_token": "<|audio_eos|>",
}
_CLIP = "<|audio_bos|><|AUDIO|><|audio_eos|>"
# In tekken.json's order, as the processor knows [AUDIO] by its number.
VOXTRAL_TOKENS = {2: "</s>", 3: "[INST]", 4: "[/INST]", 17: "[SYSTEM_PROMPT]"}
VOXTRAL_TOKENS |= {18: "[/SYSTEM_PROMPT]", 24: "[AUDIO]", 25: "[BEGIN_AUDIO]"}


def _extractor():
    return tf.WhisperFeatureExtractor(feature_size=16, chunk_length=WINDOW)


def gemma3n():
    processor, model = recent.gemma3n(audio_tokens=25)
    # With scales of both signs, some of what it makes of padding gets past the ReLU.
    model.model.audio_tower.subsample_conv_projection.conv_0.norm.weight.data[::2] = -1
    return processor, model


def qwen2_audio():
    marks = [_OMNI_MARKS[f"audio{part}_token"] for part in ("", "_bos", "_eos")]
    tokenizer = tokenizer_with(*CHATML_TOKENS, *marks)
    processor = tf.Qwen2AudioProcessor(_extractor(), tokenizer)  # with its own chat template
    config = tf.Qwen2AudioConfig(
        audio_config=dict(_WHISPER),
        text_config=text_config(tokenizer, model_type="qwen2"),
        audio_token_index=processor.audio_token_id,
    )
    return processor, model_of(tf.Qwen2AudioForConditionalGeneration, config)


def voxtral():
    marks = [VOXTRAL_TOKENS.get(at, f"<SPECIAL_{at}>") for at in range(2, 26)]
    tokenizer = tiny_tokenizer(WORDS, marks)
    encoder = {"num_mel_bins": 16, "hidden_size": 16, "intermediate_size": 64}
    encoder |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = tf.VoxtralConfig(
        audio_config=encoder | {"max_source_positions": 50 * WINDOW},
        text_config=text_config(tokenizer, model_type="llama"),
        audio_token_id=24,
    )
    model = model_of(tf.VoxtralForConditionalGeneration, config)
    return tf.VoxtralProcessor(_extractor(), tokenizer), model


def omni(prefix, audio, vision, text, **config):
    tokenizer = tokenizer_with(
        *CHATML_TOKENS, *_OMNI_MARKS.values(), extra_special_tokens=_OMNI_MARKS
    )
    # The processor sets its own limits for video, of at least 100,000 pixels a frame.
    patches = {"patch_size": 32, "min_pixels": 64 * 64, "max_pixels": 192 * 192}
    others = {"audio": _CLIP, "video": "<|vision_bos|><|VIDEO|><|vision_eos|>"}
    processor = getattr(tf, f"{prefix}Processor")(
        tf.Qwen2VLImageProcessor(**patches),
        tf.Qwen2VLVideoProcessor(patch_size=32),
        _extractor(),
        tokenizer,
        chatml("<|vision_bos|><|IMAGE|><|vision_eos|>", **others),
    )
    names = {f"{kind}_token_id": f"{kind}_token" for kind in ("image", "video", "audio")}
    names |= {f"{kind}_start_token_id": f"{kind}_bos_token" for kind in ("vision", "audio")}
    tower = {"depth": 1, "hidden_size": 16, "num_heads": 2, "patch_size": 32, **QWEN_HEAD}
    config = getattr(tf, f"{prefix}ThinkerConfig")(
        audio_config=_WHISPER | {"output_dim": 32} | audio,
        vision_config=tower | vision,
        text_config=text_config(tokenizer, rope_parameters=dict(ROPE), **text),
        **{name: tokenizer.convert_tokens_to_ids(_OMNI_MARKS[of]) for name, of in names.items()},
        **config,
    )
    return processor, model_of(getattr(tf, f"{prefix}ThinkerForConditionalGeneration"), config)


_CONFORMER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_CONFORMER |= {"subsampling_conv_channels": [128, 8], "output_proj_dims": 16}
BUILDERS = {
    "gemma4-audio": partial(recent.gemma4, audio=_CONFORMER, num_kv_shared_layers=2),
    "gemma4-unified-audio": partial(recent.gemma4, "Gemma4Unified", audio={"rms_norm_eps": 1e-6}),
    "gemma3n-audio": gemma3n,
    "qwen2-audio": qwen2_audio,
    "voxtral": voxtral,
    "qwen2.5-omni": partial(
        omni, "Qwen2_5Omni", {}, {"window_size": 128, "fullatt_block_indexes": [0]}, {}
    ),
    "qwen3-omni": partial(
        omni,
        "Qwen3OmniMoe",
        {"downsample_hidden_size": 4, "n_window": 50, "n_window_infer": 200, "conv_chunksize": 3},
        {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        position_id_per_seconds=13,
    ),
}
