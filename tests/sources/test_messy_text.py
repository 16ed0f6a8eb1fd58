import bz2
import gzip
import json
import lzma

import pytest
from support.containers import (
    answers,
    container_bytes,
    outlines,
    picture,
    questions,
    scan,
    tar_bytes,
    write,
)

from vlmpack.errors import DataError, VlmpackWarning
from vlmpack.questions import UnclearRecordError

RECORDS = [{"question": "Où?", "answer": "café “x”"}, {"question": "Q", "answer": "b"}]
ANSWERS = [record["answer"] for record in RECORDS]
ONE, TWO = (json.dumps(record) for record in questions(2))

SAVED_AS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-32 with no mark": lambda text: text.encode("utf-32-le"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "no last line break": lambda text: text.rstrip().encode(),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}
text_kinds = pytest.mark.parametrize("kind", ["json", "jsonl", "csv", "tsv"])


def clean(kind, records=RECORDS):
    return container_bytes(kind, records).decode().replace("\r\n", "\n")


@text_kinds
@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, kind, way):
    assert answers(write(tmp_path / f"a.{kind}", SAVED_AS[way](clean(kind)))) == ANSWERS


@text_kinds
@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp1252", "café"), ("cp1254", "Sarı"), ("gb18030", "这是什么")],  # noqa: RUF001
)
def test_text_that_is_not_unicode_asks_for_its_encoding(tmp_path, kind, encoding, word):
    text = clean(kind, [{"question": "Q", "answer": word}])
    path = write(tmp_path / f"a.{kind}", text.encode(encoding))
    (found,) = scan(path)
    assert isinstance(found, UnclearRecordError) and "encoding=" in str(found)
    assert answers(path, encoding=encoding) == [word]


def test_a_stray_byte_spoils_only_its_record_once_the_encoding_is_given(tmp_path):
    path = write(tmp_path / "a.jsonl", clean("jsonl").encode().replace(b'"b"', b'"\xe9"'))
    assert answers(path, encoding="utf-8") == [ANSWERS[0], "wrong encoding"]


@text_kinds
def test_the_first_accent_may_come_after_a_megabyte(tmp_path, kind):
    records = [{"question": "Q" * 60_000, "answer": "a"}] * 20 + RECORDS
    path = write(tmp_path / f"a.{kind}", clean(kind, records))
    assert answers(path)[20:] == ANSWERS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_short_caption_in_a_tar_is_not_misjudged(tmp_path, encoding):
    captions = ["é", "Où?", "5 €", "£5", "ß", "œ", "x² ± 3°"]
    members = [(f"{i}.txt", caption.encode(encoding)) for i, caption in enumerate(captions)]
    members += [(f"{i}.png", picture()) for i in range(len(captions))]
    assert answers(write(tmp_path / "a.tar", tar_bytes(sorted(members)))) == captions


def test_utf_16_that_cannot_be_recognised_is_refused(tmp_path):
    members = [("1.png", picture()), ("1.txt", "“a cat”".encode("utf-16-le"))]
    path = write(tmp_path / "a.tar", tar_bytes(members))
    assert answers(path) == ["wrong encoding"]
    assert answers(path, encoding="utf-16-le") == ["“a cat”"]


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_joined_compressed_streams_are_read_whole_or_refused(tmp_path, compress):
    first, second = (compress(f"{line}\n".encode()) for line in (ONE, TWO))
    assert answers(write(tmp_path / "a.jsonl", first + second)) == ["a0", "a1"]
    for damaged in (b"x" + second[1:], second[:20] + bytes(9) + second[29:], second[:-9]):
        with pytest.raises(DataError, match="damaged or cut short"):
            scan(write(tmp_path / "b.jsonl", first + damaged))


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress])
def test_zeros_after_compressed_data_are_padding(tmp_path, compress):
    assert answers(write(tmp_path / "a.jsonl", compress(ONE.encode()) + bytes(10240))) == ["a0"]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    "text",
    [
        f"[{ONE},{TWO}]",
        f"[\n{ONE},\n{TWO},\n]\n",
        f"[[{ONE}], [], [[{TWO}]]]",
        f"{ONE}\n{TWO}\n",
        f"{ONE},\n{TWO}\n",
        f"[{ONE}]\n{TWO}\n",
        f"{ONE}\n[{TWO}]\n",
        f"{ONE}\n\ufeff{TWO}\n",
        "\n".join(json.dumps(record, indent=2) for record in questions(2)),
    ],
)
def test_the_form_of_a_json_file_is_told_from_its_content(tmp_path, name, text):
    assert answers(write(tmp_path / name, text)) == ["a0", "a1"]


