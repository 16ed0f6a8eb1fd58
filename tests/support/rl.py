"""Run one GRPO or RLOO script with TRL's import and with vlmpack's, and compare the outcomes."""

import io
import json
import warnings
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import cache
from random import Random
from unittest.mock import patch

import datasets
import peft
import pytest
import torch
import trl
from PIL import Image
from support import tiny
from support.data import image_bytes
from support.training import weights_of

import vlmpack

VERSION = ".".join(trl.__version__.split(".")[:2])
IS_SUPPORTED = VERSION in ("1.14", "1.21")
LOSS_TYPES = ("dapo", "grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo")
LONGEST = 5
USUAL = {
    "num_generations": 4,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 4,
    "gradient_accumulation_steps": 4,
    "max_completion_length": LONGEST,
    "max_steps": 2,
    "temperature": 0.8,
    "optim": "sgd",
    "learning_rate": 0.08,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "save_strategy": "no",
    "gradient_checkpointing": False,
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
    "report_to": "none",
}
_TIMES = ("time", "per_second")


def picture(seed):
    return Image.open(io.BytesIO(image_bytes(seed, [(40, 30), (60, 20), (24, 50)][seed % 3])))


@cache
def prompts(images):
    rows = [
        {
            "prompt": [
                {"role": "user", "content": f"What is in the picture {n}?" + " Be brief." * 3}
            ],
            "images": [picture(10 * n + at) for at in range(images[n % len(images)])],
            "answer": n,
        }
        for n in range(8)
    ]
    table = datasets.Dataset.from_list(rows)
    return table if any(images) else table.remove_columns("images")


def reward(completion_ids, answer, **_):
    return [(sum(ids) + 3 * own) % 7 / 7 for ids, own in zip(completion_ids, answer, strict=True)]


def zoom(times: int):
    """Look closer.

    Args:
        times: How much closer.
    """
    return [{"type": "image", "image": picture(times)}] if times else "Nothing."


class Viewer:
    """An environment, which shows a picture at first and has the tool."""

    def reset(self, answer, **_):
        return [{"type": "image", "image": picture(answer)}]

    def zoom(self, times: int):
        """Look closer.

        Args:
            times: How much closer.
        """
        return zoom(times)


class Scripted:
    """Completions that begin alike, repeat, and are cut short, whatever the weights are."""

    def _generate_single_turn(self, prompt_ids, *given, **keywords):
        random = Random(
            f"{self.state.global_step} {self.args.process_index} {sum(map(sum, prompt_ids))}"
        )
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        stop, found = [tokenizer.eos_token_id], []
        for _ in prompt_ids:
            words = random.choices([100, 101, 102], k=random.randint(1, LONGEST))
            found.append((words + stop)[:LONGEST])
            if getattr(self, "tools", None) and random.random() < 0.6:
                call = json.dumps({"name": "zoom", "arguments": {"times": random.randrange(3)}})
                text = f"<tool_call>\n{call}\n</tool_call>"
                found[-1] = tokenizer.encode(text, add_special_tokens=False) + stop
        if isinstance(self, trl.RLOOTrainer):
            return found
        return (found, None) if VERSION == "1.14" else (found, None, None)


@dataclass
class Outcome:
    """`passes` has the shape of each training pass's ids."""

    said: str = ""
    logs: list = field(default_factory=list)
    updates: dict = field(default_factory=dict)
    passes: list = field(default_factory=list)

    @property
    def tokens(self):
        return sum(shape.numel() for shape in self.passes)


