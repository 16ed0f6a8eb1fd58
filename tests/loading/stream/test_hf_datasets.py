"""A streaming `datasets` set gives the samples that the same set gives when it is whole."""

from dataclasses import replace
from datetime import date

import datasets
import pytest
from support.data import WORDS, processor

import vlmpack

pytestmark = pytest.mark.filterwarnings("ignore::vlmpack.VlmpackWarning")
QUESTIONS = datasets.Dataset.from_dict({"question": [f"Is it {n}?" for n in range(8)]})


def stream(source, **settings):
    return vlmpack.stream(source, processor(), 128, strategy="pad", num_workers=0, **settings)


def tokens(batches):
    return sorted(batch["input_ids"].tolist() for batch in batches)


def answered(answers, feature):
    return QUESTIONS.add_column("answer", answers).cast_column("answer", feature)


def labelled():
    return answered(list(range(8)), datasets.ClassLabel(names=WORDS))


@pytest.mark.parametrize(
    "make",
    [
        labelled,
        lambda: answered([0.1] * 8, datasets.Value("float32")),
        lambda: answered([date(2020, 1, 2)] * 8, datasets.Value("date32")),
    ],
)
def test_typed_answers_are_read_as_in_a_whole_set(make):
    whole = make()
    assert tokens(stream(whole.to_iterable_dataset(2))) == tokens(stream(whole))


def test_a_layout_function_gets_the_sets_own_values():
    def layout(record):
        return record | {"answer": WORDS[record["answer"]]}

    whole = labelled()
    assert tokens(stream(whole.to_iterable_dataset(2), layout=layout)) == tokens(stream(whole))


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.add_column("answer", WORDS[:8]),
        lambda data: data.map(lambda r: {"answer": "red"}).filter(lambda r, n: n < 3, True),
    ],
)
def test_steps_that_number_the_records_count_through_all_shards(change):
    data = change(QUESTIONS.to_iterable_dataset(4))
    assert tokens(stream(data)) == tokens(stream(list(data)))


def test_the_mmdp_dataset_counts_through_all_shards_too():
    data = datasets.Dataset.from_dict({"input_ids": [[1, 2]] * 4, "labels": [[1, 2]] * 4})
    first = data.to_iterable_dataset(2).filter(lambda r, n: n < 1, with_indices=True)
    assert [row["sample_ids"] for row in vlmpack.ConstantLengthDataset(first)] == [[0]]


def test_an_epoch_that_the_first_release_began_ends_as_it_was_read_then():
    batches = stream(labelled().to_iterable_dataset(2).add_column("id", list(range(8))))
    batches._epoch_start = replace(batches._epoch_start, revision=0)
    then, states = zip(*((b.sample_ids, batches.state_dict()) for b in batches), strict=True)
    assert [[1 << 32]] in then
    del states[0]["revision"]
    with pytest.warns(vlmpack.VlmpackWarning, match="class labels as numbers"):
        batches.load_state_dict(states[0])
    assert tuple(batch.sample_ids for batch in batches) == then[1:]


@pytest.mark.parametrize(
    "shuffled",
    [
        lambda data, seed: data.shuffle(seed),
        lambda data, seed: data.shuffle(seed).to_iterable_dataset(2),
        lambda data, seed: data.to_iterable_dataset(4).shuffle(seed),
        lambda data, seed: data.to_iterable_dataset(4).shuffle(seed).take(6),
        lambda data, seed: data.to_iterable_dataset().skip(seed),
    ],
)
def test_a_state_is_refused_by_another_shuffle_though_the_texts_are_alike(shuffled):
    data = datasets.Dataset.from_dict({"question": ["What?"] * 8, "answer": ["red"] * 8})
    first = stream(source := shuffled(data, 1))
    state = [first.state_dict() for _ in first][1]
    list(source)
    for same in (source, shuffled(data, 1)):
        stream(same).load_state_dict(state)
    with pytest.raises(vlmpack.ResumeError, match="not shuffled or selected"):
        stream(shuffled(data, 2)).load_state_dict(state)
    del state["order"]
    stream(source).load_state_dict(state)
