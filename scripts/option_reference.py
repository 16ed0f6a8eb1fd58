"""Write docs/options.md from the declarations of the options.

python scripts/option_reference.py
"""

from collections.abc import Iterator
from dataclasses import Field
from itertools import groupby
from pathlib import Path
from typing import Any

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

PAGE = Path(__file__).parents[1] / "docs/options.md"
_START = """\
# Options

<!-- `make options` writes this page from the declarations in the source. -->

An option is a keyword in Python and a [flag](api.md#flags) of the commands: `max_tokens=4096` is
`--max-tokens 4096`.
"""
SECTIONS: list[tuple[str, str, tuple[type[Options], ...]]] = [
    (
        "Reading",
        "For `vlmpack.load` and `vlmpack.stream`. A source in a [recipe](preparing.md#recipes) "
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
        "For [`vlmpack train`](train-command.md), beside those for reading, measuring and loading.",
        (ModelOptions, LoraOptions, RunOptions, ConfigOptions, HeldOut),
    ),
]


def page() -> str:
    return "\n".join([_START, *(line for section in SECTIONS for line in _section(*section))])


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


if __name__ == "__main__":
    PAGE.write_text(page())