@pytest.mark.parametrize(
    "text",
    [
        f'{{"7": {ONE}, "x": {TWO}}}',
        f'{{\n"7": {ONE},\n"x": {TWO}\n}}',
        f'{{"data": [{ONE}, {TWO}]}}',
    ],
)
def test_a_json_object_may_hold_the_records(tmp_path, text):
    assert answers(write(tmp_path / "a.json", text)) == ["a0", "a1"]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_broken_line_spoils_only_itself(tmp_path, name):
    text = f'{ONE[:-5]}\n{ONE}\n7\n[1, 2]\n{{"a": tru}}\n{TWO}\n{ONE[:9]}'
    faults = ["not a record", "not a record", "broken JSON"]
    assert answers(write(tmp_path / name, text)) == [
        "broken JSON",
        "a0",
        *faults,
        "a1",
        "broken JSON",
    ]


def test_a_broken_record_in_an_array_spoils_only_itself_unless_it_hides_the_rest(tmp_path):
    path = write(tmp_path / "a.json", f'[{ONE},\n{{"a": tru}}, null,\n{TWO}]')
    assert answers(path) == ["a0", "broken JSON", "not a record", "a1"]
    with pytest.raises(DataError, match="line 2: broken JSON"):
        scan(write(path, f"[{ONE},\n{ONE[:-1]},\n{TWO}]"))


def test_numbers_in_json_stay_as_typed(tmp_path):
    typed = ["1.50", "1e3", "0", "-0.10", "123456789012345678901234567890", "true"]
    lines = [f'{{"question": "Q", "answer": {number}, "image": NaN}}' for number in typed]
    lines += [f'{{"question": "Q", "answer": {number}}}' for number in typed]
    assert answers(write(tmp_path / "a.jsonl", "\n".join(lines))) == typed * 2


@pytest.mark.parametrize(
    "text",
    [
        "question;answer\nQ;a,b\n",
        "question|answer\nQ|a,b\n",
        "sep=;\nquestion;answer\nQ;a,b\n",
        'My questions, 2024\n,\n\n Question ,ANSWER,,\n,,,\nQ,"a,b",,\n',
        '"question", "answer"\n"Q", "a,b"\n',
        ',question,answer,note\n0,Q,"a,b"\n',
        'question,answer\n"Q","a,b"\nquestion,answer\n',
    ],
)
def test_a_table_reads_the_same_however_it_is_laid_out(tmp_path, text):
    assert outlines(write(tmp_path / "a.csv", text)) == [[("user", "Q"), ("assistant", "a,b")]]


def test_a_broken_row_spoils_only_itself(tmp_path):
    text = 'question,answer\nQ,"never closed\nQ,a\nQ,b,c\nQ\nQ,"d"\nQ,"e'
    wrong = "wrong number of cells"
    assert answers(write(tmp_path / "a.csv", text)) == [
        "broken CSV",
        "a",
        wrong,
        wrong,
        "d",
        "broken CSV",
    ]


def test_a_tsv_file_need_not_quote(tmp_path):
    assert answers(write(tmp_path / "a.tsv", 'question\tanswer\nQ\t"Hi" he said\n')) == [
        '"Hi" he said'
    ]


def test_cells_hold_lists_only_in_the_columns_for_lists(tmp_path):
    write(tmp_path / "a.png", picture())
    cells = ['["a.png", "a.png"]', "['a.png', 'a.png']", "['a.png' 'a.png']"]
    records = [{"images": cell, "question": "Q" * 200_000, "answer": "[1, 2]"} for cell in cells]
    *listed, by_numpy = outlines(write(tmp_path / "a.csv", container_bytes("csv", records)))
    assert listed == [[("user", 8, 8, "Q" * 200_000), ("assistant", "[1, 2]")]] * 2
    assert by_numpy == "broken JSON"


def test_a_header_of_the_users_own_is_found_for_columns_and_for_a_function(tmp_path):
    path = write(tmp_path / "a.csv", "Title\nq;a\nQ;A\n")
    assert "'q', 'a'" in str(scan(path)[0])
    assert answers(path, columns={"question": "q", "answer": "a"}) == ["A"]
    assert answers(path, layout=lambda row: {"question": row["q"], "answer": row["a"]}) == ["A"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [("question,answer,Answer\nQ,A,B\n", "2 times"), ("words\nmore\n", "no header")],
)
def test_an_unclear_header_is_refused(tmp_path, text, reason):
    with pytest.raises(DataError, match=reason):
        scan(write(tmp_path / "a.csv", text))


@pytest.mark.parametrize(
    ("name", "text"), [("a.json", "[]"), ("a.jsonl", ""), ("a.csv", "image,text")]
)
def test_a_file_with_no_records_is_reported(tmp_path, name, text):
    with pytest.warns(VlmpackWarning, match="no records"):
        assert scan(write(tmp_path / name, text)) == []
