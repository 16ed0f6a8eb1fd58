"""Write the reference's pages of options, commands and Python names, from the source.

python scripts/reference.py
"""

import inspect
from collections.abc import Iterator
from dataclasses import Field
from itertools import groupby
from pathlib import Path
from typing import Any

import typer

import vlmpack
from vlmpack.cli import app
from vlmpack.cli.dry_run import HeldOut
from vlmpack.cli.flags import choices_of
from vlmpack.cli.shared import READING
from vlmpack.data.options import MeasureOptions
from vlmpack.integrations.finetune.options import (
    ConfigOptions,
    LoraOptions,
    ModelOptions,
    RunOptions,
)
from vlmpack.loading.options import LoadOptions, ScheduleOptions, SplitOptions, StreamOptions
from vlmpack.options import Options, about, declarations, default_text
from vlmpack.planning.settings import PlanOptions

FOLDER = Path(__file__).parents[1] / "docs/reference"
_GENERATED = "<!-- `make reference` writes this page from the source. -->\n"
_OPTIONS = """\
An option is a keyword in Python and a [flag](commands.md) of the commands: `max_tokens=4096` is
`--max-tokens 4096`.
"""
_COMMANDS = """\
`python -m vlmpack` is the same program as `vlmpack`. A source is anything that
[vlmpack reads](data-formats.md#sources), or a recipe. Put a glob in quotes.

| a flag whose value is | is given |
| --- | --- |
| true or false | as `--tiling` or `--no-tiling` |
| a list | once for each item: `--ignore-fields weight --ignore-fields notes` |
| a mapping | once for each key, as `--columns question=q --columns answer=a`, or as a JSON object |

Results go to standard output, and all else to standard error. The exit status is 0 if all is well,
1 if a check found a fault, 2 for unusable input, 3 for an error that vlmpack did not foresee, 130
after Ctrl-C, and 141 if the output's reader left. `VLMPACK_TRACEBACK=1` adds Python's traceback.
"""
_NAMES = """\
Everything public is an attribute of `vlmpack`, and is typed. Names are imported on first use, so
`import vlmpack` loads no torch. `help(vlmpack.Loader)` gives a name's arguments, result and errors.
So does this page in the site that `make docs` builds.
"""
# Each heading of the Python page, with the modules that it covers. The longest match wins.
TOPICS = {
    "Data": ("data", "sample", "notices", "skipped"),
    "Batches": ("loading", "batch", "planning", "sizing", "integrations.accelerated"),
    "Losses and steps": ("integrations",),
    "Trainers": ("integrations.hf_trainer",),
    "Rollouts": ("rollouts",),
    "Checks": ("audit", "verification", "integrations.evaluation"),
    "Models": ("models",),
    "From mmdp": ("integrations.mmdp",),
    "Errors": ("errors",),
}
SECTIONS: list[tuple[str, str, tuple[type[Options], ...]]] = [
    (
        "Reading",
        "For `vlmpack.load` and `vlmpack.stream`. A source in a [recipe](datasets.md#recipes) "
        "may set those for records, images and storage, but may not allow URLs or raise a size "
        "limit.",
        READING,
    ),
    ("Measuring", "For `vlmpack.load`.", (MeasureOptions,)),
    (
        "Loading",
        "For `vlmpack.Loader`, `vlmpack.stream` and the trainers. A stream plans no epoch, and its "
        "`on_error` is `skip` by default.",
        (PlanOptions, ScheduleOptions, LoadOptions),
    ),
    ("Streams", "For `vlmpack.stream`.", (StreamOptions, SplitOptions)),
    (
        "The train command",
        "For [`vlmpack train`](../command-line.md), beside those for reading, measuring and "
        "loading.",
        (ModelOptions, LoraOptions, RunOptions, ConfigOptions, HeldOut),
    ),
]


def pages() -> dict[str, str]:
    parts = {
        "options.md": ["# Options\n", _GENERATED, _OPTIONS, *option_lines()],
        "commands.md": ["# Commands\n", _GENERATED, _COMMANDS, *_commands()],
        "python.md": ["# Python\n", _GENERATED, _NAMES, *_names()],
    }
    return {name: "\n".join(lines) for name, lines in parts.items()}


def option_lines() -> list[str]:
    return [line for section in SECTIONS for line in _section(*section)]


def _section(title: str, text: str, groups: tuple[type[Options], ...]) -> Iterator[str]:
    yield f"## {title}\n\n{text}\n"
    for heading, declared in groupby(declarations(*groups), key=lambda each: each[0]):
        yield f"| {heading.lower()} | default | meaning |\n| --- | --- | --- |"
        yield from (_line(field) for _, field in declared)
        yield ""


def _line(field: Field[Any]) -> str:
    choices = ", ".join(f"`{choice}`" for choice in choices_of(field))
    meaning = about(field).text + f" One of {choices}." * bool(choices)
    return f"| `{field.name}` | {default_text(field)} | {meaning} |"


def _commands() -> Iterator[str]:
    root: Any = typer.main.get_command(app)
    declared = {field.name for *_, groups in SECTIONS for _, field in declarations(*groups)}
    for name, command in root.commands.items():
        text, _, example = inspect.cleandoc(command.help).partition("Example:")
        yield f"## vlmpack {name}\n\n{text}```text\n{' '.join(example.split())}\n```\n"
        # Only the flags that come from an option's declaration have a panel in --help.
        options = [each for each in command.params if each.rich_help_panel]
        options = [each for each in options if each.name in declared]
        yield "| argument | default | meaning |\n| --- | --- | --- |"
        for each in command.params:
            if each not in options and not each.hidden:
                word = each.opts[0] if each.opts[0][0] == "-" else each.metavar or each.name.upper()
                default = "" if each.default in (None, False) else f"`{each.default}`"
                yield f"| `{word}` | {default} | {each.help or ''} |"
        topics = ", ".join(dict.fromkeys(each.rich_help_panel.lower() for each in options))
        yield f"\nIts `--help` also lists [options](options.md) for {topics}.\n" if topics else ""


def _names() -> Iterator[str]:
    values = {name: getattr(vlmpack, name) for name in sorted(dir(vlmpack), key=str.lower)}
    for topic in TOPICS:
        yield f"## {topic}\n\n| name | job |\n| --- | --- |"
        for name, value in values.items():
            if _topic_of(value.__module__.removeprefix("vlmpack.")) == topic:
                yield f"| `{name}` | {value.__doc__.splitlines()[0]} |"
        yield ""


def _topic_of(module: str) -> str:
    starts = {start: topic for topic, own in TOPICS.items() for start in own}
    return starts[max(filter(module.startswith, starts), key=len)]


if __name__ == "__main__":
    for name, text in pages().items():
        (FOLDER / name).write_text(text)
