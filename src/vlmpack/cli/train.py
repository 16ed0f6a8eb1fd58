import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from vlmpack.cli.dry_run import HeldOut
from vlmpack.cli.flags import FlagsOf, Given, picked
from vlmpack.cli.output import print_json, say
from vlmpack.cli.shared import LENGTHS, READING, GroupSize, JsonFlag, ProcessorChoice, load_data
from vlmpack.data.options import BadRecordOptions, MeasureOptions
from vlmpack.errors import SettingsError, printable
from vlmpack.extras import require
from vlmpack.integrations.finetune.options import (
    ConfigOptions,
    LoraOptions,
    ModelOptions,
    RunOptions,
)
from vlmpack.loading.options import LoadOptions, ScheduleOptions
from vlmpack.options import names_of
from vlmpack.planning.settings import PlanOptions

_OWN = FlagsOf(ModelOptions, RunOptions, ConfigOptions, LoraOptions, HeldOut)
_READING = FlagsOf(
    ProcessorChoice, *READING, MeasureOptions, without=[*LENGTHS, "image_size", "image_tokens"]
)
# The config has its own names for the shape of a step, the seed and the workers.
_LOADING = FlagsOf(
    *(PlanOptions, GroupSize, ScheduleOptions, LoadOptions),
    without=["batch_size", "grad_accum", "seed", "dummy_video", "dummy_audio", *_READING.names],
)
_TRL_NAMES = {"dataset_name": "data", "dataset_config": "subset", "model_name_or_path": "model"}
_SWITCHES = {"true": True, "false": False}


class TrainCommand(TyperCommand):
    """Takes flags as TRL does too: `--lora_r 8`, `--use_peft false`, `--report_to a b`.

    Those that vlmpack does not declare go to the context, as `{name: value}`.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = {w: p for p in self.get_params(ctx) for w in (*p.opts, *p.secondary_opts)}
        groups: list[list[str]] = [[]]
        for word in args:
            if word.startswith("--"):
                groups.append(word.split("=", 1))
            else:
                groups[-1].append(word)
        own, ctx.obj = groups[0], {}
        for written, *values in groups[1:]:
            name = written[2:].replace("-", "_")
            name = _TRL_NAMES.get(name, name)
            flag = "--" + name.replace("_", "-")
            parameter: Any = known.get(flag)
            if parameter is None and not values:
                ctx.obj[name.removeprefix("no_")] = not name.startswith("no_")
            elif parameter is None:
                ctx.obj[name] = values if len(values) > 1 else values[0]
            elif parameter.secondary_opts and values and values[0].lower() in _SWITCHES:
                is_on = _SWITCHES[values[0].lower()] == (flag in parameter.opts)
                own += [(parameter.opts if is_on else parameter.secondary_opts)[0], *values[1:]]
            elif parameter.multiple and values:
                own += [f"{flag}={value}" for value in values]
            else:
                own += [flag, *values]
        return super().parse_args(ctx, own)


def train(
    context: typer.Context,
    own: Annotated[Given, _OWN],
    reading: Annotated[Given, _READING],
    loading: Annotated[Given, _LOADING],
    source: Annotated[
        str | None,
        typer.Argument(metavar="DATA", help="The data, or a YAML file of this command's options."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Fine-tune a model, by default with a LoRA. After a kill, the same command goes on.

    It runs SFT, DPO for preference pairs, or GRPO with --reward-funcs. Any other field of TRL's
    config for the method, or of PEFT's LoraConfig, is a flag too. For several GPUs, start it with:
    torchrun --nproc-per-node 8 -m vlmpack train

    Example: vlmpack train train.parquet --model HuggingFaceTB/SmolVLM-256M-Instruct
    """
    given = {**_from_argument(source), **context.obj, **own, **reading, **loading}
    if "max_group_size" in given:
        given["share_prefix"] = given.pop("max_group_size")
    if not (data := given.pop("data", None)):
        raise SettingsError("Give DATA, or a YAML file that names it under `data`.")
    with redirect_stdout(sys.stderr):  # trainers print, and standard output is for the result
        figures = _run(data, given)
    if figures is None:  # another process has it
        return
    if as_json:
        print_json(figures)
        return
    for name, key in (("loss", "eval_losses"), ("reward", "eval_rewards")):
        if found := list(figures.get(key, {}).values()):
            print(f"Held-out {name}: {found[0]:.4f} at first, {found[-1]:.4f} at the end.")
    print(printable(f"Trained up to step {figures['steps']:,}. Saved in {figures['output_dir']}"))


