"""Repositories on the Hugging Face hub, each read at the commit that it had when first used.

A commit never changes, so a folder is listed once and a range needs no check afterwards. A file's
version is the hash of its content, which a later commit changes only if it changes that file.
"""

import errno
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from posixpath import dirname, join, split
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import orjson

from vlmpack.errors import SettingsError
from vlmpack.sources.storage import network
from vlmpack.sources.storage.stores import CHUNK_BYTES, Reply, Store, range_headers

# Images may lie in thousands of folders, and one call lists a thousand files from any of them.
_FOLDERS_LISTED_SINGLY = 3
# huggingface_hub 1.5 has no parser that works without a request.
_URI = re.compile(
    r"hf://(?:(dataset|model|space|kernel)s/|(?!(?:dataset|model|space|kernel)s?/))([^/@]+/[^/@]+)"
    r"(?:@(refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?(?:/(.*))?",
    re.DOTALL,
)

_listing = threading.Lock()  # so that threads that want the same folder ask for it once
os.register_at_fork(after_in_child=lambda: globals().update(_listing=threading.Lock()))


def is_hub_repository(url: str) -> bool:
    return url.startswith("hf://") and not url.startswith("hf://buckets/") and "::" not in url


class HubUri(NamedTuple):
    type: str
    id: str
    revision: str | None
    path_in_repo: str
    text: str


def _parse_uri(url: str) -> HubUri:
    if not (found := _URI.fullmatch(url.rstrip("/"))):
        raise SettingsError(f"{url} names no repository. Write it as hf://datasets/org/name/path.")
    kind, name, revision, path = found.groups()
    return HubUri(kind or "model", name, revision and unquote(revision), path or "", found[0])


@dataclass
class _Commit:
    """What has been listed of one commit: by folder and name, each file's size and hash."""

    sha: str
    folders: dict[str, dict[str, tuple[int, str] | None]] = field(default_factory=dict)
    listed: dict[str, bool] = field(default_factory=dict)  # folder: with its subfolders?

    def has_listed(self, folder: str, *, recursive: bool) -> bool:
        return (folder in self.listed and not recursive) or any(
            whole and (not top or f"{folder}/".startswith(f"{top}/"))
            for top, whole in self.listed.copy().items()
        )

    def entries_in(self, folder: str) -> dict[str, Mapping[str, Any]]:
        return {name: _described(e) for name, e in self.folders.get(folder, {}).copy().items()}


def _described(entry: tuple[int, str] | None) -> Mapping[str, Any]:
    if entry is None:
        return {"type": "directory"}
    return {"type": "file", "size": entry[0], "blob_id": entry[1]}


class HubStore(Store):
    """It is pickled with its commits, so worker processes read the same ones."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._commits: dict[tuple[str, str, str | None], _Commit] = {}

    def info(self, url: str) -> Mapping[str, Any]:
        uri, commit = self._pinned(url)
        folder, name = split(uri.path_in_repo)
        if not name:
            return _described(None)
        if name not in commit.folders.get(folder, ()):
            self._list(uri, commit, folder, recursive=False)
        if name not in commit.folders.get(folder, ()):
            raise FileNotFoundError(errno.ENOENT, "it does not exist", url)
        return _described(commit.folders[folder][name])

    def ls(self, folder: str) -> dict[str, Mapping[str, Any]]:
        uri, commit = self._pinned(folder)
        self._list(uri, commit, uri.path_in_repo, recursive=False)
        return commit.entries_in(uri.path_in_repo)

    def glob(self, pattern: str) -> dict[str, Mapping[str, Any]]:
        from fsspec.utils import glob_translate

        uri, commit = self._pinned(pattern)
        inside = uri.path_in_repo
        folder = dirname(re.split(r"[*?[]", inside)[0])
        self._list(uri, commit, folder, recursive="**" in inside or dirname(inside) != folder)
        root = pattern.rstrip("/").removesuffix(inside)
        matches = re.compile(glob_translate(inside)).match
        return {
            root + join(parent, name): details
            for parent in commit.folders.copy()
            for name, details in commit.entries_in(parent).items()
            if matches(join(parent, name))
        }

    @contextmanager
    def get(self, url: str, start: int, end: int) -> Iterator[Reply]:
        from huggingface_hub import hf_hub_url

        uri, commit = self._pinned(url)
        where = {"repo_type": uri.type, "revision": commit.sha, "endpoint": self._api().endpoint}
        address = hf_hub_url(uri.id, uri.path_in_repo, **where)
        with self._request(address, range_headers(start, end)) as reply:
            yield Reply.of(reply.status_code, reply.headers, reply.iter_bytes(CHUNK_BYTES))

    def _api(self) -> Any:
        from fsspec.config import conf
        from huggingface_hub import HfApi

        options = {**conf.get("hf", {}), **self._options.get("hf", {}), **self._options}
        return HfApi(endpoint=options.get("endpoint"), token=options.get("token"))

    def _pinned(self, url: str) -> tuple[HubUri, _Commit]:
        uri = _parse_uri(url)
        key = uri.type, uri.id, uri.revision
        if key not in self._commits:
            with _listing:
                if key not in self._commits:
                    repository = self._api().repo_info(
                        uri.id,
                        repo_type=uri.type,
                        revision=uri.revision,
                        expand=["sha"],  # or the reply would name every file
                        timeout=network.TIMEOUT_SECONDS,
                    )
                    self._commits[key] = _Commit(repository.sha)
        return uri, self._commits[key]

    def _list(self, uri: HubUri, commit: _Commit, folder: str, *, recursive: bool) -> None:
        with _listing:
            if commit.has_listed(folder, recursive=recursive):
                return
            if len(commit.listed) >= _FOLDERS_LISTED_SINGLY:
                folder, recursive = "", True
            # Not `list_repo_tree`, which has no time-out and no bound on its waits.
            inside = f"/{quote(folder, safe='')}" if folder else ""
            tree = f"{self._api().endpoint}/api/{uri.type}s/{uri.id}/tree/{commit.sha}{inside}"
            address: str | None = f"{tree}?recursive={str(recursive).lower()}&expand=false"
            while address:
                entries, address = network.retry(uri.text, partial(self._page, address))
                for entry in entries:
                    parent, name = split(entry["path"])
                    facts = (entry["size"], entry["oid"]) if entry["type"] == "file" else None
                    commit.folders.setdefault(parent, {})[name] = facts
            commit.listed[folder] = recursive

    def _page(self, address: str) -> tuple[list[dict[str, Any]], str | None]:
        """One reply of a listing, and the address of the next."""
        from huggingface_hub.errors import EntryNotFoundError

        try:
            with self._request(address, {}) as reply:
                return orjson.loads(reply.read()), reply.links.get("next", {}).get("url")
        except EntryNotFoundError:  # there is no such folder
            return [], None

    @contextmanager
    def _request(self, address: str, headers: dict[str, str]) -> Iterator[Any]:
        from huggingface_hub import get_session, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        headers = build_hf_headers(token=self._api().token) | headers
        seconds = network.TIMEOUT_SECONDS
        with get_session().stream("GET", address, headers=headers, timeout=seconds) as reply:
            hf_raise_for_status(reply)
            yield reply
