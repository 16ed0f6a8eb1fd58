import gzip

import pytest

from vlmpack.errors import DataError
from vlmpack.sources.sizes_csv import read_sizes

TABLE = "source,tokens,images,count\ncafé,1200,1,2\nchat,7,0,1\n"


def read(tmp_path, content):
    path = tmp_path / "sizes.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_sizes(path)


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE.encode("utf-8-sig"),
        TABLE.encode("utf-16"),
        gzip.compress(TABLE.encode(), mtime=0),
        TABLE.replace(",", ";").replace("\n", "\r\n"),
        TABLE.replace(",", "\t").replace("\n", "\r"),
        TABLE.replace(",", " , ").replace("tokens", "Tokens"),
        "My sizes\n\n" + TABLE + ",,,\n\n",
        TABLE.replace("1200", '"1,200"'),
        TABLE.replace("1200", "1200.0"),
        TABLE.replace("1200", "1.2e3"),
        TABLE.replace("\n", ",note\n"),
        TABLE + "chat,99,0,0\n",
    ],
    ids=lambda content: ascii(content[:12]),
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    sizes = read(tmp_path, content)
    assert sizes.tokens.tolist() == [1200, 1200, 7]
    assert sizes.images.tolist() == [1, 1, 0]
    assert [sizes.source_names[at] for at in sizes.source] == ["café", "café", "chat"]


def test_only_tokens_are_needed_and_image_tokens_are_read(tmp_path):
    assert read(tmp_path, "tokens\n3\n4").images is None
    assert read(tmp_path, "tokens,Image Tokens\n9,4").image_tokens.tolist() == [4]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no column named tokens"),
        ("length\n5", "no column named tokens .*length"),
        ("tokens\n", "lists 0 samples"),
        ("tokens\n5\n\n-1", "line 4: tokens is '-1'"),
        ("tokens\n5.5", "whole number"),
        ("tokens,images\n5,", "line 2: images is ''"),
        ("tokens\n2.000", "thousands or decimals"),
        ("tokens\n1,200", "2 values under 1 column"),
        ("tokens,images\n5", "1 values under 2 column"),
        ("tokens,tokens\n1,2", "two columns are tokens"),
        ("tokens,counts\n1,2", "counts would be ignored"),
        ("tokens,image_tokens\n1,2", "image tokens included"),
        ('tokens,source\n1,"a\n2,b\n', "quote"),
        ("source,tokens\na,1\nb,2\nTotal,3", "line 4 is a total"),
        ("tokens,source\n1,这是什么".encode("gb18030"), "with the encoding UTF-8"),
        (gzip.compress(TABLE.encode(), mtime=0)[:-9], "cut short"),
        (b"PAR1\0\0", "not a text file"),
    ],
)
def test_a_wrong_table_is_refused_with_the_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DataError, match=r"nowhere\.csv"):
        read_sizes(tmp_path / "nowhere.csv")
