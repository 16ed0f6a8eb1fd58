"""Where an answer ends: after whatever teaches the model to stop."""

import re

_CLOSING_TAG = re.compile(r"\s*<[^<>\s]+>")


class Stops:
    """Found from trial renderings, in which `marks` matches any added token.

    `beginning` precedes an answer. `ending` follows a last one, and `following` an earlier one.
    """

    def __init__(self, marks: re.Pattern[str], beginning: str, ending: str, following: str) -> None:
        self._marks, self._beginning = marks, beginning
        self._ending, self._following = ending.rstrip(), following
        self._one_token = re.compile(rf"\s*({marks.pattern})")
        found = self._one_token.match(ending)
        self.token = found.group(1) if found else None
        self._written = self._one_token if found else None
        self.added = ""  # what is written where the template has no stop
        self.change = ""  # the stop, if it is anything but the template's one token

    def complete(self, eos_token: str | None) -> None:
        ending = self._ending
        closes_every_answer = ending and self._following.startswith(ending)
        if self.token:
            tokens = self._marks.findall(ending)
            if closes_every_answer and len(tokens) > 1 and "".join(tokens) == ending:
                self._use(ending)
        elif closes_every_answer and _CLOSING_TAG.fullmatch(ending):
            self._use(ending)
        elif token := self._opening_of_user():
            self.token, self._written = token, self._one_token
            self.added = self.change = token
        elif eos_token:
            self.token, self._written = eos_token, re.compile(re.escape(eos_token))
            self.added = self.change = eos_token

    def close(self, text: str, end: int) -> tuple[str, int]:
        """The text with a stop after the answer that ends at `end`, and where that stop ends."""
        if self._written and (found := self._written.match(text, end)):
            return text, found.end()
        if not self.added:
            return text, end
        return text[:end] + self.added + text[end:], end + len(self.added)

    def first_token(self, text: str) -> str:
        found = self._one_token.match(text)
        return found.group() if found else ""

    @property
    def are_missing(self) -> bool:
        return self._written is None

    def _use(self, stop: str) -> None:
        self._written = re.compile(f"{re.escape(stop)}|{self._one_token.pattern}")
        self.change = stop

    def _opening_of_user(self) -> str | None:
        """GLM stops with the token that opens a user's turn, and no other turn."""
        found = self._one_token.match(self._following)
        opens_answer = self._marks.findall(self._beginning)[-1:]
        return found.group(1) if found and [found.group(1)] != opens_answer else None
