"""The forward passes that compare packed with alone, and that tell a leak from wrong positions.

Rounding noise is measured: the sample that differs most runs once more, with its embeddings moved
by one rounding step of the model's dtype. The tolerance is a multiple of that change.
"""

from collections.abc import Iterator
from functools import cached_property

import torch

from vlmpack.models import Family
from vlmpack.verification import causes
from vlmpack.verification.reference import BatchSample, ModelInputs
from vlmpack.verification.result import FailedCheck, LogitChanges
from vlmpack.verification.runner import Output, Runner

_LEAST_TOLERANCE = 1e-4
_FLOAT32_PRECISION = 2.0**-23
_NOISE_MARGIN = 3
_WINDOW = 16  # tokens; long enough to average out rounding, short enough to show a local fault
_CONTROL_TOKENS = 64
_POSITION_ROUNDING = 0.01  # for positions that are floats


def distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The RMS difference of logits in the worst window of tokens, over the logits' own RMS."""
    squares = (found - expected).square().mean(0)
    worst = squares.unfold(0, min(_WINDOW, len(squares)), 1).mean(1).max()
    return (worst / expected.square().mean().clamp_min(1e-30)).sqrt().item()


class Trial:
    """One batch, run packed and sample by sample. All outputs must be finite."""

    def __init__(
        self,
        runner: Runner,
        family: Family,
        batch: ModelInputs,
        packed: Output,
        alone: dict[BatchSample, Output],
        tolerance: float | None,
    ) -> None:
        self._runner, self._family = runner, family
        self._batch, self._packed, self._alone = batch, packed, alone
        self.samples = list(alone)
        self._generator = torch.Generator().manual_seed(0)
        self._differences = {s: self._from_alone(s, s.part_of(packed.logits)) for s in alone}
        self._worst = max(alone, key=self._differences.__getitem__)
        jittered = runner.alone(self._worst.alone, jitter=True)
        self._noise = self._from_alone(self._worst, jittered.logits[:, 0])
        self._tolerance = tolerance or max(self._least_tolerance(), _NOISE_MARGIN * self._noise)

    def _least_tolerance(self) -> float:
        """Rotary angles are float32, and so lose precision where positions start far from 0."""
        positions = self._packed.positions
        starts = [] if positions is None else [s.part_of(positions).min() for s in self.samples]
        return max(_LEAST_TOLERANCE, float(max(starts, default=0)) * _FLOAT32_PRECISION)

    def measurement(self, sample_ids: list[list[int]]) -> LogitChanges:
        return LogitChanges(
            sample_ids=sample_ids,
            difference=self._differences[self._worst],
            leak=max(self._leaks.values(), default=0.0),
            noise=self._noise,
            tolerance=self._tolerance,
            planted_leak=self._planted_leak,
        )

    def findings(self) -> list[FailedCheck]:
        found = [*self._leak_faults(), *self._position_faults()]
        if not found and self._differs:
            found = [self._other_fault()]
        planted = self._planted_leak
        if not found and not (planted or 0) > self._tolerance:
            found = [causes.insensitive(planted, self._tolerance)]
        return found

    @property
    def _differs(self) -> bool:
        return self._differences[self._worst] > self._tolerance

    def _from_alone(self, sample: BatchSample, logits: torch.Tensor) -> float:
        return distance(logits, self._alone[sample].logits[:, 0])

    def _leak_faults(self) -> Iterator[FailedCheck]:
        # Shapes are unchanged here, so even a change below the noise can explain a difference.
        limit = self._tolerance / 10 if self._differs else self._tolerance
        sample = max(self._leaks, key=self._leaks.__getitem__, default=None)
        if sample is not None and not self._leaks[sample] <= limit:
            yield FailedCheck(
                fault="leak",
                evidence=f"Samples see each other: the logits of sample {sample.id} move by "
                f"{self._leaks[sample]:.1e} when only the text of other samples is changed.",
                remedy=causes.leak_remedy(self._runner, self._family, self._batch, self.samples),
            )

    @cached_property
    def _leaks(self) -> dict[BatchSample, float]:
        """How much each sample's logits change when its neighbours' text is replaced."""
        leaks: dict[BatchSample, float] = {}
        if len(self.samples) < 2:
            return leaks
        evens, odds = self.samples[::2], self.samples[1::2]
        for rewritten, watched in ((evens, odds), (odds, evens)):
            ids = self._batch["input_ids"].clone()
            for sample in rewritten:
                ids[sample.row, sample.places] = self._rewritten(sample.part_of(ids))
            for sample in watched:  # which keeps the prefix that it shares
                ids[sample.row, sample.places] = sample.part_of(self._batch["input_ids"])
            if self._family.has_two_way_prompt:  # a shared prompt sees one branch's last token
                targets = self._batch.get("labels", ids).roll(-1, 1) >= 0
                ids = torch.where(targets, self._batch["input_ids"], ids)
            logits = self._runner.rerun({**self._batch, "input_ids": ids}, self._packed).logits
            for sample in watched:
                leaks[sample] = distance(*map(sample.part_of, (logits, self._packed.logits)))
        return leaks

    @cached_property
    def _planted_leak(self) -> float | None:
        """A positive control: the leak test on two texts joined as one sample, which must leak."""
        texts = [ids[self._is_text(ids)] for s in self.samples for ids in s.alone["input_ids"]]
        texts = [text[-_CONTROL_TOKENS:] for text in texts if len(text)]
        if len(texts) < 2:
            return None
        first, second = texts[:2]
        one, other = (
            self._runner.alone({"input_ids": torch.cat([before, second])[None]}).logits[:, 0]
            for before in (self._rewritten(first), first)
        )
        return distance(one[:, len(first) :], other[:, len(first) :])

    def _is_text(self, ids: torch.Tensor) -> torch.Tensor:
        return ~torch.isin(ids, self._added_ids)

    @cached_property
    def _added_ids(self) -> torch.Tensor:
        return torch.tensor(list(self._family.tokenizer.added_tokens_decoder), dtype=torch.int64)

    def _rewritten(self, ids: torch.Tensor) -> torch.Tensor:
        """`ids` with random text tokens in place of the text. Image and control tokens stay."""
        words = torch.cat([sample.alone["input_ids"][0] for sample in self.samples]).unique()
        words = words[self._is_text(words)]
        if not len(words):
            return ids
        drawn = words[torch.randint(len(words), ids.shape, generator=self._generator)]
        return torch.where(self._is_text(ids), drawn, ids)

    def _position_faults(self) -> Iterator[FailedCheck]:
        evidence = self._rotary_mismatch() or (self._differs and self._position_ids_mismatch())
        if evidence:
            yield FailedCheck(fault="positions", evidence=evidence, remedy=causes.POSITIONS_REMEDY)

    def _rotary_mismatch(self) -> str | None:
        """Compare the positions that reach the rotary embedding, which is exact in any dtype.

        A constant offset is allowed, as rotary attention depends only on relative positions.
        """
        for sample, alone in self._alone.items():
            if self._packed.positions is None or alone.positions is None:
                continue
            found, expected = sample.part_of(self._packed.positions), alone.positions[..., 0, :]
            if found.shape == expected.shape:
                offsets = (found - expected).reshape(-1, found.shape[-1])
                wrong = ((offsets - offsets[0, 0]).abs() > _POSITION_ROUNDING).any(0).nonzero()
                if len(wrong):
                    at = int(wrong[0])
                    return (
                        f"Token {at} of sample {sample.id} has the position "
                        f"{found[..., at].tolist()} when packed, but "
                        f"{expected[..., at].tolist()} when the model numbers it alone."
                    )
        return None

    def _position_ids_mismatch(self) -> str | None:
        if (sample := causes.first_without_restart(self._batch, self.samples)) is not None:
            return f"The position_ids of sample {sample.id} don't restart and then count up by 1."
        sample, positions = self._worst, self._batch.get("position_ids")
        if positions is None:
            return None
        own = sample.part_of(positions).as_subclass(torch.Tensor)
        given = {**sample.alone, "position_ids": own.unsqueeze(-2)}
        moved = self._from_alone(sample, self._runner.alone(given).logits[:, 0])
        if moved > self._tolerance:
            return (
                f"Even by itself, sample {sample.id} moves by {moved:.1e} when it is given its "
                "position_ids from the batch in place of the model's own."
            )
        return None

    def _other_fault(self) -> FailedCheck:
        """Neither neighbours nor position_ids explain the difference."""
        wrong = [s for s, found in self._differences.items() if found > self._tolerance]
        evidence = (
            f"Sample {self._worst.id} differs from itself alone by "
            f"{self._differences[self._worst]:.1e}, though other samples' text doesn't reach it."
        )
        return causes.explain_difference(evidence, self._batch, self.samples, wrong)
