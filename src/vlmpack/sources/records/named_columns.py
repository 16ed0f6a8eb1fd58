"""What `columns` names: fields inside other fields, and fields that no record turns out to have."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from vlmpack.questions import Clue, Question, Remedy
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.account import Account, Fields
from vlmpack.sources.records.fields import MESSAGE_FIELDS, tidy
from vlmpack.sources.records.values import parse_collection


class NamedColumns:
    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        named = [(ours, each) for ours, theirs in options.named_columns.items() for each in theirs]
        self._nested = [theirs for _, theirs in named if "." in theirs]
        # A wrong name for these makes every record bad. A catalogue names 'input' by default.
        spared = (*MESSAGE_FIELDS, *(("input", "system") if options.only_columns else ()))
        self._wanted = [
            (ours, theirs)
            for ours, theirs in named
            if ours not in spared and theirs not in options.ignore_fields
        ]
        self._clues: dict[tuple[str, bool], Clue] = {}

    def with_nested(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """The record with a field of its own for each name such as "reward_model.ground_truth"."""
        for path in self._nested:
            value: Any = values
            for name in path.split("."):
                if isinstance(value, str):
                    value = parse_collection(value, path, self._options.max_depth)
                keys = value if isinstance(value, Mapping) else ()
                if (key := next((key for key in keys if tidy(key) == name), None)) is None:
                    break
                value = value[key]
            else:
                values = {**values, path: value}
        return values

    def check(self, record: Fields) -> None:
        """Ask about a name that no record has, or in whose place another field is read."""
        if not self._wanted:
            return
        account = record.account
        keys = {tidy(key): key for fields in account.opened for key in fields.values}
        for ours, theirs in self._wanted:
            is_there = theirs in keys
            if (theirs, is_there) not in self._clues:
                self._clues[theirs, is_there] = self._clue(theirs, keys)
            account.ask(self._clues[theirs, is_there])
            if not is_there:
                self._check_fallback(ours, theirs, record, account)

    def _clue(self, theirs: str, keys: Mapping[str, Any]) -> Clue:
        """Any one record that has the field leaves only the first answer, which sets nothing."""
        answers = [Remedy("read a field that is there, correct its name in columns")]
        for name, given in (self._options.columns or {}).items():
            names = [given] if isinstance(given, str) else given
            for close in get_close_matches(theirs, keys, 1) if theirs in names else ():
                mended = [keys[close] if each == theirs else each for each in names]
                column = mended[0] if isinstance(given, str) else mended
                answers.append(Remedy(f"read {keys[close]!r}", columns={name: column}))
        answers.append(Remedy("go on without it", ignore_fields=[theirs]))
        return Clue(
            "",
            f"columns names the field {theirs!r}, which no record has.",
            ", ".join(map(repr, list(keys.values())[:20])),
            answers=tuple(answers),
            fits=(0,) if theirs in keys else (0, 1),
            unset=0,
        )

    def _check_fallback(self, ours: str, theirs: str, record: Fields, account: Account) -> None:
        key = record.key(ours)
        if ours not in record or tidy(key) in self._options.named_columns[ours]:
            return
        message = f"Some records lack the field {theirs!r} that columns names, and have {key!r}."
        answers = (
            Remedy(f"read {key!r} in its place", ignore_fields=[theirs]),
            Remedy(f"never read {key!r}", ignore_fields=[str(key)]),
        )
        account.ask(Question("", message, answers=answers))
