"""Real processors and weights."""

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from support import chats
from support.chats import ask, image

from vlmpack.models import CollateOptions, EncodeOptions, FixedImageProcessor, family_for


def download(name):
    try:
        patterns = ["*.json", "*.txt", "*.jinja", "model.safetensors"]
        return snapshot_download(f"HuggingFaceTB/{name}", allow_patterns=patterns)
    except OSError as error:
        pytest.skip(f"the hub refused {name}: {error}")


@pytest.fixture(scope="module")
def smolvlm():
    return download("SmolVLM-256M-Instruct")


@pytest.fixture(scope="module")
def smollm():
    return download("SmolLM2-135M-Instruct")


def test_smolvlm_ids_and_sizes_equal_its_processors(smolvlm):
    family, processor = family_for(smolvlm), transformers.AutoProcessor.from_pretrained(smolvlm)
    sizes = [(516, 383), (513, 2049), (54, 3000), (1025, 1024)]
    for sample in [*chats.conversations(), *(ask(image(*size), "What?") for size in sizes)]:
        encoded, expected = chats.encode(family, sample), chats.processed(processor, sample)
        assert encoded.ids.repeat(encoded.repeats).tolist() == expected["input_ids"][0].tolist()
        assert encoded.images == (expected["pixel_values"].shape[1] if sample.images else 0)
        answers = [f" {t.text}<end_of_utterance>" for t in sample.turns if t.role == "assistant"]
        assert chats.trained_texts(family, encoded) == answers


def test_the_fixed_recipe_trains_on_smollm2s_answers(smollm):
    family = family_for(FixedImageProcessor(smollm))
    encoded = chats.encode(family, chats.conversations()[0])
    assert chats.trained_texts(family, encoded) == ["A red square.<|im_end|>"]
    assert encoded.image_tokens == 64


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["smolvlm", "smollm"])
def test_packed_logits_equal_those_alone_on_real_weights(request, name, attention):
    folder, images = request.getfixturevalue(name), name == "smolvlm"
    auto = transformers.AutoModelForImageTextToText if images else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation=attention)
    # One tile of a quarter of the usual area keeps the vision tower quick on a CPU.
    small = {
        "do_image_splitting": False,
        "max_image_size": {"longest_edge": 256},
        "image_seq_len": 16,
    }
    family = family_for(folder, EncodeOptions(processor_kwargs=small if images else None))
    processor = family.processor if images else family.tokenizer
    samples = chats.conversations(images=images)[1::-1]
    batch = chats.collate(
        family, [chats.items(family, samples)], options=CollateOptions(pixels="exact")
    )
    with torch.no_grad():
        alone = [model(**chats.processed(processor, sample)).logits for sample in samples]
        assert (model(**batch).logits - torch.cat(alone, dim=1)).abs().max() < 1e-3
