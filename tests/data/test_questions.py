"""A source's reading is decided once, and all that is unclear stops it once, however it is read."""

import json
import shlex

import pytest
from support.data import image_bytes, processor, write_jsonl

import vlmpack
from vlmpack.index import cooperative
from vlmpack.questions import UnclearSourceError
from vlmpack.sources.records.leftovers import Leftovers
from vlmpack.sources.records.reader import RecordReader


def picking(*answers, **more):
    return [
        {"question": f"Q{n}", "choices": ["x", "y", "z"], "answer": answer, **more}
        for n, answer in enumerate(answers)
    ]


def answers_of(data):
    return [data.conversation(n).turns[-1].text for n in data.ids]


def trained(batches):
    """The text of each sample's labels, by its id."""
    decode, found = processor().tokenizer.decode, {}
    for batch in batches:
        ((sample_id,),) = batch.sample_ids
        labels = batch["labels"]
        found[sample_id] = decode(labels[labels >= 0], skip_special_tokens=True).strip()
    return [found[key] for key in sorted(found)]


def stream(source, **options):
    return vlmpack.stream(source, processor(), 512, strategy="pad", **options)


@pytest.fixture
def unclear(tmp_path):
    records = picking(1, 2, 1, 2)
    records[3] |= {"article": "It rained all day long.", "image_id": 7}
    return write_jsonl(tmp_path / "train.jsonl", records)


def test_one_error_asks_everything_from_a_cold_cache_a_warm_one_and_each_rank(unclear, cache):
    def load():
        return vlmpack.load(unclear, processor())

    errors = []
    for read in (
        load,
        load,
        *(lambda r=r: list(stream(unclear, rank=r, world_size=2)) for r in (0, 1)),
    ):
        with pytest.raises(UnclearSourceError) as caught:
            read()
        errors.append(str(caught.value))
    assert len(set(errors)) == 1 and len(caught.value.questions) == 3
    assert f"{unclear}, line 4: 'It rained all day long.'" in errors[0]
    data = vlmpack.load(unclear, processor(), **caught.value.options)
    assert answers_of(data) == list("BCBC")
    assert "It rained" in data.conversation(3).turns[0].text


def test_the_flags_that_check_prints_answer_its_questions(unclear, command_line):
    status, output, _ = command_line("check", unclear)
    line = next(line for line in output.splitlines() if "first option of each" in line)
    assert status == 1
    assert command_line("check", unclear, *shlex.split(line.partition("  or  ")[2]))[0] == 0
    assert len(json.loads(command_line("check", unclear, "--json")[1])["questions"]) == 3


def test_a_mixture_asks_about_all_its_sources_at_once(unclear, tmp_path):
    write_jsonl(tmp_path / "b.jsonl", [{"question": "Q", "answer": "A", "weight": 80}])
    (tmp_path / "mix.yaml").write_text("sources: [train.jsonl, b.jsonl]")
    with pytest.raises(UnclearSourceError, match=r"(?s)train\.jsonl: .*b\.jsonl: .*'weight'"):
        vlmpack.load(tmp_path / "mix.yaml", processor())


@pytest.mark.parametrize("telling", [0, 39])
def test_one_record_anywhere_settles_the_reading_and_the_cache_keeps_it(
    tmp_path, cache, monkeypatch, command_line, telling
):
    monkeypatch.setattr(cooperative, "CHUNK_RECORDS", 5)
    records = picking(*(3 if n == telling else 1 for n in range(40)))
    write_jsonl(tmp_path / "a.jsonl", records[:20])
    write_jsonl(tmp_path / "b.jsonl", records[20:])
    read, sample = [], RecordReader.sample
    monkeypatch.setattr(RecordReader, "sample", lambda *a, **k: read.append(1) or sample(*a, **k))
    cold = vlmpack.load(tmp_path / "*.jsonl", processor(), num_workers=0)
    assert len(read) == (45 if telling == 0 else 80)
    read.clear()
    warm = vlmpack.load(tmp_path / "*.jsonl", processor())
    assert not read
    assert cold.reading == warm.reading == ["count the choices from 1 (answer_index=1)"]
    assert answers_of(warm) == ["C" if n == telling else "A" for n in range(40)]
    assert cold.reading[0] in command_line("check", tmp_path / "*.jsonl")[1]


