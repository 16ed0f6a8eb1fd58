"""A line at each of the trainer's logs, with the loss or the reward, and the time left."""

import math
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback

from vlmpack.errors import SettingsError

if TYPE_CHECKING:
    _Callback = Any
else:
    _Callback = TrainerCallback


class ProgressLines(_Callback):  # type: ignore[misc]
    """Lines, unlike a bar, also read well in a job's log file."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._start: tuple[float, int] | None = None

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._start = self._start or (time.monotonic(), state.global_step)

    def on_log(
        self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **_: Any
    ) -> None:
        step = f"step {state.global_step:,} of {state.max_steps:,}"
        figure = "reward" if logs.keys() & {"reward", "eval_reward"} else "loss"
        if f"eval_{figure}" in logs:
            self._say(f"{step}: held-out {figure} {logs[f'eval_{figure}'] or 0:.4f}")
        if "loss" not in logs or self._start is None:
            return
        if not (math.isfinite(logs["loss"]) or args.fp16):  # whose scaler passes over such steps
            raise SettingsError(
                f"The loss is {logs['loss']} at {step}, so the weights are spoilt. Begin again in "
                "another --output-dir, with a lower --learning-rate or with --dtype float32."
            )
        began, first = self._start
        each = (time.monotonic() - began) / (state.global_step - first)
        left = timedelta(seconds=round(each * (state.max_steps - state.global_step)))
        line = f"{step}: {figure} {logs[figure] or 0:.4f}, epoch {state.epoch:.2f}, {left} left"
        if logs.get("frac_reward_zero_std") == 1:
            line += ". Each prompt's completions all got the same reward, which teaches nothing."
        self._say(line)
