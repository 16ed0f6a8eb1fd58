"""Measuring does each piece of work once."""

from support.data import image_bytes, processor, write_jsonl

from vlmpack.data.load import measurer_for
from vlmpack.index import cooperative, probing
from vlmpack.sources import ReadOptions, open_source


def test_a_skipped_chunk_is_not_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(cooperative, "CHUNK_RECORDS", 2)
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "?", "answer": c} for c in "abcde"])
    seen = []
    options = ReadOptions(layout=lambda record: seen.append(record["answer"]) or record)
    (shard,) = open_source(path, options)
    taken = [list(chunk) for at, chunk in enumerate(cooperative.chunks(shard)) if at != 1]
    assert [sample.turns[1].text for chunk in taken for _, sample in chunk] == seen == list("abe")


def test_an_image_file_is_read_once_until_it_changes(tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(image_bytes(1))
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "?", "answer": "!", "image": "a.png"}])
    reads, kind = [], probing.KINDS["image"]
    counted = kind._replace(probe=lambda *a: reads.append(1) or kind.probe(*a))
    monkeypatch.setitem(probing.KINDS, "image", counted)
    measurer = measurer_for(processor(), {})
    (shard,) = open_source(path, measurer.options)
    first, second = measurer.table(shard.scan()), measurer.table(shard.scan())
    assert first.equals(second)
    assert len(reads) == 1
    (tmp_path / "a.png").write_bytes(image_bytes(2))
    assert measurer.table(shard.scan())["hash"] != first["hash"]
