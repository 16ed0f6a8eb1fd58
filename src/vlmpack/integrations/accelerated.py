"""`vlmpack.AcceleratedLoader`: a Loader that takes its place in the job from an Accelerator."""

from collections.abc import Iterator
from typing import Any

import torch

from vlmpack.batch import Batch
from vlmpack.data.dataset import Dataset
from vlmpack.errors import SettingsError
from vlmpack.integrations.loss import scale_loss
from vlmpack.integrations.parallel import data_ranks
from vlmpack.loading.indexed.loader import Loader


class AcceleratedLoader(Loader):
    """A `Loader` for accelerate, whose position `save_state` and `load_state` carry.

        loader = vlmpack.AcceleratedLoader(accelerator, train, max_tokens=4096)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loader.scale_loss(model(**batch), batch))

    `accelerator.prepare` returns it unchanged. Its length is one rank's share already, so give the
    accelerator `step_scheduler_with_optimizer=False`. To evaluate, use a plain `Loader`.

    With DeepSpeed, make it before `prepare`. It fills in a `train_micro_batch_size_per_gpu` of
    "auto", follows the configuration's `gradient_accumulation_steps`, and gives the processes of
    one `autotp_size` group the same batches.

    Args:
        accelerator: Gives the device, the rank, the world size and the accumulation.
        data: What `vlmpack.load` returns.
        max_tokens: The length of a row.
        **options: As for `Loader`, except `samples_per_step`.

    Raises:
        SettingsError: An option contradicts the accelerator.
    """

    def __init__(
        self, accelerator: Any, data: Dataset, max_tokens: int | None = None, **options: Any
    ) -> None:
        if options.get("samples_per_step") is not None:
            raise SettingsError(
                "The Accelerator sets the accumulation, so samples_per_step cannot. Give it the "
                "grad_accum that `vlmpack plan --samples-per-step` prints."
            )
        plugin = accelerator.deepspeed_plugin
        deepspeed = plugin.deepspeed_config if plugin is not None else {}
        ranks = data_ranks(accelerator, deepspeed.get("tensor_parallel", {}).get("autotp_size"))
        grad_accum = deepspeed.get("gradient_accumulation_steps")  # `prepare` prefers this one
        if not isinstance(grad_accum, int):
            grad_accum = accelerator.gradient_accumulation_steps
        given: dict[str, Any] = {
            "rank": ranks.rank,
            "world_size": ranks.world_size,
            "grad_accum": grad_accum,
        }
        for name, value in given.items():
            if options.get(name, value) != value:
                raise SettingsError(
                    f"{name}={options[name]!r}, but the Accelerator's is {value}. "
                    f"Leave {name} out: it is taken from the Accelerator."
                )
        options.setdefault("uint8", True)  # every batch is moved, which makes floats of them
        super().__init__(data, max_tokens, **options | given)
        # `prepare` fills this in only from a torch DataLoader.
        if deepspeed.get("train_micro_batch_size_per_gpu") == "auto":
            deepspeed["train_micro_batch_size_per_gpu"] = self.settings.batch_size
        self._accelerator = accelerator
        accelerator.register_for_checkpointing(self)

    def __iter__(self) -> Iterator[Batch]:
        accelerator, grad_accum = self._accelerator, self.settings.grad_accum
        if accelerator.gradient_accumulation_steps != grad_accum:
            raise SettingsError(
                f"The Accelerator now accumulates {accelerator.gradient_accumulation_steps} "
                f"batches, but this loader planned steps of {grad_accum}. Make the loader again."
            )
        # `accumulate` counts batches, and a restored count may be from steps of another length.
        accelerator.step = self.next_pass().first_turn
        return (batch.to(accelerator.device) for batch in super().__iter__())

    def scale_loss(self, loss: Any, batch: Batch) -> torch.Tensor:
        """As `vlmpack.scale_loss`, allowing for the division by `grad_accum` that accelerate does.

        Args:
            loss: The model's output, or its loss.
            batch: The batch that the model was given.

        Returns:
            The loss to give to `accelerator.backward`.
        """
        return scale_loss(loss, batch, self.world_size * self.settings.grad_accum)
