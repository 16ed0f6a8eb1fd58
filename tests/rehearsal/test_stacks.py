"""Libraries stacked as users stack them give the gradients of the samples alone, on two ranks."""

import json
from pathlib import Path

import pytest
from support.processes import torchrun
from support.training import OFFLINE

# The tiny Qwen3.5 and Gemma 4 magnify bfloat16's rounding too much for it to show anything.
STACKS = [
    "loop qwen2.5-vl bf16 lora checkpointing unused evaluation weights cached",
    "loop gemma3 checkpointing static evaluation weights",
    "loop lfm2-vl bf16 lora checkpointing fsdp evaluation cached",
    "loop qwen3.5 lora checkpointing fsdp evaluation",
    "loop gemma4 checkpointing fsdp weights",
    "loop qwen2-audio bf16 lora checkpointing fsdp evaluation cached",
    "Trainer qwen3-vl bf16 lora checkpointing fsdp evaluation weights cached",
    "Trainer text bf16 lora checkpointing unused compile evaluation weights",
    "Trainer qwen2.5-omni bf16 checkpointing unused evaluation",
    "SFTTrainer qwen3-vl bf16 lora checkpointing selective unused evaluation cached",
    "SFTTrainer gemma3 bf16 checkpointing fsdp evaluation",
    "SFTTrainer qwen3.5 lora checkpointing unused weights",
]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stacks")
    torchrun(2, Path(__file__).with_name("job_stacks.py"), folder, *STACKS, **OFFLINE)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("stack", STACKS)
def test_it_is_exact(stack, failures):
    for rank in failures:
        assert stack not in rank, rank[stack]
