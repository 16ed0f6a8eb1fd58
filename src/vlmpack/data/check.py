"""List every bad record of a source, and all that is passed over, in one pass."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vlmpack.data.recipe import read_recipe
from vlmpack.data.schedule import apply_budgets, dummies_for
from vlmpack.errors import BadRecordError, DataError, VlmpackWarning
from vlmpack.index import steps
from vlmpack.index.groups import take_group
from vlmpack.index.index import Note
from vlmpack.index.measure import Measurer
from vlmpack.index.probing import Record, probe
from vlmpack.index.table import Measurement
from vlmpack.models import Family
from vlmpack.notices import Notice, merged
from vlmpack.planning import PlanSettings, Sizes
from vlmpack.planning.settings import Dummies
from vlmpack.progress import progress
from vlmpack.questions import UNCLEAR, Question, Reading, UnclearSourceError, settle
from vlmpack.sample import Sample
from vlmpack.skipped import OVER_BUDGET
from vlmpack.sources import FILTERED, Locator, ReadOptions, Shard, open_source
from vlmpack.sources.media.kinds import check_decoding
from vlmpack.sources.options import with_changes
from vlmpack.sources.shard import scan_or_warn

_WHOLE_FILE = Locator(-1, -1, -1)
_NOTICES_HELD = 4096


def _records(shard: Shard) -> Iterator[Record]:
    """A file that breaks off counts as one more bad record, and the next file is still checked."""
    try:
        yield from scan_or_warn(shard)
    except UnclearSourceError:
        raise
    except DataError as error:
        yield _WHOLE_FILE, BadRecordError("broken file", str(error))


@dataclass(kw_only=True)
class CheckResult:
    """`reading` is what the records settled. `uses` counts the records with each field and use."""

    records: int = 0
    faults: list[Note] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    reading: list[str] = field(default_factory=list)
    uses: Counter[tuple[str, str]] = field(default_factory=Counter)


class _Sized(NamedTuple):
    id: int
    shard: Shard
    locator: Locator
    sizes: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Checker:
    """Without a `family`, tokens and image shapes go unchecked. `decode` finds damaged media."""

    options: ReadOptions
    family: Family | None = None
    budgets: PlanSettings | None = None
    dummy_image: bool = True
    decode: bool = False

    def check(self, source: Any) -> CheckResult:
        # Opening a source warns of whole files that it passes over.
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always", VlmpackWarning)
            result = self._scan(source)
        own = (str(each.message) for each in warned if each.category is VlmpackWarning)
        result.notices[:0] = [Notice("", message, records=0) for message in dict.fromkeys(own)]
        return result

    def _scan(self, source: Any) -> CheckResult:
        whole, sized = CheckResult(), []
        first_with_hash: dict[int, int] = {}
        recipe = read_recipe(source, self.options)
        with progress("Checking", "records") as advance:
            for part in recipe.ingredients.values() if recipe else [None]:
                options = with_changes(self.options, part.options if part else {})
                opened = part.source(options) if part else source
                read = partial(self._read, opened, options, whole.records, first_with_hash, advance)
                given = options.given() | (self.family.options.given() if self.family else {})
                (result, sizes, hashes), questions = settle(read, given)
                whole.records += result.records
                whole.faults += result.faults
                whole.notices = merged([*whole.notices, *result.notices])
                whole.questions += questions
                whole.reading += result.reading
                whole.uses += result.uses
                first_with_hash |= hashes
                sized += sizes
        whole.faults = sorted([*whole.faults, *self._over_budget(sized)], key=lambda n: n.id)
        return whole

    def _read(
        self,
        source: Any,
        options: ReadOptions,
        first_id: int,
        earlier: Mapping[int, int],
        advance: Callable[[int], Any],
        reading: Reading,
    ) -> tuple[tuple[CheckResult, list[_Sized], dict[int, int]], list[Notice]]:
        """One source under one reading. `earlier` has the first sample with each hash so far."""
        result, sized = CheckResult(reading=list(reading.effects)), []
        hashes, found, pairs = dict[int, int](), list[Notice](), list[tuple[int, int]]()
        options = options.following(reading)
        for shard, sample, line in self._lines(source, options, advance):
            sample_id, faults = first_id + result.records, self._faults(sample, line, options)
            if line.cause is None:  # a sound record does not repeat a bad one
                first = hashes.setdefault(line.hash, earlier.get(line.hash, sample_id))
                if first != sample_id:
                    faults.append(("duplicate", f"it repeats sample {first}; remove one"))
                pairs.append((line.step_hash, line.earlier_hash))
            if faults or line.notices:
                place = shard.name if line.locator == _WHOLE_FILE else shard.place(line.locator)
                result.faults += [Note(sample_id, place, *fault) for fault in faults]
                found += [replace(notice, place=place) for notice in line.notices]
                found = merged(found) if len(found) > _NOTICES_HELD else found
            if isinstance(sample, Sample):
                result.uses.update(list(dict.fromkeys(sample.uses)))
            if self.budgets is not None and (encoded := line.encoded) is not None:
                sizes = encoded.tokens, encoded.images, encoded.image_tokens, encoded.overrun
                sized.append(_Sized(sample_id, shard, line.locator, (*sizes, line.kinds)))
            result.records += 1
        found = merged(found)
        result.notices = [notice for notice in found if not isinstance(notice, Question)]
        train_on = self.family.options.train_on if self.family else "assistant"
        columns = np.array(pairs, np.uint64).reshape(-1, 2).T
        if steps.are_looked_for(train_on, options.ignore_fields) and steps.repeated(*columns):
            result.reading.append(steps.EFFECT)
        return (result, sized, hashes), found

    def _lines(
        self, source: Any, options: ReadOptions, advance: Callable[[int], Any]
    ) -> Iterator[tuple[Shard, Sample | BadRecordError, Measurement]]:
        """Each record, with what measuring found of its first sample."""
        for shard in open_source(source, options):
            scan = _records(shard)
            while group := take_group(scan):
                if self.family is None:
                    lines = [probe(record, options) for record in group]
                else:
                    lines = Measurer(family=self.family, options=options).lines(group)
                firsts = (line for line in lines if not line.piece)
                for (_, sample), line in zip(group, firsts, strict=True):
                    yield shard, sample, line
                advance(len(group))

    def _faults(
        self, sample: Sample | BadRecordError, line: Measurement, options: ReadOptions
    ) -> list[tuple[str, str]]:
        if line.cause is not None or not isinstance(sample, Sample):
            is_fault = line.cause not in (*FILTERED, UNCLEAR)
            return [(line.cause or "", line.detail or "")] if is_fault else []
        if self.decode:
            try:
                for part, size in zip(sample.media, line.media_sizes, strict=True):
                    check_decoding(part, size, options)
            except BadRecordError as error:
                return [(error.cause, error.detail)]
        return []

    def _over_budget(self, sized: Sequence[_Sized]) -> Iterator[Note]:
        if self.budgets is None or self.family is None or not sized:
            return
        columns = np.array([each.sizes for each in sized]).T.copy()
        tokens, images, image_tokens, overrun, kinds = columns
        sizes = Sizes(tokens=tokens, images=images, image_tokens=image_tokens, overrun=overrun)
        dummies = dummies_for(self.family, kinds)
        _, left_out = apply_budgets(sizes, self.budgets, dummies if self.dummy_image else Dummies())
        for at in left_out.positions.tolist():
            sample_id, shard, locator, _ = sized[at]
            yield Note(sample_id, shard.place(locator), OVER_BUDGET, left_out.reason(at))
