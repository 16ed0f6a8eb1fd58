"""Run a tower once for each distinct part of a pass, and keep what a frozen one gives."""

from vlmpack.models.towers.parts import MediaParts
from vlmpack.models.towers.setup import hold_outputs, kept_part

__all__ = ["MediaParts", "hold_outputs", "kept_part"]
