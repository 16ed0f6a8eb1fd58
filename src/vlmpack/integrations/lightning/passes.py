"""A loader that PyTorch Lightning iterates follows the trainer's ranks, steps and epochs.

Lightning tells a plain iterable none of these. Its `sampler.set_epoch` comes after it has begun
the first pass, and it reads one batch ahead of a stream, whose state it then saves. So a loader
looks at who is calling it, and asks the trainer. Lightning is never imported here.
"""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sized
from contextlib import closing
from dataclasses import InitVar, fields, make_dataclass
from functools import partial
from typing import Any, Generic

import torch

from vlmpack.batch import Arguments, Batch
from vlmpack.distributed.ranks import Ranks
from vlmpack.errors import ResumeError, SettingsError
from vlmpack.integrations.lightning.progress import FitProgress
from vlmpack.loading.base import BaseLoader
from vlmpack.loading.drivers import Drivers
from vlmpack.loading.state import P

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_EPOCHS_FORESEEN = 20


class LightningPasses(Generic[P]):
    """One loader's passes for Lightning's loops, and its position for Lightning's checkpoints."""

    def __init__(self) -> None:
        # The latest steps' ends, each with the trainer's count of batches once it is trained on.
        # One may be in training, and one read ahead.
        self._step_ends: deque[tuple[int, P]] = deque(maxlen=3)

    def calling_loop(self, loader: BaseLoader[P]) -> Any | None:
        """The Lightning loop that is calling `loader` itself, not through a user's hook."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            caller = frame.f_locals.get("self")
            if frame.f_globals.get("__name__", "").startswith(_PACKAGES):
                if hasattr(caller, "on_iteration_done"):
                    return caller
            elif caller is not loader and not isinstance(caller, Drivers):
                break
        return None

    def begin(self, loader: BaseLoader[P], loop: Any) -> Iterator[Batch]:
        """Lightning drops some of its iterators unused, so the pass starts at its first batch."""
        trainer = loop.trainer
        if loop not in (trainer.fit_loop, trainer.fit_loop.epoch_loop):
            _join(loader, _ranks_of(loader, trainer, is_training=False), loader._asked.grad_accum)
            return _evaluation_batches(loader, trainer)
        progress, is_new_fit = FitProgress(trainer), trainer.train_dataloader is None
        if loader.resumed and not (self._step_ends or progress.is_resuming or trainer.ckpt_path):
            raise ResumeError(
                "This loader has a restored position, but the trainer starts afresh and counts "
                "batches itself. Pass trainer.fit a ckpt_path, which restores the loader too."
            )
        grad_accum = loader._asked.grad_accum
        is_sized, is_first = loader.settings.samples_per_step, is_new_fit or not self._step_ends
        if is_first and grad_accum == 1:
            grad_accum = trainer.accumulate_grad_batches
        ranks = _ranks_of(loader, trainer, is_training=True)
        _join(loader, ranks, grad_accum)
        if is_first and is_sized and trainer.lightning_module.automatic_optimization:
            _join(loader, ranks, _fixed_passes(loader, trainer))
        if is_new_fit and progress.is_resuming:
            _resume(loader, progress)
        elif is_new_fit:
            loader.rewind(_epoch_of(trainer))
            if trainer.ckpt_path:  # asked for early, as by estimated_stepping_batches
                package = sys.modules[type(loop).__module__.partition(".loops")[0]]
                trainer.callbacks.append(package.callbacks.LambdaCallback(on_fit_start=_set_up))
        else:
            loader.set_epoch(_epoch_of(trainer))
        if loader._asked.samples_per_step and trainer.lightning_module.automatic_optimization:
            trainer.accumulate_grad_batches = loader.settings.grad_accum
        self._step_ends = deque([(progress.trained, loader._next_start)], self._step_ends.maxlen)
        return self._training_batches(loader, trainer, progress)

    def saved_position(self, loop: Any) -> P:
        """After the last whole step that was trained on: a checkpoint holds no gradients."""
        trained = FitProgress(loop.trainer).trained
        done = [position for count, position in self._step_ends if count <= trained]
        return done[-1] if done else self._step_ends[0][1]

    def _training_batches(
        self, loader: BaseLoader[P], trainer: Any, progress: FitProgress
    ) -> Iterator[Batch]:
        _check_training(loader, trainer)
        if isinstance(loader, Sized):
            _follow_lengths(loader, trainer)
        with closing(loader._begin_pass()) as batches:
            for count, batch in enumerate(batches, progress.trained + 1):
                _check_step(loader, trainer, progress)
                if batch.ends_step:
                    self._step_ends.append((count, loader._position))
                yield _for_transfer(batch, trainer)
                loader._passes.forget()  # validation may have left a pass over this loader open


def _evaluation_batches(loader: BaseLoader[Any], trainer: Any) -> Iterator[Batch]:
    if loader.resumed:
        raise SettingsError(
            "This loader has a restored position, so evaluation would cover only the rest of an "
            "epoch. Evaluate with a loader of its own."
        )
    loader.set_epoch(loader.epoch)  # every evaluation is of the same batches, on purpose
    with closing(loader._begin_pass()) as batches:
        for batch in batches:
            yield _for_transfer(batch, trainer)


def _epoch_of(trainer: Any) -> int:
    return 0 if trainer.overfit_batches else int(trainer.current_epoch)


def _set_up(trainer: Any, _: Any) -> None:
    """Lightning sets its data up once, even if that was before it restored its checkpoint."""
    FitProgress(trainer).set_up_again()


def _ranks_of(loader: BaseLoader[Any], trainer: Any, *, is_training: bool) -> Ranks:
    """The trainer's, unless the loader was given its own."""
    sharding = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    ranks, own = Ranks(sharding["rank"], sharding["num_replicas"]), loader.ranks
    if (own.rank, own.world_size) == (ranks.rank, ranks.world_size):
        return own
    if loader._given_ranks == (None, None, None):
        return ranks
    if is_training or own.world_size > 1:  # every rank may evaluate on all of the data
        raise SettingsError(
            f"This loader was made as rank {own.rank} of {own.world_size}, but the trainer is "
            f"rank {ranks.rank} of {ranks.world_size}, so samples would be lost or repeated. "
            "Leave rank and world_size out: they are taken from the trainer."
        )
    return own


