"""Caption folders, annotation files and workbooks, and what containers leave unread."""

import datetime
import json
import warnings
import zipfile

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.containers import answers, outlines, picture, questions, scan, tar_bytes, write
from support.data import ids_in, processor

import vlmpack
from vlmpack.errors import DataError, SettingsError, VlmpackWarning
from vlmpack.sources import ReadOptions, open_source
from vlmpack.sources.containers import block_sizes, columnar

CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]


def dump(path, value):
    return write(path, json.dumps(value))


def shown(source, **settings):
    """Each sample as its images' widths and its answer."""
    return [
        turns
        if isinstance(turns, str)
        else (*(p for p in turns[0] if type(p) is int), turns[-1][1])
        for turns in outlines(source, **settings)
    ]


def noticed(source, **settings):
    samples = [sample for sample in scan(source, **settings) if not isinstance(sample, Exception)]
    return " ".join(sorted({str(notice) for sample in samples for notice in sample.notices}))


def streamed(source, **settings):
    return len(ids_in(vlmpack.stream(source, processor(), max_tokens=512, **settings)))


def assert_clean(source, count):
    with warnings.catch_warnings(action="error", category=VlmpackWarning):
        data = vlmpack.load(source, processor())
        assert len(data) == streamed(source) == count


def test_empty_files_are_named_cold_warm_and_in_a_stream(tmp_path):
    write(tmp_path / "a.csv", "question,answer\nWhere?,café\n")
    write(tmp_path / "b.csv", "question,answer\n")
    load = lambda path: vlmpack.load(path, processor())  # noqa: E731
    for run in (load, load, streamed):
        with pytest.warns(VlmpackWarning) as caught:
            run(tmp_path)
        said = " ".join(str(warning.message) for warning in caught)
        assert said.count("b.csv holds no records") == 1


@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        ("a.jsonl", json.dumps(CHAT), 1),
        ("a.jsonl", f"{json.dumps(CHAT)}\n{json.dumps([CHAT, CHAT])}\n", 3),
        ("a.json", json.dumps([CHAT, CHAT], indent=1), 2),
        ("a.json", json.dumps({"x": CHAT, "y": CHAT}), 2),
        ("a.jsonl", f"{json.dumps([{'from': 'web', 'messages': CHAT}] * 2)}\n" * 2, 4),
    ],
)
def test_a_bare_list_of_messages_is_one_record(tmp_path, name, text, count):
    expected = [[("user", "Q"), ("assistant", "A")]] * count
    assert outlines(write(tmp_path / name, text)) == expected


class TestSidecars:
    def test_each_image_gets_the_file_of_its_name(self, tmp_path):
        for name, width in (("a.v1.png", 8), ("a.v2.png", 9), ("b.png", 10), ("in/c.PNG", 11)):
            write(tmp_path / name, picture(width))
        write(tmp_path / "a.v1.txt", "one\r\n")
        write(tmp_path / "a.v2.txt", "two".encode("utf-16"))
        write(tmp_path / "b.png.txt", "three")
        dump(tmp_path / "in/c.json", {"question": "Q", "answer": "four"})
        write(tmp_path / "README.txt", "About.")
        assert shown(tmp_path) == [(8, "one"), (9, "two"), (10, "three"), (11, "four")]
        assert_clean(tmp_path, 4)

    def test_what_is_unread_is_named_and_changes_reach_the_key(self, tmp_path):
        write(tmp_path / "a.png", picture())
        keys = set()
        for name, text in (("a.txt", "A"), ("a.txt", "Longer"), ("b.png", ""), ("c.txt", "C")):
            write(tmp_path / name, text)
            keys.add(open_source(tmp_path)[0].key())
        write(tmp_path / "a.caption", "Another")
        dump(tmp_path / "settings.json", {"steps": 10})
        assert answers(tmp_path) == ["Longer"]
        assert len(keys) == 4
        assert all(name in noticed(tmp_path) for name in ("b.png", "c.txt", "a.caption"))

    def test_only_folders_tell_the_split(self, tmp_path):
        for stem in ("train/test_tube", "train/bus", "test/cat"):
            write(tmp_path / f"{stem}.png", picture())
            write(tmp_path / f"{stem}.txt", stem)
        assert answers(tmp_path) == ["train/bus", "train/test_tube"]
        assert answers(tmp_path, split="test") == ["test/cat"]

    def test_a_data_file_comes_first_and_a_glob_chooses_the_sidecars(self, tmp_path):
        write(tmp_path / "a.png", picture())
        write(tmp_path / "b.png", picture())
        write(tmp_path / "a.txt", "beside")
        write(tmp_path / "metadata.csv", "file_name,text\na.png,listed\n")
        assert answers(tmp_path) == ["listed"]
        assert "a.txt" in noticed(tmp_path) and "b.png" in noticed(tmp_path)
        assert answers(f"{tmp_path}/*.png") == ["beside"]

    def test_json_that_names_its_image_may_hold_several_records(self, tmp_path):
        write(tmp_path / "a.png", picture())
        dump(tmp_path / "a.json", [{"image": "a.png", **record} for record in questions(2)])
        assert shown(tmp_path) == [(8, "a0"), (8, "a1")]


