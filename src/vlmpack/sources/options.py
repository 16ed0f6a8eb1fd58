"""How a source is read: the four groups of reading options together, and their digest."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from vlmpack.cache import digest
from vlmpack.errors import VlmpackWarning
from vlmpack.extras import install_hint
from vlmpack.options import about
from vlmpack.questions import Reading, combined
from vlmpack.sources.limits import Limits
from vlmpack.sources.media.access import RecentImages
from vlmpack.sources.media.options import MediaOptions
from vlmpack.sources.records.options import RecordOptions
from vlmpack.sources.storage.files import Storage
from vlmpack.sources.storage.options import StorageOptions

# Raise this when the same file would give other samples, locators or notices.
READER_VERSION = 12


class ReadOptions(Limits, StorageOptions, MediaOptions, RecordOptions):
    """What readers are handed: the options, and beside them the storage that they open.

    Declare a new option in its group, not here. The groups hold plain values only.
    """

    keeps_scans = True  # whether a clip's scan may go to the cache

    @cached_property
    def storage(self) -> Storage:
        return Storage(self.storage_options, self.shard_cache_gb)

    @cached_property
    def recent_images(self) -> RecentImages:
        return RecentImages()

    def following(self, reading: Reading) -> "ReadOptions":
        """These options, and those that the source's records settled."""
        if not reading.options:
            return self
        own = {name: value for name in reading.options if (value := getattr(self, name))}
        return with_changes(self, combined([own, reading.options]))

    def facts(self) -> dict[str, str]:
        """The options given that shape the samples, in words that are equal on every machine."""
        facts = {}
        for name, value in self.given().items():
            if name in self._in_key() and name not in ("image_root", "allow_outside_root"):
                is_function = callable(value)  # whose repr holds an address
                called = getattr(value, "__name__", type(value).__name__)
                facts[f"{name} option"] = called if is_function else repr(value)
        return facts

    def key(self) -> str | None:
        """A digest of all that shapes the samples. None if the layout function has no hash."""
        return self._key

    def _in_key(self) -> list[str]:
        return sorted(field.name for field in dataclasses.fields(self) if about(field).in_key)

    @cached_property
    def _key(self) -> str | None:
        values = {name: getattr(self, name) for name in self._in_key()}
        if callable(self.layout):
            values["layout"] = function_key(self.layout)
            if values["layout"] is None:
                return None
        return digest([READER_VERSION, repr(values)])


def with_changes(options: ReadOptions, changes: Mapping[str, Any]) -> ReadOptions:
    """Other options for the same job, which read a hub repository at the same commit."""
    if changes.keys() & {"fps", "num_frames"}:  # a source's way to sample replaces the run's
        changes = {"fps": None, "num_frames": None, **changes}
    changed = dataclasses.replace(options, **changes)
    if not changes.keys() & {"storage_options", "shard_cache_gb"}:
        vars(changed)["storage"] = options.storage
    return changed


def function_key(function: Callable[..., Any]) -> str | None:
    """A hash of a function's code and of the values it refers to."""
    try:
        from datasets.fingerprint import Hasher
    except ImportError:
        warnings.warn(
            "Data with a layout function is measured again on every load, as telling whether the "
            f"function changed needs datasets. {install_hint(extra='datasets')}",
            VlmpackWarning,
            stacklevel=1,
        )
        return None

    # Pickling names an importable function and leaves its body out, so an edit would go unseen.
    inner = getattr(function, "func", function)
    module = inspect.getmodule(inner if inspect.isroutine(inner) else type(inner))
    try:
        source = inspect.getsource(module) if module and module.__name__ != "__main__" else ""
        return str(Hasher.hash((function, source)))
    except Exception:  # whatever a user's object raises when pickled: it has no stable hash
        return None
