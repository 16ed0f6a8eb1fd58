"""What a source leaves unclear, and the one error that asks all of it before training.

A `Question` is a notice that stops, and travels wherever notices do: on a sample, from a probe or
from a family, into the cache and out of it. Code that finds one goes on with its likeliest reading,
so that the record's other questions are found too. If it cannot, it raises `UnclearRecordError`.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from vlmpack.errors import BadRecordError, DataError
from vlmpack.notices import Notice
from vlmpack.options import how_to_set

UNCLEAR = "unclear"  # the cause of a record that cannot be read until a question is answered
_SHOWN = 20


class Answer:
    """Options of `load` that settle a question, and what they do, in words that follow "To".

    >>> print(Answer("count from 1", answer_index=1))
    To count from 1: answer_index=1  or  --answer-index 1
    >>> print(Answer("write the prompt yourself, pass a layout function"))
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

    answers: tuple[Answer, ...] = field(default=(), kw_only=True, compare=False)

    @property
    def all_answers(self) -> tuple[Answer, ...]:
        ignoring = Answer("go on without it", ignore_fields=[self.name])
        return (*self.answers, ignoring) if self.name else self.answers

    def __str__(self) -> str:
        return "\n   ".join([super().__str__(), *map(str, self.all_answers)])


@dataclass(frozen=True)
class Clue(Question):
    """A question that the whole source may settle. This record allows the answers at `fits`.

    The answer that fits every record is followed, as if the user had given it. If none does, the
    question is asked. If several do, it is asked too, unless it `has_default`: then the first is
    followed. Give the clue whatever the options are, since they may come from the first records.
    """

    fits: tuple[int, ...] = field(default=(), kw_only=True)
    has_default: bool = field(default=False, kw_only=True)

    @property
    def kind(self) -> tuple[str, str]:
        return self.name, f"{self.message}{self.fits}"


class UnclearRecordError(BadRecordError):
    """A record that cannot be read until its `questions` are answered. It is never just skipped."""

    def __init__(self, *questions: Notice, place: str = "") -> None:
        ValueError.__init__(self, *questions)
        self.questions, self.cause, self.place = questions, UNCLEAR, place
        self.detail = " ".join(str(replace(each, records=0)) for each in questions)

    def at(self, place: str) -> UnclearRecordError:
        return UnclearRecordError(*self.questions, place=place)


class UnclearSourceError(DataError):
    """All the open `questions` about a source.

    `options` holds the first answer to each, as keyword arguments of `load`.
    """

    def __init__(self, source: str, questions: Sequence[Question]) -> None:
        super().__init__(source, questions)
        self.source, self.questions = source, list(questions)

    @property
    def options(self) -> dict[str, Any]:
        firsts = (next((a.options for a in q.all_answers if a.options), {}) for q in self.questions)
        return combined(firsts)

    def __str__(self) -> str:
        count = len(self.questions)
        things = "one thing" if count == 1 else f"{count} things"
        lines = [f"{self.source} leaves {things} unclear, and a wrong guess would spoil training."]
        lines += [f"{n}. {question}" for n, question in enumerate(self.questions[:_SHOWN], 1)]
        if count > _SHOWN:
            lines.append(f"`vlmpack check` lists the other {count - _SHOWN}.")
        if count > 1 and self.options:
            lines.append(str(Answer("take the first answer to each", **self.options)))
        return str(DataError("\n".join(lines)))


def decide(
    notices: Iterable[Notice], given: Mapping[str, Any]
) -> tuple[dict[str, Any], list[Question]]:
    """The options that a source's clues settle, and its open questions.

    `notices` are merged. A clue about an option that is in `given`, the user's own, is passed over.
    """
    questions: list[Question] = []
    clues: dict[str, list[Clue]] = {}
    for notice in notices:
        if isinstance(notice, Clue):
            clues.setdefault(notice.message, []).append(notice)
        elif isinstance(notice, Question):
            questions.append(notice)
    settled = []
    for group in clues.values():
        first = group[0]
        if any(_is_given(answer.options, given) for answer in first.answers):
            continue
        left = sorted(set(first.fits).intersection(*(clue.fits for clue in group)))
        if len(left) == 1 or (left and first.has_default):
            settled.append(first.answers[left[0]].options)
            continue
        rarest = min(group, key=lambda clue: clue.records)  # where they disagree, the odd one
        asked = (first.name, first.message, rarest.example, rarest.records, rarest.place)
        questions.append(Question(*asked, answers=first.answers))
    return combined(settled), questions


def _is_given(options: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    """Of a mapping, such as `columns`, the user must have named the same key or value."""

    def covers(own: Any, value: Any) -> bool:
        if not (isinstance(own, Mapping) and isinstance(value, Mapping)):
            return own is not None
        return any(key in own or item in own.values() for key, item in value.items())

    return any(covers(given.get(name), value) for name, value in options.items())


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
            values["answers"] = tuple(Answer(effect, **more) for effect, more in values["answers"])
        if "fits" in values:
            values["fits"] = tuple(values["fits"])
        notices.append(_KINDS[kind](**values))
    return notices
