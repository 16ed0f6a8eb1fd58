# ruff: noqa: F811
import multiprocessing
import pickle
import subprocess
import sys
import zipfile

import fsspec
import pytest
from support.containers import (
    answers,
    captioned,
    container_bytes,
    outlines,
    picture,
    questions,
    scan,
)
from support.records import read_record
from support.s3 import s3, s3_server  # noqa: F401

from vlmpack.errors import BadRecordError, DataError
from vlmpack.sources import ReadOptions, file_stamp, open_source, probe_image
from vlmpack.sources.storage import files, network
from vlmpack.sources.storage.network import StorageError

THREE = ["a0", "a1", "a2"]


def put(s3, kind, records=None, name="data"):
    return s3.put(f"{name}.{kind}", container_bytes(kind, records or questions(3)))


def shard_of(s3, url):
    (shard,) = open_source(url, ReadOptions(storage_options=s3.options))
    return shard


def image_at(url, **settings):
    options = ReadOptions(**settings)
    return probe_image(read_record({"image": url, "text": "C"}, options).images[0], options)


@pytest.mark.parametrize("kind", ["parquet", "arrow", "json", "jsonl.gz", "csv", "tar"])
def test_every_container_is_read_from_s3_and_over_http(s3, kind):
    assert answers(put(s3, kind), storage_options=s3.options) == THREE
    assert answers(s3.web_url(f"data.{kind}")) == THREE


