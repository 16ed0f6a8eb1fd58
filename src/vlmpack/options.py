"""How an option is declared. Its keyword, flag, recipe key and line in the manual follow from that.

    class Limits(Options):
        max_depth: Count = option(64, "Levels of JSON in a record.")

pydantic checks a value against the annotation. A validator of one's own raises `ValueError` with
what is wanted, in words that follow "max_depth must be". Rules between options go in
`__post_init__`. The command line imports every declaration, so their modules import nothing heavy.
"""

import dataclasses
import inspect
import json
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from types import GenericAlias
from typing import Annotated, Any, ClassVar, NamedTuple, dataclass_transform

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from vlmpack.errors import SettingsError

REQUIRED: Any = dataclasses.MISSING

# pydantic's kinds of error, in the manual's words.
_WANTED = {
    "bool_type": "true or false",
    "callable_type": "a function",
    "dataclass_exact_type": "a {class_name}",
    "finite_number": "finite",
    "float_type": "a number",
    "greater_than": "above {gt:g}",
    "greater_than_equal": "{ge:g} or more",
    "int_type": "a whole number",
    "less_than": "below {lt:g}",
    "less_than_equal": "at most {le:,}",
    "literal_error": "one of {expected}",
    "string_type": "text in quotes",
    "value_error": "{error}",
    **dict.fromkeys(("dict_type", "mapping_type"), "a mapping"),
    **dict.fromkeys(("is_instance_of", "list_type", "sequence_str"), "a list"),
}
_RIGHT_TYPE = ("greater", "less", "finite", "value_error")


def _as_tuple(value: object) -> object:
    if isinstance(value, str):
        return (value,)
    if isinstance(value, Iterable) and not isinstance(value, Mapping):
        return tuple(value)
    return () if value is None else value


Count = Annotated[int, Field(ge=1)]
CountOrZero = Annotated[int, Field(ge=0)]
# A whole number stays one, since saved states hold values as they were given.
Number = int | Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[int, Field(gt=0)] | Annotated[float, Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]
Texts = Annotated[Sequence[str], BeforeValidator(_as_tuple)]  # one text is a list of one


class About(NamedTuple):
    """What `option` was told, besides the default."""

    text: str
    unset: str
    secret: bool
    in_key: bool
    in_recipes: bool
    saved_as: str


def option(
    default: Any,
    text: str,
    *,
    unset: str = "",
    secret: bool = False,
    in_key: bool = True,
    in_recipes: bool = True,
    saved_as: str = "",
) -> Any:
    """Declare a field of an `Options` class.

    Args:
        default: Its value where none is given, or `REQUIRED`.
        text: What it does, for `--help` and the manual.
        unset: The default in words, such as "detected", where the value would not tell.
        secret: Its value is never shown.
        in_key: False for a reading option that changes no sample, so that the cache and saved
            states hold for any value of it.
        in_recipes: False if only the caller may set it, and not a file that came with the data.
        saved_as: For a setting that shapes a plan, its id in saved states, which never changes.
            States leave out a setting that is None, so a new one is None where it changes nothing.
    """
    metadata = {About: About(text, unset, secret, in_key, in_recipes, saved_as)}
    return dataclasses.field(default=default, repr=not secret, metadata=metadata)


