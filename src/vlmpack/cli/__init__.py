"""The `vlmpack` command. Commands import their libraries when run, so that --help is quick."""

import io
import os
import sys
import warnings
from typing import Annotated, Any

import typer

from vlmpack.cli.audit import audit
from vlmpack.cli.cache import cache
from vlmpack.cli.check import check
from vlmpack.cli.demo import demo
from vlmpack.cli.failures import without_tracebacks
from vlmpack.cli.fit import fit
from vlmpack.cli.flags import with_flag_groups
from vlmpack.cli.index import index
from vlmpack.cli.losses import losses
from vlmpack.cli.output import say
from vlmpack.cli.plan import plan
from vlmpack.cli.report import report
from vlmpack.cli.show import show
from vlmpack.cli.train import TrainCommand, train
from vlmpack.cli.verify import verify
from vlmpack.errors import VlmpackWarning

COMMANDS = (demo, show, check, index, plan, report, fit, train, verify, audit, losses, cache)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in COMMANDS:
    summary = (command.__doc__ or "").partition("\n")[0]
    kind = TrainCommand if command is train else None
    app.command(short_help=summary, cls=kind)(without_tracebacks(with_flag_groups(command)))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"vlmpack {version('vlmpack')}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Pack image-and-text data into dense, balanced, exactly-once training batches.

    Exit status: 0 if all is well, 1 if a check found a fault, 2 for unusable input, 3 for an
    error that vlmpack did not foresee.

    Example: vlmpack plan train.parquet --max-tokens 4096 --world-size 8
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # samples may hold any character
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    show_other = warnings.showwarning

    def show_warning(message: Any, category: type[Warning], *where: Any, **rest: Any) -> None:
        if issubclass(category, VlmpackWarning):
            say(f"warning: {message}")
        else:
            show_other(message, category, *where, **rest)

    root: Any = typer.main.get_command(app)
    root.rich_markup_mode = None  # Rich is slow to import, and top-level help needs no panels
    warnings.showwarning = show_warning
    try:
        root(prog_name="vlmpack")
    finally:
        warnings.showwarning = show_other
