"""The half of `PackingMixin` that makes Trainer follow the loader's epochs and position.

Trainer works both out from the step count, taking all epochs and steps to be of one size.
"""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typing_extensions import override

from vlmpack.batch import Batch
from vlmpack.errors import ResumeError
from vlmpack.integrations.hf_trainer.loaders import Batches
from vlmpack.integrations.schedule import steps_left

STATE_NAME = "vlmpack_state.json"

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


class Resuming(_Trainer):  # type: ignore[misc]
    """Needs `train_loader` and `recorder`."""

    _first_step = 0
    _positions: dict[int, dict[str, Any]]  # by `global_step`

    @override
    def _inner_training_loop(
        self, batch_size: int | None = None, resume_from_checkpoint: str | None = None, **rest: Any
    ) -> Any:
        loader, self._first_step = self.train_loader, 0
        if resume_from_checkpoint is None:
            loader.rewind(0)
        else:
            checkpoint = Path(resume_from_checkpoint)
            saved = json.loads((checkpoint / "trainer_state.json").read_text())
            self._first_step = saved["global_step"]
            if self.args.ignore_data_skip:
                loader.rewind(int(saved["epoch"] or 0))
            else:
                _restore(loader, checkpoint / STATE_NAME)
            if self.recorder is not None:
                self.recorder.resume(self._first_step)
        self._positions = {self._first_step: loader.state_dict()}
        return super()._inner_training_loop(
            batch_size=batch_size, resume_from_checkpoint=resume_from_checkpoint, **rest
        )

    def _place_in_epoch(self) -> tuple[int, int]:
        """Steps done in this epoch and steps in all. For a stream, bounds on them."""
        start = self.train_loader.next_pass()
        if start.batches is None:
            return self._first_step, self.args.max_steps
        done = start.steps_begun
        return done, done + start.batches // self.train_loader.settings.grad_accum

    @override
    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        loader, per_epoch = self.train_loader, self._place_in_epoch()[1]
        rows = loader.settings.rows_per_step
        # For a stream, Trainer's rate of samples can only be one of rows.
        samples = rows * per_epoch if dataloader.dataset is None else len(dataloader.dataset)
        if args.max_steps > 0:
            max_steps = args.max_steps
            # Epochs differ in length, so this is only a bound: the step count ends the run.
            epochs = loader.epoch + 1 + max_steps
            in_all = samples * max_steps / per_epoch
        else:
            max_steps = self._first_step + steps_left(loader, args.num_train_epochs)
            epochs = math.ceil(args.num_train_epochs)
            in_all = samples * args.num_train_epochs
        epochs = epochs if max_steps > self._first_step else 0
        batches = per_epoch * loader.settings.grad_accum
        return epochs, per_epoch, samples, in_all, rows, batches, max_steps

    @override
    def _init_training_state(self, max_steps: int, per_epoch: int, *rest: Any) -> tuple[int, int]:
        super()._init_training_state(max_steps, per_epoch, *rest)
        if self.args.max_steps > 0:
            self.state.num_train_epochs = math.ceil(max_steps / per_epoch)
        loader = self.train_loader
        return loader.epoch, self._place_in_epoch()[0] * loader.settings.grad_accum

    @override
    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader  # the restored loader starts at the right batch

    @override
    def _run_epoch(self, *, epoch: int, **rest: Any) -> None:
        loader = self.train_loader
        loader.set_epoch(epoch)
        _, steps = self._place_in_epoch()
        rest["num_update_steps_per_epoch"] = steps
        rest["steps_in_epoch"] = steps * loader.settings.grad_accum
        try:
            super()._run_epoch(epoch=epoch, **rest)
        finally:
            loader.close()

    @override
    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: Any = None) -> Any:
        loss = super().training_step(model, inputs, num_items_in_batch)
        if inputs.ends_step:
            # Trainer draws a whole step ahead, and may be stopped before it has trained on it.
            # A just-in-time checkpoint can also be saved before the optimizer has taken this step.
            step = self.state.global_step
            self._positions = {step: self._position(), step + 1: self.train_loader.state_dict()}
        return loss

    def _position(self) -> dict[str, Any]:
        """After the last batch that is in the weights."""
        steps = (step for step in self._positions if step <= self.state.global_step)
        return self._positions[max(steps)]

    @override
    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.should_save:  # first, so that no finished checkpoint is without it
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_NAME).write_text(json.dumps(self._position()))
        super()._save_checkpoint(model, trial)


def _restore(loader: Batches, file: Path) -> None:
    try:
        state = json.loads(file.read_text())
    except (OSError, ValueError) as error:
        raise ResumeError(
            f"Cannot read {file} ({error}), so which samples were trained on is unknown. Use a "
            "checkpoint that a vlmpack trainer wrote, or start its epoch again with "
            "ignore_data_skip=True."
        ) from error
    loader.load_state_dict(state)
    if loader.next_pass().batches == 0:
        loader.set_epoch(loader.epoch + 1)
