import json
from collections import Counter
from dataclasses import asdict
from itertools import islice
from typing import Annotated

import typer

from vlmpack.cli.flags import FlagsOf, Given, picked
from vlmpack.cli.output import FAULT_FOUND, field_lines, print_json, writable
from vlmpack.cli.shared import (
    BudgetFlags,
    DataArgument,
    JsonFileFlag,
    JsonFlag,
    SourceFlags,
    chosen_processor,
    load_options,
    plan_settings,
)
from vlmpack.errors import DataError, one_line
from vlmpack.loading.options import DummyOptions
from vlmpack.questions import UnclearSourceError

_FIELDS_SHOWN = 100


def check(
    source: DataArgument,
    flags: SourceFlags,
    budgets: BudgetFlags,
    dummies: Annotated[Given, FlagsOf(DummyOptions, only=["dummy_image"])],
    decode: Annotated[
        bool, typer.Option("--decode", help="Decode all media, to find damaged files.")
    ] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Also exit with 1 if anything is passed over.")
    ] = False,
    out: JsonFileFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List every bad record, with its file, position and cause. Exits with 1 if there is one.

    Also prints what each field is used for, and every question that would stop training.

    Example: vlmpack check llava.json --image-root images --decode --max-tokens 4096
    """
    from vlmpack.data.check import Checker
    from vlmpack.models import EncodeOptions, family_for
    from vlmpack.options import sort_options
    from vlmpack.sources import ReadOptions

    out = out and writable(out, source=source)
    reading, encoding = sort_options(load_options(flags), ReadOptions, EncodeOptions)
    settings = plan_settings(budgets) if budgets else None
    family, encodes = None, EncodeOptions(**encoding) != EncodeOptions()
    if settings or encodes or picked(flags, "processor", "image_size", "image_tokens"):
        family = family_for(chosen_processor(flags), EncodeOptions(**encoding))
    checker = Checker(
        options=ReadOptions(**reading),
        family=family,
        budgets=settings,
        dummy_image=DummyOptions(**dummies).dummy_image,
        decode=decode,
    )
    found = checker.check(source)
    records, notes = found.records, found.faults
    if not records:
        raise DataError(f"{source} holds no records.")

    bad = len({note.id for note in notes})
    causes = dict(Counter(note.cause for note in notes).most_common())
    omissions = {
        "tokens and image shapes (give --processor)": family is None,
        "budgets (give --max-tokens)": settings is None,
        "truncated images and damaged frames (give --decode)": not decode,
    }
    unchecked = [what for what, omitted in omissions.items() if omitted]
    faults = [note._asdict() for note in notes]
    result = {
        "records": records,
        "bad": bad,
        "causes": causes,
        "unchecked": unchecked,
        "faults": faults,
        "fields": [
            {"field": field, "use": use, "records": count}
            for (field, use), count in found.uses.items()
        ],
        "reading": found.reading,
        "notices": [asdict(notice) for notice in found.notices],
        "questions": [question.as_json() for question in found.questions],
    }
    if out is not None:
        out.write_text(json.dumps(result, indent=2))
    if as_json:
        print_json(result)
    else:
        for note in notes:
            print(one_line(f"{note.place}: {note.cause}: {note.detail}"))
        uses = [
            (field, use if count == records else f"{use} ({count:,} of {records:,} records)")
            for (field, use), count in islice(found.uses.items(), _FIELDS_SHOWN)
        ]
        notices = (f"notice: {notice}" for notice in found.notices)
        for line in (*field_lines(uses, found.reading), *notices):
            print(one_line(line))
        if found.questions:
            print(UnclearSourceError(source, found.questions).text(len(found.questions)))
        counts = ", ".join(f"{cause}: {count:,}" for cause, count in causes.items())
        print(f"{bad:,} of {records:,} records are bad" + (f" ({counts})." if bad else "."))
        if unchecked:
            print(f"Not checked: {', '.join(unchecked)}.")
    if notes or found.questions or (strict and found.notices):
        raise typer.Exit(FAULT_FOUND)
