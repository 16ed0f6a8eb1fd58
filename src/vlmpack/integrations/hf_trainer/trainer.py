"""`vlmpack.Trainer`."""

import transformers

from vlmpack.integrations.hf_trainer.mixin import PackingMixin


class Trainer(PackingMixin, transformers.Trainer):  # type: ignore[misc]
    """transformers' Trainer on packed rows. `PackingMixin` describes the arguments it adds.

    train, val = vlmpack.load("train.parquet", processor).split(0.05)
    vlmpack.Trainer(model, args, train_dataset=train, eval_dataset=val, max_tokens=4096).train()
    """