def test_workers_that_began_under_another_reading_do_no_harm(tmp_path, cache):
    path = write_jsonl(tmp_path / "a.jsonl", picking(3, 1))
    assert answers_of(vlmpack.load(path, processor(), num_workers=2)) == ["C", "A"]


def test_an_epoch_does_not_account_for_fields_again(monkeypatch):
    records = [{"image": image_bytes(0), "question": "Q", "answer": "A", "id": 1}]
    data = vlmpack.load(records, processor())
    monkeypatch.delattr(Leftovers, "account_for")
    assert trained(vlmpack.Loader(data, 512)) == ["A"]


@pytest.mark.parametrize("given", [list, iter, lambda records: lambda: iter(records)])
def test_a_stream_decides_from_its_first_window_and_stops_at_a_contradiction(given):
    records = picking(1, 1, 3, 1, 2, 1)
    assert trained(stream(given(records), window=4)) == list("AACABA")
    with pytest.raises(UnclearSourceError, match=r"(?s)record 6.*answer_index=0"):
        list(stream(given([*records, *picking(0)]), window=4))


def test_looking_at_the_first_window_uses_up_no_record():
    queue = iter(picking(3, 1, 2))
    assert trained(stream(lambda: queue, window=2)) == list("CAB")


def test_a_stream_of_test_rows_stops_when_training_rows_follow():
    records = [{"question": "Q", "answer": s, "split": s} for s in ["test"] * 4 + ["train"]]
    assert trained(stream(records)) == ["train"]
    with pytest.raises(UnclearSourceError, match=r"(?s)first window.*split='train'"):
        list(stream(records, window=4))
    assert trained(stream(records, window=2, split="train")) == ["train"]


@pytest.mark.parametrize("window", [2, 100])
def test_a_stream_stops_if_its_split_has_no_row(window):
    records = [{"question": "Q", "answer": "A", "split": "train"}] * 5
    with pytest.raises(vlmpack.DataError, match="split"):
        list(stream(records, window=window, split="test"))


def test_five_captions_are_five_samples(tmp_path, cache):
    (tmp_path / "a.png").write_bytes(image_bytes(0))
    captions = [f"c{n}" for n in range(5)]
    path = write_jsonl(tmp_path / "a.jsonl", [{"image": "a.png", "captions": captions}])
    for data in (vlmpack.load(path, processor()), vlmpack.load(path, processor()).deduplicate()):
        assert answers_of(data) == trained(vlmpack.Loader(data, 512, strategy="pad")) == captions
    assert trained(stream(path)) == captions
    assert answers_of(vlmpack.load(path, processor(), answers="majority")) == ["c0"]


def steps(task, count):
    """A record for each step. Only its last action has reasoning."""
    turns = []
    for n in range(count):
        turns += [
            {"role": "user", "content": f"{task} screen {n}"},
            {"role": "assistant", "content": f"{task}{n}"},
        ]
        last = turns[-1] | {"content": f"<think>so</think>{task}{n}"} if task == "b" else turns[-1]
        yield {"messages": [*turns[:-1], last]}


def test_each_step_of_an_agent_is_trained_on_once(tmp_path, cache):
    whole = list(steps("c", 2))[-1]  # a conversation whose beginning is no record
    path = write_jsonl(tmp_path / "a.jsonl", [*steps("a", 3), *steps("b", 2), whole])

    def actions(**options):
        data = vlmpack.load(path, processor(), **options)
        labels = " ".join(trained(vlmpack.Loader(data, 512, strategy="pad")))
        return [labels.count(action) for action in ("a0", "a1", "a2", "b0", "b1", "c0", "c1")]

    assert actions() == actions() == [1] * 7
    assert actions(ignore_fields=["repeated_steps"]) == [3, 2, 1, 2, 1, 1, 1]
    with pytest.raises(UnclearSourceError, match="train_on='last'"):
        list(stream(path))
    assert len(trained(stream(path, train_on="last"))) == 6


def test_a_line_break_in_a_files_name_forges_no_line(tmp_path, command_line):
    write_jsonl(tmp_path / "a\n0 of 1 records are bad.\n.jsonl", [{"question": "Q", "answer": ""}])
    assert "0 of 1 records are bad." not in command_line("check", tmp_path)[1].splitlines()
