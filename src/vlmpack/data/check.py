"""List every bad record of a source, and all that is passed over, in one pass."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from vlmpack.data.reading import check_decoding
from vlmpack.data.recipe import read_recipe
from vlmpack.data.schedule import apply_budgets, dummies_for
from vlmpack.errors import BadRecordError, DataError, VlmpackWarning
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
from vlmpack.sample import Sample
from vlmpack.skipped import OVER_BUDGET
from vlmpack.sources import FILTERED, Locator, ReadOptions, Shard, open_source
from vlmpack.sources.options import with_changes
from vlmpack.sources.shard import scan_or_warn

_WHOLE_FILE = Locator(-1, -1, -1)


def _records(shard: Shard) -> Iterator[Record]:
    """A file that breaks off counts as one more bad record, and the next file is still checked."""
    try:
        yield from scan_or_warn(shard)
    except DataError as error:
        yield _WHOLE_FILE, BadRecordError("broken file", str(error))


@dataclass(kw_only=True)
class CheckResult:
    """`uses` counts the records in which each field had each use."""

    records: int = 0
    faults: list[Note] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    uses: Counter[tuple[str, str]] = field(default_factory=Counter)


class _Sized(NamedTuple):
    id: int
    shard: Shard
    locator: Locator
    sizes: tuple[int, int, int, int]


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
        result, sized = CheckResult(), []
        first_with_hash: dict[int, int] = {}
        has_images, readable = False, 0
        for shard, sample, line, faults in self._lines(source):
            if line.cause is None:  # a sound record does not repeat a bad one
                first = first_with_hash.setdefault(line.hash, result.records)
                if first != result.records:
                    faults.append(("duplicate", f"it repeats sample {first}; remove one"))
            if faults or line.notices:
                place = shard.name if line.locator == _WHOLE_FILE else shard.place(line.locator)
                result.faults += [Note(result.records, place, *fault) for fault in faults]
                found = (replace(notice, place=place) for notice in line.notices)
                result.notices = merged([*result.notices, *found])
            if isinstance(sample, Sample):
                result.uses.update(list(dict.fromkeys(sample.uses)))
                has_images |= bool(sample.media)
                readable += 1
            if self.budgets is not None and (encoded := line.encoded) is not None:
                sizes = encoded.tokens, encoded.images, encoded.image_tokens, line.kinds
                sized.append(_Sized(result.records, shard, line.locator, sizes))
            result.records += 1
        if self.family is not None and readable and not has_images:
            measurer = Measurer(family=self.family, options=self.options)
            result.notices += measurer.no_images(readable)
        result.faults = sorted([*result.faults, *self._over_budget(sized)], key=lambda n: n.id)
        return result

    def _lines(
        self, source: Any
    ) -> Iterator[tuple[Shard, Sample | BadRecordError, Measurement, list[tuple[str, str]]]]:
        """Each record, with what measuring found, and the cause and detail of each fault."""
        with progress("Checking", "records") as advance:
            for shard, options in self._shards(source):
                scan = _records(shard)
                while group := take_group(scan):
                    if self.family is None:
                        lines = [probe(record, options) for record in group]
                    else:
                        lines = Measurer(family=self.family, options=options).lines(group)
                    for (_, sample), line in zip(group, lines, strict=True):
                        yield shard, sample, line, self._faults(sample, line, options)
                    advance(len(group))

    def _shards(self, source: Any) -> Iterator[tuple[Shard, ReadOptions]]:
        recipe = read_recipe(source, self.options)
        for part in recipe.ingredients.values() if recipe else [None]:
            options = with_changes(self.options, part.options if part else {})
            for shard in open_source(part.source(options) if part else source, options):
                yield shard, options

    def _faults(
        self, sample: Sample | BadRecordError, line: Measurement, options: ReadOptions
    ) -> list[tuple[str, str]]:
        if line.cause is not None or not isinstance(sample, Sample):
            return [] if line.cause in FILTERED else [(line.cause or "", line.detail or "")]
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
        tokens, images, image_tokens, kinds = np.array([each.sizes for each in sized]).T.copy()
        sizes = Sizes(tokens=tokens, images=images, image_tokens=image_tokens)
        dummies = dummies_for(self.family, int(np.bitwise_or.reduce(kinds)))
        _, left_out = apply_budgets(sizes, self.budgets, dummies if self.dummy_image else Dummies())
        for at in left_out.positions.tolist():
            sample_id, shard, locator, _ = sized[at]
            yield Note(sample_id, shard.place(locator), OVER_BUDGET, left_out.reason(at))
