"""A measured record's images are found without parsing it, and are those that parsing finds."""

import base64
from unittest import mock

import pytest
from support import data as tiny
from support.containers import container_bytes, tar_bytes, write

import vlmpack
from vlmpack.sources.records.reader import RecordReader

FIRST, SECOND, UNUSED = (tiny.image_bytes(seed, (40 + 30 * seed, 30)) for seed in range(3))
ORDER = [SECOND, FIRST, SECOND]
TEXT = {"question": "Which?", "answer": "red"}


def as_text(image):
    return "data:image/png;base64," + base64.b64encode(image).decode()


def load(source, **options):
    return vlmpack.load(source, tiny.processor(), **options)


def samples_and_parses(data):
    with mock.patch.object(
        RecordReader, "sample", autospec=True, side_effect=RecordReader.sample
    ) as parse:
        return tiny.contents(data)[0], parse.call_count


@pytest.mark.parametrize(
    ("kind", "images", "parses"),
    [
        ("parquet", [{"bytes": each, "path": None} for each in ORDER], 0),
        ("arrow", ORDER, 0),
        ("parquet", [{"bytes": None, "path": "2.png"}, {"bytes": FIRST}, {"bytes": SECOND}], 0),
        ("jsonl", ["2.png", "é 1.png", "2.png"], 0),
        ("jsonl", [as_text(SECOND), "é 1.png", as_text(SECOND)], 1),
        ("parquet", list(map(as_text, ORDER)), 1),
    ],
)
def test_they_come_in_the_records_order(kind, images, parses, tmp_path):
    write(tmp_path / "é 1.png", FIRST)
    write(tmp_path / "2.png", SECOND)
    other = {} if kind == "jsonl" else {"thumbnail": UNUSED}
    path = write(tmp_path / f"a.{kind}", container_bytes(kind, [other | TEXT | {"images": images}]))
    expected = tiny.contents(load([TEXT | {"images": ORDER}]))[0]
    assert samples_and_parses(load(path, ignore_fields=["thumbnail"])) == (expected, parses)


def test_a_tars_member(tmp_path):
    path = write(tmp_path / "a.tar", tar_bytes([("0.txt", b"red"), ("0.png", FIRST)]))
    expected = tiny.contents(load([{"image": FIRST, "caption": "red"}]))[0]
    assert samples_and_parses(load(path)) == (expected, 0)


def test_an_image_with_settings_of_its_own_is_read_from_its_record(tmp_path):
    image = {"type": "image", "image": "1.png", "resized_width": 20, "resized_height": 60}
    asked = {"role": "user", "content": [image, {"type": "text", "text": "Which?"}]}
    record = {"messages": [asked, {"role": "assistant", "content": "red"}]}
    write(tmp_path / "1.png", FIRST)
    expected = tiny.contents(load([record], image_root=tmp_path))[0]
    assert samples_and_parses(load(tiny.write_jsonl(tmp_path / "a.jsonl", [record]))) == (
        expected,
        1,
    )