class TestAnnotationFiles:
    def coco(self, folder, **more):
        images = [{"id": n, "file_name": f"{n:012}.jpg", "license": 1, "width": n} for n in (8, 9)]
        captions = [{"image_id": n, "id": i, "caption": f"c{i}"} for i, n in enumerate((9, 8, 9))]
        tables = {"info": {}, "licenses": [{"id": 1}], "images": images, "annotations": captions}
        return dump(folder / "annotations/captions_train2017.json", tables | more)

    @pytest.mark.parametrize("home", ["train2017", "images/train2017", "images", "annotations"])
    def test_coco_captions_find_their_images(self, tmp_path, home):
        path = self.coco(tmp_path)
        before = open_source(path)[0].key()
        for width in (8, 9):
            write(tmp_path / home / f"{width:012}.jpg", picture(width))
        assert shown(path) == [(9, "c0"), (8, "c1"), (9, "c2")]
        assert open_source(path)[0].key() != before or home == "annotations"
        if home == "train2017":
            assert_clean(tmp_path, 3)
            moved = (tmp_path / home).rename(tmp_path / "elsewhere")
            assert shown(path, image_root=moved)[0] == (9, "c0")

    def test_what_coco_leaves_over_is_named(self, tmp_path):
        captions = [{"image_id": n, "caption": "c"} for n in (8, 7)]
        path = self.coco(tmp_path, annotations=captions, narratives=[{"id": 1}])
        assert answers(path) == ["c", "missing image"]
        assert "000000000009.jpg" in noticed(path) and "narratives" in noticed(path)
        with pytest.raises(DataError, match="no captions"):
            scan(self.coco(tmp_path, annotations=[{"image_id": 8, "bbox": [1, 2, 3, 4]}]))

    def test_a_vqa_pair_is_joined_by_question(self, tmp_path):
        def annotate(answer):
            votes = [{"answer": text, "answer_id": 1} for text in ("x", answer, answer)]
            rows = [
                {"image_id": n, "question_id": n, "multiple_choice_answer": f"{answer}{n}"}
                | {"answers": votes, "answer_type": "other"}
                for n in (9, 8)
            ]
            return dump(tmp_path / "v2_mscoco_val2014_annotations.json", {"annotations": rows})

        rows = [{"image_id": n, "question": "Q", "question_id": n} for n in (8, 9)]
        tables = {"task_type": "Open-Ended", "questions": rows, "data_subtype": "val2014"}
        asked = dump(tmp_path / "v2_OpenEnded_mscoco_val2014_questions.json", tables)
        for width in (8, 9):
            write(tmp_path / f"val2014/COCO_val2014_{width:012}.jpg", picture(width))
        with pytest.raises(DataError, match="annotation file"):
            scan(asked)
        answered = annotate("a")
        for source in (asked, answered, [answered, asked], tmp_path):
            assert shown(source) == [(8, "a8"), (9, "a9")]
        assert answers(asked, answers="first") == ["x", "x"]
        assert_clean(tmp_path, 2)
        before = open_source(asked)[0].key()
        annotate("new")
        assert answers(asked) == ["new8", "new9"] and open_source(asked)[0].key() != before
        rows[0]["question_id"] = 5
        assert answers(dump(asked, tables)) == ["nothing to train on", "new9"]
        assert "question_id 8" in noticed(asked)

    def test_karpathy_splits_keep_val_and_test_out(self, tmp_path):
        images = [
            {"filepath": "val2014", "filename": f"{split}.jpg", "split": split, "sentids": [1]}
            | {"sentences": [{"raw": split, "tokens": ["x"], "imgid": 0, "sentid": 1}]}
            for split in ("test", "restval", "val", "train")
        ]
        path = dump(tmp_path / "dataset_coco.json", {"images": images, "dataset": "coco"})
        write(tmp_path / "val2014/val.jpg", picture())
        assert answers(path) == answers(path, split="train") == ["restval", "train"]
        assert "1 of 'test'" in noticed(path) and not noticed(path, split="train")
        assert shown(tmp_path, split="validation") == [(8, "val")]
        with pytest.raises(DataError, match="no split 'train'"):
            scan(dump(path, {"images": images[:1]}))


