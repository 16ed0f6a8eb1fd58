"""Axolotl's trainer on packed rows."""

from collections.abc import Mapping
from typing import Any

from axolotl.core.trainers import AxolotlTrainer

from vlmpack.audit.recorder import Recorder
from vlmpack.integrations.axolotl.settings import PluginSettings
from vlmpack.integrations.hf_trainer.mixin import PackingMixin
from vlmpack.integrations.schedule import count_steps


def trainer_class(written: Mapping[str, Any], settings: PluginSettings) -> type:
    """Axolotl makes the trainer itself, so the class carries the plugin's settings."""

    class PackedAxolotlTrainer(PackingMixin, AxolotlTrainer):  # type: ignore[misc]
        def __init__(self, *, args: Any, **keywords: Any) -> None:
            del keywords["data_collator"]
            args.average_tokens_across_devices = True  # Axolotl always turns it off
            # Its defaults count worker processes, and would hold 256 rows of pixels for each.
            args.dataloader_num_workers = written.get("dataloader_num_workers") or 0
            args.dataloader_prefetch_factor = written.get("dataloader_prefetch_factor")
            super().__init__(
                args=args,
                max_tokens=args.max_seq_length,
                recorder=Recorder(settings.audit) if settings.audit else None,
                **settings.packing,
                **keywords,
            )
            _set_defaults(self, written)

    return PackedAxolotlTrainer


def _set_defaults(trainer: Any, written: Mapping[str, Any]) -> None:
    """Axolotl derives these from the number of steps, which is known only once rows are planned."""
    args = trainer.args
    steps = args.max_steps
    if steps <= 0:
        steps = count_steps(trainer.train_loader, args.num_train_epochs)
    if written.get("logging_steps") is None:
        args.logging_steps = min(max(steps // 200, 1), 10)
    if written.get("warmup_steps") is None and written.get("warmup_ratio") is None:
        args.warmup_steps = min(steps * 3 // 100, 100)
