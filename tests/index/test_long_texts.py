"""Texts and conversations that are too long for a row."""

import pytest
from support.data import processor

import vlmpack
from vlmpack.models.encoding.control_tokens import GuardedTokenizer

pytestmark = pytest.mark.filterwarnings("ignore::vlmpack.VlmpackWarning")
ANSWERS = [" ".join([word] * 30) for word in ("red", "green", "blue", "bar", "chart")]


def chat(*answers):
    return {"texts": [{"user": "Well?", "assistant": answer} for answer in answers]}


def trained(data):
    labels = [data.sample(i)["labels"][0] for i in data.ids]
    decode = data.family.tokenizer.decode
    return [decode(each[each != -100], skip_special_tokens=True).split() for each in labels]


@pytest.fixture
def tokenised(monkeypatch):
    """The characters in each call of the tokenizer."""
    lengths, tokenize = [], GuardedTokenizer.tokenize

    def counting(self, texts, **options):
        lengths.append(sum(map(len, texts)))
        return tokenize(self, texts, **options)

    monkeypatch.setattr(GuardedTokenizer, "tokenize", counting)
    return lengths


@pytest.mark.parametrize("overlong", ["cut", "divide"])
def test_shortening_trains_only_the_last_answer_if_asked(overlong):
    data = vlmpack.load(
        [chat(*ANSWERS)], processor(), train_on="last", overlong=overlong, max_tokens=120
    )
    assert trained(data) == [ANSWERS[-1].split()]
    assert "kept the last 4 of 10 turns" in data.shortened[0].reason
    assert not data.skipped


def test_too_long_a_text_is_refused_untokenised_until_the_limit_is_raised(tokenised):
    source = [chat("red"), chat("é" * (1 << 20) + "!"), chat("blue")]
    data = vlmpack.load(source, processor())
    stream = vlmpack.stream(source, processor(), max_tokens=100)
    list(stream)
    for skipped in (data.skipped, stream.skipped):
        assert [(entry.id, entry.cause) for entry in skipped] == [(1, "text too long")]
    assert max(tokenised) < 10_000
    source = [chat("red"), chat("red " * 100)]
    assert vlmpack.load(source, processor(), max_text_bytes=300).ids == [0]
    assert vlmpack.load(source, processor(), max_text_bytes=500).ids == [0, 1]


def test_the_names_that_fill_placeholders_count_as_text():
    source = [chat("<ref-object>") | {"objects": {"ref": ["red " * n]}} for n in (1, 100)]
    assert vlmpack.load(source, processor(), max_text_bytes=300).ids == [0]


def test_long_texts_are_not_tokenised_together(tokenised):
    assert len(vlmpack.load([chat("red " * 40_000)] * 3, processor())) == 3
    assert 160_000 < max(tokenised) < 170_000


@pytest.mark.parametrize(("overlong", "kept"), [("cut", 1), ("divide", 40)])
def test_a_conversation_over_the_text_limit_is_still_parted(tokenised, overlong, kept):
    answers = ANSWERS * 8
    data = vlmpack.load(
        [chat(*answers)], processor(), overlong=overlong, max_tokens=120, max_text_bytes=2000
    )
    assert [word for piece in trained(data) for word in piece] == " ".join(answers[:kept]).split()
    assert max(tokenised) < 2000
