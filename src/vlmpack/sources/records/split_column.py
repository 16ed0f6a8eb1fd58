"""A column that says which split each record is in, so that test rows are not trained on."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

from vlmpack.errors import BadRecordError
from vlmpack.questions import Clue, Remedy
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.account import Fields
from vlmpack.sources.records.fields import IN_ANOTHER_SPLIT, tidy
from vlmpack.sources.records.values import is_blank
from vlmpack.sources.splits import ALL, standard_split

_KNOWN = ("train", "validation", "test")
# These hold a split only where their value is the name of one.
_LOOSE_NAMES = ("set", "subset", "partition")
_NAMES = frozenset(("split", "data_split", "dataset_split", "split_name", "datasplit"))
# These too need a split's name as their value, and count only in a record with none of the above.
_RARE_NAMES = frozenset(
    ("set_name", "set_type", "split_type", "data_type", "fold", "phase", "usage", "train_test")
) | {"mode", "stage", "image_set", "splits"}


def check_split(record: Fields, options: ReadOptions) -> None:
    """Leave out a record of another split than the one asked for, which by default is train."""
    if options.split == ALL:
        return
    own, holders = _columns(tuple(record.values))
    found = [(key, record.values[key]) for key in own]
    for inner in () if own else map(record.values.get, holders):
        if isinstance(inner, Mapping) and "split" in inner:
            found.append(("split", inner["split"]))
    for key, value in found:
        if isinstance(value, list) and len(value) == 1:
            (value,) = value
        if not isinstance(value, str | int) or is_blank(value):
            continue
        is_wanted, clue = _meaning(key, str(value)[:80], options.split)
        if clue is None:
            continue
        record.account.ask(clue)
        if tidy(key) not in options.ignore_fields:
            if own:
                record.take_key(key, "split")
            if not is_wanted:
                wanted = options.split or "train"
                raise BadRecordError(IN_ANOTHER_SPLIT, f"its {key} is {value!r}, not {wanted!r}.")


@lru_cache(maxsize=256)
def _columns(keys: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
    """The keys that may hold a split, and those of objects that may."""
    own = [key for key in keys if tidy(key) in _NAMES or tidy(key) in _LOOSE_NAMES]
    own = own or [key for key in keys if tidy(key) in _RARE_NAMES]
    return own, [key for key in keys if tidy(key) in ("meta", "metadata", "info", "extra_info")]


@lru_cache(maxsize=256)
def _meaning(key: Any, value: str, asked: str | None) -> tuple[bool, Clue | None]:
    """Whether rows with this value are read, and what it tells of the column.

    A source of one split alone, such as a validation file, is read whole. So is one whose column
    names no known split: the word has other uses.
    """
    split, wanted = standard_split(tidy(value)), standard_split(tidy(asked or "train"))
    is_named = split == wanted
    if tidy(key) in _NAMES:  # "train_sft" and "val_unseen" are parts of a split
        named = {standard_split(word) for word in tidy(value).split("_")}.intersection(_KNOWN)
        split = named.pop() if len(named) == 1 else split
    is_known, is_wanted = split in _KNOWN, is_named or split == wanted
    if not (is_known or tidy(key) in _NAMES):
        return True, None
    whole = Remedy(f"read every row, whatever its {key}", ignore_fields=[str(key)])
    clue = partial(Clue, "", example=f"its {key} is {value!r}", unset=0)
    if asked:
        others = Remedy(f"read other rows, give their {key} as split")
        message = f"No row has the {key} {asked!r}, which split asks for."
        found = (0,) if is_wanted else (0, 1)
        return is_wanted, clue(message, answers=(others, whole), fits=found, is_of_absence=True)
    # `whole` is there once for each kind of row, so that it fits only where all are of one kind.
    answers = (
        *(Remedy(f"read the {name} rows", split=name) for name in _KNOWN),
        *[whole] * len(_KNOWN),
    )
    wholes = len(_KNOWN)  # where they start among the answers
    fits = (0,) if is_wanted else (wholes + _KNOWN.index(split), 0) if is_known else (wholes,)
    message = f"The column {key!r} names several splits, and it is unclear which to read."
    return is_wanted or not is_known, clue(message, answers=answers, fits=fits, has_default=True)
