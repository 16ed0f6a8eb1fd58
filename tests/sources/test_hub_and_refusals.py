"""What remote reading costs, and what a server's refusals lead to."""

# ruff: noqa: F811
import pickle
import time
from email.utils import formatdate

import pytest
from huggingface_hub import HfFileSystem
from support.containers import answers, captioned, container_bytes, picture, questions
from support.data import ids_in, llava_record, processor
from support.hub import hub  # noqa: F401
from support.s3 import s3, s3_server  # noqa: F401

import vlmpack
from vlmpack.cache import CacheError
from vlmpack.errors import DataError
from vlmpack.sources import ReadOptions, open_source
from vlmpack.sources.storage import files, network
from vlmpack.sources.storage.network import StorageError


def lines(count, start=0):
    return container_bytes("jsonl", questions(count, start))


def pictures(count, start=0):
    return [picture(60, 60, seed=seed) for seed in range(start, start + count)]


def epoch(kind, source, **options):
    if kind == "stream":
        return ids_in(vlmpack.stream(source, processor(), max_tokens=512, **options))
    return ids_in(vlmpack.Loader(vlmpack.load(source, processor(), **options), 512, strategy="ffd"))


@pytest.fixture
def waits(monkeypatch):
    """The waits between attempts, which are noted and not sat through."""
    asked = []
    monkeypatch.setattr(network, "pause", lambda *seconds: asked.extend(seconds))
    return asked


@pytest.mark.parametrize("kind", ["load", "stream"])
@pytest.mark.parametrize("container", ["parquet", "tar", "json"])
def test_a_job_on_the_hub_makes_a_few_calls_and_fetches_once(hub, cache, kind, container):
    if container == "json":  # with image files in many folders
        stored = {f"data/{n}/a b.png": image for n, image in enumerate(pictures(24))}
        records = [llava_record("<image>?", image=name[5:]) for name in stored]
        stored[source := "data/all.json"] = container_bytes("json", records)
    else:
        source = f"data/*.{container}"
        stored = {
            f"data/{n}.{container}": captioned(container, pictures(8, 8 * n)) for n in range(3)
        }
    hub.commit(stored)
    assert len(set(epoch(kind, hub.url(source), storage_options=hub.options))) == 24
    assert hub.api_calls <= (5 if container == "json" else 2)
    assert hub.bytes_sent < 1.2 * sum(map(len, stored.values()))


def test_a_long_listing_is_read_to_its_end(hub, monkeypatch):
    monkeypatch.setattr("support.hub.PAGE", 2)
    hub.commit({f"{n}.jsonl": lines(1, n) for n in range(5)})
    assert answers(hub.url(), storage_options=hub.options) == [f"a{n}" for n in range(5)]
    assert hub.api_calls == 4


@pytest.mark.parametrize("pattern", ["*.jsonl", "**", "a/*", "*/[01].jsonl", "a/**/*.jsonl", "c/*"])
@pytest.mark.parametrize("revision", ["", "@refs/convert/parquet"])
def test_a_glob_finds_what_the_hub_s_own_file_system_finds(hub, pattern, revision):
    names = ("0.jsonl", "a/1.jsonl", "a/2.jsonl", "a/b/3.jsonl", "ab/0.jsonl")
    hub.commit(dict.fromkeys(names, lines(1)))
    hub.commit(dict.fromkeys(names[1:], lines(2)), "refs/convert/parquet")
    url = f"hf://datasets/org/name{revision}/{pattern}"
    theirs = HfFileSystem(**hub.options).glob(url, detail=True)
    storage = files.Storage(hub.options)
    assert [storage.stat(found) for found in storage.glob(url)] == [
        (f"hf://{name}", entry["size"], entry["blob_id"])
        for name, entry in sorted(theirs.items())
        if entry["type"] == "file"
    ]


