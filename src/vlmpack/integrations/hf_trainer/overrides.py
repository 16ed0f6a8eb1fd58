"""Refuse a base class whose methods are not those that the trainers override.

Were a method renamed, its override would never run, and were its arguments changed, they would be
taken for each other. Either would make training go wrong silently.
"""

from collections.abc import Iterable
from functools import wraps
from inspect import signature
from typing import Any, TypeVar

from vlmpack.errors import SettingsError

Class = TypeVar("Class", bound=type)


def check_base(trainer_class: type, used: Iterable[str]) -> None:
    """The bases must have `used`, and each method marked `@override` with the same arguments."""
    classes = trainer_class.__mro__
    ours = [cls for cls in classes if cls.__module__.startswith("vlmpack.")]
    # From the root down, so that the library's own definition is the one found.
    bases = classes[: classes.index(ours[-1]) : -1]

    of_trl = [
        base for base in bases if base.__module__.startswith("trl.") and hasattr(base, "train")
    ]
    if of_trl and not any(issubclass(cls, of_trl[-1]) for cls in ours):
        raise SettingsError(
            f"PackingMixin cannot drive TRL's {of_trl[-1].__name__}, which makes its batches and "
            "its loss in its own way. Subclass vlmpack.SFTTrainer or vlmpack.DPOTrainer, or use "
            "TRL's trainer as it is."
        )

    def original(name: str) -> Any:
        return next((vars(base)[name] for base in bases if name in vars(base)), None)

    methods = [item for cls in ours for item in vars(cls).items() if _is_override(item[1])]
    if missing := {name for name in (*used, *dict(methods)) if original(name) is None}:
        raise SettingsError(
            f"{trainer_class.__name__} has no base class with {', '.join(sorted(missing))}. List "
            f"PackingMixin before a Trainer class. {_REMEDY}"
        )
    for name, method in methods:
        if not _fits(method, original(name)):
            raise unexpected(f"{name} takes ({', '.join(signature(original(name)).parameters)})")


def can_step_aside(cls: Class) -> Class:
    """Make each override give way to the base's method in a trainer whose `_steps_aside` is set."""

    def giving_way(name: str, method: Any) -> Any:
        @wraps(method)
        def call(self: Any, *given: Any, **keywords: Any) -> Any:
            if self._steps_aside:
                return getattr(super(cls, self), name)(*given, **keywords)
            return method(self, *given, **keywords)

        return call

    for name, member in list(vars(cls).items()):
        if _is_override(member):
            setattr(cls, name, giving_way(name, member))
    return cls


def unexpected(finding: str) -> SettingsError:
    return SettingsError(f"This Trainer is not one that vlmpack can drive: {finding}. {_REMEDY}")


_REMEDY = "Use versions of transformers and TRL from vlmpack's docs/reference/frameworks.md."


def _is_override(member: Any) -> bool:
    return callable(member) and hasattr(member, "__override__")


def _fits(ours: Any, theirs: Any) -> bool:
    """Our named arguments are their first ones, and we pass on any others."""
    (own, takes_more), (wanted, _) = _arguments(ours), _arguments(theirs)
    return own == (wanted[: len(own)] if takes_more else wanted)


def _arguments(method: Any) -> tuple[list[str], bool]:
    every = signature(method).parameters.values()
    named = [each.name for each in every if each.kind is each.POSITIONAL_OR_KEYWORD]
    return named, any(each.kind is each.VAR_KEYWORD for each in every)
