import peft
import pytest
import torch
from support import kits
from support.rollouts import picture, prompt
from transformers import GenerationConfig

import vlmpack


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.3},
        {"generation_config": GenerationConfig(do_sample=True, top_k=0, max_new_tokens=12)},
        {"num_beams": 2},
        {"cache_implementation": "static"},
    ],
)
def test_the_samples_are_those_of_generate_with_the_same_seed(settings, monkeypatch):
    monkeypatch.setattr("vlmpack.rollouts.generation._ROOM", 2)
    processor, model = kits.processor("llava"), kits.model("llava")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    asked = [(70, "What is in the picture?"), (33, "What?")] * 3 + [(33, "What is in the picture?")]
    prompts = [prompt(processor, [picture(width, 31), text]) for width, text in asked]
    texts = processor.tokenizer.pad(
        [{"input_ids": each.ids} for each in prompts], padding_side="left"
    )
    pixels = torch.cat([each.inputs["pixel_values"] for each in prompts])
    stops = {"eos_token_id": list(range(10, 60)), "pad_token_id": 0}
    if "generation_config" in settings:
        settings["generation_config"].update(**stops)
    else:
        settings = settings | stops | {"do_sample": True, "max_new_tokens": 12}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = model.eval().generate(**texts, pixel_values=pixels, **settings)
        torch.manual_seed(0)
        own = [each.rollout() for each in prompts]
        found = vlmpack.generate_shared(model.train(), own, processor, pixels="exact", **settings)
    assert found.tolist() == expected.tolist() and model.training
    assert len({tuple(row) for row in found.tolist()}) > 3 or "num_beams" in settings
