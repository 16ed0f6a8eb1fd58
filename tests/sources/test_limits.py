import gzip
import subprocess
import sys
import tarfile
import tracemalloc
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.containers import (
    CONTAINERS,
    answers,
    container_bytes,
    questions,
    scan,
    tar_bytes,
    write,
)

from vlmpack.errors import DataError
from vlmpack.sources import ReadOptions, open_source
from vlmpack.sources.containers import block_sizes, columnar, file_shard

MB = 1 << 20


def peak_bytes(path, **settings):
    """The most Python memory in use while a file is scanned, and what came of each record."""
    (shard,) = open_source(path, ReadOptions(**settings))
    tracemalloc.start()
    try:
        causes = [getattr(result, "cause", None) for _, result in shard.scan()]
        return tracemalloc.get_traced_memory()[1], causes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_record_over_the_size_limit_spoils_only_itself(tmp_path, kind):
    records = questions(3)
    records[1]["answer"] = "x" * 6000
    path = write(tmp_path / f"a.{kind}", container_bytes(kind, records))
    assert answers(path, max_record_bytes=5000) == ["a0", "record too large", "a2"]


@pytest.mark.parametrize("kind", ["json", "jsonl", "csv", "tar", "parquet"])
def test_memory_does_not_grow_with_the_file(tmp_path, kind):
    records = [{"question": "q" * 100_000, "answer": "a"}] * 300
    path = write(tmp_path / f"a.{kind}", container_bytes(kind, records, rows_per_group=300))
    peak, causes = peak_bytes(path)
    assert causes == [None] * 300
    assert peak < 12 * MB


def test_an_endless_line_is_passed_over_in_bounded_memory(tmp_path):
    data = b'{"question": "' + b"x" * (40 * MB) + b'"}\n' + container_bytes("jsonl", questions(1))
    path = write(tmp_path / "a.jsonl.gz", gzip.compress(data, 1))
    peak, causes = peak_bytes(path, max_record_bytes=MB)
    assert causes == ["record too large", None]
    assert peak < 12 * MB


def test_a_huge_name_in_a_tar_is_refused_before_it_is_read(tmp_path):
    data = tar_bytes([("k" * 2 * MB + ".txt", b"C")], tarfile.GNU_FORMAT)
    with pytest.raises(DataError, match="a header gives the size"):
        scan(write(tmp_path / "a.tar", data))


def test_an_endless_record_in_an_array_stops_the_scan_at_the_limit(tmp_path):
    path = write(tmp_path / "a.json", b'[{"question": "' + b"x" * (8 * MB))
    with pytest.raises(DataError, match="max_record_bytes"):
        scan(path, max_record_bytes=MB)


@pytest.mark.parametrize("template", ["%s\n", "[%s]"])
def test_a_record_nested_too_deeply_is_refused(tmp_path, template):
    record = '{"question": "[[[", "answer": "A", "x": ' + "[" * 5000 + "]" * 5000 + "}"
    assert answers(write(tmp_path / "a.json", template % record)) == ["nested too deeply"]


def test_endless_brackets_are_refused(tmp_path):
    with pytest.raises(DataError, match="max_depth"):
        scan(write(tmp_path / "a.json", "[" * 10**6))


@pytest.mark.parametrize("kind", ["jsonl.gz", "tar.gz", "parquet"])
def test_a_file_that_unpacks_past_the_limit_is_refused_and_leaves_no_copy(tmp_path, cache, kind):
    path = write(
        tmp_path / f"a.{kind}",
        container_bytes(kind, [{"question": "q" * 9000, "answer": "a"}] * 50),
    )
    (shard,) = open_source(path, ReadOptions(max_unpacked_bytes=20_000))
    for attempt in (lambda: list(shard.scan()), shard.prepare):
        with pytest.raises(DataError, match="max_unpacked_bytes"):
            attempt()
    assert not [*cache.rglob("*.copy"), *cache.rglob("*.partial")]


def test_a_decompression_bomb_is_refused_long_before_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(file_shard, "RATIO_APPLIES_FROM_BYTES", MB)
    with pytest.raises(DataError, match="bomb"):
        scan(write(tmp_path / "a.json.gz", gzip.compress(b" " * (20 * MB))))
    table = pa.table({"question": ["q" * (20 * MB)], "answer": ["a"]})
    pq.write_table(table, tmp_path / "a.parquet", compression="zstd")
    with pytest.raises(DataError, match="bomb"):
        scan(tmp_path / "a.parquet")


def write_columnar(path, table, kind, compression="zstd"):
    if kind.startswith("parquet"):
        version = kind.removeprefix("parquet ")
        pq.write_table(table, path, compression=compression, data_page_version=version)
        return path
    if kind == "arrow dictionary":
        table = table.set_column(0, "question", table["question"].dictionary_encode())
    new = pa.ipc.new_file if kind == "arrow file" else pa.ipc.new_stream
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as file:
        file.write_table(table, max_chunksize=100)
    return path


COLUMNAR = ["parquet 1.0", "parquet 2.0", "arrow stream", "arrow file", "arrow dictionary"]


