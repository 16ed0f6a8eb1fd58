"""A stream's side of a split, and the checks that it loses and leaks nothing."""

from collections import deque
from itertools import chain

import numpy as np

from vlmpack.data.bad_records import ENOUGH_RECORDS
from vlmpack.index.table import Measurement
from vlmpack.loading.options import SplitOptions
from vlmpack.planning.epoch.split import by_fraction, check_fraction, common_beginnings
from vlmpack.questions import Question, Remedy

_USE_LOAD = Remedy("decide from all records at once, use vlmpack.load and its split")


class Split(SplitOptions):
    """`Dataset.split`, as far as it can be decided from one record alone."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eval_fraction is not None:
            check_fraction(self.eval_fraction)

    def sides(self, line: Measurement) -> set[str]:
        """Each file has a side of its own, so that none can be on both whatever else is read."""
        if self.eval_fraction is None:
            return {"train"}
        prompt = line.beginnings[:1] if self.split_by == "prompt" else ()
        # A video's sound goes where the video does.
        parts = zip(line.media_hashes, line.media_sizes, strict=True)
        files = [content for content, size in parts if not getattr(size, "is_track", 0)]
        names = files or [*prompt] or [line.hash]
        names = [min(names)] if self.unique_images else names
        is_eval = by_fraction(np.array(names, np.uint64), self.eval_fraction, self.split_seed)
        return {"eval" if found else "train" for found in is_eval}


def straddling(place: str) -> Question:
    message = (
        "A record has media on both sides of the split. A stream cannot tell whether other "
        "records hold them too, so it would be lost or would leak."
    )
    answers = (Remedy("say that no two records share an image", unique_images=True), _USE_LOAD)
    return Question("", message, place=place, answers=answers)


class TwinWatch:
    """Looks among the latest records for one prompt or beginning on both sides of the split."""

    def __init__(self) -> None:
        self._latest: deque[tuple[list[int], bool, str]] = deque(maxlen=2 * ENOUGH_RECORDS)
        self._new = 0

    def add(self, line: Measurement, sides: set[str], place: str) -> None:
        if not self._latest or self._latest[-1][2] != place:
            self._latest.append((list(line.beginnings), "eval" in sides, place))
            self._new += 1

    def question(self, *, at_end: bool) -> Question | None:
        """A fixed instruction shows only among many records, so this waits for enough of them."""
        if self._new < (1 if at_end else ENOUGH_RECORDS):
            return None
        self._new = 0
        lists, is_eval, places = zip(*self._latest, strict=True)
        owners = np.repeat(np.arange(len(lists)), list(map(len, lists)))
        hashes = np.fromiter(chain(*lists), np.uint64)
        fixed = common_beginnings((owners, hashes), lists.count([]), lenient=True)
        held_out = np.array(is_eval)[owners]
        leaked = np.setdiff1d(np.intersect1d(hashes[held_out], hashes[~held_out]), fixed)
        if not len(leaked):
            return None
        is_first = hashes == leaked[0]
        one, other = (places[owners[is_first & side][0]] for side in (held_out, ~held_out))
        message = "Records with one prompt or beginning fall on both sides of the split."
        answers = (
            Remedy("choose the side by the prompt", split_by="prompt"),
            _USE_LOAD,
            Remedy("let each record have a side of its own", split_by="record"),
        )
        records = len(np.unique(owners[np.isin(hashes, leaked)]))
        return Question("", message, f"like {other}", records, one, answers=answers)
