"""Files that describe a mixture: vlmpack's YAML recipe, InternVL's and LLaMA-Factory's."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import yaml

from vlmpack.data.dataset import Dataset
from vlmpack.data.mixture import distinct, mix
from vlmpack.errors import DataError
from vlmpack.options import about
from vlmpack.planning.shuffle import permutation
from vlmpack.sources import ReadOptions, read_internvl_meta
from vlmpack.sources.dataset_info import read_dataset_info
from vlmpack.sources.opening import from_hub

MAX_RECIPE_BYTES = 4 << 20
_ENTRY_KEYS = ("path", "name", "weight", "repeat")
_SUBSAMPLE = 0x737562  # keeps this shuffle apart from the others


@dataclass(frozen=True, kw_only=True)
class Ingredient:
    """One source. With `hub`, it is loaded by `datasets.load_dataset`, with those arguments too.

    `num_samples` or `fraction` keeps that many of its samples, the same ones in every epoch.
    """

    path: str | list[str]
    options: dict[str, Any] = field(default_factory=dict)
    hub: dict[str, Any] | None = None
    num_samples: int | None = None
    fraction: float = 1.0

    def source(self, options: ReadOptions) -> Any:
        return self.path if self.hub is None else from_hub(str(self.path), options, **self.hub)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    ingredients: dict[str, Ingredient]
    weights: dict[str, float] | None = None
    repeats: dict[str, float] | None = None
    by: Literal["samples", "tokens"] = "samples"

    def mixed(self, measured: Mapping[str, Dataset]) -> Dataset:
        sources, repeats = dict(measured), dict(self.repeats or {})
        for name, data in measured.items():
            ingredient = self.ingredients[name]
            wanted = ingredient.num_samples or max(int(ingredient.fraction * len(data)), 1)
            if wanted < len(data):
                chosen = permutation(len(data), _SUBSAMPLE)[:wanted]
                sources[name] = data.select(data.ids.array[chosen])
            elif wanted > len(data) > 0:
                repeats[name] = wanted / len(data)
        return mix(sources, self.weights, by=self.by, repeats=repeats or None)


def read_recipe(source: object, options: ReadOptions) -> Recipe | None:
    """The mixture that `source` describes, or None where it is data."""
    if isinstance(source, Recipe):
        return source
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    if path.suffix.lower() in (".yaml", ".yml"):
        return _from_yaml(path)
    if entries := read_dataset_info(path, options):
        return Recipe(ingredients={name: Ingredient(**e._asdict()) for name, e in entries.items()})
    if (
        path.suffix.lower() == ".json"
        and path.is_file()
        and (meta := read_internvl_meta(path, options))
    ):
        return Recipe(
            ingredients={
                entry.name: Ingredient(path=entry.annotation, options=entry.options)
                for entry in meta
            },
            repeats={entry.name: entry.repeat_time for entry in meta},
        )
    return None


class _StrictLoader(yaml.SafeLoader):
    """Refuses what would lose a value silently or let a small file grow without bound."""

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("aliases are not supported, so write the value out")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.YAMLError(f"a key is given twice from line {node.start_mark.line + 1} on")
        return mapping


# PyYAML follows YAML 1.1, in which 1e-3 is text.
_StrictLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+0123456789."
)


def read_yaml(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_RECIPE_BYTES:
            raise yaml.YAMLError(f"it is over {MAX_RECIPE_BYTES:,} bytes")
        return yaml.load(path.read_bytes(), _StrictLoader)
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{path}: cannot read this recipe: {error}") from error


def _from_yaml(path: Path) -> Recipe:
    document = read_yaml(path)
    entries = document.get("sources") if isinstance(document, dict) else None
    if not isinstance(entries, list) or not entries:
        raise DataError(f'{path}: a recipe needs a list under "sources", each with a "path".')
    _check_keys(document, ("sources", "by"), str(path))
    entries = [_entry(entry, path, number) for number, entry in enumerate(entries, 1)]
    names = distinct([str(entry.get("name") or Path(entry["path"]).name) for entry in entries])
    named = dict(zip(names, entries, strict=True))
    weights = {name: entry["weight"] for name, entry in named.items() if "weight" in entry}
    repeats = {name: entry["repeat"] for name, entry in named.items() if "repeat" in entry}
    return Recipe(
        ingredients={
            name: Ingredient(
                path=entry["path"],
                options={key: value for key, value in entry.items() if key not in _ENTRY_KEYS},
            )
            for name, entry in named.items()
        },
        weights=weights or None,
        repeats=repeats or None,
        by=document.get("by", "samples"),
    )


def _entry(entry: object, recipe: Path, number: int) -> dict[str, Any]:
    place = f"{recipe}, source {number}"
    if isinstance(entry, str):
        entry = {"path": entry}
    if not isinstance(entry, dict) or not isinstance(entry.get("path"), str):
        raise DataError(f'{place}: give a "path": a file, folder, glob, URL or hub name.')
    # Only the caller may allow network requests or raise a limit; a file cannot.
    options = [option.name for option in fields(ReadOptions) if about(option).in_recipes]
    _check_keys(entry, (*_ENTRY_KEYS, *options), place)
    resolved = dict(entry)
    for key in ("path", "image_root"):
        if isinstance(value := entry.get(key), str):
            resolved[key] = _beside(recipe, value)
    return resolved


def _beside(recipe: Path, name: str) -> str:
    """A path relative to the recipe where there is one; URLs and hub names stay as they are."""
    path = recipe.parent / Path(name).expanduser()
    is_glob = any(character in name for character in "*?[{")
    return str(path) if "://" not in name and (is_glob or path.exists()) else name


def _check_keys(mapping: dict[Any, Any], known: tuple[str, ...], place: str) -> None:
    if unknown := [key for key in mapping if key not in known]:
        raise DataError(f"{place}: unknown key {unknown[0]!r}. Use: {', '.join(known)}.")
