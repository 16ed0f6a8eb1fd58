"""One agent's trace as each peer writes it, and tokenizers for the real chat templates."""

import json
import re
import sys
from functools import cache
from pathlib import Path

import pytest
from support import tiny

# TRL 0.24 has none, but `make test-versions` lays it over a TRL that has.
_FOLDERS = [Path(entry, "trl/chat_templates") for entry in sys.path]
TEMPLATES = next(filter(Path.is_dir, _FOLDERS), _FOLDERS[0])
NAMES = sorted(p.stem for p in TEMPLATES.glob("*.jinja") if "_training" not in p.stem)
EOS = "<eos>"
# These are tokens in the real vocabularies. laguna's closing tag is left as text on purpose.
TOKEN = re.compile(r"<[|\uff5c][^<>\s]+?>|<\w+\|>|</?s>|</?think>|<\w+_of_\w+>|\[/?INST\]")

FUNCTION = {
    "name": "weather",
    "description": "Looks outside.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "Where."}},
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "weather", "arguments": {"city": "Zürich"}}


def trace(*, as_text=False, ids=True):
    function = CALL | {"arguments": json.dumps(CALL["arguments"])} if as_text else CALL
    call = {"id": "abcdefghi"} if ids else {}
    result = {"tool_call_id": "abcdefghi"} if ids else {}
    return [
        {"role": "user", "content": "Is it wet?"},
        {
            "role": "assistant",
            "content": None if as_text else "",
            "tool_calls": [call | {"type": "function", "function": function}],
        },
        {"role": "tool", "name": "weather", "content": "Drizzle", **result},
        {"role": "assistant", "content": "Take a coat."},
        {"role": "user", "content": "Thanks"},
        {"role": "assistant", "content": "Welcome."},
    ]


def source(name):
    if not (path := TEMPLATES / f"{name}.jinja").is_file():
        pytest.skip("this TRL does not have the chat template")
    return path.read_text(encoding="utf-8")


@cache
def tokenizer(name):
    written = [token for token in TOKEN.findall(source(name)) if re.fullmatch(r"[^'\"{}+]+", token)]
    return tiny.tokenizer_with(*dict.fromkeys([EOS, *written]), chat_template=source(name))


def vision_processor(family, template):
    """A tiny processor with a real template, and its model."""
    processor, model = tiny.build(family)
    processor.chat_template = source(template)
    return processor, model
