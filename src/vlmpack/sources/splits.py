"""Which of a source's splits is read, so that test data is never trained on unasked."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from vlmpack.errors import DataError
from vlmpack.notices import Notice
from vlmpack.questions import Question, Remedy

ALL = "all"
# Karpathy's "restval" is the part of COCO's validation images that he gave to training.
SPLITS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
}
_VARIANT = re.compile(r"(?:mini)?(train|valid|val|dev|test|eval)(?:set|mini|data|std|dev)?")
_HELD_OUT = ("holdout", "heldout", "evaluation")
_EXTENSION = re.compile(r"\.\w+(\.gz|\.bz2|\.xz)?$")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=Train|Test|Val|Eval)")
_UNSURE = "unsure"  # of a name such as "holdout", which is probably not for training


def standard_split(name: str) -> str:
    """The usual name of a split, such as "validation" for "val2014". Else it in lower case."""
    word = re.sub(r"[\W\d_]", "", name.lower())
    if variant := _VARIANT.fullmatch(word):
        word = variant[1]
    return "test" if word in _HELD_OUT else SPLITS.get(word, name.strip().lower())


def of_split(
    source: str, names: Sequence[str], wanted: str | None
) -> tuple[list[str], list[Notice]]:
    """The files, folders or keys of one split, with a notice or a question about the others.

    Where no name tells a split, all are given, since their records may tell it.
    Raises DataError if there are splits, and not the one wanted.
    """
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(_split_in(name, wanted), []).append(name)
    if wanted == ALL or groups.keys() <= {""} or (wanted is None and len(groups) == 1):
        return list(names), []
    split = SPLITS.get((wanted or "train").lower(), wanted or "train")
    chosen = groups.get(split) or (groups.get("") if split == "train" else None)
    if not chosen:
        known = {*groups, *map(_stem, groups.get(_UNSURE, ()))} - {"", _UNSURE}
        raise _no_split(source, {*known, ALL}, wanted)
    if wanted:
        return chosen, []
    others = sorted(set(names).difference(chosen))
    if "train" in groups:
        unsure = groups.get("", []) + groups.get(_UNSURE, [])
    else:  # blood_test.jsonl is the test set of blood.jsonl, but hardly that of xray.jsonl
        subjects = {(), *map(_subject, chosen)}
        is_sure = {name: _subject(name) in subjects or _whole_names(name) for name in others}
        unsure = [name for name in others if not is_sure[name]] + groups.get(_UNSURE, [])
    if not unsure:
        message = f"Only the train split is read, and not {_some(others)}. Choose with split."
        return chosen, [Notice("", message, records=0)]
    message = f"It is unclear whether {_some(unsure)}, beside {_some(chosen)}, is for training."
    answers = (
        Remedy(f"read only {_some(chosen)}", split="train"),
        Remedy("read everything, test sets too", split=ALL),
        Remedy("choose otherwise, give a list of files"),
    )
    return chosen, [Question("", message, records=0, answers=answers)]


def _some(names: Sequence[str]) -> str:
    return repr(names[0]) + (f" and {len(set(names)) - 1:,} more" if len(set(names)) > 1 else "")


def _stem(name: str) -> str:
    return _EXTENSION.sub("", _CAMEL_CASE.sub("_", name).lower())


def _words(name: str) -> list[str]:
    joined = re.sub(r"(?<=hold|held)[-_ ](?=out)", "", name)
    return [word for word in re.findall(r"[^\W\d_]+", joined) if word != "of"]


def _subject(name: str) -> tuple[str, ...]:
    return tuple(word for word in _words(_stem(name)) if word not in SPLITS)


def _whole_names(name: str) -> list[str]:
    """The splits that a folder or the file is named for, but for numbers."""
    parts = map(_words, _stem(name).split("/"))
    return [SPLITS[words[0]] for words in parts if len(words) == 1 and words[0] in SPLITS]


def _split_in(name: str, wanted: str | None) -> str:
    words = _words(_stem(name)) or _words(name.lower())
    own = wanted and wanted.lower() not in SPLITS and re.escape(wanted.lower())
    if wanted and own and re.search(rf"(?<![^\W\d_]){own}(?![^\W\d_])", name.lower()):
        return wanted
    if whole := _whole_names(name):  # test/train/ holds photos of trains
        return next((split for split in whole if split != "train"), "train")
    for word in reversed(words + _words(name.lower().rpartition(".")[2])):
        if word in SPLITS or standard_split(word) == "train":
            return standard_split(word)
        if standard_split(word) in SPLITS:
            return _UNSURE
    return ""


def choose_splits(name: str, splits: list[str], wanted: str | None) -> list[str]:
    """Among the splits that a data set declares."""
    if (wanted or "train") in splits:
        return [wanted or "train"]
    if wanted == ALL or (wanted is None and len(splits) == 1):
        return splits
    raise _no_split(name, splits, wanted)


def splits_inside(
    name: str, sizes: Counter[str], wanted: str | None
) -> tuple[set[str], list[Notice]]:
    """Of the splits that one file declares, those to read, and a notice if others are left."""
    if wanted == ALL:
        return set(sizes), []
    chosen = {
        split for split in sizes if standard_split(split) == standard_split(wanted or "train")
    }
    if wanted and wanted in sizes and wanted != "train":
        chosen = {wanted}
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
