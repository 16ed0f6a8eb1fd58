"""Axolotl's `datasets` and `test_datasets` as recipes."""

import os
from collections.abc import Mapping
from typing import Any

from vlmpack.data.mixture import distinct
from vlmpack.data.recipe import Ingredient, Recipe
from vlmpack.errors import SettingsError
from vlmpack.options import sort_options
from vlmpack.sources import ReadOptions

_COLUMNS = {
    "field_messages": "messages",
    "message_field_role": "role",
    "message_field_content": "content",
    "message_field_training": "training",
}
_READ = (
    *("path", "data_files", "ds_type", "name", "split", "revision", "weight", "vlmpack"),
    *("roles", "roles_to_train", "message_property_mappings", *_COLUMNS),
)
# Keys that are accepted with the one value that describes what vlmpack does.
_ONLY = {"type": "chat_template", "train_on_eos": "turn", "train_on_eot": "turn"}
_TEMPLATE_KEYS = ("chat_template", "chat_template_jinja")


def recipe_of(written: Mapping[str, Any], key: str, loading: Mapping[str, Any]) -> Recipe:
    """`loading` is the options that the user gave for all sources."""
    entries = written.get(key)
    if not isinstance(entries, list) or not entries:
        raise SettingsError(f"{key} must be a list of entries, each with a path.")
    ingredients = []
    for number, given in enumerate(entries, 1):
        place = f"{key}, entry {number}"
        if not isinstance(given, Mapping) or not isinstance(given.get("path"), str):
            raise SettingsError(f"{place}: give it a path.")
        entry = {name: value for name, value in given.items() if value not in (None, False)}
        _check(entry, written, place)
        ingredients.append(_ingredient(entry, loading, place))
    names = distinct([os.path.basename(entry["path"].rstrip("/")) for entry in entries])
    return Recipe(ingredients=dict(zip(names, ingredients, strict=True)))


def _check(entry: Mapping[str, Any], written: Mapping[str, Any], place: str) -> None:
    for name, value in entry.items():
        if name in _TEMPLATE_KEYS:
            if value != (written.get(name) or "tokenizer_default"):
                raise SettingsError(f"{place}: all data has one {name}. Move it to the top level.")
        elif name in _ONLY:
            if value != _ONLY[name]:
                raise SettingsError(
                    f"{place}: vlmpack's plugin supports only {name}: {_ONLY[name]}, not {value}."
                )
        elif name not in _READ:
            raise SettingsError(f"{place}: vlmpack's plugin cannot honour {name}. Remove it.")
    if others := set(entry.get("message_property_mappings", ())) - {"role", "content"}:
        raise SettingsError(f"{place}: only role and content can be mapped, not {min(others)}.")
    roles = {"gpt": "assistant", **_roles(entry)}
    trained = entry.get("roles_to_train", ["assistant"])
    if {roles.get(role, role) for role in trained} != {"assistant"}:
        raise SettingsError(
            f"{place}: roles_to_train must be the assistant. For all, set train_on_inputs: true."
        )


def _roles(entry: Mapping[str, Any]) -> dict[str, str]:
    """Tools' roles are left unmapped, so that records with them are listed as bad."""
    roles = entry.get("roles", {}).items()
    return {theirs: ours for ours, names in roles if ours != "tool" for theirs in names}


def _ingredient(entry: Mapping[str, Any], loading: Mapping[str, Any], place: str) -> Ingredient:
    columns = {ours: entry[theirs] for theirs, ours in _COLUMNS.items() if theirs in entry}
    mapped = entry.get("message_property_mappings", {})
    options: dict[str, Any] = {
        "columns": {**(loading.get("columns") or {}), **columns, **mapped},
        "roles": {**(loading.get("roles") or {}), **_roles(entry)},
    }
    path, files, hub = entry["path"], entry.get("data_files"), None
    choice = {"subset": entry.get("name"), "split": entry.get("split")}
    if not os.path.exists(path) and "://" not in path:
        hub = {"data_files": files}
        choice["revision"] = entry.get("revision")
    elif "revision" in entry:
        raise SettingsError(f"{place}: only a hub dataset has a revision. Remove it.")
    elif files or not os.path.isdir(path):
        if choice["subset"] or choice["split"] not in (None, "train"):
            raise SettingsError(f"{place}: a file is read whole. Remove its name and split.")
        path, choice = files if files and os.path.isdir(path) else path, {}
        if not loading.get("image_root"):  # as in Axolotl
            options |= {"image_root": ".", "allow_outside_root": True}
        else:
            options["image_root"] = loading["image_root"]
    options |= {name: value for name, value in choice.items() if value}
    options |= sort_options(entry.get("vlmpack", {}), ReadOptions)[0]
    return Ingredient(path=path, options=options, hub=hub, fraction=float(entry.get("weight", 1)))
