"""What `verify` found."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

Fault = Literal[
    "tokens",
    "pixels",
    "audio",
    "labels",
    "leak",
    "positions",
    "gradients",
    "mismatch",
    "inconclusive",
]


@dataclass(frozen=True, kw_only=True)
class FailedCheck:
    """One reason not to pass: what was seen, and what to do about it."""

    fault: Fault
    evidence: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.fault}: {self.evidence}\n  Remedy: {self.remedy}"


@dataclass(frozen=True, kw_only=True)
class LogitChanges:
    """Changes in one batch's logits, each relative to the logits' own RMS.

    `difference` is packed against alone, and `leak` the effect of rewriting a sample's neighbours:
    neither may exceed `tolerance`. `noise` is the effect of rounding. `planted_leak` is that of a
    leak made on purpose, which must exceed `tolerance`.
    """

    sample_ids: list[list[int]]
    difference: float
    leak: float
    noise: float
    tolerance: float
    planted_leak: float | None

    def __str__(self) -> str:
        planted = "none" if self.planted_leak is None else f"{self.planted_leak:.1e}"
        return (
            f"{sum(map(len, self.sample_ids))} samples: difference {self.difference:.1e}, "
            f"leak {self.leak:.1e}, tolerance {self.tolerance:.1e} "
            f"(rounding noise {self.noise:.1e}, planted leak {planted})"
        )


@dataclass(frozen=True, kw_only=True)
class GradientChanges:
    """Changes in the gradients of one training step, each relative to a gradient's own RMS.

    `difference` is packed against alone, and must not exceed `tolerance`. It is that of `weight`,
    the worst one, or under rounding coarser than float32's the worst of the better three quarters.
    `noise` is the effect of rounding.
    """

    difference: float
    weight: str
    noise: float
    tolerance: float

    def __str__(self) -> str:
        return (
            f"gradients' difference {self.difference:.1e}, tolerance {self.tolerance:.1e} "
            f"(rounding noise {self.noise:.1e})"
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Verification:
    """What `verify` found. It is true only if it passed. Print it for details.

    Attributes:
        findings: Each failed check, with its `fault`, its `evidence` and a `remedy`.
        measurements: For each batch, how far the logits differ, and the tolerance.
        step: The same for the gradients.
        notes: What could not be compared in the usual way.
    """

    model: str
    attention: str
    dtype: str
    device: str
    findings: tuple[FailedCheck, ...]
    measurements: tuple[LogitChanges, ...]
    notes: tuple[str, ...]
    step: GradientChanges | None = None  # None if an earlier check failed

    @property
    def passed(self) -> bool:
        """Whether packed equals alone, and the test could have found a leak."""
        return not self.findings

    @property
    def faults(self) -> tuple[Fault, ...]:
        """The names of the faults that were found, such as "leak"."""
        return tuple(finding.fault for finding in self.findings)

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        """All of it as JSON values."""
        return {"passed": self.passed, "faults": list(self.faults), **asdict(self)}

    def __repr__(self) -> str:
        verdict = f"FAILED ({', '.join(self.faults)})"
        if self.passed:
            verdict = "PASSED: packed equals alone"
        elif self.faults == ("inconclusive",):
            verdict = "INCONCLUSIVE"
        lines = [
            f"{verdict} on {self.model} ({self.attention}, {self.dtype}, {self.device})",
            *(f"  Batch of {measurement}" for measurement in self.measurements),
            *([f"  Training step: {self.step}"] if self.step else []),
            *map(str, self.findings),
            *(f"Note: {note}" for note in self.notes),
        ]
        return "\n".join(lines)
