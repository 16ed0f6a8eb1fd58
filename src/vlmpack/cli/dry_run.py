"""What `plan` and `report` work on: measured data, or a table of sizes."""

from typing import TYPE_CHECKING, Annotated

import typer

from vlmpack.cli.flags import FlagsOf, Given, picked
from vlmpack.cli.shared import GroupSize, load_data, plan_settings
from vlmpack.errors import SettingsError
from vlmpack.loading.options import ScheduleOptions
from vlmpack.options import CountOrZero, Options, names_of, option
from vlmpack.planning.settings import PlanOptions, PlanSettings
from vlmpack.progress import progress

if TYPE_CHECKING:
    from vlmpack.data.preview import Preview


class HeldOut(Options):
    """Holding out"""

    eval_fraction: float | None = option(None, "The share of the samples to hold out.")
    eval_size: CountOrZero | None = option(None, "The same, as a number of samples.")
    group_by: str | None = option(None, "A column whose groups the split keeps whole.")
    near_images: bool | None = option(None, "Keep like images on one side of the split.")
    group_copies: bool = option(True, "Decode each image, to keep its copies on one side too.")


class DryRun(Options):
    """What is planned"""

    sizes: str | None = option(None, "In place of DATA, a CSV of tokens and images.")
    epoch: CountOrZero = option(0, "The epoch.")


_PLANNED = [*names_of(PlanOptions, GroupSize), "world_size"]  # the rest comes from the model
SuggestFlag = Annotated[bool, typer.Option(help="Suggest budgets, by packing a few times.")]
PlanFlags = Annotated[Given, FlagsOf(PlanSettings, GroupSize, only=_PLANNED)]
# The first two are for streams, and --overlong is among the flags for measuring.
_NO_FLAGS = ("dummy_video", "dummy_audio", "overlong")
DryRunFlags = Annotated[Given, FlagsOf(DryRun, HeldOut, ScheduleOptions, without=_NO_FLAGS)]


def split_options(given: Given, seed: int) -> Given:
    """The arguments of `Dataset.split`, or none if no split is asked for."""
    split = picked(given, *names_of(HeldOut))
    return split and split | {"seed": seed}


def schedule_options(given: Given) -> Given:
    return ScheduleOptions(**picked(given, *names_of(ScheduleOptions))).given()


def asked_preview(source: str | None, flags: Given, planning: Given, dry_run: Given) -> "Preview":
    from vlmpack.data.preview import preview_data, preview_sizes

    settings, epoch = plan_settings(planning), dry_run.get("epoch", 0)
    if source is None and "sizes" in dry_run:
        if flags or dry_run.keys() - {"sizes", "epoch", "dummy_image"}:
            raise SettingsError("--sizes is measured already: drop the flags that read or split.")
        from vlmpack.sources.sizes_csv import read_sizes

        with progress("Planning"):
            sizes = read_sizes(dry_run["sizes"])
            return preview_sizes(sizes, settings, epoch)
    if source is None or "sizes" in dry_run:
        raise SettingsError("Give either DATA or --sizes FILE.csv.")
    data = load_data(source, flags, planning)
    # A plan that the Loader would refuse must not be presented as a gain.
    if settings.is_packed:
        data.family.needs.check_packing()
    if settings.share_prefix:
        data.family.check_sharing()
    if split := split_options(dry_run, settings.seed):
        data, _ = data.split(**split)
    with progress("Planning"):
        return preview_data(data, settings, epoch, **schedule_options(dry_run))
