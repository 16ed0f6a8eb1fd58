"""Combine measured sources into one dataset, with weights or repeat counts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Literal

import numpy as np

from vlmpack.data.dataset import Dataset
from vlmpack.data.ids import Ids
from vlmpack.data.overlap import twin_links, twins_among
from vlmpack.errors import SettingsError
from vlmpack.index import Index
from vlmpack.models.fingerprint import mixture_fingerprint
from vlmpack.planning.epoch.mixture import Proportions
from vlmpack.planning.jit import Ints

Amounts = Sequence[float] | Mapping[str, float]


def mix(
    sources: Sequence[Dataset] | Mapping[str, Dataset],
    weights: Amounts | None = None,
    *,
    by: Literal["samples", "tokens"] = "samples",
    repeats: Amounts | None = None,
    keep_held_out: bool = False,
) -> Dataset:
    """Make one data set of several.

        data = vlmpack.mix({"charts": charts, "chat": chat}, weights=[3, 1], by="tokens")
        train, val = data.split(eval_fraction=0.01)

    Ids run through the sources in order. A split comes before any repeating and holds across
    sources, and its eval side has each sample once. Epochs can differ in length: `count_steps`
    gives the total.

    Args:
        sources: What `load` returns, as a list or by name. All need the same processor, but for
            their images' size limits and tiling.
        weights: Each source's share of an epoch that is as large as all sources together. Shares
            are taken of the samples that fit the budgets.
        by: Whether `weights` count "samples" or "tokens".
        repeats: Instead of `weights`, how often an epoch goes through each source. With 0.5, epochs
            take turns with its two halves, so no sample is ever used two times more than another. A
            source that is not named comes once.
        keep_held_out: Where a source is the train side of a split, the twins of its eval side are
            left out of all sources, unless this is true or that eval side is a source too.

    Returns:
        The mixture. With no `weights` or `repeats`, each sample comes once an epoch.

    Raises:
        SettingsError: The sources have different processors, or the amounts cannot be used.
    """
    named = _named(sources)
    names, datasets = tuple(named), list(named.values())
    _check_one_processor(named)
    if weights is not None and repeats is not None:
        raise SettingsError("Give weights or repeats, not both: each sets the shares by itself.")
    proportions = None
    if weights is not None:
        proportions = Proportions(names=names, amounts=_in_order(weights, names), by=by)
    elif repeats is not None:
        proportions = Proportions(names=names, amounts=_in_order(repeats, names, 1), by="repeats")
    starts = list(accumulate((len(data.index) for data in datasets[:-1]), initial=0))
    ids = [data.ids.array + start for data, start in zip(datasets, starts, strict=True)]
    mixed = Dataset(
        index=Index([segment for data in datasets for segment in data.index.segments]),
        family=datasets[0].family,
        ids=Ids(np.concatenate(ids)),
        sources=tuple(zip(names, starts, strict=True)),
        proportions=proportions,
        role="eval" if all(data.role == "eval" for data in datasets) else "train",
        skips_overlong=all(data.skips_overlong for data in datasets),
        split_seeds=tuple(seed for data in datasets for seed in data.split_seeds),
        held_out=tuple(
            (Ids(held.array + start), likeness)
            for data, start in zip(datasets, starts, strict=True)
            for held, likeness in (data.held_out if data.role == "train" else ())
        ),
    )
    if keep_held_out or not mixed.held_out:
        return mixed
    is_eval = np.repeat([data.role == "eval" for data in datasets], list(map(len, datasets)))
    return _without_held_out(mixed, mixed.ids.array[is_eval])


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
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({i})" for i, name in enumerate(names)]


def _check_one_processor(named: Mapping[str, Dataset]) -> None:
    (first, reference), *others = (
        (n, mixture_fingerprint(data.family)) for n, data in named.items()
    )
    for name, found in others:
        if differing := sorted({key for key, _ in found.items() ^ reference.items()}):
            raise SettingsError(
                f"Sources {first!r} and {name!r} differ in {', '.join(differing)}. "
                "Load every source of a mixture with the same processor and options. Only limits "
                "on pixels and tiling, and the options for reading, may differ."
            )


def _without_held_out(data: Dataset, given: Ints) -> Dataset:
    """`given` are the ids of eval sides among the sources, which are trained on by request."""
    index, starts, ids = data.index, [start for _, start in data.sources], data.ids.array
    is_kept = np.ones(len(ids), np.bool_)
    for likeness in {likeness for _, likeness in data.held_out}:
        held = np.concatenate([held.array for held, how in data.held_out if how == likeness])
        held = np.unique(held[~np.isin(index.hash[held], index.hash[given])])
        if len(held):
            links = twin_links(index, starts, np.concatenate([ids, held]), likeness)
            is_kept[twins_among(links, len(ids))[0]] = False
    return replace(data, ids=Ids(ids[is_kept | np.isin(ids, given)]))


def _in_order(
    amounts: Amounts, names: Sequence[str], default: float | None = None
) -> tuple[float, ...]:
    if not isinstance(amounts, Mapping):
        return tuple(np.asarray(amounts, dtype=object).tolist())
    if unknown := sorted(set(amounts).difference(names), key=str):
        raise SettingsError(f"There is no source {unknown[0]!r}. They are: {', '.join(names)}.")
    if default is not None:
        return tuple(amounts.get(name, default) for name in names)
    if missing := [name for name in names if name not in amounts]:
        raise SettingsError(f"Source {missing[0]!r} has no weight. Give every source one.")
    return tuple(amounts[name] for name in names)
