"""A sample as the texts that the model is given, with the weight of each character's loss."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import partial

from vlmpack.errors import BadRecordError, SettingsError
from vlmpack.memo import Memo
from vlmpack.models.encoding.anchors import has_thought
from vlmpack.models.encoding.branching import TurnBranch, as_generated
from vlmpack.models.encoding.chat_template import TRIAL, CharRange, ChatTemplate, Rendering
from vlmpack.models.encoding.joined_answers import JoinedAnswer, weighted_spans, with_answers_joined
from vlmpack.models.encoding.whole_answers import WholeAnswers
from vlmpack.models.options import EncodeOptions
from vlmpack.notices import Notice
from vlmpack.sample import Sample, ToolCall, Turn

Marks = list[tuple[CharRange, float]]

_THINK_TAGS = re.compile(r"\s*<think>\n*(.*?)</think>\n*", re.DOTALL)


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
        self._cannot_stop = options.add_stop_tokens and self.template.stops.are_missing
        self._usual = WholeAnswers(self.template)
        self._others: Memo[tuple[str, str], WholeAnswers] = Memo(64)
        words = set(re.findall(r"\w+", " ".join(sources)))
        for name in sorted(self._variables.keys() - words):
            if close := get_close_matches(name, sorted(words), 1, 0.85):
                raise SettingsError(
                    f"chat_template_kwargs has {name!r}, which the chat template does not read. "
                    f"Write {close[0]!r}, or leave it out."
                )

    def sides(self, sample: Sample) -> list[Sample]:
        """A sample's conversation, or a pair's two, with its turns as the template takes them."""
        if not sample.rejected:
            return [self._arranged(sample)]
        if self._options.train_on == "all":
            raise BadRecordError(
                "pair with train_on='all'", "only a pair's answers are compared; leave it out"
            )
        # Each keeps `rejected`, to show that it is a side of a pair.
        other = replace(sample, turns=sample.rejected, weight=1.0)
        return [self._arranged(sample), self._arranged(other)]

    def branches(self, side: Sample) -> list[TurnBranch]:
        """The sequences that train a side's answers as generated, or none if it does so itself."""
        keep, turns = self._options.keep_reasoning, side.turns
        if keep is False or side.rejected or self._options.train_on != "assistant":
            return []
        if not (keep or any(map(_may_be_dropped, turns[:-1]))):
            return []
        trained, writer = self._answers_to_train(side), self._writer_for(side)
        render = partial(writer.render, tools=side.tools)
        earlier = set(trained) - {len(turns) - 1}
        if trained and (keep or earlier.intersection(render(turns, ()).incomplete)):
            return as_generated(turns, trained, render, writer.template)
        return []

    def marked(self, branch: Sample) -> tuple[str, Marks]:
        """The last mark on a character wins."""
        if branch.is_document:
            return self._document(branch)
        text, answers, _ = self._render(branch)
        turns, weight = branch.turns, branch.weight
        if self._cannot_stop and turns[-1].name != TRIAL:
            raise SettingsError(
                "the chat template writes no stop token after an answer, and the tokenizer has no "
                "eos_token, so the model would not learn to stop; set one, or pass "
                "add_stop_tokens=False"
            )

        def marks(chosen: Collection[int]) -> Marks:
            spans = (each for at in chosen for each in weighted_spans(turns[at], text, answers[at]))
            return [(span, own * weight) for span, own in spans]

        if self._options.train_on == "all":
            return text, [((0, len(text)), weight), *(m for m in marks(answers) if m[1] != weight)]
        chosen = [at for at in self._answers_to_train(branch) if at in answers]
        if all(turns[turn].is_empty for turn in chosen):
            raise self.nothing_to_train_on()
        if branch.rejected:  # TRL scores all that follows the prompt, a last line break included
            answers[chosen[-1]] = answers[chosen[-1]][0], len(text)
        return text, marks(chosen)

    def text(self, branch: Sample) -> str:
        return (self._document(branch) if branch.is_document else self._render(branch))[0]

    def template_for(self, sample: Sample) -> ChatTemplate:
        return self._writer_for(sample).template

    def notices(self, sample: Sample) -> list[Notice]:
        """A variable for another model's template does no harm."""
        own = json.loads(sample.template_kwargs) if sample.template_kwargs else {}
        return [
            Notice(name, f"The chat template does not read {name!r}, of chat_template_kwargs.")
            for name in self._variables | own
            if name not in self.template.source
        ]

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

    def _writer_for(self, sample: Sample) -> WholeAnswers:
        source = self.template.source
        if self._video_source is not source and sample.videos:
            source = self._video_source
        elif not sample.template_kwargs:
            return self._usual

        def make() -> WholeAnswers:
            try:
                own = json.loads(sample.template_kwargs or "{}")
                return WholeAnswers(self._make_template(source, self._variables | own))
            except SettingsError:
                detail = f"it fails with the chat_template_kwargs {sample.template_kwargs}"
                raise BadRecordError("refused by the chat template", detail) from None

        return self._others.get((source, sample.template_kwargs), make)

    def _render(self, branch: Sample) -> Rendering:
        whole = () if self._options.keep_reasoning is False else set(self._answers_to_train(branch))
        return self._writer_for(branch).render(branch.turns, whole, branch.tools)

    def _arranged(self, sample: Sample) -> Sample:
        """With answers in a row joined, and reasoning where the template reads it."""
        turns = with_answers_joined(sample.turns)
        if any(turn.reasoning or _has_tags(turn) for turn in turns):
            template = self.template_for(sample)
            if template.messages.reasoning_key is not None:
                turns = tuple(map(_with_reasoning_apart, turns))
            elif template.knows_think_tags:
                turns = tuple(map(_with_reasoning_in_tags, turns))
        return sample if turns is sample.turns else replace(sample, turns=turns)

    def _document(self, sample: Sample) -> tuple[str, Marks]:
        (turn,) = sample.turns
        text, marks = "", Marks()
        for part in (*turn.parts, "" if sample.continues else self._eos):
            start = len(text)
            text += part if isinstance(part, str) else self.template_for(sample).text_for(part)
            if isinstance(part, str) and part:
                marks.append(((start, len(text)), turn.weight * sample.weight))
        return text, marks


