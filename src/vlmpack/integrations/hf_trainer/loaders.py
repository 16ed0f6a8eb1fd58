"""Make a trainer's Loaders from its TrainingArguments, or check ready ones against them."""

from collections.abc import Mapping, Sized
from copy import copy
from dataclasses import dataclass, replace
from inspect import signature
from math import gcd
from typing import TYPE_CHECKING, Any

from vlmpack.compat import deepspeed_offloads_only_last_pass
from vlmpack.data.dataset import Dataset
from vlmpack.data.overlap import refuse_overlap
from vlmpack.distributed.ranks import Ranks
from vlmpack.errors import SettingsError
from vlmpack.integrations.hf_trainer.padded_batches import budgets_of_largest
from vlmpack.integrations.hf_trainer.speedups import needs_dense_mask
from vlmpack.integrations.hf_trainer.trl_stream import ExampleSteps, Streamed
from vlmpack.loading.base import BaseLoader
from vlmpack.loading.indexed.loader import Loader
from vlmpack.loading.options import LoadOptions, ScheduleOptions
from vlmpack.loading.preparing import Preparation, prepare_model
from vlmpack.models.attention.isolation import needs_of
from vlmpack.models.wrappers import transformers_model
from vlmpack.options import names_of
from vlmpack.planning.epoch.mixture import Proportions
from vlmpack.planning.settings import BY_LENGTH, UNPACKED, PlanOptions

if TYPE_CHECKING:  # it needs `datasets`
    from vlmpack.integrations.hf_trainer.trl_data import TrlData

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
_SHARING = frozenset(("share_prefix", "share_media"))
_CHOSEN = _SHARING | {"max_tokens", "max_images", "strategy"}
_ON_PURPOSE = "To evaluate on training data on purpose, pass allow_overlap=True."
_FIELDS = set(names_of(PlanOptions, LoadOptions))
_PARAMETERS = signature(Loader).parameters.keys() - {"data", "model", "options"}
LOADER_OPTIONS = frozenset(_FIELDS | _PARAMETERS | set(names_of(ScheduleOptions)))


def check_data(name: str, data: object) -> None:
    if not isinstance(data, Dataset | BaseLoader | Streamed):
        raise SettingsError(
            f"{name} must be what vlmpack.load returns, a Loader or a stream, not a "
            f"{type(data).__name__}. Call vlmpack.load(source, processor) first."
        )


def eval_sets(held_out: Any) -> list[Any]:
    named = held_out if isinstance(held_out, dict) else {"": held_out}
    return [data for data in named.values() if data is not None]


def check_datasets(train: Any, held_out: Any, collator: Any) -> None:
    if collator is not None:
        raise SettingsError(
            "vlmpack collates its own rows, so data_collator would go unused. Leave it out; to "
            "augment images, pass transform."
        )
    for data in eval_sets(held_out):
        check_data("eval_dataset", data)
    if train is not None:
        check_data("train_dataset", train)
        check_unrestored(train)


def check_held_out(train: Batches, held_out: Batches, examples: "TrlData | None") -> None:
    """Stop if evaluation would be of samples that are trained on, unless it is of just those."""
    both = [each.data for each in (train, held_out) if isinstance(each, Loader)]
    if len(both) == 2 and not (both[0].index is both[1].index and both[0].ids is both[1].ids):
        refuse = refuse_overlap if examples is None else examples.refuse_overlap
        refuse(*both, name="eval_dataset", remedy=_ON_PURPOSE)


def check_unrestored(data: Data) -> None:
    if isinstance(data, BaseLoader) and data.resumed:
        raise SettingsError(
            "train_dataset has a position of its own, which the trainer would not keep. Give it a "
            "new one, and resume with train(resume_from_checkpoint=...)."
        )


