"""The models that the training benchmarks run, each with its processor."""

import torch
import transformers
from workload import SMOLVLM, qwen, smolvlm

from vlmpack.models.tiny import seeded_model

NAMES = ("smolvlm", "small-smolvlm", "qwen")


def build(name, *, shrink=1, tiled=False, tokenizer=None):
    if name == "qwen":
        processor = qwen(tokenizer)
        return processor, qwen_shaped(processor.tokenizer, shrink)
    model_class = transformers.Idefics3ForConditionalGeneration
    if name == "smolvlm":
        return smolvlm(tiled=tiled), model_class.from_pretrained(SMOLVLM, dtype=torch.float32)
    config = transformers.AutoConfig.from_pretrained(SMOLVLM)
    config.text_config.update({"num_hidden_layers": 4, "hidden_size": 192, "head_dim": 64})
    config.text_config.update({"intermediate_size": 512, "num_attention_heads": 3})
    config.vision_config.update({"num_hidden_layers": 1, "hidden_size": 64, "patch_size": 32})
    config.vision_config.update({"intermediate_size": 128, "num_attention_heads": 2})
    config.scale_factor = 2
    return smolvlm(tiled=tiled), seeded_model(model_class, config).float()


def qwen_shaped(tokenizer, shrink):
    """Qwen2.5-VL-3B with random weights, `shrink` times narrower and twice that shallower."""
    fewer_layers = 1 if shrink == 1 else 2 * shrink
    heads, depth = 16 // shrink, 32 // fewer_layers
    tokens = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    config = transformers.Qwen2_5_VLConfig(
        vision_config={
            "depth": depth,
            "hidden_size": 80 * heads,
            "intermediate_size": 3420 // shrink,
            "num_heads": heads,
            "out_hidden_size": 128 * heads,
            "fullatt_block_indexes": sorted({*range(7, depth, 8), depth - 1}),
        },
        text_config={
            "vocab_size": len(tokenizer),
            "hidden_size": 128 * heads,
            "intermediate_size": 11008 // shrink,
            "num_hidden_layers": 36 // fewer_layers,
            "num_attention_heads": heads,
            "num_key_value_heads": min(2, heads),
            "rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24]},
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": tokenizer.eos_token_id,
        },
        tie_word_embeddings=True,
        **dict(zip(names, tokenizer.convert_tokens_to_ids(tokens), strict=True)),
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config)
