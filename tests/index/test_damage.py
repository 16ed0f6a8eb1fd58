"""Whatever happens to the cache's bytes, the batches are those of an empty cache."""

import os
import pickle
import shutil

import pytest
from support.containers import container_bytes
from support.data import contents, processor, records, write_llava
from support.s3 import s3, s3_server  # noqa: F401

import vlmpack
from vlmpack.checksums import checked_read, checked_write
from vlmpack.data.solutions import cached_solution
from vlmpack.index import Measurer, cooperative
from vlmpack.sources import open_source

pytestmark = pytest.mark.usefixtures("cache")


def overwrite(path, content):
    """In place, with the times kept."""
    times = path.stat()
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def zeroed(own, other):
    start, count = len(own) // 3, min(len(own) // 3, 4096)
    return own[:start] + bytes(count) + own[start + count :]


DAMAGE = {
    "zeroed": zeroed,
    "flipped": lambda own, other: flipped(own, len(own) // 2),
    "truncated": lambda own, other: own[: len(own) // 2],
    "emptied": lambda own, other: b"",
    "swapped": lambda own, other: other,
}


def two_shards(folder):
    for seed in range(2):
        (folder / f"{seed}.parquet").write_bytes(container_bytes("parquet", records(6, seed=seed)))
    return str(folder / "*.parquet")


@pytest.mark.parametrize("damage", DAMAGE)
def test_each_kind_of_file_is_made_again(tmp_path, cache, damage):
    source = two_shards(tmp_path)
    expected = contents(vlmpack.load(source, processor()))
    for pattern in ("*-0.arrow", "sizes-*.arrow", "*.copy", "*.sums", "files/*"):
        files = [path for path in cache.rglob(pattern) if path.suffix != ".lock"]
        sound = [path.read_bytes() for path in files]
        others = sound[::-1] if len(files) > 1 else [next(cache.rglob("*-0.arrow")).read_bytes()]
        for path, own, other in zip(files, sound, others, strict=True):
            overwrite(path, DAMAGE[damage](own, other))
        assert contents(vlmpack.load(source, processor())) == expected, pattern


def test_no_flipped_bit_goes_unseen(tmp_path):
    with checked_write(path := tmp_path / "file") as file:
        file.write(b"some content")
    sound = path.read_bytes()
    assert checked_read(path) == b"some content"
    for at in range(len(sound)):
        path.write_bytes(flipped(sound, at))
        assert checked_read(path) in (None, b"some content")
        assert at >= len(b"some content") or checked_read(path) is None


def test_a_remote_cache_s_damaged_index_is_replaced(tmp_path, s3, monkeypatch):  # noqa: F811
    def load_on(node):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / node))
        return contents(vlmpack.load(path, processor()))

    monkeypatch.setenv("VLMPACK_CACHE", s3.url("cache"))
    path = write_llava(tmp_path, 3)
    expected = load_on("first")
    (index,) = tmp_path.rglob("*-0.arrow")
    key, sound = f"cache/{cooperative.INDEX_FOLDER}/{index.name}", index.read_bytes()
    s3.put(key, zeroed(sound, None))
    assert load_on("second") == expected
    assert s3.get(key) == sound


def test_a_damaged_solution_is_solved_again(cache):
    assert [cached_solution(key, key.encode) for key in "ab"] == [b"a", b"b"]
    shutil.copy(*(cache / "solutions").glob("*.bin"))
    assert [cached_solution(key, key.encode) for key in "ab"] == [b"a", b"b"]


def long_answers(tmp_path, cache, prompt):
    """Data whose token ids have been damaged, which a warm load does not read."""
    path = write_llava(tmp_path, 3)

    def layout(record):
        return {"question": prompt.read_text(), "answer": "red blue " * 9000}

    expected = contents(vlmpack.load(path, processor(), layout=layout, text_only=True))
    (index,) = cache.rglob("*-0.arrow")
    overwrite(index, flipped(index.read_bytes(), index.stat().st_size // 2))
    return vlmpack.load(path, processor(), layout=layout, text_only=True), expected


def test_token_ids_are_checked_and_repaired_at_first_use(tmp_path, cache):
    (prompt := tmp_path / "prompt").write_text("red")
    data, expected = long_answers(tmp_path, cache, prompt)
    (index,) = cache.rglob("*-0.arrow")
    damaged = index.read_bytes()
    assert contents(data) == expected
    assert index.read_bytes() != damaged


def test_a_repair_that_gives_other_samples_stops_the_run(tmp_path, cache):
    (prompt := tmp_path / "prompt").write_text("red")
    data, _ = long_answers(tmp_path, cache, prompt)
    prompt.write_text("green")
    with pytest.raises(vlmpack.DataError, match="changed since they were loaded"):
        contents(data)


def test_a_damaged_copy_of_a_compressed_file_is_made_again(tmp_path, cache):
    lines = [{"question": f"{n}?", "answer": "red " * 3000} for n in range(9)]
    (path := tmp_path / "a.jsonl.gz").write_bytes(container_bytes("jsonl.gz", lines))
    (shard,) = open_source(path)
    entries = list(shard.scan())
    shard.prepare()
    (copy,) = cache.rglob("*.copy")
    overwrite(copy, copy.read_bytes().replace(b"red", b"bar"))
    shard = pickle.loads(pickle.dumps(shard))
    assert [(at, shard.read(at)) for at, _ in entries] == entries


def test_a_damaged_chunk_of_an_interrupted_run_is_measured_again(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(cooperative, "CHUNK_RECORDS", 2)
    path, table = write_llava(tmp_path, 6), Measurer.table
    with monkeypatch.context() as patch:
        patch.setattr(
            Measurer, "table", lambda *a: 1 / 0 if [*cache.rglob("1.arrow")] else table(*a)
        )
        with pytest.raises(ZeroDivisionError):
            vlmpack.load(path, processor())
    shutil.copy(*cache.rglob("0.arrow"), *cache.rglob("1.arrow"))
    resumed = contents(vlmpack.load(path, processor()))
    monkeypatch.setenv("VLMPACK_CACHE", str(tmp_path / "empty"))
    assert resumed == contents(vlmpack.load(path, processor()))


@pytest.mark.parametrize(
    "damage",
    [
        lambda own: own[:100],
        lambda own: own[:5000] + bytes(byte ^ 1 for byte in own[5000:-2000]) + own[-2000:],
    ],
    ids=["truncated", "changed"],
)
def test_an_index_that_is_damaged_in_mid_epoch_is_made_again(tmp_path, cache, damage):
    lines = [{"question": f"{n}?", "answer": "red blue " * (300 + n)} for n in range(30)]
    (path := tmp_path / "a.jsonl").write_bytes(container_bytes("jsonl", lines))
    data = vlmpack.load(path, processor(), text_only=True)
    loaders = [vlmpack.Loader(data, 4096, num_workers=0) for _ in range(2)]
    expected, tokens = [b["input_ids"].tolist() for b in loaders[0]], data.index.tokens.tolist()
    (index,) = cache.rglob("*-0.arrow")
    sound, found = index.read_bytes(), []
    for batch in loaders[1]:
        if not found:
            for file in cache.rglob("*.arrow"):
                overwrite(file, damage(file.read_bytes()) if file == index else b"")
        found.append(batch["input_ids"].tolist())
    assert len(found) > 2 and found == expected
    assert data.index.tokens.tolist() == tokens
    assert index.read_bytes() == sound
