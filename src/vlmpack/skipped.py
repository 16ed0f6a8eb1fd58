"""What is said of each sample that is left out."""

from collections.abc import Mapping
from dataclasses import dataclass, field

OVER_BUDGET = "over budget"


@dataclass(frozen=True)
class Skipped:
    """A sample that is not trained on, or not in full.

    Attributes:
        id: Its id.
        reason: Its place, the cause and the remedy, to read.
        cause: A short fixed phrase, to count by.
    """

    id: int
    reason: str
    cause: str = field(default="", repr=False)


def describe_causes(counts: Mapping[str, int], example: str) -> str:
    causes = ", ".join(f"{cause}: {count:,}" for cause, count in counts.items())
    return f"({causes}). For example, {example.rstrip('.')}."