@pytest.mark.parametrize("kind", COLUMNAR)
def test_a_huge_page_or_batch_is_refused_before_it_is_unpacked(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(columnar, "_ANY_BLOCK_BYTES", MB)
    # Among many small rows, so that the footer's average gives nothing away.
    table = pa.table({"question": ["q"] * 299 + ["q" * (16 * MB)], "answer": ["a"] * 300})
    path = write_columnar(tmp_path / f"a.{kind.split()[0]}", table, kind)
    with pytest.raises(DataError, match=r"would unpack to 16,7.*max_record_bytes"):
        scan(path, max_record_bytes=MB)
    assert answers(path, max_record_bytes=9 * MB) == ["a"] * 299 + ["record too large"]


def test_a_huge_page_is_refused_only_by_the_scan_of_its_own_row_group(tmp_path, monkeypatch):
    monkeypatch.setattr(columnar, "_ANY_BLOCK_BYTES", MB)
    table = pa.table({"question": ["q"] * 299 + ["q" * (16 * MB)], "answer": ["a"] * 300})
    pq.write_table(table, tmp_path / "a.parquet", compression="zstd", row_group_size=100)
    (shard,) = open_source(tmp_path / "a.parquet", ReadOptions(max_record_bytes=MB))
    assert len(list(shard.scan_row_groups(range(2)))) == 200
    with pytest.raises(DataError, match="row group 2, pages"):
        list(shard.scan_row_groups(range(2, 3)))


@pytest.mark.parametrize("kind", COLUMNAR)
def test_a_large_page_or_batch_that_hardly_compresses_is_read(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(columnar, "_ANY_BLOCK_BYTES", 1000)
    texts = [Random(seed).randbytes(1500).hex() for seed in range(150)]  # long statistics, too
    table = pa.table({"question": texts, "answer": ["a"] * 150})
    path = write_columnar(tmp_path / f"a.{kind.split()[0]}", table, kind)
    assert answers(path, max_record_bytes=5000) == ["a"] * 150


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_every_page_of_a_parquet_column_is_seen(tmp_path, version):
    table = pa.table({"texts": [[f"{row} {n}" for n in range(row % 4)] for row in range(3000)]})
    small = {"data_page_size": 500, "dictionary_pagesize_limit": 500, "write_batch_size": 50}
    pq.write_table(table, tmp_path / "a.parquet", data_page_version=version, **small)
    column = pq.read_metadata(tmp_path / "a.parquet").row_group(0).column(0)
    with open(tmp_path / "a.parquet", "rb") as stream:
        pages = list(block_sizes.parquet_pages(stream, column))
    packed, unpacked = block_sizes.total(pages)
    assert len(pages) > 20
    assert unpacked - packed == column.total_uncompressed_size - column.total_compressed_size


@pytest.mark.parametrize("kind", COLUMNAR)
def test_damaged_headers_give_a_data_error_or_nothing(tmp_path, kind):
    table = pa.Table.from_pylist(questions(10))
    path = write_columnar(tmp_path / f"a.{kind.split()[0]}", table, kind)
    sound, random, refused = path.read_bytes(), Random(0), 0
    for _ in range(150):
        data = bytearray(sound)
        data[random.randrange(len(data))] = random.choice([0, 1, 127, 255])
        try:
            list(open_source(write(path, bytes(data)), ReadOptions())[0].scan())
        except DataError:
            refused += 1
    assert 0 < refused < 150


UNDER_CAPS = """
import resource, sys
from vlmpack.errors import DataError
from vlmpack.sources import open_source
from vlmpack.sources.sizes_csv import read_sizes

resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for path in sys.argv[1:]:
    try:
        if "sizes" in path.rpartition("/")[2]:
            read_sizes(path)
        print({getattr(found, "cause", None) for _, found in open_source(path)[0].scan()})
    except DataError as error:
        print(error)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the units of ru_maxrss differ")
def test_compressed_files_of_nothing_are_refused_within_caps_on_time_and_memory(tmp_path):
    record = b'{"question": "Q", "answer": "A", "x": ['
    files = {
        "blank.jsonl": (b"", b"\n", 400, "almost nothing"),
        "empty.jsonl": (b"", b"{}\n", 400, "almost nothing"),
        "empty.json": (b"[", b"{},", 400, "almost nothing"),
        "lists.json": (b"[", b"[],", 400, "almost nothing"),
        "blank.csv": (b"question,answer\n", b",\n", 400, "almost nothing"),
        "sizes.csv": (b"tokens\n", b"\n", 400, "almost nothing"),
        "record.jsonl": (record, b"[],", 30, "record too large"),
        "record.json": (b"[" + record, b"[],", 30, "millions of lists"),
    }
    for name, (start, unit, megabytes, _) in files.items():
        megabyte = gzip.compress(unit * (MB // len(unit)))
        write(tmp_path / f"{name}.gz", gzip.compress(start) + megabyte * megabytes)
    command = [sys.executable, "-c", UNDER_CAPS, *(tmp_path / f"{name}.gz" for name in files)]
    *said, kilobytes = subprocess.check_output(command, text=True).splitlines()
    for line, (*_, expected) in zip(said, files.values(), strict=True):
        assert expected in line
    assert int(kilobytes) < 300_000
