from pathlib import Path
from typing import Annotated

import typer

from vlmpack.cli.output import console, print_json
from vlmpack.cli.shared import JsonFlag


def demo(
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path("vlmpack-demo"),
    samples: Annotated[int, typer.Option(min=50, help="Samples to generate.")] = 600,
    steps: Annotated[int, typer.Option(min=1, help="Steps to train for.")] = 30,
    as_json: JsonFlag = False,
) -> None:
    """Run the whole pipeline on generated data, with no download.

    Example: vlmpack demo --out vlmpack-demo
    """
    from vlmpack.demo.run import run_demo

    terminal = console()
    terminal.quiet = as_json
    result = run_demo(out, samples, steps, terminal)
    if as_json:
        print_json(result)
