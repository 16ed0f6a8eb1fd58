"""Which of a source's splits is read, so that test data is never trained on unasked."""

import re
import warnings
from collections import Counter
from collections.abc import Collection

from vlmpack.errors import DataError, VlmpackWarning
from vlmpack.notices import Notice

# Karpathy's "restval" is the part of COCO's validation images that he gave to training.
SPLITS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
}


def standard_split(name: str) -> str:
    word = name.strip().lower()
    return SPLITS.get(word, word)


def of_split(folder: str, names: list[str], wanted: str | None) -> list[str]:
    """The files or folders of one split, where their names tell the splits apart."""
    known = dict(SPLITS)
    if wanted:
        known.setdefault(wanted.lower(), wanted)
    splits: dict[str, list[str]] = {}
    for name in names:
        words = re.findall(r"[a-z]+", name.lower()) + re.split(r"[/.-]", name.lower())
        splits.setdefault(next((known[w] for w in words if w in known), ""), []).append(name)
    if wanted is None:
        if len(splits) == 1 or splits.keys() <= {"", "train"}:
            return names
        splits["train"] = splits.get("train", []) + splits.pop("", [])
        if not splits["train"]:
            del splits["train"]
    wanted = wanted and known[wanted.lower()]
    return splits[choose_split(folder, [split for split in splits if split], wanted)]


def choose_split(name: str, splits: list[str], wanted: str | None) -> str:
    if wanted is None and len(splits) == 1:
        return splits[0]
    if (wanted or "train") not in splits:
        raise _no_split(name, splits, wanted)
    if wanted is None:
        message = f"{name} has the splits {sorted(splits)}. Reading 'train'; choose with split."
        warnings.warn(message, VlmpackWarning, stacklevel=1)
    return wanted or "train"


def splits_inside(
    name: str, sizes: Counter[str], wanted: str | None
) -> tuple[set[str], list[Notice]]:
    """Of the splits that one file holds, those to read, and a notice if others are left unasked."""
    chosen = {
        split for split in sizes if standard_split(split) == standard_split(wanted or "train")
    }
    if wanted == "restval":
        chosen &= {wanted}
    if not chosen:
        raise _no_split(name, sizes, wanted)
    left = ", ".join(
        f"{size:,} of {split!r}" for split, size in sizes.items() if split not in chosen
    )
    if wanted or not left:
        return chosen, []
    message = "The file holds several splits, and only 'train' is read. Choose with split."
    return chosen, [Notice("", message, f"the file also holds {left}")]


def _no_split(name: str, splits: Collection[str], wanted: str | None) -> DataError:
    return DataError(
        f"{name} has no split {wanted or 'train'!r}. Pass split, as one of {sorted(splits)}."
    )