@dataclass(kw_only=True)
class Loaders:
    """The training loader of one trainer, and a loader for each set that it evaluates.

    The batch size counts samples, as in a stock trainer, unless the user gives `max_tokens` for a
    vlmpack Dataset: it then counts rows.
    """

    trainer: Any
    ranks: Ranks
    options: Mapping[str, Any]  # the user's
    examples: "TrlData | None"
    packed_attention: bool
    label_logits: bool
    pairs: bool
    shares_scored: bool = False  # whether the loss can count a shared token for each sample
    why_unpacked: str | None = None

    def __post_init__(self) -> None:
        _refuse_unsafe(self.trainer.args, self.ranks)
        for name in self.options.keys() & _SET_BY.keys():
            raise SettingsError(f"Leave {name} out: in a trainer it comes from {_SET_BY[name]}.")
        self._inherited: dict[str, Any] = {}
        self._latest: dict[object, tuple[Any, dict[str, Any], Batches]] = {}

    def train(self, data: Any) -> Batches:
        args = self.trainer.args
        shape = {
            "batch_size": args.per_device_train_batch_size,
            "grad_accum": args.gradient_accumulation_steps,
        }
        if not isinstance(data, Sized) and args.max_steps <= 0:
            raise SettingsError(
                "A stream has no length, so the learning-rate schedule needs max_steps. Set it, "
                "or use vlmpack.load."
            )
        if not isinstance(data, BaseLoader):
            return self._made("train", data, shape)
        if self.options:
            raise SettingsError(
                f"train_dataset is packed already, which {', '.join(self.options)} cannot change. "
                "Give them where it is made, or give the trainer a Dataset."
            )
        self._checked("train_dataset", data, {} if data._asked.samples_per_step else shape)
        settings = vars(data.settings) | vars(data.options)
        self._inherited = {name: settings[name] for name in _FIELDS - _SET_BY.keys()}
        return _a_step_ahead(data)

    def eval(self, data: Any, *, predicts: bool = False) -> Batches:
        """Each sample once and as it is: a mixture's weights and `transform` are for training."""
        shape = {"batch_size": self.trainer.args.per_device_eval_batch_size}
        if isinstance(data, BaseLoader):
            return self._checked("eval_dataset", data, shape)
        return self._made((id(data), predicts), data, shape, predicts=predicts)

    def _made(
        self, use: object, data: Any, shape: dict[str, int], *, predicts: bool = False
    ) -> Batches:
        """Planned once, unless the data or the arguments have changed since."""
        asked = self._from_arguments() | shape | self._inherited | dict(self.options)
        latest = self._latest.get(use)
        if latest is None or latest[0] is not data or latest[1] != asked:
            made = self._new(data, asked, is_training=use == "train", predicts=predicts)
            self._latest[use] = latest = data, asked, made
        return latest[2]

    def _new(
        self, data: Any, asked: dict[str, Any], *, is_training: bool, predicts: bool
    ) -> Batches:
        prepared: Preparation | None = None
        counts_samples = self.examples is not None or isinstance(data, Streamed)

        def loader_for(data: Dataset, **fixed: Any) -> Loader:
            nonlocal prepared  # an iterable's steps each have a Loader, which another thread makes
            by_samples = counts_samples or "max_tokens" not in asked
            prepared = prepared or self._prepared(data, asked, by_samples=by_samples)
            data = replace(data, family=prepared.family)
            if by_samples:
                settings = self._by_samples(data, asked, dict(prepared.chosen), predicts)
            else:
                settings = {k: v for k, v in prepared.chosen.items() if k in _SHARING} | asked
            if "samples_per_step" in self.options and not self.trainer.is_deepspeed_enabled:
                settings["grad_accum"] = 1
            if "pad_to_multiple_of" not in settings and settings.get("strategy") != BY_LENGTH:
                settings["pad_to_multiple_of"] = gcd(self._multiple, settings["max_tokens"])
            if is_training:
                loader = Loader(self._whole_batches(data, asked), **settings | fixed)
                loader._automatic = _CHOSEN - asked.keys()  # a resumed run keeps its rows
                _a_step_ahead(loader)
                return loader
            settings |= {"transform": None, "samples_per_step": None, "grad_accum": 1}
            return Loader(replace(data, proportions=None, role="eval"), **settings | fixed)

        if isinstance(data, Streamed):
            return ExampleSteps(data, self._samples_per_step(asked), loader_for)
        if self.examples is None or isinstance(data, Dataset):
            check_data("train_dataset" if is_training else "eval_dataset", data)
            return loader_for(data)
        per_step = self._samples_per_step(asked) if is_training else None
        return self.examples.loader(data, loader_for, per_step)

    def _whole_batches(self, data: Dataset, asked: Mapping[str, Any]) -> Dataset:
        """TRL's `dataloader_drop_last`. Other samples are left out in each epoch."""
        if self.examples is None or not self.trainer.args.dataloader_drop_last:
            return data
        kept = len(data) - len(data) % (asked["batch_size"] * self.ranks.world_size)
        if kept in (0, len(data)):
            return data
        share = Proportions(names=("dataset",), amounts=(kept / len(data),), by="repeats")
        return replace(data, proportions=share)

    def _from_arguments(self) -> dict[str, Any]:
        args = self.trainer.args
        settings = {
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "shuffle": args.train_sampling_strategy != "sequential",
            "pin_memory": args.dataloader_pin_memory and args.device.type == "cuda",
            "logits": "labels" if self.label_logits else "all",
            "rank": self.ranks.rank,
            "world_size": self.ranks.world_size,
        }
        if self.examples is not None:  # a quicker resize can be a grey level off TRL's
            settings["pixels"] = "exact"
        # The argument's default is 0, which would decode between steps instead of during them.
        if workers := args.dataloader_num_workers:
            settings["num_workers"] = workers
            if args.dataloader_prefetch_factor:
                settings["prefetch"] = workers * args.dataloader_prefetch_factor
        return settings

    @property
    def _multiple(self) -> int:
        return getattr(self.trainer.args, "pad_to_multiple_of", None) or 1

    def _samples_per_step(self, asked: Mapping[str, Any]) -> int:
        usual = asked["batch_size"] * asked.get("grad_accum", 1) * self.ranks.world_size
        return int(asked.get("samples_per_step") or usual)

    def _prepared(self, data: Dataset, asked: dict[str, Any], *, by_samples: bool) -> Preparation:
        if not self.packed_attention:
            family = copy(data.family)
            if (model := transformers_model(self.trainer.model)) is not None:  # for the plan
                limit = needs_of(model.config).fixed_rope_length
                family.needs = replace(family.needs, fixed_rope_length=limit)
            return Preparation(family=family, chosen={})
        given = {name: asked[name] for name in asked.keys() - {"batch_size"}}
        if by_samples:
            given["samples_per_step"] = self._samples_per_step(asked)
        else:  # the user's rows are packed, or the model is refused
            given.setdefault("strategy", PlanOptions.strategy)
        found = prepare_model(self.trainer.model, data.family, given, data)
        self.why_unpacked = found.why_unpacked
        return found

    def _by_samples(
        self, data: Dataset, asked: dict[str, Any], exact: dict[str, Any], predicts: bool
    ) -> dict[str, Any]:
        """A stock trainer's step, in rows within its largest batch, with all on that is exact."""
        strategy = asked.get("strategy") or exact.get("strategy")
        has_scored_images = self.examples is not None and self.examples.scores_images
        if has_scored_images and (predicts or not self.shares_scored):
            if asked.get("share_prefix") and not predicts:
                raise SettingsError(
                    "The images' tokens have loss, and this loss cannot count a shared token for "
                    "each sample. Leave out share_prefix, or set assistant_only_loss."
                )
            asked = asked | {"share_prefix": False}
        # A dense mask takes memory in the square of a row's length.
        has_rows = strategy in UNPACKED or (
            strategy != BY_LENGTH and needs_dense_mask(self.trainer.model)
        )
        rows, samples = (asked["batch_size"], 1) if has_rows else (1, asked["batch_size"])
        if "max_tokens" in asked:
            rows, budgets = rows if strategy in UNPACKED else 1, {}
        else:
            budgets = budgets_of_largest(data, samples, pairs=self.pairs)
            multiple = asked.get("pad_to_multiple_of") or self._multiple
            budgets["max_tokens"] += -budgets["max_tokens"] % multiple
        step = {"batch_size": rows, "samples_per_step": self._samples_per_step(asked)}
        if not self.trainer.is_deepspeed_enabled:  # whose engine counts on its accumulation
            step["grad_accum"] = 1
        else:
            _refuse_lost_passes(self.trainer)
        return exact | budgets | asked | step

    def _checked(self, name: str, loader: Batches, shape: Mapping[str, int]) -> Batches:
        wanted = {**shape, "world_size": self.ranks.world_size, "rank": self.ranks.rank}
        found = vars(loader._asked) | {"rank": loader.rank, "world_size": loader.world_size}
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
    if loader.options.num_workers and loader.options.prefetch is None:
        start = loader.next_pass()
        passes = -(-(start.batches or 0) // (start.steps or 1)) or loader.settings.grad_accum
        loader.options = replace(loader.options, prefetch=max(passes, loader.options.depth))
    return loader


def _refuse_lost_passes(trainer: Any) -> None:
    """A step of a set number of samples may take several passes, even with no accumulation."""
    config = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
    device = config.get_value("zero_optimization.offload_optimizer.device", "none")
    is_offloaded = device != "none" and not config.is_zero3()
    is_single = trainer.args.gradient_accumulation_steps == 1
    if is_offloaded and is_single and deepspeed_offloads_only_last_pass():
        raise SettingsError(
            "With an offloaded optimizer and gradient_accumulation_steps=1, ZeRO-1 or 2 before "
            "DeepSpeed 0.19 trains on only the last pass of a step, and a step may take several. "
            "Upgrade DeepSpeed, or halve the batch size and set gradient_accumulation_steps=2."
        )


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
