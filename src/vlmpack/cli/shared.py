"""The arguments that several commands share, and the data and settings that they stand for."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vlmpack.cli.flags import FlagsOf, Given, picked
from vlmpack.cli.output import say
from vlmpack.data.options import MeasureOptions
from vlmpack.errors import SettingsError
from vlmpack.models.options import EncodeOptions
from vlmpack.options import Count, Options, names_of, option
from vlmpack.planning.settings import Budgets, PlanSettings
from vlmpack.sources.limits import Limits
from vlmpack.sources.media.options import MediaOptions
from vlmpack.sources.records.options import RecordOptions
from vlmpack.sources.storage.options import StorageOptions

if TYPE_CHECKING:
    from vlmpack.data.dataset import Dataset

DEFAULT_PROCESSOR = "HuggingFaceTB/SmolVLM-256M-Instruct"
DATA_HELP = "A file, folder, glob, URL, hub name or YAML recipe."
LENGTHS = ("max_tokens", "max_images")  # both budgets, and what `overlong` shortens to


class ProcessorChoice(Options):
    """Processor"""

    processor: str | None = option(
        None, "A model's name or folder.", unset=f"that of --model, else {DEFAULT_PROCESSOR}"
    )
    image_size: Count | None = option(
        None, "Use square images of this size, with --processor as the tokenizer."
    )
    image_tokens: Count | None = option(None, "The tokens for each such square image.")


class AnyOption(Options):
    """Records"""

    option: Mapping[str, Any] | None = option(None, "Any option of `vlmpack.load`, by its keyword.")


class GroupSize(Options):
    """Budgets"""

    max_group_size: Count | None = option(None, "Share prefixes among at most this many samples.")


READING = (EncodeOptions, RecordOptions, MediaOptions, StorageOptions, Limits)
_SOURCE = (ProcessorChoice, *READING, AnyOption)

DataArgument = Annotated[str, typer.Argument(metavar="DATA", help=DATA_HELP)]
OptionalData = Annotated[str | None, typer.Argument(metavar="DATA", help=DATA_HELP)]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
ModelFlag = Annotated[str, typer.Option(help="A model's name on the hub, or its folder.")]
JsonFileFlag = Annotated[Path | None, typer.Option(help="Write the result to a JSON file.")]
DeviceFlag = Annotated[str | None, typer.Option(help="Default: cuda if there is one.")]
DtypeFlag = Annotated[str, typer.Option(help="float32, bfloat16, float16 or auto.")]
SourceFlags = Annotated[Given, FlagsOf(*_SOURCE)]
DataFlags = Annotated[Given, FlagsOf(*_SOURCE, MeasureOptions, without=LENGTHS)]
OverlongFlags = Annotated[Given, FlagsOf(MeasureOptions, only=LENGTHS)]
BudgetFlags = Annotated[Given, FlagsOf(Budgets, GroupSize)]


def load_options(flags: Given, budgets: Given | None = None) -> Given:
    """The flags as keywords of `load`."""
    others = flags.get("option", {})
    for name, remedy in (("source", "as DATA"), ("processor", "with --processor")):
        if name in others:
            raise SettingsError(f"--option cannot set the {name}. Give it {remedy}.")
    apart = names_of(ProcessorChoice, AnyOption)
    options = {name: value for name, value in flags.items() if name not in apart} | others
    shortens = options.get("overlong") not in (None, "skip")
    return {**picked(budgets or {}, *LENGTHS * shortens), **options}


def chosen_processor(flags: Given, model: str | None = None) -> Any:
    if (name := flags.get("processor", model)) is None:
        say(f"No --processor given: using {(name := DEFAULT_PROCESSOR)}.")
    if not (fixed := picked(flags, "image_size", "image_tokens")):
        return name
    from vlmpack.models import FixedImageProcessor

    return FixedImageProcessor(name, **fixed)


def load_data(source: Any, flags: Given, budgets: Given, model: str | None = None) -> "Dataset":
    """`budgets` count only with --overlong. The processor is `model`'s unless one is given."""
    from vlmpack.data.load import load

    return load(source, chosen_processor(flags, model), **load_options(flags, budgets))


def only_for_overlong(limits: Given, flags: Given) -> Given:
    if limits and "overlong" not in load_options(flags):
        raise SettingsError("The index holds for any budgets: give them only with --overlong.")
    return limits


def plan_settings(given: Given) -> PlanSettings:
    if "max_tokens" not in given:
        raise SettingsError("Give --max-tokens, the length of a row, such as 4096.")
    return PlanSettings(**given)
