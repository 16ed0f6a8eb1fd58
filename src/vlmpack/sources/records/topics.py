"""What a field's name suggests that it holds."""

import re
from functools import lru_cache

from vlmpack.sources.records.metadata import words_of


def any_word(words: str) -> str:
    return rf"(?:^|_)(?:{'|'.join(words.split())})s?(?:_|$)"


_ANSWERS_OFFERED = r"^answer_(choices|options|[a-e])$"
_TOPICS = {
    "side": any_word("rejected chosen dispreferred non_preferred"),
    "loss": any_word("loss mask masked learn supervised? ignore skip(?!_prompt_format)")
    + r"|^(is_|do_|should_)?train(ing|able|_on\w*)?$|(sample|example|turn|token)_weights?$",
    "stretch": any_word("start end stop begin from span window interval bound offset trim range"),
    "frames": any_word("time timestamp frame keyframe segment clip moment sec second fps stride"),
    "media id": r"^(image|img|photo|picture|coco|video|vid|clip|youtube|yt)_?"
    r"(id|ids|idx|index|name|key)$|^vid$",
    "picture": r"^((before|after|left|right|first|second|ref|reference|target|input)_)?"
    r"(image|img|photo|picture|screenshot)s?(_?([0-9]+|[ab]|after|before|left|right|url|path))?$",
    "held out": r"^(is_)?(test|val|validation|eval|hold_?out|held_?out)(_set)?$",
    "choices": r"^(\w+_)?(option|choice|candidate|distractor|ending)(s|_?[0-9]+|_[a-z]|s?_list)$"
    rf"|^alternatives$|^a[0-9]$|{_ANSWERS_OFFERED}",
    "right choice": r"^(correct|gold|label|right|answer)(_(answer|choice|option))?(_(idx|index))?$",
    "evidence": any_word(
        "context passage paragraph article premise hypothesis evidence background hint subtitle "
        "transcript"
    )
    + r"|^(retrieved_)?(documents|docs)$",
    # Beside an image, these are more often made from it, or say where it is from.
    "text": r"^(source|src|document|doc|table|schema|text|sentence[12]?|code|facts?|knowledge)$"
    r"|^(source|src|input)_(text|sentence|code)$",
    "order": r"^(task|goal|detail|format)$",
    # Added to the question, these would give the answer away, or are not meant for the model.
    "aside": any_word(
        "answer response output label target truth correct solution explanation rationale reason "
        "reasoning thought cot score reward gt gold note comment remark feedback critique "
        "description title original raw reference lecture caption analysis skill citation"
    ),
}
_PATTERNS = {topic: re.compile(pattern) for topic, pattern in _TOPICS.items()}


@lru_cache(maxsize=4096)
def topics_of(key: object) -> frozenset[str]:
    name = words_of(key)
    topics = frozenset(topic for topic, pattern in _PATTERNS.items() if pattern.search(name))
    return topics - {"aside"} if re.match(_ANSWERS_OFFERED, name) else topics
