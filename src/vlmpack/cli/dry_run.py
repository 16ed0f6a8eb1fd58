"""What `plan` and `report` work on: measured data, or a table of sizes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vlmpack.cli.flags import DataFlags, PlanFlags, given_flags
from vlmpack.errors import SettingsError
from vlmpack.progress import progress

if TYPE_CHECKING:
    from vlmpack.data.preview import Preview

_PANEL = "What is planned"


@dataclass(frozen=True, kw_only=True)
class DryRunFlags:
    sizes: Annotated[
        Path | None,
        typer.Option(help="In place of DATA, a CSV of tokens and images.", rich_help_panel=_PANEL),
    ] = None
    epoch: Annotated[int, typer.Option(help="The epoch.", rich_help_panel=_PANEL)] = 0
    eval_fraction: Annotated[
        float | None, typer.Option(help="Plan the train side of a split.", rich_help_panel=_PANEL)
    ] = None
    eval_size: Annotated[
        int | None, typer.Option(help="The same, by a number of samples.", rich_help_panel=_PANEL)
    ] = None
    group_by: Annotated[
        str | None,
        typer.Option(help="A column that the split keeps whole.", rich_help_panel=_PANEL),
    ] = None
    near_images: Annotated[
        bool | None,
        typer.Option(
            "--near-images", help="Split keeps like images together.", rich_help_panel=_PANEL
        ),
    ] = None
    dummy_image: Annotated[
        bool, typer.Option(help="Keep room for a dummy image in text rows.", rich_help_panel=_PANEL)
    ] = True
    shard_window: Annotated[
        int | None,
        typer.Option(help="Pack within this many shards; 0 for all.", rich_help_panel=_PANEL),
    ] = None
    ranks_per_node: Annotated[
        int | None, typer.Option(help="Ranks that share a node's shards.", rich_help_panel=_PANEL)
    ] = None
    samples_per_step: Annotated[
        int | None,
        typer.Option(help="Choose --grad-accum for about this many.", rich_help_panel="Steps"),
    ] = None

    def split_options(self, seed: int) -> dict[str, Any]:
        """The arguments of `Dataset.split`, or none if no split is asked for."""
        given = given_flags(self, "eval_fraction", "eval_size", "group_by", "near_images")
        return given and given | {"seed": seed}

    def preview(self, source: str | None, flags: DataFlags, planning: PlanFlags) -> "Preview":
        from vlmpack.data.preview import preview_data, preview_sizes

        settings = planning.settings()
        if source is None and self.sizes is not None:
            plain = DryRunFlags(
                sizes=self.sizes, epoch=self.epoch, samples_per_step=self.samples_per_step
            )
            if flags != DataFlags() or replace(self, dummy_image=True) != plain:
                raise SettingsError(
                    "--sizes is measured already: drop the flags that read or split."
                )
            from vlmpack.sources.sizes_csv import read_sizes

            with progress("Planning"):
                return preview_sizes(
                    read_sizes(self.sizes), settings, self.epoch, self.samples_per_step
                )
        if source is None or self.sizes is not None:
            raise SettingsError("Give either DATA or --sizes FILE.csv.")
        data = flags.load(source, planning)
        # A plan that the Loader would refuse must not be presented as a gain.
        if settings.is_packed:
            data.family.needs.check_packing()
        if settings.share_prefix:
            data.family.check_sharing()
        if split := self.split_options(planning.seed):
            data, _ = data.split(**split)
        with progress("Planning"):
            return preview_data(
                data,
                settings,
                self.epoch,
                dummy_image=self.dummy_image,
                shard_window=self.shard_window,
                ranks_per_node=self.ranks_per_node,
                samples_per_step=self.samples_per_step,
            )
