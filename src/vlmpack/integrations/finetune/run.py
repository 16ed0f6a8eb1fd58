"""Set up TRL's trainer for a dataset and a model, run it, and save the result."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import transformers

from vlmpack.data.dataset import Dataset
from vlmpack.data.trees import count_trees
from vlmpack.errors import DataError, SettingsError, VlmpackError
from vlmpack.integrations.finetune import output_folder, rewarded
from vlmpack.integrations.finetune.model import load_model, lora_config, precision
from vlmpack.integrations.finetune.options import REWARDED, ConfigOptions, LoraOptions, ModelOptions
from vlmpack.integrations.finetune.passed_on import config_class, sort_fields
from vlmpack.integrations.finetune.progress import ProgressLines
from vlmpack.integrations.schedule import count_steps

_LORA_RATE, _LORA_SFT_RATE = 1e-5, 1e-4  # a LoRA learns too slowly at TRL's rates
_MOST_HELD_OUT = 500


@dataclass(frozen=True, kw_only=True)
class TrainJob:
    """`passed_on` are fields of TRL's and PEFT's configs, and `loading` keywords of the trainer."""

    model: ModelOptions
    lora: LoraOptions
    config: ConfigOptions
    passed_on: Mapping[str, Any]
    loading: Mapping[str, Any]
    rewards: Mapping[str, Callable[..., Any]]


def reward_functions(names: Sequence[str]) -> dict[str, Callable[..., Any]]:
    """By the names that were given, in their order."""
    return {name: rewarded.reward_function(name) for name in names}


def method_for(data: Dataset, asked: str | None) -> tuple[str, Dataset]:
    """The method, and the samples that it can train on."""
    if asked in REWARDED:
        return asked, data
    pairs = count_trees(data).pairs
    if asked is None and 0 < pairs < len(data):
        raise DataError(
            f"{pairs:,} of {len(data):,} samples are preference pairs. To train on the pairs "
            "alone, give --method dpo. To train on the others alone, give --method sft."
        )
    method = asked or ("dpo" if pairs else "sft")
    if method == "dpo" and not pairs:
        raise DataError("DPO needs preference pairs, and there is no chosen and rejected answer.")
    if 0 < pairs < len(data):
        data = data.filter(lambda sample: sample.is_pair == (method == "dpo"))
    return method, data


def hold_out(data: Dataset, split: Mapping[str, Any], seed: int) -> tuple[Dataset, Dataset | None]:
    """`split` are keywords of `Dataset.split`. By default, one sample in 20 is held out."""
    with warnings.catch_warnings():
        if not split.keys() & {"eval_size", "eval_fraction"}:
            split = {**split, "eval_size": min(len(data) // 20, _MOST_HELD_OUT)}
            warnings.filterwarnings("ignore", "The eval side has")  # nobody asked for this size
        if not (split.get("eval_size") or split.get("eval_fraction")):
            return data, None
        train, held_out = data.split(**split, seed=seed)
    return (train, held_out) if len(held_out) else (data, None)


def train(
    run: TrainJob, method: str, data: Dataset, held_out: Dataset | None, say: Callable[[str], None]
) -> dict[str, Any] | None:
    """Train, or go on after a kill, and save. The main process gets the figures."""
    theirs, of_peft = sort_fields(run.passed_on, method)
    if not run.model.use_peft and (unused := {**run.lora.given(), **of_peft}):
        raise SettingsError(f"{', '.join(unused)} would go unused without a LoRA. Leave it out.")
    # No loader's state is saved with rewards, which would tell if the data had changed.
    of_rewards = {"reward_funcs": list(run.rewards), **data.fingerprint} if run.rewards else {}
    identity = output_folder.lasting(
        {"method": method, **theirs, **of_peft, "loss_reduction": run.loading.get("loss_reduction")}
        | of_rewards
        | {
            name: v
            for group in (run.model, run.lora, run.config)
            for name, v in vars(group).items()
        }
    )
    folder = Path(run.config.output_dir).expanduser()
    checkpoint = output_folder.checkpoint_for(folder, identity, run.config.resume_from_checkpoint)

    defaults = _defaults(run, method, theirs, evaluates=held_out is not None)
    defaults["eval_on_start"] &= checkpoint is None
    try:
        trainer = _trainer(run, method, defaults | theirs, of_peft, data, held_out)
    except VlmpackError:
        raise
    except ValueError as error:  # how TRL, PEFT and transformers refuse a setting
        raise SettingsError(f"Cannot set up the trainer: {error}") from error
    args, is_main = trainer.args, trainer.is_world_process_zero()
    say = say if is_main else lambda _: None
    _set_intervals(trainer, theirs)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(ProgressLines(say))
    say(
        _describe(trainer, method, data, held_out)
        + f" Going on from {checkpoint}." * bool(checkpoint)
    )

    trainer.accelerator.wait_for_everyone()  # until all have read the earlier record
    if args.should_save:
        output_folder.record(folder, identity)
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    figure, plural = ("reward", "rewards") if run.rewards else ("loss", "losses")
    if held_out is not None and trainer.state.global_step not in _evaluated(trainer, figure):
        trainer.evaluate()
    trainer.save_state()
    trainer.accelerator.end_training()
    figures = {"method": method, "samples": len(data), "held_out": len(held_out or ())}
    figures |= {"steps": trainer.state.global_step, f"eval_{plural}": _evaluated(trainer, figure)}
    return figures | {"output_dir": str(folder)} if is_main else None


def _defaults(
    run: TrainJob, method: str, given: Mapping[str, Any], evaluates: bool
) -> dict[str, Any]:
    """The config's fields, but for those that are passed on."""
    config = {name: value for name, value in asdict(run.config).items() if value is not None}
    config.pop("resume_from_checkpoint", None)
    in_rows = "max_tokens" in run.loading
    batch_size = config.setdefault("per_device_train_batch_size", 1 if in_rows else 8)
    if run.model.use_peft:
        config.setdefault("learning_rate", _LORA_SFT_RATE if method == "sft" else _LORA_RATE)
    strategy = "steps" if "eval_steps" in given else "epoch"
    return {
        **precision(given),
        **config,
        "per_device_eval_batch_size": batch_size,
        "eval_strategy": strategy if evaluates else "no",
        "eval_on_start": evaluates,
        **({"num_generations_eval": 1} if run.rewards else {"max_length": None}),
        "save_total_limit": 2,
        "logging_first_step": True,
        "logging_nan_inf_filter": False,  # which would hide a spoilt run
        "disable_tqdm": True,
    }


