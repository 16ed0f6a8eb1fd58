"""A loader's position, its saved form, and the checks that it belongs to a given loader."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any, Protocol, TypeVar

from vlmpack.errors import ResumeError, differences
from vlmpack.loading.earlier_defaults import ChangedStateError
from vlmpack.options import about
from vlmpack.planning import PlanSettings
from vlmpack.sample import IMAGE

STATE_VERSION = 1
DIGEST_CHARACTERS = 10


class Position(Protocol):
    """Where a loader stands. Each kind of loader adds what it needs to go on from there."""

    @property
    def epoch(self) -> int: ...

    @property
    def batches(self) -> int:
        """Handed out on each rank since the epoch's start."""


P = TypeVar("P", bound=Position)


@dataclass(frozen=True, kw_only=True)
class NextPass:
    """What is known of a pass before its first batch.

    `source` is a digest of the data. The epoch has had `step` whole optimizer steps and `turn`
    batches of one more. The first batch is number `first_turn` of its step, which is `turn` unless
    the step shape changed. `batches` and `steps` to come, with any step that is open, and the
    source's `samples` are None for a stream.
    """

    source: str
    step: int
    turn: int
    first_turn: int
    batches: int | None = None
    steps: int | None = None
    samples: int | None = None

    @property
    def steps_begun(self) -> int:
        return self.step + bool(self.turn)


def identity(fingerprint: Mapping[str, str], settings: PlanSettings) -> dict[str, Any]:
    """All that must stay the same for a position to keep its meaning, as plain JSON."""
    facts: dict[str, Any] = {name: text[:DIGEST_CHARACTERS] for name, text in fingerprint.items()}
    for field in fields(settings):
        # Unset options are left out, so that adding one to the library keeps old states valid.
        stored, value = about(field).saved_as, getattr(settings, field.name)
        if stored and value is not None:
            facts[stored] = value
    facts |= {f"dummy_{kind}": True for kind in settings.dummy_kinds if kind != IMAGE}
    weights = settings.cost_weights
    facts["cost_weights"] = [weights.tokens, weights.attention, weights.images]
    return facts


def check_state(state: Any, kind: str, own_identity: Mapping[str, Any]) -> None:
    """Refuse a state of another kind, format version, data or settings."""
    check_format(state, kind)
    refuse_changes(kind, state["identity"], own_identity)


def check_format(state: Any, kind: str) -> None:
    if not isinstance(state, Mapping) or not isinstance(state.get("identity"), Mapping):
        raise ResumeError(
            f"This is not a vlmpack state. Pass what a {kind}'s state_dict() returned."
        )
    if state.get("version") != STATE_VERSION:
        raise ResumeError(
            f"The state has format version {state.get('version')!r}, and this vlmpack reads "
            f"version {STATE_VERSION}. Upgrade vlmpack."
        )
    if state.get("kind") != kind:
        raise ResumeError(f"The state was saved by a {state.get('kind')}, and this is a {kind}.")


def refuse_changes(kind: str, saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    if changed := differences(saved, own):
        names = [name for name in {**saved, **own} if saved.get(name) != own.get(name)]
        raise ChangedStateError(
            f"Cannot resume: the saved state and this {kind} differ in {changed}. Samples would be "
            "lost or repeated. Restore what changed, or begin a new epoch without the state.",
            names,
        )


def saved_settings(state: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """A state's values of the plan settings with these names."""
    ids = {field.name: about(field).saved_as for field in fields(PlanSettings)}
    return {name: state["identity"].get(ids[name]) for name in names if ids[name]}
