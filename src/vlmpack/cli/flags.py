"""Flags, made from the declarations of options."""

import inspect
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import Field, is_dataclass
from functools import wraps
from itertools import chain
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer

from vlmpack.errors import SettingsError
from vlmpack.options import Options, about, declarations, default_text

Given = dict[str, Any]


class FlagsOf:
    """Marks a command's parameter as the flags of some groups: `Annotated[Given, FlagsOf(...)]`.

    The command gets the options that were given, as keywords. A flag has no default of its own.
    """

    def __init__(
        self, *groups: type[Options], only: Collection[str] = (), without: Collection[str] = ()
    ) -> None:
        self._fields = {
            field.name: (heading, field)
            for heading, field in declarations(*groups)
            if field.name in (only or [field.name]) and field.name not in without
            if _kinds(field.type) != {Callable}
        }

    @property
    def names(self) -> list[str]:
        return list(self._fields)

    def parameters(self, *, has_model: bool) -> Iterator[inspect.Parameter]:
        """Where a command has no --model of its own, that is another name for --processor."""
        for name, (heading, field) in self._fields.items():
            kind, metavar = _flag_type(field)
            default = default_text(field)
            text = about(field).text + f" Default: {default}." * bool(default)
            spellings = ("--processor", "--model") if name == "processor" and not has_model else ()
            flag = typer.Option(
                *spellings,
                help=text.replace("`", ""),
                metavar=metavar,
                show_default=False,
                rich_help_panel=heading,
            )
            annotation = Annotated[kind | None, flag]  # type: ignore[valid-type]
            yield inspect.Parameter(name, _BY_NAME, default=None, annotation=annotation)

    def take(self, values: dict[str, Any]) -> Given:
        given = {
            name: _parsed(field, value)
            for name, (_, field) in self._fields.items()
            if (value := values.pop(name)) is not None
        }
        if "max_group_size" in given:  # a flag is a switch or takes a number, not both
            given["share_prefix"] = given.pop("max_group_size")
        return given


_BY_NAME = inspect.Parameter.KEYWORD_ONLY


def _members(annotation: Any) -> list[Any]:
    """The members of a union, without their validators."""
    if get_origin(annotation) is Annotated:
        return _members(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [choice for member in get_args(annotation) for choice in _members(member)]
    return [] if annotation is type(None) else [annotation]


def _kinds(annotation: Any) -> set[Any]:
    kinds: set[Any] = set()
    for choice in _members(annotation):
        if get_origin(choice) is Literal:
            kinds.update(map(type, get_args(choice)))
        else:
            kinds.add(Mapping if is_dataclass(choice) else get_origin(choice) or choice)
    return kinds


def _flag_type(field: Field[Any]) -> tuple[Any, str | None]:
    kinds = _kinds(field.type)
    if Mapping in kinds:
        return list[str], "KEY=VALUE"
    if Sequence in kinds:
        return list[str], None
    if str not in kinds:
        return next((kind for kind in (bool, float, int) if kind in kinds), str), None
    return str, "|".join(choices_of(field)) or None


def choices_of(field: Field[Any]) -> list[str]:
    literals = [each for each in _members(field.type) if get_origin(each) is Literal]
    return [str(choice) for each in literals for choice in get_args(each)]


def _parsed(field: Field[Any], value: Any) -> Any:
    kinds = _kinds(field.type)
    if Mapping not in kinds:
        return value
    if float in kinds and len(value) == 1 and type(number := _json_or_text(*value)) in (int, float):
        return float(number)
    of_values = [get_args(c)[1] for c in _members(field.type) if get_origin(c) is Mapping]
    return _pairs(field.name, value, typed=not any(str in _kinds(each) for each in of_values))


def _pairs(name: str, words: list[str], *, typed: bool) -> dict[str, Any]:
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
    """Expand a command's `FlagsOf` parameters, so that Typer sees each option as a flag."""
    own, groups = [], {}
    for name, parameter in inspect.signature(command).parameters.items():
        marks = getattr(parameter.annotation, "__metadata__", ())
        if marks and isinstance(marks[0], FlagsOf):
            groups[name] = marks[0]
        else:
            own.append(parameter.replace(kind=_BY_NAME))
    names = [each.name for each in own] + [name for each in groups.values() for name in each.names]
    flags = (each.parameters(has_model="model" in names) for each in groups.values())
    parameters = [*own, *chain.from_iterable(flags)]

    @wraps(command)
    def flattened(**values: Any) -> None:
        given = {name: group.take(values) for name, group in groups.items()}
        command(**values, **given)

    vars(flattened)["__signature__"] = inspect.Signature(parameters)
    flattened.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flattened


def picked(given: Given, *names: str) -> Given:
    return {name: given[name] for name in names if name in given}
