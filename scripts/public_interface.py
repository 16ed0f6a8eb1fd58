"""Write down everything that users' programs may rely on: names, signatures, options and flags.

python scripts/public_interface.py [FILE]
"""

import ast
import dataclasses
import inspect
import sys
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import typer

import vlmpack
from vlmpack.cli import app
from vlmpack.loading.assembly import LoadOptions
from vlmpack.loading.stream.measuring import Split
from vlmpack.models import EncodeOptions
from vlmpack.planning import PlanSettings
from vlmpack.sources import ReadOptions

OPTIONS = {
    "load and stream": (ReadOptions, EncodeOptions),
    "Loader and stream": (PlanSettings, LoadOptions),
    "stream": (Split,),
}


def describe() -> str:
    return "\n".join(["# Written by `make snapshot`.", *_names(), *_options(), *_flags(), ""])


def _names() -> Iterator[str]:
    for name in dir(vlmpack):
        value = getattr(vlmpack, name)
        yield ""
        if value.__name__ != name:
            yield f"{name} = {value.__name__}"
        elif inspect.isclass(value):
            bases = [base.__name__ for base in value.__bases__ if base is not object]
            yield f"class {name}" + (f"({', '.join(bases)})" if bases else "")
            yield from (f"    {line}" for line in _members(value))
        else:
            yield from _signature(f"def {name}", value)


def _members(kind: type) -> Iterator[str]:
    """What vlmpack's own classes define, with the attributes that their constructors set."""
    public = [base for base in kind.__mro__[1:] if getattr(vlmpack, base.__name__, None) is base]
    listed = {base for parent in public for base in parent.__mro__}
    own = [b for b in kind.__mro__ if b.__module__.startswith("vlmpack") and b not in listed]
    members = {name: value for base in reversed(own) for name, value in vars(base).items()}
    attributes = {name for base in own for name in _attributes(base)}
    for name in sorted(members.keys() | attributes):
        value = members.get(name)
        if name.startswith("_") and name not in ("__init__", "__call__", "__iter__", "__len__"):
            continue
        if name in attributes or isinstance(value, property | cached_property):
            yield f".{name}"
        elif inspect.isfunction(function := getattr(value, "__func__", value)):
            yield from _signature(f"def {name}", function)
        else:
            yield f".{name}"


def _attributes(kind: type) -> Iterator[str]:
    yield from inspect.get_annotations(kind)
    for node in ast.walk(ast.parse(inspect.getsource(kind))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def _signature(head: str, function: Any) -> Iterator[str]:
    """Without annotations, whose spelling changes with Python's version."""
    words: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(w[0] == "*" for w in words):
            words.append("*")
        if parameter.name not in ("self", "cls"):
            words.append(str(parameter.replace(annotation=parameter.empty)))
    if len(line := f"{head}({', '.join(words)})") <= 96:
        yield line
    else:
        yield from (f"{head}(", *(f"    {word}," for word in words), ")")


def _options() -> Iterator[str]:
    for takers, kinds in OPTIONS.items():
        yield f"\n**options of {takers}"
        for field in (field for kind in kinds for field in dataclasses.fields(kind)):
            default = field.default_factory() if callable(field.default_factory) else field.default
            yield f"    {field.name}" + ("" if default is dataclasses.MISSING else f"={default!r}")


def _flags() -> Iterator[str]:
    root: Any = typer.main.get_command(app)
    for name, command in [("", root), *sorted(root.commands.items())]:
        yield f"\n$ vlmpack {name}".rstrip()
        for flag in command.params:
            is_option = flag.opts[0].startswith("-")
            words = [*flag.opts, *flag.secondary_opts] if is_option else [flag.metavar]
            if flag.required:
                words.append("(required)")
            elif flag.default is not None:
                words.append(f"= {flag.default}")
            yield f"    {' '.join(words)}"


if __name__ == "__main__":
    if sys.argv[1:]:
        Path(sys.argv[1]).write_text(describe())
    else:
        print(describe(), end="")
