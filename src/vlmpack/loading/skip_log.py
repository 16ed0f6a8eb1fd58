"""The list of what a loader left out: on disk, so that it takes no memory and workers share it."""

import os
import shutil
import sqlite3
import tempfile
import uuid
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from vlmpack.data.bad_records import is_fault
from vlmpack.errors import VlmpackWarning
from vlmpack.skipped import Skipped, describe_causes

_TABLES = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS notes (id INTEGER PRIMARY KEY, reason TEXT, cause TEXT);
CREATE TABLE IF NOT EXISTS first_records (loader TEXT, worker INTEGER, turn INTEGER, digest TEXT);
"""
_BUSY_SECONDS = 600


class SkipLog:
    """One note an id. The file is made on first use, and lasts as long as the original object."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.gettempdir(), f"vlmpack-{uuid.uuid4().hex}")
        self._warned_of = 0
        weakref.finalize(self, _remove, self._folder, os.getpid())

    def add(self, notes: Sequence[Skipped]) -> None:
        if not notes:
            return
        # A reason may quote text that is not valid Unicode.
        rows = [(n.id, n.reason.encode(errors="backslashreplace").decode(), n.cause) for n in notes]
        with self._open() as database:
            database.executemany("INSERT OR IGNORE INTO notes VALUES (?, ?, ?)", rows)

    def notes(self) -> list[Skipped]:
        return [Skipped(*row) for row in self._ask("SELECT * FROM notes ORDER BY id")]

    def counts(self) -> dict[str, int]:
        """By cause, the commonest first."""
        return dict(self._ask("SELECT cause, COUNT(*) FROM notes GROUP BY 1 ORDER BY 2 DESC, 1"))

    def overview(self) -> str:
        counts = self.counts()
        if not counts:
            return ""
        query = "SELECT reason FROM notes WHERE cause = ? ORDER BY id LIMIT 1"
        ((example,),) = self._ask(query, next(iter(counts)))
        return describe_causes(counts, example)

    def warn(self, verb: str, listed_in: str, *, again: bool) -> None:
        """Warn of the first notes, and if `again`, of any that have come since."""
        if self._warned_of and not again:
            return
        total = sum(count for cause, count in self.counts().items() if is_fault(cause))
        if total > self._warned_of:
            self._warned_of = total
            message = f"{verb} {total:,} records so far {self.overview()} See {listed_in}."
            warnings.warn(message, VlmpackWarning, 3)

    def workers_agree(self, loader: str, worker: int, digest: int) -> bool:
        """Whether the other workers of a DataLoader that have begun this pass saw `digest` too."""
        with self._open() as database:
            database.execute(
                "INSERT INTO first_records SELECT :loader, :worker, COUNT(*), :digest "
                "FROM first_records WHERE loader = :loader AND worker = :worker",
                {"loader": loader, "worker": worker, "digest": str(digest)},
            )
            digests = database.execute(
                "SELECT DISTINCT digest FROM first_records WHERE loader = :loader AND turn = "
                "(SELECT MAX(turn) FROM first_records WHERE loader = :loader AND worker = :worker)",
                {"loader": loader, "worker": worker},
            )
            return len(digests.fetchall()) == 1

    def _ask(self, query: str, *values: object) -> list[Any]:
        if not self._folder.exists():
            return []
        with self._open() as database:
            return database.execute(query, values).fetchall()

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        """A connection is never kept, as it would survive neither a fork nor pickling."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        with closing(sqlite3.connect(self._folder / "v1.db", _BUSY_SECONDS)) as database:
            database.executescript(_TABLES)
            with database:
                yield database


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
