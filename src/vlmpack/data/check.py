"""List every bad record of a source in one pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from vlmpack.data.reading import decode_measured
from vlmpack.data.recipe import read_recipe
from vlmpack.errors import BadRecordError, DataError
from vlmpack.index.index import Note
from vlmpack.index.measure import GROUP_RECORDS, Measurer, Record, probe
from vlmpack.index.table import Measurement
from vlmpack.models import Family
from vlmpack.planning import LeftOut, PlanSettings, Sizes
from vlmpack.progress import progress
from vlmpack.sample import Sample
from vlmpack.skipped import OVER_BUDGET
from vlmpack.sources import FILTERED, Locator, ReadOptions, Shard, open_source

_WHOLE_FILE = Locator(-1, -1, -1)


def _records(shard: Shard) -> Iterator[Record]:
    """A file that breaks off counts as one more bad record, and the next file is still checked."""
    try:
        yield from shard.scan()
    except DataError as error:
        yield _WHOLE_FILE, BadRecordError("broken file", str(error))


@dataclass(frozen=True, kw_only=True)
class Checker:
    """Without a `family`, tokens and image shapes go unchecked. `decode` finds truncated images."""

    options: ReadOptions
    family: Family | None = None
    budgets: PlanSettings | None = None
    decode: bool = False

    def check(self, source: Any) -> tuple[int, list[Note]]:
        """The number of records, and a note for each fault."""
        notes: list[Note] = []
        first_with_hash: dict[int, int] = {}
        records = 0
        with progress("Checking", "records") as advance:
            for shard, options in self._shards(source):
                scan = _records(shard)
                while group := list(islice(scan, GROUP_RECORDS)):
                    for line, faults in self._faults(group, options):
                        first = first_with_hash.setdefault(line.hash, records)
                        if line.cause is None and first != records:
                            faults.append(("duplicate", f"it repeats sample {first}; remove one"))
                        is_file = line.locator == _WHOLE_FILE
                        place = shard.name if is_file else shard.place(line.locator)
                        notes += [Note(records, place, *fault) for fault in faults]
                        records += 1
                    advance(len(group))
        return records, notes

    def _shards(self, source: Any) -> Iterator[tuple[Shard, ReadOptions]]:
        recipe = read_recipe(source, self.options)
        parts = [(i.path, i.options) for i in recipe.ingredients.values()] if recipe else []
        for part, overrides in parts or [(source, {})]:
            options = replace(self.options, **overrides)
            for shard in open_source(part, options):
                yield shard, options

    def _faults(
        self, records: Sequence[Record], options: ReadOptions
    ) -> Iterator[tuple[Measurement, list[tuple[str, str]]]]:
        if self.family is None:
            lines = [probe(record, options) for record in records]
        else:
            lines = Measurer(family=self.family, options=options).lines(records)
        for (_, sample), line in zip(records, lines, strict=True):
            if line.cause is not None or not isinstance(sample, Sample):
                yield (
                    line,
                    [] if line.cause in FILTERED else [(line.cause or "", line.detail or "")],
                )
                continue
            faults = [(OVER_BUDGET, reason) for reason in self._over_budget(line)]
            if self.decode:
                try:
                    decode_measured(sample.media, line.media_sizes, options)
                except BadRecordError as error:
                    faults.append((error.cause, error.detail))
            yield line, faults

    def _over_budget(self, line: Measurement) -> list[str]:
        if self.budgets is None or (encoded := line.encoded) is None:
            return []
        sizes = Sizes(
            tokens=np.array([encoded.tokens]),
            images=np.array([encoded.images]),
            image_tokens=np.array([encoded.image_tokens]),
        )
        left_out = LeftOut(sizes, self.budgets)
        return [left_out.reason(0)] if len(left_out) else []
