"""What became of each field of a record. Readers take fields, and what they leave is named."""

from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from vlmpack.notices import Notice
from vlmpack.questions import Clue, Question
from vlmpack.sources.records.fields import tidy
from vlmpack.sources.records.values import is_blank

PASSED_OVER = "passed over"
# Set while a measured record is read again, when its reading is decided and only applied.
IS_APPLYING = ContextVar("is_applying", default=False)


class Names:
    """Finds an object's keys by their standard names. A key with none goes by its tidied spelling.

    `named` is the user's own keys for some names. Where one is present, the aliases are not read.
    """

    def __init__(
        self,
        aliases: Mapping[str, Sequence[str]],
        ignored: Collection[str] = (),
        named: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self._aliases, self._named = _ranked(aliases), _ranked(named or {})
        self._ignored = ignored

    def of(self, key: object) -> str:
        spelling = tidy(key)
        return (self._named.get(spelling) or self._aliases.get(spelling) or (0, spelling))[1]

    def find(self, values: Mapping[str, Any]) -> dict[str, list[Any]]:
        """Each name's keys, the preferred first. Cached, as most records share their keys."""
        return self._sort(tuple(values))

    @lru_cache(maxsize=4096)  # noqa: B019 (it keeps only a few small tables alive)
    def _sort(self, keys: tuple[Any, ...]) -> dict[str, list[Any]]:
        spellings = {key: tidy(key) for key in keys}
        chosen = {self._named[word][1] for word in spellings.values() if word in self._named}
        ranked = []
        for key, word in spellings.items():
            rank, name = self._named.get(word) or self._aliases.get(word) or (0, word)
            if word in self._named or not (word in self._ignored or name in chosen):
                ranked.append((rank, name, key))
        found: dict[str, list[Any]] = {}
        for _, name, key in sorted(ranked, key=lambda entry: entry[0]):
            found.setdefault(name, []).append(key)
        return found


class Account:
    """The uses and notices of one record, and the objects in it that were opened for reading.

    Unless it `is_kept`, nobody will look at it, and readers may skip whatever only fills it.
    """

    __slots__ = ("clues", "is_from_json", "is_kept", "notices", "opened", "uses")

    def __init__(self, *, is_from_json: bool = False) -> None:
        self.is_from_json = is_from_json
        self.is_kept = not IS_APPLYING.get()
        self.uses: dict[str, str] = {}
        self.notices: dict[tuple[Any, ...], Notice] = {}
        self.clues: list[Notice] = []
        self.opened: list[Fields] = []

    def open(self, values: Mapping[str, Any], names: Names, kind: str, path: str = "") -> "Fields":
        fields = Fields(self, values, names.find(values), kind, path)
        self.opened.append(fields)
        return fields

    def notice(self, name: str, message: str, example: str = "") -> None:
        if (name, message) not in self.notices:
            self.notices[name, message] = Notice(name, message, example)

    def ask(self, question: Question) -> None:
        """Stop the source before training. Go on reading, so that all is asked at once."""
        if isinstance(question, Clue):
            self.clues.append(question)
        else:
            self.notices.setdefault(question.kind, question)


class Fields:
    """One object of a record. `kind` says which: the record, a message, a part and so on.

    `rest` holds the fields that nothing has taken yet.
    """

    __slots__ = ("account", "keys", "kind", "prefix", "rest", "values")

    def __init__(
        self,
        account: Account,
        values: Mapping[str, Any],
        keys: Mapping[str, list[Any]],
        kind: str,
        path: str,
    ) -> None:
        self.account, self.values, self.keys, self.kind = account, values, keys, kind
        self.prefix = path and f"{path}."
        self.rest = dict(values)

    def __contains__(self, name: Any) -> bool:
        keys = self.keys.get(name)
        return keys is not None and not is_blank(
            self.values[keys[0]] if len(keys) == 1 else self.get(name)
        )

    def key(self, name: str) -> Any:
        """The preferred key that holds something, or else one that is not null, or else None."""
        empty = None
        for key in self.keys.get(name, ()):
            value = self.values[key]
            if not is_blank(value):
                return key
            if empty is None and value is not None:
                empty = key
        return empty

    def get(self, name: str) -> Any:
        key = self.key(name)
        return None if key is None else self.values[key]

    def path(self, name: str) -> str:
        return f"{self.prefix}{self.key(name)}"

    def take(self, name: str, use: str) -> Any:
        """The value under a standard name. An alias is taken too if it only repeats that."""
        key = self.key(name)
        if key is None:
            return None
        value = self.take_key(key, use)
        for other in self.keys[name]:
            if other in self.rest and _same(self.rest[other], value):
                self.take_key(other, f"repeats {key}")
        return value

    def take_key(self, key: Any, use: str) -> Any:
        self.rest.pop(key, None)
        if self.account.is_kept:
            self.account.uses[f"{self.prefix}{key}"] = use
        return self.values[key]


def _ranked(aliases: Mapping[str, Sequence[str]]) -> dict[str, tuple[int, str]]:
    """Each spelling's rank and name. One that is listed for two names keeps the better rank."""
    entries = [(rank, word, name) for name in aliases for rank, word in enumerate(aliases[name])]
    return {word: (rank, name) for rank, word, name in sorted(entries, reverse=True)}


def _same(one: object, other: object) -> bool:
    if isinstance(one, str) and isinstance(other, str):
        return one.strip() == other.strip()
    try:
        return one is other or (type(one) is type(other) and bool(one == other))
    except ValueError:  # arrays have no single truth value
        return False
