"""Where a loader stands in its epoch, and how a saved position carries over to a new job."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import index
from typing import Any

from vlmpack.data.epoch_plan import EpochPlan
from vlmpack.data.schedule import Progress, Schedule
from vlmpack.errors import ResumeError
from vlmpack.loading.earlier_defaults import edition_of
from vlmpack.loading.state import DIGEST_CHARACTERS, STATE_VERSION, check_state, identity


@dataclass(frozen=True, eq=False, kw_only=True)
class PlanPosition:
    """`consumed` batches of `plan`, which covers what the earlier runs `done` left unseen."""

    epoch: int
    plan: EpochPlan
    done: tuple[Progress, ...] = ()
    consumed: int = 0

    @property
    def batches(self) -> int:
        return sum(progress.batches for progress in self.done) + self.consumed


def save(position: PlanPosition, schedule: Schedule) -> dict[str, Any]:
    history = (*position.done, schedule.shape._replace(batches=position.consumed))
    return {
        "version": STATE_VERSION,
        "kind": "Loader",
        "epoch": position.epoch,
        "stretches": [each.saved() for each in history],
        "plan": position.plan.fingerprint[:DIGEST_CHARACTERS],
        "identity": identity(schedule.data.fingerprint, schedule.settings),
    }


def read_position(state: Mapping[str, Any]) -> tuple[int, str, list[Progress]]:
    """A state's epoch, the digest of its plan, and what each run of the epoch consumed."""
    try:
        epoch, fingerprint = index(state["epoch"]), state["plan"]
        *done, last = (Progress(*map(int, progress)) for progress in state["stretches"])
        if epoch < 0 or any(min(each[:3]) < 1 or min(each) < 0 for each in (*done, last)):
            raise ValueError("a count is out of range")
    except (KeyError, TypeError, ValueError) as error:
        raise ResumeError(
            f"The state is damaged ({error!r}). Use an earlier checkpoint."
        ) from error
    return epoch, fingerprint, [*done, last]


def step_of_first_edition(state: Mapping[str, Any], schedule: Schedule) -> dict[str, int | None]:
    """The settings that go on with a run for which 0.1.0 turned `samples_per_step` into passes.

    Its state holds only those passes. They count as chosen if they are what it would have chosen.
    """
    wanted, last = schedule.settings.samples_per_step, read_position(state)[2][-1]
    if not wanted or edition_of(state) > 1 or last.samples_per_step:
        return {}
    if (last.world_size, last.batch_size) != schedule.shape[:2]:
        return {}
    ids, free = schedule.epoch_ids(0), replace(schedule.settings, samples_per_step=None)
    rows = schedule.planner(ids, replace(free, grad_accum=last.grad_accum))[0].packed_rows
    passes = max(wanted * rows / (len(ids) * last.world_size * last.batch_size), 1)
    if abs(passes - last.grad_accum) > 0.5 + passes / 50:  # on large data, it went by an estimate
        return {}
    return {"samples_per_step": None, "grad_accum": last.grad_accum}


def restore(state: Mapping[str, Any], schedule: Schedule) -> PlanPosition:
    check_state(state, "Loader", identity(schedule.data.fingerprint, schedule.settings))
    epoch, fingerprint, (*done, last) = read_position(state)
    now, then = schedule.shape, last._replace(batches=0)
    plan = schedule.plan(epoch, done, then)
    if (last.batches or done) and plan.fingerprint[:DIGEST_CHARACTERS] != fingerprint:
        raise ResumeError(
            "Cannot resume: the data and settings are the same, but the plan is not, as another "
            "version of vlmpack or its solver made it. Use the first run's versions and "
            "VLMPACK_CACHE, or begin a new epoch without the state."
        )
    if not 0 <= last.batches <= plan.batches:
        raise ResumeError(
            f"The state is damaged: it is at batch {last.batches} of {plan.batches}. "
            "Use an earlier checkpoint."
        )
    if then == now:
        return PlanPosition(epoch=epoch, plan=plan, done=tuple(done), consumed=last.batches)

    steps, within_step = plan.step_and_turn(last.batches)
    if not within_step:
        reshaped = schedule.plan(epoch, done)
        if not steps or reshaped.has_steps_of(plan):
            consumed = int(reshaped.plan.starts[steps]) if reshaped.plan else 0
            return PlanPosition(epoch=epoch, plan=reshaped, done=tuple(done), consumed=consumed)
    return PlanPosition(epoch=epoch, plan=schedule.plan(epoch, (*done, last)), done=(*done, last))
