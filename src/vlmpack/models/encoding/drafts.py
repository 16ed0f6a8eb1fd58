"""A sample as the texts that the model is given, with the weight of each character's loss."""

import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from vlmpack.errors import BadRecordError, SettingsError, VlmpackWarning
from vlmpack.memo import Memo
from vlmpack.models.encoding.chat_template import CharRange, ChatTemplate, Rendering
from vlmpack.models.options import EncodeOptions
from vlmpack.notices import Notice
from vlmpack.sample import Sample, ToolCall, Turn

Marks = list[tuple[CharRange, float]]

_THINK_TAGS = re.compile(r"\s*<think>\n*(.*?)\n*</think>\n*", re.DOTALL)
_DROPPED = "The chat template drops the reasoning of some answers, which is not trained on."


class Drafter:
    """`make_template` takes a source and variables. The second of `sources` is for video."""

    def __init__(
        self,
        make_template: Callable[..., ChatTemplate],
        sources: tuple[str, str],
        options: EncodeOptions,
        eos_token: str,
    ) -> None:
        self._make_template, self._options, self._eos = make_template, options, eos_token
        self._variables = dict(options.chat_template_kwargs or {})
        self.template, self._video_source = make_template(sources[0], self._variables), sources[1]
        self._others: Memo[tuple[str, str], ChatTemplate] = Memo(64)
        for notice in self._unread(self._variables):
            warnings.warn(notice.message, VlmpackWarning, stacklevel=1)

    def branches(self, sample: Sample) -> list[Sample]:
        """The sequences that a sample is trained on, each as a sample. Usually it is just one."""
        if sample.rejected:
            if self._options.train_on == "all":
                raise BadRecordError(
                    "pair with train_on='all'", "only a pair's answers are compared; leave it out"
                )
            # Each keeps `rejected`, to show that it is a side of a pair.
            other = replace(sample, turns=sample.rejected, weight=1.0)
            return [self._with_thoughts(sample), self._with_thoughts(other)]
        sample = self._with_thoughts(sample)
        if self._options.keep_reasoning and self._options.train_on == "assistant":
            return list(self._as_generated(sample))[::-1] or [sample]
        return [sample]

    def marked(self, branch: Sample) -> tuple[str, Marks]:
        """The last mark on a character wins."""
        if branch.is_document:
            return self._document(branch)
        text, answers, _ = self._render(branch)
        turns, weight, train_on = branch.turns, branch.weight, self._options.train_on
        if train_on == "all":
            own = [(span, turns[at].weight * weight) for at, span in answers.items()]
            return text, [((0, len(text)), weight), *(mark for mark in own if mark[1] != weight)]
        chosen = [at for at in self._answers_to_train(branch) if at in answers]
        if all(turns[turn].is_empty for turn in chosen):
            raise self.nothing_to_train_on()
        if branch.rejected:  # TRL scores all that follows the prompt, a last line break included
            answers[chosen[-1]] = answers[chosen[-1]][0], len(text)
        return text, [(answers[turn], turns[turn].weight * weight) for turn in chosen]

    def text(self, branch: Sample) -> str:
        return (self._document(branch) if branch.is_document else self._render(branch))[0]

    def notices(self, sample: Sample) -> list[Notice]:
        notices = self._unread(json.loads(sample.template_kwargs)) if sample.template_kwargs else []
        if not any(turn.reasoning or _has_tags(turn) for turn in sample.turns):
            return notices
        lost = [thought for branch in self.branches(sample) for thought in self._lost(branch)]
        remedy = " To train on every turn as it was generated, pass keep_reasoning=True."
        message = _DROPPED + remedy * (not self._options.keep_reasoning)
        example = f"{len(lost)} answer(s), {sum(map(len, lost)):,} characters"
        return notices + [Notice("dropped_reasoning", message, example)] * bool(lost)

    def nothing_to_train_on(self) -> BadRecordError:
        return BadRecordError(
            "nothing to train on",
            f"with train_on={self._options.train_on!r} no answer is left that has text and has its "
            "loss switched on; add an answer, or use train_on='all'",
        )

    def _answers_to_train(self, sample: Sample) -> list[int]:
        found = [at for at, turn in enumerate(sample.turns) if turn.role == "assistant"]
        found = found[-1:] if self._options.train_on == "last" else found
        return [at for at in found if sample.turns[at].trainable]

    def _lost(self, branch: Sample) -> Iterator[str]:
        text, _, without_reasoning = self._render(branch)
        for at in self._answers_to_train(branch):
            turn = branch.turns[at]
            tagged = _THINK_TAGS.match(turn.text)
            if at in without_reasoning or (tagged and tagged[1] not in text):
                yield turn.reasoning or (tagged[1] if tagged else "")

    def _template_for(self, sample: Sample) -> ChatTemplate:
        source = self.template.source
        if self._video_source is not source and sample.videos:
            source = self._video_source
        elif not sample.template_kwargs:
            return self.template

        def make() -> ChatTemplate:
            try:
                own = json.loads(sample.template_kwargs or "{}")
                return self._make_template(source, self._variables | own)
            except SettingsError:
                detail = f"it fails with the chat_template_kwargs {sample.template_kwargs}"
                raise BadRecordError("refused by the chat template", detail) from None

        return self._others.get((source, sample.template_kwargs), make)

    def _render(self, sample: Sample) -> Rendering:
        turns = [turn if turn.parts else replace(turn, parts=("",)) for turn in sample.turns]
        return self._template_for(sample).render(turns, sample.tools)

    def _unread(self, variables: Mapping[str, Any]) -> list[Notice]:
        return [
            Notice(name, f"The chat template does not read {name!r}, of chat_template_kwargs.")
            for name in variables
            if name not in self.template.source
        ]

    def _with_thoughts(self, sample: Sample) -> Sample:
        """Reasoning in think tags goes where the template reads it, if it has such a place."""
        if not any(map(_has_tags, sample.turns)):
            return sample
        if self._template_for(sample).messages.reasoning_key is None:
            return sample

        def moved(turn: Turn) -> Turn:
            if turn.reasoning or not (_has_tags(turn) and (found := _THINK_TAGS.match(turn.text))):
                return turn
            return replace(turn, reasoning=found[1], parts=(turn.text[found.end() :],))

        return replace(sample, turns=tuple(map(moved, sample.turns)))

    def _as_generated(self, sample: Sample) -> Iterator[Sample]:
        """From the last: a branch also trains the earlier answers that it renders unchanged."""

        @cache
        def until(at: int) -> str:
            if turns[at].is_empty:
                raise BadRecordError(
                    "empty answer",
                    f"turn {at + 1} has no text after its reasoning; fill it in, remove it, or "
                    'give it "loss": false',
                )
            text, answers, _ = self._render(replace(sample, turns=sample.turns[: at + 1]))
            return text[: answers[at][1]]

        turns, left = sample.turns, set(self._answers_to_train(sample))
        while left:
            last = max(left)
            own = {at for at in left if until(last).startswith(until(at))}
            left -= own
            kept = (
                replace(turn, weight=0) if turn.role == "assistant" and at not in own else turn
                for at, turn in enumerate(turns[: last + 1])
            )
            yield replace(sample, turns=tuple(kept))

    def _document(self, sample: Sample) -> tuple[str, Marks]:
        (turn,) = sample.turns
        text, marks = "", Marks()
        for part in (*turn.parts, "" if sample.continues else self._eos):
            start = len(text)
            text += part if isinstance(part, str) else self._template_for(sample).text_for(part)
            if isinstance(part, str) and part:
                marks.append(((start, len(text)), turn.weight * sample.weight))
        return text, marks


def _has_tags(turn: Turn) -> bool:
    first = turn.parts[0] if turn.role == "assistant" and turn.parts else None
    return isinstance(first, str) and "<think>" in first[:32]


def texts_changed(sample: Sample, change: Callable[[Sequence[str]], Sequence[str]]) -> Sample:
    """`change` gets the texts of one turn at a time, and then each other text by itself."""

    def one(text: str) -> str:
        return change([text])[0] if text else text

    def changed(turn: Turn) -> Turn:
        texts = iter(change([part for part in turn.parts if isinstance(part, str)]))
        return replace(
            turn,
            parts=tuple(next(texts) if isinstance(part, str) else part for part in turn.parts),
            reasoning=one(turn.reasoning),
            tool_calls=tuple(ToolCall._make(map(one, call)) for call in turn.tool_calls),
            name=one(turn.name),
            call_id=one(turn.call_id),
        )

    return replace(
        sample,
        turns=tuple(map(changed, sample.turns)),
        tools=tuple(map(one, sample.tools)),
        template_kwargs=one(sample.template_kwargs),
    )
