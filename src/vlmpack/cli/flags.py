"""The flags that several commands share, declared once as groups."""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vlmpack.cli.output import say
from vlmpack.errors import SettingsError

if TYPE_CHECKING:
    from vlmpack.data.dataset import Dataset
    from vlmpack.planning import PlanSettings

DEFAULT_PROCESSOR = "HuggingFaceTB/SmolVLM-256M-Instruct"
DATA_HELP = "A file, folder, glob, URL, hub name or YAML recipe."

DataArgument = Annotated[str, typer.Argument(metavar="DATA", help=DATA_HELP)]
OptionalData = Annotated[str | None, typer.Argument(metavar="DATA", help=DATA_HELP)]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _flag(panel: str) -> Callable[..., Any]:
    return lambda text, *names, **more: typer.Option(
        *names, help=text, rich_help_panel=panel, **more
    )


_reading, _model, _budget, _step = map(_flag, ("Reading", "Processor", "Budgets", "Steps"))
_pairs = {"metavar": "KEY=VALUE"}
_Number = int | None
_Words = list[str] | None


@dataclass(frozen=True, kw_only=True)
class SourceFlags:
    """What to read, and for which model."""

    processor: Annotated[
        str | None, _model(f"A model name or folder. Default: {DEFAULT_PROCESSOR}.")
    ] = None
    processor_kwargs: Annotated[
        _Words, _model("A processor setting, such as do_image_splitting=false.", **_pairs)
    ] = None
    image_size: Annotated[
        _Number, _model("Use square images of this size, with --processor as the tokenizer.")
    ] = None
    image_tokens: Annotated[_Number, _model("Tokens for each such square image.")] = None
    train_on: Annotated[str | None, _model("assistant (the default), last or all.")] = None
    allow_special_tokens: Annotated[_Words, _model("A special token that text may hold.")] = None
    chat_template_kwargs: Annotated[
        _Words, _model("A variable of the template, as enable_thinking=false.", **_pairs)
    ] = None
    keep_reasoning: Annotated[
        bool, _model("Train each answer with its reasoning.", "--keep-reasoning")
    ] = False
    rescale_boxes: Annotated[
        bool, _model("Rescale bbox_2d and point_2d for the model.", "--rescale-boxes")
    ] = False
    max_pixels: Annotated[_Number, _model("The most pixels that an image is resized to.")] = None
    min_pixels: Annotated[_Number, _model("The fewest pixels that an image is resized to.")] = None
    tiling: Annotated[bool | None, _model("Cut images into tiles.")] = None
    fps: Annotated[float | None, _model("The frames to take of each second of video.")] = None
    num_frames: Annotated[_Number, _model("The frames to take of each video.")] = None
    max_frames: Annotated[_Number, _model("The most frames to take of a video.")] = None
    video_max_pixels: Annotated[_Number, _model("The most pixels in a resized frame.")] = None
    video_min_pixels: Annotated[_Number, _model("The fewest pixels in a resized frame.")] = None
    total_pixels: Annotated[_Number, _model("The most pixels in all of a video's frames.")] = None
    layout: Annotated[str | None, _reading("The records' layout, if not detected.")] = None
    columns: Annotated[_Words, _reading("A column's name, as question=prompt.", **_pairs)] = None
    roles: Annotated[_Words, _reading("A role's name, as customer=user.", **_pairs)] = None
    image_root: Annotated[str | None, _reading("The folder that image paths start from.")] = None
    allow_urls: Annotated[bool, _reading("Fetch images given as URLs.", "--allow-urls")] = False
    split: Annotated[str | None, _reading("The split of a hub or saved dataset.")] = None
    subset: Annotated[str | None, _reading("A hub subset, a sheet, or catalogue entries.")] = None
    revision: Annotated[str | None, _reading("A hub dataset's branch, tag or commit.")] = None
    encoding: Annotated[str | None, _reading("The text encoding, if not detected.")] = None
    delimiter: Annotated[str | None, _reading("The CSV delimiter, if not detected.")] = None
    caption_prompt: Annotated[_Words, _reading("A prompt for caption tables.")] = None
    system: Annotated[str | None, _reading("The system prompt of samples with none.")] = None
    loss_weight: Annotated[float | None, _reading("Multiplies every loss weight.")] = None
    answers: Annotated[str | None, _reading("For lists: majority, first, all or json.")] = None
    join_choices: Annotated[
        bool, _reading("Add the hint and the choices to the question.", "--join-choices")
    ] = False
    markers: Annotated[_Words, _reading("More text that stands for an image.")] = None
    numbered_markers: Annotated[
        bool, _reading("Put the second image at <image2>, and so on.", "--numbered-markers")
    ] = False
    min_rating: Annotated[float | None, _reading("Keep turns rated at least this.")] = None
    ignore_fields: Annotated[_Words, _reading("A field to pass over knowingly.")] = None
    option: Annotated[
        _Words, _reading("Any other option of vlmpack.load, as max_depth=200.", **_pairs)
    ] = None

    def options(self) -> dict[str, Any]:
        """The flags that were given, as keyword arguments of `load`."""
        given = {
            field.name: value
            for field in fields(self)
            if (value := getattr(self, field.name)) is not field.default
        }
        for name in ("columns", "roles", "processor_kwargs", "chat_template_kwargs", "option"):
            if name in given:
                given[name] = _parse_pairs(
                    name, given[name], typed=name not in ("columns", "roles")
                )
        for name in ("processor", "image_size", "image_tokens"):
            given.pop(name, None)
        others = given.pop("option", {})
        for name, remedy in (("source", "as DATA"), ("processor", "with --processor")):
            if name in others:
                raise SettingsError(f"--option cannot set the {name}. Give it {remedy}.")
        return {**given, **others}

    def chosen_processor(self) -> Any:
        if self.processor is None:
            say(f"No --processor given: using {DEFAULT_PROCESSOR}.")
        name = self.processor or DEFAULT_PROCESSOR
        if not (fixed := given_flags(self, "image_size", "image_tokens")):
            return name
        from vlmpack.models import FixedImageProcessor

        return FixedImageProcessor(name, **fixed)


