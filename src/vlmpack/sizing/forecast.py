"""How much less compute a plan takes than the batches that the user runs now."""

from dataclasses import asdict, dataclass
from typing import Any

from vlmpack.planning.settings import whole_number
from vlmpack.sizing.costs import ModelCosts
from vlmpack.sizing.ways import AnyPreview, Floats, batched, draw, kept, planned

CURRENT_BATCH_SIZE = 4

_NO_GAIN = 1.03  # below this, a gain is within the estimate's error


@dataclass(frozen=True, kw_only=True)
class Compute:
    """One way to run an epoch. Its parts are shares of the total for padded batches."""

    way: str
    tower: float
    language_model: float
    attention: float
    output_layer: float
    waiting: float

    @property
    def total(self) -> float:
        return self.tower + self.language_model + self.attention + self.output_layer + self.waiting


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """The estimated compute of a run, with vlmpack and without. Print it for a summary.

    Attributes:
        model: the model's name, or "" if only tokens were counted.
        batch_size: the samples in a batch without vlmpack.
        epochs: the number of epochs that the figures are the mean of.
        now: three ways to batch without vlmpack, each with an output layer for the labels alone.
        then: vlmpack's savings. Each adds to the one before.
        later_epochs: an epoch after the first, where a frozen tower's output is kept.
    """

    model: str
    batch_size: int
    epochs: int
    now: list[Compute]
    then: list[Compute]
    later_epochs: Compute | None

    @property
    def gains(self) -> dict[str, float]:
        """What each of vlmpack's ways gains by itself. Packing is set against padded batches."""
        before = [self.now[0], *self.then]
        return {b.way: a.total / b.total for a, b in zip(before, self.then, strict=False)}

    @property
    def overall(self) -> dict[str, float]:
        """The gain of all together, over each way of `now`."""
        return {each.way: each.total / self.then[-1].total for each in self.now}

    def lines(self) -> list[str]:
        def against(ours: Compute) -> str:
            gains = (
                f"{gain_text(each.total / ours.total)} against {each.way}" for each in self.now
            )
            return ", ".join(gains)

        packed, *others = self.then
        lines = [f"{packed.way}: {against(packed)}"]
        lines += [f"{each.way}: {gain_text(self.gains[each.way])}" for each in others]
        if others:
            lines.append(f"together: {against(others[-1])}")
        if self.later_epochs:
            lines.append(f"from the second epoch: {against(self.later_epochs)}")
        basis = (
            f"estimated compute of {self.model}" if self.model else "tokens, as no model is known"
        )
        epochs = f" over {self.epochs} epochs" * (self.epochs > 1)
        return [*lines, f"counted in {basis}{epochs}, for batches of {self.batch_size} now"]

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"gains": self.gains, "overall": self.overall}


def gain_text(gain: float) -> str:
    if 1 / _NO_GAIN < gain < _NO_GAIN:
        return "no gain"
    return f"{gain:.2f}x" if gain > 1 else f"slower ({gain:.2f}x)"


def forecast_of(
    preview: AnyPreview, costs: ModelCosts, batch_size: int, epochs: int = 1
) -> Forecast:
    """The batches of now are simulated on the same ranks, on a random draw of large data."""
    batch_size = whole_number("the current batch size", batch_size, 1)
    epochs, ranks = whole_number("epochs", epochs, 1), preview.settings.world_size
    drawn = draw(preview)
    # As many samples in a step as the plan has, since accumulation evens out the ranks.
    in_step = len(preview.sample_rows.members) / preview.plan.steps
    shape = batch_size, max(round(in_step / ranks / batch_size), 1), ranks
    now = {
        way: batched(drawn, costs, way, shape)
        for way in ("padded batches", "length-grouped batches", "padding-free batches")
    }
    then = planned(preview, costs, drawn)
    later = None
    if costs.kept and preview.data is not None:
        first, later = kept(preview, costs, [*then.values()][-1])
        then["vision_cache"] = (first + (epochs - 1) * later) / epochs
    whole = now["padded batches"].sum()

    def share(way: str, parts: Floats) -> Compute:
        encoder, projector, *others = (parts / whole).tolist()
        names = ("language_model", "attention", "output_layer", "waiting")
        return Compute(way=way, tower=encoder + projector, **dict(zip(names, others, strict=True)))

    return Forecast(
        model=costs.name,
        batch_size=batch_size,
        epochs=epochs,
        now=[share(*each) for each in now.items()],
        then=[share(*each) for each in then.items()],
        later_epochs=None if later is None else share("later epochs", later),
    )
