"""Make PyTorch Lightning's counters and a loader's position agree when a run resumes.

Left alone, Lightning drops the rest of an epoch that `max_steps` or `max_time` cut short, drops
the batches of an unfinished step, and miscounts epochs after a checkpoint at an epoch's last batch.
It has no public way to set its counters, so every private name that vlmpack uses is in this file.
"""

from typing import Any

from vlmpack.errors import ResumeError, SettingsError

_NEEDED = ("is_resuming", "_combined_loader", "_combined_loader_states_to_load", "_restarting")


class FitProgress:
    """The progress of one `trainer.fit`."""

    def __init__(self, trainer: Any) -> None:
        self._loop = loop = trainer.fit_loop
        if missing := [name for name in _NEEDED if not hasattr(loop, name)]:
            raise SettingsError(
                f"This version of Lightning's fit loop has no {missing[0]}, so vlmpack cannot "
                "follow its epochs and checkpoints. Install lightning 2.6."
            )
        self._epochs, self._batches = loop.epoch_progress, loop.epoch_loop.batch_progress

    @property
    def is_resuming(self) -> bool:
        return bool(self._loop.is_resuming)

    @property
    def has_unused_state(self) -> bool:
        return bool(self._loop._combined_loader_states_to_load)

    @property
    def trained(self) -> int:
        """Batches that have been through `training_step`, in all epochs."""
        return int(self._batches.total.processed)

    def set_up_again(self) -> None:
        self._loop._combined_loader = None

    def take_checkpoint(self) -> tuple[int, dict[str, Any] | None]:
        """The epoch to resume in, and the loader's state unless that epoch has yet to begin."""
        states = self._loop._combined_loader_states_to_load
        self._loop._combined_loader_states_to_load = []  # or Lightning would load them too
        begun, current = self._epochs.current.started, self._batches.current
        if self._batches.is_last_batch and current.processed == current.ready:
            return begun, None
        if not current.processed:
            return self._epochs.current.processed, None
        if len(states) != 1:
            raise ResumeError(
                f"The checkpoint is from within epoch {begun - 1}, but holds the states of "
                f"{len(states)} loaders, not of one. Resume from an epoch's end, or load only the "
                "weights."
            )
        return begun - 1, states[0]

    def resume_at(self, epoch: int, batches: int, *, is_begun: bool) -> None:
        """Make Lightning go on after `batches` batches of `epoch`."""
        for counts in (self._epochs.current, self._epochs.total):
            counts.ready = counts.started = epoch + is_begun
            counts.processed = counts.completed = epoch
        current, total = self._batches.current, self._batches.total
        epoch_loop = self._loop.epoch_loop
        # Lightning completes the batch at whose end it saved, but only if it goes on from there.
        if not (is_begun and current.ready == current.processed == batches):
            if self._batches.is_last_batch:
                epoch_loop._batches_that_stepped += total.processed - total.completed
            total.ready = total.started = total.completed = total.processed
            current.ready = current.started = current.processed = current.completed = batches
            self._batches.is_last_batch = False
        self._loop._restarting = epoch_loop.restarting = is_begun
