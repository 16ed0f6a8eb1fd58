"""Every known layout has one of five shapes: messages, texts, question, caption or document."""

from collections.abc import Mapping
from typing import Any

from vlmpack.errors import BadRecordError
from vlmpack.sample import DOCUMENT, IMAGE
from vlmpack.sources.media.image_refs import looks_like_image
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.account import Account, Fields
from vlmpack.sources.records.answers import answer_texts, lists_answer
from vlmpack.sources.records.choices import join_choices
from vlmpack.sources.records.clips import CLIPS
from vlmpack.sources.records.fields import MEDIA_FIELDS, has_media, tidy
from vlmpack.sources.records.markers import Markers
from vlmpack.sources.records.messages import MessageReader
from vlmpack.sources.records.ratings import rated_well
from vlmpack.sources.records.turns import LEFT_OUT, DraftPart, DraftTurn, Slot
from vlmpack.sources.records.values import (
    as_list,
    as_plain_text,
    as_text,
    entries,
    is_blank,
    is_empty,
    wrong_type,
)

_MOST_ANSWERS = 1000
_NO_HISTORY = ("none", "null", "nan", "n/a")


class Shapes:
    """One method per shape, which takes the record's fields and returns draft turns."""

    def __init__(self, options: ReadOptions, messages: MessageReader, markers: Markers) -> None:
        self._options = options
        self._messages = messages
        self._parts = messages.parts
        self._markers = markers

    def messages(self, record: Fields) -> list[DraftTurn]:
        drafts = self._conversation(record, "messages", "turns")
        if drafts and drafts[-1].role in ("user", "tool") and "answer" in record:
            drafts += self.completion(record)
        elif (
            drafts and "rejected" in record and record.keys.get("answer") == record.keys["rejected"]
        ):
            raise BadRecordError(
                "unsupported field",
                "its conversation ends in an answer, and it has 'chosen' too. If that answer is "
                "the chosen one, pass ignore_fields=['chosen']. If not, a layout function can "
                "remove it.",
            )
        if not (earlier := self._history(record)):
            return drafts
        start = int(bool(drafts) and drafts[0].role == "system")
        if start and earlier[:1] == drafts[:1]:
            del earlier[0]
        end = start + len(earlier)
        if drafts[start:end] != earlier or end == len(drafts):  # unless the messages include it
            drafts[start:start] = earlier
        return drafts

    def texts(self, record: Fields) -> list[DraftTurn]:
        account, path = record.account, record.path("texts")
        pairs = entries(record.take("texts", "turns"), "'texts'")
        keep = rated_well(record, len(pairs), self._options.min_rating)
        drafts: list[DraftTurn] = []
        waiting: list[DraftPart] = []  # dropped turns' media, for the next turn
        for pair, kept in zip(pairs, keep, strict=True):
            exchange = self._messages.drafts([pair], account, path)
            if len(exchange) > 1 and exchange[0].role == "system":
                system = exchange.pop(0)
                drafts += [] if system in drafts else [system]
            if kept and exchange:
                exchange[0].parts[:0] = waiting
                waiting = []
                drafts += exchange
            elif exchange:
                parts = exchange[0].parts
                for kind, forms in CLIPS.items():
                    if not is_empty(record.get(MEDIA_FIELDS[kind])):
                        parts = [piece for part in parts for piece in forms.split(part)]
                parts = self._markers.split(parts, account)
                waiting += [part for part in parts if not isinstance(part, str)]
        return [*drafts, DraftTurn(LEFT_OUT, waiting)] if waiting else drafts

    def question(self, record: Fields) -> list[DraftTurn]:
        account, path = record.account, record.path("question")
        drafts = self._history(record)
        is_input = "input" in record.keys and "question" not in record
        is_input = is_input and self._messages.opens_conversation(record.get("input"))
        name = "input" if is_input else "question"
        if self._messages.holds_messages(record.get(name)):
            prompt = self._conversation(record, name, "turns with no loss")
            for draft in prompt:  # only the completion is trained on
                draft.weight = float(draft.role != "assistant")
            return drafts + prompt + self.completion(record)
        question, answer = record.take("question", "question"), self._take_answer(record)
        questions = as_list(question)
        if questions and not any(isinstance(item, Mapping) for item in questions):
            if len(questions) > 1:
                return drafts + self._several(record, questions, answer)
            question = questions[0]
        parts = self._parts.prompt(question, account, path, "the question")
        inputs = record.keys.get("input", []) if "input" in record else []
        more = [  # Alpaca's second half of the question
            as_plain_text(record.take_key(key, "added to the question"), repr(key))
            for key in (inputs if "input" in self._options.named_columns else inputs[:1])
            if not is_blank(record.values[key])
        ]
        asked = "\n".join([part for part in parts if isinstance(part, str)] + more)
        lines, answer = join_choices(record, asked, answer, self._options)
        more += lines
        if "context" in record.keys:
            parts = self._with_context(record, parts, asked)
        if more:
            last = parts.pop() if parts and isinstance(parts[-1], str) else ""
            parts.append("\n".join(filter(None, (str(last), *more))))
        elif is_blank(question) and "empty_question" not in self._options.ignore_fields:
            raise BadRecordError(
                "empty question",
                "its answer would be trained on with nothing asked. Fill it in. If the image is "
                "the whole question, pass ignore_fields=['empty_question'].",
            )
        return drafts + self._exchanges(parts, answer, account, record.path("answer"))

    def _with_context(self, record: Fields, parts: list[DraftPart], asked: str) -> list[DraftPart]:
        """A passage goes before its question, so that questions on one passage share a prefix."""
        value = record.get("context")
        passages = as_list(value) or [value]
        is_text = all(isinstance(text, str) and not looks_like_image(text) for text in passages)
        if not is_text or (
            self._options.only_columns and "context" not in self._options.named_columns
        ):
            return parts
        record.take("context", "put before the question")
        text = as_text("\n\n".join(passages), "the context")
        if text.strip() in asked:
            return parts
        if parts and isinstance(parts[0], str):
            return [f"{text}\n\n{parts[0]}", *parts[1:]]
        return [text, *parts]

    def caption(self, record: Fields) -> list[DraftTurn]:
        if not has_media(record):
            kind = next((kind for kind, name in MEDIA_FIELDS.items() if name in record.keys), IMAGE)
            remedy = f"Name the {kind} field with columns={{{kind!r}: ...}}."
            raise BadRecordError(f"missing {kind}", f"it has a caption and no {kind}. {remedy}")
        caption, path = record.take("caption", "answer"), record.path("caption")
        given = self._options.caption_prompt
        prompt: list[DraftPart] = [given if isinstance(given, str) else given[0]]
        return self._exchanges(prompt, caption, record.account, path, caption=True)

    def document(self, record: Fields) -> list[DraftTurn]:
        """One text, or OBELICS' lists, where each place holds either a text or an image."""
        if "texts" not in record:
            name = "caption" if "caption" in record else "answer"
            text = record.take(name, "document")
            parts = self._parts.prompt(text, record.account, record.path(name), "the document")
            return [DraftTurn(DOCUMENT, parts)]
        texts = entries(record.take("texts", "document"), "'texts'")
        images = entries(record.get("images"), "'images'") if "images" in record else None
        if images is not None and len(images) != len(texts):
            raise wrong_type("'images'", f"a list of {len(texts)}, as 'texts' is", images)
        parts = []
        for text, image in zip(texts, images or [None] * len(texts), strict=True):
            parts += [] if is_empty(image) else [Slot()]
            if not is_blank(text):
                follows_text = parts and isinstance(parts[-1], str)
                earlier = f"{parts.pop()}\n\n" if follows_text else ""
                parts.append(earlier + as_text(text, "the document"))
        return [DraftTurn(DOCUMENT, parts)]

    def add_system(self, record: Fields, drafts: list[DraftTurn]) -> None:
        """A system field that differs from the conversation's own system turn is left over."""
        account, path = record.account, record.path("system")
        if not drafts or drafts[0].role != "system":
            value = record.take("system", "system prompt")
            drafts.insert(0, DraftTurn("system", self._parts.prompt(value, account, path, path)))
        elif isinstance(text := record.get("system"), str) and drafts[0].parts == [text]:
            record.take("system", "repeats the system turn")

    def _conversation(self, record: Fields, name: str, use: str) -> list[DraftTurn]:
        return self._messages.drafts(record.take(name, use), record.account, record.path(name))

    def _take_answer(self, record: Fields, name: str = "answer") -> Any:
        answer = record.take(name, "answer")
        if self._options.answers in (None, "majority"):
            for key in record.keys.get("answer", ()):
                annotations = record.rest.get(key)
                if str(key).lower() == "answers" and lists_answer(annotations, answer):
                    record.take_key(key, "metadata")
        return answer

    def completion(self, record: Fields, name: str = "answer") -> list[DraftTurn]:
        """The answer to a list of messages, which cannot be asked again for a second answer."""
        if self._messages.holds_messages(record.get(name)):
            return self._conversation(record, name, "turns")
        answer, path = self._take_answer(record, name), record.path(name)
        return [self._answer(answer_texts(answer, record.account, path, self._options), 0)]

    def _answer(self, texts: list[str], question_length: int) -> DraftTurn:
        """The first text, with the others for samples of their own. Each repeats the question."""
        limit = self._options.max_text_bytes
        if len(texts) > _MOST_ANSWERS or (len(texts) - 1) * question_length > limit:
            raise BadRecordError(
                "too many answers",
                f"its question would be asked {len(texts):,} times. The limits are "
                f"{_MOST_ANSWERS:,} times, and max_text_bytes ({limit:,}) in all. Pass "
                "answers='majority' or 'first'.",
            )
        return DraftTurn("assistant", [texts[0]], other_answers=tuple(texts[1:]))

    def _several(self, record: Fields, questions: list[Any], answer: object) -> list[DraftTurn]:
        answers = as_list(answer) or [answer]
        if len(answers) != len(questions):
            raise wrong_type("the answers", f"a list of {len(questions)}", answer)
        account, drafts = record.account, []
        for question, reply in zip(questions, answers, strict=True):
            parts = self._parts.prompt(question, account, record.path("question"), "the question")
            drafts += self._exchanges(parts, reply, account, record.path("answer"), in_one=True)
        return drafts

    def _exchanges(
        self,
        question: list[DraftPart],
        answer: object,
        account: Account,
        path: str,
        *,
        caption: bool = False,
        in_one: bool = False,
    ) -> list[DraftTurn]:
        if not isinstance(answer, str) and self._messages.holds_messages(answer):
            return [DraftTurn("user", question), *self._messages.drafts(answer, account, path)]
        texts = answer_texts(answer, account, path, self._options, caption=caption)
        if len(texts) == 1:
            return [DraftTurn("user", question), DraftTurn("assistant", [texts[0]])]
        words = self._markers.removed("".join(p for p in question if isinstance(p, str)))
        drafts = [DraftTurn("user", question), self._answer(texts, len(words))]
        if in_one or self._options.answers == "all":
            drafts[-1].other_answers = ()
            for text in texts[1:]:
                drafts += (DraftTurn("user", [words]), DraftTurn("assistant", [text]))
        return drafts

    def _history(self, record: Fields) -> list[DraftTurn]:
        if "history" not in record:
            return []
        if isinstance(text := record.get("history"), str) and not text.lstrip().startswith("["):
            if tidy(text) in _NO_HISTORY:
                record.take("history", "empty")
            return []  # any other text, such as a patient's history, is left to be asked about
        account, path = record.account, record.path("history")
        drafts: list[DraftTurn] = []
        for item in entries(record.take("history", "earlier turns"), "'history'"):
            pair = as_list(item)
            if pair is None:
                drafts += self._messages.drafts([item], account, path)
            elif len(pair) == 2:
                asked = self._parts.prompt(pair[0], account, f"{path}[][0]", "the user turn")
                answer = self._parts.answer(pair[1], account, f"{path}[][1]")
                drafts += (DraftTurn("user", asked), DraftTurn("assistant", answer))
            else:
                raise wrong_type("each item of 'history'", "a question and an answer", item)
        return drafts
