"""Preference pairs, as TRL, LLaMA-Factory, ms-swift and OpenAI write them.

The record is read once for each side, with that side's fields in the place of the usual ones.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from vlmpack.errors import BadRecordError
from vlmpack.questions import Question, Remedy, UnclearRecordError
from vlmpack.sample import Sample, Turn
from vlmpack.sources.records.account import Fields
from vlmpack.sources.records.fields import ALIASES, MEDIA_FIELDS
from vlmpack.sources.records.markers import unmarked_texts
from vlmpack.sources.records.messages import MessageReader
from vlmpack.sources.records.turns import LEFT_OUT, DraftTurn
from vlmpack.sources.records.values import as_list, brief, is_empty

OTHER_ANSWER = "rejected_response"
_FLAGS = ("true", "false", "0", "1", "0.0", "1.0")
# What `rejected_X` takes the place of on its side, for each name X that a record's field may have.
_STANDS_FOR = {
    f"rejected_{alias}": name
    for name in ("messages", *MEDIA_FIELDS.values(), "system", "history", "question")
    for alias in ALIASES[name]
}
_SIDES = {
    "chosen": (
        *("chosen_messages", "chosen_conversations", "chosen_response", "chosen_answer"),
        *("chosen_completion", "chosen_output", "response_chosen", "preferred_output"),
    ),
    "rejected": (
        *("rejected_answer", "rejected_completion", "rejected_output", "response_rejected"),
        "non_preferred_output",
    ),
}
_SHARED = ("tools", "objects", "chat_template_kwargs")  # a pair has only one of each
_REJECTED = (
    *("rejected", OTHER_ANSWER, *_STANDS_FOR, *_SIDES["rejected"]),
    *(f"rejected_{name}" for name in _SHARED),
)


_SEVERAL_ANSWERS = Question(
    "",
    "A rejected answer is a list of texts, which may be several rejected answers to the last "
    "question, or one for each question.",
    answers=(Remedy("say which, give it as one text or as messages, in a layout function"),),
)


def with_input_opened(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's pairs have their messages and tools inside 'input'."""
    if "preferred_output" not in values or not isinstance(values.get("input"), Mapping):
        return values
    inner = {key: item for key, item in values["input"].items() if key != "parallel_tool_calls"}
    return {key: item for key, item in values.items() if key != "input"} | inner


def is_pair(record: Fields) -> bool:
    if record.keys.keys().isdisjoint(_REJECTED):
        return False
    # With no 'chosen', such a 'rejected' is a reviewer's flag.
    is_flag = "chosen" not in record and str(record.get("rejected")).lower()[:6] in _FLAGS
    names = (name for name in _REJECTED if not (is_flag and name == "rejected"))
    return not all(is_empty(record.get(name)) for name in names)


def _name_sides(record: Fields) -> None:
    """Give sides under other names the usual ones."""
    record.keys = keys = dict(record.keys)
    for side, others in _SIDES.items():
        if side not in record and (name := next(filter(record.__contains__, others), None)):
            keys[side] = keys.pop(name)
    if "chosen" in record and "rejected" not in record:
        for name in filter(record.__contains__, (OTHER_ANSWER, "rejected_messages")):
            keys["rejected"] = keys.pop(name)
    for name in _SHARED:
        other = record.take(f"rejected_{name}", "repeats the chosen side's")
        if not is_empty(other) and repr(other) != repr(record.get(name)):
            raise BadRecordError(
                "unsupported field",
                f"'rejected_{name}' differs from {name!r}, which a pair's sides must share. Remove "
                "the record, or give both the same.",
            )


def choose_side(record: Fields, messages: MessageReader, *, rejected: bool) -> None:
    """Make the record read as one side. A 'chosen' with no 'rejected' counts as its answer."""
    _name_sides(record)
    keys = dict(record.keys)
    own = "rejected" if rejected and "rejected" in record else "chosen"
    if own in record and ("chosen" in record or "answer" not in record):
        if messages.opens_conversation(record.get(own)):
            for name in ("messages", "question"):
                if _repeats_a_side(record, name):
                    record.take(name, "repeats the pair's own turns")
                keys.pop(name, None)
            keys["messages"] = keys[own]
        else:
            keys["answer" if "chosen" in record else OTHER_ANSWER] = keys[own]
    elif own == "chosen" and own in keys and keys.keys().isdisjoint(("answer", "messages")):
        raise BadRecordError("nothing to train on", "its chosen answer is empty.")
    elif own == "rejected":
        keys[OTHER_ANSWER] = keys[own]
    for name, usual in _STANDS_FOR.items():
        if rejected and not is_empty(record.get(name)):
            record.take(usual, "the other side")
            keys[usual] = keys[name]
    for name in ("chosen", "rejected", OTHER_ANSWER, *_STANDS_FOR):
        record.take(name, "chosen answer" if name == "chosen" else "rejected side")
    if not rejected:
        keys.pop(OTHER_ANSWER, None)
    record.keys = keys


def with_other_answer(
    drafts: list[DraftTurn], record: Fields, read: Callable[[Fields, str], list[DraftTurn]]
) -> list[DraftTurn]:
    """The rejected answer in the place of all that follows the last question, as in ms-swift."""
    texts = as_list(record.get(OTHER_ANSWER)) or []
    if len(texts) > 1 and all(isinstance(text, str) for text in texts):
        raise UnclearRecordError(replace(_SEVERAL_ANSWERS, example=brief(texts)))
    asked = [at for at, draft in enumerate(drafts) if draft.role == "user"]
    end = asked[-1] + 1 if asked else len(drafts) - 1
    kept = [*drafts[:end], *read(record, OTHER_ANSWER)]
    # The images of the chosen side's results are used up, unless this side lists its own.
    results = [part for draft in drafts[end:] if draft.role == "tool" for part in draft.parts]
    has_own = any(name in record for name, usual in _STANDS_FOR.items() if usual == "images")
    return [*kept, DraftTurn(LEFT_OUT, results)] if results and not has_own else kept


def _repeats_a_side(record: Fields, name: str) -> bool:
    whole = "\n".join(unmarked_texts([record.get("chosen"), record.get("rejected")]))
    return all(text in whole for text in unmarked_texts(record.get(name)))


def paired(chosen: Sample, rejected: Sample) -> Sample:
    """One sample of both sides, in which the answers before their first difference have no loss."""
    if [_said(turn) for turn in chosen.turns] == [_said(turn) for turn in rejected.turns] and (
        chosen.media == rejected.media
    ):
        raise BadRecordError(
            "pair with equal sides", "its chosen and rejected sides are the same. Remove it."
        )
    weights = {chosen.weight, *(turn.weight for turn in (*chosen.turns, *rejected.turns))}
    if weights - {0, 1} or chosen.is_document:
        raise BadRecordError(
            "unsupported weight", "a preference pair takes no loss weights but 0 and 1."
        )
    pairs = zip(chosen.turns, rejected.turns, strict=False)
    differences = [at for at, (one, other) in enumerate(pairs) if _said(one) != _said(other)]

    def from_difference(turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
        last = max(at for at, turn in enumerate(turns) if turn.role == "assistant")
        first = min(*differences, len(chosen.turns), len(rejected.turns), last)
        earlier = [replace(t, weight=0) if t.role == "assistant" else t for t in turns[:first]]
        return (*earlier, *turns[first : last + 1])

    return replace(
        chosen, turns=from_difference(chosen.turns), rejected=from_difference(rejected.turns)
    )


def _said(turn: Turn) -> object:
    return turn.role, turn.text, turn.reasoning, turn.tool_calls
