"""FineVision rates each exchange from 1 to 5 in several ways, and `min_rating` filters by that."""

import numbers
from collections.abc import Mapping

from vlmpack.errors import BadRecordError
from vlmpack.questions import Question, Remedy
from vlmpack.sources.records.account import Fields
from vlmpack.sources.records.fields import RATED_TOO_LOW
from vlmpack.sources.records.values import entries, is_blank, wrong_type


def rating_names(record: Fields) -> list[str]:
    return [name for name in record.keys if name.endswith("_ratings")]


def rated_well(
    record: Fields, count: int, wanted: float | Mapping[str, float] | None
) -> list[bool]:
    """Which of `count` exchanges reach the `wanted` rating. One with no rating is kept."""
    keep = [True] * count
    rated = [name for name in rating_names(record) if name in record]
    for name in rated:
        floor = wanted.get(name) if isinstance(wanted, Mapping) else wanted
        value = record.take(name, "filters turns" if floor else "metadata")
        if not floor:
            continue
        ratings = entries(value, repr(name))
        if len(ratings) != count or not all(
            rating is None or isinstance(rating, numbers.Real) for rating in ratings
        ):
            raise wrong_type(repr(name), f"a list of {count} numbers or nulls", ratings)
        keep = [k and (is_blank(r) or r >= floor) for k, r in zip(keep, ratings, strict=True)]
    names = wanted if isinstance(wanted, Mapping) and rated else ()
    if absent := sorted(name for name in names if name not in record.keys):
        advice = Remedy(f"filter by ratings that are there, name only {', '.join(rated)}")
        message = f"min_rating names {', '.join(absent)}, which rated records lack."
        record.account.ask(Question("min_rating", message, answers=(advice,)))
    if count and not any(keep):
        raise BadRecordError(RATED_TOO_LOW, "none of its turns reaches min_rating.")
    return keep
