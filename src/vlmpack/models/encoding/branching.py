"""The branches that train each answer as it was generated, where later turns would change it.

The last branch, the trunk, has the whole conversation. In a long one, each other branch is
rendered with only the exchange before its own, and takes the rest from the trunk, so that the work
grows linearly. That is checked against full renderings, which are used where it does not hold.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from vlmpack.errors import BadRecordError
from vlmpack.models.encoding.chat_template import ChatTemplate, Rendering
from vlmpack.sample import Turn

Render = Callable[[Sequence[Turn], Collection[int]], Rendering]  # with these answers whole
_FEW_EXCHANGES = 8


class TurnBranch(NamedTuple):
    """The turns up to `last`, of which the answers at `trained` have loss.

    One that leaves out the turns at `skipped` continues the trunk from one of the template's
    joint tokens. `joint` says which, counted from 1 in its own rendering and in the trunk's.
    """

    last: int
    trained: frozenset[int]
    skipped: range = range(0)
    joint: tuple[int, int] = (0, 0)

    def of(self, turns: Sequence[Turn]) -> tuple[Turn, ...]:
        kept = (*range(self.skipped.start), *range(self.skipped.stop, self.last + 1))
        return tuple(
            replace(turns[at], weight=0)
            if turns[at].role == "assistant" and at not in self.trained
            else turns[at]
            for at in kept
        )


def as_generated(
    turns: Sequence[Turn], trained: Collection[int], render: Render, template: ChatTemplate
) -> list[TurnBranch]:
    """Branches that have loss on each answer at `trained` once, in order."""
    for at in trained:
        if turns[at].is_empty:
            raise BadRecordError(
                "empty answer",
                f"turn {at + 1} has no text after its reasoning; fill it in, remove it, or give "
                'it "loss": false',
            )
    turns = turns[: max(trained) + 1]
    if len(_questions(turns)) > _FEW_EXCHANGES and template.joint:
        with suppress(BadRecordError):  # a template may refuse a conversation's middle
            if branches := _by_exchange(turns, set(trained), render, template):
                return branches
    return [branch for branch, _ in _branches(turns, set(trained), render)][::-1]


def _questions(turns: Sequence[Turn]) -> list[int]:
    """Where each exchange but the first starts. Templates take a tagged result for no question."""
    return [
        at
        for at, (before, turn) in enumerate(pairwise(turns), 1)
        if (before.role, turn.role) == ("assistant", "user")
        and not turn.text.lstrip().startswith("<tool_response>")
    ]


def _branches(
    turns: Sequence[Turn], left: set[int], render: Render
) -> Iterator[tuple[TurnBranch, Rendering]]:
    """From the last: a branch also trains the earlier answers that it renders unchanged."""

    @cache
    def until(at: int) -> Rendering:
        text, answers, incomplete = render(turns[: at + 1], [at])
        return Rendering(text[: answers[at][1]], answers, incomplete)

    while left:
        last = max(left)
        whole, asked = until(last), max(_questions(turns[:last]), default=0)
        own = frozenset(
            at
            for at in left
            if (at > asked and turns[at].reasoning and at not in whole.incomplete)
            or whole.text.startswith(until(at).text)
        )
        left = left - own
        yield TurnBranch(last, own), whole


def _by_exchange(
    turns: Sequence[Turn], trained: set[int], render: Render, template: ChatTemplate
) -> list[TurnBranch] | None:
    """None if the template's text for an exchange depends on more than the one before."""
    head = next(at for at, turn in enumerate(turns) if turn.role != "system")
    edges = [head, head, *_questions(turns), len(turns)]
    trunk, joint = render(turns, [len(turns) - 1]), template.joint
    joints = [found.end() for found in re.finditer(re.escape(joint), trunk.text)]
    branches, spliced = list[TurnBranch](), None
    for earlier, first, end in zip(edges, edges[1:], edges[2:], strict=False):
        window, shift = [*turns[:head], *turns[earlier:end]], earlier - head
        own = {at - shift for at in range(first, end) if at in trained}
        for (last, answers, *_), rendering in list(_branches(window, own, render))[::-1]:
            branches.append(TurnBranch(last + shift, frozenset(at + shift for at in answers)))
            if not shift or last + shift == len(turns) - 1:
                continue
            if first - 1 not in trunk.answers:
                return None
            here = rendering.text.count(joint, 0, rendering.answers[first - 1 - shift][1])
            there = bisect_right(joints, trunk.answers[first - 1][1])
            if not (here and there):
                return None
            cut, tail = joints[there - 1], rendering.text.split(joint, here)[-1]
            answered = next(trunk.answers[at][0] for at in range(first, end) if at in trunk.answers)
            if not tail.startswith(trunk.text[cut:answered].rpartition(joint)[0]):
                return None  # as where pictures are numbered
            branches[-1] = branches[-1]._replace(skipped=range(head, earlier), joint=(here, there))
            spliced = last + shift, cut, tail
    if spliced:
        last, cut, tail = spliced
        if not render(turns[: last + 1], [last]).text.startswith(trunk.text[:cut] + tail):
            return None
    return branches