def _join(loader: BaseLoader[Any], ranks: Ranks, grad_accum: int) -> None:
    if ranks != loader.ranks or grad_accum != loader._asked.grad_accum:
        loader._plan_again(ranks, grad_accum)


def _fixed_passes(loader: Any, trainer: Any) -> int:
    """Lightning accumulates a fixed number of batches, so all steps get what the fullest needs."""
    epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else _EPOCHS_FORESEEN
    if trainer.max_steps > 0:
        epochs = min(epochs, -(-trainer.max_steps // loader.schedule.steps(0)))
    return int(loader.schedule.most_passes(min(epochs, _EPOCHS_FORESEEN)))


def _resume(loader: BaseLoader[Any], progress: FitProgress) -> None:
    epoch, state = progress.take_checkpoint()
    if state is None:
        loader.rewind(epoch)
    else:
        loader.load_state_dict(state)
    if loader.epoch != epoch:
        raise ResumeError(
            f"The checkpoint is from within epoch {epoch}, but its loader was in epoch "
            f"{loader.epoch}. Resume from an epoch's end, or load only the weights."
        )
    start = loader._next_start
    to_come = loader.next_pass().batches
    # The rest of an epoch that was planned again has a length of its own.
    batches = len(loader) - (to_come or 0) if isinstance(loader, Sized) else start.batches
    progress.resume_at(epoch, batches, is_begun=start.batches > 0)


def _follow_lengths(loader: Any, trainer: Any) -> None:
    """Lightning asks for `len` once unless it reloads, and a mixture's epochs differ in length."""
    is_whole = isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches == 1
    if is_whole and trainer.num_training_batches != len(loader):
        raise SettingsError(
            f"Epoch {loader.epoch} has {len(loader)} batches, but the trainer expects "
            f"{trainer.num_training_batches}. Pass it reload_dataloaders_every_n_epochs=1."
        )
    plan, grad_accum = loader._next_start.plan, loader.settings.grad_accum
    if plan.batches > plan.steps * grad_accum and trainer.lightning_module.automatic_optimization:
        raise SettingsError(
            f"A step of epoch {loader.epoch} needs more than the {grad_accum} batches that the "
            "trainer accumulates. Resume with a higher accumulate_grad_batches."
        )
    following = loader.epoch + 1
    if following == trainer.max_epochs or trainer.reload_dataloaders_every_n_epochs == 1:
        return
    if loader.schedule.plan(following).batches != len(loader):
        trainer.reload_dataloaders_every_n_epochs = 1


def _check_training(loader: BaseLoader[Any], trainer: Any) -> None:
    if trainer.train_dataloader is not loader:
        raise SettingsError(
            "Lightning repeats or cuts short the training loaders that it combines. Give "
            "trainer.fit one loader, and combine data sets with vlmpack.mix."
        )
    if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
        raise SettingsError(
            "With dataloader_iter, Lightning does not count the batches that are trained on, so "
            "its checkpoints would lose some. Let training_step take a batch."
        )


def _check_step(loader: BaseLoader[Any], trainer: Any, progress: FitProgress) -> None:
    grad_accum, limit = loader.settings.grad_accum, trainer.num_training_batches
    if progress.has_unused_state:
        raise ResumeError(
            "The trainer set up its data before it restored the checkpoint, so samples would be "
            "repeated. Ask for estimated_stepping_batches in configure_optimizers."
        )
    if not trainer.lightning_module.automatic_optimization:
        return
    if trainer.accumulate_grad_batches != grad_accum:
        raise SettingsError(
            f"The trainer accumulates {trainer.accumulate_grad_batches} batches, but this loader "
            f"planned steps of {grad_accum}, so the loss would be weighted wrongly. Keep "
            "accumulate_grad_batches constant, and leave grad_accum out or make it the same."
        )
    if limit < float("inf") and limit % grad_accum and not trainer.fast_dev_run:
        raise SettingsError(
            f"limit_train_batches ends an epoch after {limit} batches, within a step of "
            f"{grad_accum}, whose loss would be weighted wrongly. Use a multiple of {grad_accum}."
        )


class _BatchInTransfer(Batch):
    """A Batch until Lightning moves it to the device, which gives a plain one.

    Lightning's precision plugins cast every field of a dataclass, and refuse a frozen one. This
    one shows them no fields. As InitVars, `dataclasses.replace` still finds them all.
    """

    __dataclass_fields__ = make_dataclass(
        "Hidden", [(field.name, InitVar, None) for field in fields(Batch)]
    ).__dataclass_fields__  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Batch:
        return self  # a copy would not be in pinned memory

    def to(self, device: torch.device | str | int, dtype: torch.dtype | None = None) -> Batch:
        return Batch(**_fields_of(self)).to(device, dtype)


def _fields_of(batch: Batch) -> dict[str, Any]:
    return {field.name: getattr(batch, field.name) for field in fields(Batch) if field.init}


def _for_transfer(batch: Batch, trainer: Any) -> Batch:
    """The model's arguments are cast on the device, after uint8 pixels have become floats."""
    cast = partial(_cast, trainer.precision_plugin, batch.normalize)
    own = _fields_of(batch)
    own["normalize"] = cast
    return _BatchInTransfer(**own)


def _cast(
    precision: Any, normalize: Callable[[Arguments], Arguments] | None, arguments: Arguments
) -> Arguments:
    normalized = normalize(arguments) if normalize else arguments
    return {
        name: precision.convert_input(value) if isinstance(value, torch.Tensor) else value
        for name, value in normalized.items()
    }
