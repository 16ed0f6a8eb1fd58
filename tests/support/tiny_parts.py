"""The templates, tokenizers and sizes that the tiny models share."""

from typing import Any

import transformers as tf

from vlmpack.models import tiny

WORDS = ["What is in the picture? A red square and a blue circle.\n\nIt is green. Be brief."] * 2

_PARTS = (
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ IMAGE if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}"
)


def chatml(image: str = "", **others: str) -> str:
    """`others` give what it writes for further kinds of media."""
    marks = "".join(f"{text!r} if part.type == {kind!r} else " for kind, text in others.items())
    return (
        "{% for message in messages %}"
        "{% if loop.first and message.role != 'system' %}"
        "{{ '<|im_start|>system\\nBe helpful.<|im_end|>\\n' }}{% endif %}"
        "{{ '<|im_start|>' + message.role + '\\n' }}"
        + _PARTS.replace("IMAGE", marks + repr(image))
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
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
VISION = {**LAYERS, "num_hidden_layers": 2, "image_size": 32, "patch_size": 8}
QWEN_HEAD = {"intermediate_size": 48, "out_hidden_size": 32}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
SQUARE = {"height": 32, "width": 32}


def tokenizer_with(*special_tokens: str, **roles: Any) -> Any:
    return tiny.tiny_tokenizer(WORDS, special_tokens, **roles)


def text_config(tokenizer: Any, **extra: Any) -> dict[str, Any]:
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos")}
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 16}
    return {**LAYERS, **sizes, **ids, "vocab_size": len(tokenizer), "pad_token_id": 0, **extra}


def model_of(model_class: Any, config: Any) -> Any:
    return tiny.seeded_model(model_class, config, gain=1.0)


def qwen(
    prefix: str, processor: Any = None, text: Any = None, retype: Any = None, **vision: Any
) -> tuple[Any, Any]:
    marks = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>")
    tokenizer = tokenizer_with(*CHATML_TOKENS, *marks)
    tokenizer = retype(tokenizer) if retype else tokenizer
    kind = processor or prefix
    processor = getattr(tf, f"{kind}Processor")(
        tf.Qwen2VLImageProcessor(patch_size=4, min_pixels=16 * 16, max_pixels=48 * 48),
        tokenizer,
        tf.Qwen3VLVideoProcessor() if kind == "Qwen3VL" else tf.Qwen2VLVideoProcessor(),
        chat_template=chatml("".join(marks[:3])),
    )
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    config = getattr(tf, f"{prefix}Config")(
        vision_config={"depth": 2, "hidden_size": 32, "num_heads": 2, "patch_size": 4, **vision},
        text_config=text_config(tokenizer, **{"rope_parameters": dict(ROPE)} | (text or {})),
        **dict(zip(names, tokenizer.convert_tokens_to_ids(marks), strict=True)),
    )
    return processor, model_of(getattr(tf, f"{prefix}ForConditionalGeneration"), config)
