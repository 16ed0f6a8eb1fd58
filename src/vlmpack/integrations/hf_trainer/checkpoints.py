"""Tell whole checkpoints from those that a kill or a full disk cut short."""

import json
import re
import zipfile
from os import PathLike
from pathlib import Path

from vlmpack.errors import ResumeError

TRAINER_STATE = "trainer_state.json"  # the last file that the main process writes


def last_checkpoint(folder: str | PathLike[str]) -> Path | None:
    """The whole checkpoint in `folder` with the most steps, or None."""
    steps = {
        int(found[1]): path
        for path in Path(folder).glob("checkpoint-*")
        if (found := re.fullmatch(r"checkpoint-(\d+)", path.name))
    }
    latest_first = (steps[step] for step in sorted(steps, reverse=True))
    return next((path for path in latest_first if _broken_file(path) is None), None)


def checkpoint_to_resume(asked: bool | str | PathLike[str] | None, output_dir: str) -> str | None:
    """The folder that `resume_from_checkpoint` stands for, which must be whole."""
    if not asked:
        return None
    if asked is True:
        if (found := last_checkpoint(output_dir)) is None:
            raise ResumeError(
                f"{output_dir} holds no whole checkpoint to resume from. To start afresh, leave "
                "out resume_from_checkpoint."
            )
        return str(found)
    if (file := _broken_file(Path(asked))) is not None:
        raise ResumeError(
            f"{file} is missing or cut short, so this is not a whole checkpoint. "
            "resume_from_checkpoint=True takes the last whole one in output_dir."
        )
    return str(asked)


def _broken_file(checkpoint: Path) -> Path | None:
    try:
        json.loads((checkpoint / TRAINER_STATE).read_bytes())
    except (OSError, ValueError):
        return checkpoint / TRAINER_STATE
    # Other ranks may still have been writing. PyTorch's files end with a zip's directory.
    return next((f for f in checkpoint.glob("rng_state*.pth") if not zipfile.is_zipfile(f)), None)
