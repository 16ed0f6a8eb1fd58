"""The half of `PackingMixin` that makes Trainer follow the loader's epochs and position.

Trainer works both out from the step count, taking all epochs and steps to be of one size. So it is
told that an epoch may last the whole run and that no batch is to be skipped, and a callback ends
each epoch where the loader's ends.
"""

import json
import math
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint
from typing_extensions import override

from vlmpack.batch import Batch
from vlmpack.errors import ResumeError
from vlmpack.integrations.hf_trainer.loaders import Batches
from vlmpack.integrations.hf_trainer.overrides import unexpected
from vlmpack.integrations.hf_trainer.saved_names import accepting_saved_names
from vlmpack.integrations.schedule import steps_left
from vlmpack.loading.indexed.loader import Loader

STATE_NAME = "vlmpack_state.json"

if TYPE_CHECKING:
    _Trainer = _Callback = Any
else:
    _Trainer, _Callback = object, TrainerCallback


class FollowLoader(_Callback):  # type: ignore[misc,valid-type]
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
            self.steps_in_epoch = self._done + start.batches // self.loader.settings.grad_accum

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

    def next_epoch(self) -> None:
        self._epoch, self._done = self._epoch + 1, 0
        self.loader.set_epoch(self._epoch)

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


class Resuming(_Trainer):  # type: ignore[misc,valid-type]
    """Needs `train_loader` and `recorder`."""

    _resumed_from: Any = None
    _follower: FollowLoader | None = None  # of the latest run
    _hooks: ExitStack | None = None  # while `train` runs

    @override
    def train(self, resume_from_checkpoint: Any = None, *rest: Any, **keywords: Any) -> Any:
        self._resumed_from = resume_from_checkpoint
        self._hooks = hooks = ExitStack()
        self._accept_saved_names(self.model)
        try:
            if rest:
                return super().train(resume_from_checkpoint, *rest, **keywords)
            return super().train(resume_from_checkpoint=resume_from_checkpoint, **keywords)
        finally:
            self._hooks = None
            hooks.close()
            if self._follower and self._follower in self.callback_handler.callbacks:
                self.remove_callback(self._follower)
                self.args.ignore_data_skip = self._follower.ignore_data_skip
                self._follower.loader.close()

    @override
    def call_model_init(self, *given: Any, **keywords: Any) -> Any:
        model = super().call_model_init(*given, **keywords)
        self._accept_saved_names(model)
        return model

    def _accept_saved_names(self, model: Any) -> None:
        # DeepSpeed and FSDP resume from files of their own.
        if self._hooks is not None and not (self.is_deepspeed_enabled or self.is_fsdp_enabled):
            self._hooks.enter_context(accepting_saved_names(model))

    @override
    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        loader = self.train_loader
        self._follower = run = FollowLoader(loader, args, self._place(loader, args))
        self.callback_handler.callbacks.insert(0, run)
        args.ignore_data_skip = True  # until training begins; the loader is in its place already
        rows, expected = loader.settings.rows_per_step, loader.epoch_samples().get("expected")
        # For a stream, Trainer's rate of samples can only be one of rows.
        samples = rows * run.steps_in_epoch if expected is None else len(expected)
        if args.max_steps > 0:
            # Epochs differ in length, so this is only a bound: the step count ends the run.
            epochs = run.max_steps + 1
            in_all = samples * run.max_steps / run.steps_in_epoch
        else:
            epochs = math.ceil(args.num_train_epochs) - loader.epoch
            in_all = samples * args.num_train_epochs
        epochs = epochs if run.max_steps > run.first_step else 0
        longest = max(run.max_steps, 1)
        batches = longest * loader.settings.grad_accum
        return epochs, longest, samples, in_all, rows, batches, run.max_steps

    def _if_empty(self) -> bool:
        run = self._follower
        if run is None or not self.is_in_train or not 0 < run.first_step == self.state.global_step:
            return False
        run.next_epoch()
        return True

    def _place(self, loader: Batches, args: Any) -> int:
        """Put the loader where the run starts, and give the steps taken before."""
        if not self._resumed_from:
            loader.rewind(0)
            return 0
        is_last = self._resumed_from is True
        checkpoint = Path(get_last_checkpoint(args.output_dir) if is_last else self._resumed_from)
        saved = json.loads((checkpoint / "trainer_state.json").read_text())
        if args.ignore_data_skip:
            loader.rewind(int(saved["epoch"] or 0))
        else:
            _restore(loader, checkpoint / STATE_NAME)
        if self.recorder is not None:
            self.recorder.resume(saved["global_step"])
        return int(saved["global_step"])

    @override
    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: Any = None) -> Any:
        run = self._follower if self.is_in_train else None
        if run and inputs.ends_step != self.accelerator.sync_gradients:
            raise unexpected(f"its optimizer steps are not the loader's, at batch {inputs.index}")
        loss = super().training_step(model, inputs, num_items_in_batch)
        if run and inputs.ends_step:
            run.note_step(self.state.global_step)
        return loss

    @override
    def save_model(self, output_dir: str | None = None, *rest: Any, **keywords: Any) -> None:
        # Trainer begins a checkpoint with this call, so no finished one is without the position.
        folder, step = Path(output_dir or ""), self.state.global_step
        if self._follower and self.args.should_save and folder.name == f"checkpoint-{step}":
            self._follower.save(folder, step)
        super().save_model(output_dir, *rest, **keywords)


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
