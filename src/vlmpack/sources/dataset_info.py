"""LLaMA-Factory's dataset_info.json: a catalogue of data sets, and how to read each one."""

import glob
import json
import os
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from vlmpack.errors import DataError, SettingsError
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.fields import FIELD_NAMES, MEDIA_FIELDS, TRAINING_COLUMNS, natural

_MAX_BYTES = 4 << 20
# In the order in which LLaMA-Factory prefers them.
_PLACES = ("hf_hub_url", "ms_hub_url", "om_hub_url", "script_url", "cloud_file_name", "file_name")
_KEY_TYPES = {
    **dict.fromkeys((*_PLACES, "formatting", "subset", "split", "folder"), str),
    "columns": dict,
    "tags": dict,
    "ranking": bool,
    "num_samples": int,
}
_TYPE_NAMES = {str: "text", dict: "an object", bool: "true or false", int: "a whole number"}
# For each formatting: their name for a column, ours, and the field that is read by default.
_EVERYWHERE = {name: (name, None) for name in ("system", *MEDIA_FIELDS.values(), *TRAINING_COLUMNS)}
_ALPACA = {
    "prompt": ("question", "instruction"),
    "query": ("input", "input"),
    "response": ("answer", "output"),
    "history": ("history", None),
    **_EVERYWHERE,
}
_SHAREGPT = {"messages": ("messages", "conversations"), **_EVERYWHERE}
_COLUMNS = {"alpaca": _ALPACA, "sharegpt": _SHAREGPT, "openai": _SHAREGPT}
_MESSAGE_TAGS = {"role_tag": "role", "content_tag": "content"}
_ROLE_TAGS = {
    **{f"{role}_tag": role for role in ("user", "assistant", "system")},
    "observation_tag": "tool",
    "function_tag": "tool_call",
}


class CatalogueEntry(NamedTuple):
    """`hub` is set for a hub dataset, and holds more arguments for `datasets.load_dataset`."""

    path: str
    options: dict[str, Any]
    hub: dict[str, Any] | None
    num_samples: int | None


def read_dataset_info(path: Path, options: ReadOptions) -> dict[str, CatalogueEntry] | None:
    """The entries that `options.subset` names. None if this is some other file."""
    if path.name.lower() != "dataset_info.json" or not path.is_file():
        return None
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES:,} bytes")
        catalogue = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DataError(f"{path}: cannot read it as JSON in UTF-8: {error}") from error
    entries = catalogue.values() if isinstance(catalogue, dict) else ()
    if not any(isinstance(entry, dict) and entry.keys() & _PLACES for entry in entries):
        return None  # `datasets` saves a file of the same name
    if options.split or options.layout:
        raise SettingsError(f"Leave split and layout out: each entry of {path} gives its own.")
    return {
        name: _entry(catalogue[name], f"{path}, entry {name!r}", path.parent, options)
        for name in _chosen(catalogue, path, options.subset)
    }


def _chosen(catalogue: Collection[str], path: Path, subset: str | None) -> list[str]:
    """Never all by default: a catalogue lists evaluation data and large downloads too."""
    if subset is None and len(catalogue) == 1:
        return list(catalogue)
    names = [name.strip() for name in (subset or "").split(",")]
    for name in names:
        if name not in catalogue:
            close = get_close_matches(name, catalogue) or list(catalogue)[:10]
            problem = f"has no entry {name!r}" if name else f"has {len(catalogue)} entries"
            raise SettingsError(
                f"{path} {problem}. Name those to read with subset='first,second', as "
                f"LLaMA-Factory's dataset setting does. It has, for example: {', '.join(close)}."
            )
    return names


