"""Every known layout has one of four shapes: messages, texts, question or caption."""

import numbers
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

from vlmpack.errors import BadRecordError, VlmpackWarning
from vlmpack.sample import MediaRef
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.fields import CHOICE_FIELDS, RATED_TOO_LOW, tidy
from vlmpack.sources.records.messages import MessageReader, entries
from vlmpack.sources.records.turns import LEFT_OUT, MARKER, DraftTurn, split_markers
from vlmpack.sources.records.values import as_list, as_text, is_blank, wrong_type

_ANSWER_KEYS = ("answer", "text", "caption", "raw")
_PLAIN_PAIR = frozenset(("user", "assistant", "source"))


class Shapes:
    """One method per shape, from a record with standard field names to draft turns."""

    def __init__(self, options: ReadOptions, messages: MessageReader) -> None:
        self._options = options
        self._messages = messages
        self._warned: set[str] = set()

    def messages(self, record: Mapping[str, Any]) -> list[DraftTurn]:
        drafts = self._messages.drafts(record["messages"], "the conversation")
        if drafts and drafts[-1].role == "user" and "answer" in record:
            drafts += self._answers(record["answer"])[:1]
        return drafts

    def texts(self, record: Mapping[str, Any]) -> list[DraftTurn]:
        pairs = entries(record["texts"], "'texts'")
        keep = self._rated_well(record, len(pairs))
        drafts: list[DraftTurn] = []
        waiting: list[str | MediaRef | None] = []  # dropped turns' images, for the next turn
        for pair, kept in zip(pairs, keep, strict=True):
            if isinstance(pair, dict) and pair.keys() <= _PLAIN_PAIR and "assistant" in pair:
                exchange = self._messages.exchange(pair)
            else:
                exchange = self._messages.drafts([pair], "'texts'")
            if len(exchange) > 1 and exchange[0].role == "system":
                system = exchange.pop(0)
                drafts += [] if system in drafts else [system]
            if kept and exchange:
                exchange[0].parts[:0] = waiting
                waiting = []
                drafts += exchange
            elif exchange:
                waiting += [p for p in split_markers(exchange[0].parts) if not isinstance(p, str)]
        return [*drafts, DraftTurn(LEFT_OUT, waiting)] if waiting else drafts

    def question(self, record: Mapping[str, Any]) -> list[DraftTurn]:
        question, answer = record.get("question"), record.get("answer")
        drafts = self._history(record.get("history"))
        if _is_messages(question):
            prompt = self._messages.drafts(question, "the prompt")
            for draft in prompt:  # only the completion is trained on
                draft.weight = float(draft.role != "assistant")
            return drafts + prompt + self._answers(answer)[: None if _is_messages(answer) else 1]
        questions = as_list(question)
        if questions and not any(isinstance(item, Mapping) for item in questions):
            answers = as_list(answer) or [answer]
            if len(questions) > 1 and len(answers) != len(questions):
                raise wrong_type("the answers", f"a list of {len(questions)}", answer)
            for one, reply in zip(questions, answers if questions[1:] else [answer], strict=True):
                drafts += self._exchanges(self._messages.parts(one, "the question"), reply)
            return drafts
        for name in CHOICE_FIELDS:
            if not is_blank(record.get(name)) and name not in self._options.ignore_fields:
                self.warn(
                    f"The field {name!r} is not added to the question. Add it with a layout "
                    f"function, or pass ignore_fields=[{name!r}] if it is not needed."
                )
        parts = self._messages.parts(question, "the question")
        if "input" in record:  # Alpaca's second half of the question
            more = as_text(record["input"], "'input'")
            last = parts.pop() if parts and isinstance(parts[-1], str) else ""
            parts.append(f"{last}\n{more}" if last else more)
        return drafts + self._exchanges(parts, answer)

    def caption(self, record: Mapping[str, Any]) -> list[DraftTurn]:
        if "images" not in record:
            raise BadRecordError(
                "missing image",
                "it has a caption and no image. Name the image field with columns={'image': ...}.",
            )
        return self._exchanges([self._options.caption_prompt], record.get("caption"))

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, VlmpackWarning, stacklevel=1)

    def _exchanges(self, question: list[Any], answer: object) -> list[DraftTurn]:
        if _is_messages(answer):
            return [DraftTurn("user", question), *self._answers(answer)]
        drafts: list[DraftTurn] = []
        for reply in self._answers(answer):
            drafts += (DraftTurn("user", question), reply)
            question = ["".join(p for p in question if isinstance(p, str)).replace(MARKER, "")]
        return drafts

    def _answers(self, answer: object) -> list[DraftTurn]:
        if _is_messages(answer):
            return self._messages.drafts(answer, "the completion")
        if isinstance(answer, Mapping):
            answer = _answer_in(answer)
        items = as_list(answer)
        if items is None:
            return [DraftTurn("assistant", [as_text(answer, "the answer")])]
        texts = (as_text(_answer_in(item), "each answer") for item in items)
        votes = Counter(text for text in texts if text.strip())
        rule = self._options.answers
        if len(votes) > 1 and rule is None:
            self.warn(
                "Some records list several answers or captions, and only the most frequent (or "
                "the first) is trained on. Choose with answers='majority', 'first' or 'all'."
            )
        if rule == "all":
            chosen = list(votes)
        else:
            chosen = list(votes)[:1] if rule == "first" else [t for t, _ in votes.most_common(1)]
        return [DraftTurn("assistant", [text]) for text in chosen or [""]]

    def _history(self, history: object) -> list[DraftTurn]:
        drafts: list[DraftTurn] = []
        for item in [] if history is None else entries(history, "'history'"):
            pair = as_list(item)
            if pair is None:
                drafts += self._messages.drafts([item], "'history'")
            elif len(pair) == 2:
                drafts += self._messages.exchange({"user": pair[0], "assistant": pair[1]})
            else:
                raise wrong_type("each item of 'history'", "a question and an answer", item)
        return drafts

    def _rated_well(self, record: Mapping[str, Any], count: int) -> list[bool]:
        """Which exchanges reach min_rating. One with no rating is kept."""
        keep = [True] * count
        wanted = self._options.min_rating
        rated = [name for name in record if name.endswith("_ratings")]
        for name in rated:
            if name in self._options.ignore_fields:
                continue
            if wanted is None:
                self.warn(
                    "The data rates its turns, and all are trained on whatever their rating. "
                    "Pass min_rating to leave out poor ones, or min_rating=0 to keep all."
                )
                break
            floor = wanted.get(name) if isinstance(wanted, Mapping) else wanted
            if not floor:
                continue
            ratings = entries(record[name], repr(name))
            if len(ratings) != count or not all(
                rating is None or isinstance(rating, numbers.Real) for rating in ratings
            ):
                raise wrong_type(repr(name), f"a list of {count} numbers or nulls", ratings)
            keep = [k and (is_blank(r) or r >= floor) for k, r in zip(keep, ratings, strict=True)]
        if isinstance(wanted, Mapping) and rated and (absent := sorted(wanted.keys() - record)):
            self.warn(f"min_rating names {absent}, which some rated records lack. They are kept.")
        if count and not any(keep):
            raise BadRecordError(RATED_TOO_LOW, "none of its turns reaches min_rating.")
        return keep


def _is_messages(value: object) -> bool:
    first = (as_list(value) or [value])[0]
    return isinstance(first, Mapping) and any(tidy(key) in ("role", "from") for key in first)


def _answer_in(item: object) -> object:
    """VQAv2 and COCO wrap each answer in an object."""
    if isinstance(item, Mapping):
        return next((item[key] for key in _ANSWER_KEYS if key in item), item)
    return item
