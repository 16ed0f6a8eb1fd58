"""Every family, loaded as users load it, takes a step, an evaluation and a second step."""

from functools import cache

import peft
import pytest
import torch
import transformers
import trl
from support import kits, tiny
from support.training import both, loss_alone, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:no family covers")
TRAINED, HELD_OUT = [0, 1, 2], [3, 4]
RATE = 0.1
ARGUMENTS = {
    "num_train_epochs": 2,  # of one row each
    "eval_strategy": "epoch",
    "logging_steps": 1,
    "gradient_checkpointing": True,
    "optim": "sgd",
    "learning_rate": RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
}


def adapter():
    """On attention and on recurrent layers, with weights that change the logits at once."""
    layers = r".*\.(q_proj|v_proj|in_proj|in_proj_qkv)"
    towers = r".*(vision|visual|audio)\w*\..*"
    return peft.LoraConfig(
        r=2, lora_alpha=1, target_modules=layers, exclude_modules=towers, init_lora_weights=False
    )


def trainable(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def loaded(name, lora):
    model = tiny.load(tiny.folder(name))[1]
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return peft.get_peft_model(model, adapter()) if lora else model


@cache
def run_alone(name, lora):
    """The first weights, each step's loss and eval loss, and the last weights, with no packing."""
    model, data, losses = loaded(name, lora), kits.data(name), []
    first = {key: weight.detach().clone() for key, weight in trainable(model).items()}
    optimizer = torch.optim.SGD(trainable(model).values(), RATE)
    for _ in range(2):
        loss = loss_alone(model.train(), data, TRAINED)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            losses += [loss.item(), loss_alone(model.eval(), data, HELD_OUT).item()]
    return first, losses, trainable(model)


@both
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", tiny.FAMILIES + tiny.AUDIO_FAMILIES[-4:])
def test_losses_and_weights_are_those_of_the_samples_alone(name, lora, kind, tmp_path):
    first, losses, last = run_alone(name, lora)
    data, rows, arguments = kits.data(name), [], dict(ARGUMENTS)
    if kind == "sft" and hasattr(trl.SFTConfig, "router_aux_loss_coef"):
        arguments["router_aux_loss_coef"] = 0.0  # a loss that samples alone don't have
    if kind == "sft" and "omni" in name and not hasattr(transformers, "Qwen2_5OmniThinkerModel"):
        arguments["loss_type"] = "nll"  # TRL's chunked loss needs that inner model
    trainer = make_trainer(
        kind,
        str(tiny.folder(name)) if kind == "sft" else loaded(name, lora),
        tmp_path,
        arguments,
        train_dataset=data.select(TRAINED),
        eval_dataset=data.select(HELD_OUT),
        max_tokens=int(data.index.tokens.sum()),
        on_batch=lambda batch, _: rows.extend(map(sorted, batch.sample_ids)),
        **({"peft_config": adapter()} if lora and kind == "sft" else {}),
    )
    trainer.model.load_state_dict(first, strict=False)
    trainer.train()

    assert rows == [TRAINED, HELD_OUT] * 2
    assert trainer.model.is_gradient_checkpointing
    logged = [line.get("loss", line.get("eval_loss")) for line in trainer.state.log_history]
    assert logged[:4] == pytest.approx(losses, rel=2e-5)
    update = max((last[key] - first[key]).abs().max().item() for key in first)
    assert update > 1e-4
    torch.testing.assert_close(trainable(trainer.model), last, rtol=0, atol=2e-3 * update)
