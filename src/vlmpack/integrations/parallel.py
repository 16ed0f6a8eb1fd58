"""How an Accelerator's processes divide the samples and the model."""

from typing import Any

import numpy as np
import torch

from vlmpack.distributed.ranks import Ranks, find_ranks
from vlmpack.errors import SettingsError
from vlmpack.packed_rows import on_device


def data_ranks(accelerator: Any, tensor_parallel: int | None = None) -> Ranks:
    """Neighbouring processes that share one model's tensors share a rank, as in accelerate."""
    config = accelerator.parallelism_config
    if config is not None and (config.cp_enabled or config.sp_enabled):
        raise SettingsError(
            "Context and sequence parallelism cut rows into pieces and drop the boundaries between "
            "packed samples, which would then see each other. Set cp_size=1 and sp_size=1."
        )
    if accelerator.split_batches:
        raise SettingsError(
            "split_batches=True slices each batch between ranks, but vlmpack gives each rank its "
            "own. Turn it off, and give the batch size of one rank."
        )
    if (launched := find_ranks(None, None).world_size) > 1 and accelerator.num_processes == 1:
        raise SettingsError(
            f"This is one of {launched} processes, but accelerate takes it to be alone, so each "
            "would train its own model on all the data. Without GPUs, pass use_cpu=True to "
            "TrainingArguments, or cpu=True to Accelerator."
        )
    sharing = tensor_parallel or (config.tp_size if config is not None else 1)
    return Ranks(accelerator.process_index // sharing, accelerator.num_processes // sharing)


def shards_model(trainer: Any) -> bool:
    return bool(trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)


def sum_over_ranks(trainer: Any, own: float | torch.Tensor) -> torch.Tensor:
    """A count or a weight of each data-parallel rank. Tensor-parallel peers count once."""
    counts = trainer.accelerator.gather(on_device(np.array([float(own)], "f"), trainer.args.device))
    total: torch.Tensor = counts.sum() * (trainer._ranks.world_size / len(counts))
    return total
