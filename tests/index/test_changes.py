"""What a warm load notices, what it rightly passes over, and what checking costs."""

import json
import multiprocessing
import os
import random
from collections import Counter

import pytest
from support.containers import container_bytes
from support.data import ids_in, image_bytes, llava_record, processor, write_jsonl, write_llava
from support.s3 import s3, s3_server  # noqa: F401

import vlmpack
from vlmpack.index import Measurer, changes
from vlmpack.sources.storage import edits, shard_cache

pytestmark = pytest.mark.usefixtures("cache")


def edit_unseen(path, old, new):
    times = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert path.stat().st_size == times.st_size


@pytest.fixture(params=["hashed whole", "sampled"])
def any_size(request, monkeypatch):
    if request.param == "sampled":
        monkeypatch.setattr(edits, "_WHOLE_BYTES", 16)
        monkeypatch.setattr(edits, "_SAMPLE_BYTES", 16)


@pytest.mark.usefixtures("any_size")
def test_chmod_and_hard_links_change_nothing(tmp_path, monkeypatch):
    path = write_llava(tmp_path, 3)
    data = vlmpack.load(path, processor())
    monkeypatch.setattr(Measurer, "table", lambda *_: pytest.fail("measured again"))
    for change in (lambda file: file.chmod(0o600), lambda file: os.link(file, f"{file}.link")):
        change(path)
        change(tmp_path / "1.jpg")
        assert sorted(ids_in(vlmpack.Loader(data, 1024))) == [0, 1, 2]
        assert vlmpack.load(path, processor()).fingerprint == data.fingerprint
    monkeypatch.setattr(changes, "probe", lambda *_: pytest.fail("read the image again"))
    vlmpack.load(path, processor())


@pytest.mark.usefixtures("any_size")
def test_an_edit_that_keeps_size_and_mtime_is_noticed(tmp_path):
    path = write_llava(tmp_path, 3)
    first = vlmpack.load(path, processor())
    edit_unseen(path, b"Question 1", b"Question 7")
    with pytest.raises(vlmpack.DataError, match="changed"):
        first.sample(1)
    second = vlmpack.load(path, processor())
    assert (first.index.hash != second.index.hash).tolist() == [False, True, False]
    edit_unseen(tmp_path / "2.jpg", b"JFIF\0\1\1", b"JFIF\0\1\2")
    with pytest.raises(vlmpack.BadRecordError, match="image changed"):
        second.sample(2)
    assert vlmpack.load(path, processor(), check_images=False).fingerprint == second.fingerprint
    third = vlmpack.load(path, processor())
    assert (second.index.hash != third.index.hash).tolist() == [False, False, True]


def test_an_edited_prompt_file_is_noticed_in_every_shard(tmp_path):
    for n in range(6):
        (tmp_path / f"{n}.jpg").write_bytes(image_bytes(n))
        (tmp_path / f"{n}.parquet").write_bytes(container_bytes("parquet", [{"n": f"{n}.jpg"}]))
    (prompt := tmp_path / "prompt").write_text("<image>red")

    def load():
        def layout(record):
            return llava_record(prompt.read_text(), image=record["n"])

        return vlmpack.load(str(tmp_path / "*.parquet"), processor(), layout=layout)

    before = load()
    prompt.write_text("<image>red green blue")
    with pytest.raises(vlmpack.BadRecordError, match="record changed"):
        before.sample(0)
    after = load()
    assert (after.index.tokens > before.index.tokens).all()
    assert len(ids_in(vlmpack.Loader(after, 1024))) == 6


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_an_edited_prompt_that_one_record_uses_is_noticed(tmp_path, kind):
    (path := tmp_path / f"a.{kind}").write_bytes(
        container_bytes(kind, [{"n": n} for n in range(900)])
    )
    (prompt := tmp_path / "prompt").write_text("red")

    def layout(record):
        return llava_record(prompt.read_text() if record["n"] == 451 else f"{record['n']}?")

    before = vlmpack.load(path, processor(), layout=layout, text_only=True)
    prompt.write_text("red green blue")
    after = vlmpack.load(path, processor(), layout=layout, text_only=True)
    assert (after.index.tokens > before.index.tokens).nonzero()[0].tolist() == [451]