def _may_be_dropped(turn: Turn) -> bool:
    """Some templates take the text beside a call for reasoning."""
    return bool(turn.reasoning or has_thought(turn) or (turn.tool_calls and turn.text))


def _has_tags(turn: Turn) -> bool:
    first = turn.parts[0] if turn.role == "assistant" and turn.parts else None
    return isinstance(first, str) and "<think>" in first[:32]


def _with_reasoning_apart(turn: Turn) -> Turn:
    if turn.reasoning or not (_has_tags(turn) and (found := _THINK_TAGS.match(turn.text))):
        return turn
    return replace(turn, reasoning=found[1].rstrip("\n"), parts=(turn.text[found.end() :],))


def _with_reasoning_in_tags(turn: Turn) -> Turn:
    if not turn.reasoning:
        return turn
    text = f"<think>\n{turn.reasoning.strip()}\n</think>\n\n{turn.text}".rstrip()
    return replace(turn, reasoning="", parts=(text,))


def texts_changed(sample: Sample, change: Callable[[Sequence[str], str], Sequence[str]]) -> Sample:
    """`change` gets the texts of one turn at a time, or any other text by itself, and the role."""

    def one(text: str, role: str = "tool") -> str:
        return change([text], role)[0] if text else text

    def changed(turn: Turn) -> Turn:
        texts = iter(change([part for part in turn.parts if isinstance(part, str)], turn.role))
        if isinstance(turn, JoinedAnswer):
            turn = replace(turn, pieces=tuple(map(changed, turn.pieces)))
        return replace(
            turn,
            parts=tuple(next(texts) if isinstance(part, str) else part for part in turn.parts),
            reasoning=one(turn.reasoning, "user"),
            tool_calls=tuple(
                ToolCall._make(one(text, "user") for text in call) for call in turn.tool_calls
            ),
            name=one(turn.name),
            call_id=one(turn.call_id),
        )

    return replace(
        sample,
        turns=tuple(map(changed, sample.turns)),
        tools=tuple(map(one, sample.tools)),
        template_kwargs=one(sample.template_kwargs),
    )
