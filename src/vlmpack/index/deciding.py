"""Decide a source's reading while it is measured.

Most data needs no option, so measuring begins without any. Where the records' clues call for one,
it begins again with it: at once if the first records show that, and otherwise at the end. The
reading is cached, so that the next load opens the right measurements first.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import pyarrow as pa

from vlmpack.cache import cache_path, digest
from vlmpack.checksums import read_json, write_json
from vlmpack.index import steps
from vlmpack.index.build import Indexer
from vlmpack.index.index import Index
from vlmpack.notices import Notice, merged
from vlmpack.questions import Question, Reading, decide, from_json, settle
from vlmpack.sources import ReadOptions, Shard

_MOST_FALSE_STARTS = 2


class _FalseStartError(Exception):
    """The chunks measured so far call for another reading."""


def decided_index(
    open_shards: Callable[[ReadOptions], Sequence[Shard]], indexer: Indexer
) -> tuple[Index, Sequence[Shard], list[Question]]:
    """A source's index under the reading that its records settle, its shards, and what is open."""
    given, as_given = indexer.measurer.given, open_shards(indexer.measurer.options)
    seen: list[Notice] = []
    false_starts = 0

    def build(reading: Reading) -> tuple[Index, Sequence[Shard]]:
        def look(chunk: pa.Table) -> None:
            nonlocal seen
            if false_starts < _MOST_FALSE_STARTS and (texts := chunk["notices"].drop_null()):
                seen = merged([*seen, *(n for text in texts.to_pylist() for n in from_json(text))])
                called_for = decide(seen, given)[0].options
                if any(reading.options.get(name) != value for name, value in called_for.items()):
                    raise _FalseStartError

        measurer = indexer.measurer.following(reading)
        shards = open_shards(measurer.options) if reading.options else as_given
        return replace(indexer, measurer=measurer, on_chunk=look).build(shards), shards

    def read(reading: Reading) -> tuple[tuple[Index, Sequence[Shard], Reading], list[Notice]]:
        nonlocal false_starts
        try:
            index, shards = build(reading)
        except _FalseStartError:
            false_starts += 1
            return (Index([]), (), reading), seen
        return (index, shards, reading), index.findings()

    keys = indexer.measurer.keys(as_given)
    path = cache_path("readings", digest(keys)) if all(keys) else None
    stored = read_json(path) if path else None
    guess = Reading(stored[0], tuple(stored[1])) if stored else Reading()
    (index, shards, reading), questions = settle(read, given, guess)
    if path and reading != guess:
        write_json(path, [reading.options, reading.effects])
    if questions or not indexer.measurer.looks_for_steps:
        return index, shards, questions
    if found := steps.repeated(index.column("step_hash"), index.column("earlier_hash")):
        false_starts = _MOST_FALSE_STARTS
        index, shards = build(Reading(reading.options, (*reading.effects, steps.EFFECT), found))
    return index, shards, questions
