import gzip
import json
import os
import pickle
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import datasets
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.containers import (
    CONTAINERS,
    answers,
    captioned,
    container_bytes,
    outlines,
    picture,
    questions,
    scan,
    tar_bytes,
    write,
)

from vlmpack.errors import DataError, SettingsError
from vlmpack.sources import ReadOptions, open_source, read_internvl_meta
from vlmpack.sources.storage import shard_cache
from vlmpack.sources.storage.handles import MAX_OPEN_FILES

every_container = pytest.mark.parametrize("kind", CONTAINERS)


def shard_of(path, **settings):
    (shard,) = open_source(path, ReadOptions(**settings))
    return shard


def saved(folder, kind, records, name="data"):
    return write(folder / f"{name}.{kind}", container_bytes(kind, records))


@every_container
def test_every_container_gives_the_same_samples(tmp_path, kind):
    write(tmp_path / "img" / "a.png", picture())
    texts = ['"quoted", [x]\n{é}\\', "007", "1.50", "NA", "None", " 猫\t"]
    records = [{"image": "img/a.png", "question": "Q", "answer": text} for text in texts]
    expected = [[("user", 8, "Q"), ("assistant", text)] for text in texts]
    assert outlines(saved(tmp_path, kind, records)) == expected


@pytest.mark.parametrize("kind", ["parquet", "arrow", "json", "jsonl", "tar"])
def test_a_file_with_no_extension_is_told_by_its_content(tmp_path, kind):
    assert answers(write(tmp_path / "data", container_bytes(kind, questions(2)))) == ["a0", "a1"]


@every_container
def test_a_bad_record_keeps_its_position_and_names_its_place(tmp_path, kind):
    records = questions(3)
    records[1]["answer"] = ""
    path = saved(tmp_path, kind, records)
    assert answers(path) == ["a0", "nothing to train on", "a2"]
    place = {
        "parquet": "row 1",
        "arrow": "row 1",
        "json": "line 6",
        "jsonl": "line 2",
        "tar": "sample 1",
    }
    assert scan(path)[1].place == f"{path}, {place.get(kind.removesuffix('.gz'), 'line 3')}"


