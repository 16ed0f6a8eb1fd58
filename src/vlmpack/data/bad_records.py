"""What a bad record leads to, whether it is found when measuring, streaming or decoding."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence

from vlmpack.data.options import BadRecordOptions
from vlmpack.errors import BadRecordError, DataError, VlmpackWarning
from vlmpack.skipped import Skipped, describe_causes
from vlmpack.sources import FILTERED

# A pass cannot wait for its end to judge the data, nor judge it by its first few records.
ENOUGH_RECORDS = 2048
_MOST_IN_A_ROW = 32


def is_fault(cause: str) -> bool:
    """Records that a rating or the user's layout function leaves out are not faults."""
    return cause not in FILTERED


class BadRecordPolicy(BadRecordOptions):
    def skip(self, sample_id: int, error: BadRecordError) -> Skipped:
        """The note for a record that is left out, unless the user asked to stop."""
        if self.on_error == "raise" and is_fault(error.cause):
            remedy = f'To go on without sample {sample_id}, pass on_error="skip".'
            detail = f"{error.detail.rstrip('.')}. {remedy}"
            raise BadRecordError(error.cause, detail, error.place) from error.__cause__
        return Skipped(sample_id, str(error), error.cause)

    def check_share(self, name: str, bad: int, records: int, causes: Callable[[], str]) -> None:
        if bad > self.max_bad_fraction * records:
            enough = (math.floor(100 * bad / records) + 1) / 100
            remedy = (
                f" To go on without them, pass max_bad_fraction={enough:g} "
                f"(now {self.max_bad_fraction})."
            )
            raise DataError(
                f"Too much of {name} is bad: {bad:,} of {records:,} records "
                f"{causes() or 'so far.'} `vlmpack check` lists them all.{remedy * (bad < records)}"
            )


class SkipCeiling:
    """Stops a pass in which too many samples prove unreadable, as when their images have gone."""

    def __init__(self, policy: BadRecordPolicy, causes: Callable[[], str]) -> None:
        self._policy = policy
        self._causes = causes
        self._samples = self._unreadable = self._in_a_row = 0

    def check(self, samples: int, with_media: int, unreadable: int, *, is_last: bool) -> None:
        """Count one batch. Text cannot fail, so only samples with media end a run of failures."""
        self._samples += samples
        self._unreadable += unreadable
        self._in_a_row = self._in_a_row + unreadable if unreadable == with_media else 0
        if self._in_a_row >= _MOST_IN_A_ROW and self._policy.max_bad_fraction < 1:
            raise DataError(
                f"The last {self._in_a_row} samples with images were all unreadable "
                f"{self._causes()} Check that their folder or server is still there. To go on "
                "regardless, pass max_bad_fraction=1."
            )
        if self._samples >= ENOUGH_RECORDS or is_last:
            self._policy.check_share("this pass", self._unreadable, self._samples, self._causes)


def causes_of(skipped: Sequence[Skipped]) -> str:
    counts = dict(Counter(entry.cause for entry in skipped).most_common())
    commonest = next(iter(counts))
    return describe_causes(counts, next(e.reason for e in skipped if e.cause == commonest))


def warn_left_out(skipped: Sequence[Skipped], total: int, listed_in: str) -> None:
    if skipped := [entry for entry in skipped if is_fault(entry.cause)]:
        message = f"Left out {len(skipped):,} of {total:,} records {causes_of(skipped)}"
        warnings.warn(f"{message} All are listed in {listed_in}.", VlmpackWarning, 3)
