"""Each shortcut in reading gives what the full path gives."""

import io
import json

import pytest
from PIL import Image

from vlmpack.sample import ImageRef
from vlmpack.sources import ReadOptions, open_source
from vlmpack.sources.media import images

XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def exif(tag, value, endian="<"):
    found = Image.Exif()
    found[tag], found.endian = value, endian
    return found


@pytest.mark.parametrize(
    ("mode", "how", "is_quick"),
    [
        ("RGB", {}, True),
        ("L", {"progressive": True, "comment": "Orientation"}, True),
        ("RGB", {"exif": exif(271, "a maker"), "subsampling": 0}, True),
        ("RGB", {"exif": exif(274, 6)}, False),
        ("RGB", {"exif": exif(274, 3, ">")}, False),
        (
            "RGB",
            {
                "extra": b"\xff\xe1%bhttp://ns.adobe.com/xap/1.0/\0%b"
                % ((len(XMP) + 31).to_bytes(2), XMP)
            },
            False,
        ),
        ("CMYK", {}, False),
    ],
)
def test_a_jpegs_header_is_pillows(mode, how, is_quick, monkeypatch):
    file = io.BytesIO()
    Image.new(mode, (31, 17)).save(file, "JPEG", **how)
    data, ref = file.getvalue(), ImageRef(name="a.jpg")
    assert (images._upright_jpeg_header(data) is not None) == is_quick
    assert all(images._upright_jpeg_header(data[:end]) is None for end in range(100))
    found = images._read_header(ref, data)
    monkeypatch.setattr(images, "_upright_jpeg_header", lambda _: None)
    assert found == images._read_header(ref, data)


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"source": "a set"},
        {"system": "Be brief."},
        {"weight": 2},
        {"reasoning": "Count."},
        {"assistant": 4},
        {"user": '[{"type": "text", "text": "Why?"}]'},
        {"user": 'A "quoted" path: c:\\'},
    ],
    ids=str,
)
def test_an_exchange_is_read_again_as_it_was_measured(tmp_path, more):
    path, pair = tmp_path / "a.json", {"user": "What?", "assistant": "That."}
    path.write_text(json.dumps([{"texts": [pair | more, pair]}] * 2, indent=1))
    (shard,) = open_source(path, ReadOptions())
    records = list(shard.scan())
    assert [shard.read_again(at) for at, _ in records] == [records[0][1]] * 2
