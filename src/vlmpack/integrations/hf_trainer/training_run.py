"""Make Trainer follow the loader's epochs and position.

Trainer works both out from the step count, taking all epochs and steps to be of one size. So it is
told that an epoch may last the whole run and that no batch is to be skipped, and a callback ends
each epoch where the loader's ends.
"""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback

from vlmpack.errors import ResumeError
from vlmpack.integrations.hf_trainer.checkpoints import TRAINER_STATE, checkpoint_to_resume
from vlmpack.integrations.hf_trainer.loaders import Batches
from vlmpack.integrations.hf_trainer.overrides import unexpected
from vlmpack.integrations.hf_trainer.saved_names import accepting_saved_names
from vlmpack.integrations.schedule import steps_left
from vlmpack.loading.indexed.loader import Loader

STATE_NAME = "vlmpack_state.json"

if TYPE_CHECKING:
    _Callback = Any
else:
    _Callback = TrainerCallback


class TrainingRun(_Callback):  # type: ignore[misc]
    """Keeps one run's epochs and positions. It comes first, so other callbacks see its values."""

    def __init__(self, loader: Batches, args: Any, first_step: int) -> None:
        self.loader = loader
        self.first_step = first_step
        self.ignore_data_skip = args.ignore_data_skip
        self._epoch = loader.epoch
        self._positions = {first_step: loader.state_dict()}  # by `global_step`
        self._saved_at: int | None = None
        self._begin_epoch(args, first_step)
        if args.max_steps > 0:
            self.max_steps: int = args.max_steps
            self._epochs = math.ceil(self.max_steps / self.steps_in_epoch)
        else:
            assert isinstance(loader, Loader)  # a stream without max_steps has been refused
            self.max_steps = first_step + steps_left(loader, args.num_train_epochs)
            self._epochs = math.ceil(args.num_train_epochs)

    def _begin_epoch(self, args: Any, step: int) -> None:
        """Note the steps done in this epoch and the steps in all. For a stream, bounds on them."""
        start = self.loader.next_pass()
        self._has_length = start.batches is not None
        if start.batches is None:
            self._done, self.steps_in_epoch = step if step == self.first_step else 0, args.max_steps
        else:
            self._done = start.steps_begun
            self.steps_in_epoch = self._done + (start.steps or 0) - bool(start.first_turn)

    def training_values(self, args: Any) -> tuple[Any, ...]:
        """The result of Trainer's `set_initial_training_values`."""
        loader = self.loader
        rows = loader.settings.samples_per_step or loader.settings.rows_per_step
        expected = loader.epoch_samples().get("expected")
        # For a stream, Trainer's rate of samples can only be one of rows.
        samples = rows * self.steps_in_epoch if expected is None else len(expected)
        if args.max_steps > 0:
            # Epochs differ in length, so this is only a bound: the step count ends the run.
            epochs = self.max_steps + 1
            in_all = samples * self.max_steps / self.steps_in_epoch
        else:
            epochs = math.ceil(args.num_train_epochs) - loader.epoch
            in_all = samples * args.num_train_epochs
        epochs = epochs if self.max_steps > self.first_step else 0
        longest = max(self.max_steps, 1)
        batches = longest * args.gradient_accumulation_steps
        return epochs, longest, samples, in_all, rows, batches, self.max_steps

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        args.ignore_data_skip = self.ignore_data_skip
        if (state.global_step, state.max_steps) != (self.first_step, self.max_steps):
            raise unexpected(
                f"it would run steps {state.global_step} to {state.max_steps}, and the loader "
                f"{self.first_step} to {self.max_steps}. To resume, pass resume_from_checkpoint "
                "to this trainer's own train()"
            )
        state.num_train_epochs = self._epochs

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.loader.set_epoch(self._epoch)
        self._begin_epoch(args, state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._done += 1
        state.epoch = self._epoch + self._done / self.steps_in_epoch
        if self._has_length and self._done == self.steps_in_epoch:
            control.should_epoch_stop = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.loader.close()
        self._epoch += 1
        was_stopped = control.should_epoch_stop or control.should_training_stop
        if self._has_length and self._done < self.steps_in_epoch and not was_stopped:
            raise unexpected(f"it ended an epoch of {self.steps_in_epoch} steps at {self._done}")

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save and self._saved_at != state.global_step:  # `save_model` was bypassed
            self.save(Path(args.output_dir, f"checkpoint-{state.global_step}"), state.global_step)

    def leave_finished_epoch(self, step: int) -> bool:
        """If a resumed run has just begun with an empty epoch, go on to the next one."""
        if not 0 < self.first_step == step:
            return False
        self._epoch, self._done = self._epoch + 1, 0
        self.loader.set_epoch(self._epoch)
        return True

    def note_step(self, step: int) -> None:
        """The model has run on the last batch of the step that follows `step`."""
        # Trainer draws a whole step ahead, and may be stopped before it has trained on it.
        # A just-in-time checkpoint can also be saved before the optimizer has taken this step.
        self._positions = {step: self._position(step), step + 1: self.loader.state_dict()}

    def save(self, folder: Path, step: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / STATE_NAME).write_text(json.dumps(self._position(step)))
        self._saved_at = step

    def _position(self, step: int) -> dict[str, Any]:
        """After the last batch that is in the weights."""
        return self._positions[max(known for known in self._positions if known <= step)]


class Runs:
    """One trainer's calls of `train`: where each starts, and what its checkpoints hold."""

    latest: TrainingRun | None = None
    _resume_from: str | None = None
    _model_hooks: ExitStack | None = None  # while `train` runs

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @contextmanager
    def running(self, resume_from_checkpoint: Any) -> Iterator[str | None]:
        """Around `train`. It gives the checkpoint to resume from."""
        trainer = self._trainer
        self._resume_from = checkpoint_to_resume(resume_from_checkpoint, trainer.args.output_dir)
        try:
            with ExitStack() as self._model_hooks:
                self.accept_saved_names(trainer.model)
                yield self._resume_from
        finally:
            self._model_hooks = None
            if (run := self.latest) and run in trainer.callback_handler.callbacks:
                trainer.remove_callback(run)
                trainer.args.ignore_data_skip = run.ignore_data_skip
                run.loader.close()

    def accept_saved_names(self, model: Any) -> None:
        if self._model_hooks is not None:
            self._model_hooks.enter_context(accepting_saved_names(self._trainer, model))

    def begin(self) -> TrainingRun:
        trainer = self._trainer
        first_step = _place(trainer.train_loader, trainer.args, self._resume_from)
        if self._resume_from and trainer.recorder is not None:
            trainer.recorder.resume(first_step)
        self.latest = TrainingRun(trainer.train_loader, trainer.args, first_step)
        trainer.callback_handler.callbacks.insert(0, self.latest)
        trainer.args.ignore_data_skip = True  # until training begins; the loader is in its place
        return self.latest

    def leave_finished_epoch(self) -> bool:
        run = self.latest if self._trainer.is_in_train else None
        return run is not None and run.leave_finished_epoch(self._trainer.state.global_step)

    def before_saving(self, folder: Path, *, is_trainers: bool) -> None:
        """Trainer begins a checkpoint with the model, so no whole one is without the position."""
        step = self._trainer.state.global_step
        if self.latest and self._trainer.args.should_save and folder.name == f"checkpoint-{step}":
            self.latest.save(folder, step)
            if is_trainers:  # an earlier run's would make this checkpoint look whole
                (folder / TRAINER_STATE).unlink(missing_ok=True)


def _place(loader: Batches, args: Any, resume_from: str | None) -> int:
    """Put the loader where the run starts, and return the steps taken before."""
    if not resume_from:
        loader.rewind(0)
        return 0
    checkpoint = Path(resume_from)
    saved = json.loads((checkpoint / TRAINER_STATE).read_text())
    if args.ignore_data_skip:
        loader.rewind(int(saved["epoch"] or 0))
    else:
        _restore(loader, checkpoint / STATE_NAME)
    return int(saved["global_step"])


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