def _trainer(
    run: TrainJob,
    method: str,
    fields: dict[str, Any],
    of_peft: Mapping[str, Any],
    data: Dataset,
    held_out: Dataset | None,
) -> Any:
    loading = dict(fields.pop("model_init_kwargs", None) or {})
    if fields.get("trust_remote_code"):
        loading["trust_remote_code"] = True
    if run.rewards:
        fields["chat_template_kwargs"] = dict(data.family.options.chat_template_kwargs or {})
    args = config_class(method)(**fields)  # first, as DeepSpeed changes how a model is loaded
    transformers.set_seed(args.seed)
    model = load_model(run.model, bf16=args.bf16, **loading)
    keywords = {"args": args, "train_dataset": data, "eval_dataset": held_out, **run.loading}
    if run.model.use_peft:
        frozen = run.model.freeze_vision_tower
        of_peft = {"revision": run.model.model_revision, **of_peft}
        keywords["peft_config"] = lora_config(model, run.lora, freeze_tower=frozen, **of_peft)
    if run.rewards:
        if args.beta and not run.model.use_peft:  # for the reference, which TRL loads itself
            own = {"revision": run.model.model_revision, "dtype": model.dtype}
            args.model_init_kwargs = own | loading
        return rewarded.trainer_for(method, model, list(run.rewards.values()), **keywords)
    if method == "sft":
        from vlmpack.integrations.hf_trainer.sft import SFTTrainer

        return SFTTrainer(model, **keywords)
    from vlmpack.integrations.hf_trainer.dpo import DPOTrainer

    return DPOTrainer(model, None if run.model.use_peft else copy.deepcopy(model), **keywords)


def _describe(trainer: Any, method: str, data: Dataset, held_out: Dataset | None) -> str:
    args, model = trainer.args, trainer.model
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    dtype = "bfloat16" if args.bf16 else "float16" if args.fp16 else str(model.dtype)
    return (
        f"{method.upper()} of {'a LoRA with ' * hasattr(model, 'peft_config')}{trained:,} weights, "
        f"in {dtype.removeprefix('torch.')} on {args.world_size} x {args.device.type}: "
        f"{len(data):,} samples, and {len(held_out or ()):,} held out."
    )


def _set_intervals(trainer: Any, given: Mapping[str, Any]) -> None:
    """TRL's intervals would leave a short run with few logs and no checkpoint."""
    args = trainer.args
    if (steps := args.max_steps) <= 0 and hasattr(trainer, "train_loader"):
        steps = count_steps(trainer.train_loader, args.num_train_epochs)
    elif steps <= 0:
        batches = len(trainer.get_train_dataloader()) * args.num_train_epochs
        steps = int(batches / args.gradient_accumulation_steps)
    for name, times in (("save_steps", 10), ("logging_steps", 50)):
        if name not in given:
            setattr(args, name, min(getattr(args, name), max(steps // times, 1)))


def _evaluated(trainer: Any, figure: str) -> dict[int, float]:
    logs, name = trainer.state.log_history, f"eval_{figure}"
    return {entry["step"]: entry[name] for entry in logs if entry.get(name) is not None}
