"""Labels under the chat templates that TRL ships, against what their `_training` twins mark."""

import re

import pytest
from support import chats, tiny
from support.agents import EOS, TEMPLATES, TOKEN, source
from transformers.utils.chat_template_utils import render_jinja_template

from vlmpack.models import EncodeOptions, family_for

TWINS = sorted(path.stem.removesuffix("_training") for path in TEMPLATES.glob("*_training.jinja"))
SAMPLE = chats.chat(
    *chats.ask("Left?", answer="Red.").turns, *chats.ask("Up?", answer="Blue.").turns
)
_ROLE = r"^(<\uff5cAssistant\uff5c>|<\|start\|>assistant)"
_THOUGHT = r"(<think>\s*)?</think>"


def rendered(template, **how):
    for parts in (False, True):
        chat = [
            {"role": t.role, "content": [{"type": "text", "text": t.text}] if parts else t.text}
            for t in SAMPLE.turns
        ]
        try:
            (text,), spans = render_jinja_template(
                [chat], chat_template=template, bos_token="<s>", eos_token=EOS, **how
            )
        except Exception:
            continue
        if "Red." in text:
            return text, spans
    pytest.skip("this template cannot render a plain chat")


def marked_by_twin(name):
    text, (spans,) = rendered(source(f"{name}_training"), return_assistant_tokens_mask=True)
    marked = "".join(c if any(a <= at < b for a, b in spans) else "\0" for at, c in enumerate(text))
    return [piece for piece in marked.split("\0") if piece]


def trained_by_vlmpack(name):
    texts = [rendered(source(each))[0] for each in (name, f"{name}_training")]
    tokens = dict.fromkeys([EOS, *TOKEN.findall(" ".join(texts))])
    tokenizer = tiny.tokenizer_with(*tokens, chat_template=source(name))
    family = family_for(tokenizer, EncodeOptions())
    return chats.trained_texts(family, chats.encode(family, SAMPLE))


def without_intended_differences(answer):
    """`docs/reference/models.md` lists them."""
    answer = re.sub(_ROLE, "", answer)  # the generation prompt, which older twins mark too
    answer = re.sub(rf"^\s*{_THOUGHT}", "", answer)  # an empty thought, which the prompt decides
    answer = re.sub(rf"(?<=>)\s*{EOS}$", "", answer)  # a second stop token, after the first
    return answer.strip()  # the line break after the stop token, which is never generated


@pytest.mark.parametrize("name", TWINS)
def test_answers_and_their_stops_are_those_that_the_twin_marks(name):
    ours, theirs = trained_by_vlmpack(name), marked_by_twin(name)
    if name.startswith("olmo3_instruct"):  # whose twin changes the last turn's stop token
        ours[-1] = ours[-1].replace(EOS, "<|im_end|>")
    assert [*map(without_intended_differences, ours)] == [
        *map(without_intended_differences, theirs)
    ]
    assert all(re.search(r"(Red|Blue)\.\s*<[^>]+>", answer) for answer in ours)
