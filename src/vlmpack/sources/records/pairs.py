"""Preference pairs, as TRL, LLaMA-Factory and ms-swift write them.

The record is read once for each side, with that side's fields in the place of the usual ones.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from vlmpack.errors import BadRecordError
from vlmpack.sample import Sample, Turn
from vlmpack.sources.records.account import Fields
from vlmpack.sources.records.markers import MARKER
from vlmpack.sources.records.messages import MessageReader
from vlmpack.sources.records.values import as_list, is_empty

OTHER_ANSWER = "rejected_response"
_STANDS_FOR = {"rejected_messages": "messages", "rejected_images": "images"}
_FLAGS = ("true", "false", "0", "1", "0.0", "1.0")
_REJECTED = ("rejected", OTHER_ANSWER, *_STANDS_FOR)


def is_pair(record: Fields) -> bool:
    if record.keys.keys().isdisjoint(_REJECTED):
        return False
    # With no 'chosen', such a 'rejected' is a reviewer's flag.
    is_flag = "chosen" not in record and str(record.get("rejected")).lower()[:6] in _FLAGS
    return not all(is_empty(record.get(name)) for name in _REJECTED[is_flag:])


def choose_side(record: Fields, messages: MessageReader, *, rejected: bool) -> None:
    """Make the record read as one side. A 'chosen' with no 'rejected' counts as its answer."""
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
        if rejected and name in record:
            record.take(usual, "the other side")
            keys[usual] = keys[name]
    for name in ("chosen", *_REJECTED):
        record.take(name, "chosen answer" if name == "chosen" else "rejected side")
    if not rejected:
        keys.pop(OTHER_ANSWER, None)
    record.keys = keys


def _repeats_a_side(record: Fields, name: str) -> bool:
    sides = [*_texts(record.get("chosen")), *_texts(record.get("rejected"))]
    whole = "\n".join(sides)
    return all(text in whole for text in _texts(record.get(name)))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value.replace(MARKER, "").strip()
    elif isinstance(value, Mapping):
        for key in value.keys() - {"role", "from", "type"}:
            yield from _texts(value[key])
    else:
        for item in as_list(value) or ():
            yield from _texts(item)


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
