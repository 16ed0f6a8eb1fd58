"""Frameworks that iterate a plain loader without telling it their ranks, steps or epochs.

A driver from `integrations/` begins the passes of such a framework, and says which position its
checkpoints save. It is a plugin, imported by name once the user has imported the framework.
"""

import sys
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any, Protocol

from vlmpack.batch import Batch

_LIGHTNING = "vlmpack.integrations.lightning.passes:LightningPasses"
_DRIVERS = {"lightning.pytorch": _LIGHTNING, "pytorch_lightning": _LIGHTNING}


class Driver(Protocol):
    def calling_loop(self, loader: Any) -> Any | None:
        """The framework's loop, if that is what called the loader's method."""

    def begin(self, loader: Any, loop: Any) -> Iterator[Batch]: ...

    def saved_position(self, loop: Any) -> Any: ...


class Drivers:
    """One loader's drivers."""

    def __init__(self) -> None:
        self._made: dict[str, Driver] = {}

    def calling(self, loader: Any) -> tuple[Driver, Any] | None:
        """The driver and the loop of the framework that is calling `loader`, if one is."""
        for name in {name for package, name in _DRIVERS.items() if package in sys.modules}:
            if name not in self._made:
                self._made[name] = resolve_name(name)()
            if loop := self._made[name].calling_loop(loader):
                return self._made[name], loop
        return None