@pytest.mark.parametrize("field", ["loss_weight", "tiling", "masked"])
def test_an_edit_to_a_layout_s_weights_or_settings_is_noticed(tmp_path, field):
    path, setting = write_llava(tmp_path, 1), tmp_path / "setting"

    def layout(record):
        (question, answer), change = record["conversations"], {field: setting.read_text()}
        if field == "masked":
            again = question | {"value": "Sure?"}
            return record | {"conversations": [question, answer | change, again, answer]}
        return record | change

    setting.write_text("1")
    before = vlmpack.load(path, processor(), layout=layout)
    setting.write_text("2" if field == "loss_weight" else "0")
    with pytest.raises(vlmpack.BadRecordError, match="record changed"):
        before.sample(0)
    after = vlmpack.load(path, processor(), layout=layout)
    records = [layout(json.loads(path.read_text()))]
    expected = vlmpack.load(records, processor(), image_root=tmp_path)
    assert after.fingerprint == expected.fingerprint != before.fingerprint


@pytest.mark.parametrize("drawn", ["prompt", "loss_weight"])
def test_a_layout_that_draws_at_random_keeps_its_cache(tmp_path, drawn):
    path = write_llava(tmp_path, 4)

    def layout(record):
        number = 1 + random.SystemRandom().random()
        if drawn == "loss_weight":
            return record | {drawn: number}
        return llava_record(f"<image>{number}", image=record["image"])

    data = vlmpack.load(path, processor(), layout=layout)
    assert vlmpack.load(path, processor(), layout=layout).fingerprint == data.fingerprint
    assert len(ids_in(vlmpack.Loader(data, 1024))) == 4


def test_a_node_s_ranks_check_each_image_once_for_each_load(tmp_path, monkeypatch):
    write_llava(tmp_path, 3)
    for name in "ab":
        lines = [llava_record(f"<image>{name}{n}", image=f"{n % 3}.jpg") for n in range(9)]
        write_jsonl(tmp_path / f"{name}.jsonl", lines)
    source, log, stamp = str(tmp_path / "?.jsonl"), tmp_path / "log", changes.file_stamp
    vlmpack.load(source, processor())

    def logged(path, options):
        with log.open("a") as file:
            print(path, file=file)
        return stamp(path, options)

    monkeypatch.setattr(changes, "file_stamp", logged)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    fork = multiprocessing.get_context("fork")
    together = fork.Barrier(3, timeout=120)

    def rank():
        for _ in range(2):
            together.wait()
            vlmpack.load(source, processor())

    for launch in (1, 2):
        ranks = [fork.Process(target=rank) for _ in range(3)]
        for method in ("start", "join"):
            for process in ranks:
                getattr(process, method)()
        assert list(Counter(log.read_text().splitlines()).values()) == [2 * launch] * 3


def test_remote_images_are_checked_by_listing_and_read_in_one_request(s3):  # noqa: F811
    for n in range(6):
        s3.put(f"images/{n}.png", image_bytes(n))
    lines = [llava_record(f"<image>{n}", image=f"images/{n}.png") for n in range(6)]
    url = s3.put("a.jsonl", container_bytes("jsonl", lines))
    first = vlmpack.load(url, processor())
    s3.requests.clear()
    loader = vlmpack.Loader(vlmpack.load(url, processor()), 1024)
    assert not [path for _, path in s3.requests if ".png" in path]
    assert len(ids_in(loader)) == 6
    assert [method for method, path in s3.requests if ".png" in path] == ["GET"] * 6
    s3.put("images/4.png", image_bytes(9))
    assert (vlmpack.load(url, processor()).index.hash != first.index.hash).sum() == 1


@pytest.mark.parametrize("answer", [403, 404, "page"])
def test_an_image_url_is_asked_again_whatever_it_answered(tmp_path, s3, answer):  # noqa: F811
    if answer == 403:
        s3.direct("PUT", f"/{s3.bucket}/a.png", b"private", {"Content-Type": "image/png"})
    elif answer == "page":
        s3.put("a.png", b"<html>Back soon</html>")
    s3.put("b.png", image_bytes(1))
    lines = [llava_record("<image>", image=s3.web_url(f"{name}.png")) for name in "abb"]
    path = write_jsonl(tmp_path / "a.jsonl", lines)
    with pytest.warns(vlmpack.VlmpackWarning, match="Left out 1"):
        vlmpack.load(path, processor(), allow_urls=True, on_error="skip")
    s3.delete("a.png")  # or the server would keep it private
    s3.put("a.png", image_bytes(0))
    assert vlmpack.load(path, processor(), allow_urls=True).ids == [0, 1, 2]


@pytest.mark.parametrize("limit_gb", [None, 300e-9])
def test_listing_the_copies_grows_with_their_number(monkeypatch, cache, limit_gb):
    listed, scandir = [], os.scandir
    monkeypatch.setattr(shard_cache, "_LIST_AFTER_SHARE", 1 / 4)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    for n in range(400):
        os.close(shard_cache.open_copy(str(n), [b"x"], limit_gb)[0])
    assert listed.count(cache / "shards") < 50
    assert len([*cache.rglob("*.copy")]) == (300 if limit_gb else 400)