def test_keys_beside_a_list_of_records(tmp_path):
    path = dump(tmp_path / "a.json", {"info": {"year": 1}, "data": questions(2), "version": 1})
    assert answers(path) == ["a0", "a1"] and not noticed(path)
    dump(path, {"data": questions(1), "template": "Answer briefly."})
    assert answers(path) == ["a0"] and "'template'" in noticed(path)
    dump(path, {"test": questions(1), "train": questions(1, 1)})
    assert answers(path) == ["a1"] and "not 'test'" in noticed(path)
    assert answers(path, split="test") == ["a0"]
    dump(path, {"bus": questions(1), "train": questions(1, 1)})
    assert "unclear whether 'bus'" in noticed(path) and answers(path, split="all") == ["a0", "a1"]


def test_a_workbook_reads_as_typed(tmp_path):
    typed = {"007": (7, "000"), "1.50": (1.5, "0.00"), "25%": (0.25, "0%"), "12": (12, "General")}
    typed |= {"0.3": (0.1 + 0.2, "General"), "NA": ("NA", "@"), "TRUE": (True, "General")}
    book = openpyxl.Workbook()
    sheet = book.active
    for row in (["My quiz"], [], ["Image", "Question ", "Answer"]):
        sheet.append(row)
    for value, form in typed.values():
        sheet.append(["a.png", "Q", value])
        sheet.cell(sheet.max_row, 3).number_format = form
    book.create_sheet("blank")
    book.save(path := tmp_path / "a.xlsx")
    write(tmp_path / "a.png", picture())
    assert answers(path) == list(typed)
    assert_clean(path, len(typed))
    more = book.create_sheet("more")
    more.append(["question", "answer"])
    more.append(["When?", datetime.datetime(2020, 3, 4)])
    book.create_sheet("cover", 0).append(["Made by hand"])
    book.save(path)
    assert answers(path) == list(typed)
    assert "'more'" in noticed(path)
    assert answers(path, subset="more") == ["2020-03-04"]
    assert "dates" in noticed(path, subset="more")
    with pytest.raises(DataError, match="not a workbook"):
        scan(write(path, b"question,answer"))


@pytest.mark.parametrize("cells", ["A4:A5", "A4:A30"])
def test_a_cell_merged_across_rows_holds_for_each(tmp_path, cells):
    book = openpyxl.Workbook()
    for row in (["Quiz"], [], ["question", "answer"], ["Q", "A"], ["", "B"]):
        book.active.append(row)
    book.active.merge_cells("A1:B2")
    book.active.merge_cells(cells)
    book.save(path := tmp_path / "a.xlsx")
    assert [[turn.text for turn in s.turns] for s in scan(path)] == [["Q", "A"], ["Q", "B"]]


