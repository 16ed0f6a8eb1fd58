"""Combine measured sources into one dataset, with weights or repeat counts."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Literal

import numpy as np

from vlmpack.data.dataset import Dataset
from vlmpack.data.ids import Ids
from vlmpack.errors import SettingsError, VlmpackWarning
from vlmpack.index import Index
from vlmpack.planning.epoch.mixture import Proportions

Amounts = Sequence[float] | Mapping[str, float]


def mix(
    sources: Sequence[Dataset] | Mapping[str, Dataset],
    weights: Amounts | None = None,
    *,
    by: Literal["samples", "tokens"] = "samples",
    repeats: Amounts | None = None,
) -> Dataset:
    """One dataset from several. Ids run through the sources in order.

    `weights` are each source's share of an epoch, counted `by` samples or tokens. `repeats` say
    instead how often an epoch goes through each source. With neither, each sample comes once.

        data = vlmpack.mix({"charts": charts, "chat": chat}, weights=[3, 1], by="tokens")
        train, val = data.split(eval_fraction=0.01)
    """
    named = _named(sources)
    names, datasets = tuple(named), list(named.values())
    _check_one_processor(named)
    _warn_of_leaks(named)
    if weights is not None and repeats is not None:
        raise SettingsError("Give weights or repeats, not both: each sets the shares by itself.")
    proportions = None
    if weights is not None:
        proportions = Proportions(names=names, amounts=_in_order(weights, names), by=by)
    elif repeats is not None:
        proportions = Proportions(names=names, amounts=_in_order(repeats, names, 1), by="repeats")
    starts = list(accumulate((len(data.index) for data in datasets[:-1]), initial=0))
    ids = [data.ids.array + start for data, start in zip(datasets, starts, strict=True)]
    return Dataset(
        index=Index([segment for data in datasets for segment in data.index.segments]),
        family=datasets[0].family,
        ids=Ids(np.concatenate(ids)),
        sources=tuple(zip(names, starts, strict=True)),
        proportions=proportions,
        role="eval" if all(data.role == "eval" for data in datasets) else "train",
        split_seeds=tuple(seed for data in datasets for seed in data.split_seeds),
    )


def _named(sources: Sequence[Dataset] | Mapping[str, Dataset]) -> dict[str, Dataset]:
    datasets = list(sources.values() if isinstance(sources, Mapping) else sources)
    if not datasets or not all(isinstance(data, Dataset) for data in datasets):
        raise SettingsError("mix needs a list or a dict of what vlmpack.load returns.")
    if any(len(data.sources) > 1 or data.proportions for data in datasets):
        raise SettingsError("A mixture cannot be mixed again. Give all its sources to one mix.")
    if isinstance(sources, Mapping):
        return dict(sources)
    return dict(zip(distinct([data.sources[0][0] for data in datasets]), datasets, strict=True))


def distinct(names: Sequence[str]) -> list[str]:
    """The names, with their positions added to those that occur twice."""
    return [name if names.count(name) == 1 else f"{name} ({i})" for i, name in enumerate(names)]


def _check_one_processor(named: Mapping[str, Dataset]) -> None:
    (first, reference), *others = ((n, data.family.common_facts()) for n, data in named.items())
    for name, found in others:
        if differing := sorted({key for key, _ in found.items() ^ reference.items()}):
            raise SettingsError(
                f"Sources {first!r} and {name!r} differ in {', '.join(differing)}. "
                "Load every source of a mixture with the same processor and options. Only limits "
                "on pixels and tiling, and the options for reading, may differ."
            )


def _warn_of_leaks(named: Mapping[str, Dataset]) -> None:
    """Sources that were split one by one may each hold out what another keeps."""
    if not any(data.is_split for data in named.values()):
        return
    kept, held_out = {}, {}
    for name, data in named.items():
        owners, images = data.index.media_hashes()
        usable = np.flatnonzero(data.index.tokens)
        hashes = np.concatenate([data.index.hash[usable], images])
        holders = np.concatenate([usable, owners])
        kept[name] = hashes[np.isin(holders, data.ids.array)]
        if data.held_out and data.role == "train":
            held_out[name] = hashes[np.isin(holders, np.concatenate(data.held_out))]
    for name, hashes in held_out.items():
        for other, data in named.items():
            if data.role == "train" and np.isin(hashes, kept[other]).any():
                warnings.warn(
                    f"Source {other!r} has images or records that the split of {name!r} held out, "
                    "so eval data would be trained on. Mix first, then split the mixture.",
                    VlmpackWarning,
                    3,
                )


def _in_order(
    amounts: Amounts, names: Sequence[str], default: float | None = None
) -> tuple[float, ...]:
    if not isinstance(amounts, Mapping):
        return tuple(np.asarray(amounts, dtype=object).tolist())
    if unknown := [name for name in amounts if name not in names]:
        raise SettingsError(f"There is no source {unknown[0]!r}. They are: {', '.join(names)}.")
    if default is not None:
        return tuple(amounts.get(name, default) for name in names)
    if missing := [name for name in names if name not in amounts]:
        raise SettingsError(f"Source {missing[0]!r} has no weight. Give every source one.")
    return tuple(amounts[name] for name in names)