def test_any_other_fsspec_url_works(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("in/a.jsonl", container_bytes("jsonl", questions(3)))
    fsspec.filesystem("memory").pipe(
        f"/{tmp_path.name}/a.csv", container_bytes("csv", questions(3))
    )
    assert answers(f"zip://in/*.jsonl::{tmp_path}/a.zip") == THREE
    assert answers(f"memory://{tmp_path.name}") == THREE


def test_remote_folders_and_globs_are_listed_afresh_and_in_order(s3):
    for i in (10, 9):
        put(s3, "jsonl", questions(1, i), f"in/s-{i}")
    assert answers(s3.url("in/*.jsonl"), storage_options=s3.options) == ["a9", "a10"]
    put(s3, "jsonl", questions(1), "in/s-0")
    assert answers(s3.url("in"), storage_options=s3.options) == ["a0", "a9", "a10"]


@pytest.mark.parametrize("kind", ["parquet", "tar"])
def test_a_prepared_shard_is_fetched_once_for_its_scan_and_all_its_reads(s3, kind):
    images = [picture(100, 100, seed=seed) for seed in range(40)]
    data = captioned(kind, images)
    url = s3.put(f"a.{kind}", data)
    shard = shard_of(s3, url)
    assert (shard.remote, shard.size_bytes, s3.bytes_sent) == (True, len(data), 0)
    shard.prepare()
    other_rank = pickle.loads(pickle.dumps(shard_of(s3, url)))
    assert [other_rank.read(at).images[0].data for at, _ in shard.scan()] == images
    assert len(data) * 0.99 < s3.bytes_sent < len(data) * 1.1
    assert sum(method == "GET" for method, _ in s3.requests) <= 5


@pytest.mark.parametrize("fault", ["drop", "throttle", "cut", "short"])
@pytest.mark.parametrize("web", [False, True])
def test_passing_faults_are_retried(s3, fault, web):
    url = put(s3, "parquet")
    s3.fail(fault, times=2)
    if web:
        assert answers(s3.web_url("data.parquet")) == THREE
    else:
        assert answers(url, storage_options=s3.options) == THREE
    assert not s3.faults_left


def test_a_stalled_request_times_out_and_is_retried(s3, monkeypatch):
    monkeypatch.setattr(network, "TIMEOUT_SECONDS", 0.5)
    url = put(s3, "jsonl")
    s3.fail("stall")
    assert answers(url, storage_options=s3.options) == THREE
    assert not s3.faults_left


@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz"])
def test_a_lasting_fault_stops_the_run_and_leaves_no_copy(s3, cache, kind):
    shard = shard_of(s3, put(s3, kind))
    s3.fail("short", times=network.ATTEMPTS)
    with pytest.raises(StorageError, match="short read"):
        shard.prepare()
    assert not [*cache.rglob("*.copy"), *cache.rglob("*.partial")]


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_shard_that_changes_after_it_was_measured_is_refused(s3, kind):
    url = put(s3, kind)
    shard = shard_of(s3, url)
    locator, _ = next(shard.scan())
    put(s3, kind, questions(3, start=3))
    assert shard_of(s3, url).key() != shard.key()
    with pytest.raises(DataError, match="changed"):
        shard.read(locator)
    s3.delete(f"data.{kind}")
    with pytest.raises(DataError, match="removed"):
        shard.read(locator)


def test_a_shard_that_changes_during_a_download_is_never_mixed_with_its_successor(s3, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 40)
    shard = shard_of(s3, put(s3, "jsonl"))
    s3.fail(lambda: None)
    s3.fail(lambda: put(s3, "jsonl", questions(3, start=3)) and None)
    with pytest.raises(DataError, match="changed"):
        shard.prepare()


def test_images_lie_relative_to_a_remote_data_file(s3):
    image = s3.put("img/a b.png", picture())
    url = put(s3, "csv", [{"image": "..\\img\\a b.png", "text": "C"}], "set/data")
    expected = [[("user", 8), ("assistant", "C")]]
    assert (
        outlines(url, storage_options=s3.options)
        == outlines(s3.web_url("set/data.csv"))
        == expected
    )
    options = ReadOptions(storage_options=s3.options)
    before = file_stamp(image, options)
    s3.put("img/a b.png", picture(seed=1))
    assert file_stamp(image, options) not in (before, 0)
    s3.delete("img/a b.png")
    with pytest.raises(BadRecordError, match="missing image"):
        outlines(url, storage_options=s3.options)


def test_an_image_url_is_fetched_only_when_allowed(s3):
    for url in (s3.put("a.png", picture()), s3.web_url("a.png")):
        s3.requests.clear()
        with pytest.raises(BadRecordError, match="allow_urls"):
            image_at(url, storage_options=s3.options)
        assert not s3.requests
        s3.fail("cut")
        assert image_at(url, storage_options=s3.options, allow_urls=True).size == (8, 6)


def test_an_allowed_image_url_can_still_be_a_bad_record(s3):
    url = s3.put("a.png", picture())
    for address, settings, cause in (
        (s3.web_url("gone.png"), {}, "missing image"),
        (s3.web_url("a.png"), {"max_record_bytes": 10}, "image too large"),
        (f"simplecache::{url}", {}, "image URL not allowed"),
    ):
        with pytest.raises(BadRecordError, match=cause):
            image_at(address, allow_urls=True, **settings)


def test_a_missing_remote_file_is_reported_without_retries(s3):
    for url in (s3.url("gone.parquet"), s3.web_url("gone.parquet")):
        s3.requests.clear()
        with pytest.raises(DataError, match="does not exist"):
            scan(url)
        assert len(s3.requests) < network.ATTEMPTS


def test_storage_writes_and_reads_whole_objects(s3):
    store = files.Storage(s3.options)
    s3.fail("drop", method="PUT")
    store.write_bytes(s3.url("cache/entry"), b"bytes")
    assert store.read_bytes(s3.url("cache/entry")) == s3.get("cache/entry") == b"bytes"


def test_without_s3fs_the_message_names_the_extra(s3):
    program = (
        "import sys; sys.modules['s3fs'] = None\n"
        f"from vlmpack.sources import open_source; open_source({s3.url('a.parquet')!r})"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'pip install "s3fs>=' in result.stderr.splitlines()[-1]


def test_a_forked_worker_reads_with_a_client_of_its_own(s3):
    shard = shard_of(s3, put(s3, "parquet"))
    locator, sample = next(shard.scan())
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(shard.read, (locator,)).get(60) == sample
