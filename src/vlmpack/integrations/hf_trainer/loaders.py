"""Make a trainer's Loaders from its TrainingArguments, or check ready ones against them."""

import warnings
from collections.abc import Mapping, Sized
from dataclasses import replace
from inspect import signature
from typing import Any

from vlmpack.data.dataset import Dataset
from vlmpack.data.overlap import refuse_overlap
from vlmpack.distributed.ranks import Ranks
from vlmpack.errors import SettingsError, VlmpackWarning
from vlmpack.loading.base import BaseLoader
from vlmpack.loading.indexed.loader import Loader
from vlmpack.loading.options import LoadOptions, ScheduleOptions
from vlmpack.options import names_of
from vlmpack.planning.settings import PlanOptions

Batches = BaseLoader[Any]
Data = Dataset | Batches

_SET_BY = {
    "batch_size": "per_device_train_batch_size and per_device_eval_batch_size",
    "grad_accum": "gradient_accumulation_steps",
    "seed": "data_seed, or else seed",
    "rank": "the launcher",
    "world_size": "the launcher",
    "group": "the launcher",
}
_ON_PURPOSE = "To evaluate on training data on purpose, pass allow_overlap=True."
_FIELDS = set(names_of(PlanOptions, LoadOptions))
_PARAMETERS = signature(Loader).parameters.keys() - {"data", "options"}
LOADER_OPTIONS = frozenset(_FIELDS | _PARAMETERS | set(names_of(ScheduleOptions)))


def check_data(name: str, data: object) -> None:
    if not isinstance(data, Dataset | BaseLoader):
        raise SettingsError(
            f"{name} must be what vlmpack.load returns, a Loader or a stream, not a "
            f"{type(data).__name__}. Call vlmpack.load(source, processor) first."
        )


def check_datasets(train: Data | None, held_out: Data | dict[str, Data] | None) -> list[Data]:
    """Check a trainer's data, and return its eval sets."""
    named = held_out if isinstance(held_out, dict) else {"": held_out}
    eval_sets = [data for data in named.values() if data is not None]
    for data in eval_sets:
        check_data("eval_dataset", data)
    if train is not None:
        check_data("train_dataset", train)
        check_unrestored(train)
    return eval_sets


def check_held_out(train: Batches, held_out: Batches) -> None:
    """Stop if evaluation would be of samples that are trained on, unless it is of just those."""
    both = [each.data for each in (train, held_out) if isinstance(each, Loader)]
    if len(both) == 2 and not (both[0].index is both[1].index and both[0].ids is both[1].ids):
        refuse_overlap(*both, name="eval_dataset", remedy=_ON_PURPOSE)


def check_unrestored(data: Data) -> None:
    if isinstance(data, BaseLoader) and data.resumed:
        raise SettingsError(
            "train_dataset has a position of its own, which the trainer would not keep. Give it a "
            "new one, and resume with train(resume_from_checkpoint=...)."
        )


def set_accumulation(args: Any, data: object, options: Mapping[str, Any], wanted: int) -> None:
    """For `samples_per_step`. It comes before the trainer is set up, which reads the argument."""
    if args is None or not isinstance(data, Dataset):
        raise SettingsError("samples_per_step needs args, and a Dataset as train_dataset.")
    if getattr(args, "parallelism_config", None) is not None:
        raise SettingsError(
            "samples_per_step takes every process for a data-parallel rank. With a "
            "parallelism_config, get the accumulation from `vlmpack plan --samples-per-step`."
        )
    ranks = Ranks(args.process_index, args.world_size)
    settings = Loaders(args, ranks, options, label_logits=False).settings()
    shape = {"batch_size": args.per_device_train_batch_size, "samples_per_step": wanted}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Left out")  # the trainer's own loader will say so
        plan = Loader(data, **settings | shape).schedule.plan(0)
    chosen = round(plan.batches / plan.steps)
    if (given := args.gradient_accumulation_steps) not in (1, chosen):
        message = f"samples_per_step changes gradient_accumulation_steps from {given} to {chosen}."
        warnings.warn(message, VlmpackWarning, stacklevel=3)
    args.gradient_accumulation_steps = chosen


