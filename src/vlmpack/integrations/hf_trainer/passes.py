"""Steps with a varying number of forward passes, in a Trainer that counts on a fixed one.

Trainer gets `gradient_accumulation_steps` items a step, as it expects. Where the step has more or
fewer batches than that, each item is a `Passes` that holds some of them, or none.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from typing import Any

import torch

from vlmpack.batch import Batch


class Passes(tuple[Batch, ...]):
    """Some of a step's batches, which Trainer takes for one."""


def next_step(batches: Iterator[Batch]) -> list[Batch]:
    step = []
    for batch in batches:
        step.append(batch)
        if batch.ends_step:
            break
    return step


def as_items(step: list[Batch], count: int) -> list[Batch] | list[Passes]:
    """The last item is never empty, as that is where the ranks exchange their gradients."""
    if len(step) == count:
        return step
    edges = [len(step) * at // count for at in range(count + 1)]
    return [Passes(step[start:end]) for start, end in pairwise(edges)]


def batches_in(item: Any) -> tuple[Any, ...]:
    return item if isinstance(item, Passes) else (item,)


def run_passes(
    trainer: Any,
    training_step: Callable[..., Any],
    model: Any,
    inputs: Any,
    *rest: Any,
    **more: Any,
) -> Any:
    """Wraps `training_step`, so that a subclass's own gets one batch at a time too."""
    if not isinstance(inputs, Passes):
        return training_step(model, inputs, *rest, **more)
    loss = torch.zeros((), device=trainer.args.device)
    for batch in inputs:
        is_early = trainer.accelerator.sync_gradients and batch is not inputs[-1]
        with _accumulating(trainer, model) if is_early else nullcontext():
            loss = loss + training_step(model, batch, *rest, **more)
    return loss


@contextmanager
def _accumulating(trainer: Any, model: Any) -> Iterator[None]:
    """What Trainer does around any batch but a step's last."""
    accelerator = trainer.accelerator
    syncs_each = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
    # Until it syncs, FSDP keeps whole gradients, which a run with no accumulation has no room for.
    syncs_each |= accelerator.is_fsdp2 and trainer.args.gradient_accumulation_steps == 1
    accelerator.sync_gradients = False  # DeepSpeed would otherwise take the optimizer step
    try:
        with (
            nullcontext()
            if syncs_each or trainer.is_deepspeed_enabled
            else accelerator.no_sync(model)
        ):
            yield
    finally:
        accelerator.sync_gradients = True
