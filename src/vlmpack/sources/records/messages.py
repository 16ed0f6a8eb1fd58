"""Lists of messages, as LLaVA, ShareGPT, OpenAI, ms-swift, TRL and Gemini write them."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from vlmpack.errors import BadRecordError
from vlmpack.questions import Question, Remedy
from vlmpack.sample import DOCUMENT
from vlmpack.sources.media.image_refs import ImageFinder
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records import fields
from vlmpack.sources.records.account import Account, Fields, Names
from vlmpack.sources.records.fields import tidy
from vlmpack.sources.records.parts import TEXT, PartReader
from vlmpack.sources.records.tool_messages import as_openai, with_calls_joined
from vlmpack.sources.records.tools import read_calls, text_and_calls
from vlmpack.sources.records.training_fields import loss_weight, take_mask
from vlmpack.sources.records.turns import DraftPart, DraftTurn, Thought
from vlmpack.sources.records.values import as_list, as_text, brief, entries, is_empty, wrong_type

_PLAIN_ROLES = ("system", "user", "assistant")
_WEIGHTED_TEXT = {"type", "text", "train", "weight"}
_EXCHANGE_FIELDS = {"user": ("user", "human", "input"), "assistant": ("assistant", "output")}
_PLAIN_EXCHANGES = [
    {name: [name] for name in (*_EXCHANGE_FIELDS, *more)} for more in ([], ["source"])
]
_PROMPT_LOSS = (
    Remedy("train on every turn", train_on="all"),
    Remedy("train on the answers alone", ignore_fields=["prompt_loss"]),
)


class MessageReader:
    def __init__(self, options: ReadOptions, finder: ImageFinder) -> None:
        self.parts = PartReader(options, finder)
        self._finder = finder
        self._roles = {**fields.ROLES, **fields.TOOL_ROLES, fields.PRETRAIN_ROLE: DOCUMENT}
        self._roles |= options.roles or {}
        usual = {**fields.MESSAGE_FIELDS, **fields.SWITCH_FIELDS}
        named = {name: keys for name, keys in options.named_columns.items() if name in usual}
        essential = {**fields.MESSAGE_FIELDS, **_EXCHANGE_FIELDS}
        # Ignoring a record's "text" must not empty its messages.
        ignored = set(options.ignore_fields).difference(*essential.values())
        aliases = {**usual, **_EXCHANGE_FIELDS, "images": fields.ALIASES["images"]}
        self._names = Names(aliases, ignored, named)
        self._plain_keys = frozenset(
            product(*(named.get(name) or keys for name, keys in fields.MESSAGE_FIELDS.items()))
        )

    def holds_messages(self, value: object) -> bool:
        """Whether `value` is one or more messages, and not data with a key such as 'from'."""
        first = (as_list(value) or [value])[0]
        if not isinstance(first, Mapping):
            return False
        keys = self._names.find(first)
        if "role" not in keys:
            return "parts" in first
        role = tidy(first[keys["role"][0]])
        return "content" in keys or role in self._roles

    def opens_conversation(self, value: object) -> bool:
        """Whether `value` is messages that begin with a question, and so not only an answer."""
        if not self.holds_messages(value):
            return False
        first: Any = (as_list(value) or [value])[0]
        roles = [first[key] for key in self._names.find(first).get("role", ())]
        return any(self._roles.get(tidy(role)) in ("system", "user") for role in roles)

    def drafts(self, value: object, account: Account, path: str) -> list[DraftTurn]:
        drafts: list[DraftTurn] = []
        inner = f"{path}[]"
        noted, is_plain = None, True
        for message in entries(value, repr(path)):
            # Most messages are a role and a text, which leaves nothing to account for.
            if type(message) is dict and (keys := tuple(message)) in self._plain_keys:
                role, text = message.values()
                name = type(role) is str and self._roles.get(role)
                if name in _PLAIN_ROLES and type(text) is str and text[:1] not in "[":
                    drafts.append(DraftTurn(name, [as_text(text, "a turn")]))
                    if keys != noted and account.is_kept:
                        noted = keys
                        account.uses[f"{inner}.{keys[0]}"] = "role"
                        account.uses[f"{inner}.{keys[1]}"] = TEXT
                    continue
            if not account.is_kept and (exchange := self._plain_exchange(message)):
                drafts += exchange
                continue
            if not isinstance(message, Mapping):
                raise wrong_type(f"each item of {path!r}", "an object", message)
            for each in _by_weight(message) or as_openai(message):
                drafts += self._message(account.open(each, self._names, "message", inner))
            is_plain = False
        return drafts if is_plain else with_calls_joined(drafts)

    def _plain_exchange(self, message: object) -> list[DraftTurn]:
        """The turns of the_cauldron's pairs of texts, for a record that is only read again."""
        if type(message) is not dict or self._names.find(message) not in _PLAIN_EXCHANGES:
            return []
        texts = {role: message[role] for role in _EXCHANGE_FIELDS}
        if any(type(text) is not str or text[:1] in "[" for text in texts.values()):
            return []
        return [DraftTurn(role, [as_text(text, "a turn")]) for role, text in texts.items()]

    def _message(self, message: Fields) -> list[DraftTurn]:
        thoughts = take_reasoning(message, fields.REASONING_FIELDS)
        calls = [
            call
            for key in ("tool_calls", "function_call")
            if not is_empty(message.get(key))
            for call in read_calls(message.take(key, "tool call"), key, message.account)
        ]
        given = loss_weight(message, message.get("content"))
        weight = 1.0 if given is None else given
        images: list[DraftPart] = []
        if "images" in message:
            value = message.take("images", "image")
            images += self._finder.all(value, message.account, message.path("images"))
        role = message.take("role", "role")
        if role is None and "assistant" in message.keys:
            take_mask(message, "assistant")
            drafts = [self._turn(message, "system", "system")] if "system" in message else []
            drafts += (self._turn(message, name, name) for name in _EXCHANGE_FIELDS)
            drafts[-2].parts[:0] = images
            drafts[-1].parts[:0] = thoughts
            drafts[-1].weight, drafts[-1].tool_calls = weight, tuple(calls)
            return drafts
        # Gemini's role is optional, and then the user's.
        name = "user" if role is None and "parts" in message.values else self._role(role, message)
        take_mask(message, name)
        if not images and name == "user" and message.key("content") is None:
            raise BadRecordError(
                "missing text",
                f"a user turn has no content: {brief(message.values)}. If another key holds it, "
                "name that with columns={'content': ...}.",
            )
        if calls and is_empty(message.get("content")):  # where [] is no answer in JSON
            message.take("content", TEXT)
            draft = DraftTurn(name, [])
        else:
            draft = self._turn(message, "content", name)
        draft.parts[:0] = images
        if name in ("assistant", fields.TOOL_CALL):
            draft.parts[:0] = thoughts
            draft.weight, draft.tool_calls = weight, (*draft.tool_calls, *calls)
        elif thoughts or calls:
            raise BadRecordError(
                "unsupported field",
                f"a {name} turn has reasoning or tool calls, which only an answer can have. Move "
                "them, or name their field in ignore_fields.",
            )
        elif name == DOCUMENT:
            draft.weight = weight
        elif given:
            asked = f"A {name} turn switches its loss on, which only answers can do."
            example = brief(message.values)
            message.account.ask(Question("prompt_loss", asked, example, answers=_PROMPT_LOSS))
        return [draft] if name != "system" or any(part != "" for part in draft.parts) else []

    def _turn(self, message: Fields, name: str, role: str) -> DraftTurn:
        content, path = message.take(name, TEXT), message.path(name)
        if role == "assistant":
            return DraftTurn(role, self.parts.answer(content, message.account, path))
        if role == fields.TOOL_CALL:
            text, calls = text_and_calls(content, path, message.account)
            return DraftTurn(role, [text], tool_calls=calls)
        if role != "tool":
            parts = self.parts.prompt(content, message.account, path, f"a {role} turn")
            return DraftTurn(role, parts)
        return DraftTurn(
            role,
            self.parts.result(content, message.account, path),
            name=as_text(message.take("name", "names the tool"), "a tool's name"),
            call_id=as_text(message.take("tool_call_id", "names the call"), "a call's id"),
        )

    def _role(self, role: Any, message: Fields) -> str:
        name = isinstance(role, str) and self._roles.get(role)
        if name:
            return name
        if role is None:
            raise BadRecordError(
                "unknown role",
                f"a message has the keys {brief(list(message.values))} and no role. Name its keys "
                "with columns={'role': ..., 'content': ...}.",
            )
        if tidy(role) in self._roles:
            return self._roles[tidy(role)]
        raise BadRecordError(
            "unknown role",
            f"{brief(role)} is not a known role. Say who it is with roles={{{brief(role)}: ...}}: "
            "'assistant' if the model is to write such turns, and otherwise 'user' or 'system'.",
        )


def _by_weight(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Axolotl's answer whose parts switch the loss, as answers in a row, which are one turn."""
    parts = message.get("content")
    if type(parts) is not list or message.get("role") != "assistant":
        return []
    own, *texts = (
        {key: value for key, value in each.items() if value is not None}
        for each in (message, *parts)
        if isinstance(each, Mapping)
    )
    is_text = len(texts) == len(parts) and all(_is_weighted_text(part) for part in texts)
    if not (is_text and len(own) == 2 and any(len(part) > 2 for part in texts)):
        return []
    return [{"role": "assistant", "content": part.pop("text"), **part} for part in texts]


def _is_weighted_text(part: Mapping[str, Any]) -> bool:
    return part.get("type") == "text" and {"text"} <= part.keys() <= _WEIGHTED_TEXT


def take_reasoning(owner: Fields, names: Sequence[str]) -> list[DraftPart]:
    """The first of these fields that holds text. Others that repeat it are taken too."""
    texts = {name: text for name in names if name in owner and type(text := owner.get(name)) is str}
    first = next(iter(texts.values()), None)
    for name in (name for name, text in texts.items() if text == first):
        owner.take(name, "reasoning")
    return [Thought(as_text(first, "the reasoning"))] if first else []