def _entry(given: object, place: str, folder: Path, options: ReadOptions) -> CatalogueEntry:
    entry = _checked(given, place)
    reading = _reading(entry, place, options)
    key = next(key for key in _PLACES if key in entry)
    path, hub = entry[key], None
    if key == "hf_hub_url":
        reading |= {"subset": entry.get("subset"), "split": entry.get("split", "train")}
        hub = {"data_dir": entry.get("folder")}
    elif key in ("file_name", "cloud_file_name"):
        if entry.get("split", "train") != "train":
            raise DataError(f"{place}: a file has no split {entry['split']!r}. Remove split.")
        reading["subset"] = None
    else:
        raise DataError(
            f"{place}: {key} is not supported. Download the data and give its file_name, or give "
            "an hf_hub_url."
        )
    if key == "file_name":
        path = _local(folder / path, place)
        if not options.image_root:  # LLaMA-Factory's media_dir, which confines no path
            reading |= {"image_root": folder, "allow_outside_root": True}
    return CatalogueEntry(path, reading, hub, entry.get("num_samples"))


def _checked(given: object, place: str) -> dict[str, Any]:
    pairs = given.items() if isinstance(given, dict) else ()
    entry = {key: value for key, value in pairs if value is not None}
    if not any(entry.get(key) for key in _PLACES):
        raise DataError(f"{place}: it needs a file_name or an hf_hub_url.")
    for key, kind in _KEY_TYPES.items():
        if key in entry and type(entry[key]) is not kind:
            raise DataError(f"{place}: {key} must be {_TYPE_NAMES[kind]}, not {entry[key]!r}.")
    for key in entry.keys() & {"columns", "tags"}:
        entry[key] = {name: field for name, field in entry[key].items() if field not in (None, "")}
        if not all(isinstance(field, str) for field in entry[key].values()):
            raise DataError(f"{place}: each of its {key} must be text, not {entry[key]!r}.")
    if entry.get("num_samples", 1) < 1:
        raise DataError(f"{place}: num_samples must be 1 or more, not {entry['num_samples']}.")
    sides = {"chosen", "rejected"} & entry.get("columns", {}).keys()
    if len(sides) != (2 if entry.get("ranking") else 0):
        raise DataError(f"{place}: pairs need ranking, and the columns chosen and rejected.")
    if "kto_tag" in entry.get("columns", ()):
        raise DataError(
            f"{place}: it has kto_tag, and KTO data is not supported. Leave it out of subset."
        )
    return entry


def _reading(entry: dict[str, Any], place: str, options: ReadOptions) -> dict[str, Any]:
    """The entry's formatting, columns and tags as reading options. Others have no effect."""
    formatting = entry.get("formatting", "alpaca")
    if formatting not in _COLUMNS:
        raise DataError(f"{place}: formatting must be {' or '.join(_COLUMNS)}, not {formatting!r}.")
    known, tags = _COLUMNS[formatting], entry.get("tags", {})
    # Once an entry has columns, LLaMA-Factory drops every default, such as that of query.
    named = entry.get("columns", {theirs: usual for theirs, (_, usual) in known.items() if usual})
    columns = {known[theirs][0]: field for theirs, field in named.items() if theirs in known}
    layout = "alpaca" if formatting == "alpaca" else "messages"
    if formatting == "alpaca":
        is_answered = "answer" in columns or "chosen" in columns
        if columns.keys().isdisjoint(("question", "input") if is_answered else ("question",)):
            raise DataError(f"{place}: its columns need a prompt.")
        if not is_answered:  # plain text for pre-training
            layout, columns["caption"] = "document", columns.pop("question")
        roles = {}
    else:
        columns.setdefault("messages", "conversations")
        columns |= {ours: tags[tag] for tag, ours in _MESSAGE_TAGS.items() if tag in tags}
        roles = {tags[tag]: role for tag, role in _ROLE_TAGS.items() if tag in tags}
    own = {FIELD_NAMES.get(ours, ours): field for ours, field in (options.columns or {}).items()}
    return {
        "layout": layout,
        "columns": columns | own,
        "roles": {**roles, **(options.roles or {})},
        "only_columns": True,
    }


def _local(path: Path, place: str) -> str | list[str]:
    if not os.path.exists(path):
        raise DataError(f"{place}: there is no {path}. A file_name starts from the file's folder.")
    # LLaMA-Factory reads every file in a folder, whichever split its name suggests.
    return sorted(
        filter(os.path.isfile, glob.glob(f"{glob.escape(str(path))}/*")), key=natural
    ) or str(path)
