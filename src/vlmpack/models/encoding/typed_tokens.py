"""Which control tokens in a sample's text are the model's own markup, and so stay tokens.

None that could end a turn or place an image ever does.
"""

import re
from collections.abc import Collection, Iterable, Sequence

from vlmpack.notices import Notice
from vlmpack.questions import Question, Remedy

_WRITTEN = re.compile(
    r"\W+(\w+_of_)?(think|thought|reasoning|answer|solution|tool_call)(_start|_begin|_end)?\W+"
    r"|<\|channel>|<channel\|>",
    re.IGNORECASE,
)
_BOX = re.compile(
    r"</?(b?box|ref|quad|point|points)>|<(loc|seg)_?[0-9]+>"
    r"|<\|(/?(ref|det)|(box|quad|point|object_ref)_(start|end)|\w+_of_box)\|>"
)
_FRAMING = re.compile(r"image|img|vision|video|audio|row_|endof|fim_|im_|pad", re.IGNORECASE)
_DIGITS = re.compile("[0-9]+")


class TypedTokens:
    """Of the `control` tokens, the `reserved` are never kept. `framing` is the template's text."""

    def __init__(self, control: Collection[str], reserved: Collection[str], framing: str) -> None:
        free = sorted(set(control).difference(reserved))
        self._boxes = frozenset(filter(_BOX.fullmatch, free))
        self._in_answers = self._boxes.union(filter(_WRITTEN.fullmatch, free))
        self._others = [t for t in free if t not in framing and not _FRAMING.search(t)]

    def kept(self, found: Sequence[str], role: str, notation: str) -> set[str]:
        """Of the control tokens `found` in a turn. `notation` is how the family writes a box.

        A prompt may point at a box too, but a lone token there is only mentioned.
        """
        boxes = [token for token in found if token in self._boxes or token in notation]
        if role in ("assistant", "system"):  # a system prompt may say how to answer
            return {*boxes, *self._in_answers.intersection(found)}
        return set(boxes) if role == "user" and len(boxes) > 1 else set()

    def notices(self, spelt_out: Iterable[tuple[str, str]]) -> list[Notice]:
        """For the tokens that became characters, each given with the role of its turn."""
        notices: dict[str, Notice] = {}
        for token, role in spelt_out:
            if role == "assistant" and token in self._others:
                shape = _DIGITS.sub("0", token)
                if shape not in notices:
                    notices[shape] = self._question(token, shape)
            else:
                message = (
                    f"The control token {token!r} is in the text, and is spelt out as characters."
                )
                notices[f" {token}"] = Notice(token, message)
        return list(notices.values())

    def _question(self, token: str, shape: str) -> Question:
        """One for all tokens that differ only in a number."""
        alike = [each for each in self._others if _DIGITS.sub("0", each) == shape]
        return Question(
            alike[0],
            f"Answers hold a special token such as {alike[0]!r}, which the chat template does not "
            "write. It may be a token that the model is to learn, or text about one.",
            token,
            answers=(Remedy("train on it as one token", allow_special_tokens=alike),),
        )
