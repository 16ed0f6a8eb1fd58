"""What a source leaves unclear, and the one error that asks all of it before training.

A `Question` is a notice that stops, and travels wherever notices do: on a sample, from a probe or
from a family, into the cache and out of it. Code that finds one goes on with its likeliest reading,
so that the record's other questions are found too. If it cannot, it raises `UnclearRecordError`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

from vlmpack.errors import BadRecordError, DataError, one_line
from vlmpack.notices import Notice
from vlmpack.options import as_keywords, how_to_set

UNCLEAR = "unclear"  # the cause of a record that cannot be read until a question is answered
_SHOWN = 20
_MOST_READS = 6  # one option may uncover the clues for another

T = TypeVar("T")


class Remedy:
    """Options of `load` that settle a question, and what they do, in words that follow "To".

    >>> print(Remedy("count from 1", answer_index=1))
    To count from 1: answer_index=1  or  --answer-index 1
    >>> print(Remedy("write the prompt yourself, pass a layout function"))
    To write the prompt yourself, pass a layout function.
    """

    __slots__ = ("effect", "options")

    def __init__(self, effect: str, /, **options: Any) -> None:
        self.effect, self.options = effect, options

    def __str__(self) -> str:
        if not self.options:
            return f"To {self.effect}."
        return f"To {self.effect}: {how_to_set(self.options)}"


@dataclass(frozen=True)
class Question(Notice):
    """Something on which a wrong guess would teach a falsehood, lose samples or leak eval data.

    `message` says what is unclear, in the same words for every record. `answers` are the ways to
    settle it, the likeliest first. With a `name`, `ignore_fields=[name]` is one more.
    """

    answers: tuple[Remedy, ...] = field(default=(), kw_only=True, compare=False)

    @property
    def all_answers(self) -> tuple[Remedy, ...]:
        ignoring = Remedy("go on without it", ignore_fields=[self.name])
        is_offered = any("ignore_fields" in answer.options for answer in self.answers)
        return (*self.answers, ignoring) if self.name and not is_offered else self.answers

    def as_json(self) -> dict[str, Any]:
        answers = [{"effect": each.effect, "options": each.options} for each in self.all_answers]
        return vars(self) | {"answers": answers}

    def __str__(self) -> str:
        return "\n   ".join([super().__str__(), *dict.fromkeys(map(str, self.all_answers))])


@dataclass(frozen=True)
class Clue(Question):
    """A question that the whole source may settle. This record allows the answers at `fits`.

    The answer that fits every record is followed, as if the user had given it. If none or several
    do, the question is asked. Give the clue whatever the options are, since they may have come
    from the first records. Only options for reading can be decided so.

    Attributes:
        has_default: Where several answers fit, the first in `fits` is followed.
        unset: The answer that reading already follows with no option.
        is_lenient: Where no answer fits, `unset` is followed.
        by_chance: Where several fit, `unset` is followed if no more records than this gave a clue.
        is_of_absence: It says that no record is of some kind, which the first records cannot show.
    """

    fits: tuple[int, ...] = field(default=(), kw_only=True)
    has_default: bool = field(default=False, kw_only=True)
    unset: int | None = field(default=None, kw_only=True)
    is_lenient: bool = field(default=False, kw_only=True)
    by_chance: int = field(default=0, kw_only=True)
    is_of_absence: bool = field(default=False, kw_only=True)

    @property
    def kind(self) -> tuple[Any, ...]:
        return self.name, self.message, self.fits, self.has_default


@dataclass(frozen=True)
class Reading:
    """What a source's records settled of how to read it. It is decided once, and then only applied.

    `options` are added to the user's own, and `effects` say in words what was decided. `steps`
    holds the hashes of the samples that other samples begin with.
    """

    options: Mapping[str, Any] = field(default_factory=dict)
    effects: tuple[str, ...] = field(default=(), compare=False)
    steps: frozenset[int] = frozenset()


class UnclearRecordError(BadRecordError):
    """A record that cannot be read until its `questions` are answered. It is never just skipped."""

    def __init__(self, *questions: Notice, place: str = "") -> None:
        ValueError.__init__(self, *questions)
        self.questions, self.cause, self.place = questions, UNCLEAR, place
        self.notices = questions
        self.detail = " ".join(" ".join(str(replace(q, records=0)).split()) for q in questions)

    def at(self, place: str) -> UnclearRecordError:
        placed = UnclearRecordError(*self.questions, place=place)
        placed.notices = self.notices
        return placed


class UnclearSourceError(DataError):
    """All the open `questions` about a source.

    `options` holds the first option that each offers, as keyword arguments of `load`.
    """

    def __init__(self, source: str, questions: Sequence[Question]) -> None:
        super().__init__(source, questions)
        self.source, self.questions = source, list(questions)

    @property
    def options(self) -> dict[str, Any]:
        firsts = (next((a.options for a in q.all_answers if a.options), {}) for q in self.questions)
        return combined(firsts)

    def __str__(self) -> str:
        return self.text(_SHOWN)

    def text(self, shown: int) -> str:
        count = len(self.questions)
        things = "one thing" if count == 1 else f"{count} things"
        lines = [
            f"{one_line(self.source)} leaves {things} unclear, and a guess could spoil training."
        ]
        lines += [f"{n}. {question}" for n, question in enumerate(self.questions[:shown], 1)]
        if count > shown:
            lines.append(f"`vlmpack check` lists the other {count - shown}.")
        if count > 1 and self.options:
            lines.append(str(Remedy("take the first option of each", **self.options)))
        return str(DataError("\n".join(lines)))


def decide(notices: Iterable[Notice], given: Mapping[str, Any]) -> tuple[Reading, list[Question]]:
    """The reading that a source's clues settle, and its open questions.

    `notices` are merged. What the user's own options, in `given`, already answer is passed over.
    """
    questions: list[Question] = []
    clues: dict[str, list[Clue]] = {}
    for notice in notices:
        if isinstance(notice, Clue):
            clues.setdefault(notice.message, []).append(notice)
        elif isinstance(notice, Question) and not any(
            answer.options and all(given.get(name) == v for name, v in answer.options.items())
            for answer in notice.answers
        ):
            questions.append(notice)
    settled, effects = [], []
    for group in clues.values():
        first = group[0]
        if any(_is_given(answer.options, given) for answer in first.answers):
            continue
        if (chosen := _chosen(group)) is None:
            questions.append(as_question(min(group, key=lambda clue: clue.records)))  # the odd one
        elif chosen != first.unset:
            settled.append(answer := first.answers[chosen])
            effects.append(f"{answer.effect} ({as_keywords(answer.options)})")
    reading = Reading(combined(answer.options for answer in settled), tuple(effects))
    return reading, [_beside(given, question) for question in questions]


def settle(
    read: Callable[[Reading], tuple[T, Iterable[Notice]]],
    given: Mapping[str, Any],
    guess: Reading | None = None,
) -> tuple[T, list[Question]]:
    """Call `read` until the records' clues agree with the reading that they were read with.

    `read` returns a result and its merged notices. Data that needs no option is read once.
    """
    reading = guess or Reading()
    for _ in range(_MOST_READS):
        result, notices = read(reading)
        decided, questions = decide(notices, given)
        if decided == reading:
            break
        reading = decided
    return result, questions


def as_question(clue: Clue) -> Question:
    facts = clue.name, clue.message, clue.example, clue.records, clue.place
    return Question(*facts, answers=clue.answers)


def _chosen(group: Sequence[Clue]) -> int | None:
    left = set(group[0].fits).intersection(*(clue.fits for clue in group))
    if not left:
        return group[0].unset if group[0].is_lenient else None
    if all(clue.has_default for clue in group):
        return min(left.intersection(clue.fits[0] for clue in group), default=None)
    if len(left) > 1 and sum(clue.records for clue in group) <= group[0].by_chance:
        return group[0].unset
    return left.pop() if len(left) == 1 else None


def _is_given(options: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    """Of a list or a mapping, the user must have named the same fields."""

    def names(value: Any) -> set[str]:
        if isinstance(value, Mapping | list | tuple):
            return set().union(*map(names, value.values() if isinstance(value, Mapping) else value))
        return {re.sub(r"[\s-]+", "_", str(value).strip().lower())}

    return any(
        not isinstance(value, Mapping | list | tuple) or names(value) <= names(given[name])
        for name, value in options.items()
        if given.get(name) is not None
    )


def _beside(given: Mapping[str, Any], question: Question) -> Question:
    """Each answer with the user's own entries in its lists and mappings, which it will replace."""

    def whole(name: str, value: Any) -> Any:
        if isinstance(own := given.get(name), Mapping) and isinstance(value, Mapping):
            return {**own, **value}
        return combined([{name: own}, {name: value}])[name]

    answers = (
        Remedy(answer.effect, **{name: whole(name, v) for name, v in answer.options.items()})
        for answer in question.all_answers
    )
    return replace(question, answers=tuple(answers))


def combined(answers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Several answers' options as one, with their lists and mappings joined."""
    options: dict[str, Any] = {}
    for answer in answers:
        for name, value in answer.items():
            earlier = options.get(name)
            if isinstance(value, Mapping) and isinstance(earlier, Mapping):
                value = combined([earlier, value])
            elif isinstance(value, list | tuple) and isinstance(earlier, list | tuple):
                value = [*earlier, *(item for item in value if item not in earlier)]
            options[name] = value
    return options


_KINDS = {kind.__name__: kind for kind in (Notice, Question, Clue)}


def to_json(notices: Iterable[Notice]) -> str:
    """Notices of any kind, for the cache."""
    listed = [[type(notice).__name__, asdict(notice)] for notice in notices]
    return json.dumps(listed, default=lambda answer: [answer.effect, answer.options])


def from_json(text: str) -> list[Notice]:
    notices = []
    for kind, values in json.loads(text):
        if "answers" in values:
            values["answers"] = tuple(Remedy(effect, **more) for effect, more in values["answers"])
        if "fits" in values:
            values["fits"] = tuple(values["fits"])
        notices.append(_KINDS[kind](**values))
    return notices