def test_columns_and_members_that_would_be_hidden_are_named(tmp_path):
    path = write(tmp_path / "a.csv", ",question,,answer,\n0,Q,,A,\n")
    assert answers(path) == ["A"] and not noticed(path)
    write(path, "question,,hint,hint,answer\nQ,lost,first,,A\n")
    assert "unnamed (column 2)" in noticed(path) and "hint (column 3)" in noticed(path)
    table = pa.table([["Q"], ["first"], ["last"]], names=["question", "answer", "answer"])
    pq.write_table(table, tmp_path / "a.parquet")
    assert answers(tmp_path / "a.parquet") == ["last"]
    assert "answer (column 2)" in noticed(tmp_path / "a.parquet")
    members = [("notes", b"N"), ("0.png", picture()), ("0.txt", b"C"), ("0.depth.npy", b"1")]
    said = noticed(write(tmp_path / "a.tar", tar_bytes(members)))
    assert "notes" in said and "depth.npy" in said


def test_a_stream_checks_the_pages_of_later_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(columnar, "_ANY_BLOCK_BYTES", 10_000)
    records = questions(256)
    records[-1]["answer"] = "a" * 100_000
    path = tmp_path / "a.parquet"
    pq.write_table(pa.Table.from_pylist(records), path, row_group_size=64, compression="zstd")
    with pytest.raises(DataError, match="row group 3, pages"):
        streamed(path, max_record_bytes=5_000)


def test_a_page_header_may_hold_fields_of_any_type():
    unknown = [b"\x13\x07", b"\x17" + bytes(8), b"\x19\x25\x02\x04", b"\x1b\x01\x85\x01k\x02"]
    unknown += [b"\x19\x1c\x15\x02\x00", b"\x1a\x21\x01\x02", b"\x1d" + bytes(16), b"\x1b\x00"]
    header = b"\x15\x00\x15\x14" + b"".join(unknown) + b"\x15\x06\x00"
    parser = block_sizes._Thrift(header + b"page")
    assert parser.numbers() == {(1,): 0, (2,): 10, (11,): 3}
    assert parser.position == len(header)


@pytest.mark.skipif(datasets.__version__ == "4.0.0", reason="it refuses pandas 3's strings")
def test_a_zipped_image_folder_is_read_through_datasets(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "photos.zip", "w") as archive:
        archive.writestr("metadata.csv", "file_name,text\na.png,red\nb.png,blue\n")
        archive.writestr("a.png", picture(8))
        archive.writestr("b.png", picture(9))
    how = {"data_files": str(path), "split": "train", "cache_dir": str(tmp_path / "hf")}
    assert streamed(datasets.load_dataset("imagefolder", streaming=True, **how)) == 2
    assert shown(datasets.load_dataset("imagefolder", **how)) == [(8, "red"), (9, "blue")]


def test_a_hub_name_takes_a_revision_and_a_token_that_is_never_shown(monkeypatch):
    def load_dataset(name, subset, *, split, revision, token):
        if (revision, token) != ("v2", "hf_secret"):
            raise ValueError(f"{token} is refused")
        return datasets.Dataset.from_list(questions(1))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert answers("org/name", revision="v2", token="hf_secret") == ["a0"]
    with pytest.raises(DataError) as caught:
        scan("org/name", revision="v1", token="hf_secret")
    options = ReadOptions(token="hf_secret")
    assert "hf_secret" not in f"{caught.value} {caught.value.__cause__} {options}"
    assert options.key() == ReadOptions().key() != ReadOptions(revision="v2").key()
    with pytest.raises(SettingsError, match="@revision"):
        scan("hf://datasets/org/name/a.parquet", revision="v2")