def run(library, folder, *, method="GRPO", family="idefics3", images=(1,), **more):
    """`more` are fields of the config, and the few keywords that are taken out of it below."""
    processor, model = tiny.load(tiny.folder(family))
    getattr(processor, "tokenizer", processor).padding_side = "left"  # as TRL asks
    if (VERSION, family) == ("1.14", "gemma3"):  # whose token types a second BOS would shift
        processor.tokenizer.add_bos_token = False
    if "generation_kwargs" in more:  # TRL 1.14 fails on a sampled image token
        banned = {"suppress_tokens": [model.config.image_token_id]}
        more["generation_kwargs"] = more["generation_kwargs"] | banned
    keywords = {"train_dataset": prompts(images), **more.pop("keywords", {})}
    if lora := more.pop("lora", None):
        own = {"target_modules": r".*(text|language)_model.*[qv]_proj"}
        keywords["peft_config"] = peft.LoraConfig(**own | ({} if lora is True else lora))
    if more.get("eval_strategy"):
        keywords["eval_dataset"] = prompts(images).select([1, 5])
    if keywords.keys() & {"tools", "environment_factory"}:
        processor.chat_template = trl.chat_template_utils.qwen3_vl_chat_template
    bases, resume = more.pop("bases", (Scripted,)), more.pop("resume", None)
    kind = type("Trainer", (*bases, getattr(library, f"{method}Trainer")), {})
    outcome, said = Outcome(), io.StringIO()
    with (
        redirect_stdout(said),
        redirect_stderr(io.StringIO()),
        patch("gc.collect"),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*is an experimental feature")
        warnings.filterwarnings("ignore", module="trl|peft|transformers|torch")
        config = getattr(trl, f"{method}Config")(str(folder / library.__name__), **USUAL | more)
        torch.manual_seed(0)
        trainer = kind(model, reward, config, processing_class=processor, **keywords)
        before = weights_of(trainer.model)

        def note(_, given):
            if torch.is_grad_enabled():
                outcome.passes.append(given[0].shape)

        model.get_input_embeddings().register_forward_pre_hook(note)
        trainer.train(resume and str(folder / library.__name__ / resume))
    after = weights_of(trainer.model)
    outcome.updates = {name: after[name] - before[name] for name in before}
    outcome.said = said.getvalue()
    for line in trainer.state.log_history:
        outcome.logs.append({k: v for k, v in line.items() if not k.endswith(_TIMES)})
    return outcome


def both(folder, **how):
    return run(trl, folder, **how), run(vlmpack, folder, **how)


def check_same(theirs, ours):
    assert len(ours.logs) == len(theirs.logs) > 1
    for expected, found in zip(theirs.logs, ours.logs, strict=True):
        assert found.keys() == expected.keys()
        for name, value in expected.items():
            assert found[name] == pytest.approx(value, rel=2e-4, abs=2e-5), (
                name,
                found[name],
                value,
            )
    largest = max(float(update.abs().max()) for update in theirs.updates.values())
    assert largest > 1e-3
    torch.testing.assert_close(ours.updates, theirs.updates, rtol=1e-3, atol=1e-4 * largest)


def _loss_cases():
    """Each loss type on its policy's own samples, and far enough from them to be clipped."""
    for at, name in enumerate(LOSS_TYPES):
        own = {
            "loss_type": name,
            "importance_sampling_level": "sequence" if name == "luspo" else "token",
        }
        yield name, own | {"beta": 0.1 * (at % 2), "lora": at % 4 > 1}
        yield f"{name} again", own | {"beta": 0.1 * (1 - at % 2), "num_iterations": 2}


CASES = dict(_loss_cases()) | {
    "rloo": {"method": "RLOO", "beta": 0.1, "num_iterations": 2, "eval_strategy": "steps"},
    "rloo lora": {"method": "RLOO", "beta": 0.1, "lora": True, "mask_truncated_completions": True},
    "quantile": {"top_entropy_quantile": 0.5, "loss_type": "bnpo", "max_steps": 1},
    "bonus": {"entropy_coef": 0.05, "use_adaptive_entropy": True, "entropy_target": 9.0},
    "truncated": {"mask_truncated_completions": True, "beta": 0.1, "gradient_checkpointing": True},
    "off policy": {"steps_per_generation": 8, "off_policy_mask_threshold": 0.01, "max_steps": 3},
    "two generations a step": {"steps_per_generation": 2, "beta": 0.1, "eval_strategy": "steps"},
    "float32 head": {"cast_lm_head_to_fp32": True, "pad_to_multiple_of": 16},
    "synced reference": {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 1},
    "mixed with text": {"images": (0, 2, 1), "beta": 0.1},
    "text on a vision model": {"images": (0,), "weight_decay": 0.1},
    "text model": {"family": "text", "images": (0,), "beta": 0.1},
    "experts": {
        "family": "qwen3.5-moe",
        "router_aux_loss_coef": 0.5,
        "mask_truncated_completions": True,
    },
    "tools": {
        "family": "qwen3-vl",
        "keywords": {"tools": [zoom]},
        "max_completion_length": 400,
        "max_tool_calling_iterations": 2,
        "beta": 0.1,
        "num_iterations": 2,
    },
}
CASES["environment"] = CASES["tools"] | {
    "keywords": {"environment_factory": Viewer},
    "images": (0,),
    "max_steps": 1,
}
if VERSION == "1.14":  # which fails on a batch in which only some prompts have images
    del CASES["mixed with text"]
