"""Refuse a base class that lacks what the trainers override or call.

Were a method renamed, its override would never run, and training would go wrong silently.
"""

from collections.abc import Iterable

from vlmpack.errors import SettingsError


def check_base(trainer_class: type, used: Iterable[str]) -> None:
    """The base classes must have `used`, and each method that vlmpack marks with `@override`."""
    classes = trainer_class.__mro__
    ours = [cls for cls in classes if cls.__module__.startswith("vlmpack.")]
    bases = classes[classes.index(ours[-1]) + 1 :]
    members = (member for cls in ours for member in vars(cls).items())
    needed = {*used, *(name for name, value in members if hasattr(value, "__override__"))}
    refuse_missing(trainer_class, needed - {name for base in bases for name in vars(base)})


def refuse_missing(trainer_class: type, missing: set[str]) -> None:
    if missing:
        raise SettingsError(
            f"{trainer_class.__name__} has no base class with {', '.join(sorted(missing))}. List "
            "PackingMixin before a Trainer class, and use transformers 5.27 and TRL 1.20."
        )
