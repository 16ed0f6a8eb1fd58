"""transformers saves many models' weights under other names than they have in memory."""

from functools import partial

import pytest
import safetensors.torch
import torch
import transformers
from support import kits, tiny as families
from support.training import SAVING, weights_of

import vlmpack
from vlmpack.errors import ResumeError

TWO_STEPS = SAVING | {"max_steps": 2}


def published(model, folder):
    """A function that loads the model as users do, which decides the names that are saved."""
    model.save_pretrained(folder)
    return partial(type(model).from_pretrained, folder)


@pytest.mark.parametrize(
    ("family", "how"),
    [("qwen2.5-vl", "plain"), ("qwen2.5-vl", "shards"), ("llava", "model_init")],
)
def test_a_resumed_run_has_the_checkpoints_weights(family, how, make, tmp_path):
    processor, model = families.build(family)
    fresh = published(model, tmp_path / "base")
    given = {"train_dataset": vlmpack.load(kits.records(), processor), "processing_class": None}
    unbroken = make(arguments=TWO_STEPS, model=fresh(), **given)
    unbroken.train()
    checkpoint = tmp_path / "checkpoint-1"
    file = checkpoint / "model.safetensors"
    assert safetensors.torch.load_file(file).keys() - model.state_dict().keys()
    if how == "shards":
        type(model).from_pretrained(checkpoint).save_pretrained(checkpoint, max_shard_size="50KB")
        file.unlink(missing_ok=True)
    resumed = make(arguments=TWO_STEPS, model=fresh(), **given)
    if how == "model_init":
        resumed.model_init = lambda: fresh()
    resumed.train(resume_from_checkpoint=str(checkpoint))
    torch.testing.assert_close(weights_of(resumed.model), weights_of(unbroken.model))


def test_the_best_model_is_loaded_at_the_end(make, tmp_path):
    processor, model = families.build("qwen2.5-vl")
    data = vlmpack.load(kits.records(), processor)
    # The highest loss counts as the best, so that it is the first step's.
    best = {"load_best_model_at_end": True, "greater_is_better": True}
    arguments = TWO_STEPS | best | {"eval_strategy": "steps", "eval_steps": 1}
    given = {"train_dataset": data, "eval_dataset": data, "processing_class": None}
    trainer = make(arguments=arguments, model=published(model, tmp_path / "base")(), **given)
    trainer.train()
    first = type(model).from_pretrained(tmp_path / "checkpoint-1")
    torch.testing.assert_close(weights_of(trainer.model), weights_of(first))


def test_weights_that_are_saved_in_pieces_must_be_in_the_model_already(make, tmp_path):
    tokenizer, _ = families.build("text")
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    config = transformers.MixtralConfig(vocab_size=len(tokenizer), **sizes, **heads)
    fresh = published(transformers.MixtralForCausalLM(config), tmp_path / "base")
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "red"}]
    given = {"train_dataset": vlmpack.load([{"messages": chat}], tokenizer)}
    given["processing_class"] = None
    unbroken = make(arguments=TWO_STEPS, model=fresh(), **given)
    unbroken.train()
    checkpoint = str(tmp_path / "checkpoint-1")
    with pytest.raises(ResumeError, match=r"experts\.0.*from_pretrained"):
        make(arguments=TWO_STEPS, model=fresh(), **given).train(checkpoint)
    model = transformers.MixtralForCausalLM.from_pretrained(checkpoint)
    make(arguments=TWO_STEPS, model=model, **given).train(checkpoint)
    torch.testing.assert_close(weights_of(model), weights_of(unbroken.model))