@every_container
def test_a_pickled_shard_is_read_from_many_threads(tmp_path, kind):
    path = saved(tmp_path, kind, questions(200))
    entries = list(shard_of(path).scan())
    shard = pickle.loads(pickle.dumps(shard_of(path)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(shard.read, [at for at, _ in entries])) == [s for _, s in entries]


@every_container
def test_a_file_that_changes_gets_a_new_key_and_is_refused(tmp_path, kind):
    path = saved(tmp_path, kind, questions(3))
    shard = shard_of(path)
    locator, _ = next(shard.scan())
    shard.read(locator)
    assert shard.key() == shard_of(path).key() != shard_of(path, caption_prompt="x").key()
    times = path.stat()
    saved(tmp_path, kind, questions(3, start=3), "new").replace(path)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert shard.key() != shard_of(path).key()
    with pytest.raises(DataError, match="changed"):
        shard.read(locator)
    assert answers(path) == ["a3", "a4", "a5"]


@pytest.mark.parametrize("kind", ["parquet", "arrow", "json", "jsonl.gz", "tar", "tar.gz"])
def test_a_file_cut_short_is_refused(tmp_path, kind):
    data = container_bytes(kind, questions(100))
    with pytest.raises(DataError, match=r"cut short|ends"):
        scan(write(tmp_path / f"data.{kind}", data[: len(data) // 2 + 3]))


def test_row_groups_are_counted_and_scanned_with_their_row_numbers(tmp_path):
    records = questions(10)
    records[5]["answer"] = ""
    data = container_bytes("parquet", records, rows_per_group=3)
    shard = shard_of(write(tmp_path / "a.parquet", data))
    assert shard.row_group_rows() == [3, 3, 3, 1]
    assert repr(list(shard.scan_row_groups(range(1, 3)))) == repr(list(shard.scan())[3:9])
    with pytest.raises(DataError, match="cut short"):
        shard_of(write(tmp_path / "b.parquet", data[:-9])).row_group_rows()


def test_a_tar_cut_between_files_or_with_a_damaged_header_is_refused(tmp_path):
    data = container_bytes("tar", questions(4))
    for damaged in (data[:2048], data[:2048] + b"x" + data[2049:]):
        with pytest.raises(DataError, match="at byte 2,048"):
            scan(write(tmp_path / "data.tar", damaged))


@every_container
def test_scanning_writes_nothing_and_reading_only_to_the_cache(tmp_path, cache, kind):
    path = saved(tmp_path / "data", kind, questions(3))
    list(shard_of(path).scan())
    assert not cache.exists()
    shard_of(path).prepare()
    needs_copy = kind in ("parquet", "arrow") or kind.endswith(".gz")
    assert len(list(cache.rglob("*.copy"))) == needs_copy
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the bytes a process reads")
@pytest.mark.parametrize("kind", ["parquet", "tar"])
def test_a_shuffled_epoch_reads_about_the_files_bytes(tmp_path, kind):
    images = [picture(64, 64, seed=seed) for seed in range(100)]
    data = captioned(kind, images)
    shard = shard_of(write(tmp_path / f"data.{kind}", data))
    locators = [locator for locator, _ in shard.scan()]
    shard.prepare()
    before = psutil.Process().io_counters().read_chars
    for i in range(100):
        assert shard.read(locators[i * 37 % 100]).images[0].data == images[i * 37 % 100]
    assert psutil.Process().io_counters().read_chars - before < 1.1 * len(data)


def test_the_copy_of_a_compressed_parquet_file_is_compressed_too(tmp_path, cache):
    records = [{"question": f"{i} words " * 2000, "answer": "A"} for i in range(20)]
    assert answers(saved(tmp_path, "parquet", records)) == ["A"] * 20
    (copy,) = cache.rglob("*.copy")
    assert copy.stat().st_size < 1.5 * (tmp_path / "data.parquet").stat().st_size


def test_the_least_recently_used_copy_is_evicted_and_remade_on_demand(tmp_path, cache):
    records = [[{"question": "q" * 1000, "answer": str(i)}] for i in range(3)]
    paths = [saved(tmp_path, "jsonl.gz", r, f"s{i}") for i, r in enumerate(records)]
    shards = open_source(paths, ReadOptions(shard_cache_gb=2500e-9))

    def copied():
        return sorted(json.loads(path.read_bytes())["answer"] for path in cache.rglob("*.copy"))

    for shard in shards:
        shard.prepare()
    assert copied() == ["1", "2"]
    locator, sample = next(shards[0].scan())
    assert shards[0].read(locator) == sample
    assert copied() == ["0", "2"]


def test_room_is_made_while_a_large_copy_is_being_written(cache, monkeypatch):
    monkeypatch.setattr(shard_cache, "_EVICT_EVERY_BYTES", 10)
    old = write(shard_cache.copy_path("old"), b"x" * 50_000)

    def content():
        yield b"y" * 60_000
        assert not old.exists()
        yield b"z"

    os.close(shard_cache.open_copy("new", content(), 100_000e-9)[0])
    assert shard_cache.copy_path("new").stat().st_size == 60_001


def test_processes_share_one_copy_and_clear_what_a_killed_one_left(tmp_path, cache):
    path = saved(tmp_path, "parquet", questions(2000))
    write(cache / "shards" / "dead.v1.copy.0.partial", b"half")
    program = (
        "import os, sys; from vlmpack.sources import open_source\n"
        "sys.addaudithook(lambda event, _: event == 'os.rename' and print('made'))\n"
        "open_source(sys.argv[1])[0].prepare(); print('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", program, path]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    printed = "".join(rank.communicate()[0] for rank in ranks)
    assert sorted(printed.split()) == ["False", "False", "made"]
    assert not list(cache.rglob("*.partial"))


def test_open_files_are_bounded_however_many_shards_there_are(tmp_path):
    count = 3 * MAX_OPEN_FILES
    for i in range(count):
        saved(tmp_path, "jsonl", questions(1, i), f"part-{i}")
    before = psutil.Process().num_fds()
    shards = open_source(tmp_path)
    read = [shard.read(next(shard.scan())[0]).turns[1].text for shard in shards]
    assert read == [f"a{i}" for i in range(count)]
    assert psutil.Process().num_fds() - before <= MAX_OPEN_FILES


@pytest.mark.parametrize("tar_format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_webdataset_key_ends_at_the_first_dot(tmp_path, tar_format):
    long = "a.b/" + "é" * 120
    link = tarfile.TarInfo("5.png")
    link.type, link.linkname = tarfile.SYMTYPE, "1.png"
    members = [
        ("README", b"not a sample"),
        ("1.png", picture(1)),
        ("._1.png", b"macOS"),
        ("1.txt", b"\xef\xbb\xbfC\r\n"),
        (f"{long}.img10.jpg", picture(3)),
        (f"{long}.img2.jpg", picture(2)),
        (f"{long}.json", b'{"question": "<image>or<image>", "answer": 1.50}'),
        ("../3.a.png", picture(4)),
        ("../3.b.png", picture(5)),
        ("../3.json", b'{"images": ["3.b.png", "a.png"], "question": "Q", "answer": "A"}'),
        ("../3.pkl", b"never unpickled"),
        ("4.png", picture()),
        (link, b""),
        ("6.wav", b"sound"),
        *[("7.txt", b"twice")] * 2,
    ]
    assert outlines(write(tmp_path / "a.tar", tar_bytes(members, tar_format))) == [
        [("user", 1), ("assistant", "C")],
        [("user", 2, "or", 3), ("assistant", "1.50")],
        [("user", 5, 4, "Q"), ("assistant", "A")],
        "nothing to train on",
        "link in an archive",
        "nothing to train on",
        "repeated file",
    ]


def test_tar_archives_joined_end_to_end_lose_nothing(tmp_path):
    first, second = (
        tar_bytes([(f"{i}.json", json.dumps(r).encode())]) for i, r in enumerate(questions(2))
    )
    assert answers(write(tmp_path / "a.tar", first + second)) == ["a0", "a1"]


@pytest.mark.parametrize("tar_format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_tar_is_refused_wherever_it_is_cut_and_after_an_end_mark_too(tmp_path, tar_format):
    members = [(f"{'k' * 120}{i}.json", json.dumps(r).encode()) for i, r in enumerate(questions(2))]
    data = tar_bytes(members, tar_format)
    for length in range(256, 4097, 256):
        for before in (b"", data):
            with pytest.raises(DataError, match="damaged or cut short"):
                scan(write(tmp_path / "a.tar", before + data[:length]))


def test_folders_globs_and_ranges_are_in_natural_order_and_lists_in_their_own(tmp_path):
    paths = [saved(tmp_path, "jsonl", questions(1, i), f"s-{i}") for i in (10, 9, 11)]
    write(tmp_path / ".hidden.jsonl", "x")
    for source in (tmp_path, f"{tmp_path}/s-*.jsonl", f"{tmp_path}/s-{{9..11}}.jsonl"):
        assert answers(source) == ["a9", "a10", "a11"]
    assert answers(paths) == ["a10", "a9", "a11"]


def test_a_folder_keeps_its_test_files_out_of_training_and_says_so(tmp_path):
    saved(tmp_path / "data", "parquet", questions(1), "train-00000-of-00001")
    saved(tmp_path / "data", "parquet", questions(1, 1), "test-00000-of-00001")
    assert answers(tmp_path) == ["a0"] and "test-00000" in str(scan(tmp_path)[0].notices)
    assert answers(tmp_path, split="test") == ["a1"]
    with pytest.raises(DataError, match="no split 'validation'"):
        scan(tmp_path, split="validation")


def test_an_image_folder_is_read_through_its_metadata(tmp_path):
    write(tmp_path / "a.png", picture())
    write(tmp_path / "metadata.csv", "file_name,text\na.png,C\n")
    write(tmp_path / "labels.json", "{}")
    assert outlines(tmp_path) == [[("user", 8), ("assistant", "C")]]


@pytest.fixture
def dataset():
    features = {"image": datasets.Image(), "answer": datasets.ClassLabel(names=["cat", "dog"])}
    columns = {
        "image": [{"bytes": picture(w)} for w in (1, 2)],
        "answer": [0, 1],
        "question": ["Q"] * 2,
    }
    return datasets.Dataset.from_dict(
        columns, datasets.Features(**features, question=datasets.Value("string"))
    )


CAT, DOG = ([("user", width, "Q"), ("assistant", name)] for width, name in ((1, "cat"), (2, "dog")))


def test_a_dataset_keeps_its_order_its_label_names_and_its_images_encoded(dataset):
    assert outlines(dataset) == [CAT, DOG]
    assert outlines(dataset.select([1, 0])) == [DOG, CAT]
    assert scan(dataset)[0].images[0].data == picture(1)
    assert shard_of(dataset).key() != shard_of(dataset.select([1, 0])).key()


def test_a_datasets_transform_is_applied(dataset):
    shouting = dataset.with_transform(lambda rows: rows | {"answer": ["HI"] * len(rows["answer"])})
    assert answers(shouting) == ["HI", "HI"]


def test_a_saved_dataset_is_read_by_split(dataset, tmp_path):
    splits = datasets.DatasetDict(train=dataset, test=dataset.select([1]))
    splits.save_to_disk(tmp_path / "set")
    dataset.to_parquet(tmp_path / "a.parquet")
    assert (
        outlines(tmp_path / "set", split="train") == outlines(tmp_path / "a.parquet") == [CAT, DOG]
    )
    assert outlines(tmp_path / "set", split="test") == [DOG]
    assert outlines(tmp_path / "set", split="all") == [DOG, CAT, DOG]
    assert outlines(splits, split="all") == [CAT, DOG, DOG]


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this datasets has no mixed columns")
def test_a_dataset_with_mixed_content_keeps_strings_and_parts():
    turns = [
        {"role": "user", "content": [{"type": "text", "text": "Q"}]},
        {"role": "assistant", "content": "1.50"},
    ]
    mixed = datasets.Dataset.from_list([{"messages": turns}], on_mixed_types="use_json")
    assert outlines(mixed) == [[("user", "Q"), ("assistant", "1.50")]]


def test_a_hub_name_goes_to_datasets_with_its_subset_and_split(dataset, monkeypatch):
    sets = {("org/set", "charts", "test"): dataset}
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, subset, split: sets[name, subset, split]
    )
    assert outlines("org/set", subset="charts", split="test") == [CAT, DOG]
    with pytest.raises(DataError, match="hub"):
        scan("org/other")
    with pytest.raises(DataError, match="no such file"):
        scan("org/train.jsonl")


def test_numbers_and_dates_in_a_parquet_column_are_answers(tmp_path):
    for column, expected in (
        (pa.array([0.1], pa.float32()), "0.1"),
        (pa.array([0]), "0"),
        (pa.array([1], pa.date32()), "1970-01-02"),
    ):
        pq.write_table(pa.table({"question": ["Q"], "answer": column}), tmp_path / "a.parquet")
        assert answers(tmp_path / "a.parquet") == [expected]


def test_a_source_that_cannot_be_read_is_refused_with_the_reason(tmp_path):
    path = saved(tmp_path / "in", "jsonl", questions(1))
    (tmp_path / "empty").mkdir()
    for source, reason in (
        (tmp_path / "gone.json", "no such file"),
        (tmp_path / "empty", "no data file"),
        (write(tmp_path / "a.pkl", pickle.dumps([1])), "never read"),
        (write(tmp_path / "b.parquet", gzip.compress(b"x")), "damaged"),
        ([], "empty"),
        ([path, path], "twice"),
        (iter([]), "stream"),
    ):
        with pytest.raises((DataError, SettingsError), match=reason):
            scan(source)


def test_an_internvl_meta_file_lists_its_sources(tmp_path):
    entry = {"root": "img/", "annotation": "a.jsonl", "repeat_time": 2, "data_augment": False}
    meta = write(tmp_path / "meta.json", json.dumps({"charts": entry}))
    assert read_internvl_meta(meta, ReadOptions()) == [
        ("charts", f"{tmp_path}/a.jsonl", f"{tmp_path}/img", 2, True)
    ]
    assert read_internvl_meta(saved(tmp_path, "json", questions(1)), ReadOptions()) is None
    assert read_internvl_meta(tmp_path / "gone.json", ReadOptions()) is None
    with pytest.raises(DataError, match="repeat_time"):
        read_internvl_meta(
            write(meta, json.dumps({"charts": entry | {"repeat_time": -1}})), ReadOptions()
        )
