"""The manual's pages, and the examples in them."""

import re
import shlex
from dataclasses import dataclass, replace
from textwrap import dedent

from support.processes import ROOT

PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]
SHELLS = ("sh", "bash", "shell", "console")

_BLOCK = re.compile(
    r"(?:^ *<!-- not run: (?P<excuse>[^\n]+) -->\n+)?"
    r"^(?P<fence> *```)(?P<language>\w*)\n(?P<code>.*?)^(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True, kw_only=True)
class Example:
    page: str
    line: int
    language: str
    code: str
    excuse: str | None  # why it is not run

    def __str__(self):
        return f"{self.page}:{self.line}"

    def compiled(self):
        """Tracebacks show the page's own lines."""
        return compile("\n" * self.line + self.code, str(ROOT / self.page), "exec")

    def commands(self):
        """Each shell command, as the variables that it sets and its words."""
        lines = self.code.replace("\\\n", " ").splitlines()
        if self.language == "console":
            lines = [line[2:] for line in lines if line.startswith("$ ")]
        for part in (part for line in lines for part in line.split(" && ")):
            words, variables = shlex.split(part, comments=True), {}
            while words and re.match(r"export$|[A-Z_]+=", words[0]):
                name, equals, value = words.pop(0).partition("=")
                variables |= {name: value} if equals else {}
            ends = [i for i, word in enumerate(words) if word in ("|", ">", "||")]
            if words:
                words[0] = words[0].removeprefix(".venv/bin/")
            if words or variables:
                yield variables, words[: min(ends, default=None)]


def examples(page):
    text = (ROOT / page).read_text()
    found = [
        Example(
            page=page,
            line=text.count("\n", 0, block.start("code")),
            language=block["language"],
            code=dedent(block["code"]),
            excuse=block["excuse"],
        )
        for block in _BLOCK.finditer(text)
    ]
    return [_unwrapped(example) for example in found]


def _unwrapped(example):
    """A shell block that only feeds a program to Python counts as that program."""
    if fed := re.fullmatch(r"python - <<'(\w+)'\n(.*)^\1\n", example.code, re.M | re.S):
        return replace(example, language="python", code=fed[2], line=example.line + 1)
    return example


def prose(page):
    return _BLOCK.sub("", (ROOT / page).read_text())
