"""Where a stream is: a step group that can be made again, and the batches handed out so far."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vlmpack.errors import ResumeError
from vlmpack.loading.earlier_defaults import RECORDS, ChangedStateError
from vlmpack.loading.state import STATE_VERSION, check_state
from vlmpack.loading.stream.step_sync import StepGroup
from vlmpack.loading.stream.window_packer import ResumePoint
from vlmpack.planning import PlanSettings

_KIND = "Stream"
_STEP_SHAPE = ("world_size", "batch_size", "grad_accum")  # which a state's identity leaves out
# Raise this when the same records and settings give other samples. A restored epoch ends under
# the revision that it began with: see `StreamMeasurer.in_revision`.
REVISION = 2


@dataclass(frozen=True, kw_only=True)
class StreamPosition:
    """Equal on all ranks. `batches` counts from the epoch's start; the rest is a `StepGroup`'s."""

    epoch: int
    batches: int = 0
    first_step: int = 0
    resume_points: tuple[ResumePoint, ...] = ()
    digest: str = ""
    revision: int = REVISION

    def after(self, batches: int, found: StepGroup) -> "StreamPosition":
        return StreamPosition(
            epoch=self.epoch,
            batches=batches,
            first_step=found.first_step,
            resume_points=tuple(found.resume_points),
            digest=found.digest,
            revision=self.revision,
        )

    def confirm(self, found: StepGroup) -> None:
        """Refuse to go on from here unless the step group came out as it did before."""
        if self.digest and found.first_step == self.first_step and found.digest != self.digest:
            raise ChangedStateError(
                f"Cannot resume: the samples around step {self.first_step} are not those that were "
                "there when the state was saved, so some would be lost or repeated. Give the same "
                "records in the same order, from their beginning, to the same version of vlmpack, "
                "or begin a new epoch without the state.",
                [RECORDS],
            )


def save(
    position: StreamPosition, identity: Mapping[str, Any], settings: PlanSettings
) -> dict[str, Any]:
    return {
        "version": STATE_VERSION,
        "kind": _KIND,
        "identity": dict(identity),
        **{name: getattr(settings, name) for name in _STEP_SHAPE},
        "epoch": position.epoch,
        "batches": position.batches,
        "first_step": position.first_step,
        "marks": [list(point) for point in position.resume_points],
        "digest": position.digest,
        "revision": position.revision,
    }


def restore(state: Any, identity: Mapping[str, Any], settings: PlanSettings) -> StreamPosition:
    check_state(state, _KIND, identity)
    try:
        saved_shape = {name: state[name] for name in _STEP_SHAPE}
        position = StreamPosition(
            epoch=_count(state["epoch"]),
            batches=_count(state["batches"]),
            first_step=_count(state["first_step"]),
            resume_points=tuple(ResumePoint._make(map(_count, point)) for point in state["marks"]),
            digest=str(state["digest"]),
            revision=_count(state.get("revision", 0)) if state["batches"] else REVISION,
        )
        ranks = saved_shape["world_size"] if position.batches else 0
        if len(position.resume_points) != ranks or bool(position.digest) != bool(ranks):
            raise ValueError("its resume points are not those of its ranks")
        if position.batches < position.first_step * saved_shape["grad_accum"]:
            raise ValueError("its batches come before its first step")
    except (KeyError, TypeError, ValueError) as error:
        raise ResumeError(f"The state is damaged ({error!r}). Use another checkpoint.") from None
    if position.revision > REVISION:
        raise ResumeError("The state was saved by a later version of vlmpack. Upgrade vlmpack.")
    for name, saved in saved_shape.items():
        if saved != getattr(settings, name):
            raise ResumeError(
                f"Cannot resume: the state was saved with {name}={saved}, and this stream has "
                f"{name}={getattr(settings, name)}. A stream has no index from which to plan the "
                "rest again. Use the same world size and step, or begin a new epoch without the "
                "state; vlmpack.Loader resumes on any world size."
            )
    return position


def _count(value: object) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"{value!r} is not a count")
    return value