def about(field: dataclasses.Field[Any]) -> About:
    found: About = field.metadata.get(About, About("", "", False, True, True, ""))
    return found


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Options:
    """A group of options. Each subclass is a frozen dataclass that checks what it is given.

    A docstring whose first line has no full stop gives the group's heading in help and the manual.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for field in self.__dataclass_fields__.values():
            if (value := getattr(self, field.name)) is not field.default:
                self._set(field.name, _checked(field, value))

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return {
            name: value
            for name, field in self.__dataclass_fields__.items()
            if (value := getattr(self, name)) != field.default
        }


@cache
def _adapter(field: dataclasses.Field[Any]) -> TypeAdapter[Any]:
    # Strict, since in a recipe the text "false" or "2017" is more likely a slip than a value.
    config = ConfigDict(strict=True, arbitrary_types_allowed=True)
    wrapped: Any = GenericAlias(tuple, field.type)  # a bare dataclass would refuse the config
    return TypeAdapter(wrapped, config=config)


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    if getattr(value, "shape", None) == ():  # NumPy's and torch's scalars
        value = value.item()
    if field.type in (bool, bool | None) and isinstance(value, int):
        value = bool(value)
    try:
        return _adapter(field).validate_python((value,))[0]
    except ValidationError as error:
        raise SettingsError(_complaint(field, value, error)) from None


def _complaint(field: dataclasses.Field[Any], value: object, error: ValidationError) -> str:
    """A union fails once for each of its types. Those that the value came nearest to are told."""
    faults = error.errors()
    for fault in faults:
        if isinstance(inner := fault.get("ctx", {}).get("error"), SettingsError):
            return str(inner)
    inside = [f for f in faults if f["type"] != "value_error" and _is_inside(f["input"], value)]
    faults = inside or faults
    faults = [f for f in faults if f["type"].startswith(_RIGHT_TYPE)] or faults
    wanted = dict.fromkeys(
        _WANTED.get(fault["type"], "{said}").format(
            said=fault["msg"].removeprefix("Input should be "), **fault.get("ctx", {})
        )
        for fault in faults
    )
    if "a number" in wanted:
        wanted.pop("a whole number", None)
    subject = f"Each entry of {field.name}" if inside else field.name
    found = "" if about(field).secret else f", not {faults[0]['input'] if inside else value!r}"
    meaning = f" ({field.name}: {text})" if (text := about(field).text) else ""
    return f"{subject} must be {' or '.join(wanted)}{found}.{meaning}"


def _is_inside(part: object, value: object) -> bool:
    return isinstance(value, Mapping | list | tuple) and not isinstance(
        part, Mapping | list | tuple
    )


def declarations(*groups: type[Options]) -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    """Each option of these groups, after the heading of the class that declares it."""
    for group in groups:
        for name, field in group.__dataclass_fields__.items():
            owner = next(kind for kind in group.__mro__ if name in inspect.get_annotations(kind))
            lines = ((kind.__doc__ or ".").partition("\n")[0] for kind in owner.__mro__)
            yield next((line for line in lines if not line.endswith(".")), "Options"), field


def default_text(field: dataclasses.Field[Any]) -> str:
    """The default in Markdown, or "" if there is nothing to say."""
    default = field.default
    if about(field).unset or default is REQUIRED or default in (None, "", ()):
        return about(field).unset
    if isinstance(default, bool):
        return "on" if default else "off"
    return f"`{default}`" if isinstance(default, str) else f"{default:,}".removesuffix(".0")


def names_of(*groups: type[Options]) -> list[str]:
    return [name for group in groups for name in group.__dataclass_fields__]


def refuse_unknown(names: Iterable[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            close = get_close_matches(str(name), known, n=1)
            remedy = (
                f"Did you mean {close[0]!r}?" if close else "docs/reference/options.md lists them."
            )
            raise SettingsError(f"There is no option {name!r}. {remedy}")


def sort_options(options: Mapping[str, Any], *groups: type[Options]) -> list[dict[str, Any]]:
    """For each group, the options that are its fields. Any other raises a `SettingsError`."""
    refuse_unknown(options, names_of(*groups))
    return [{name: options[name] for name in names_of(g) if name in options} for g in groups]


def how_to_set(options: Mapping[str, Any]) -> str:
    """Options as keywords and as flags, either ready to paste.

    >>> how_to_set({"answer_index": 1, "join_choices": True})
    'answer_index=1, join_choices=True  or  --answer-index 1 --join-choices'
    """
    return f"{as_keywords(options)}  or  {as_flags(options)}"


def as_keywords(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


def as_flags(options: Mapping[str, Any]) -> str:
    """The same options for a command, quoted for a shell."""
    words: list[str] = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, Mapping):
            words += [f"--{flag}", json.dumps(value, ensure_ascii=False)]
        else:
            for item in value if isinstance(value, list | tuple) else [value]:
                words += [f"--{flag}", str(item)]
    return shlex.join(words)
