from pathlib import Path
from random import Random
from typing import Annotated

import typer

from vlmpack.cli.output import console, field_lines, picture_path, print_json
from vlmpack.cli.shared import (
    DataArgument,
    DataFlags,
    JsonFlag,
    OverlongFlags,
    load_data,
    only_for_overlong,
)
from vlmpack.errors import DataError, printable


def show(
    source: DataArgument,
    flags: DataFlags,
    limits: OverlongFlags,
    sample: Annotated[
        int | None, typer.Option("--sample", "--id", help="The sample's id. Default: a random one.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the random choice repeatable.")] = None,
    out: Annotated[Path | None, typer.Option(help="The picture. Default: sample-ID.png.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Look at a sample, and at exactly what is trained on.

    Example: vlmpack show train.parquet --processor HuggingFaceTB/SmolVLM-256M-Instruct --sample 7
    """
    from rich.text import Text

    from vlmpack.report.sample_view import draw_sample, rejected_tokens, spans

    data = load_data(source, flags, only_for_overlong(limits, flags))
    if sample is None and not len(data):
        raise DataError(f"{source} has no usable sample to show. `vlmpack check` says why.")
    sample_id = Random(seed).choice(data.ids) if sample is None else sample
    picture = picture_path(out or Path(f"sample-{sample_id}.png"))
    batch = data.sample(sample_id)
    draw_sample(data, sample_id, picture)
    pieces = spans(data, sample_id)
    uses = data.conversation(sample_id).uses
    facts = {
        "id": sample_id,
        "place": data.place(sample_id),
        "tokens": int(data.index.tokens[sample_id]),
        "label_tokens": batch.num_label_tokens,
        "rejected_tokens": (rejected := rejected_tokens(pieces)),
        "images": int(data.index.images[sample_id]),
        "picture": str(picture),
        "fields": [{"field": field, "use": use} for field, use in uses],
        "reading": data.reading,
    }
    if as_json:
        rows = {name: batch[name][0].tolist() for name in ("input_ids", "labels")}
        print_json(facts | {"spans": [span._asdict() for span in pieces]} | rows)
        return
    text = Text()
    for span in pieces:
        shown = printable(span.text)
        text.append(f"{{{span.note}}}" * bool(span.note), "dim")
        text.append(f"[[{shown}]]" if span.trained else shown, "bold green" if span.trained else "")
    terminal = console()
    heading = (
        "Sample {id} ({place}): {tokens:,} tokens, {images} images or tiles. "
        "The {marked:,} tokens in [[ ]] are trained on"
        + ", {rejected_tokens:,} of them as the rejected answer" * bool(rejected)
        + ".\n"
    )
    terminal.print(printable(heading.format(**facts, marked=batch.num_label_tokens + rejected)))
    terminal.print(text, soft_wrap=True)
    terminal.print(printable("\n".join(["", *field_lines(uses, data.reading), f"Saved {picture}"])))
