"""The options that say which files make up a source, and how they are reached."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from vlmpack.options import Options, Positive, option


def _name(value: object) -> object:
    """A folder may be called 2017, and `datasets.Split.TRAIN` prints as its name."""
    return value if isinstance(value, Collection | None) else str(value)


_Name = Annotated[str, BeforeValidator(_name)]


class StorageOptions(Options):
    """Files and storage"""

    split: _Name | None = option(None, "The split to read, or `all`.", unset="`train`")
    subset: _Name | None = option(None, "A hub dataset's subset, a sheet, or catalogue entries.")
    revision: str | None = option(
        None, "A hub dataset's branch, tag or commit.", unset="the main branch"
    )
    token: str | None = option(
        None,
        "The hub's access token. It is never stored or shown.",
        unset="your saved login",
        secret=True,
        in_key=False,
    )
    storage_options: Mapping[str, Any] | None = option(
        None, "Settings for fsspec, such as `anon`.", secret=True, in_key=False
    )
    shard_cache_gb: Positive | None = option(
        None,
        "The most gigabytes of local copies of remote or compressed files.",
        unset="half of the free disk",
        in_key=False,
    )
