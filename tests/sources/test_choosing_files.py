"""Which files, keys and sheets of a source are read, and which make it ask."""

import json

import openpyxl
import pytest
from support.containers import answers, container_bytes, picture, scan, tar_bytes, write

from vlmpack.errors import DataError
from vlmpack.questions import Question
from vlmpack.sources.splits import standard_split


def record(answer):
    return {"question": "Q", "answer": answer}


def folder_of(tmp_path, names):
    for name in names.split():
        write(tmp_path / name, container_bytes(name.rpartition(".")[2], [record(name)]))
    return tmp_path


def asked(source, **options):
    notices = (notice for sample in scan(source, **options) for notice in sample.notices)
    return [*{str(notice) for notice in notices if isinstance(notice, Question)}]


@pytest.mark.parametrize("ending", ["", "/**/*.*"])
@pytest.mark.parametrize(
    ("names", "read"),
    [
        ("train.jsonl test.jsonl val.jsonl", "train.jsonl"),
        ("train.parquet test.jsonl", "train.parquet"),
        ("a_train2017.jsonl a_val2017.jsonl", "a_train2017.jsonl"),
        ("data.jsonl test.jsonl", "data.jsonl"),
        ("chartTrain.jsonl chartTest.jsonl", "chartTrain.jsonl"),
        ("newTestament.jsonl oldValley.jsonl", "newTestament.jsonl oldValley.jsonl"),
        ("xray.jsonl xray_test.jsonl", "xray.jsonl"),
        ("train/blood_test.jsonl test/a.jsonl", "train/blood_test.jsonl"),
        (
            "blood_test/train.jsonl xray/train.jsonl xray/dev.jsonl",
            "blood_test/train.jsonl xray/train.jsonl",
        ),
        ("contest.jsonl testimony.jsonl", "contest.jsonl testimony.jsonl"),
    ],
)
def test_names_that_tell_the_split_are_followed(tmp_path, ending, names, read):
    source = f"{folder_of(tmp_path / 'test', names)}{ending}"
    assert answers(source) == answers(source, split="train") == read.split()
    assert not asked(source)


@pytest.mark.parametrize("ending", ["", "/*.jsonl"])
@pytest.mark.parametrize(
    ("first", "other"),
    [
        *(("train", other) for other in ("testmini", "valset", "hold-out", "extra")),
        ("data", "holdout"),
        ("xray", "blood_test"),
    ],
)
def test_a_file_that_may_or_may_not_be_for_training_is_asked_about(tmp_path, ending, first, other):
    names = [f"{first}.jsonl", f"{other}.jsonl"]
    source = f"{folder_of(tmp_path, ' '.join(names))}{ending}"
    (question,) = asked(source)
    assert other in question and "split='train'" in question and "split='all'" in question
    assert answers(source, split="train") == names[:1]
    assert answers(source, split=other) == names[1:]
    assert answers(source, split="all") == sorted(names)
    assert not asked(source, split="train") + asked(source, split="all")


def test_a_list_is_read_whole_unless_a_split_is_named(tmp_path):
    paths = sorted(folder_of(tmp_path, "test.jsonl train.jsonl").iterdir())
    assert answers(paths) == ["test.jsonl", "train.jsonl"]
    assert answers(paths, split="train") == ["train.jsonl"]
    with pytest.raises(DataError, match="no split 'validation'"):
        scan(paths, split="validation")


@pytest.mark.parametrize("names", ["a.parquet b.jsonl", "a.csv a.jsonl", "metadata.csv b.jsonl"])
def test_a_folder_of_several_formats_is_asked_about_and_a_glob_reads_all(tmp_path, names):
    (question,) = asked(folder_of(tmp_path, names))
    assert all(name in question for name in names.split())
    assert answers(f"{tmp_path}/*") == sorted(names.split())


def test_settings_and_tables_beside_the_data_are_passed_over(tmp_path):
    write(
        folder_of(tmp_path / "a", "train.parquet") / "config.json", '{"labels": {"cat": 0}, "n": 1}'
    )
    write(folder_of(tmp_path / "b", "0.tar 0.parquet") / "0_stats.json", '{"count": 1}')
    assert answers(tmp_path / "a") + answers(tmp_path / "b") == ["train.parquet", "0.tar"]
    assert not asked(tmp_path / "a") + asked(tmp_path / "b")


def test_captions_that_lost_their_images_are_asked_about(tmp_path):
    for name in ("a.png", "b.png"):
        write(tmp_path / name, picture())
    for name in ("a.txt", "b.txt", "classes.txt"):
        write(tmp_path / name, "C")
    assert not asked(tmp_path)
    write(tmp_path / "c.txt", "C")
    assert "ignore_fields=['unpaired']" in asked(tmp_path)[0]


def test_keys_and_sheets_tell_the_split_as_files_do(tmp_path):
    book = openpyxl.Workbook()
    for name in ("train", "holdout"):
        sheet = book.create_sheet(name)
        sheet.append(list(record(name)))
        sheet.append(list(record(name).values()))
    book.save(tmp_path / "a.xlsx")
    write(tmp_path / "a.json", json.dumps({name: [record(name)] for name in ("train", "holdout")}))
    for path in tmp_path.iterdir():
        assert "holdout" in asked(path)[0]
        assert answers(path, split="train") == ["train"] and not asked(path, split="train")
    assert "subset='train'" in asked(tmp_path / "a.xlsx", split="all")[0]


def test_usual_names_of_splits():
    names = ["Train2014", "testmini", "valset", "hold_out", "minival", "Extra"]
    usual = ["train", "test", "validation", "test", "validation", "extra"]
    assert list(map(standard_split, names)) == usual


@pytest.mark.parametrize("key", ["questions", "images", "conversations"])
def test_the_one_list_of_records_is_found_under_the_name_of_a_field(tmp_path, key):
    turns = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
    document = {"description": "Mine", key: [{"conversations": turns}] * 2}
    assert answers(write(tmp_path / "a.json", json.dumps(document))) == ["A", "A"]
    assert answers(write(tmp_path / "b.json", json.dumps({"conversations": turns}))) == ["A"]


PROSE = 'Tea, they say, is old.\r\nIt is "cha", or so.\r\n\r\nIt costs 1,000 yen, at times.\r\n'


def test_plain_text_is_a_document_and_a_table_named_txt_is_not(tmp_path):
    path, lines = write(tmp_path / "a.txt", PROSE), PROSE.splitlines()
    assert [sample.is_document for sample in scan(path)] == [True]
    assert answers(path) == ["\n".join(lines)]
    as_in_a_catalogue = {"layout": "document", "columns": {"caption": "text"}}
    assert answers(path, **as_in_a_catalogue) == list(filter(None, lines))
    assert answers(write(path, "question, answer\nQ, A\n")) == ["A"]
    assert "'q', 'a'" in str(scan(write(path, "q\ta\nQ\tA\n"))[0])


def test_a_tar_member_in_a_legacy_encoding_is_asked_about(tmp_path):
    path = write(tmp_path / "a.tar", tar_bytes([("0.png", picture()), ("0.txt", b"k\xf9\xf2")]))
    assert "encoding=" in str(scan(path)[0])
    assert answers(path, encoding="cp1250") == ["kůň"]


def test_a_table_may_have_one_column_of_text(tmp_path):
    assert answers(write(tmp_path / "a.csv", 'text\n"Tea, they say"\nis old\n')) == [
        "Tea, they say",
        "is old",
    ]
