"""Agents' logs often have a record for each step, which repeats all the steps before it.

Where a sample begins with the whole of another, only the answers after that beginning are trained
on. Each step is then trained on once.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmpack.sample import Sample, Turn

ACCEPTED = "repeated_steps"  # in `ignore_fields`, it leaves every answer its loss
EFFECT = "train once on each step that later records repeat"
# Ordinary chats share a greeting now and then, which is not worth measuring them again for.
_LEAST_SAMPLES, _LEAST_SHARE = 2, 0.05


def are_looked_for(train_on: str, ignored: Sequence[str]) -> bool:
    return train_on == "assistant" and ACCEPTED not in ignored


def step_hashes(
    sample: Sample, content: int, hashed: Callable[[tuple[Turn, ...]], int]
) -> tuple[int, int]:
    """The hash of the sample, and that of its beginning up to its last answer but one, or 0.

    Both leave reasoning out, as a later step often lacks that of earlier ones.
    """
    turns = sample.turns
    if sample.rejected or turns[-1].role != "assistant" or not turns[-1].trainable:
        return 0, 0
    if any(turn.reasoning or "</think>" in turn.text for turn in turns if turn.role == "assistant"):
        turns = tuple(map(_without_reasoning, turns))
        content = hashed(turns)
    end = _end_of_earlier(turns)
    is_repeated = end and turns[end - 1].trainable
    return content, hashed(turns[:end]) if is_repeated else 0


def repeated(whole: NDArray[Any], earlier: NDArray[Any]) -> frozenset[int]:
    """Of a source's `step_hashes`, those of the samples that others begin with."""
    earlier = earlier[earlier != 0]
    found = earlier[np.isin(earlier, whole)] if len(earlier) else earlier
    is_usual = len(found) >= max(_LEAST_SAMPLES, _LEAST_SHARE * len(earlier))
    return frozenset(found.tolist() if is_usual else ())


def last_step(sample: Sample) -> Sample:
    end = _end_of_earlier(sample.turns)
    earlier = [replace(t, weight=0) if t.role == "assistant" else t for t in sample.turns[:end]]
    return replace(sample, turns=(*earlier, *sample.turns[end:]))


def _end_of_earlier(turns: Sequence[Turn]) -> int:
    """Where the last answer but one ends. Answers in a row count as one."""
    for at in range(len(turns) - 2, 0, -1):
        if turns[at].role != "assistant" and turns[at - 1].role == "assistant":
            return at
    return 0


def _without_reasoning(turn: Turn) -> Turn:
    if turn.role != "assistant":
        return turn
    return replace(turn, reasoning="", parts=(turn.text.rpartition("</think>")[2].strip(),))