class Loaders:
    """The training loader of one trainer, and a loader for each set that it evaluates."""

    def __init__(
        self, args: Any, ranks: Ranks, options: Mapping[str, Any], label_logits: bool
    ) -> None:
        _refuse_unsafe(args, ranks)
        for name in options.keys() & _SET_BY.keys():
            raise SettingsError(f"Leave {name} out: in a trainer it comes from {_SET_BY[name]}.")
        self.ranks = ranks
        self._args = args
        self._options = dict(options)
        self._logits = "labels" if label_logits else "all"
        self._inherited: dict[str, Any] = {}
        self._latest: dict[object, tuple[Dataset, dict[str, Any], Loader]] = {}

    def train(self, data: Data) -> Batches:
        check_data("train_dataset", data)
        args = self._args
        shape = {
            "batch_size": args.per_device_train_batch_size,
            "grad_accum": args.gradient_accumulation_steps,
        }
        if isinstance(data, Dataset):
            loader = self._made("train", data, self.settings() | shape)
            return loader if self._options.get("prefetch") else _a_step_ahead(loader)
        if not isinstance(data, Sized) and args.max_steps <= 0:
            raise SettingsError(
                "A stream has no length, so the learning-rate schedule needs max_steps. Set it, "
                "or use vlmpack.load."
            )
        if self._options:
            raise SettingsError(
                f"train_dataset is packed already, which {', '.join(self._options)} cannot change. "
                "Give them where it is made, or give the trainer a Dataset."
            )
        self._checked("train_dataset", data, shape)
        if data.options.prefetch is None:
            _a_step_ahead(data)
        settings = vars(data.settings) | vars(data.options)
        inherited = (LOADER_OPTIONS & _FIELDS) - _SET_BY.keys()
        self._inherited = {name: settings[name] for name in inherited}
        return data

    def eval(self, data: Data) -> Batches:
        """Each sample once and as it is: a mixture's weights and `transform` are for training."""
        check_data("eval_dataset", data)
        shape = {"batch_size": self._args.per_device_eval_batch_size}
        if not isinstance(data, Dataset):
            return self._checked("eval_dataset", data, shape)
        return self._made(data, data, self.settings() | shape | {"transform": None})

    def settings(self) -> dict[str, Any]:
        args = self._args
        settings = {
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "shuffle": args.train_sampling_strategy != "sequential",
            "pin_memory": args.dataloader_pin_memory and args.device.type == "cuda",
            "logits": self._logits,
            "rank": self.ranks.rank,
            "world_size": self.ranks.world_size,
        }
        # The argument's default is 0, which would decode between steps instead of during them.
        if workers := args.dataloader_num_workers:
            settings["num_workers"] = workers
            if args.dataloader_prefetch_factor:
                settings["prefetch"] = workers * args.dataloader_prefetch_factor
        settings |= self._inherited | self._options
        if "max_tokens" not in settings:
            raise SettingsError("Give the trainer max_tokens, the length of a row, such as 4096.")
        return settings

    def _made(self, use: object, data: Dataset, settings: dict[str, Any]) -> Loader:
        """Planned once, unless the data or the arguments have changed since."""
        if use not in self._latest or self._latest[use][:2] != (data, settings):
            planned = data if use == "train" else replace(data, proportions=None, role="eval")
            self._latest[use] = data, settings, Loader(planned, **settings)
        return self._latest[use][2]

    def _checked(self, name: str, loader: Batches, shape: Mapping[str, int]) -> Batches:
        wanted = {**shape, "world_size": self.ranks.world_size, "rank": self.ranks.rank}
        found = vars(loader.settings) | {"rank": loader.rank}
        for setting, value in wanted.items():
            if found[setting] != value:
                raise SettingsError(
                    f"{name} has {setting}={found[setting]}, but the trainer "
                    f"has {value}, from {_SET_BY[setting]}. Make them equal, or give the trainer "
                    "the Dataset and max_tokens."
                )
        return loader


def _a_step_ahead(loader: Batches) -> Batches:
    """Trainer fetches all the batches of a step at once, and waits for those that are not ready."""
    if loader.options.num_workers and loader.options.depth < loader.settings.grad_accum:
        loader.options = replace(loader.options, prefetch=loader.settings.grad_accum)
    return loader


def _refuse_unsafe(args: Any, ranks: Ranks) -> None:
    if args.n_gpu > 1:
        raise SettingsError(
            f"One process sees {args.n_gpu} GPUs, so Trainer would use DataParallel, which slices "
            "images apart from their rows. Launch with torchrun, or show it one GPU with "
            "CUDA_VISIBLE_DEVICES."
        )
    if args.auto_find_batch_size:
        raise SettingsError(
            "auto_find_batch_size starts the data again after running out of memory but keeps the "
            "weights, so samples are trained on twice. Turn it off: max_tokens and max_images "
            "bound the memory of every batch."
        )
    if ranks.world_size > 1 and not args.average_tokens_across_devices:
        raise SettingsError(
            "average_tokens_across_devices=False gives the tokens of a rank with few labels more "
            "weight, and vlmpack always weighs them alike. Leave it on."
        )