@dataclass(frozen=True, kw_only=True)
class DataFlags(SourceFlags):
    """The source flags, plus those of commands that measure the data."""

    on_error: Annotated[str | None, _reading("At a bad record: skip (default) or raise.")] = None
    max_bad_fraction: Annotated[
        float | None, _reading("Stop if more than this share is bad. Default: 0.5.")
    ] = None
    overlong: Annotated[str | None, _reading("Over --max-tokens: cut, divide or fewer_frames.")] = (
        None
    )
    num_workers: Annotated[_Number, _reading("Processes that share the measuring.")] = None

    def load(self, source: str, limits: "BudgetFlags | OverlongFlags", **more: Any) -> "Dataset":
        from vlmpack.data.load import load

        if self.overlong:
            more |= given_flags(limits, "max_tokens", "max_images")
        elif isinstance(limits, OverlongFlags) and limits != OverlongFlags():
            raise SettingsError("The index holds for any budgets: give them only with --overlong.")
        return load(source, self.chosen_processor(), **(more | self.options()))


@dataclass(frozen=True, kw_only=True)
class OverlongFlags:
    """The limits for --overlong, in commands that have no budgets."""

    max_tokens: Annotated[_Number, _reading("The length for --overlong.")] = None
    max_images: Annotated[_Number, _reading("The images for --overlong.")] = None


@dataclass(frozen=True, kw_only=True)
class BudgetFlags:
    max_tokens: Annotated[_Number, _budget("Tokens in a row.")] = None
    max_images: Annotated[_Number, _budget("Images in a row, or tiles if the model tiles.")] = None
    max_image_tokens: Annotated[_Number, _budget("Image tokens in a row.")] = None
    max_sample_tokens: Annotated[_Number, _budget("Leave out longer samples.")] = None
    max_sample_images: Annotated[_Number, _budget("Leave out samples with more images.")] = None
    share_prefix: Annotated[
        bool, _budget("Compute what samples begin with once a group.", "--share-prefix")
    ] = False
    max_group_size: Annotated[_Number, _budget("The same, with this many samples at most.")] = None

    def settings(self) -> "PlanSettings":
        from vlmpack.planning import PlanSettings

        if self.max_tokens is None:
            raise SettingsError("Give --max-tokens, the length of a row, such as 4096.")
        return PlanSettings(**self.setting_values())

    def setting_values(self) -> dict[str, Any]:
        values = dict(vars(self))
        most = values.pop("max_group_size")
        return values | {"share_prefix": self.share_prefix if most is None else most}


@dataclass(frozen=True, kw_only=True)
class PlanFlags(BudgetFlags):
    strategy: Annotated[
        str, _step("pad, pad-max, by-length, greedy, ffd, balanced or optimal.")
    ] = "optimal"
    batch_size: Annotated[int, _step("Rows in a forward pass on one rank.")] = 1
    grad_accum: Annotated[int, _step("Forward passes in an optimizer step.")] = 1
    world_size: Annotated[int, _step("Data-parallel ranks.")] = 1
    seed: Annotated[int, _step("The seed of the order, and of the split.")] = 0
    balance: Annotated[bool, _step("Give the ranks of a step equal work.")] = True
    shuffle: Annotated[bool, _step("Shuffle the samples.")] = True
    cost_weights: Annotated[
        _Words, _step("The weight of tokens, attention or images in a row's cost.", **_pairs)
    ] = None

    def setting_values(self) -> dict[str, Any]:
        from vlmpack.options import sort_options
        from vlmpack.planning import CostWeights

        pairs = _parse_pairs("cost_weights", self.cost_weights or [], typed=True)
        weights = CostWeights(**sort_options(pairs, CostWeights)[0])
        return super().setting_values() | {"cost_weights": weights}


def given_flags(group: object, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(group, name)) is not None}


def _parse_pairs(name: str, words: list[str], *, typed: bool) -> dict[str, Any]:
    """KEY=VALUE words, or a JSON object. With `typed`, a value that is JSON is read as such."""
    pairs: dict[str, Any] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if isinstance(whole := _json_or_text(word), dict):
            pairs |= whole
        elif equals:
            pairs[key.strip()] = _json_or_text(value) if typed else value
        else:
            flag = name.replace("_", "-")
            raise SettingsError(f"--{flag} takes KEY=VALUE, once for each key, not {word!r}.")
    return pairs


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expand a command's dataclass parameters, so that Typer sees each field as a flag."""
    signature = inspect.signature(command)
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in signature.parameters.items()
        if is_dataclass(parameter.annotation)
    }
    only_by_name = inspect.Parameter.KEYWORD_ONLY
    parameters = [
        *(p.replace(kind=only_by_name) for n, p in signature.parameters.items() if n not in groups),
        *(
            inspect.Parameter(
                field.name, only_by_name, default=field.default, annotation=field.type
            )
            for group in groups.values()
            for field in fields(group)
        ),
    ]

    @wraps(command)
    def flattened(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    vars(flattened)["__signature__"] = inspect.Signature(parameters)
    flattened.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flattened
