"""Match media files to the .txt and .json files of the same name beside them."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from vlmpack.notices import Notice
from vlmpack.questions import Question
from vlmpack.sources.records.fields import kind_of_name, natural

_NO_SAMPLES = re.compile(r"(^|/)(readme|licen[cs]e|credits|notice|thumbs|desktop)\b[^/]*$", re.I)


class Pairing(NamedTuple):
    groups: dict[str, list[str]]  # each sample's files, by the name that they share
    lone_images: list[str]
    lone_others: list[str]


def is_media(name: str) -> bool:
    return kind_of_name(name) is not None


def is_sidecar(name: str) -> bool:
    return name.lower().endswith((".txt", ".json"))


def is_about_the_set(name: str) -> bool:
    return _NO_SAMPLES.search(name) is not None


def pair(names: Collection[str]) -> Pairing:
    """`a.txt` and `a.jpg.txt` belong to `a.jpg`; `a.json` also takes `a.left.jpg`, `a.mask.npy`."""
    stems = {_stem(name) for name in names if is_sidecar(name)}
    keys = {name: _key(name, stems) for name in names if is_media(name)}
    taken = set(filter(None, keys.values()))
    keys |= {name: _key(name, taken) for name in names if name not in keys}
    groups = defaultdict(list)
    for name, key in keys.items():
        if key:
            groups[key].append(name)
    lone = [name for name, key in keys.items() if not key]
    kinds = {kind_of_name(name) for name, key in keys.items() if key} - {None}
    return Pairing(
        groups={key: sorted(groups[key]) for key in sorted(groups, key=lambda k: natural(f"{k}."))},
        lone_images=[name for name in lone if kind_of_name(name) in kinds],
        lone_others=[n for n in lone if kind_of_name(n) not in kinds and not is_about_the_set(n)],
    )


def unread(name: str, message: str, files: Iterable[str], *, asks: bool = False) -> list[Notice]:
    """A notice, or with `asks` a question, for files that belong to no record, if there are any."""
    files = sorted(files)
    example = f"{len(files):,} in all, such as {os.path.basename(files[0])!r}" if files else ""
    return [(Question if asks else Notice)(name, message, example)] if files else []


def _stem(name: str) -> str:
    stem = name.rpartition(".")[0]
    return stem.rpartition(".")[0] if is_media(stem) and "." in os.path.basename(stem) else stem


def _key(name: str, stems: set[str]) -> str:
    """The longest of `stems` that the name starts with, up to a dot. Empty if there is none."""
    while "." in name.rpartition("/")[2]:
        if (name := name.rpartition(".")[0]) in stems:
            return name
    return ""
