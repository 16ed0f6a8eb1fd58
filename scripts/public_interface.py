"""Print today's names, arguments, defaults and flags, one on a line.

tests/package/interface.txt holds those of the lines that the manual promises.

    python scripts/public_interface.py
"""

import ast
import inspect
from collections.abc import Iterator
from typing import Any

import typer

import vlmpack
from vlmpack.cli import app
from vlmpack.data.options import MeasureOptions
from vlmpack.loading.options import LoadOptions, ScheduleOptions, StreamOptions
from vlmpack.loading.stream.splitting import Split
from vlmpack.models import EncodeOptions
from vlmpack.planning import PlanSettings
from vlmpack.sources import ReadOptions

# The groups of options that each call takes as keywords.
OPTIONS = {
    "load": (MeasureOptions, ReadOptions, EncodeOptions),
    "Loader": (ScheduleOptions, PlanSettings, LoadOptions),
    "stream": (StreamOptions, ReadOptions, EncodeOptions, PlanSettings, LoadOptions, Split),
}


def describe() -> list[str]:
    return sorted({*_names(), *_flags()})


def _names() -> Iterator[str]:
    for name in dir(vlmpack):
        value = getattr(vlmpack, name)
        yield name
        if not inspect.isclass(value):
            yield from _arguments(name, value)
            continue
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-1])
        yield from _members(name, value)
    for name, groups in OPTIONS.items():
        for group in groups:
            yield from _arguments(name, group)


def _members(owner: str, kind: type) -> Iterator[str]:
    """What vlmpack's own classes define, with the attributes that their methods set."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("vlmpack")]
    for name in {name for base in own for name in (*vars(base), *_attributes(base))}:
        value = getattr(kind, name, None)
        if name == "__init__":
            yield from _arguments(owner, value)
        elif not name.startswith("_") or name in ("__call__", "__iter__", "__len__"):
            yield f"{owner}.{name}"
            if inspect.isroutine(value) and callable(value):
                yield from _arguments(f"{owner}.{name}", value)


def _attributes(kind: type) -> Iterator[str]:
    yield from inspect.get_annotations(kind)
    for node in ast.walk(ast.parse(inspect.getsource(kind))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def _arguments(name: str, function: Any) -> Iterator[str]:
    """A line for each argument's place, if it has one, and one for its keyword and default."""
    parameters = inspect.signature(function).parameters.values()
    for place, each in enumerate((each for each in parameters if each.name != "self"), 1):
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{name}({place}: {each.name})"
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            yield f"{name}({each.name}=)"
            if each.default is not each.empty:
                yield f"{name}({each.name}={each.default!r})"


def _flags() -> Iterator[str]:
    root: Any = typer.main.get_command(app)
    for name, command in [("", root), *root.commands.items()]:
        start = f"$ vlmpack {name}".rstrip()
        yield start
        for flag in command.params:
            yield from (f"{start} {word}" for word in (*flag.opts, *flag.secondary_opts))


if __name__ == "__main__":
    print(*describe(), sep="\n")