def _from_argument(source: str | None) -> Given:
    """A YAML file is a recipe if it lists `sources`, and else holds a run's options."""
    if source is None or not source.lower().endswith((".yaml", ".yml")):
        return {"data": source}
    from vlmpack.data.recipe import read_yaml

    document = read_yaml(Path(source).expanduser())
    if not isinstance(document, dict) or "sources" in document:
        return {"data": source}
    named = {str(key).replace("-", "_"): v for key, v in document.items() if v is not None}
    return {_TRL_NAMES.get(name, name): value for name, value in named.items()}


def _run(source: Any, given: Given) -> dict[str, Any] | None:
    model = ModelOptions(**picked(given, *names_of(ModelOptions)))
    lora = LoraOptions(**picked(given, *names_of(LoraOptions)))
    config = ConfigOptions(**picked(given, *names_of(ConfigOptions)))
    choices = RunOptions(**picked(given, *names_of(RunOptions)))
    split = HeldOut(**picked(given, *names_of(HeldOut))).given()
    if split and (choices.eval_data or choices.eval_split):
        raise SettingsError(f"Give --eval-data or --eval-split, or {', '.join(split)}, not both.")
    require("trl", extra="trl", needed_by="vlmpack train")
    if model.use_peft:
        require("peft", extra="lora", needed_by="A LoRA")
    from vlmpack.integrations.finetune import run as running
    from vlmpack.integrations.finetune.passed_on import check_names

    declared = [*_OWN.names, *_READING.names, *_LOADING.names]
    check_names(given, declared)
    passed_on = {name: value for name, value in given.items() if name not in declared}
    reading = picked(given, *_READING.names)
    loading = picked(given, *_LOADING.names, *names_of(BadRecordOptions), "allow_overlap")
    lengths = loading
    if (length := passed_on.pop("max_length", None)) is not None:  # a sample's, as in TRL
        loading["max_sample_tokens"] = length = int(length) if str(length).isdigit() else length
        reading, lengths = {"overlong": "cut", **reading}, loading | {"max_tokens": length}
    if "processor" not in reading:
        hub = {"revision": model.model_revision} if model.model_revision else {}
        reading["processor_kwargs"] = {**hub, **reading.get("processor_kwargs", {})} or None

    asked, rewards = choices.method, running.reward_functions(choices.reward_funcs)
    if rewards:
        asked, reading = asked or "grpo", {"prompts_only": True, **reading}
    method, data = running.method_for(load_data(source, reading, lengths, model.model), asked)
    if choices.eval_data or choices.eval_split:
        # DATA's own split and subset need not exist in other data.
        apart = ("split", "subset", "revision") if choices.eval_data else ()
        reading = {k: v for k, v in reading.items() if k not in apart}
        evaluated = load_data(
            choices.eval_data or source,
            reading | {"split": choices.eval_split},
            lengths,
            model.model,
        )
        held_out: Any = running.method_for(evaluated, method)[1]
    else:
        evaluates = passed_on.get("eval_strategy") not in ("no", False)
        data, held_out = running.hold_out(
            data, split if evaluates else {"eval_size": 0}, config.seed
        )
    run = running.TrainJob(
        model=model, lora=lora, config=config, passed_on=passed_on, loading=loading, rewards=rewards
    )
    return running.train(run, method, data, held_out, say)
