"""The models that the training benchmarks run, each with its processor."""

import re

import torch
import transformers
from workload import QWEN_TEMPLATE, SMOLVLM, qwen, samples_of, smolvlm

from vlmpack.models.tiny import seeded_model, tiny_tokenizer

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


def tokenizer_of(paths, size):
    """One that has learnt these files' words. It needs no download, and suits a small model."""
    turns = (turn for path in paths for sample in samples_of(path) for turn in sample.turns)
    texts = [part for turn in turns for part in (turn.role, *turn.parts) if isinstance(part, str)]
    plain = tiny_tokenizer([], ["<|im_end|>", "<|im_start|>"])
    return plain.train_new_from_iterator(texts, size, show_progress=False)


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


# Width, layers, query heads, key heads, head size, MLP width and vocabulary; then the vision
# tower's width, layers and MLP width.
QWEN3_SHAPES = {
    "Qwen3-VL-2B": ((2048, 28, 16, 8, 128, 6144, 151936), (1024, 24, 4096)),
    "Qwen3-VL-8B": ((4096, 36, 32, 8, 128, 12288, 151936), (1152, 27, 4304)),
    "Qwen3.5-2B": ((2048, 24, 8, 2, 256, 6144, 248320), (1024, 24, 4096)),
}


def qwen3_shaped(name, tokenizer, shrink, device):
    """A processor, and a random model that is `shrink` times narrower and shallower."""
    (width, layers, heads, key_heads, head_size, inner, words), tower = QWEN3_SHAPES[name]
    tokens = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    tokenizer.add_tokens(tokens, special_tokens=True)
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=16),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(),
        chat_template=QWEN_TEMPLATE,
    )
    depth = max(tower[1] // shrink, 2)
    vision = {"hidden_size": tower[0] // shrink, "depth": depth, "num_heads": max(16 // shrink, 1)}
    vision |= {"intermediate_size": tower[2] // shrink, "out_hidden_size": width // shrink}
    text = {
        "hidden_size": width // shrink,
        "intermediate_size": inner // shrink,
        "num_hidden_layers": max(layers // shrink, 4),
        "num_attention_heads": max(heads // shrink, 1),
        "num_key_value_heads": max(key_heads // shrink, 1),
        "head_dim": head_size,
        "vocab_size": max(words // shrink**2, len(tokenizer)),
        "eos_token_id": tokenizer.eos_token_id,
    }
    if name.startswith("Qwen3.5"):
        kind, linear = transformers.Qwen3_5Config, max(16 // shrink, 1)
        text |= {"linear_num_key_heads": linear, "linear_num_value_heads": linear}
    else:
        kind = transformers.Qwen3VLConfig
        vision["deepstack_visual_indexes"] = sorted({depth * part // 4 for part in (1, 2, 3)})
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(tokens), strict=True))
    config = kind(text_config=text, vision_config=vision, tie_word_embeddings="2B" in name, **ids)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    with torch.random.fork_rng(), torch.device(device):
        torch.manual_seed(0)
        return processor, transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)


def gemma4_shaped(tokenizer, shrink):
    """Gemma 4 E2B with all its text layers, each `shrink` times narrower, and its processor."""
    kinds = ("boi", "eoi", "image", "boa", "eoa", "audio")
    marks = {f"{kind}_token": f"<|{kind}|>" for kind in kinds}
    tokenizer.add_special_tokens({"extra_special_tokens": list(marks.values())})
    tokenizer._set_model_specific_special_tokens(marks)
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
        chat_template=re.sub(r"<\|vision_start.*vision_end\|>", "<|image|>", QWEN_TEMPLATE),
    )
    words = max(262144 // shrink, len(tokenizer))
    widths = {"hidden_size": 1536, "intermediate_size": 6144, "hidden_size_per_layer_input": 256}
    widths |= {"head_dim": 256, "global_head_dim": 512}
    text = {name: width // shrink for name, width in widths.items()} | {
        "num_hidden_layers": 35,
        "num_kv_shared_layers": 20,
        "num_key_value_heads": 1,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "use_double_wide_mlp": True,
        "vocab_size": words,
        "vocab_size_per_layer_input": len(tokenizer),
    }
    vision = {"hidden_size": 768 // shrink, "intermediate_size": 3072 // shrink}
    vision |= {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 256 // shrink}
    # Its attention shrinks less than the rest, so fewer layers keep the tower's share of the work.
    vision["num_hidden_layers"] = round(16 * 3.4 / (2.4 + shrink))
    config = transformers.Gemma4Config(
        text_config=text,
        vision_config=vision,
        image_token_id=processor.image_token_id,
        video_token_id=processor.video_token_id,
        audio_token_id=tokenizer.audio_token_id,
    )
    return processor, transformers.Gemma4ForConditionalGeneration(config)
