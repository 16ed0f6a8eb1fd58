"""Tell a run that was cut short, which goes on, from another run's folder, which is kept."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlmpack.errors import ResumeError, differences
from vlmpack.integrations.hf_trainer.checkpoints import last_checkpoint

RECORD = "vlmpack_run.json"
_RESULTS = ("adapter_config.json", "config.json")
# A run may go on with other values of these. The loader's state checks the data and the plan.
_MAY_CHANGE = (
    *("num_train_epochs", "max_steps", "output_dir", "resume_from_checkpoint"),
    *("per_device_", "gradient_accumulation_steps", "gradient_checkpointing", "activation_"),
    *("eval_", "save_", "log", "disable_tqdm", "report_to", "run_name", "hub_", "push_to_hub"),
    *("dataloader_", "ddp_", "torch_", "use_cpu", "attn_implementation"),
)


def lasting(options: Mapping[str, Any]) -> dict[str, str]:
    """What must be the same for a run to be the same one."""
    return {
        name: repr(float(value) if type(value) is int else value).removesuffix(".0")
        for name, value in options.items()
        if value is not None and not name.startswith(_MAY_CHANGE)
    }


def checkpoint_for(
    folder: Path, options: Mapping[str, str], asked: str | bool | None
) -> str | None:
    """Where to go on from, or None to begin. Raises `ResumeError` if the folder is another's."""
    if (wish := str(asked).lower()) not in ("none", "true", "false"):
        return str(asked)
    elsewhere = "To begin a new run, give another --output-dir."
    if (checkpoint := last_checkpoint(folder)) is None:
        if any((folder / name).exists() for name in _RESULTS):
            raise ResumeError(f"{folder} holds a model, which would be overwritten. {elsewhere}")
        return None
    if wish == "false":
        raise ResumeError(f"{folder} holds checkpoints, which would be overwritten. {elsewhere}")
    try:
        changed = differences(json.loads((folder / RECORD).read_bytes()), options)
        why = changed and f"a run that differs from this one in {changed}"
    except (OSError, ValueError):
        why = "an unknown run"
    if why:
        raise ResumeError(
            f"{folder} holds a checkpoint of {why}. {elsewhere} To go on from it regardless, give "
            f"--resume-from-checkpoint {checkpoint}."
        )
    return str(checkpoint)


def record(folder: Path, options: Mapping[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (partial := folder / f"{RECORD}.part").write_text(json.dumps(options, indent=2))
    partial.replace(folder / RECORD)
