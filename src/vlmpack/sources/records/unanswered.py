"""Prompts for generation, which get a stand-in where their answer would be."""

from vlmpack.sample import NO_ANSWER
from vlmpack.sources.records.account import Fields
from vlmpack.sources.records.turns import DraftTurn
from vlmpack.sources.records.values import is_empty


def add_answer(record: Fields) -> None:
    if "answer" not in record and any(name in record for name in ("question", "input", "messages")):
        record.values = {**record.values, NO_ANSWER: NO_ANSWER}
        record.keys = {**record.keys, "answer": [NO_ANSWER]}


def fill_last_turn(drafts: list[DraftTurn]) -> None:
    if not drafts or (last := drafts[-1]).role != "assistant":
        return
    if not last.tool_calls and all(map(is_empty, last.parts)):
        last.parts = [NO_ANSWER]
