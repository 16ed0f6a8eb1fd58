"""Where a loader stands in its epoch, and how a saved position carries over to a new job."""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import index
from typing import Any

from vlmpack.data.epoch_plan import EpochPlan
from vlmpack.data.schedule import Progress, Schedule
from vlmpack.errors import ResumeError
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

    @property
    def steps_before_plan(self) -> int:
        return sum(progress.steps for progress in self.done)


def save(position: PlanPosition, schedule: Schedule) -> dict[str, Any]:
    history = (*position.done, schedule.shape._replace(batches=position.consumed))
    return {
        "version": STATE_VERSION,
        "kind": "Loader",
        "epoch": position.epoch,
        "stretches": [list(each if each.shard_window else each[:4]) for each in history],
        "plan": position.plan.fingerprint[:DIGEST_CHARACTERS],
        "identity": identity(schedule.data.fingerprint, schedule.settings),
    }


def restore(state: Mapping[str, Any], schedule: Schedule) -> PlanPosition:
    check_state(state, "Loader", identity(schedule.data.fingerprint, schedule.settings))
    try:
        epoch, fingerprint = index(state["epoch"]), state["plan"]
        *done, last = (Progress(*map(int, progress)) for progress in state["stretches"])
        if epoch < 0 or any(min(each[:3]) < 1 or min(each) < 0 for each in (*done, last)):
            raise ValueError("a count is out of range")
    except (KeyError, TypeError, ValueError) as error:
        raise ResumeError(
            f"The state is damaged ({error!r}). Use an earlier checkpoint."
        ) from error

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

    steps, within_step = divmod(last.batches, then.grad_accum)
    if not within_step:
        reshaped = schedule.plan(epoch, done)
        if not steps or reshaped.fingerprint == plan.fingerprint:
            consumed = steps * now.grad_accum
            return PlanPosition(epoch=epoch, plan=reshaped, done=tuple(done), consumed=consumed)
    return PlanPosition(epoch=epoch, plan=schedule.plan(epoch, (*done, last)), done=(*done, last))
