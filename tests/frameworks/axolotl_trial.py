"""`axolotl train` with examples/axolotl.yaml. Run it with scripts/try_framework.py."""

import json
import shutil
import subprocess
from pathlib import Path

import yaml
from axolotl.utils.chat_templates import get_chat_template
from frameworks import tuning
from support.processes import ROOT, torchrun

import vlmpack

EXAMPLE = yaml.safe_load((ROOT / "examples/axolotl.yaml").read_text())
ON_CPU = {
    "base_model": str(tuning.MODEL),
    "sequence_len": 384,
    "learning_rate": 3e-3,
    "logging_steps": 1,
    "bf16": False,
    "fp16": False,
    "lora_mlp_kernel": False,  # these need a GPU
    "lora_embedding_kernel": False,
}


def configure(out, *, own=(), **changes):
    own = EXAMPLE["vlmpack"] | {"audit": f"{out}/logs", **dict(own)}
    config = EXAMPLE | ON_CPU | {"output_dir": out, "vlmpack": own} | changes
    given = {name: value for name, value in config.items() if value is not None}
    Path("config.yaml").write_text(yaml.safe_dump(given))
    return "config.yaml"


def train(config, *, fails=False):
    command = ["axolotl", "train", config, "--launcher", "python"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert bool(done.returncode) == fails, done.stdout
    return done.stdout


def train_on_two(config):
    torchrun(2, "-m", "axolotl.cli.train", config, ACCELERATE_USE_CPU="true")


tuning.make_model()
tuning.write_data("train.jsonl")

# As Axolotl's own examples for vision-language models have them.
usual = {"chat_template": "qwen2_vl", "skip_prepare_dataset": True, "remove_unused_columns": False}
train(configure("lora", sample_packing=False, **usual))
assert Path("lora/chat_template.jinja").read_text() == get_chat_template("qwen2_vl")
tuning.check_run("Axolotl, LoRA", "lora", epochs=2)

whole = {name: None for name in EXAMPLE if name.startswith(("adapter", "lora_"))} | {
    "own": {"packed_attention": True},
    "plugins": [*EXAMPLE["plugins"], "frameworks.axolotl_cpu.CpuPlugin"],
    "gradient_accumulation_steps": 2,
    "gradient_checkpointing": True,
    "warmup_ratio": 0.5,
    "eval_strategy": None,
    "evals_per_epoch": 1,
    "save_steps": 1,
    "save_total_limit": 100,
}
train_on_two(configure("whole", **whole))
tuning.check_run("Axolotl, all weights, per-sample attention, 2 processes", "whole", epochs=2)
last = max(Path("whole").glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))
history = json.loads((last / "trainer_state.json").read_text())["log_history"]
rates = [line["learning_rate"] for line in history if "learning_rate" in line]
assert rates.index(max(rates)) == len(rates) // 2, rates
print(f"warmup_ratio counts packed steps: {len(rates) // 2} of {len(rates)}.")

weights = Path("whole/model.safetensors")
unbroken = weights.read_bytes()
weights.unlink()
shutil.copytree("whole/checkpoint-2", "kept")
train_on_two(configure("whole", resume_from_checkpoint="kept", **whole))
assert weights.read_bytes() == unbroken
assert vlmpack.audit_logs("whole/logs").ok
print("Resumed within an epoch, it ends with the same weights.")

refusal = train(configure("refused", sample_packing=True), fails=True)
assert "- sample_packing: vlmpack chooses" in refusal, refusal
print("sample_packing is refused.")