def test_a_job_stays_on_its_commit_and_the_next_renews_only_what_changed(hub):
    def shards():
        return open_source(hub.url("data"), ReadOptions(storage_options=hub.options))

    hub.commit({f"data/{n}.jsonl": lines(1, n) for n in range(3)})
    before = shards()
    hub.commit({"data/1.jsonl": lines(1, 7), "data/2.jsonl": None})
    in_a_worker = pickle.loads(pickle.dumps(before))
    read = [sample.turns[-1].text for shard in in_a_worker for _, sample in shard.scan()]
    assert read == ["a0", "a1", "a2"]
    assert [new.key() == old.key() for new, old in zip(shards(), before[:2], strict=True)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("kind", ["load", "stream"])
@pytest.mark.parametrize("container", ["parquet", "tar"])
@pytest.mark.parametrize("ranges", [True, False])
def test_a_web_file_is_fetched_once_with_or_without_ranges(
    hub, cache, monkeypatch, kind, container, ranges
):
    monkeypatch.setattr(files, "BLOCK_BYTES", 70_000)
    hub.commit({f"a.{container}": (data := captioned(container, pictures(16)))})
    hub.serves_ranges = ranges
    assert len(set(epoch(kind, hub.web_url(f"a.{container}")))) == 16
    assert hub.bytes_sent < 1.1 * len(data)


@pytest.mark.parametrize("whole", [False, True], ids=["a file with no ranges", "a hub image"])
@pytest.mark.parametrize("damaged", ["*.copy", "*.sums"])
def test_damaged_kept_bytes_are_fetched_again_once(hub, cache, whole, damaged):
    hub.commit({"a.png": (data := pictures(1)[0])})
    hub.serves_ranges = False
    storage = files.Storage(hub.options if whole else None)

    def fetches():
        before = hub.bytes_sent
        if whole:
            assert storage.read_whole(hub.url("a.png"), int, len(data)) == data
        else:
            assert storage.read_range(storage.stat(hub.web_url("a.png")), 5, 90) == data[5:95]
        return (hub.bytes_sent - before) // len(data)

    assert [fetches(), fetches()] == [1, 0]
    (path,) = cache.rglob(damaged)
    path.write_bytes(bytes(path.stat().st_size))
    assert [fetches(), fetches()] == [1, 0]


@pytest.mark.parametrize("form", ["seconds", "date"])
@pytest.mark.parametrize("request_for", ["api", "tree", "resolve", "web", "s3 HEAD", "s3 GET"])
def test_retry_after_is_waited_for(hub, s3, cache, waits, form, request_for):
    hub.commit({"a.jsonl": lines(1)})
    header = {
        "Retry-After": "40" if form == "seconds" else formatdate(time.time() + 40, usegmt=True)
    }
    if request_for.startswith("s3"):
        url, options = s3.put("a.jsonl", lines(1)), s3.options
        s3.fail(lambda: (503, "SlowDown", header), method=request_for[3:])
    elif request_for == "web":
        url, options = hub.web_url("a.jsonl"), None
        hub.fail("files", 429, header)
    else:
        url, options = hub.url("a.jsonl"), hub.options
        hub.fail(request_for, 429, header)
    assert answers(url, storage_options=options) == ["a0"]
    assert len(waits) == 1
    assert 5 < waits[0] < 41  # a date's wait has been running since it was written


@pytest.mark.parametrize("header", [{"Retry-After": "4000"}, {"RateLimit": '"api";r=0;t=4000'}])
def test_a_wait_beyond_the_bound_is_an_error(hub, waits, header):
    hub.commit({"a.jsonl": lines(1)})
    hub.fail("api", 429, header)
    with pytest.raises(StorageError, match=r"asks to wait 4000 s.*at most 360 s"):
        answers(hub.url("a.jsonl"), storage_options=hub.options)
    assert not waits


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.gz"])
def test_a_gated_repository_is_asked_once_and_the_remedy_works(hub, cache, name):
    hub.commit({name: container_bytes(name[2:], questions(1))})
    hub.token = "dummy"
    with pytest.raises(StorageError, match=r"403.*gated.*'token'"):
        vlmpack.load(hub.url(name), processor(), storage_options=hub.options)
    assert sum("/resolve/" in path for _, path in hub.requests) == 1
    assert answers(hub.url(name), storage_options=hub.options | {"token": "dummy"}) == ["a0"]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hf://datasets/org/other/*.jsonl", "Check the repository's name"),
        ("hf://datasets/org/name@v2/a.jsonl", "no such revision"),
        ("hf://datasets/org/name/b/a.jsonl", "does not exist"),
    ],
)
def test_a_wrong_hub_address_is_named(hub, url, message):
    hub.commit({"a.jsonl": lines(1)})
    with pytest.raises(DataError, match=message):
        answers(url, storage_options=hub.options)


@pytest.mark.parametrize("web", [False, True])
def test_a_refused_shard_is_not_retried_or_blamed_on_the_disk(s3, cache, web):
    url = s3.put("a.parquet", container_bytes("parquet", questions(1)))
    (shard,) = open_source(s3.web_url("a.parquet") if web else url)
    s3.requests.clear()
    s3.refuse = lambda method, path: (403, "AccessDenied", {})
    with pytest.raises(StorageError, match=r"a\.parquet: access denied \(403\)"):
        shard.prepare()
    assert len(s3.requests) == 1


def test_a_cache_in_a_missing_bucket_is_named(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("VLMPACK_CACHE", "s3://no-such-bucket/cache")
    with pytest.raises(CacheError, match="bucket does not exist"):
        vlmpack.load(s3.put("a.jsonl", lines(1)), processor(), text_only=True)
