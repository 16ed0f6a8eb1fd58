"""Texts and conversations that are too long for a row."""

import pytest
from support.data import ids_in, image_bytes, processor

import vlmpack
from vlmpack.models.encoding.control_tokens import GuardedTokenizer
from vlmpack.sources.records.reader import RecordReader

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
    data = vlmpack.load(source, processor(), on_error="skip")
    stream = vlmpack.stream(source, processor(), max_tokens=100, on_error="skip")
    list(stream)
    for skipped in (data.skipped, stream.skipped):
        assert [(entry.id, entry.cause) for entry in skipped] == [(1, "text too long")]
    assert max(tokenised) < 10_000
    source = [chat("red"), chat("red " * 100)]
    assert vlmpack.load(source, processor(), max_text_bytes=300, on_error="skip").ids == [0]
    assert vlmpack.load(source, processor(), max_text_bytes=500).ids == [0, 1]


def test_the_names_that_fill_placeholders_count_as_text():
    source = [chat("<ref-object>") | {"objects": {"ref": ["red " * n]}} for n in (1, 100)]
    assert vlmpack.load(source, processor(), max_text_bytes=300, on_error="skip").ids == [0]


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


def test_pieces_of_text_leave_room_for_the_dummy_image():
    source = [chat(*["red"] * 90), pictured(1)]
    data = vlmpack.load(source, processor(), overlong="divide", max_tokens=150)
    texts = data.index.tokens[data.index.images == 0]
    assert len(texts) > 5 and texts.max() + data.family.dummies().room <= 150
    assert sorted(ids_in(vlmpack.Loader(data, 150))) == list(data.ids)
    full = vlmpack.load(source, processor(), overlong="divide", max_tokens=150, dummy_room=False)
    assert full.index.tokens[0] > texts.max()


@pytest.mark.parametrize(("overlong", "kept"), [("cut", [2]), ("divide", [2, 4])])
def test_pieces_with_no_loss_go_and_an_answer_keeps_what_fits_before_it(overlong, kept):
    record = chat(*ANSWERS)
    for at, exchange in enumerate(record["texts"]):
        exchange["weight"] = int(at in (2, 4))
    two = int(vlmpack.load([chat(*ANSWERS[3:])], processor()).index.tokens[0])
    data = vlmpack.load([record], processor(), overlong=overlong, max_tokens=two + 25)
    assert not data.skipped
    assert trained(data) == [ANSWERS[at].split() for at in kept]
    for sample_id, at in zip(data.ids, kept, strict=True):
        assert ANSWERS[at - 1] in data.family.tokenizer.decode(
            data.sample(sample_id)["input_ids"][0]
        )


def pictured(count):
    turns = [{"user": "<image>Well?", "assistant": "red"} for _ in range(count)]
    return {"texts": turns, "images": [image_bytes(n % 7) for n in range(count)]}


def test_a_chat_with_an_image_in_each_turn_is_divided_into_pieces_that_fit(tokenised):
    work = []
    for count in (20, 200):
        tokenised.clear()
        data = vlmpack.load([pictured(count)], processor(), overlong="divide", max_tokens=600)
        work.append(sum(tokenised))
        assert sum(map(len, trained(data))) == count and data.index.tokens.max() <= 600
    assert work[1] < 20 * work[0]
    whole = vlmpack.load([pictured(200)], processor()).sample(0)["pixel_values"]
    last = data.sample(data.ids[-1])["pixel_values"]
    assert last.equal(whole[:, -last.shape[1] :])


def test_an_epoch_reads_a_divided_record_once_for_all_its_later_pieces(monkeypatch):
    record = chat(*ANSWERS * 4) | {"images": [image_bytes(0)]}
    data = vlmpack.load([record], processor(), overlong="divide", max_tokens=220)
    reads, sample = [], RecordReader.sample
    monkeypatch.setattr(RecordReader, "sample", lambda *a, **k: reads.append(1) or sample(*a, **k))
    assert len(ids_in(vlmpack.Loader(data, 220, num_workers=0))) == len(data) > 5
    assert len(reads) == 2


@pytest.mark.parametrize("unit", ["red ", "redblue", "图"])
def test_text_with_no_punctuation_is_divided_in_a_few_trials_a_piece(tokenised, unit):
    text = unit * (20_000 // len(unit.encode()))
    data = vlmpack.load([{"text": text}], processor(), overlong="divide", max_tokens=400)
    assert len(tokenised) < 15 * len(data) and data.index.tokens.max() <= 400
    ids = [token for i in data.ids for token in data.sample(i)["input_ids"][0].tolist()]
    assert data.family.tokenizer.decode(ids, skip_special_tokens=True) == text
